"""Python's numeric built-ins and the rest of `math`, composed from casts, operators and named functions."""

from __future__ import annotations

import ast
import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from cubepy.dsl.frontend import arrays
from cubepy.dsl.frontend.context import LOWERINGS, Context, lowers
from cubepy.dsl.frontend.numerics import by_name, extreme, math_function, select, to_float, to_int
from cubepy.dsl.frontend.operators import binary, combine
from cubepy.dsl.frontend.promotion import (
    coerce,
    common_typing,
    require_integer,
    require_scalar,
    typing_of,
)
from cubepy.dsl.frontend.sequences import fixed_items
from cubepy.dsl.frontend.values import Diagnostic, Dynamic, Strength, constant_int, is_number
from cubepy.dsl.ir import Op
from cubepy.dsl.polyfills import integers, layout, rounding
from cubepy.dsl.types import I32, widened


def _to_whole(name: str, context: Context, x: Any, /) -> Any:
    require_scalar(x, f"the operand of `{name}`")
    return to_int(context, math_function(context, name, x))


LOWERINGS.update({getattr(math, name): functools.partial(_to_whole, name) for name in ("floor", "ceil", "trunc")})


@lowers(round)
def _round(context: Context, number: Any, ndigits: Any = None) -> Any:
    if ndigits is None:
        return _to_whole("round", context, number)
    require_scalar(number, "the operand of `round`")
    digits = constant_int(ndigits, "the number of digits")
    if abs(digits) > 30 or (digits < 0 and not typing_of(number).type.is_float):
        raise Diagnostic("`round` takes up to 30 digits, and no negative number of them for an integer", "Use `//`.")
    if is_number(number) or not typing_of(number).type.is_float:
        return round(number, digits) if is_number(number) else number
    scaled = binary(context, ast.Mult, to_float(context, number), 10.0**digits)
    rounded = binary(context, ast.Div, math_function(context, "round", scaled), 10.0**digits)
    result = select(context, math_function(context, "isfinite", scaled), rounded, number)
    return Dynamic(coerce(context, result, number.type), number.strength)


def _min_or_max(kind: type, context: Context, /, *values: Any) -> Any:
    items = fixed_items(context, values[0]) if len(values) == 1 else values
    if not items:
        raise Diagnostic("there is nothing to compare", "Give at least one value.")
    for item in items:
        require_scalar(item, "an operand of `min` or `max`")
    return functools.reduce(lambda best, other: extreme(context, kind, best, other, keeps_nan=False), items)


LOWERINGS[min] = functools.partial(_min_or_max, ast.Lt)
LOWERINGS[max] = functools.partial(_min_or_max, ast.Gt)


@lowers(sum)
def _sum(context: Context, items: Any, /, start: Any = 0) -> Any:
    return functools.reduce(lambda a, b: binary(context, ast.Add, a, b), fixed_items(context, items), start)


@lowers(math.prod)
def _prod(context: Context, items: Any, /, *, start: Any = 1) -> Any:
    return arrays.product(context, (start, *fixed_items(context, items)))


@lowers(any)
def _any(context: Context, items: Any, /) -> Any:
    return combine(context, Op.OR, list(fixed_items(context, items)))


@lowers(all)
def _all(context: Context, items: Any, /) -> Any:
    return combine(context, Op.AND, list(fixed_items(context, items)))


@lowers(divmod)
def _divmod(context: Context, a: Any, b: Any, /) -> Any:
    return binary(context, ast.FloorDiv, a, b), binary(context, ast.Mod, a, b)


@lowers(pow)
def _pow(context: Context, base: Any, exp: Any) -> Any:
    return binary(context, ast.Pow, base, exp)


def _floating(context: Context, x: Any) -> Any:
    require_scalar(x, "the operand")
    return x if typing_of(x).type.is_float else to_float(context, x)


@lowers(math.pow)
def _float_pow(context: Context, x: Any, y: Any, /) -> Any:
    return binary(context, ast.Pow, _floating(context, x), y)


@lowers(math.fabs)
def _fabs(context: Context, x: Any, /) -> Any:
    return math_function(context, "abs", _floating(context, x))


@lowers(math.log)
def _log(context: Context, x: Any, base: Any = None, /) -> Any:
    if is_number(base) and base in (2, 10):  # exact at the powers of the base
        return by_name(f"log{int(base)}", context, x)
    natural = by_name("log", context, x)
    return natural if base is None else binary(context, ast.Div, natural, by_name("log", context, base))


@lowers(math.hypot)
def _hypot(context: Context, *coordinates: Any) -> Any:
    first, *rest = coordinates or (0.0,)
    return functools.reduce(lambda a, b: by_name("hypot", context, a, b), rest, _fabs(context, first))


@lowers(math.dist)
def _dist(context: Context, p: Any, q: Any, /) -> Any:
    first, second = fixed_items(context, p), fixed_items(context, q)
    if len(first) != len(second):
        raise Diagnostic("the points have different numbers of coordinates", "Give them the same number.")
    differences = (binary(context, ast.Sub, _floating(context, a), b) for a, b in zip(first, second, strict=True))
    return _hypot(context, *differences)


@lowers(math.degrees)
def _degrees(context: Context, x: Any, /) -> Any:
    return binary(context, ast.Mult, x, 180 / math.pi)


@lowers(math.radians)
def _radians(context: Context, x: Any, /) -> Any:
    return binary(context, ast.Mult, x, math.pi / 180)


def _on_integers(function: Any, helper: Any, context: Context, /, *operands: Any) -> Any:
    for operand in operands:
        require_integer(operand, f"an operand of `{function.__name__}`")
    if all(map(is_number, operands)):
        return function(*operands)
    dtype, strength = common_typing(operands)
    return Dynamic(context.call(helper, [Dynamic(coerce(context, o, dtype)) for o in operands], {}).value, strength)


@lowers(math.gcd)
def _gcd(context: Context, *operands: Any) -> Any:
    first, *rest = operands if len(operands) > 1 else (0, *operands)
    return functools.reduce(functools.partial(_on_integers, math.gcd, integers.gcd, context), rest, first)


@lowers(math.lcm)
def _lcm(context: Context, *operands: Any) -> Any:
    first, *rest = operands if len(operands) > 1 else (1, *operands)
    return functools.reduce(functools.partial(_on_integers, math.lcm, integers.lcm, context), rest, first)


@lowers(math.isqrt)
def _isqrt(context: Context, n: Any, /) -> Any:
    return _on_integers(math.isqrt, integers.isqrt, context, max(n, 0) if type(n) is int else n)


def _wide_float(context: Context, x: Any) -> tuple[Dynamic, Callable[[Dynamic], Dynamic]]:
    """`x` as an f32 or f64, and the way back to its own float type."""
    dtype, strength = typing_of(_floating(context, x))
    return Dynamic(coerce(context, x, widened(dtype))), lambda result: Dynamic(coerce(context, result, dtype), strength)


@lowers(math.frexp)
def _frexp(context: Context, x: Any, /) -> Any:
    if is_number(x):
        return math.frexp(to_float(context, x))
    wide, restore = _wide_float(context, x)
    fraction, exponent = context.call(layout.frexp, [wide], {})
    return restore(fraction), Dynamic(exponent.value, Strength.WEAK)


@lowers(math.ldexp)
def _ldexp(context: Context, x: Any, i: Any, /) -> Any:
    require_integer(i, "the exponent of `ldexp`")
    if is_number(x) and is_number(i):
        with np.errstate(all="ignore"):
            return float(np.ldexp(to_float(context, x), max(-9999, min(i, 9999))))
    wide, restore = _wide_float(context, x)
    exponent = coerce(context, to_float(context, i), I32)  # by way of a float, so that it saturates
    return restore(context.call(layout.ldexp, [wide, Dynamic(exponent)], {}))


@lowers(math.modf)
def _modf(context: Context, x: Any, /) -> Any:
    if is_number(x):
        return math.modf(to_float(context, x))
    wide, restore = _wide_float(context, x)
    return tuple(map(restore, context.call(rounding.modf, [wide], {})))


@lowers(math.isclose)
def _isclose(context: Context, a: Any, b: Any, *, rel_tol: Any = 1e-9, abs_tol: Any = 0.0) -> Any:
    operands = [_floating(context, operand) for operand in (a, b, rel_tol, abs_tol)]
    if any(is_number(tolerance) and tolerance < 0 for tolerance in operands[2:]):
        raise Diagnostic("a tolerance of `isclose` is negative", "Give zero or more.")
    if all(map(is_number, operands)):
        return math.isclose(*operands[:2], rel_tol=operands[2], abs_tol=operands[3])
    dtype = widened(common_typing(operands).type)
    return context.call(rounding.isclose, [Dynamic(coerce(context, operand, dtype)) for operand in operands], {})
