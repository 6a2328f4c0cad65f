"""Changing an image's size: by interpolation, one axis at a time, or by trading elements for channels."""

from __future__ import annotations

import math
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np

from cubepy.dsl.mathematics import where
from cubepy.dsl.types import F64, I32, widened
from cubepy.errors import ArgumentError, ShapeError
from cubepy.kernels.layout import Shape
from cubepy.nn.arguments import require_floats
from cubepy.nn.layers.shaping import Stateless
from cubepy.nn.layers.spatial import Sizes, per_axis
from cubepy.tensors import Tensor
from cubepy.tensors.ops import checks
from cubepy.tensors.ops.creation import tensor
from cubepy.tensors.ops.gathering import rows_at
from cubepy.tensors.ops.joining import repeat
from cubepy.tensors.ops.pooling import adaptive_bounds

Factors = float | Sequence[float]

_SMOOTH_RANKS = {"linear": 1, "bilinear": 2, "bicubic": 2, "trilinear": 3}
_MODES = ("nearest", "nearest-exact", "area", *_SMOOTH_RANKS)
CUBIC_SLOPE = -0.75  # that of PyTorch's cubic filter at a distance of 1


def _weighted_sum(x: Tensor, axis: int, taps: Any, weights: Any) -> Tensor:
    """Along an axis. `taps` has a column of positions for each result, in which -1 is none."""
    taken = rows_at(x, tensor(taps, I32, device=x.device), axis)
    factors = tensor(weights.reshape(weights.shape + (1,) * (x.ndim - axis - 1)), x.dtype, device=x.device)
    return (taken * factors).sum(axis)


def resample_nearest(x: Tensor, axis: int, positions: Any) -> Tensor:
    """The elements at an array of positions along an axis."""
    repeats, rest = divmod(len(positions), x.shape[axis])
    if not rest and np.array_equal(positions, np.arange(len(positions)) // repeats):
        return repeat(x, repeats, axis=axis)  # whose gradient needs no atomics
    return rows_at(x, tensor(positions, I32, device=x.device), axis)


def cubic_weight(distance: Any, slope: float) -> Any:
    """Keys' filter, for arrays or tensors of distances from 0 to 2."""
    near = ((slope + 2) * distance - (slope + 3)) * distance * distance + 1
    far = slope * (((distance - 5) * distance + 8) * distance - 4)
    return (where if isinstance(distance, Tensor) else np.where)(distance <= 1, near, far)


def resample_filtered(
    x: Tensor, axis: int, sources: Any, slope: float | None, shrink: float = 1, exclude_outside: bool = False
) -> Tensor:
    """At an array of coordinates along an axis: a linear filter, or a cubic with `slope`, widened by `1 / shrink`."""
    radius, length = 1 if slope is None else 2, x.shape[axis]
    reach = math.ceil(radius / shrink)
    taps = np.floor(sources) + np.arange(1 - reach, reach + 1)[:, None]
    distance = np.minimum(np.abs(taps - sources) * shrink, radius)
    weights = 1 - distance if slope is None else cubic_weight(distance, slope)
    if exclude_outside:
        weights = weights * ((taps >= 0) & (taps < length))
    totals = weights.sum(0)
    return _weighted_sum(x, axis, taps.clip(0, length - 1), weights / np.where(totals == 0, 1, totals))


def adaptive_means(input: Tensor, grid: Shape) -> Tensor:
    """The means of the windows that share out the last axes, so that those have the shape `grid`."""
    x, first = input.astype(widened(input.dtype)), input.ndim - len(grid)
    axes = list(zip(input.shape[first:], grid, strict=True))
    if not any(length % places for length, places in axes):
        blocks = x.reshape(*x.shape[:first], *(n for length, places in axes for n in (places, length // places)))
        return blocks.mean(tuple(range(first + 1, blocks.ndim, 2))).astype(input.dtype)
    for axis, (length, places) in enumerate(axes, first):
        starts, ends = adaptive_bounds(length, places)
        taps = starts + np.arange((ends - starts).max())
        x = _weighted_sum(x, axis, np.where(taps < ends, taps, -1).T, 1 / (ends - starts).T)
    return x.astype(input.dtype)


def _is_small_image(grid: Shape) -> bool:
    """PyTorch has another CPU kernel for results of these sizes, which rounds in its own way."""
    return len(grid) == 2 and sum(grid) <= 128


def _nearest(x: Tensor, axis: int, grid: Shape, step: float, is_exact: bool) -> Tensor:
    length, places = x.shape[axis], grid[axis - 2]
    real: Any = np.float64 if x.dtype is F64 and not _is_small_image(grid) else np.float32  # as PyTorch rounds
    sources = (np.arange(places, dtype=real) + 0.5 * is_exact) * real(step)
    return resample_nearest(x, axis, np.minimum(sources.astype(np.float32).astype(np.int32), length - 1))


def _smooth(x: Tensor, axis: int, places: int, step: float, is_cubic: bool, align_corners: bool) -> Tensor:
    length, place = x.shape[axis], np.arange(places)
    sources = place * ((length - 1) / max(places - 1, 1)) if align_corners else (place + 0.5) * step - 0.5
    return resample_filtered(x, axis, sources, CUBIC_SLOPE if is_cubic else None)


def _ignores_factor(mode: str, length: int, places: int, grid: Shape) -> bool:
    """Where PyTorch goes by the sizes, though a factor such as 1.1 or 2.05 would pick other pixels."""
    if mode == "nearest":
        return _is_small_image(grid) and places in (length, 2 * length)
    return mode.endswith("linear") and places == length


def _factors(scale_factor: Any, rank: int) -> tuple[float, ...]:
    factors = tuple(scale_factor) if isinstance(scale_factor, tuple | list) else (scale_factor,) * rank
    if len(factors) != rank or not all(isinstance(f, numbers.Real) and 0 < float(f) < math.inf for f in factors):
        raise ArgumentError(f"scale_factor is a positive number, or one for each of {rank} axes, not {scale_factor!r}")
    return factors


def interpolate(
    input: Tensor,
    size: Sizes | None = None,
    scale_factor: Factors | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    """Resize the axes of `(N, C, ...)` that follow the channels, to `size` or by `scale_factor`."""
    checks.require_tensor("interpolate", input)
    rank, lengths = input.ndim - 2, input.shape[2:]
    if mode not in _MODES:
        raise ArgumentError(f"interpolate's mode is one of {', '.join(_MODES)}, not {mode!r}")
    if antialias:
        raise ArgumentError('antialias is not supported. To shrink an image smoothly, use mode="area".')
    if align_corners is not None and mode not in _SMOOTH_RANKS:
        raise ArgumentError(f"align_corners has no meaning in mode {mode!r}")
    if rank < 1 or rank != _SMOOTH_RANKS.get(mode, rank) or 0 in lengths:
        wanted = _SMOOTH_RANKS.get(mode, "some")
        raise ShapeError(f"mode {mode!r} takes a batch, channels and {wanted} more axes, not shape {input.shape}")
    if (size is None) == (scale_factor is None):
        raise ArgumentError("interpolate takes exactly one of size and scale_factor")
    factors = _factors(scale_factor, rank) if size is None else ()
    if size is None:
        size = [math.floor(length * factor) for length, factor in zip(lengths, factors, strict=True)]
    grid = per_axis("the result's size", size, rank)
    if not mode.startswith("nearest"):
        require_floats(f"mode {mode!r}", input)
    if mode == "area":
        return adaptive_means(input, grid)
    x = input.astype(widened(input.dtype)) if mode in _SMOOTH_RANKS else input
    for k, places in enumerate(grid):
        is_scaled = factors and not recompute_scale_factor and not _ignores_factor(mode, lengths[k], places, grid)
        step = 1 / factors[k] if is_scaled else lengths[k] / places
        if mode in _SMOOTH_RANKS:
            x = _smooth(x, k + 2, places, step, mode == "bicubic", bool(align_corners))
        else:
            x = _nearest(x, k + 2, grid, step, mode == "nearest-exact")
    return x.astype(input.dtype).copy()


def _image_axes(name: str, input: Tensor) -> tuple[Shape, int, int, int]:
    checks.require_tensor(name, input)
    if input.ndim < 3:
        raise ShapeError(f"{name} takes shape (..., channels, height, width), not {input.shape}")
    *leading, channels, height, width = input.shape
    return tuple(leading), channels, height, width


def pixel_shuffle(input: Tensor, upscale_factor: int) -> Tensor:
    """`(..., C r², H, W)` as `(..., C, H r, W r)`."""
    leading, channels, height, width = _image_axes("pixel_shuffle", input)
    r = checks.as_integer("upscale_factor", upscale_factor, 1)
    if channels % r**2:
        raise ShapeError(f"pixel_shuffle by {r} needs a multiple of {r**2} channels, not shape {input.shape}")
    blocks = input.reshape(math.prod(leading) * channels // r**2, r, r, height, width).transpose(0, 3, 1, 4, 2)
    return blocks.reshape(*leading, channels // r**2, height * r, width * r).copy()


def pixel_unshuffle(input: Tensor, downscale_factor: int) -> Tensor:
    """`(..., C, H r, W r)` as `(..., C r², H, W)`."""
    leading, channels, height, width = _image_axes("pixel_unshuffle", input)
    r = checks.as_integer("downscale_factor", downscale_factor, 1)
    if height % r or width % r:
        raise ShapeError(f"pixel_unshuffle by {r} needs a height and width that it divides, not shape {input.shape}")
    blocks = input.reshape(math.prod(leading) * channels, height // r, r, width // r, r).transpose(0, 2, 4, 1, 3)
    return blocks.reshape(*leading, channels * r**2, height // r, width // r).copy()


class Upsample(Stateless):
    """`interpolate` as a layer."""

    def __init__(
        self,
        size: Sizes | None = None,
        scale_factor: Factors | None = None,
        mode: str = "nearest",
        align_corners: bool | None = None,
        recompute_scale_factor: bool | None = None,
    ) -> None:
        self.size, self.scale_factor, self.mode = size, scale_factor, mode
        self.align_corners, self.recompute_scale_factor = align_corners, recompute_scale_factor

    def forward(self, input: Tensor) -> Tensor:
        return interpolate(
            input, self.size, self.scale_factor, self.mode, self.align_corners, self.recompute_scale_factor
        )


class PixelShuffle(Stateless):
    """`pixel_shuffle` as a layer."""

    def __init__(self, upscale_factor: int) -> None:
        self.upscale_factor = upscale_factor

    def forward(self, input: Tensor) -> Tensor:
        return pixel_shuffle(input, self.upscale_factor)


class PixelUnshuffle(Stateless):
    """`pixel_unshuffle` as a layer."""

    def __init__(self, downscale_factor: int) -> None:
        self.downscale_factor = downscale_factor

    def forward(self, input: Tensor) -> Tensor:
        return pixel_unshuffle(input, self.downscale_factor)
