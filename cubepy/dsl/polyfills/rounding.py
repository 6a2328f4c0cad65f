"""Rounding to whole numbers, and to narrower floats."""

from __future__ import annotations

from typing import Any

from cubepy.dsl.annotations import f32
from cubepy.dsl.function import func
from cubepy.dsl.intrinsics import native
from cubepy.dsl.mathematics import where
from cubepy.dsl.polyfills.layout import copysign, from_bits, isinf, to_bits
from cubepy.dsl.polyfills.precision import pin


@func
def absolute(x: Any) -> Any:
    return native("abs", x)


@func
def whole_near(x: Any) -> Any:
    """Ties go to even. On some processors lavapipe's own `round` and `trunc` leave an f64 above 2²⁴ as it is."""
    if x.dtype.size < 8:
        return native("round", x)
    below = native("floor", abs(x))
    rest, is_odd = abs(x) - below, native("floor", below * 0.5) * 2 != below
    return copysign(where((rest > 0.5) | (rest == 0.5) & is_odd, below + 1, below), x)


# Drivers may lose the sign of a zero result.
@func
def floor(x: Any) -> Any:
    return copysign(native("floor", x), x)


@func
def ceil(x: Any) -> Any:
    return copysign(native("ceil", x), x)


@func
def trunc(x: Any) -> Any:
    return copysign(native("floor", abs(x)) if x.dtype.size == 8 else native("trunc", x), x)


@func
def nearest(x: Any) -> Any:
    return copysign(whole_near(x), x)


@func
def modf(x: Any) -> Any:
    return copysign(where(isinf(x), 0, x - trunc(x)), x), trunc(x)


@func
def to_odd_f32(x: Any) -> Any:
    """An f64 cut to f32 with its last bit set if anything was lost, so that it can be rounded again."""
    bits, spare = to_bits(x), (1 << 29) - 1
    return pin(f32(from_bits((bits | (bits & spare) + spare) & ~spare)))


@func
def isclose(a: Any, b: Any, relative: Any, least: Any) -> Any:
    allowed = max(relative * max(abs(a), abs(b)), least)
    return (a == b) | (not isinf(a)) & (not isinf(b)) & (abs(a - b) <= allowed)
