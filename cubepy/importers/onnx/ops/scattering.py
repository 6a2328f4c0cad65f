"""Ops that write at indices."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

from cubepy.dsl.mathematics import maximum, minimum
from cubepy.dsl.types import I32, widened
from cubepy.errors import ShapeError
from cubepy.importers.onnx import integers
from cubepy.importers.onnx.ops.indexing import iota, tuple_positions
from cubepy.importers.onnx.registry import Call, one_of, op
from cubepy.importers.onnx.values import Value
from cubepy.importers.scattering import combined
from cubepy.tensors import Tensor
from cubepy.tensors.ops import checks, creation, gathering, views
from cubepy.tensors.ops.gathering import flat_positions

_COMBINATIONS: dict[str, Callable[[Tensor, Tensor], Any]] = {"mul": operator.mul, "max": maximum, "min": minimum}


def scattered(x: Tensor, axes: int, positions: Tensor, updates: Tensor, reduction: str, call: Call) -> Tensor:
    """`positions` count through the first `axes` axes of `x`, and each has a row of `updates`."""
    if updates.shape != positions.shape + x.shape[axes:]:
        raise ShapeError(f"the updates must have shape {positions.shape + x.shape[axes:]}, not {updates.shape}")
    length, columns = math.prod(x.shape[:axes]), math.prod(x.shape[axes:])
    base, rows = x.reshape(1, length, columns), updates.reshape(1, positions.size, columns)
    positions = positions.reshape(1, positions.size, 1)
    if one_of("reduction", reduction, "none", "add", "mean", *_COMBINATIONS) == "none":
        return gathering.written_at(base, positions, rows).reshape(x.shape)
    if reduction in _COMBINATIONS:
        combine = functools.partial(integers.exactly, call, _COMBINATIONS[reduction])
        return combined(base, positions, rows, combine).reshape(x.shape)
    dtype = I32 if x.dtype.is_bool else widened(x.dtype)
    sums = gathering.added_at(base.astype(dtype), positions, rows.astype(dtype))
    if reduction == "mean":
        counts = (gathering.summed_at(creation.ones_like(positions), positions, length) + 1).astype(sums.dtype)
        sums = sums / counts if x.dtype.is_float else sums // counts
    return sums.astype(x.dtype).reshape(x.shape)


@op("ScatterElements", "Scatter")
def scatter_elements(
    x: Tensor, indices: Value, updates: Tensor, *, axis: int, reduction: str = "none", call: Call
) -> Tensor:
    axis = checks.as_axis(axis, x.shape)
    if indices.ndim != x.ndim or any(indices.shape[k] > x.shape[k] for k in range(x.ndim) if k != axis):
        raise ShapeError(f"indices of shape {indices.shape} reach beyond shape {x.shape}")
    coordinates = [iota(size, x.ndim - 1 - k) for k, size in enumerate(indices.shape)]
    coordinates[axis] = gathering.as_positions(x._node.queue, indices, x.shape[axis])
    return scattered(x, x.ndim, flat_positions(coordinates, x.shape), updates, reduction, call)


@op("ScatterND")
def scatter_tuples(x: Tensor, indices: Value, updates: Tensor, *, reduction: str = "none", call: Call) -> Tensor:
    axes = indices.shape[-1]
    positions = flat_positions(tuple_positions(indices, x.shape), x.shape[:axes])
    return scattered(x, axes, views.broadcast_to(positions, indices.shape[:-1]), updates, reduction, call)


@op("TensorScatter")
def update_cache(cache: Tensor, update: Tensor, starts: Tensor | None = None, *, axis: int, mode: str) -> Tensor:
    axis = checks.as_axis(axis, cache.shape)
    length, steps = cache.shape[axis], iota(update.shape[axis], cache.ndim - 1 - axis)
    first = creation.zeros(1, I32) if starts is None else starts
    first = first.reshape(first.size, *[1] * (cache.ndim - 1))
    is_circular = one_of("mode", mode, "linear", "circular") == "circular"
    return gathering.scatter(cache, (first % length + steps) % length if is_circular else first + steps, update, axis)
