"""Sorting, and searching what is sorted. NaN is greater than every number, and equal elements keep their order."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from cubepy.dsl.types import I32, HostArray, widened
from cubepy.errors import ArgumentError, ShapeError
from cubepy.kernels import sort as kernels
from cubepy.tensors.graph import Launching, MultiResult
from cubepy.tensors.ops import arithmetic, checks, gathering, views
from cubepy.tensors.tensor import Tensor, apply, apply_multiple


class TopK(NamedTuple):
    values: Tensor
    indices: Tensor


def _sort_in_numpy(x: HostArray, keep: int, descending: bool) -> Any:
    if descending:  # reversed twice, so that ties stay in order
        order = x.shape[1] - 1 - np.argsort(x[:, ::-1], stable=True)[:, ::-1][:, :keep]
    else:
        order = np.argsort(x, stable=True)[:, :keep]
    return np.take_along_axis(x, order, axis=1), order


def _sort_gradient(grads: dict[int, Tensor], results: list[Tensor], rows: Tensor, *_: Any) -> tuple[Tensor]:
    return (gathering.summed_at(grads[0][..., None], results[1][..., None], rows.shape[1])[..., 0].astype(rows.dtype),)


SORT = MultiResult(
    "sort",
    result=lambda rows, keep, descending: [((rows.shape[0], keep), dtype) for dtype in (widened(rows.dtype), I32)],
    numpy=_sort_in_numpy,
    gradient=_sort_gradient,
    launch=kernels.sort,
)
SEARCH = Launching(
    "searchsorted",
    result=lambda ordered, values, after_equals: (values.shape, I32),
    numpy=lambda ordered, values, after_equals: np.searchsorted(ordered, values, "right" if after_equals else "left"),
    gradient=None,
    launch=kernels.searchsorted,
)


def _first_in_order(name: str, x: Tensor, axis: int, descending: bool, keep: int | None = None) -> TopK:
    checks.require_tensor(name, x)
    axis = checks.as_axis(axis, x.shape)
    blocks, length, columns = math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :])
    keep = length if keep is None else keep
    if keep > length:
        raise ShapeError(f"{name} cannot take {keep} elements along axis {axis} of shape {x.shape}")
    is_last, shape = axis == x.ndim - 1, views.with_length(x.shape, axis, keep)
    rows = views.with_shape(x if is_last else views.folded(x, axis).mT, (blocks * columns, length))
    results = apply_multiple(SORT, [rows], keep, bool(descending))
    values, positions = (
        views.with_shape(each if is_last else each.reshape(blocks, columns, keep).mT, shape) for each in results
    )
    return TopK(values.astype(x.dtype), positions.copy())


def sort(x: Tensor, axis: int = -1, *, descending: bool = False, stable: bool = True) -> Tensor:
    """The elements in order along an axis. It is stable whatever `stable` says."""
    return _first_in_order("sort", x, axis, descending).values


def argsort(x: Tensor, axis: int = -1, *, descending: bool = False, stable: bool = True) -> Tensor:
    """The indices that sort `x` along an axis. It is stable whatever `stable` says."""
    return _first_in_order("argsort", x, axis, descending).indices


def top_k(x: Tensor, k: int, axis: int = -1, *, largest: bool = True) -> TopK:
    """The `values` and `indices` of the `k` largest or smallest elements, the most extreme first."""
    return _first_in_order("top_k", x, axis, largest, checks.as_integer("top_k's k", k, 0))


def searchsorted(x1: Any, x2: Any, *, side: str = "left", sorter: Any = None) -> Tensor:
    """Where each of `x2` would go in the ascending `x1`: before equal elements, or on the "right" after them."""
    if side not in ("left", "right"):
        raise ArgumentError(f'side must be "left" or "right", not {side!r}')
    ordered, values = (x.astype(widened(x.dtype)) for x in arithmetic.promoted("searchsorted", (x1, x2)))
    if ordered.ndim != 1:
        raise ShapeError(f"searchsorted looks in a tensor of one axis, not of shape {ordered.shape}")
    if sorter is not None:
        order = gathering.as_positions(ordered._node.queue, sorter, ordered.size)
        if order.shape != ordered.shape:
            raise ShapeError(f"a sorter of shape {order.shape} cannot sort shape {ordered.shape}")
        ordered = gathering.rows_at(ordered, order, 0)
    return apply(SEARCH, [ordered, values], side == "right")
