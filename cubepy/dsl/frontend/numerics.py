"""Casts, and the math functions that the IR has by name."""

from __future__ import annotations

import ast
import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from cubepy.dsl import intrinsics, mathematics
from cubepy.dsl.frontend.comparisons import compare
from cubepy.dsl.frontend.context import LOWERINGS, Context, lowers
from cubepy.dsl.frontend.operators import as_bool, binary, combine, lanewise, special_method, truth
from cubepy.dsl.frontend.promotion import (
    any_of,
    as_float,
    as_number,
    coerce,
    common_typing,
    materialise,
    outcomes,
    require_integer,
    require_scalar,
    typing_of,
    wrapping,
)
from cubepy.dsl.frontend.values import Diagnostic, Dynamic, Strength, describe, has_lanes, is_number, known
from cubepy.dsl.ir import Op, semantics
from cubepy.dsl.types import BOOL, F32, F64, I32, I64, U32, ScalarType, find_dtype, promote

_ROUNDING = ("floor", "ceil", "trunc", "round")


def cast(context: Context, dtype: ScalarType, value: Any) -> Any:
    """`f32(x)` and its kin. Unlike other uses, a cast wraps an integer literal that does not fit."""
    if type(value) is int and dtype.is_integer:
        return Dynamic(context.build.constant(dtype, value))
    _require_numeric(f"a cast to {dtype}", value)
    return lanewise(context, lambda lane: Dynamic(coerce(context, wrapping(lane), dtype)), value)


def _require_numeric(what: str, *values: Any) -> None:
    for value in values:
        if not has_lanes(value):
            require_scalar(value, f"the operand of {what}")


def select(context: Context, condition: Any, if_true: Any, if_false: Any) -> Any:
    test = truth(context, condition)
    if isinstance(test, bool) and is_number(if_true) and is_number(if_false):
        return if_true if test else if_false
    dtype, strength = common_typing((if_true, if_false))
    first, second = coerce(context, if_true, dtype), coerce(context, if_false, dtype)
    chosen = context.build.select(coerce(context, as_bool(test), BOOL), first, second)
    return Dynamic(chosen, strength, any_of((if_true, if_false)))


def math_function(context: Context, name: str, *operands: Any) -> Any:
    """A function of `semantics.MATH` on scalars."""
    if name in semantics.INTEGER_MATH:
        require_integer(operands[0], f"the operand of `{name}`")
    elif all(map(is_number, operands)):
        return _constant_math(context, name, operands)
    typing = as_number(common_typing(operands))
    if name in _ROUNDING and not typing.type.is_float:
        return Dynamic(coerce(context, operands[0], typing.type), typing.strength)
    if name != "abs" and name not in semantics.INTEGER_MATH:
        typing = as_float(typing)
    values = [coerce(context, operand, typing.type) for operand in operands]
    result = BOOL if name in semantics.FLOAT_TESTS else typing.type
    choices = outcomes(abs, *operands) if name == "abs" else None
    return Dynamic(context.build.emit(Op.MATH, result, values, name), typing.strength, choices)


def _constant_math(context: Context, name: str, operands: tuple[Any, ...]) -> Any:
    if name == "abs" or (name in _ROUNDING and type(operands[0]) is not float):
        return abs(operands[0]) if name == "abs" else int(operands[0])
    with np.errstate(all="ignore"):
        return semantics.MATH[name](*(np.float64(known(cast(context, F64, o))) for o in operands)).item()


def _converts_exactly(value: Any, dtype: ScalarType) -> bool:
    return is_number(value) or promote(value.type, dtype) is dtype


def _clamped_choices(value: Any, kind: type, dtype: ScalarType) -> Any:
    """A choice that loses to every value of `dtype` is never the result, and so need not fit."""
    if not (dtype.is_integer and type(value) is Dynamic and value.choices):
        return value
    bound, clamp = (dtype.highest, min) if kind is ast.Lt else (dtype.lowest, max)
    return Dynamic(value.value, value.strength, frozenset(clamp(choice, bound) for choice in value.choices))


def extreme(context: Context, kind: type, best: Any, other: Any, keeps_nan: bool) -> Any:
    """`other if other < best else best` (or `>`), which is Python's rule. NumPy's also takes NaN."""
    if not (is_number(best) and is_number(other)):
        dtype, strength = common_typing((best, other))
        if dtype.is_integer and _converts_exactly(best, dtype) and _converts_exactly(other, dtype):
            op, on_host = (Op.MIN, min) if kind is ast.Lt else (Op.MAX, max)
            result = context.build.apply(op, coerce(context, best, dtype), coerce(context, other, dtype))
            return Dynamic(result, strength, outcomes(on_host, best, other))
        best, other = (_clamped_choices(side, kind, dtype) for side in (best, other))
    wins = compare(context, kind, other, best)
    if keeps_nan and typing_of(other).type.is_float:
        wins = combine(context, Op.OR, [wins, math_function(context, "isnan", other)])
    return select(context, wins, other, best)


def _fma(context: Context, *operands: Any) -> Any:
    dtype, strength = common_typing(operands)
    if all(map(is_number, operands)) or not dtype.is_float:
        return binary(context, ast.Add, binary(context, ast.Mult, *operands[:2]), operands[2])
    first, *rest = (coerce(context, operand, dtype) for operand in operands)
    return Dynamic(context.build.apply(Op.FMA, first, *rest), strength)


_COMPOSED: dict[str, tuple[int, Callable[..., Any]]] = {
    "where": (3, select),
    "fma": (3, _fma),
    "minimum": (2, lambda context, a, b: extreme(context, ast.Lt, a, b, keeps_nan=True)),
    "maximum": (2, lambda context, a, b: extreme(context, ast.Gt, a, b, keeps_nan=True)),
}


def by_name(name: str, context: Context, /, *operands: Any) -> Any:
    count = _COMPOSED[name][0] if name in _COMPOSED else 1 + (name in semantics.BINARY_MATH)
    if len(operands) != count:
        raise Diagnostic(f"`{name}` takes {count} argument{'s' * (count > 1)}, not {len(operands)}", "Check the call.")
    _require_numeric(f"`{name}`", *operands)
    if name in _COMPOSED:
        return lanewise(context, lambda *lanes: _COMPOSED[name][1](context, *lanes), *operands)
    return lanewise(context, lambda *lanes: math_function(context, name, *lanes), *operands)


LOWERINGS.update({f: functools.partial(by_name, name) for f, name in mathematics.NAMES.items()})
LOWERINGS.update(
    {getattr(math, name): functools.partial(by_name, name) for name in (*semantics.MATH, "fma") if hasattr(math, name)}
)


@lowers(abs)
def _abs(context: Context, /, *operands: Any) -> Any:
    method = special_method(context, operands[0], "abs") if len(operands) == 1 else None
    return by_name("abs", context, *operands) if method is None else context.call(method, list(operands), {})


@lowers(int)
def to_int(context: Context, x: Any = 0, /) -> Any:
    require_scalar(x, "the operand of `int`")
    if is_number(x) and (type(x) is not float or math.isfinite(x)):
        return int(x)
    dtype, strength = typing_of(x)
    # The library's own conversions are of small numbers, such as exponents.
    is_users_double = dtype is F64 and strength is Strength.STRONG and not context.frame.in_library
    is_wide = is_users_double or (dtype.is_integer and dtype.size == 8)
    return Dynamic(coerce(context, x, I64 if is_wide else I32), Strength.WEAK)


@lowers(float)
def to_float(context: Context, x: Any = 0.0, /) -> Any:
    if isinstance(x, str):
        try:
            return float(x)
        except ValueError:
            raise Diagnostic(f"{x!r} is not a number", 'Write a literal, "inf" or "nan".') from None
    require_scalar(x, "the operand of `float`")
    if is_number(x):
        return known(cast(context, F64, x))
    dtype, strength = as_float(typing_of(x))
    return Dynamic(coerce(context, x, F64 if dtype is F64 else F32), strength)


@lowers(bool)
def _bool(context: Context, x: Any = False, /) -> Any:
    return as_bool(truth(context, x))


@lowers(mathematics.bitcast)
def _bitcast(context: Context, value: Any, dtype: Any) -> Any:
    build, target = context.build, find_dtype(dtype)
    _require_numeric("`bitcast`", value)

    def scalar(lane: Any) -> Dynamic:
        own, strength = typing_of(lane)
        is_plain_single = own is F64 and strength < Strength.STRONG and target is not None and target.size == 4
        source = coerce(context, lane, F32 if is_plain_single else own)
        if target is None or target.size != source.type.size or target is BOOL:
            raise Diagnostic(
                f"the bits of {source.type} cannot be read as {describe(dtype)}", "Use a dtype of the same size."
            )
        if target.size >= 4:
            return Dynamic(build.bitcast(source, target))
        return Dynamic(build.emit(Op.FROM_BITS, target, [build.emit(Op.TO_BITS, U32, [source])]))

    return lanewise(context, scalar, value)


@lowers(intrinsics.native)
def _native(context: Context, name: str, *values: Any) -> Dynamic:
    return Dynamic(context.build.apply(Op.NATIVE, *(materialise(context, each) for each in values), detail=name))
