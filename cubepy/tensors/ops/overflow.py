"""Checks, on the device, that numbers fit their dtype. One that does not is a `RangeError` when it is read."""

from __future__ import annotations

import functools
from contextvars import ContextVar
from typing import Any

from cubepy.dsl.function import func
from cubepy.dsl.intrinsics import check_range
from cubepy.dsl.mathematics import isinf, where
from cubepy.dsl.types import F16, F32, F64, I32, I64, U64, ScalarType, largest_float, widened
from cubepy.tensors.graph import Elementwise
from cubepy.tensors.ops import bounds
from cubepy.tensors.tensor import Tensor, apply

# What to advise instead of `dtype=`, where the user did not write the call, as in an imported model.
advice: ContextVar[str | None] = ContextVar("advice", default=None)

# Such numbers are what masks are written with. Where a half is to hold one, its own lowest number does the same job.
LOWEST_MASK, HIGHEST_MASK = -largest_float(F32), -1e8


@functools.cache
def _check(message: str) -> Elementwise:
    @func
    def check(value: Any, fits: bool) -> Any:
        check_range(fits, message)
        return value

    # With no NumPy form, so that it is reported the same way on every device.
    return Elementwise(
        "range_check", lambda x, fits: (x.shape, x.dtype), None, lambda grad, *_: (grad, None), check, is_total=False
    )


def checked(x: Tensor, fits: Tensor, message: str) -> Tensor:
    """`x`, which raises unless `fits` is true throughout. They have one shape."""
    return apply(_check(message), [x, fits])


def narrowed(x: Tensor, dtype: ScalarType, message: str) -> Tensor:
    """Integers as another integer dtype, which must hold them."""
    if dtype.holds(*bounds.bounds(x)):
        return x.astype(dtype)
    return checked(x.astype(dtype), (x >= dtype.lowest) & (x <= dtype.highest), message)


def may_become_infinite(x: Tensor, dtype: ScalarType) -> bool:
    if x.dtype.is_float:
        return dtype.is_float and dtype is not x.dtype and largest_float(x.dtype) > largest_float(dtype)
    return dtype is F16 and max(map(abs, bounds.bounds(x))) > largest_float(F16)


def converted(x: Tensor, dtype: ScalarType) -> Tensor:
    """`astype` for a conversion that the user did not spell out, in which no finite number becomes infinite."""
    if not may_become_infinite(x, dtype):
        return x.astype(dtype)
    if x.dtype.is_float and dtype.size == 2:
        is_mask = (x >= LOWEST_MASK) & (x <= min(HIGHEST_MASK, -largest_float(dtype)))
        x = where(is_mask, -largest_float(dtype), x)
    narrow = x.astype(dtype)
    message = f"a number is too large for {dtype}. Use a wider dtype, or .astype(cb.{dtype}) to let it become infinite."
    return checked(narrow, isinf(narrow) == isinf(x), message)


def _has(x: Tensor, feature: str) -> bool:
    return feature in x._node.queue.target.features


def widest(x: Tensor) -> ScalarType:
    """The widest integer dtype on the device of `x` that holds its elements."""
    if _has(x, "i64"):
        return U64 if x.dtype is U64 else I64
    return I32 if x.dtype.size == 1 else x.dtype


def of_total(what: str, x: Tensor, dtype: ScalarType, is_sum: bool = False) -> str:
    """The message for a total of `dtype` on the device of `x`. A wider `dtype=` could let a product wrap unseen."""
    if dtype is not widened(dtype):
        wider = I32
    elif dtype.size == 4 and _has(x, "i64"):
        wider = I64
    else:
        wider = F64 if _has(x, "f64") else F32
    way = f"Pass dtype=cb.{wider}" if is_sum or wider.is_float else f"Convert the operands with .astype(cb.{wider})"
    own = f"{way}{' for a rounded result' * wider.is_float}, or pass dtype=cb.{dtype} to let it wrap."
    return f"{what} does not fit in {dtype}. {advice.get() or own}"
