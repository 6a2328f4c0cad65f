"""Square roots. The drivers' own are undefined at zero, infinity and below zero."""

from __future__ import annotations

import math
from typing import Any

from cubepy.dsl.function import func
from cubepy.dsl.intrinsics import native
from cubepy.dsl.mathematics import where
from cubepy.dsl.polyfills.layout import (
    by_width,
    copysign,
    exceeds,
    from_bits,
    is_tiny,
    isfinite,
    isinf,
    signbit,
    size_bits,
    to_bits,
)
from cubepy.dsl.polyfills.precision import pin
from cubepy.dsl.polyfills.rounding import whole_near


@func
def sqrt(x: Any) -> Any:
    """Exact for the square of a whole number, so that `int(sqrt(49))` is 7."""
    root = native("sqrt", x)
    whole = whole_near(root)
    root = where(to_bits(whole * whole) == to_bits(x), whole, root)
    return where(is_tiny(x), copysign(x.dtype(0), x), where(signbit(x), math.nan, where(isfinite(x), root, x)))


@func
def rsqrt(x: Any) -> Any:
    root = where(isfinite(x), native("rsqrt", x), where(isinf(x), 0, x))
    return where(is_tiny(x), copysign(x.dtype(math.inf), x), where(signbit(x), math.nan, root))


@func
def hypot(a: Any, b: Any) -> Any:
    larger, limit = from_bits(max(size_bits(a), size_bits(b))), by_width(a, (2.0**40, 2.0**400))
    is_huge, is_ordinary, factor = exceeds(larger, limit), exceeds(larger, 1 / limit), by_width(a, (2.0**90, 2.0**700))
    into = where(is_huge, 1 / factor, where(is_ordinary, a.dtype(1), factor))
    back = where(is_huge, factor, where(is_ordinary, a.dtype(1), 1 / factor))
    x, y = pin(a * into), pin(b * into)
    return where(isinf(a) | isinf(b), math.inf, sqrt(x * x + y * y) * back)
