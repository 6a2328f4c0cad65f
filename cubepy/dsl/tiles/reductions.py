"""Reductions and scans along an axis of a tile: within each unit, then within planes, then through shared memory."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence

from cubepy.dsl.ir import Builder, Op, Value
from cubepy.dsl.tiles.cube import Cube, Elements
from cubepy.dsl.tiles.layouts import Layout
from cubepy.dsl.tiles.shared_memory import masked, transposed
from cubepy.dsl.types import F32, U32, ScalarType

_BITS_AT_ONCE = 4  # through shared memory, where a unit then reads 16 values
_MANY_VALUES = 8


def _neutral(build: Builder, name: str, dtype: ScalarType) -> Value:
    lowest, highest = (-math.inf, math.inf) if dtype.is_float else (dtype.lowest, dtype.highest)
    return build.constant(dtype, {"sum": 0, "product": 1, "min": highest, "max": lowest}[name])


def _combined(build: Builder, name: str, left: Value, right: Value) -> Value:
    if name in ("sum", "product"):
        return build.apply(Op.ADD if name == "sum" else Op.MUL, left, right)
    if not left.type.is_float:
        return build.apply(Op.MIN if name == "min" else Op.MAX, left, right)
    wins = build.apply(Op.LT if name == "min" else Op.GT, right, left)
    return build.select(build.apply(Op.OR, wins, build.apply(Op.NE, right, right)), right, left)


def _tree(build: Builder, name: str, values: Sequence[Value], is_root: bool = True) -> Value:
    """Pairwise, which is more accurate than a chain, and lets the steps overlap."""
    if not (half := len(values) // 2):
        return values[0]
    left, right = (_tree(build, name, part, is_root=False) for part in (values[:half], values[half:]))
    if name == "sum" and left.type.is_float and not is_root:  # any order will do, and `passes.sums` leaves `fma` alone
        return build.apply(Op.FMA, left, 1.0, right)
    return _combined(build, name, left, right)


def _total(build: Builder, name: str, values: Sequence[Value]) -> Value:
    if name not in ("min", "max") or values[0].type is not F32 or len(values) < _MANY_VALUES:
        return _tree(build, name, values)
    # The hardware's own extreme takes half the time, but may drop a NaN. A sum of squares keeps one, and makes none.
    extreme = functools.reduce(functools.partial(build.apply, Op.MIN if name == "min" else Op.MAX), values)
    squares = functools.reduce(lambda total, x: build.apply(Op.FMA, x, x, total), values, build.zero(F32))
    return build.select(build.apply(Op.NE, squares, squares), squares, extreme)


def reduce(cube: Cube, name: str, axis: int, layout: Layout, elements: Elements, length: Value) -> Elements:
    if axis == 0:
        return transposed(reduce(cube, name, 1, layout.transposed, transposed(elements), length))
    build, dtype = cube.build, elements[0, 0].type

    def within_unit(own: Elements) -> Elements:
        rows = {(row, 0): [own[row, column] for column in layout.columns.offsets] for row in layout.rows.offsets}
        return {place: _total(build, name, values) for place, values in rows.items()}

    totals = [*masked(cube, layout, elements, 1, length, _neutral(build, name, dtype), within_unit).values()]
    far = []
    for bit, _ in layout.columns.bits:
        if bit >= cube.plane_bits or dtype.size == 8:
            far.append(bit)
            continue
        partner = build.apply(Op.XOR, build.convert(cube.position("UNIT_POS_PLANE"), U32), 1 << bit)
        totals = [_combined(build, name, own, build.emit(Op.PLANE_SHUFFLE, dtype, (own, partner))) for own in totals]
    for first in range(0, len(far), _BITS_AT_ONCE):
        bits = far[first : first + _BITS_AT_ONCE]
        is_final = not layout.rows.bits and first + _BITS_AT_ONCE >= len(far) and far[first] >= cube.plane_bits
        found = cube.of_first(totals, bits) if is_final else cube.among(totals, bits)
        totals = [_tree(build, name, parts) for parts in found]
        cube.uniform.update(totals if is_final else ())
    return {(row, 0): total for row, total in zip(layout.rows.offsets, totals, strict=True)}


def scan(cube: Cube, name: str, axis: int, layout: Layout, elements: Elements, length: Value) -> Elements:
    """The layout is a coalesced one: runs within a unit, then across units, and then all that again."""
    if axis == 0:
        return transposed(scan(cube, name, 1, layout.transposed, transposed(elements), length))
    build, neutral = cube.build, _neutral(cube.build, name, elements[0, 0].type)
    combine, running = functools.partial(_combined, build, name), masked(cube, layout, elements, 1, length, neutral)
    runs = layout.runs(1, layout.columns.run)
    for run in runs:
        for before, place in itertools.pairwise(run):
            running[place] = combine(running[before], running[place])
    totals, earlier = [running[run[-1]] for run in runs], [neutral] * len(runs)
    for bit, _ in layout.columns.bits:
        is_upper, pairs = build.apply(Op.NE, build.apply(Op.AND, cube.unit, 1 << bit), 0), cube.among(totals, [bit])
        earlier = [build.select(is_upper, combine(pair[0], own), own) for pair, own in zip(pairs, earlier, strict=True)]
        totals = [combine(*pair) for pair in pairs]
    carried: dict[int, Value] = {}
    for run, total, start in zip(runs, totals, earlier, strict=True):
        row = run[0][0]
        start = combine(carried[row], start) if row in carried else start
        carried[row] = combine(carried[row], total) if row in carried else total
        running.update({place: combine(start, running[place]) for place in run})
    return running
