"""Exponentials and the hyperbolic functions, all from `exp(x) = 2 ** k * exp(r)` with `r` near zero."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from cubepy.dsl.annotations import f32, i32
from cubepy.dsl.function import func
from cubepy.dsl.intrinsics import native
from cubepy.dsl.mathematics import bitcast, fma, where
from cubepy.dsl.polyfills.coefficients import EXP, LN2
from cubepy.dsl.polyfills.layout import by_width, capped, copysign, exceeds, keep_nan, power_of_two, scaled, small_int
from cubepy.dsl.polyfills.precision import exact_sum, pin, polynomial

# Beyond these, `exp` is infinite or zero.
_RANGE = (110.0, 760.0)
# Beyond this, `exp(-x)` is lost beside 1.
_ONE_SIDED = 40.0
_LOG2_E = float(np.float32(math.log2(math.e)))
_LOG2_E_REST = math.log2(math.e) - _LOG2_E  # positive, so that an infinity keeps its sign
_ROUNDER = 1.5 * 2.0**23 + 127  # added to a number, it leaves a biased exponent in the low bits


@func
def _clamped(x: Any, limit: Any) -> Any:
    return copysign(capped(x, limit), x)


@func
def _reduce(x: Any) -> Any:
    """`k`, and `x - k log(2)` as an exact part and a small correction."""
    ln2_high, ln2_low = by_width(x, LN2)
    count = native("round", x * math.log2(math.e))
    return small_int(count), pin(x - count * ln2_high), count * -ln2_low


@func
def _expm1_near_zero(r: Any) -> Any:
    return r + r * r * polynomial(r, EXP)


@func
def exp_in_range(x: Any, extra_exponent: Any = 0) -> Any:
    """`exp(x) * 2 ** extra_exponent`, for `x` within `_RANGE`."""
    exponent, high, low = _reduce(x)
    return scaled(1 + _expm1_near_zero(high + low), exponent + extra_exponent)


@func
def exp_of_pair(pair: Any) -> Any:
    """Within about 0.7 ULP, so that a result that a float can hold comes out exactly."""
    limit = by_width(pair[0], _RANGE)
    exponent, high, low = _reduce(_clamped(pair[0], limit))
    low = pin(low + where(exceeds(pair[0], limit), 0, pair[1]))
    r, r_low = exact_sum(high, low)
    head, tail = exact_sum(r.dtype(1), r)
    return scaled(head + pin(tail + r_low * head + r * r * polynomial(r, EXP)), exponent)


@func
def exp(x: Any) -> Any:
    return keep_nan(x, exp_in_range(_clamped(x, by_width(x, _RANGE))))


@func
def exp_from_exp2(x: Any) -> Any:
    """In a third of the instructions, for f32 where the hardware's `exp2` is good to 2 ULP and `fma` is fused.

    It is `2 ** k * exp2(x * log2(e) - k)`. Where `k` is clamped, `exp2` overflows or underflows by itself.
    """
    middle = bitcast(f32(_ROUNDER), i32)
    bits = min(max(bitcast(fma(x, _LOG2_E, _ROUNDER), i32), middle - 126), middle + 126)
    minus_k = _ROUNDER - bitcast(bits, f32)
    return native("exp2", fma(x, _LOG2_E_REST, fma(x, _LOG2_E, minus_k))) * bitcast(bits << 23, f32)


@func
def exp2(x: Any) -> Any:
    inside = _clamped(x, by_width(x, _RANGE) / math.log(2))
    count = native("round", inside)
    return keep_nan(x, scaled(1 + _expm1_near_zero(pin(inside - count) * math.log(2)), small_int(count)))


@func
def _expm1_moderate(x: Any) -> Any:
    exponent, high, low = _reduce(x)
    scale = power_of_two(x, exponent)
    return scale * pin(_expm1_near_zero(high + low)) + pin(scale - 1)


@func
def expm1(x: Any) -> Any:
    return where(exceeds(x, _ONE_SIDED), exp(x) - 1, copysign(_expm1_moderate(_clamped(x, _ONE_SIDED)), x))


@func
def tanh(x: Any) -> Any:
    grown = _expm1_moderate(2 * capped(x, _ONE_SIDED / 2))
    # The second form can never pass 1, however the division rounds.
    is_large = exceeds(x, 0.55)
    share = where(is_large, 2, grown) / (grown + 2)
    return keep_nan(x, copysign(where(is_large, 1 - share, share), x))


@func
def _half_exp(x: Any) -> Any:
    """`exp(abs(x)) / 2`, which is finite a little longer than `exp` is."""
    return exp_in_range(capped(x, by_width(x, _RANGE)), -1)


@func
def sinh(x: Any) -> Any:
    grown = _expm1_moderate(capped(x, _ONE_SIDED))
    size = where(exceeds(x, _ONE_SIDED), _half_exp(x), (grown + grown / (grown + 1)) * 0.5)
    return keep_nan(x, copysign(size, x))


@func
def cosh(x: Any) -> Any:
    half = _half_exp(x)
    return keep_nan(x, half + 0.25 / capped(half, 2.0**60))
