"""Pools. Those that PyTorch's arguments can express go through `nn`'s."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from cubepy.dsl.annotations import Const
from cubepy.errors import ShapeError, UnsupportedOnnxError
from cubepy.importers.onnx.ops.convolution import Sliding, sliding
from cubepy.importers.onnx.ops.elementwise import wide
from cubepy.importers.onnx.ops.indexing import iota
from cubepy.importers.onnx.ops.scattering import scattered
from cubepy.importers.onnx.registry import Call, op
from cubepy.importers.onnx.values import Value
from cubepy.kernels.convolution import Geometry
from cubepy.nn.layers import pooling
from cubepy.tensors import Tensor
from cubepy.tensors.ops import creation, gathering, statistics
from cubepy.tensors.ops.convolution import convolve
from cubepy.tensors.ops.pooling import tap_coordinates, window_maxima

Integers = Sequence[int]


def _is_ordinary(pool: Sliding) -> bool:
    size, _, padding, dilation = pool.window
    is_narrow = all(2 * width <= taps for width, taps in zip(padding, size, strict=True))
    return len(size) <= 3 and padding == pool.after and is_narrow and max(dilation) == 1


def _taps_within(pool: Sliding, axis: int, first: int, end: int) -> Any:
    """How many of each place's."""
    taps = tap_coordinates(pool.window, axis, pool.grid[axis])
    return ((first <= taps) & (taps < end)).sum(1)


def window_sums(x: Tensor, pool: Sliding) -> Tensor:
    size = x.shape[2:]
    ones = creation.ones((1, 1, *pool.window.size), x.dtype)
    sums = convolve(x.reshape(math.prod(x.shape[:2]), 1, *size), ones, Geometry(pool.window, 1, size, pool.grid))
    return sums.reshape(*x.shape[:2], *pool.grid)


@op("MaxPool")
def max_pool(x: Tensor, *, storage_order: int = 0, ceil_mode: int = 0, call: Call, **attributes: Any) -> Any:
    size = x.shape[2:]
    pool = sliding(size, ceil_mode=ceil_mode, **attributes)
    if _is_ordinary(pool) and not call.wants(1):
        rounds_up = bool(ceil_mode) and attributes["auto_pad"] in ("NOTSET", "")
        return getattr(pooling, f"max_pool{len(size)}d")(x, *pool.window, rounds_up)
    if not all(_taps_within(pool, axis, 0, length).all() for axis, length in enumerate(size)):
        raise ShapeError(f"a window holds nothing but padding, in an image of size {size}")
    values, within = window_maxima(x, pool.window, pool.grid)
    if storage_order:  # the first spatial axis is the fastest
        along = [within // math.prod(size[k + 1 :]) % length for k, length in enumerate(size)]
        within = sum((along[k] * math.prod(size[:k]) for k in range(1, len(size))), along[0])
    images = iota(math.prod(x.shape[:2])).reshape(*x.shape[:2], *[1] * len(size))
    return values, call.as_indices(images * math.prod(size) + within)


@op("AveragePool")
def average_pool(x: Tensor, *, count_include_pad: int, ceil_mode: int = 0, **attributes: Any) -> Tensor:
    size = x.shape[2:]
    pool = sliding(size, ceil_mode=ceil_mode, **attributes)
    if _is_ordinary(pool):
        rounds_up = bool(ceil_mode) and attributes["auto_pad"] in ("NOTSET", "")
        return getattr(pooling, f"avg_pool{len(size)}d")(x, *pool.window[:3], rounds_up, bool(count_include_pad))
    means = window_sums(wide(x), pool)
    for axis, length in enumerate(size):
        before, after = (pool.window.padding[axis], pool.after[axis]) if count_include_pad else (0, 0)
        counts = _taps_within(pool, axis, -before, length + after)
        if count_include_pad and max(pool.window.dilation) > 1 and counts.min() < pool.window.size[axis]:
            # Without dilations, PyTorch settles it: what overhangs the padding does not count.
            raise UnsupportedOnnxError(
                "`count_include_pad` with `dilations` is not supported where `ceil_mode` lets a window overhang the "
                "padding, since ONNX's reference and ONNX Runtime divide by different counts there"
            )
        means = means / creation.tensor(counts.reshape(-1, *[1] * (len(size) - 1 - axis)), means.dtype)
    return means.astype(x.dtype)


@op("LpPool")
def norm_pool(x: Tensor, *, p: int, **attributes: Any) -> Tensor:
    return (window_sums(abs(wide(x)) ** p, sliding(x.shape[2:], **attributes)) ** (1 / p)).astype(x.dtype)


@op("GlobalAveragePool")
def global_average_pool(x: Tensor) -> Tensor:
    return x.mean(tuple(range(2, x.ndim)), keepdims=True)


@op("GlobalMaxPool")
def global_max_pool(x: Tensor) -> Tensor:
    return x.max(tuple(range(2, x.ndim)), keepdims=True)


@op("GlobalLpPool")
def global_norm_pool(x: Tensor, *, p: int) -> Tensor:
    return statistics.vector_norm(x, tuple(range(2, x.ndim)), ord=p, keepdims=True)


@op("MaxUnpool")
def max_unpool(
    x: Tensor,
    indices: Value,
    output_shape: Const[Integers | None] = None,
    *,
    kernel_shape: Integers,
    strides: Integers | None = None,
    pads: Integers | None = None,
    call: Call,
) -> Tensor:
    rank = x.ndim - 2
    strides, pads = strides or [1] * rank, pads or [0] * 2 * rank
    size = [(x.shape[2 + k] - 1) * strides[k] + kernel_shape[k] - pads[k] - pads[rank + k] for k in range(rank)]
    blank = creation.zeros(output_shape or (*x.shape[:2], *size), x.dtype)
    positions = gathering.as_positions(x._node.queue, indices, blank.size, lowest=0)
    return scattered(blank, blank.ndim, positions, x, "none", call)
