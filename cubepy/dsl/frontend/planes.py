"""Operations across the units of a plane."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from cubepy.dsl import intrinsics
from cubepy.dsl.frontend.context import LOWERINGS, Context, lowers
from cubepy.dsl.frontend.operators import as_bool, lanewise, truth
from cubepy.dsl.frontend.positions import position, require_cubes
from cubepy.dsl.frontend.promotion import as_number, coerce, materialise, require_integer, require_scalar, typing_of
from cubepy.dsl.frontend.values import Diagnostic, Dynamic, is_numeric
from cubepy.dsl.ir import Op, Value
from cubepy.dsl.types import BOOL, U32, U64, VectorType, widened

_LARGEST_PLANE = 128


def _across(context: Context, value: Any, operation: Callable[[Value], Value], counts: bool = True) -> Any:
    """Apply a plane operation in 32 bits, which is all that every device has."""
    require_cubes(context, "a plane operation")
    if not is_numeric(value):
        require_scalar(value, "the operand of a plane operation")

    def scalar(lane: Any) -> Dynamic:
        dtype, strength = as_number(typing_of(lane)) if counts else typing_of(lane)
        if dtype.size <= 4:
            return Dynamic(context.build.convert(operation(coerce(context, lane, widened(dtype))), dtype), strength)
        if counts:
            raise Diagnostic(
                f"a plane reduction or scan does not work on {dtype}",
                "Use a type of at most 32 bits, or build it from `cb.plane_shuffle_xor`.",
            )
        return Dynamic(_by_halves(context, coerce(context, lane, dtype), operation), strength)

    return lanewise(context, scalar, value)


def _by_halves(context: Context, value: Value, move: Callable[[Value], Value]) -> Value:
    build = context.build
    bits = build.bitcast(value, U64)
    low, high = (build.convert(move(build.convert(half, U32)), U64) for half in (bits, build.apply(Op.SHR, bits, 32)))
    return build.bitcast(build.apply(Op.OR, low, build.apply(Op.SHL, high, 32)), value.type)


def _combine(op: Op, name: str, context: Context, /, value: Any) -> Any:
    build = context.build

    def operation(operand: Value) -> Value:
        result = build.apply(op, operand, detail=name)
        if name in ("min", "max") and operand.type.is_float:  # hardware skips NaN
            any_nan = build.apply(Op.PLANE_REDUCE, build.emit(Op.MATH, BOOL, [operand], "isnan"), detail="any")
            return build.select(build.invert(any_nan), result, float("nan"))
        return result

    return _across(context, value, operation)


for _spelling, _name in (("sum", "sum"), ("prod", "product"), ("min", "min"), ("max", "max")):
    LOWERINGS[getattr(intrinsics, f"plane_{_spelling}")] = functools.partial(_combine, Op.PLANE_REDUCE, _name)
    for _reach in ("inclusive", "exclusive") if _spelling in ("sum", "prod") else ():
        _scan = functools.partial(_combine, Op.PLANE_SCAN, f"{_reach}_{_name}")
        LOWERINGS[getattr(intrinsics, f"plane_{_reach}_{_spelling}")] = _scan


def _lane_number(context: Context, value: Any) -> Value:
    require_integer(value, "a lane")
    return context.build.convert(materialise(context, value), U32)


def _own(context: Context, name: str) -> Value:
    return coerce(context, position(context, name), U32)


def _from_lane(context: Context, value: Any, lane: Value) -> Any:
    return _across(context, value, lambda v: context.build.emit(Op.PLANE_SHUFFLE, v.type, (v, lane)), counts=False)


def _wrapped(context: Context, lane: Value) -> Value:
    return context.build.apply(Op.AND, lane, context.build.sub(_own(context, "PLANE_DIM"), 1))


@lowers(intrinsics.plane_shuffle, intrinsics.plane_broadcast)
def _shuffle(context: Context, value: Any, lane: Any) -> Any:
    return _from_lane(context, value, _wrapped(context, _lane_number(context, lane)))


@lowers(intrinsics.plane_shuffle_xor)
def _shuffle_xor(context: Context, value: Any, mask: Any) -> Any:
    partner = context.build.apply(Op.XOR, _own(context, "UNIT_POS_PLANE"), _lane_number(context, mask))
    return _from_lane(context, value, _wrapped(context, partner))


def _shift(op: Op, context: Context, /, value: Any, distance: Any) -> Any:
    build, own = context.build, _own(context, "UNIT_POS_PLANE")
    steps = _lane_number(context, distance)
    lane = build.apply(op, own, steps)
    exists = [build.apply(Op.LT, lane, _own(context, "PLANE_DIM"))]
    if context.geometry.units % _LARGEST_PLANE:  # the cube's last plane may be partial
        exists.append(build.apply(Op.LT, build.apply(op, _own(context, "UNIT_POS"), steps), context.geometry.units))
    return _from_lane(context, value, build.select(build.all_of(exists), lane, own))


LOWERINGS[intrinsics.plane_shuffle_up] = functools.partial(_shift, Op.SUB)
LOWERINGS[intrinsics.plane_shuffle_down] = functools.partial(_shift, Op.ADD)


def _vote(name: str, context: Context, /, condition: Any) -> Dynamic:
    require_cubes(context, "a plane operation")
    vote = coerce(context, as_bool(truth(context, condition)), BOOL)
    if name == "ballot":
        return Dynamic(context.build.emit(Op.PLANE_BALLOT, VectorType(U32, 4), [vote]))
    return Dynamic(context.build.apply(Op.PLANE_REDUCE, vote, detail=name))


for _name in ("all", "any", "ballot"):
    LOWERINGS[getattr(intrinsics, f"plane_{_name}")] = functools.partial(_vote, _name)


@lowers(intrinsics.plane_elect)
def _elect(context: Context) -> Dynamic:
    own = _own(context, "UNIT_POS_PLANE")
    return Dynamic(context.build.apply(Op.EQ, own, context.build.apply(Op.PLANE_REDUCE, own, detail="min")))
