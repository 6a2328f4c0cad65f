"""Float division and remainders. Inside a polyfill, `/` is the hardware's own: good to 2.5 ULP."""

from __future__ import annotations

import math
from typing import Any

from cubepy.dsl.annotations import f32, i32
from cubepy.dsl.function import func
from cubepy.dsl.intrinsics import native, unroll
from cubepy.dsl.mathematics import where
from cubepy.dsl.polyfills.layout import (
    copysign,
    exceeds,
    exponent_bias,
    fraction_width,
    from_bits,
    is_zero,
    isfinite,
    isnan,
    keep_nan,
    ldexp,
    negated_if,
    normal_bits,
    signbit,
    size_bits,
    to_bits,
    unsigned,
)
from cubepy.dsl.polyfills.precision import pin
from cubepy.dsl.polyfills.rounding import whole_near


@func
def full_range_quotient(a: Any, b: Any) -> Any:
    """Hardware multiplies by `1 / b`, which would be flushed to zero for the largest `b`."""
    if a.dtype is not f32:
        return a / b
    shrink = where(exceeds(b, 2.0**126), 0.25, 1.0)
    return (a * shrink) / (b * shrink)


@func
def divide(a: Any, b: Any) -> Any:
    """`a / b`, exact when that is a whole number below 2 ** 21: `49 * (1 / 49)` is not 1."""
    quotient = full_range_quotient(a, b)
    whole = native("round", quotient)  # not `whole_near`, for which an f64 needs 64-bit integers
    if a.dtype is f32:
        return where(to_bits(whole * b) == to_bits(a), whole, quotient)
    return where((whole * b == a) & (whole != quotient), whole, quotient)  # rounding may lose the sign of a zero


@func
def _integer_form(x: Any) -> Any:
    """The significand as an unsigned integer with its leading bit set, and the exponent field."""
    bits, one = normal_bits(x), 1 << fraction_width(x)
    return unsigned(bits & one - 1 | one), i32(bits >> fraction_width(x))


@func
def _spare_bits(x: Any) -> Any:
    """How far a significand can be shifted within its word."""
    return x.dtype.bits - fraction_width(x) - 1


@func
def _long_division(a: Any, b: Any) -> Any:
    """The exact remainder of `abs(a)` by `abs(b)`, and whether the quotient is odd."""
    if (not isfinite(a)) | is_zero(b) | isnan(b):
        return a.dtype(math.nan), False
    if size_bits(a) < size_bits(b):
        return from_bits(size_bits(a)), False
    rest, exponent = _integer_form(a)
    divisor, lowest = _integer_form(b)
    while True:
        step = min(exponent - lowest, _spare_bits(a))
        digit, rest = divmod(rest << step, divisor)
        exponent -= step
        if exponent == lowest:
            break
    width, word = fraction_width(a), to_bits(a).dtype
    normal = to_bits(a.dtype(rest)) + (word(lowest - exponent_bias(a) - width) << width)
    subnormal = word(rest << max(lowest - 1, 0) >> max(1 - lowest, 0))
    return from_bits(where((normal < 1 << width) | (rest == 0), subnormal, normal)), digit & 1 != 0


@func
def _magnified(x: Any) -> Any:
    return where(is_zero(x), 0, from_bits(normal_bits(x) + (64 << fraction_width(x))))


@func
def _size_less(x: Any, rest: Any) -> Any:
    """`abs(x) - rest`. A remainder of normal numbers can be subnormal, and must not be read as zero."""
    difference = pin(_magnified(x) - _magnified(rest)) * 2.0**-64
    return pin(keep_nan(rest, where(exceeds(x, 2.0**-60), abs(x) - rest, difference)))


@func
def fmod(a: Any, b: Any) -> Any:
    return copysign(_long_division(a, b)[0], a)


@func
def remainder(a: Any, b: Any) -> Any:
    rest, is_odd = _long_division(a, b)
    other = _size_less(b, rest)
    rounds_up = size_bits(other) < size_bits(rest) + size_bits(rest).dtype(is_odd)
    return negated_if(signbit(a) != (rounds_up & isfinite(rest)), where(rounds_up & isfinite(rest), other, rest))


@func
def mod(a: Any, b: Any) -> Any:
    rest = _long_division(a, b)[0]
    return copysign(where((signbit(a) != signbit(b)) & (not is_zero(rest)), _size_less(b, rest), rest), b)


@func
def _rounded_quotient(a: Any, b: Any) -> Any:
    """`abs(a / b)` correctly rounded, for finite operands."""
    rest, a_exponent = _integer_form(a)
    divisor, b_exponent = _integer_form(b)
    is_short, length = rest < divisor, fraction_width(a) + 1
    rest, quotient = (rest << i32(is_short)) - divisor, divisor.dtype(1)
    for done in unroll(range(0, length, _spare_bits(a))):
        step = min(_spare_bits(a), length - done)
        digit, rest = divmod(rest << step, divisor)
        quotient = quotient << step | digit
    # A quotient is never halfway between two floats.
    return ldexp(a.dtype(quotient + 1 >> 1), a_exponent - b_exponent - i32(is_short) - fraction_width(a))


@func
def floor_div(a: Any, b: Any) -> Any:
    """CPython's steps and roundings, on sizes: take off the remainder, divide, and snap to a whole number."""
    rest, is_negative = _long_division(a, b)[0], signbit(a) != signbit(b)
    multiple = _size_less(a, rest)
    size = whole_near(full_range_quotient(multiple, abs(b)))
    if exceeds(size, 2.0**20):
        size = where(is_zero(multiple), 0, _rounded_quotient(multiple, b))
    signed = negated_if(is_negative, pin(size + a.dtype(is_negative & (not is_zero(rest)))))
    below = native("floor", signed)
    result = negated_if(is_negative, abs(where(signed - below > 0.5, below + 1, below)))
    by_zero = is_zero(b) & (not is_zero(a)) & (not isnan(a))
    return where(isnan(rest), where(by_zero, negated_if(is_negative, a.dtype(math.inf)), rest), result)
