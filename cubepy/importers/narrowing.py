"""A model's 64-bit integers on a device that holds them in 32 bits: each result is right, or it raises."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from cubepy.dsl.mathematics import isinf, isnan
from cubepy.dsl.types import F32, ScalarType, widened
from cubepy.tensors import Tensor
from cubepy.tensors.ops import integer_totals, overflow

NARROWED = (
    "Bundles, and devices without i64, hold a model's 64-bit integers in 32 bits. Keep its numbers within that, or "
    "run it unexported on a device with i64, such as `cpu`."
)


def checked(result: Tensor, function: Callable[..., Any], operands: Sequence[Any], message: str) -> Tensor:
    """`result`, which raises unless it is near what `function` makes of the operands in f32."""
    estimate = function(*(each.astype(F32) if isinstance(each, Tensor) else each for each in operands))
    return overflow.checked(result, integer_totals.is_near(result, estimate), message)


def converted(x: Tensor, dtype: ScalarType, message: str) -> Tensor:
    """`astype`, to an integer dtype that must hold the result.

    What is not finite has no defined result at any width. Models do cast it, as T5 does `log(0)`, and then discard it.
    """
    if not x.dtype.is_float:
        return overflow.narrowed(x, dtype, message)
    wide = x.astype(widened(x.dtype))
    fits = (wide >= dtype.lowest) & (wide < dtype.highest + 1) if dtype.is_signed else wide < dtype.highest + 1
    return overflow.checked(x.astype(dtype), fits | isnan(wide) | isinf(wide), message)
