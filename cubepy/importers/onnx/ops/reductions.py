"""Reductions, scans and sorts."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from cubepy.dsl.annotations import Const
from cubepy.dsl.mathematics import log
from cubepy.errors import RangeError
from cubepy.importers.onnx import integers
from cubepy.importers.onnx.ops.elementwise import divide, wide
from cubepy.importers.onnx.registry import Call, op, scalar
from cubepy.tensors import Tensor
from cubepy.tensors.ops import checks, creation, cumulative, reductions, sorting, statistics, views
from cubepy.tensors.ops.axes import flip, squeeze

Axes = tuple[int, ...]


def _mean(x: Tensor, axes: Axes) -> Tensor:
    if x.dtype.is_float:
        return x.mean(axes, keepdims=True)
    sums = x.sum(axes, keepdims=True)
    return divide(sums, creation.full((), math.prod(x.shape[axis] for axis in axes), sums.dtype))


def _extreme(x: Tensor, axes: Axes, is_max: bool) -> Tensor:
    """Of no elements, it is the other end of the dtype."""
    if all(x.shape[axis] for axis in axes):
        return (reductions.max if is_max else reductions.min)(x, axes, keepdims=True)
    lowest, highest = (-math.inf, math.inf) if x.dtype.is_float else (x.dtype.lowest, x.dtype.highest)
    return creation.full([1 if k in axes else n for k, n in enumerate(x.shape)], lowest if is_max else highest, x.dtype)


_REDUCTIONS: dict[str, Callable[[Tensor, Axes], Tensor]] = {
    "ReduceSum": lambda x, axes: x.sum(axes, keepdims=True),
    "ReduceProd": lambda x, axes: x.prod(axes, keepdims=True),
    "ReduceMean": _mean,
    "ReduceMax": lambda x, axes: _extreme(x, axes, True),
    "ReduceMin": lambda x, axes: _extreme(x, axes, False),
    "ReduceL1": lambda x, axes: x.sum(axes, keepdims=True),
    "ReduceL2": lambda x, axes: statistics.vector_norm(x, axes, keepdims=True),
    "ReduceSumSquare": lambda x, axes: x.sum(axes, keepdims=True),
    "ReduceLogSum": lambda x, axes: log(wide(x).sum(axes, keepdims=True)),
    "ReduceLogSumExp": lambda x, axes: statistics.logsumexp(x, axes, keepdims=True),
}
_OF_EACH_ELEMENT: dict[str, Callable[[Tensor], Tensor]] = {"ReduceL1": abs, "ReduceSumSquare": lambda x: wide(x) ** 2}
_IN_FLOATS = ("ReduceL2", "ReduceLogSum", "ReduceLogSumExp")


def _reduced(name: str, x: Tensor, axes: Axes, call: Call) -> Tensor:
    function = _REDUCTIONS[name]
    if name in _IN_FLOATS and not x.dtype.is_float:
        return integers.truncated(function(x.astype(call.place.widest_float), axes), x.dtype, call)
    is_dtypes_end = name in ("ReduceMax", "ReduceMin") and not all(x.shape[axis] for axis in axes)
    if is_dtypes_end and integers.is_narrowed(x.dtype, call):
        raise RangeError(integers.message(x.dtype, call))
    terms = integers.exactly(call, _OF_EACH_ELEMENT[name], x) if name in _OF_EACH_ELEMENT else x
    return function(terms, axes).astype(x.dtype)


def _reduction(name: str) -> None:
    @op(name)
    def reduce(
        x: Tensor, axes: Const[Any] = None, *, keepdims: int, noop_with_empty_axes: int = 0, call: Call
    ) -> Tensor:
        if axes is None or axes == []:
            axes = [] if noop_with_empty_axes else list(range(x.ndim))
        chosen = tuple(checks.as_axes(axes, x.shape))
        result = _reduced(name, x, chosen, call)
        return result if keepdims else squeeze(result, chosen)


def _search(name: str, function: Callable[..., Tensor]) -> None:
    @op(name)
    def search(x: Tensor, *, axis: int, keepdims: int, select_last_index: int = 0, call: Call) -> Tensor:
        found = function(flip(x, axis) if select_last_index else x, axis, keepdims=bool(keepdims))
        return call.as_indices(x.shape[axis] - 1 - found if select_last_index else found)


def _scan(name: str, function: Callable[..., Tensor]) -> None:
    @op(name)
    def scan(x: Tensor, axis: Const[Any], *, exclusive: int, reverse: int) -> Tensor:
        axis = checks.as_axis(scalar(axis), x.shape)
        totals = function(flip(x, axis) if reverse else x, axis, include_initial=bool(exclusive))
        totals = views.along(totals, axis, slice(x.shape[axis])).astype(x.dtype)
        return flip(totals, axis) if reverse else totals


for _name in _REDUCTIONS:
    _reduction(_name)
_search("ArgMax", reductions.argmax)
_search("ArgMin", reductions.argmin)
_scan("CumSum", cumulative.cumulative_sum)
_scan("CumProd", cumulative.cumulative_prod)


@op("TopK")
def top_k(
    x: Tensor, k: Const[Any], *, axis: int, largest: int = 1, sorted: int = 1, call: Call
) -> tuple[Tensor, Tensor]:
    values, indices = sorting.top_k(x, scalar(k), axis, largest=bool(largest))
    return values, call.as_indices(indices)
