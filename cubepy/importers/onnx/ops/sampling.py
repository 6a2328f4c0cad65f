"""Ops that read an image at coordinates which are themselves a tensor."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from cubepy.dsl.annotations import Const
from cubepy.dsl.types import F32
from cubepy.importers.onnx.ops.convolution import sliding
from cubepy.importers.onnx.ops.elementwise import wide
from cubepy.importers.onnx.registry import one_of, op
from cubepy.nn.layers import sampling
from cubepy.nn.layers.patches import window_coordinates
from cubepy.nn.layers.spatial import biased
from cubepy.tensors import Tensor


@op("GridSample")
def grid_sample(x: Tensor, grid: Tensor, *, align_corners: int, mode: str, padding_mode: str) -> Tensor:
    mode = one_of("mode", mode.removeprefix("bi"), "nearest", "linear", "cubic")
    one_of("padding_mode", padding_mode, "zeros", "border", "reflection")
    images = x if mode == "nearest" or x.dtype.is_float else x.astype(F32)
    mode = mode if mode == "nearest" else f"bi{mode}"
    return sampling.grid_sample(images, grid, mode, padding_mode, bool(align_corners)).astype(x.dtype)


@op("AffineGrid")
def affine_grid(theta: Tensor, size: Const[Sequence[int]], *, align_corners: int) -> Tensor:
    return sampling.affine_grid(theta, size, bool(align_corners))


@op("DeformConv")
def deformable_convolution(
    x: Tensor,
    weight: Tensor,
    offset: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    group: int,
    offset_group: int,
    kernel_shape: Sequence[int] | None = None,
    **attributes: Any,
) -> Tensor:
    (count, channels, *size), taps = x.shape, weight.shape[2:]
    pool, images = sliding(tuple(size), taps, **attributes), count * offset_group
    points = math.prod(taps) * math.prod(pool.grid)
    shifts = wide(offset).reshape(images, *taps, len(size), *pool.grid)
    along = (slice(None),) * (1 + len(taps))
    coordinates = [
        (shifts[(*along, k)] + window_coordinates(x, pool.window, pool.grid, k)).reshape(images, points)
        for k in range(len(size))
    ]
    patches = sampling.sampled(wide(x).reshape(images, channels // offset_group, *size), coordinates)
    patches = patches if mask is None else patches * mask.reshape(images, 1, points)
    filters = weight.reshape(group, len(weight) // group, math.prod(weight.shape[1:]))
    y = filters @ patches.astype(x.dtype).reshape(count, group, filters.shape[2], math.prod(pool.grid))
    return biased(y.reshape(count, len(weight), *pool.grid), bias)
