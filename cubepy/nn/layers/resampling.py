"""Changing an image's size: by interpolation, one axis at a time, or by trading elements for channels."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

from cubepy.dsl import mathematics as m
from cubepy.dsl.types import F32, F64, widened
from cubepy.errors import ArgumentError, ShapeError
from cubepy.kernels.layout import Shape
from cubepy.nn.arguments import require_floats
from cubepy.nn.layers import resampling_axes as axes
from cubepy.nn.layers.shaping import Stateless
from cubepy.nn.layers.spatial import Sizes, per_axis
from cubepy.runtime.sizes.symbols import always_equal, lowest, maximum, minimum, varies
from cubepy.tensors import Tensor
from cubepy.tensors.ops import checks
from cubepy.tensors.ops.joining import repeat
from cubepy.tensors.ops.quotients import nearest_quotient

Factors = float | Sequence[float]

_SMOOTH_RANKS = {"linear": 1, "bilinear": 2, "bicubic": 2, "trilinear": 3}
_MODES = ("nearest", "nearest-exact", "area", *_SMOOTH_RANKS)
_ANTIALIAS_SLOPE = -0.5  # PyTorch then uses the cubic filter of PIL


def adaptive_means(input: Tensor, grid: Shape) -> Tensor:
    """The means of the windows that share out the last axes, so that those have the shape `grid`."""
    x, first = input.astype(widened(input.dtype)), input.ndim - len(grid)
    pairs = list(zip(input.shape[first:], grid, strict=True))
    if all(always_equal(length % places, 0) for length, places in pairs):
        blocks = x.reshape(*x.shape[:first], *(n for length, places in pairs for n in (places, length // places)))
        return blocks.mean(tuple(range(first + 1, blocks.ndim, 2))).astype(input.dtype)
    for axis, places in enumerate(grid, first):
        x = axes.resample_means(x, axis, places)
    return x.astype(input.dtype)


def _is_zero(size: int) -> int:
    """1 or 0, so that a variable size costs no guard."""
    return 1 - minimum(abs(size), 1)


def _is_small_image(grid: Shape) -> int:
    """PyTorch has another CPU kernel for results of these sizes, which rounds in its own way."""
    return _is_zero(sum(grid) // 129) if len(grid) == 2 else 0


def _either(condition: int, then: Callable[[], Tensor], otherwise: Callable[[], Tensor]) -> Tensor:
    """If the condition varies, both are computed."""
    if not varies(condition):
        return then() if condition else otherwise()
    first = then()
    chosen: Tensor = m.where(axes.number(first, condition) > 0, first, otherwise())
    return chosen


def _step(x: Tensor, length: int, places: int, factor: float | None, is_ignored: int, real: Any) -> Tensor:
    """From one place's source to the next."""
    return _either(
        is_ignored if factor else 1,
        lambda: nearest_quotient(axes.number(x, length, real), axes.number(x, places, real)),
        lambda: axes.number(x, 1 / (factor or 1), real),
    )


def _nearest(x: Tensor, axis: int, grid: Shape, factor: float | None, is_ignored: int, is_exact: bool) -> Tensor:
    length, places = x.shape[axis], grid[axis - 2]
    times = factor or (places // length if always_equal(places % length, 0) and not varies(places // length) else 0)
    if times >= 1 and times % 1 == 0 and axes.as_ratio(1 / times, F32, 2 * places) == Fraction(1, int(times)):
        return repeat(x, int(times), axis=axis)  # whose gradient needs no atomics

    def sources(real: Any) -> Tensor:
        step = _step(x, length, places, factor, is_ignored, real)
        return ((axes.places_along(x, places, real) + 0.5 * is_exact) * step).astype(F32)

    is_single = _is_small_image(grid) if x.dtype is F64 else 1  # as PyTorch rounds
    return axes.resample_nearest(x, axis, _either(is_single, lambda: sources(F32), lambda: sources(F64)))


def _smooth(
    x: Tensor,
    axis: int,
    places: int,
    factor: float | None,
    is_ignored: int,
    is_cubic: bool,
    align_corners: bool,
    antialias: bool,
) -> Tensor:
    length, place = x.shape[axis], axes.places_along(x, places, x.dtype)
    if align_corners:
        gaps = axes.number(x, places - 1, x.dtype)
        step = nearest_quotient(axes.number(x, length - 1, x.dtype), m.maximum(gaps, 1)) * (gaps > 0)
    else:
        step = _step(x, length, places, factor, is_ignored, x.dtype)
    sources = place * step if align_corners and not antialias else (place + 0.5) * step - 0.5
    if not antialias:
        return axes.resample_filtered(x, axis, sources, axes.CUBIC_SLOPE if is_cubic else None)
    widening: tuple[Any, Any] = (1, factor) if factor else (length, places)
    if align_corners:
        widening = (length - 1) * minimum(places - 1, 1), maximum(places - 1, 1)
    return _either(
        _is_zero(places - length),
        lambda: axes.resample_nearest(x, axis, place) if varies(places - length) else x,
        lambda: axes.resample_filtered(x, axis, sources, _ANTIALIAS_SLOPE if is_cubic else None, widening, True),
    )


def _ignores_factor(mode: str, factor: float, length: int, places: int, grid: Shape) -> int:
    """Where PyTorch goes by the sizes, though a factor such as 1.1 or 2.05 would pick other pixels."""
    if factor < 1 or factor % 1 == 0:
        return 0
    if mode == "nearest":
        return (_is_zero(places - length) + _is_zero(places - 2 * length)) * _is_small_image(grid)
    return _is_zero(places - length) if mode.endswith("linear") else 0


def _factors(scale_factor: Any, rank: int) -> tuple[float, ...]:
    factors = tuple(scale_factor) if isinstance(scale_factor, tuple | list) else (scale_factor,) * rank
    if len(factors) != rank or not all(isinstance(f, numbers.Real) and 0 < float(f) < math.inf for f in factors):
        raise ArgumentError(f"scale_factor is a positive number, or one for each of {rank} axes, not {scale_factor!r}")
    return tuple(map(float, factors))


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
    if antialias and mode not in ("bilinear", "bicubic"):
        raise ArgumentError(f'antialias is for the modes "bilinear" and "bicubic", not {mode!r}')
    if align_corners is not None and mode not in _SMOOTH_RANKS:
        raise ArgumentError(f"align_corners has no meaning in mode {mode!r}")
    if rank < 1 or rank != _SMOOTH_RANKS.get(mode, rank) or 0 in lengths:
        wanted = _SMOOTH_RANKS.get(mode, "some")
        raise ShapeError(f"mode {mode!r} takes a batch, channels and {wanted} more axes, not shape {input.shape}")
    if (size is None) == (scale_factor is None):
        raise ArgumentError("interpolate takes exactly one of size and scale_factor")
    factors = _factors(scale_factor, rank) if size is None else ()
    if size is None:
        size = [axes.scaled_length(length, factor) for length, factor in zip(lengths, factors, strict=True)]
    grid = per_axis("the result's size", size, rank)
    if not mode.startswith("nearest"):
        require_floats(f"mode {mode!r}", input)
    if mode == "area":
        return adaptive_means(input, grid)
    x = input.astype(widened(input.dtype)) if mode in _SMOOTH_RANKS else input
    for k, places in enumerate(grid):
        factor = factors[k] if factors and not recompute_scale_factor else None
        is_ignored = _ignores_factor(mode, factor, lengths[k], places, grid) if factor else 0
        factor = None if lowest(is_ignored) else factor
        if mode in _SMOOTH_RANKS:
            x = _smooth(x, k + 2, places, factor, is_ignored, mode == "bicubic", bool(align_corners), antialias)
        else:
            x = _nearest(x, k + 2, grid, factor, is_ignored, mode == "nearest-exact")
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
