"""Moves a unit's share of a tile between an array and its registers."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from cubepy.dsl.ir import Instruction, Op, Value, Variable
from cubepy.dsl.tiles.cube import Cube, Elements, Place
from cubepy.dsl.tiles.layouts import Layout
from cubepy.dsl.tiles.planning import VECTOR_BYTES
from cubepy.dsl.types import BOOL, I32, Type, with_lanes


def _lanes(access: Instruction, layout: Layout) -> int:
    size = access.place.element.size
    lanes = min(access.detail.lanes, layout[access.detail.axis].run, max(VECTOR_BYTES // size, 1))
    return lanes if lanes * size >= 4 and access.detail.atomic is None else 1


def _in_vectors(cube: Cube, window: Sequence[Value], axis: int, lanes: int) -> tuple[Value, list[Value]]:
    """The offset and the strides, for coordinates that count in vectors along `axis`."""
    offset, *strides = (cube.build.apply(Op.SHR, each, lanes.bit_length() - 1) for each in window[:3])
    strides[axis] = window[1 + axis]
    return offset, strides


def _guarded(cube: Cube, access: Instruction, condition: Value, position: Value, type_: Type) -> Value:
    """A load that means nothing unless `condition`. Then it must not touch what another cube may be writing."""
    build = cube.build
    if access.place not in cube.plan.written:
        return build.load(access.place, build.select(condition, position, 0), type_)
    return _or_zero(cube, access, condition, position, type_)


def _or_zero(cube: Cube, access: Instruction, condition: Value, position: Value, type_: Type) -> Value:
    build, loaded = cube.build, Variable("element", type_)
    build.set(loaded, build.zero(type_))
    with build.when(condition):
        build.set(loaded, build.load(access.place, position, type_))
    return build.get(loaded)


def load(
    cube: Cube, access: Instruction, window: Sequence[Value], layout: Layout, zeroed: Sequence[int] = ()
) -> Elements:
    """Beyond the edge, the `zeroed` axes have zeros. The others are clamped to it, so that no load needs a branch."""
    build, memory, axis, lanes = cube.build, access.place, access.detail.axis, _lanes(access, layout)
    cube.touch(memory)
    offset, strides = _in_vectors(cube, window, axis, lanes)
    shifts = [(lanes.bit_length() - 1) * (each == axis) for each in (0, 1)]
    has_some = build.all_of([build.apply(Op.GT, length, 0) for length in window[3:5]])
    offset = build.select(has_some, offset, 0)
    lasts = [
        build.select(has_some, build.sub(build.apply(Op.SHR, n, s), 1), 0)
        for n, s in zip(window[3:5], shifts, strict=True)
    ]

    @functools.cache
    def distance(along: int, at: int) -> Value:
        first = build.apply(Op.SHR, cube.origin(layout[along]), shifts[along])
        place = build.add(first, at >> shifts[along])
        return build.mul(place if along in zeroed else build.apply(Op.MIN, place, lasts[along]), strides[along])

    elements: Elements = {}
    is_safe = has_some if memory in cube.plan.written else build.all_of([])
    for run in layout.runs(axis, lanes):
        position = build.add(build.add(offset, distance(axis, run[0][axis])), distance(1 - axis, run[0][1 - axis]))
        if zeroed:
            is_real = build.all_of([has_some, *(cube.is_before(layout[k], run[0][k], window[3 + k]) for k in zeroed)])
            vector = _or_zero(cube, access, is_real, position, with_lanes(memory.element, lanes))
        else:
            vector = _guarded(cube, access, is_safe, position, with_lanes(memory.element, lanes))
        elements.update(zip(run, build.lanes(vector), strict=True))
    return elements


def _write(cube: Cube, access: Instruction, atomic: str | None, position: Value, value: Value) -> None:
    if atomic is None:
        cube.build.store(access.place, position, value)
    else:
        cube.build.atomic(atomic, access.place, position, value)


def store(cube: Cube, access: Instruction, window: Sequence[Value], layout: Layout, elements: Elements) -> None:
    build, axis, lanes = cube.build, access.detail.axis, _lanes(access, layout)
    cube.touch(access.place, writes=True)
    offset, strides = _in_vectors(cube, window, axis, lanes)
    shifts = [(lanes.bit_length() - 1) * (each == axis) for each in (0, 1)]
    for spread, shift, stride in zip(layout, shifts, strides, strict=True):
        offset = build.add(offset, build.mul(build.apply(Op.SHR, cube.origin(spread), shift), stride))
    with build.when(cube.is_owner(layout)):
        for run in layout.runs(axis, lanes):
            down, across = (
                build.mul(*each) for each in zip(strides, (run[0][k] >> shifts[k] for k in (0, 1)), strict=True)
            )
            position, vector = build.add(build.add(offset, down), across), build.construct([elements[p] for p in run])
            with build.when(cube.is_inside(layout, run[0], window[3:5])):
                _write(cube, access, access.detail.atomic, position, vector)


def gather(cube: Cube, access: Instruction, positions: Elements, lengths: Sequence[Value], layout: Layout) -> Elements:
    build, element = cube.build, access.place.element
    cube.touch(access.place)
    ends = [build.select(build.apply(Op.NE, length, 1), length, I32.highest) for length in lengths]  # copies count

    def read(place: Place, position: Value) -> Value:
        is_real = build.all_of([cube.is_inside(layout, place, ends), build.apply(Op.GE, position, 0)])
        return _guarded(cube, access, is_real, position, element)

    return {place: read(place, position) for place, position in positions.items()}


def scatter(
    cube: Cube, access: Instruction, positions: Elements, lengths: Sequence[Value], layout: Layout, elements: Elements
) -> None:
    build = cube.build
    cube.touch(access.place, writes=True)
    with build.when(cube.is_owner(layout)):
        for place, position in positions.items():
            with build.when(build.all_of([cube.is_inside(layout, place, lengths), build.apply(Op.GE, position, 0)])):
                _write(cube, access, access.detail, position, elements[place])


def take(cube: Cube, access: Instruction, positions: Elements, lengths: Sequence[Value], layout: Layout) -> Elements:
    """Of the units that hold an element, only its owner gets it."""
    build, taken = cube.build, {}
    cube.touch(access.place, writes=True)
    for place, position in positions.items():
        element = Variable("element", access.place.element)
        build.set(element, 0)
        is_real = cube.is_inside(layout, place, lengths), build.apply(Op.GE, position, 0)
        with build.when(build.all_of([cube.is_owner(layout), *is_real])):
            build.set(element, build.atomic("exchange", access.place, position, 0))
        taken[place] = build.get(element)
    return taken


def check(cube: Cube, site: Any, indices: Elements, lengths: Sequence[Value], layout: Layout, bound: Value) -> None:
    """Reports an index that is out of range, counted from either end."""
    build, stray, has_stray = cube.build, cube.number(0), cube.build.constant(BOOL, False)
    for place, index in reversed(indices.items()):
        is_outside = build.apply(
            Op.OR, build.apply(Op.GE, index, bound), build.apply(Op.LT, index, build.apply(Op.NEG, bound))
        )
        is_stray = build.all_of([cube.is_inside(layout, place, lengths), is_outside])
        stray, has_stray = build.select(is_stray, index, stray), build.apply(Op.OR, has_stray, is_stray)  # type: ignore[assignment]
    with build.when(has_stray):
        build.emit(Op.REPORT, None, (stray, bound), site)
