"""Division that is rounded as a CPU rounds it, for where the last bit decides an index. A GPU's may be 3 ULP off."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from cubepy.dsl.annotations import f32, i32, u32
from cubepy.dsl.function import func
from cubepy.dsl.mathematics import bitcast
from cubepy.dsl.types import F32
from cubepy.tensors.ops import arithmetic
from cubepy.tensors.ops.operators import PRIMITIVES
from cubepy.tensors.ops.views import broadcast_to
from cubepy.tensors.tensor import Tensor, apply


@func
def _long_division(a: f32, b: f32) -> tuple[f32, f32]:
    """The nearest quotient, and what it falls short by. `b` is positive, and nothing is subnormal or infinite."""
    top, bottom = bitcast(abs(a), u32), bitcast(b, u32)
    rest, divisor = top & 0x7FFFFF | 0x800000, bottom & 0x7FFFFF | 0x800000
    exponent = i32(top >> 23) - i32(bottom >> 23) + 127 - i32(rest < divisor)
    rest, digits = (rest << u32(rest < divisor)) - divisor, u32(0)
    for _ in range(3):
        digits, rest = digits << 8 | (rest << 8) // divisor, (rest << 8) % divisor
    nearest = bitcast((u32(exponent) << 23) + (digits + 1 >> 1), f32)  # no quotient is halfway between two floats
    error = (f32(rest) / f32(divisor) - f32(digits & 1)) * bitcast(u32(exponent - 24) << 23, f32)
    sign = f32(a > 0) - f32(a < 0)
    return (sign * nearest, sign * error) if a != 0 else (a, a)


@func
def _nearest(a: f32, b: f32) -> f32:
    return _long_division(a, b)[0]


@func
def _error(a: f32, b: f32) -> f32:
    return _long_division(a, b)[1]


def _error_in_numpy(a: Any, b: Any) -> Any:
    return (a.astype(np.float64) / b - a / b).astype(np.float32)


_NEAREST = replace(PRIMITIVES["divide"][0], name="nearest_quotient", function=_nearest)
_ERROR = replace(_NEAREST, name="quotient_error", function=_error, numpy=_error_in_numpy, gradient=None)


def _applied(primitive: Any, a: Tensor, b: Tensor) -> Tensor:
    shape = arithmetic.common_shape("divide", [a.shape, b.shape])
    return apply(primitive, [broadcast_to(a, shape), broadcast_to(b, shape)])


def nearest_quotient(a: Tensor, b: Tensor) -> Tensor:
    """`a / b`, for a positive `b`. In f32 it has the same bits on every device."""
    return _applied(_NEAREST, a, b) if a.dtype is F32 else a / b


def quotient_error(a: Tensor, b: Tensor) -> Tensor:
    """The true quotient less `nearest_quotient`."""
    return _applied(_ERROR, a, b) if a.dtype is F32 else a * 0
