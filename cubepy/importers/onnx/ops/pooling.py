"""Pools, as `nn`'s over ONNX's windows."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from cubepy.dsl.annotations import Const
from cubepy.errors import UnsupportedOnnxError
from cubepy.importers.onnx.ops.convolution import sliding, sliding_over
from cubepy.importers.onnx.ops.elementwise import wide
from cubepy.importers.onnx.ops.indexing import iota
from cubepy.importers.onnx.ops.scattering import scattered
from cubepy.importers.onnx.registry import Call, op
from cubepy.importers.onnx.values import Value
from cubepy.nn.arguments import require_floats
from cubepy.nn.layers.pooling import sliding_maxima, sliding_means, sliding_sums
from cubepy.nn.layers.spatial import least_size
from cubepy.tensors import Tensor
from cubepy.tensors.ops import creation, gathering, statistics

Integers = Sequence[int]


@op("MaxPool")
def max_pool(x: Tensor, *, storage_order: int = 0, call: Call, **attributes: Any) -> Any:
    if not call.wants(1):
        padded, window = sliding_over(x, -math.inf if x.dtype.is_float else x.dtype.lowest, **attributes)
        return sliding_maxima(padded, *window)[0]
    size = x.shape[2:]
    values, within = sliding_maxima(x, *sliding(size, **attributes))
    if storage_order:  # the first spatial axis is the fastest
        along = [within // math.prod(size[k + 1 :]) % length for k, length in enumerate(size)]
        within = sum((along[k] * math.prod(size[:k]) for k in range(1, len(size))), along[0])
    images = iota(math.prod(x.shape[:2])).reshape(*x.shape[:2], *[1] * len(size))
    return values, call.as_indices(images * math.prod(size) + within)


@op("AveragePool")
def average_pool(x: Tensor, *, count_include_pad: int, **attributes: Any) -> Tensor:
    require_floats("an average pool", x)
    window, after, grid = sliding(x.shape[2:], **attributes)
    axes = zip(least_size(grid, window), window.padding, x.shape[2:], after, strict=True)
    overhangs = (least + before > length + end for least, before, length, end in axes)
    if count_include_pad and max(window.dilation) > 1 and any(overhangs):
        # Without dilations, PyTorch settles it: what overhangs the padding does not count.
        raise UnsupportedOnnxError(
            "`count_include_pad` with `dilations` is not supported where `ceil_mode` lets a window overhang the "
            "padding, since ONNX's reference and ONNX Runtime divide by different counts there"
        )
    return sliding_means(x, window, after, grid, bool(count_include_pad))


@op("LpPool")
def norm_pool(x: Tensor, *, p: int, **attributes: Any) -> Tensor:
    window, _, grid = sliding(x.shape[2:], **attributes)
    return (sliding_sums(abs(wide(x)) ** p, window, grid) ** (1 / p)).astype(x.dtype)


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
