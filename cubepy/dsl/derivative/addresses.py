"""Which elements an access touches, and whether another unit could touch them too."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from cubepy.dsl.ir import Builder, Constant, Instruction, Op, Space, Value
from cubepy.dsl.ir.nodes import Geometry
from cubepy.dsl.ir.opcodes import TILE_OPS
from cubepy.dsl.passes.signs import is_nonnegative
from cubepy.dsl.types import I32, lanes_of, widened


def moved_lanes(access: Instruction) -> int:
    return lanes_of(access.type or access.args[-1].type)


def elements(
    build: Builder, access: Instruction, value: Callable[[Value], Value], size: Callable[[], Value]
) -> list[tuple[Value, Value]]:
    """For each lane, its position counted in scalars and whether that is in range. The launch reported it if not."""
    where, *lane = access.args if access.op is Op.LOAD else access.args[:-1]
    position, fitting = build.zero(I32), []
    if isinstance(where, Instruction) and where.op is Op.LOCATE:
        for given, length in zip(where.args[::2], map(value, where.args[1::2]), strict=True):
            index = build.convert(value(given), widened(given.type))
            if where.detail.wraps and not is_nonnegative(given):
                wrapped = build.add(index, build.convert(length, index.type))
                index = build.select(build.apply(Op.LT, index, 0), wrapped, index)
            fitting += [build.is_below(index, length)] if where.detail.checked else []
            position = build.add(build.mul(position, length), build.convert(index, I32))
    else:
        position = value(where)
    fits, lanes = build.all_of(fitting), moved_lanes(access)
    if lane:
        return [(build.add(build.mul(position, lanes_of(access.place.element)), value(lane[0])), fits)]
    positions = [build.add(build.mul(position, lanes), k) for k in range(lanes)]
    if lanes == 1 or access.place.space is Space.LOCAL:
        return [(each, fits) for each in positions]
    return [(each, build.all_of([fits, build.apply(Op.LT, each, size())])) for each in positions]


def _affine(value: Value) -> tuple[Any, Any, Any]:
    """As a value or None, times a constant, plus a constant."""
    match value:
        case Constant(_, number):
            return None, 0, number
        case Instruction(Op.ADD | Op.MUL as op, _, (Constant(_, number), other) | (other, Constant(_, number))):
            base, scale, shift = _affine(other)
            return (base, scale, shift + number) if op is Op.ADD else (base, scale * number, shift * number)
        case Instruction(Op.SUB, _, (other, Constant(_, number))):
            base, scale, shift = _affine(other)
            return base, scale, shift - number
    is_position = isinstance(value, Instruction) and value.op in (Op.POSITION, Op.PARAMETER)
    return value.detail if is_position else value, 1, 0


def indices(accesses: Sequence[Instruction]) -> list[list[tuple[Any, Any, Any]]] | None:
    """For each axis, the index of each access. None unless they all see the array in one way."""
    located: list[Any] = [access.args[0] for access in accesses]
    if any(a.op in TILE_OPS for a in accesses) or any(getattr(each, "op", None) is not Op.LOCATE for each in located):
        return None
    views = {(moved_lanes(a), *map(_affine, each.args[1::2])) for a, each in zip(accesses, located, strict=True)}
    axes = zip(*(each.args[::2] for each in located), strict=True)
    return [list(map(_affine, axis)) for axis in axes] if len(views) == 1 else None


def are_private(accesses: Sequence[Instruction], geometry: Geometry) -> bool:
    """Whether no two units share an element, since each coordinate of a unit is the index along some axis."""
    if (axes := indices(accesses)) is None:
        return False
    found = set()
    for axis in axes:
        base, scale, _ = axis[0]
        if all(each[:2] == (base, scale) and 0 <= each[2] for each in axis):
            shifts = [shift for *_, shift in axis]
            found.add(base if max(shifts) - min(shifts) < scale else None)
    return found.issuperset([f"INDEX_{k}" for k in range(geometry.rank)] or ["ABSOLUTE_POS"])


def are_distinct(accesses: Sequence[Instruction]) -> bool:
    """Whether they touch different elements, if each runs once."""
    if len(accesses) == 1:
        return True
    axes = indices(accesses) or []
    # Indices that count from the start, and differ only in their constants.
    telling = [
        [shift for *_, shift in axis]
        for axis in axes
        if len({each[:2] for each in axis}) == 1
        and all(isinstance(base, str | None) and scale >= 0 and shift >= 0 for base, scale, shift in axis)
    ]
    return len(set(zip(*telling, strict=True))) == len(accesses)
