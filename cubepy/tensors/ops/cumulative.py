"""Running sums, products and extremes, and the differences that undo a running sum."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from cubepy.dsl import mathematics
from cubepy.dsl.annotations import DType
from cubepy.dsl.types import BOOL, ScalarType, as_dtype, widened
from cubepy.errors import ShapeError
from cubepy.kernels.layout import View
from cubepy.kernels.scan import scan
from cubepy.runtime.arrays import Dense
from cubepy.runtime.sizes.symbols import highest, minimum
from cubepy.tensors.graph import Launching
from cubepy.tensors.ops import (
    arithmetic,
    checks,
    creation,
    gathering,
    integer_totals,
    joining,
    operators,
    reductions,
    views,
)
from cubepy.tensors.tensor import Tensor, apply

# The primitives work along the middle one of three axes.


def _filled_rows(x: Tensor, axis: int, rows: int, value: int) -> Tensor:
    return creation.constant(x._node.queue, views.with_length(x.shape, axis, rows), x.dtype, value)


def _ahead(x: Tensor, distance: int) -> Tensor:
    """Each row is the one `distance` after it, or zero."""
    return joining.concat([x[:, distance:], _filled_rows(x, 1, minimum(distance, x.shape[1]), 0)], 1)


def _products_before(products: Tensor) -> Tensor:
    return joining.concat([_filled_rows(products, 1, 1, 1), products], 1)[:, :-1]


def _product_gradient(grad: Tensor, result: Tensor, x: Tensor) -> tuple[Tensor]:
    """Solves `later[i] = grad[i] + x[i + 1] * later[i + 1]` by doubling. Dividing by `x` would fail at zeros."""
    wide, length = widened(x.dtype), x.shape[1]
    later, factor, distance = grad.astype(wide), _ahead(x.astype(wide), 1), 1
    rows = creation.flat_index(x._node.queue, (length, 1))
    while distance < highest(length):
        later = mathematics.where(rows < length - distance, later + factor * _ahead(later, distance), later)
        factor, distance = factor * _ahead(factor, distance), 2 * distance
    return ((_products_before(result) * later).astype(x.dtype),)


def _extreme_gradient(grad: Tensor, result: Tensor, x: Tensor) -> tuple[Tensor]:
    """Of equal extremes the latest gets it, as in PyTorch."""
    rows = creation.flat_index(x._node.queue, (x.shape[1], 1))
    holders = apply(RUNNING_MAX, [mathematics.where((x == result) | mathematics.isnan(x), rows, 0)])
    return (gathering.summed_at(grad, holders, x.shape[1]).astype(x.dtype),)


def _running(name: str, numpy: Any, gradient: Any) -> Launching:
    def launch(x: View) -> Dense:
        return scan(x, operators.combination(name, x.data.dtype))

    return Launching(f"cumulative_{name}", lambda x: (x.shape, x.dtype), numpy, gradient, launch)


RUNNING_SUM: Launching = _running(
    "sum",
    lambda x: x.cumsum(1, np.float64 if x.dtype.kind == "f" else x.dtype),
    lambda grad, y, x: (apply(RUNNING_SUM, [grad[:, ::-1]])[:, ::-1],),
)
RUNNING_PROD = _running("prod", lambda x: x.cumprod(1, "f" if x.dtype == np.float16 else x.dtype), _product_gradient)
RUNNING_MAX = _running("max", lambda x: np.maximum.accumulate(x, 1), _extreme_gradient)
RUNNING_MIN = _running("min", lambda x: np.minimum.accumulate(x, 1), _extreme_gradient)


def product_of_others(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    """For each element, the product of the others along `axes`."""
    order = [axis for axis in range(x.ndim) if axis not in axes] + list(axes)
    moved, kept = x.transpose(order), x.ndim - len(axes)
    rows = moved.reshape(math.prod(moved.shape[:kept]), math.prod(moved.shape[kept:]), 1)
    before, after = (_products_before(apply(RUNNING_PROD, [side])) for side in (rows, rows[:, ::-1]))
    return (before * after[:, ::-1]).reshape(moved.shape).transpose([order.index(k) for k in range(x.ndim)])


def _scanned(primitive: Launching, x: Tensor, dtype: ScalarType) -> Tensor:
    return apply(primitive, [x.astype(dtype)])


def _run(
    primitive: Launching,
    x: Tensor,
    axis: int | None,
    initial: int | None = None,
    checked: Callable[..., Tensor] | None = None,
) -> Tensor:
    """`checked` is how integers are scanned if they must not wrap."""
    checks.require_tensor(primitive.name, x)
    if axis is None and x.ndim > 1:
        raise ShapeError(f"{primitive.name} needs an axis for shape {x.shape}")
    x = x if x.ndim else x.reshape(1)
    axis = checks.as_axis(0 if axis is None else axis, x.shape)
    rows = views.folded(x, axis)
    if checked is None or x.dtype.is_float:
        totals = apply(primitive, [rows])
    else:
        totals = checked(primitive.name, rows, x.shape[axis], x.dtype, functools.partial(_scanned, primitive))
    result = views.with_shape(totals, x.shape)
    return result if initial is None else joining.concat([_filled_rows(x, axis, 1, initial), result], axis)


def _accumulated(name: str, x: Tensor, dtype: DType) -> Tensor:
    checks.require_tensor(name, x)
    x, dtype = reductions.accumulated(name, x, dtype)
    return x if dtype is x.dtype else x.astype(dtype)


def cumulative_sum(x: Tensor, axis: int | None = None, *, dtype: DType = None, include_initial: bool = False) -> Tensor:
    """Running sums, with the dtypes of `sum`. `include_initial` puts a 0 before them."""
    if isinstance(x, np.ndarray):  # as the helper of a tile kernel has it, when it runs on the host
        return np.cumulative_sum(x, axis=axis, dtype=dtype and as_dtype(dtype).dtype, include_initial=include_initial)
    checked = integer_totals.checked_running_sum if dtype is None else None
    return _run(RUNNING_SUM, _accumulated("cumulative_sum", x, dtype), axis, 0 if include_initial else None, checked)


def cumulative_prod(
    x: Tensor, axis: int | None = None, *, dtype: DType = None, include_initial: bool = False
) -> Tensor:
    """Running products, with the dtypes of `sum`. `include_initial` puts a 1 before them."""
    checked = integer_totals.checked_product if dtype is None else None
    return _run(RUNNING_PROD, _accumulated("cumulative_prod", x, dtype), axis, 1 if include_initial else None, checked)


def cumulative_max(x: Tensor, axis: int | None = None) -> Tensor:
    """The greatest element so far, or NaN from the first NaN on."""
    return _run(RUNNING_MAX, x, axis)


def cumulative_min(x: Tensor, axis: int | None = None) -> Tensor:
    """The least element so far, or NaN from the first NaN on."""
    return _run(RUNNING_MIN, x, axis)


def diff(x: Tensor, n: int = 1, axis: int = -1, *, prepend: Any = None, append: Any = None) -> Tensor:
    """Each element less the one before it, `n` times over. For bools, whether they differ."""
    checks.require_tensor("diff", x)
    axis, n = checks.as_axis(axis, x.shape), checks.as_integer("diff's n", n, 0)
    if n and (prepend is not None or append is not None):
        queue, parts = arithmetic.as_operands("diff", tuple(p for p in (prepend, x, append) if p is not None))
        dtype, row = arithmetic.common_dtype("diff", parts), views.with_length(x.shape, axis, 1)
        parts = [p if getattr(p, "ndim", 0) else arithmetic.conformed(queue, p, row, dtype) for p in parts]
        x = joining.concat(parts, axis)
    for _ in range(min(n, highest(x.shape[axis]))):
        later, earlier = views.along(x, axis, slice(1, None)), views.along(x, axis, slice(-1))
        x = later != earlier if x.dtype is BOOL else later - earlier
    return x.copy()
