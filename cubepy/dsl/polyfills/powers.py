"""Powers, as `exp(y log(x))` in pairs of floats: the product magnifies the logarithm's error."""

from __future__ import annotations

import math
from typing import Any

from cubepy.dsl.function import func
from cubepy.dsl.intrinsics import native
from cubepy.dsl.mathematics import where
from cubepy.dsl.polyfills.coefficients import THIRD
from cubepy.dsl.polyfills.exponentials import exp_of_pair
from cubepy.dsl.polyfills.layout import (
    capped,
    copysign,
    is_zero,
    isfinite,
    isinf,
    keep_nan,
    negated_if,
    signbit,
    size_bits,
    to_bits,
)
from cubepy.dsl.polyfills.logarithms import log_as_pair
from cubepy.dsl.polyfills.precision import constant_pair, pair_product


@func
def is_whole(x: Any) -> Any:
    return size_bits(native("floor", x)) == size_bits(x)


@func
def power(base: Any, exponent: Any) -> Any:
    # Past this even number, every result is 0, 1 or infinite.
    bounded = copysign(capped(exponent, 2.0**70), exponent)
    size = exp_of_pair(pair_product(log_as_pair(base), (bounded, base.dtype(0))))
    is_extreme = is_zero(base) | isinf(base)
    size = where(is_extreme, where(is_zero(base) == signbit(exponent), math.inf, base.dtype(0)), size)
    result = negated_if(signbit(base) & is_whole(bounded) & (not is_whole(bounded * 0.5)), size)
    result = where(signbit(base) & (not is_extreme) & (not is_whole(bounded)), math.nan, result)
    is_one = is_zero(exponent) | (to_bits(base) == to_bits(base.dtype(1)))
    return where(is_one, 1, keep_nan(base, keep_nan(exponent, result)))


@func
def cbrt(x: Any) -> Any:
    size = exp_of_pair(pair_product(log_as_pair(x), constant_pair(x, THIRD)))
    return where(isfinite(x) & (not is_zero(x)), copysign(size, x), x)
