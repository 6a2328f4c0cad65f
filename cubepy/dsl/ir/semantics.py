"""What each arithmetic instruction means, in NumPy.

This is the definition: constant folding and the `cpu` device run it, and every GPU is tested
against it. Callers silence NumPy's floating-point warnings.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from cubepy.dsl.ir.opcodes import Op
from cubepy.dsl.types import BF16, ScalarType, convert, from_storage, round_to_bf16, to_storage

Function = Callable[..., Any]


def _unsigned(values: Any) -> Any:
    return np.asarray(values).view(f"u{values.dtype.itemsize}")


def _masked(value: Any, count: Any) -> Any:
    return count & (8 * value.dtype.itemsize - 1)


def _in_f64(function: Function) -> Function:
    """Round once, from f64: NumPy's own f32 functions vary with the processor by several ULP."""
    return lambda *operands: function(*(np.asarray(o, np.float64) for o in operands)).astype(operands[0].dtype)


def _power(base: Any, exponent: Any) -> Any:
    if base.dtype.kind == "f":
        return _in_f64(np.power)(base, exponent)
    # A negative power of an integer is a fraction, cut toward zero.
    fraction = np.where(np.abs(base) == 1, np.power(base, exponent & 1), base.dtype.type(0))
    return np.where(exponent < 0, fraction, np.power(base, np.maximum(exponent, 0)))


def _fma(a: Any, b: Any, c: Any) -> Any:
    return (np.multiply(a, b, dtype=np.float64) + c).astype(a.dtype)


def _from_math(function: Function, at_pole: Callable[[float], float] = lambda _: math.nan) -> Function:
    """Vectorise a `math` function that NumPy lacks."""

    def total(value: float) -> float:
        try:
            return float(function(value))
        except ValueError:
            return at_pole(value)
        except OverflowError:
            return math.inf if function is _lgamma else math.copysign(math.inf, value)

    each = np.frompyfunc(total, 1, 1)
    return lambda values: np.asarray(each(values), np.float64).astype(values.dtype)


def _lgamma(x: float) -> float:
    """CPython's loses digits to cancellation between the poles."""
    return math.log(abs(math.gamma(x))) if -100 < x < -1 else math.lgamma(x)


def _dot_bytes(a: Any, b: Any) -> Any:
    """Of two i32, as four signed bytes each."""
    return sum((a << shift >> 24) * (b << shift >> 24) for shift in range(0, 32, 8))


def _leading_zeros(values: Any) -> Any:
    smeared = _unsigned(values)
    for shift in (1, 2, 4, 8, 16, 32):
        smeared = smeared | smeared >> shift
    return np.bitwise_count(~smeared).astype(values.dtype)


def _trailing_zeros(values: Any) -> Any:
    bits = _unsigned(values)
    return np.bitwise_count(~bits & (bits - 1)).astype(values.dtype)


def _reverse_bits(values: Any) -> Any:
    bits, width = _unsigned(values), 8 * values.dtype.itemsize
    flipped = sum((bits >> k & 1) << (width - 1 - k) for k in range(width))
    return np.asarray(flipped).astype(values.dtype)


def _nearest_remainder(left: Any, right: Any) -> Any:
    """IEEE 754's remainder, whose quotient is rounded to even."""
    size = np.abs(right).astype(np.float64)
    rest = np.fmod(np.abs(left).astype(np.float64), 2 * size)
    rest = np.where(rest > size / 2, np.where(rest - size >= size / 2, rest - size - size, rest - size), rest)
    return np.where(np.signbit(left), -rest, rest).astype(left.dtype)


def _cube_root(x: Any) -> Any:
    """In a wider type, since glibc's own is off by up to 4 ULP in f64."""
    return np.cbrt(x.astype(np.longdouble if x.dtype == np.float64 else np.float64)).astype(x.dtype)


# Float functions, by name. All operands have one type, which is also the result's.
FLOAT_MATH: dict[str, Function] = {
    **{
        name: _in_f64(getattr(np, name))
        for name in (
            *("exp", "exp2", "expm1", "log", "log2", "log10", "log1p"),
            *("sin", "cos", "tan", "asin", "acos", "atan", "atan2", "hypot"),
            *("sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
        )
    },
    **{name: getattr(np, name) for name in ("sqrt", "floor", "ceil", "trunc", "copysign", "fmod")},
    "nextafter": lambda x, target: np.where(x == target, target, np.nextafter(x, target)),
    "cbrt": _cube_root,
    "round": np.rint,
    "rsqrt": _in_f64(lambda x: 1 / np.sqrt(x)),
    "remainder": _nearest_remainder,
    "erf": _from_math(math.erf),
    "erfc": _from_math(math.erfc),
    "gamma": _from_math(math.gamma, lambda x: math.copysign(math.inf, x) if x == 0 else math.nan),
    "lgamma": _from_math(_lgamma, lambda _: math.inf),
}
# Float tests, which give a bool.
FLOAT_TESTS: dict[str, Function] = {name: getattr(np, name) for name in ("isnan", "isinf", "isfinite", "signbit")}
INTEGER_MATH: dict[str, Function] = {
    "count_ones": lambda x: np.bitwise_count(_unsigned(x)).astype(x.dtype),
    "leading_zeros": _leading_zeros,
    "trailing_zeros": _trailing_zeros,
    "reverse_bits": _reverse_bits,
}
MATH: dict[str, Function] = {**FLOAT_MATH, **FLOAT_TESTS, **INTEGER_MATH, "abs": np.abs}
BINARY_MATH = frozenset({"atan2", "hypot", "copysign", "fmod", "nextafter", "remainder"})

# The drivers' own functions: fast, loosely rounded, and undefined outside their domains.
NATIVE: dict[str, Function] = {
    name: MATH[name]
    for name in (
        *("abs", "sqrt", "rsqrt", "exp2", "log2", "sin", "cos", "floor", "ceil", "trunc", "round"),
        *("count_ones", "reverse_bits"),
    )
} | {"dot_bytes": _dot_bytes}  # only where `Limits.has_integer_dots`

_OPERATORS: dict[Op, Function] = {
    Op.ADD: np.add,
    Op.SUB: np.subtract,
    Op.MUL: np.multiply,
    Op.DIV: np.divide,
    Op.NEG: np.negative,
    Op.FMA: _fma,
    Op.MIN: np.minimum,
    Op.MAX: np.maximum,
    Op.AND: np.bitwise_and,
    Op.OR: np.bitwise_or,
    Op.XOR: np.bitwise_xor,
    Op.NOT: np.invert,
    Op.EQ: np.equal,
    Op.NE: np.not_equal,
    Op.LT: np.less,
    Op.LE: np.less_equal,
    Op.GT: np.greater,
    Op.GE: np.greater_equal,
    Op.SELECT: np.where,
    Op.FLOOR_DIV: np.floor_divide,
    Op.MOD: np.mod,
    Op.POW: _power,
    Op.SHL: lambda value, count: np.left_shift(value, _masked(value, count)),
    Op.SHR: lambda value, count: np.right_shift(value, _masked(value, count)),
    Op.QUOTIENT: np.floor_divide,
    Op.SHIFT_LEFT: np.left_shift,
    Op.SHIFT_RIGHT: np.right_shift,
}


def meaning(op: Op, detail: Any, source: ScalarType, result: ScalarType) -> Function:
    """The NumPy function for a scalar instruction whose first operand has type `source`."""
    if op in (Op.CONVERT, Op.CAST):
        return lambda value: convert(np.asarray(value), result)
    if op is Op.BITCAST:
        return lambda value: np.asarray(value).view(result.dtype)
    if op is Op.TO_BITS:
        return lambda value: _unsigned(to_storage(np.asarray(value), source)).astype(np.uint32)
    if op is Op.FROM_BITS:
        return lambda bits: _from_bits(np.asarray(bits).astype(f"u{result.size}"), result)
    function = MATH[detail] if op is Op.MATH else NATIVE[detail] if op is Op.NATIVE else _OPERATORS[op]
    if result is BF16 and detail == "nextafter":
        return _next_bf16
    if result is BF16:
        return lambda *operands: round_to_bf16(function(*operands))
    return function


def _next_bf16(value: Any, target: Any) -> Any:
    """Take one f32 step, and carry on in the same direction to a bf16."""
    stepped = np.nextafter(value, target)
    grew = _unsigned(np.abs(stepped)) > _unsigned(np.abs(value))
    bits = (_unsigned(stepped) + grew * np.uint32(0xFFFF)) & np.uint32(0xFFFF0000)
    return np.where(np.isnan(stepped), stepped, np.asarray(bits).view(np.float32))


def _from_bits(bits: Any, result: ScalarType) -> Any:
    if result.is_bool:
        return bits != 0
    return from_storage(bits, result) if result is BF16 else bits.view(result.dtype)
