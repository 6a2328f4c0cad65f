"""The error and gamma functions."""

from __future__ import annotations

import math
from typing import Any

from cubepy.dsl.function import func
from cubepy.dsl.intrinsics import native
from cubepy.dsl.mathematics import where
from cubepy.dsl.polyfills.coefficients import ERF, ERF_TAIL, ERFC, GAMMA, LOG_SQRT_TAU, STIRLING
from cubepy.dsl.polyfills.exponentials import exp_in_range, exp_of_pair
from cubepy.dsl.polyfills.layout import (
    by_width,
    capped,
    copysign,
    exceeds,
    is_zero,
    isinf,
    keep_nan,
    negated_if,
    signbit,
    small_int,
)
from cubepy.dsl.polyfills.logarithms import log, log1p, log_as_pair
from cubepy.dsl.polyfills.powers import is_whole
from cubepy.dsl.polyfills.precision import (
    constant_pair,
    exact_product,
    exact_sum,
    pair_product,
    pair_sum,
    pin,
    polynomial,
)
from cubepy.dsl.polyfills.rounding import whole_near
from cubepy.dsl.polyfills.trigonometry import sin_in_quadrant

_STIRLING_FROM = 8.0
# Beyond this, lgamma is x (log(x) - 1).
_HUGE = 2.0**60


@func
def erf(x: Any) -> Any:
    size = capped(x, by_width(x, (4.0, 6.0)))
    near = size * polynomial(size * size, ERF)
    far = 1 - exp_in_range(polynomial(size - 2.5, ERF_TAIL) - size * size)
    return keep_nan(x, copysign(where(exceeds(x, 1), far, near), x))


@func
def erfc(x: Any) -> Any:
    size = capped(x, by_width(x, (11.0, 28.0)))
    factor = polynomial((size - 2) / (size + 2), ERFC) / (1 + 2 * size)
    tail = where(is_zero(x), 1, factor * exp_of_pair(exact_product(size, -size)))
    return keep_nan(x, where(signbit(x), 2 - tail, tail))


@func
def rough_erfc(x: Any) -> Any:
    """Of an f32, to within 1e-4 of the result, for a third of the work. NaN gives 0 or 2."""
    size = capped(x, 11.0)
    factor = polynomial((size - 2) / (size + 2), ERFC) / (1 + 2 * size)
    tail = factor * native("exp2", size * size * -math.log2(math.e))
    return where(signbit(x), 2 - tail, tail)


@func
def _shift_to_two(x: Any) -> Any:
    """`g`, `p`, and whether `gamma(x)` is `(1 + g) * p` rather than `(1 + g) / p`."""
    whole = whole_near(x)
    offset, count, product = pin(x - whole), small_int(whole), x.dtype(1)
    for step in range(min(count, 2), max(count, 2)):
        product *= offset + x.dtype(step)
    return pin(offset * polynomial(offset, GAMMA)), product, count >= 2


@func
def _stirling(x: Any) -> Any:
    """`lgamma(x)` as a pair, and whether `gamma(x)` is negative, for `abs(x)` of 8 or more."""
    size, zero = capped(x, _HUGE), x.dtype(0)
    inverse = 1 / size
    total = pair_sum(pair_product(exact_sum(size, x.dtype(-0.5)), log_as_pair(size)), (-size, zero))
    constant, constant_low = constant_pair(x, LOG_SQRT_TAU)
    total = pair_sum(total, (constant, constant_low + inverse * polynomial(inverse * inverse, STIRLING)))
    if not signbit(x):
        return total, False
    # The reflection formula, in logarithms because gamma(-x) overflows first.
    halves = whole_near(2 * size)
    quadrant = small_int(pin(halves - 4 * native("floor", halves * 0.25)))
    sine = sin_in_quadrant(quadrant, pin(size - halves * 0.5) * math.pi)
    high, low = pair_sum(total, log_as_pair(size * sine * (1 / math.pi)))
    return (-high, -low), not signbit(sine)


@func
def gamma(x: Any) -> Any:
    if exceeds(x, _STIRLING_FROM):
        logarithm, is_negative = _stirling(x)
        result = negated_if(is_negative, exp_of_pair(logarithm))
    else:
        excess, product, multiplies = _shift_to_two(x)
        result = where(multiplies, (1 + excess) * product, (1 + excess) / product)
    result = where(signbit(x) & (is_whole(x) | isinf(x)), math.nan, result)
    return keep_nan(x, where(is_zero(x), copysign(x.dtype(math.inf), x), result))


@func
def lgamma(x: Any) -> Any:
    if exceeds(x, _STIRLING_FROM):
        result = where(exceeds(x, _HUGE), x * pin(log(x) - 1), _stirling(x)[0][0])
    else:
        excess, product, multiplies = _shift_to_two(x)
        result = log1p(excess) + negated_if(not multiplies, log(abs(product)))
        result = where(is_zero(result), 0, result)
    return keep_nan(x, where(is_zero(x) | isinf(x) | signbit(x) & is_whole(x), math.inf, result))
