"""Ops that read and write at indices."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any, NoReturn

from cubepy.dsl.mathematics import maximum, minimum, where
from cubepy.dsl.types import I32, I64, U8, ScalarType, widened
from cubepy.errors import UnsupportedTorchError
from cubepy.importers import scattering
from cubepy.importers.torch.ops.shapes import iota, iota_axis, moves
from cubepy.nn.layers import embedding
from cubepy.tensors import Tensor
from cubepy.tensors.ops import arithmetic, creation, cumulative, gathering, indexing, joining, sets, sorting, views

_COMBINATIONS: dict[str, Any] = {"prod": operator.mul, "amax": maximum, "amin": minimum}


def _index(indices: Sequence[Tensor | None]) -> tuple[Any, ...]:
    return tuple(slice(None) if each is None else each != 0 if each.dtype is U8 else each for each in indices)


def _positions(indices: Tensor, length: int) -> Tensor:
    return gathering.as_positions(indices._node.queue, indices, length, lowest=0)


def _withheld() -> NoReturn:
    raise UnsupportedTorchError("only the first result of embedding_bag is supported")


def _with_an_axis(x: Tensor) -> Tensor:
    return x if x.ndim else x[None]


@moves("index _unsafe_index")
def index(x: Tensor, indices: list[Any]) -> Tensor:
    """`transformers` reads a mask at a range along each axis, which is only a view."""
    places = list(map(iota_axis, indices))
    spread = [place for place in places if place]
    is_view = len(indices) == x.ndim and None not in places and spread == sorted(set(spread))
    if is_view and all(each.size <= size for each, size in zip(indices, x.shape, strict=True)):
        shape = arithmetic.common_shape("index", [each.shape for each in indices])
        return x[tuple(slice(each.size) for each in indices)].reshape(shape)
    return x[_index(indices)]


@moves("index_put _unsafe_index_put")
def index_put(x: Tensor, indices: list[Tensor | None], values: Tensor, accumulates: bool, *, dtype: Any) -> Tensor:
    x, values = arithmetic.promoted("index_put", (x, values))
    if not accumulates:
        return indexing.replaced(x, _index(indices), values)
    positions = creation.flat_index(x._node.queue, x.shape)[_index(indices)]
    return _reduced(x, positions, views.broadcast_to(values, positions.shape), "sum", True, dtype)


@moves("index_select")
def index_select(x: Tensor, axis: int, indices: Tensor) -> Tensor:
    rows = _with_an_axis(x)
    found = gathering.rows_at(rows, _positions(indices.flatten(), rows.shape[axis]), axis % rows.ndim)
    return found if x.ndim else found.reshape(())


@moves("take")
def take(x: Tensor, indices: Tensor) -> Tensor:
    return gathering.take(x, indices)


@moves("put")
def put(x: Tensor, indices: Tensor, values: Tensor, accumulates: bool, *, dtype: ScalarType) -> Tensor:
    return index_put(x.flatten(), [indices.flatten()], values.flatten(), accumulates, dtype=dtype).reshape(x.shape)


@moves("embedding")
def embed(weight: Tensor, indices: Tensor, padding: int, scales_by_frequency: bool, sparse: bool) -> Tensor:
    rows = embedding.embedding(indices, weight, None if padding == -1 else padding)
    if not (scales_by_frequency and rows.requires_grad):
        return rows
    counts = gathering.scatter_add(creation.zeros(weight.shape[0], I32), indices.flatten(), 1)
    scaled = rows / counts[indices][..., None]
    return rows.detach() + (scaled - scaled.detach())


@moves("embedding_dense_backward")
def embedding_gradient(grad: Tensor, indices: Tensor, rows: int, padding: int, scales_by_frequency: bool) -> Tensor:
    positions = where(indices == padding, -1, _positions(indices, rows)).reshape(1, indices.size, 1)
    sums = gathering.summed_at(grad.reshape(1, indices.size, grad.shape[-1]), positions, rows)
    if scales_by_frequency:
        sums = sums / maximum(gathering.summed_at(creation.ones_like(positions), positions, rows), 1)
    return sums[0]


def _within(x: Tensor, shape: Sequence[int], whole_axis: int | None = None) -> Tensor:
    """PyTorch lets indices be shorter than what they index, and does not broadcast them."""
    return x[tuple(slice(None if axis == whole_axis else size) for axis, size in enumerate(shape))]


@moves("gather")
def gather(x: Tensor, axis: int, indices: Tensor, *, sparse_grad: bool = False) -> Tensor:
    if not indices.size:
        return creation.zeros(indices.shape, x.dtype)
    x, places = _with_an_axis(x), _with_an_axis(indices)
    axis %= x.ndim
    found = gathering.take_along_axis(_within(x, places.shape, axis), places, axis)
    return found.reshape(indices.shape)


def _reduced(x: Tensor, positions: Tensor, values: Tensor, how: str, has_self: bool, dtype: ScalarType) -> Tensor:
    """`x`, combined with the values at their positions in its row-major order."""
    wide = I64 if dtype is I64 else I32 if x.dtype.is_bool else widened(x.dtype)
    base, places, rows = (each.reshape(1, each.size, 1) for each in (x.astype(wide), positions, values.astype(wide)))
    counts = gathering.summed_at(creation.ones_like(places), places, x.size)
    if how in _COMBINATIONS:
        return scattering.combined(base, places, rows, _COMBINATIONS[how], has_self).reshape(x.shape)
    sums = gathering.added_at(base if has_self else where(counts > 0, 0, base), places, rows)
    if how == "mean":
        counts = maximum(counts + int(has_self), 1)
        sums = sums / counts if wide.is_float else sums // counts
    return sums.reshape(x.shape)


def _scattered(
    x: Tensor, axis: int, indices: Tensor, values: Any, how: str | None, has_self: bool, dtype: ScalarType
) -> Tensor:
    if not indices.size:
        return x
    rows, indices = _with_an_axis(x), _with_an_axis(indices)
    if not isinstance(values, Tensor):
        values = creation.full(indices.shape, values if dtype.is_float else math.trunc(values), dtype)
    rows, values = arithmetic.promoted("scatter", (rows, _within(_with_an_axis(values), indices.shape)))
    coordinates = [iota(x, size, rows.ndim - 1 - k) for k, size in enumerate(indices.shape)]
    coordinates[axis] = _positions(indices, rows.shape[axis])
    positions = gathering.flat_positions(coordinates, rows.shape)
    if how is not None:
        return _reduced(rows, positions, values, how, has_self, dtype).reshape(x.shape)
    flat = (each.reshape(1, each.size, 1) for each in (rows, positions, values))
    return gathering.written_at(*flat).reshape(x.shape)


@moves("embedding_bag.default embedding_bag.padding_idx")
def embedding_bag(
    weight: Tensor,
    indices: Tensor,
    starts: Tensor,
    scales_by_frequency: bool,
    mode: int,
    sparse: bool,
    factors: Tensor | None,
    has_end: bool,
    padding: int | None = None,
    *,
    dtype: ScalarType,
) -> Any:
    """Only PyTorch's own backward pass reads its other results."""
    rows = embed(weight, indices, -1, scales_by_frequency, sparse)
    rows, count = rows if factors is None else rows * factors[:, None], starts.shape[0] - has_end
    bags = sorting.searchsorted(starts, iota(weight, indices.size).astype(starts.dtype), side="right") - 1
    is_kept = (bags >= 0) if padding is None else (bags >= 0) & (indices != padding % weight.shape[0])
    spread = views.broadcast_to(where(is_kept, bags, count)[:, None], rows.shape)
    zeros = creation.zeros((count + 1, weight.shape[1]), rows.dtype)
    return [_scattered(zeros, 0, spread, rows, ("sum", "mean", "amax")[mode], False, dtype)[:count], *[_withheld] * 3]


@moves("scatter.src scatter.value scatter.reduce scatter.value_reduce")
def scatter(x: Tensor, axis: int, indices: Tensor, values: Any, *, reduce: Any = None, dtype: ScalarType) -> Tensor:
    return _scattered(x, axis, indices, values, {None: None, "add": "sum", "multiply": "prod"}[reduce], True, dtype)


@moves("scatter_add")
def scatter_add(x: Tensor, axis: int, indices: Tensor, values: Tensor, *, dtype: ScalarType) -> Tensor:
    return _scattered(x, axis, indices, values, "sum", True, dtype)


@moves("scatter_reduce.two")
def scatter_reduce(
    x: Tensor, axis: int, indices: Tensor, values: Tensor, how: str, *, include_self: bool, dtype: ScalarType
) -> Tensor:
    how = {"max": "amax", "min": "amin"}.get(how, how)
    return _scattered(x, axis, indices, values, how, include_self, dtype)


@moves("index_reduce")
def index_reduce(
    x: Tensor, axis: int, indices: Tensor, values: Tensor, how: str, *, include_self: bool, dtype: ScalarType
) -> Tensor:
    values = _with_an_axis(values)
    spread = views.broadcast_to(
        indices.reshape(indices.size, *[1] * (values.ndim - 1 - axis % values.ndim)), values.shape
    )
    return _scattered(x, axis, spread, values, how, include_self, dtype)


@moves("masked_scatter")
def masked_scatter(x: Tensor, mask: Tensor, values: Tensor) -> Any:
    """With no count read back, so that it replays."""
    shape = arithmetic.common_shape("masked_scatter", [x.shape, mask.shape])
    chosen = views.broadcast_to(mask, shape).flatten()
    places = where(chosen, cumulative.cumulative_sum(chosen) - 1, 0)
    found = gathering.take(values if values.size else creation.zeros(1, x.dtype), places)
    return where(mask, found.reshape(shape), x)


@moves("nonzero")
def nonzero(x: Tensor) -> Tensor:
    return joining.stack(sets.nonzero(_with_an_axis(x)), 1)[:, : x.ndim]


@moves("masked_select")
def masked_select(x: Tensor, mask: Tensor) -> Tensor:
    shape = arithmetic.common_shape("masked_select", [x.shape, mask.shape])
    return views.broadcast_to(x, shape).flatten()[views.broadcast_to(mask, shape).flatten()]


@moves("repeat_interleave.Tensor")
def repeated_indices(counts: Tensor, *, output_size: int | None = None) -> Tensor:
    if output_size is None:
        return joining.repeat(iota(counts, counts.size), counts)
    ends = cumulative.cumulative_sum(counts)
    return sorting.searchsorted(ends, iota(counts, output_size).astype(ends.dtype), side="right")
