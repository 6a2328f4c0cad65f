"""Sums, products, means and extremes along axes."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from cubepy.dsl import mathematics
from cubepy.dsl.annotations import DType
from cubepy.dsl.types import BOOL, I32, HostArray, ScalarType, widened
from cubepy.errors import DTypeError, ShapeError
from cubepy.kernels.layout import Shape
from cubepy.tensors.graph import Reducing, Saves
from cubepy.tensors.ops import checks, creation, cumulative, integer_totals, operators, views
from cubepy.tensors.tensor import Axes, Tensor, apply


@functools.lru_cache(maxsize=256)
def _reduced_shape(shape: Shape, axes: tuple[int, ...], keepdims: bool) -> Shape:
    return tuple(1 if axis in axes else size for axis, size in enumerate(shape) if keepdims or axis not in axes)


def _reducing(name: str, numpy: Any, gradient: Any, saves: Saves = Saves.ALL) -> Reducing:
    """Its settings are the axes, the dtype and `keepdims`. `gradient` sees the reduced axes kept in any case."""

    def kept_gradient(
        grad: Tensor, result: Tensor, x: Tensor, axes: tuple[int, ...], dtype: ScalarType, keepdims: bool
    ) -> tuple[Tensor]:
        if not keepdims:
            grad, result = (each.reshape(_reduced_shape(x.shape, axes, True)) for each in (grad, result))
        return (gradient(grad, result, x, axes, dtype),)

    return Reducing(
        name,
        result=lambda x, axes, dtype, keepdims: (_reduced_shape(x.shape, axes, keepdims), dtype),
        numpy=numpy,
        gradient=kept_gradient,
        reduction=lambda dtype: operators.combination(name, dtype),
        saves=saves,
    )


def _sum_in_numpy(x: HostArray, axes: tuple[int, ...], dtype: ScalarType, keepdims: bool) -> Any:
    # NumPy adds pairwise only along the last axis, so f32 would drift along the others.
    return x.sum(axes, np.float64 if dtype.is_float else dtype.dtype, keepdims=keepdims)


def _extreme_in_numpy(name: str, x: HostArray, axes: tuple[int, ...], dtype: ScalarType, keepdims: bool) -> Any:
    neutral = {} if x.size else {"initial": operators.combination(name, dtype).neutral}
    return getattr(x, name)(axes, keepdims=keepdims, **neutral)


def _extreme_gradient(grad: Tensor, result: Tensor, x: Tensor, axes: tuple[int, ...], dtype: ScalarType) -> Any:
    is_extreme = _matches(x, result)  # ties share equally
    share = grad.astype(widened(dtype)) / is_extreme.sum(axes, keepdims=True)  # a half cannot hold the count
    return mathematics.where(is_extreme, share.astype(dtype), 0)


def _prod_gradient(grad: Tensor, result: Tensor, x: Tensor, axes: tuple[int, ...], dtype: ScalarType) -> Any:
    return (grad * cumulative.product_of_others(x.astype(widened(dtype)), axes)).astype(x.dtype)


SUM = _reducing(
    "sum",
    numpy=_sum_in_numpy,
    gradient=lambda grad, y, x, axes, dtype: views.broadcast_to(grad.astype(x.dtype), x.shape),
    saves=Saves.NOTHING,
)
PROD = _reducing(
    "prod",
    numpy=lambda x, axes, dtype, keepdims: x.prod(axes, widened(dtype).dtype, keepdims=keepdims),
    gradient=_prod_gradient,
)
MAX, MIN = (_reducing(name, functools.partial(_extreme_in_numpy, name), _extreme_gradient) for name in ("max", "min"))


def _matches(x: Tensor, extreme: Tensor) -> Any:
    return (x == extreme) | mathematics.isnan(x) if x.dtype.is_float else x == extreme


def reduced_axes(name: str, x: Tensor, axis: Axes) -> tuple[int, ...]:
    checks.require_tensor(name, x)
    return tuple(range(x.ndim)) if axis is None else tuple(sorted(checks.as_axes(axis, x.shape)))


def extreme_or_neutral(primitive: Reducing, x: Tensor, axes: tuple[int, ...], keepdims: bool) -> Tensor:
    """`MAX` or `MIN`, which along an empty axis give the opposite end of the dtype."""
    return apply(primitive, [x], axes, x.dtype, bool(keepdims))


def _reduce(primitive: Reducing, x: Tensor, axes: tuple[int, ...], keepdims: bool, dtype: ScalarType) -> Tensor:
    if primitive in (MAX, MIN) and 0 in (x.shape[axis] for axis in axes):
        raise ShapeError(f"there is no {primitive.name} along an empty axis of shape {x.shape}")
    return apply(primitive, [x], axes, dtype, bool(keepdims))


def accumulated(name: str, x: Tensor, dtype: DType) -> tuple[Tensor, ScalarType]:
    """What a sum or product reads, and the dtype that it gives."""
    if dtype is None:
        return x, I32 if x.dtype.size == 1 else x.dtype
    x = x.astype(dtype)
    if x.dtype is BOOL:
        raise DTypeError(f"{name} gives numbers, not bool. Use any or all.")
    return x, x.dtype


def sum(x: Tensor, axis: Axes = None, *, dtype: DType = None, keepdims: bool = False) -> Tensor:
    """Bools and 8-bit integers add up as i32, and halves in f32. An overflow raises, or with a `dtype` wraps."""
    axes = reduced_axes("sum", x, axis)
    x, total = accumulated("sum", x, dtype)
    if total.is_float or dtype is not None:
        return _reduce(SUM, x, axes, keepdims, total)
    return integer_totals.checked_sum(x, _count(x, axes), total, _summing(axes, keepdims))


def _count(x: Tensor, axes: tuple[int, ...]) -> int:
    return math.prod(x.shape[axis] for axis in axes)


def _summing(axes: tuple[int, ...], keepdims: bool) -> integer_totals.Combine:
    return lambda x, dtype: _reduce(SUM, x, axes, keepdims, dtype)


def prod(x: Tensor, axis: Axes = None, *, dtype: DType = None, keepdims: bool = False) -> Tensor:
    """The product, with the dtypes of `sum`."""
    axes = reduced_axes("prod", x, axis)
    x, total = accumulated("prod", x, dtype)

    def multiply(factors: Tensor, dtype: ScalarType) -> Tensor:
        return _reduce(PROD, factors, axes, keepdims, dtype)

    if total.is_float or dtype is not None:
        return multiply(x, total)
    return integer_totals.checked_product("prod", x, _count(x, axes), total, multiply)


def count_nonzero(x: Tensor, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    axes = reduced_axes("count_nonzero", x, axis)
    return _reduce(SUM, x.astype(BOOL), axes, keepdims, I32)


def any(x: Tensor, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Whether some element is other than zero, as NaN is."""
    return count_nonzero(x, reduced_axes("any", x, axis), keepdims=keepdims) > 0


def all(x: Tensor, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Whether no element is zero."""
    axes = reduced_axes("all", x, axis)
    return count_nonzero(x, axes, keepdims=keepdims) == _count(x, axes)


def mean(x: Tensor, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    axes = reduced_axes("mean", x, axis)
    count = _count(x, axes)
    if x.dtype.is_float:
        return (_reduce(SUM, x, axes, keepdims, widened(x.dtype)) / count).astype(x.dtype)
    return integer_totals.rounded_sum(x, count, _summing(axes, keepdims)) / count


def _extreme(primitive: Reducing, x: Tensor, axis: Axes, keepdims: bool) -> Tensor:
    name = primitive.name
    if isinstance(axis, Tensor):  # as in PyTorch's `x.max(y)`
        raise DTypeError(f"{name} takes an axis, not a tensor. To compare two tensors, write cb.{name}imum(x, y).")
    return _reduce(primitive, x, reduced_axes(name, x, axis), keepdims, x.dtype)


def max(x: Tensor, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The greatest elements, or NaN where there is one."""
    return _extreme(MAX, x, axis, keepdims)


def min(x: Tensor, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The least elements, or NaN where there is one."""
    return _extreme(MIN, x, axis, keepdims)


def _first_extreme(primitive: Reducing, x: Tensor, axis: int | None, keepdims: bool) -> Tensor:
    axes = reduced_axes(f"arg{primitive.name}", x, axis)
    if axis is not None and len(axes) != 1:
        raise DTypeError(f"arg{primitive.name} takes one axis or None, not {axis!r}")
    x = x.detach()
    along = tuple(size if k in axes else 1 for k, size in enumerate(x.shape))
    matches = _matches(x, _reduce(primitive, x, axes, True, x.dtype))
    return min(
        mathematics.where(matches, creation.flat_index(x._node.queue, along), I32.highest), axes, keepdims=keepdims
    )


def argmax(x: Tensor, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """The index of the first greatest element, or of the first NaN."""
    return _first_extreme(MAX, x, axis, keepdims)


def argmin(x: Tensor, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """The index of the first least element, or of the first NaN."""
    return _first_extreme(MIN, x, axis, keepdims)
