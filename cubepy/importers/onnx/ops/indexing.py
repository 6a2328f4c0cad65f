"""Ops that select elements."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from cubepy.dsl.annotations import Const
from cubepy.dsl.mathematics import where
from cubepy.dsl.types import F32, I32
from cubepy.errors import ShapeError
from cubepy.importers.onnx.registry import Call, op, scalar
from cubepy.importers.onnx.size_arithmetic import whole
from cubepy.importers.onnx.values import Symbolic, Value, read_back, require_eager
from cubepy.runtime.device import queue_of
from cubepy.tensors import Tensor
from cubepy.tensors.ops import checks, creation, gathering, joining, sets, sorting, views
from cubepy.tensors.ops.axes import expand_dims, moveaxis
from cubepy.tensors.ops.cumulative import cumulative_sum


def iota(length: int, trailing: int = 0) -> Tensor:
    """0, 1, ... along an axis that is followed by so many of length 1."""
    return creation.flat_index(queue_of(None), (length, *[1] * trailing))


def tuple_positions(indices: Value, lengths: Sequence[int]) -> list[Tensor]:
    """The checked coordinates that lie along the last axis of `indices`."""
    if indices.shape[-1] > len(lengths):
        raise ShapeError(f"indices of shape {indices.shape} name more axes than there are in {tuple(lengths)}")
    queue = queue_of(None)
    return [gathering.as_positions(queue, indices[..., k], lengths[k]) for k in range(indices.shape[-1])]


@op("Gather")
def gather(x: Tensor, indices: Value | Symbolic, *, axis: int, call: Call) -> Tensor:
    axis = checks.as_axis(axis, x.shape)
    if isinstance(indices, np.ndarray | Symbolic) and not indices.shape:
        return views.along(x, axis, read_back(indices, "its index").item())  # a view
    return gathering.take(x, call.place.tensor(indices) if isinstance(indices, Symbolic) else indices, axis)


@op("GatherElements")
def gather_elements(x: Tensor, indices: Value, *, axis: int) -> Tensor:
    axis = checks.as_axis(axis, x.shape)
    reached = x[tuple(slice(None if k == axis else size) for k, size in enumerate(indices.shape))]
    return gathering.take_along_axis(reached, indices, axis)


@op("GatherND")
def gather_tuples(x: Tensor, indices: Value, *, batch_dims: int = 0) -> Tensor:
    if indices.shape[:batch_dims] != x.shape[:batch_dims]:
        raise ShapeError(f"shapes {x.shape} and {indices.shape} must share their first {batch_dims} axes")
    coordinates = [iota(x.shape[k], indices.ndim - 2 - k) for k in range(batch_dims)]
    coordinates += tuple_positions(indices, x.shape[batch_dims:])
    indexed, rest = x.shape[: len(coordinates)], x.shape[len(coordinates) :]
    positions = views.broadcast_to(gathering.flat_positions(coordinates, indexed), indices.shape[:-1])
    return gathering.rows_at(x.reshape(math.prod(indexed), *rest), positions, 0)


@op("OneHot")
def one_hot(indices: Tensor, depth: Const[Any], values: Tensor, *, axis: int) -> Tensor:
    count, labels = whole(scalar(depth), np.floor, F32), expand_dims(indices, axis)
    labels = gathering.saturated(labels) if labels.dtype.is_integer else labels.astype(I32)
    is_hot = where(labels < 0, labels + count, labels) == iota(count, labels.ndim - 1 - axis % labels.ndim)
    return where(is_hot, values[1], values[0])


@op("ReverseSequence")
def reverse_sequence(x: Tensor, lengths: Tensor, *, batch_axis: int, time_axis: int) -> Tensor:
    steps = iota(x.shape[time_axis], x.ndim - 1 - time_axis)
    lengths = gathering.saturated(lengths).reshape(views.with_length((1,) * x.ndim, batch_axis, lengths.size))
    return gathering.take_along_axis(x, where(steps < lengths, lengths - 1 - steps, steps), time_axis)


def true_positions(mask: Tensor) -> Tensor:
    """Their count is read back, since it is the result's length."""
    if not mask.size:
        return creation.zeros(0, I32)
    require_eager("the size of its result")
    return sets.flat_nonzero(mask)


@op("NonZero")
def nonzero(x: Tensor, *, call: Call) -> Tensor:
    flat = true_positions(x)
    rows = [flat // max(math.prod(x.shape[k + 1 :]), 1) % max(size, 1) for k, size in enumerate(x.shape)]
    return call.as_indices(joining.stack(rows) if rows else creation.zeros((0, flat.size), I32))


@op("Compress")
def compress(x: Tensor, condition: Value, *, axis: int | None = None) -> Tensor:
    chosen = true_positions(condition) if isinstance(condition, Tensor) else np.flatnonzero(condition)
    return gathering.take(x, chosen, axis)


@op("Unique")
def unique(x: Tensor, *, sorted: int, axis: int | None = None, call: Call) -> tuple[Tensor, ...]:
    x, axis = (x.flatten(), 0) if axis is None else (x, checks.as_axis(axis, x.shape))
    count = x.shape[axis]
    rows, order = moveaxis(x, axis, 0).reshape(count, x.size // max(count, 1)).detach(), iota(count)
    for column in reversed(range(rows.shape[1])):  # stable sorts, from the least significant
        order = gathering.rows_at(order, sorting.argsort(gathering.rows_at(rows[:, column], order, 0)), 0)
    rows = gathering.rows_at(rows, order, 0)
    starts_run = joining.concat([creation.ones(min(count, 1), bool), (rows[1:] != rows[:-1]).any(1)])
    starts = true_positions(starts_run)
    firsts = gathering.rows_at(order, starts, 0)
    inverse = gathering.rows_at(cumulative_sum(starts_run) - 1, sorting.argsort(order), 0)
    counts = joining.concat([starts, creation.full(1, count)])[1:] - starts
    if not sorted:
        by_appearance = sorting.argsort(firsts)
        firsts, counts = gathering.rows_at(firsts, by_appearance, 0), gathering.rows_at(counts, by_appearance, 0)
        inverse = gathering.rows_at(sorting.argsort(by_appearance), inverse, 0)
    return gathering.rows_at(x, firsts, axis), *map(call.as_indices, (firsts, inverse, counts))
