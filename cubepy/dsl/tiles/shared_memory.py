"""Moves tiles through shared memory: to change their layout, and to stage the operands of products."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from cubepy.dsl.ir import Constant, Instruction, Op, Value, Variable
from cubepy.dsl.tiles.cube import Cube, Elements, Place
from cubepy.dsl.tiles.layouts import Layout, Shape, power_of_two
from cubepy.dsl.tiles.planning import VECTOR_BYTES, Staged, cell_of, pitch_of
from cubepy.dsl.types import BOOL, I32, ScalarType, with_lanes

_FEW_ELEMENTS = 4

Corner = tuple[Value | int, Value | int]


def lanes_along(staged: Staged, layout: Layout) -> int:
    cell: Any = staged.memory.element
    width = staged.shape[staged.axis]
    return min(layout[staged.axis].run, VECTOR_BYTES // cell.size, width & -width)


def address(cube: Cube, staged: Staged, origin: Sequence[Value], place: Place, lanes: int) -> Value:
    """Of the vector at `origin + place`. Places differ by a constant, which costs a load nothing."""
    build, axis, pitch = cube.build, staged.axis, staged.pitch // lanes
    first = build.add(build.mul(origin[1 - axis], pitch), build.apply(Op.SHR, origin[axis], lanes.bit_length() - 1))
    return build.add(first, staged.start // lanes + place[1 - axis] * pitch + place[axis] // lanes)


def _is_within(cube: Cube, layout: Layout, place: Place, corner: Corner, shape: Shape) -> Value | None:
    """Whether that element is in a rectangle. None if it is in no unit."""
    build, tests = cube.build, []
    for spread, at, first, size in zip(layout, place, corner, shape, strict=True):
        if not isinstance(first, int):
            tests.append(build.is_below(build.sub(cube.coordinate(spread, at), first), cube.number(size)))
        elif first - spread.reach <= at < first + size:
            tests += [build.invert(cube.is_before(spread, at, first)), cube.is_before(spread, at, first + size)]
        else:
            return None
    return build.all_of(tests)


def _origin(cube: Cube, layout: Layout, corner: Corner) -> list[Value]:
    return [cube.build.sub(cube.origin(spread), first) for spread, first in zip(layout, corner, strict=True)]


def _vectors(cube: Cube, staged: Staged, layout: Layout, elements: Elements, corner: Corner) -> dict[Place, Value]:
    """Those that some unit has in the part of a tile that starts at `corner`, by their first places."""
    cell: Any = staged.memory.element
    return {
        run[0]: cube.build.construct([cube.to_cell(elements[place], cell) for place in run])
        for run in layout.runs(staged.axis, lanes_along(staged, layout))
        if _is_within(cube, layout, run[0], corner, staged.shape) is not None
    }


def _write(cube: Cube, staged: Staged, layout: Layout, vectors: dict[Place, Value], corner: Corner) -> None:
    build, lanes, origin = cube.build, lanes_along(staged, layout), _origin(cube, layout, corner)
    with build.when(cube.is_owner(layout)):
        for place, vector in vectors.items():
            with build.when(_is_within(cube, layout, place, corner, staged.shape) or build.all_of([])):
                build.store(staged.memory, address(cube, staged, origin, place, lanes), vector)


def _at_edges(cube: Cube, is_edge: Value, usual: Elements, masked: Callable[[], Elements]) -> Elements:
    """Only edge tiles pay for the mask."""
    build = cube.build
    variables = {place: Variable("element", value.type) for place, value in usual.items()}
    for place, variable in variables.items():
        build.set(variable, usual[place])
    with build.when(is_edge):
        for place, value in masked().items():
            build.set(variables[place], value)
    return {place: build.get(variable) for place, variable in variables.items()}


def masked(
    cube: Cube,
    layout: Layout,
    elements: Elements,
    axis: int,
    length: Value,
    filler: Value,
    use: Callable[[Elements], Elements] = dict,
) -> Elements:
    """`use` of the elements with `filler` beyond `length` along an axis. Only its results are copied at a branch."""

    def at_edge() -> Elements:
        tests = {place: cube.is_before(layout[axis], place[axis], length) for place in elements}
        return use({place: cube.build.select(tests[place], value, filler) for place, value in elements.items()})

    if len(elements) <= _FEW_ELEMENTS or isinstance(length, Constant) or not cube.plan.is_roomy:
        return at_edge()
    return _at_edges(cube, cube.build.apply(Op.LT, length, layout[axis].extent), use(elements), at_edge)


def stage(
    cube: Cube, staged: Staged, layout: Layout, elements: Elements, depths: dict[int, Value], corner: Corner = (0, 0)
) -> None:
    """An operand of products from `corner` on, with zeros beyond its depth along each axis that one of them sums."""
    build, vectors = cube.build, _vectors(cube, staged, layout, elements, corner)

    def mask(axis: int, place: Place, vector: Value) -> Value:
        offsets = (place[axis] + k * (axis == staged.axis) for k in itertools.count())
        tests = (cube.is_before(layout[axis], at, depths[axis]) for at in offsets)
        return build.construct(
            [build.select(test, lane, 0) for lane, test in zip(build.lanes(vector), tests, strict=False)]
        )

    def at_edge(axis: int) -> Elements:
        return {place: mask(axis, place, vector) for place, vector in vectors.items()}

    for axis, depth in depths.items():
        is_edge = build.apply(Op.LT, depth, build.add(cube.number(staged.shape[axis]), corner[axis]))
        vectors = _at_edges(cube, is_edge, vectors, functools.partial(at_edge, axis))
    _write(cube, staged, layout, vectors, corner)


def _chunk(shape: Shape, cell: ScalarType, room: int) -> Shape:
    rows, columns = shape
    while rows * pitch_of(columns, cell) * cell.size > room:
        rows, columns = (power_of_two(rows) // 2, columns) if rows > 1 else (rows, power_of_two(columns) // 2)
    return rows, columns


def exchange(cube: Cube, shape: Shape, source: Layout, elements: Elements, target: Layout) -> Elements:
    """The same tile in another layout. It goes in chunks if the scratch memory is small."""
    if shape[1] == 1 < shape[0]:
        return transposed(exchange(cube, shape[::-1], source.transposed, transposed(elements), target.transposed))
    build, dtype = cube.build, next(iter(elements.values())).type
    cell = cell_of(dtype)
    whole = min(source.rows.extent, target.rows.extent), min(source.columns.extent, target.columns.extent)
    rows, columns = _chunk(whole, cell, cube.plan.scratch_bytes)
    moved: Elements = dict.fromkeys(target.places, build.zero(dtype))
    for corner in itertools.product(range(0, shape[0], rows), range(0, shape[1], columns)):
        part, pitch = (min(rows, whole[0] - corner[0]), min(columns, whole[1] - corner[1])), pitch_of(columns, cell)
        staged = Staged(cube.scratch(cell, rows * pitch), 0, part, 1, pitch)
        cube.touch(staged.memory, writes=True)
        _write(cube, staged, source, _vectors(cube, staged, source, elements, corner), corner)
        cube.touch(staged.memory)
        for run in target.runs(1, lanes := lanes_along(staged, target)):
            if (is_within := _is_within(cube, target, run[0], corner, part)) is not None:
                position = address(cube, staged, _origin(cube, target, corner), run[0], lanes)
                vector = build.load(staged.memory, build.select(is_within, position, 0), with_lanes(cell, lanes))
                for place, lane in zip(run, build.lanes(vector), strict=True):
                    moved[place] = build.select(is_within, cube.from_cell(lane, dtype), moved[place])
    return moved


def transposed(elements: Elements) -> Elements:
    return {(column, row): value for (row, column), value in elements.items()}


def are_last(
    cube: Cube, test: Instruction, source: Layout, elements: Elements, lengths: Sequence[Value], target: Layout
) -> Elements:
    """Whether no later element is equal. Each unit goes through all of them."""
    build, (rows, columns), cell = cube.build, test.type.shape, cell_of(I32)
    if rows * columns > (most := cube.plan.scratch_bytes // cell.size):
        raise cube.plan.refusal(
            test, f"a store can tell apart {most:,} indices, and not {rows * columns:,},", "Loop over smaller slices."
        )
    memory = cube.scratch(cell, rows * columns)

    def number(layout: Layout, place: Place) -> Value:
        row, column = (cube.coordinate(*each) for each in zip(layout, place, strict=True))
        return build.add(build.mul(row, lengths[1]), column)

    cube.touch(memory, writes=True)
    for place, value in elements.items():
        with build.when(build.all_of([cube.is_owner(source), cube.is_inside(source, place, lengths)])):
            build.store(memory, number(source, place), cube.to_cell(value, cell))
    cube.touch(memory)
    count, cursor = build.mul(*lengths), Variable("later", I32)
    results = {place: Variable("is_last", BOOL) for place in target.places}
    for result in results.values():
        build.set(result, True)
    with build.when(build.apply(Op.GT, count, 0)):
        own = {
            place: build.load(memory, build.apply(Op.MIN, number(target, place), build.sub(count, 1)))
            for place in results
        }
        build.set(cursor, 1)
        with build.loop() as label:
            build.break_if(build.apply(Op.GE, at := build.get(cursor), count), label)
            other = build.load(memory, at)
            for place, result in results.items():
                repeats = build.all_of(
                    [build.apply(Op.GT, at, number(target, place)), build.apply(Op.EQ, other, own[place])]
                )
                build.set(result, build.all_of([build.get(result), build.invert(repeats)]))
            build.set(cursor, build.add(at, 1))
    return {place: build.get(result) for place, result in results.items()}
