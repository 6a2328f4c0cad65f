"""Matrix products, from operands in shared memory: on the matrix units, or in blocks of registers."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar, cast

from cubepy.dsl.ir import Constant, Instruction, Op, Value, Variable
from cubepy.dsl.tiles import global_memory, shared_memory
from cubepy.dsl.tiles.cube import Cube, Elements, Place
from cubepy.dsl.tiles.layouts import Layout, Spread, coalesced, transposing
from cubepy.dsl.tiles.machine import FragmentLayout
from cubepy.dsl.tiles.planning import VECTOR_BYTES, Product, Staged, pitch_of
from cubepy.dsl.types import F32, I32, FragmentType, ScalarType, with_lanes

_MAX_UNROLLED = 2048  # multiply-adds

T = TypeVar("T")
Source = tuple[Staged, Value]  # and the depth at which a chunk starts in it


class Held(NamedTuple):
    """An operand in registers."""

    layout: Layout
    elements: Elements


class Streamed(NamedTuple):
    """An operand that is read from its array a chunk at a time."""

    load: Instruction
    window: list[Value]


def _chunks(cube: Cube, product: Product, operands: Sequence[Any], depth: int) -> dict[int, Staged]:
    """Where that much depth of each transient operand goes, in the orientation in which its units hold vectors."""
    placed, start = {}, 0
    for k in product.transients:
        shape, operand = _oriented(k, product.shapes[k][k], depth), operands[k]
        natural = operand.load.detail.axis if k in product.streamed else operand.layout[1].run >= operand.layout[0].run
        axis = product.staged_axis(k, int(natural))
        placed[k] = Staged(cube.scratch(product.cell, 0), start, shape, axis, pitch_of(shape[axis], product.cell))
        start = placed[k].end
    return placed


def _chunk_depth(cube: Cube, instruction: Instruction, operands: Sequence[Any]) -> int:
    product = cube.plan.products[instruction]
    steps = product.shapes[0][1] // product.step
    for count in (count for count in range(steps, 0, -1) if steps % count == 0):
        needed = max((each.end for each in _chunks(cube, product, operands, count * product.step).values()), default=0)
        if needed * product.cell.size <= cube.plan.scratch_bytes:
            cube.scratch(product.cell, needed)
            return count * product.step
    lines = cube.plan.scratch_bytes // (pitch_of(product.step, product.cell) * product.cell.size)
    side = 1 << min(lines // 2, math.isqrt(cube.plan.max_elements)).bit_length() - 1
    problem = "a product of {:,} by {:,} needs more shared memory than is left".format(*instruction.type.shape)
    raise cube.plan.refusal(instruction, problem, f"One of {side} by {side} fits.")


def fetch(
    cube: Cube, staged: Staged, load: Instruction, window: Sequence[Value], summed: Sequence[int]
) -> tuple[Layout, Elements, dict[int, Value]]:
    """A slice, in the layout that suits its staging, and the depths beyond which that must still put zeros."""
    axis, width = load.detail.axis, staged.shape[load.detail.axis]
    lanes = min(VECTOR_BYTES // load.type.element.size, width & -width)
    layout = (coalesced if axis == staged.axis else transposing)(staged.shape, cube.plan.units, lanes, axis)
    # A load with a condition also stays where it is. NVIDIA's compiler puts any other off until it is used.
    zeroed = summed if cube.plan.is_roomy and min(load.detail.lanes, layout[axis].run) > 1 else ()
    depths = {each: window[3 + each] for each in summed if each not in zeroed}
    return layout, global_memory.load(cube, load, window, layout, zeroed), depths


def _stage(cube: Cube, staged: Staged, operand: Held | Streamed, axis: int, depth: Value, first: Value) -> None:
    build = cube.build
    if isinstance(operand, Held):
        start = getattr(first, "value", first)
        shared_memory.stage(cube, staged, *operand, {axis: depth}, _oriented(1 - axis, 0, start))
        return
    window = list(operand.window)
    window[0] = build.add(window[0], build.mul(first, window[1 + axis]))
    window[3 + axis] = build.sub(window[3 + axis], first)
    shared_memory.stage(cube, staged, *fetch(cube, staged, operand.load, window, [axis]))


def _repeat(
    cube: Cube, end: Value | int, step: int, sums: Elements, turn: Callable[[Value, Elements], Elements]
) -> Elements:
    """A loop over depth that carries the sums."""
    build = cube.build
    if end == step:
        return turn(cube.number(0), sums)
    variables, cursor = {place: Variable("sum", value.type) for place, value in sums.items()}, Variable("depth", I32)
    for place, variable in variables.items():
        build.set(variable, sums[place])
    build.set(cursor, 0)
    with build.loop() as label:
        build.break_if(build.apply(Op.GE, at := build.get(cursor), end), label)
        totals = turn(at, {place: build.get(variable) for place, variable in variables.items()})
        for place, variable in variables.items():
            build.set(variable, totals[place])
        build.set(cursor, build.add(at, step))
    return {place: build.get(variable) for place, variable in variables.items()}


def multiply(cube: Cube, instruction: Instruction, operands: Sequence[Any], depth: Value, sums: Elements) -> Elements:
    """`sums` plus the product. An operand that is not a resident slice is `Held`, `Streamed` or `left_fragments`."""
    build, product = cube.build, cube.plan.products[instruction]
    chunk, end = _chunk_depth(cube, instruction, operands), product.shapes[0][1]
    transients = _chunks(cube, product, operands, chunk)
    cube.touch(*(product.residents[k].memory for k in product.computed), writes=True)
    for k in sorted(product.computed):
        _stage(cube, product.residents[k], operands[k], 1 - k, depth, cube.number(0))

    def turn(first: Any, sums: Elements) -> Elements:
        if not isinstance(first, Constant):
            cube.pending = None  # the turn before may still be reading
        cube.touch(*(staged.memory for staged in transients.values()), writes=True)
        for k, staged in transients.items():
            _stage(cube, staged, operands[k], 1 - k, depth, first)
        sources = {k: (staged, first) for k, staged in product.residents.items()}
        sources |= {k: (staged, cube.number(0)) for k, staged in transients.items()}
        cube.touch(*(staged.memory for staged, _ in sources.values()))
        if product.matrix_units is None:
            last: Value | int
            if cube.plan.is_roomy:
                last, step = chunk, chunk if chunk * len(sums) <= _MAX_UNROLLED else product.step
            else:  # given a constant end, compilers unroll the loop and move its loads forward, which spills
                stop = build.apply(Op.MIN, depth, build.add(first, chunk))
                last, step = depth if chunk == end else build.sub(stop, first), product.step
            return _repeat(cube, last, step, sums, functools.partial(_in_registers, cube, product, sources, step))
        left = operands[0] if product.left_layout else {}
        own = {(row, column - first.value): fragment for (row, column), fragment in left.items()}
        return _on_matrix_units(cube, product, sources, chunk, own, sums)

    if product.left_layout is None:
        return _repeat(cube, end, chunk, sums, turn)
    for first in range(0, end, chunk):  # unrolled, since registers cannot be indexed
        sums = turn(cube.number(first), sums)
    return sums


def _oriented(k: int, outer: T, deep: T) -> tuple[T, T]:
    """As the rows and the columns of operand `k`."""
    return (deep, outer) if k else (outer, deep)


def _read(cube: Cube, source: Source, k: int, outer: Spread, at: Value, depth: int, dtype: Any) -> dict[int, Value]:
    """This unit's rows or columns of operand `k`, at a depth of `at + depth`."""
    build, (staged, first), cell = cube.build, source, cast(ScalarType, source[0].memory.element)
    layout, origin = Layout(*_oriented(k, outer, Spread())), _oriented(k, cube.origin(outer), build.add(at, first))
    lanes, elements = shared_memory.lanes_along(staged, layout), {}
    for offset in outer.offsets[::lanes]:
        position = shared_memory.address(cube, staged, origin, _oriented(k, offset, depth), lanes)
        vector = build.load(staged.memory, position, with_lanes(cell, lanes))
        elements.update({offset + n: cube.from_cell(lane, dtype) for n, lane in enumerate(build.lanes(vector))})
    return elements


def _in_registers(
    cube: Cube, product: Product, sources: dict[int, Source], step: int, at: Value, sums: Elements
) -> Elements:
    """Adds `step` of depth."""
    build, dtype, totals = cube.build, sums[0, 0].type, dict(sums)
    for depth in range(step):
        left, right = (_read(cube, sources[k], k, product.layout[k], at, depth, dtype) for k in (0, 1))
        for turn, (row, a) in enumerate(left.items()):
            # Back and forth, so that each multiply-add shares an operand with the last.
            for column, b in list(right.items())[:: -1 if turn % 2 else 1]:
                total = totals[row, column]
                totals[row, column] = (
                    build.apply(Op.FMA, a, b, total) if dtype.is_float else build.add(build.mul(a, b), total)
                )
    return totals


def _packed(cube: Cube, kind: FragmentLayout, elements: Elements, corner: Place) -> Value:
    own = [elements[corner[0] + row, corner[1] + column] for row, column in kind.order]
    return cube.build.emit(Op.FRAGMENT_CONSTRUCT, kind.type, own)


def left_fragments(cube: Cube, product: Product, elements: Elements, depth: Value) -> Elements:
    """Of a left operand that stays in registers, by their corners."""
    assert product.matrix_units and product.matrix_units.left and product.left_layout
    kind, cell = product.matrix_units.left, product.cell
    # Halves that pass a branch are taken apart and joined again, so the mask comes before any rounding.
    given: Any = elements
    if all(getattr(value, "op", None) is Op.CONVERT and value.args[0].type is F32 for value in given.values()):
        given = {place: value.args[0] for place, value in given.items()}
    given = shared_memory.masked(cube, product.left_layout, given, 1, depth, cube.build.zero(given[0, 0].type))
    halves = {place: cube.to_cell(value, cell) for place, value in given.items()}
    corners = (place for place in halves if place[0] % kind.type.rows == place[1] % kind.type.columns == 0)
    return {corner: _packed(cube, kind, halves, corner) for corner in corners}


def _on_matrix_units(
    cube: Cube, product: Product, sources: dict[int, Source], chunk: int, left: Elements, sums: Elements
) -> Elements:
    build, layout, units = cube.build, product.layout, product.matrix_units
    assert units is not None
    rows, columns = units.sums.type.rows, units.sums.type.columns
    types = FragmentType("a", product.cell, rows, units.depth), FragmentType("b", product.cell, units.depth, columns)
    tops, lefts = (
        [at for at in spread.offsets if at % size == 0] for spread, size in zip(layout, (rows, columns), strict=True)
    )

    def operand(k: int, outer: int, depth: int) -> Value:
        if k not in sources:
            return left[outer, depth]
        staged, first = sources[k]
        origin = _oriented(k, cube.origin(layout[k], of_plane=True), first)
        offset = shared_memory.address(cube, staged, origin, _oriented(k, outer, depth), 1)
        return build.emit(
            Op.FRAGMENT_LOAD, types[k], (offset, cube.number(staged.pitch)), staged.axis == 0, staged.memory
        )

    totals = {corner: _packed(cube, units.sums, sums, corner) for corner in itertools.product(tops, lefts)}
    for depth in range(0, chunk, units.depth):
        held = {top: operand(0, top, depth) for top in tops}
        for column in lefts:
            right = operand(1, column, depth)
            for top in tops:
                totals[top, column] = build.emit(
                    Op.FRAGMENT_MMA, units.sums.type, (held[top], right, totals[top, column])
                )
    return {
        (top + row, column + across): build.emit(Op.FRAGMENT_EXTRACT, units.sums.type.element, [total], k)
        for (top, column), total in totals.items()
        for k, (row, across) in enumerate(units.sums.order)
    }
