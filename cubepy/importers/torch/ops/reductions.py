"""Reductions, running totals and sorts. To PyTorch a tensor with no axes has an axis 0, and no axes mean all."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from cubepy.dsl import mathematics as m
from cubepy.dsl.types import I32, I64, ScalarType, widened
from cubepy.importers.torch.graph import Kind
from cubepy.importers.torch.ops.shapes import iota
from cubepy.importers.torch.registry import op
from cubepy.tensors import Tensor
from cubepy.tensors.ops import bounds, creation, cumulative, gathering, reductions, sets, sorting, statistics


def _axes(x: Tensor, given: Any) -> Any:
    return None if given is None or given == [] or not x.ndim else given


def _totalled(total: Callable[..., Tensor], x: Tensor, dtype: ScalarType, is_sum: bool) -> Tensor:
    """An int64 that is held in i32 is checked, and any other integer wraps."""
    if dtype.is_float or x.dtype.is_float:
        x = x.astype(widened(dtype))
    if dtype.is_float or dtype is I32:
        return total(x)
    is_small = dtype is I64 and is_sum and max(map(abs, bounds.bounds(x))) <= 1
    return total(x) if is_small else total(x, dtype=I32 if dtype.is_bool else dtype)


@op("sum.default sum.dim_IntList prims::sum")
def add_up(x: Tensor, axes: Any = None, keepdims: bool = False, *, dtype: ScalarType) -> Tensor:
    return _totalled(functools.partial(reductions.sum, axis=_axes(x, axes), keepdims=keepdims), x, dtype, True)


@op("prod.default prod.dim_int")
def product(x: Tensor, axes: Any = None, keepdims: bool = False, *, dtype: ScalarType) -> Tensor:
    return _totalled(functools.partial(reductions.prod, axis=_axes(x, axes), keepdims=keepdims), x, dtype, False)


@op("mean.default mean.dim")
def mean(x: Tensor, axes: Any = None, keepdims: bool = False, *, dtype: ScalarType) -> Tensor:
    return x.astype(widened(dtype)).mean(_axes(x, axes), keepdims=keepdims)


@op("var.correction")
def variance(x: Tensor, axes: Any, *, correction: float | None, keepdim: bool) -> Tensor:
    if correction is not None and correction < 0:
        result = statistics.var(x, _axes(x, axes), keepdims=keepdim)
        return result / (1 - correction * result.size / max(x.size, 1))
    return statistics.var(x, _axes(x, axes), correction=1 if correction is None else correction, keepdims=keepdim)


@op("var_mean.correction")
def variance_and_mean(x: Tensor, axes: Any, *, correction: float | None, keepdim: bool) -> tuple[Tensor, Tensor]:
    return variance(x, axes, correction=correction, keepdim=keepdim), x.mean(_axes(x, axes), keepdims=keepdim)


@op("linalg_vector_norm")
def norm(x: Tensor, order: float, axes: Any, keepdims: bool, *, dtype: ScalarType) -> Tensor:
    return statistics.vector_norm(x.astype(widened(dtype)), _axes(x, axes), ord=order, keepdims=keepdims)


def _reduction(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def reduce(x: Tensor, axes: Any = None, keepdims: bool = False) -> Tensor:
        return function(x, _axes(x, axes), keepdims=keepdims)

    return reduce


op("amax max.default", Kind.MOVES)(_reduction(reductions.max))
op("amin min.default", Kind.MOVES)(_reduction(reductions.min))
op("argmax", Kind.MOVES)(_reduction(reductions.argmax))
op("argmin", Kind.MOVES)(_reduction(reductions.argmin))
op("logsumexp")(_reduction(statistics.logsumexp))


@op("any.default any.dim any.dims", Kind.MOVES)
def any_true(x: Tensor, axes: Any = None, keepdims: bool = False) -> Tensor:
    return x.any(axes if x.ndim else None, keepdims=keepdims)


@op("all.default all.dim all.dims", Kind.MOVES)
def all_true(x: Tensor, axes: Any = None, keepdims: bool = False) -> Tensor:
    return x.all(axes if x.ndim else None, keepdims=keepdims)


def _along_an_axis(function: Callable[..., Any]) -> Callable[..., Any]:
    """Lets it take a tensor with no axes."""

    @functools.wraps(function)
    def call(x: Tensor, *args: Any, **keywords: Any) -> Any:
        result = function(x if x.ndim else x[None], *args, **keywords)
        if x.ndim:
            return result
        return result.reshape(()) if isinstance(result, Tensor) else [each.reshape(()) for each in result]

    return call


def _extreme(values_of: Callable[..., Tensor], places_of: Callable[..., Tensor]) -> Callable[..., Any]:
    def find(x: Tensor, axis: int, keepdims: bool) -> tuple[Tensor, Tensor]:
        places = places_of(x, axis, keepdims=True)
        # Of equal elements, only the one that is named gets a gradient.
        values = gathering.take_along_axis(x, places, axis) if x.requires_grad else values_of(x, axis, keepdims=True)
        return (values, places) if keepdims else (values.squeeze(axis), places.squeeze(axis))

    return _along_an_axis(find)


op("max.dim", Kind.MOVES)(_extreme(reductions.max, reductions.argmax))
op("min.dim", Kind.MOVES)(_extreme(reductions.min, reductions.argmin))


@op("_softmax")
@_along_an_axis
def softmax(x: Tensor, axis: int, half_to_float: bool) -> Tensor:
    return statistics.softmax(x, axis)


@op("_log_softmax")
@_along_an_axis
def log_softmax(x: Tensor, axis: int, half_to_float: bool) -> Tensor:
    return statistics.log_softmax(x, axis)


@op("cumsum")
@_along_an_axis
def running_sum(x: Tensor, axis: int, *, dtype: ScalarType) -> Tensor:
    return _totalled(functools.partial(cumulative.cumulative_sum, axis=axis), x, dtype, True)


@op("cumprod")
@_along_an_axis
def running_product(x: Tensor, axis: int, *, dtype: ScalarType) -> Tensor:
    return _totalled(functools.partial(cumulative.cumulative_prod, axis=axis), x, dtype, False)


def _running_extreme(running: Callable[..., Tensor]) -> Callable[..., Any]:
    def find(x: Tensor, axis: int) -> tuple[Tensor, Tensor]:
        is_record = (x == running(x, axis)) | (x != x)
        places = m.where(is_record, iota(x, x.shape[axis], x.ndim - 1 - axis % x.ndim), 0)
        places = cumulative.cumulative_max(places, axis)
        return gathering.take_along_axis(x, places, axis), places

    return _along_an_axis(find)


op("cummax", Kind.MOVES)(_running_extreme(cumulative.cumulative_max))
op("cummin", Kind.MOVES)(_running_extreme(cumulative.cumulative_min))


@op("sort.default", Kind.MOVES)
@_along_an_axis
def sort(x: Tensor, axis: int, descending: bool) -> tuple[Tensor, Tensor]:
    order = sorting.argsort(x, axis, descending=descending)
    return gathering.take_along_axis(x, order, axis), order


@op("sort.stable", Kind.MOVES)
def stable_sort(x: Tensor, *, stable: bool, dim: int, descending: bool) -> Any:
    return sort(x, dim, descending)


@op("topk", Kind.MOVES)
@_along_an_axis
def top_k(x: Tensor, k: int, axis: int, largest: bool, is_sorted: bool) -> Any:
    return tuple(sorting.top_k(x, k, axis, largest=largest))


@op("kthvalue", Kind.MOVES)
@_along_an_axis
def kth_least(x: Tensor, k: int, axis: int, keepdims: bool) -> Any:
    chosen = [gathering.take(each, [k - 1], axis) for each in sort(x, axis, False)]
    return chosen if keepdims else [each.squeeze(axis) for each in chosen]


def _median(skips_nan: bool) -> Callable[..., Any]:
    def find(x: Tensor, axis: int, keepdims: bool) -> Any:
        """The lower of the two in the middle. NaNs are sorted last."""
        numbers = (x == x).sum(axis, keepdims=True)
        middle = m.maximum(numbers - 1, 0) // 2
        middle = middle if skips_nan else m.where(numbers < x.shape[axis], numbers, middle)
        chosen = [gathering.take_along_axis(each, middle, axis) for each in sort(x, axis, False)]
        return chosen if keepdims else [each.squeeze(axis) for each in chosen]

    return _along_an_axis(find)


for _name in ("median", "nanmedian"):
    _find = op(f"{_name}.dim", Kind.MOVES)(_median(_name == "nanmedian"))
    op(f"{_name}.default", Kind.MOVES)(lambda x, find=_find: find(x.flatten(), 0, False)[0])


@op("searchsorted", Kind.MOVES)
def search(ordered: Tensor, x: Any, *, right: bool, out_int32: bool, side: Any = None, sorter: Any = None) -> Tensor:
    if sorter is not None:
        ordered = gathering.take_along_axis(ordered, sorter, -1)
    is_right = right or side == "right"
    if ordered.ndim == 1:
        return sorting.searchsorted(ordered, x, side="right" if is_right else "left")
    rows, values = ordered[..., None, :], x[..., None]
    return (~(rows > values) if is_right else ~(rows >= values)).sum(-1)


@op("bucketize", Kind.MOVES)
def bucket(x: Any, boundaries: Tensor, *, right: bool, out_int32: bool) -> Tensor:
    return search(boundaries, x, right=right, out_int32=out_int32)


@op("isin", Kind.MOVES)
def is_among(x: Any, others: Any, *, invert: bool, assume_unique: bool) -> Tensor:
    return sets.isin(x, others, invert=invert)


@op("_is_all_true", Kind.MOVES)
def is_all_true(x: Tensor) -> Tensor:
    return x.all()


@op("histc")
def histogram(x: Tensor, bins: int, low: Any, high: Any) -> Tensor:
    x = x.detach().flatten()
    if not x.size:
        return creation.zeros(bins, I32)
    if low == high:
        low, high = x.min(), x.max()
        low, high = m.where(low == high, low - 1, low), m.where(low == high, high + 1, high)
    places = m.minimum(((x - low) * bins / (high - low)).astype(I32), bins - 1)
    places = m.where((x >= low) & (x <= high), places, -1).reshape(1, x.size, 1)
    return gathering.summed_at(creation.ones_like(places), places, bins).flatten()
