"""Ops that read an image at coordinates which are themselves a tensor."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

from cubepy.dsl import mathematics as m
from cubepy.dsl.types import F32, I32
from cubepy.errors import ShapeError
from cubepy.importers.onnx.ops.convolution import sliding
from cubepy.importers.onnx.ops.elementwise import wide
from cubepy.importers.onnx.ops.indexing import flat_positions
from cubepy.importers.onnx.registry import one_of, op
from cubepy.nn.layers.resampling import CUBIC_SLOPE, cubic_weight
from cubepy.nn.layers.spatial import biased
from cubepy.tensors import Tensor
from cubepy.tensors.ops import composite, gathering
from cubepy.tensors.tensor import apply


def _padded(at: Tensor, length: int, padding: str, align_corners: int) -> Tensor:
    """Coordinates, moved into the image if the padding repeats it."""
    if padding == "reflection":
        first, span = (0, length - 1) if align_corners else (-0.5, length)
        at = first + span - abs((at - first) % max(2 * span, 1) - span)
    return at if padding == "zeros" else composite.clip(at, 0, length - 1)


def _taps(at: Tensor, length: int, mode: str, padding: str, align_corners: int) -> list[tuple[Tensor, Any]]:
    """Along one axis: the positions to read, with -1 for zeros, and their weights."""
    if mode == "cubic":
        nodes = [m.floor(at.detach()) + k for k in range(-1, 3)]
        taps = [
            (_padded(node, length, padding, align_corners), cubic_weight(abs(at - node), CUBIC_SLOPE)) for node in nodes
        ]
    else:
        at = _padded(at, length, padding, align_corners)
        below = m.floor(at.detach())
        taps = [(m.round(at), 1)] if mode == "nearest" else [(below, 1 - (at - below)), (below + 1, at - below)]
    return [(m.where((node >= 0) & (node < length), node, -1).astype(I32), weight) for node, weight in taps]


def _sampled(
    images: Tensor, coordinates: Sequence[Tensor], mode: str = "linear", padding: str = "zeros", align_corners: int = 0
) -> Tensor:
    """`(N, C, *size)`, at coordinates of shape `(N, points)` for each spatial axis, gives `(N, C, points)`."""
    size = images.shape[2:]
    rows = images.reshape(*images.shape[:2], math.prod(size)).mT
    axes = [_taps(at, length, mode, padding, align_corners) for at, length in zip(coordinates, size, strict=True)]
    terms = []
    for corner in itertools.product(*axes):
        nodes, weights = zip(*corner, strict=True)
        values = apply(gathering.GATHER, [rows, flat_positions(nodes, size)[..., None]]).mT
        terms.append(values if mode == "nearest" else values * functools.reduce(operator.mul, weights)[:, None])
    return functools.reduce(operator.add, terms)


@op("GridSample")
def grid_sample(x: Tensor, grid: Tensor, *, align_corners: int, mode: str, padding_mode: str) -> Tensor:
    size = x.shape[2:]
    if grid.ndim != x.ndim or grid.shape[-1] != len(size) or len(grid) != len(x):
        raise ShapeError(f"a grid of shape {grid.shape} does not fit images of shape {x.shape}")
    mode = one_of("mode", mode.removeprefix("bi"), "nearest", "linear", "cubic")
    one_of("padding_mode", padding_mode, "zeros", "border", "reflection")
    points = wide(grid).reshape(len(x), math.prod(grid.shape[1:-1]), len(size))[..., ::-1] + 1
    coordinates = [
        points[..., k] / 2 * (length - 1) if align_corners else (points[..., k] * length - 1) / 2
        for k, length in enumerate(size)
    ]
    images = x if mode == "nearest" else wide(x) if x.dtype.is_float else x.astype(F32)
    found = _sampled(images, coordinates, mode, padding_mode, align_corners)
    return found.reshape(*x.shape[:2], *grid.shape[1:-1]).astype(x.dtype)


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
    coordinates = [(shifts[(*along, k)] + pool.coordinates(k)).reshape(images, points) for k in range(len(size))]
    patches = _sampled(wide(x).reshape(images, channels // offset_group, *size), coordinates)
    patches = patches if mask is None else patches * mask.reshape(images, 1, points)
    filters = weight.reshape(group, len(weight) // group, math.prod(weight.shape[1:]))
    y = filters @ patches.astype(x.dtype).reshape(count, group, filters.shape[2], math.prod(pool.grid))
    return biased(y.reshape(count, len(weight), *pool.grid), bias)
