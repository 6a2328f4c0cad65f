"""Reading an image at coordinates which are themselves a tensor."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

from cubepy.dsl import mathematics as m
from cubepy.dsl.types import BOOL, I32, widened
from cubepy.errors import ArgumentError, ShapeError
from cubepy.nn.arguments import require_floats
from cubepy.nn.layers.resampling_axes import CUBIC_SLOPE, cubic_weight, number, places_along
from cubepy.nn.layers.spatial import per_axis
from cubepy.tensors import Tensor
from cubepy.tensors.ops import checks, creation, gathering
from cubepy.tensors.tensor import apply

_MODES, _PADDINGS = ("bilinear", "nearest", "bicubic"), ("zeros", "border", "reflection")


def _padded(at: Tensor, length: Tensor, padding: str, align_corners: bool) -> Any:
    """Coordinates, moved into the image if the padding repeats it. One on the border has no gradient."""
    if padding == "reflection":
        first, span = (0, length - 1) if align_corners else (-0.5, length)
        at = first + span - abs((at - first) % m.maximum(2 * span, 1) - span)
    return at if padding == "zeros" else m.where(at <= 0, 0, m.where(at >= length - 1, length - 1, at))


def _taps(at: Tensor, length: Tensor, mode: str, padding: str, align_corners: bool) -> list[tuple[Tensor, Any]]:
    """Along one axis: the positions to read, with -1 for zeros, and their weights."""
    taps: list[tuple[Any, Any]]
    if mode == "bicubic":
        nodes = [m.floor(at.detach()) + k for k in range(-1, 3)]
        taps = [
            (_padded(node, length, padding, align_corners), cubic_weight(abs(at - node), CUBIC_SLOPE)) for node in nodes
        ]
    else:
        at = _padded(at, length, padding, align_corners)
        below = m.floor(at.detach())
        taps = [(m.round(at), 1)] if mode == "nearest" else [(below, 1 - (at - below)), (below + 1, at - below)]
    return [(m.where((node >= 0) & (node < length), node, -1).astype(I32), weight) for node, weight in taps]


def sampled(
    images: Tensor,
    coordinates: Sequence[Tensor],
    mode: str = "bilinear",
    padding: str = "zeros",
    align_corners: bool = False,
) -> Tensor:
    """`(N, C, *size)`, at coordinates of shape `(N, points)` for each spatial axis, gives `(N, C, points)`."""
    size = images.shape[2:]
    rows = images.reshape(*images.shape[:2], math.prod(size)).mT
    axes = [
        _taps(at, number(at, length, at.dtype), mode, padding, align_corners)
        for at, length in zip(coordinates, size, strict=True)
    ]
    terms = []
    for corner in itertools.product(*axes):
        nodes, weights = zip(*corner, strict=True)
        values = apply(gathering.GATHER, [rows, gathering.flat_positions(nodes, size)[..., None]]).mT
        terms.append(values if mode == "nearest" else values * functools.reduce(operator.mul, weights)[:, None])
    return functools.reduce(operator.add, terms)


def grid_sample(
    input: Tensor, grid: Tensor, mode: str = "bilinear", padding_mode: str = "zeros", align_corners: bool | None = None
) -> Tensor:
    """`(N, C, H, W)` at the points of `grid`, `(N, H', W', 2)`: pairs `(x, y)`, from -1 to 1. Volumes take triples."""
    (checks.require_tensor if mode == "nearest" else require_floats)("grid_sample", input)
    require_floats("grid_sample", grid)
    for name, given, choices in (("mode", mode, _MODES), ("padding_mode", padding_mode, _PADDINGS)):
        if given not in choices:
            raise ArgumentError(f"grid_sample's {name} is one of {', '.join(choices)}, not {given!r}")
    size = input.shape[2:]
    if (
        not size
        or 0 in size
        or grid.ndim != input.ndim
        or (grid.shape[0], grid.shape[-1]) != (input.shape[0], len(size))
    ):
        raise ShapeError(f"a grid of shape {grid.shape} does not fit images of shape {input.shape}")
    points = grid.astype(widened(grid.dtype)).reshape(grid.shape[0], math.prod(grid.shape[1:-1]), len(size)) + 1
    coordinates = [
        points[..., -1 - k] / 2 * (length - 1) if align_corners else (points[..., -1 - k] * length - 1) / 2
        for k, length in enumerate(size)
    ]
    images = input if mode == "nearest" else input.astype(widened(input.dtype))
    found = sampled(images, coordinates, mode, padding_mode, bool(align_corners))
    if mode == "nearest" and grid.requires_grad and found.dtype.is_float:  # its gradient is zeros, as in PyTorch
        found = m.where(creation.zeros((), BOOL, device=grid.device), points[:, None, :, 0].astype(found.dtype), found)
    return found.reshape(*input.shape[:2], *grid.shape[1:-1]).astype(input.dtype).copy()


def affine_grid(theta: Tensor, size: Sequence[int], align_corners: bool | None = None) -> Tensor:
    """The grid for `grid_sample` that maps a result of shape `size` by matrices `(N, 2, 3)`, or `(N, 3, 4)`."""
    require_floats("affine_grid", theta)
    rank = len(size) - 2
    if rank not in (2, 3) or theta.shape != (size[0], rank, rank + 1):
        raise ShapeError(
            "affine_grid takes matrices (N, 2, 3) for a size (N, C, H, W), or (N, 3, 4) for (N, C, D, H, W), "
            f"not {theta.shape} for {tuple(size)}"
        )
    real = widened(theta.dtype)
    matrices = theta.astype(real).reshape(size[0], *[1] * rank, rank, rank + 1)
    grid = matrices[..., rank]
    for k, length in enumerate(per_axis("affine_grid's size", tuple(size[2:]), rank)):
        count = number(theta, length, real)
        span = m.maximum(count - 1, 1) if align_corners else count
        along = (2 * places_along(theta, length, real) + 1 - count) / span
        grid = grid + along.reshape(length, *[1] * (rank - k)) * matrices[..., rank - 1 - k]
    return grid.astype(theta.dtype)
