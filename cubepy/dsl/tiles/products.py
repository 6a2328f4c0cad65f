"""Matrix products, from operands in shared memory: on the matrix units, or in blocks of registers."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from cubepy.dsl.ir import Instruction, Op, Value, Variable
from cubepy.dsl.tiles import shared_memory
from cubepy.dsl.tiles.cube import Cube, Elements, Place
from cubepy.dsl.tiles.layouts import Layout, Spread
from cubepy.dsl.tiles.machine import FragmentLayout
from cubepy.dsl.tiles.planning import Product, Staged, pitch_of
from cubepy.dsl.types import F16, I32, FragmentType, with_lanes

Operand = tuple[Layout, Elements]
Source = tuple[Staged, int]  # and the depth at which this chunk starts in it


def _chunks(cube: Cube, product: Product, operands: Sequence[Any], depth: int) -> dict[int, Staged]:
    """Where that much depth of each transient operand goes, in the orientation in which its units hold vectors."""
    placed, start = {}, 0
    for k in product.transients:
        shape = (depth, product.shapes[1][1]) if k else (product.shapes[0][0], depth)
        axis = int(operands[k][0].columns.run >= operands[k][0].rows.run)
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
    raise cube.plan.refusal(
        instruction,
        "a product of {:,} by {:,} needs more shared memory than is left".format(*instruction.type.shape),
        f"One of {(side := 1 << (lines // 2).bit_length() - 1)} by {side} fits.",
    )


def multiply(cube: Cube, instruction: Instruction, operands: Sequence[Any], depth: Value, sums: Elements) -> Elements:
    """`sums` plus the product. An operand is its layout and elements, unless it is resident in shared memory."""
    build, product = cube.build, cube.plan.products[instruction]
    chunk, left = _chunk_depth(cube, instruction, operands), None
    if product.left_layout is not None:
        left = shared_memory.masked(cube, *operands[0], 1, depth, build.zero(F16))  # type: ignore[call-arg]
    for first in range(0, product.shapes[0][1], chunk):
        transients = _chunks(cube, product, operands, chunk)
        cube.touch(*(staged.memory for staged in transients.values()), writes=True)
        for k, staged in transients.items():
            shared_memory.stage(cube, staged, operands[k][0], operands[k][1], 1 - k, depth, first)
        sources = {k: (staged, first) for k, staged in product.residents.items()}
        sources |= {k: (staged, 0) for k, staged in transients.items()}
        cube.touch(*(staged.memory for staged, _ in sources.values()))
        if product.matrix_units is None:
            sums = _in_registers(cube, product, sources, chunk, sums)
        else:
            sums = _on_matrix_units(cube, product, sources, range(first, first + chunk, product.step), left, sums)
    return sums


def _read(cube: Cube, source: Source, k: int, outer: Spread, step: int, at: Value, dtype: Any) -> Elements:
    """One step of operand `k`, for this unit's rows or columns."""
    build, (staged, first), deep = cube.build, source, Spread((), tuple(range(step)))
    order = slice(None, None, -1 if k else 1)
    layout, origin = Layout(*(outer, deep)[order]), (cube.origin(outer), build.add(at, first))[order]
    lanes, elements = shared_memory.lanes_along(staged, layout), {}
    for run in layout.runs(staged.axis, lanes):
        position = shared_memory.address(cube, staged, origin, run[0], lanes)
        vector = build.load(staged.memory, position, with_lanes(staged.memory.element, lanes))  # type: ignore[arg-type]
        elements.update({place: cube.from_cell(lane, dtype) for place, lane in zip(run, build.lanes(vector), strict=True)})
    return elements


def _in_registers(cube: Cube, product: Product, sources: dict[int, Source], depth: int, sums: Elements) -> Elements:
    build, dtype = cube.build, sums[0, 0].type
    variables, cursor = {place: Variable("sum", dtype) for place in sums}, Variable("depth", I32)
    for place, variable in variables.items():
        build.set(variable, sums[place])
    build.set(cursor, 0)
    with build.loop() as label:
        build.break_if(build.apply(Op.EQ, at := build.get(cursor), depth), label)
        left, right = (_read(cube, sources[k], k, product.layout[k], product.step, at, dtype) for k in (0, 1))
        totals = {place: build.get(variable) for place, variable in variables.items()}
        for k, (row, column) in itertools.product(range(product.step), variables):
            a, b, total = left[row, k], right[k, column], totals[row, column]
            totals[row, column] = build.apply(Op.FMA, a, b, total) if dtype.is_float else build.add(build.mul(a, b), total)
        for place, variable in variables.items():
            build.set(variable, totals[place])
        build.set(cursor, build.add(at, product.step))
    return {place: build.get(variable) for place, variable in variables.items()}


def _packed(cube: Cube, kind: FragmentLayout, elements: Elements, corner: Place) -> Value:
    own = [elements[corner[0] + row, corner[1] + column] for row, column in kind.order]
    return cube.build.emit(Op.FRAGMENT_CONSTRUCT, kind.type, own)


def _on_matrix_units(
    cube: Cube, product: Product, sources: dict[int, Source], depths: range, left: Elements | None, sums: Elements
) -> Elements:
    build, layout, units = cube.build, product.layout, product.matrix_units
    assert units is not None
    rows, columns = units.sums.type.rows, units.sums.type.columns
    types = FragmentType("a", F16, rows, units.depth), FragmentType("b", F16, units.depth, columns)
    tops, lefts = ([at for at in spread.offsets if at % size == 0] for spread, size in zip(layout, (rows, columns), strict=True))

    def operand(k: int, outer: int, depth: int) -> Value:
        if k not in sources:
            return _packed(cube, units.left, left, (outer, depth))  # type: ignore[arg-type]
        (staged, first), order = sources[k], slice(None, None, -1 if k else 1)
        origin = (cube.origin(layout[k], of_plane=True), cube.number(0))[order]
        offset = shared_memory.address(cube, staged, origin, (outer, first + depth - depths.start)[order], 1)  # type: ignore[arg-type]
        return build.emit(Op.FRAGMENT_LOAD, types[k], (offset, cube.number(staged.pitch)), staged.axis == 0, staged.memory)

    totals = {corner: _packed(cube, units.sums, sums, corner) for corner in itertools.product(tops, lefts)}
    for depth in depths:
        held = {top: operand(0, top, depth) for top in tops}
        for column in lefts:
            right = operand(1, column, depth)
            for top in tops:
                totals[top, column] = build.emit(Op.FRAGMENT_MMA, units.sums.type, (held[top], right, totals[top, column]))
    return {
        (top + row, column + across): build.emit(Op.FRAGMENT_EXTRACT, units.sums.type.element, [total], k)
        for (top, column), total in totals.items()
        for k, (row, across) in enumerate(units.sums.order)
    }
