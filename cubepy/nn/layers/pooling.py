"""Max and average pools, with windows of a fixed size or adapted to the result's."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from cubepy.dsl.types import widened
from cubepy.errors import ArgumentError, DTypeError, ShapeError
from cubepy.kernels.convolution import Geometry
from cubepy.kernels.layout import Shape
from cubepy.kernels.windows import Window
from cubepy.nn.arguments import require_floats
from cubepy.nn.layers.resampling import adaptive_means
from cubepy.nn.layers.shaping import Stateless
from cubepy.nn.layers.spatial import Sizes, Spatial, as_window, extents, fixed, grid_of, image_size, per_axis
from cubepy.nn.layers.variants import for_each_rank
from cubepy.runtime.sizes.symbols import always_equal, highest, maximum, minimum, varies
from cubepy.tensors import Tensor
from cubepy.tensors.ops import creation
from cubepy.tensors.ops.checks import as_integer
from cubepy.tensors.ops.composite import clip
from cubepy.tensors.ops.convolution import convolve
from cubepy.tensors.ops.pooling import longest_adaptive_window, window_maxima

OutputSize = int | Sequence[int | None]


def _pool_window(rank: int, kernel_size: Sizes, stride: Sizes | None, padding: Sizes, dilation: Sizes = 1) -> Window:
    window = as_window(rank, kernel_size, kernel_size if stride is None else stride, padding, dilation)
    if any(2 * width > size for width, size in zip(window.padding, window.size, strict=True)):
        raise ArgumentError(f"a pool's padding, {padding}, can be at most half of its kernel_size, {kernel_size}")
    return window


def _whole_axes(window: Window, size: Shape) -> Shape | None:
    """The grid of an adaptive pool that does the same, if the window's size varies since it takes in whole axes."""
    if not any(map(varies, window.size)):
        return None
    grid = []
    for length, taps, stride, padding, dilation in zip(size, *window, strict=True):
        is_whole = always_equal((taps, padding, dilation), (length, 0, 1))
        if not is_whole and not always_equal((taps, stride), (1, 1)):
            return None
        grid.append(1 if is_whole else length)
    return tuple(grid)


def _maxima(input: Tensor, window: Window, grid: Shape, is_adaptive: bool) -> tuple[Tensor, Tensor]:
    if input.dtype.is_bool:
        raise DTypeError("a max pool takes numbers, not bool. Convert with .astype().")
    return window_maxima(input, window, grid, is_adaptive)


def _misses(window: Window, axis: int, length: int, places: int) -> bool:
    """Whether at some place all taps are before the image, after it, or on either side."""
    _, stride, padding, dilation = (each[axis] for each in window)
    if extents(window)[axis] <= padding or (places - 1) * stride - padding >= length:
        return True
    firsts = (minimum(place, places - 1) * stride - padding for place in range(min(dilation, highest(places))))
    return maximum(0, *(first % dilation for first in firsts)) >= length


def sliding_maxima(input: Tensor, window: Window, after: Shape, grid: Shape) -> tuple[Tensor, Tensor]:
    """The greatest element of each window, and its flat position. `after` is the padding at the end of each axis."""
    size = input.shape[-len(grid) :]
    for axis, length in enumerate(size):
        if _misses(window, axis, length, grid[axis]):
            raise ShapeError(
                f"a max pool's window misses or steps over the whole of an image of size {size}, with padding "
                f"{window.padding} before it, {after} after it, and dilation {window.dilation}"
            )
    return _maxima(input, window, grid, is_adaptive=False)


def sliding_sums(input: Tensor, window: Window, grid: Shape) -> Tensor:
    """A convolution of each channel with ones."""
    leading, size = input.shape[: -len(grid)], input.shape[-len(grid) :]
    groups = 1 if varies(leading[-1]) else max(1, leading[-1])
    images = input.reshape(math.prod(leading) // groups, groups, *size)
    ones = creation.constant(input._node.queue, (groups, 1, *window.size), input.dtype, 1)
    return convolve(images, ones, Geometry(window, groups, size, grid)).reshape(*leading, *grid)


def _taps_within(input: Tensor, window: Window, grid: Shape, axis: int, low: int, high: int) -> Any:
    """For each place along a spatial axis, how many of the window's taps lie from `low` up to `high`."""
    taps, stride, padding, dilation = (each[axis] for each in window)
    if low <= -padding and highest((grid[axis] - 1) * stride - padding + extents(window)[axis] - high) <= 0:
        return taps
    starts = creation.flat_index(input._node.queue, (grid[axis], *[1] * (len(grid) - 1 - axis))) * stride - padding
    below_low, below_high = (clip((end - starts + dilation - 1) // dilation, 0, taps) for end in (low, high))
    return below_high - below_low


def sliding_means(
    input: Tensor, window: Window, after: Shape, grid: Shape, count_include_pad: bool, divisor: Any = None
) -> Tensor:
    """Each window's sum, over `divisor` or else its count. What overhangs the padding never counts."""
    if divisor is None:
        divisor = 1
        for axis, length in enumerate(input.shape[-len(grid) :]):
            low, high = (-window.padding[axis], length + after[axis]) if count_include_pad else (0, length)
            divisor = divisor * _taps_within(input, window, grid, axis, low, high)
    means: Tensor = sliding_sums(input.astype(widened(input.dtype)), window, grid) / divisor
    return means.astype(input.dtype)


def _max_pool(
    rank: int,
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """The greatest element of each window of `{shape}`."""
    name, window = f"max_pool{rank}d", _pool_window(rank, kernel_size, stride, padding, dilation)
    size = image_size(name, input, rank)
    if whole := _whole_axes(window, size):
        return _adaptive_max_pool(rank, input, whole, return_indices)
    grid = grid_of(name, size, fixed(window), window.padding, ceil_mode)
    values, indices = sliding_maxima(input, window, window.padding, grid)
    return (values, indices) if return_indices else values


def _avg_pool(
    rank: int,
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """The mean of each window of `{shape}`."""
    name, window = f"avg_pool{rank}d", _pool_window(rank, kernel_size, stride, padding)
    require_floats(name, input)
    size = image_size(name, input, rank)
    if divisor_override is None and (whole := _whole_axes(window, size)):
        return adaptive_means(input, whole)
    grid = grid_of(name, size, fixed(window), window.padding, ceil_mode)
    divisor = None if divisor_override is None else as_integer("divisor_override", divisor_override)
    if divisor == 0:
        raise ArgumentError("divisor_override cannot be 0")
    return sliding_means(input, window, window.padding, grid, count_include_pad, divisor)


def avg_pool1d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Tensor:
    """The mean of each window of `(N, C, L)`."""
    return _avg_pool(1, input, kernel_size, stride, padding, ceil_mode, count_include_pad)


def _adaptive_grid(name: str, input: Tensor, rank: int, output_size: OutputSize) -> Shape:
    size = image_size(name, input, rank)
    wanted: Any = output_size
    if isinstance(wanted, tuple | list) and len(wanted) == rank:
        wanted = [length if given is None else given for given, length in zip(wanted, size, strict=True)]
    return per_axis("output_size", wanted, rank)


def _adaptive_max_pool(rank: int, input: Tensor, output_size: OutputSize, return_indices: bool = False) -> Any:
    """`max_pool{rank}d` with the windows that give `output_size`."""
    grid = _adaptive_grid(f"adaptive_max_pool{rank}d", input, rank, output_size)
    longest = list(map(longest_adaptive_window, input.shape[-rank:], grid))
    values, indices = _maxima(input, as_window(rank, longest, 1, 0, 1), grid, is_adaptive=True)
    return (values, indices) if return_indices else values


def _adaptive_avg_pool(rank: int, input: Tensor, output_size: OutputSize) -> Tensor:
    """`avg_pool{rank}d` with the windows that give `output_size`."""
    name = f"adaptive_avg_pool{rank}d"
    require_floats(name, input)
    return adaptive_means(input, _adaptive_grid(name, input, rank, output_size))


max_pool1d, max_pool2d, max_pool3d = for_each_rank(_max_pool, "max_pool")
_, avg_pool2d, avg_pool3d = for_each_rank(_avg_pool, "avg_pool")  # as in PyTorch, only these take a divisor
adaptive_max_pool1d, adaptive_max_pool2d, adaptive_max_pool3d = for_each_rank(_adaptive_max_pool, "adaptive_max_pool")
adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d = for_each_rank(_adaptive_avg_pool, "adaptive_avg_pool")


class _MaxPool(Spatial, Stateless):
    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        return_indices: bool = False,
        ceil_mode: bool = False,
    ) -> None:
        window = _pool_window(self._rank, kernel_size, stride, padding, dilation)
        self.kernel_size, self.stride, self.padding, self.dilation = window
        self.return_indices, self.ceil_mode = return_indices, ceil_mode

    def forward(self, input: Tensor) -> Any:
        window = self.kernel_size, self.stride, self.padding, self.dilation
        return _max_pool(self._rank, input, *window, self.ceil_mode, self.return_indices)


class _AvgPool(Spatial, Stateless):
    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> None:
        self.kernel_size, self.stride, self.padding, _ = _pool_window(self._rank, kernel_size, stride, padding)
        self.ceil_mode, self.count_include_pad, self.divisor_override = ceil_mode, count_include_pad, divisor_override

    def forward(self, input: Tensor) -> Tensor:
        window = self.kernel_size, self.stride, self.padding
        return _avg_pool(self._rank, input, *window, self.ceil_mode, self.count_include_pad, self.divisor_override)


class _AdaptiveMaxPool(Spatial, Stateless):
    def __init__(self, output_size: OutputSize, return_indices: bool = False) -> None:
        self.output_size, self.return_indices = output_size, return_indices

    def forward(self, input: Tensor) -> Any:
        return _adaptive_max_pool(self._rank, input, self.output_size, self.return_indices)


class _AdaptiveAvgPool(Spatial, Stateless):
    def __init__(self, output_size: OutputSize) -> None:
        self.output_size = output_size

    def forward(self, input: Tensor) -> Tensor:
        return _adaptive_avg_pool(self._rank, input, self.output_size)


class MaxPool1d(_MaxPool, rank=1):
    """`max_pool1d` as a layer."""


class MaxPool2d(_MaxPool, rank=2):
    """`max_pool2d` as a layer."""


class MaxPool3d(_MaxPool, rank=3):
    """`max_pool3d` as a layer."""


class AvgPool1d(_AvgPool, rank=1):
    """`avg_pool1d` as a layer."""


class AvgPool2d(_AvgPool, rank=2):
    """`avg_pool2d` as a layer."""


class AvgPool3d(_AvgPool, rank=3):
    """`avg_pool3d` as a layer."""


class AdaptiveMaxPool1d(_AdaptiveMaxPool, rank=1):
    """`adaptive_max_pool1d` as a layer."""


class AdaptiveMaxPool2d(_AdaptiveMaxPool, rank=2):
    """`adaptive_max_pool2d` as a layer."""


class AdaptiveMaxPool3d(_AdaptiveMaxPool, rank=3):
    """`adaptive_max_pool3d` as a layer."""


class AdaptiveAvgPool1d(_AdaptiveAvgPool, rank=1):
    """`adaptive_avg_pool1d` as a layer."""


class AdaptiveAvgPool2d(_AdaptiveAvgPool, rank=2):
    """`adaptive_avg_pool2d` as a layer."""


class AdaptiveAvgPool3d(_AdaptiveAvgPool, rank=3):
    """`adaptive_avg_pool3d` as a layer."""
