"""Max and average pools, with windows of a fixed size or adapted to the result's."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from cubepy.dsl.mathematics import maximum, minimum
from cubepy.dsl.types import widened
from cubepy.errors import ArgumentError, DTypeError, ShapeError
from cubepy.kernels.convolution import Geometry
from cubepy.kernels.layout import Shape
from cubepy.kernels.windows import Window
from cubepy.nn.arguments import require_floats
from cubepy.nn.layers.resampling import adaptive_means
from cubepy.nn.layers.spatial import Sizes, as_window, grid_of, image_size, per_axis
from cubepy.nn.module import Module
from cubepy.tensors import Tensor
from cubepy.tensors.ops import creation
from cubepy.tensors.ops.checks import as_integer
from cubepy.tensors.ops.convolution import convolve
from cubepy.tensors.ops.pooling import adaptive_bounds, tap_coordinates, window_maxima

OutputSize = int | Sequence[int | None]


def _pool_window(rank: int, kernel_size: Sizes, stride: Sizes | None, padding: Sizes, dilation: Sizes = 1) -> Window:
    window = as_window(rank, kernel_size, kernel_size if stride is None else stride, padding, dilation)
    if any(2 * width > size for width, size in zip(window.padding, window.size, strict=True)):
        raise ArgumentError(f"a pool's padding, {padding}, can be at most half of its kernel_size, {kernel_size}")
    return window


def _maxima(input: Tensor, window: Window, grid: Shape, is_adaptive: bool, return_indices: bool) -> Any:
    if input.dtype.is_bool:
        raise DTypeError("a max pool takes numbers, not bool. Convert with .astype().")
    values, indices = window_maxima(input, window, grid, is_adaptive)
    return (values, indices) if return_indices else values


def _max_pool(input: Tensor, window: Window, ceil_mode: bool, return_indices: bool) -> Any:
    name = f"max_pool{len(window.size)}d"
    size = image_size(name, input, len(window.size))
    grid = grid_of(name, size, window, window.padding, ceil_mode)
    for axis, length in enumerate(size):
        if window.dilation[axis] > length:
            taps = tap_coordinates(window, axis, grid[axis])
            if ((taps < 0) | (taps >= length)).all(axis=1).any():
                raise ShapeError(
                    f"{name}'s dilation, {window.dilation}, steps over the whole of an image of size {size}"
                )
    return _maxima(input, window, grid, False, return_indices)


def _avg_pool(
    input: Tensor, window: Window, ceil_mode: bool, count_include_pad: bool, divisor_override: int | None
) -> Tensor:
    """A convolution of each channel with ones, divided by each window's count."""
    rank = len(window.size)
    name = f"avg_pool{rank}d"
    require_floats(name, input)
    size, queue, dtype = image_size(name, input, rank), input._node.queue, widened(input.dtype)
    grid = grid_of(name, size, window, window.padding, ceil_mode)
    divisor: Any = 1
    if divisor_override is None:
        for axis, (length, taps, stride, padding) in enumerate(zip(size, *window[:3], strict=True)):
            starts = creation.flat_index(queue, (grid[axis], *[1] * (rank - 1 - axis))) * stride - padding
            margin = padding if count_include_pad else 0
            is_whole = margin == padding and not ceil_mode
            divisor = divisor * (
                taps if is_whole else minimum(starts + taps, length + margin) - maximum(starts, -margin)
            )
    elif not (divisor := as_integer("divisor_override", divisor_override)):
        raise ArgumentError("divisor_override cannot be 0")
    groups = max(1, input.shape[-rank - 1])
    images = input.astype(dtype).reshape(math.prod(input.shape[:-rank]) // groups, groups, *size)
    ones = creation.constant(queue, (groups, 1, *window.size), dtype, 1)
    sums = convolve(images, ones, Geometry(window, groups, size, grid))
    means: Tensor = sums.reshape(*input.shape[:-rank], *grid) / divisor
    return means.astype(input.dtype)


def _adaptive_grid(name: str, input: Tensor, rank: int, output_size: OutputSize) -> Shape:
    size = image_size(name, input, rank)
    wanted: Any = output_size
    if isinstance(wanted, tuple | list) and len(wanted) == rank:
        wanted = [length if given is None else given for given, length in zip(wanted, size, strict=True)]
    return per_axis("output_size", wanted, rank)


def _adaptive_max_pool(rank: int, input: Tensor, output_size: OutputSize, return_indices: bool) -> Any:
    grid = _adaptive_grid(f"adaptive_max_pool{rank}d", input, rank, output_size)
    longest = [int(np.max(ends - starts)) for starts, ends in map(adaptive_bounds, input.shape[-rank:], grid)]
    return _maxima(input, as_window(rank, longest, 1, 0, 1), grid, True, return_indices)


def _adaptive_avg_pool(rank: int, input: Tensor, output_size: OutputSize) -> Tensor:
    name = f"adaptive_avg_pool{rank}d"
    require_floats(name, input)
    return adaptive_means(input, _adaptive_grid(name, input, rank, output_size))


def max_pool1d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """The greatest element of each window of `(N, C, L)`."""
    return _max_pool(input, _pool_window(1, kernel_size, stride, padding, dilation), ceil_mode, return_indices)


def max_pool2d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """The greatest element of each window of `(N, C, H, W)`."""
    return _max_pool(input, _pool_window(2, kernel_size, stride, padding, dilation), ceil_mode, return_indices)


def max_pool3d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """The greatest element of each window of `(N, C, D, H, W)`."""
    return _max_pool(input, _pool_window(3, kernel_size, stride, padding, dilation), ceil_mode, return_indices)


def avg_pool1d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Tensor:
    """The mean of each window of `(N, C, L)`."""
    return _avg_pool(input, _pool_window(1, kernel_size, stride, padding), ceil_mode, count_include_pad, None)


def avg_pool2d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """The mean of each window of `(N, C, H, W)`."""
    return _avg_pool(
        input, _pool_window(2, kernel_size, stride, padding), ceil_mode, count_include_pad, divisor_override
    )


def avg_pool3d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """The mean of each window of `(N, C, D, H, W)`."""
    return _avg_pool(
        input, _pool_window(3, kernel_size, stride, padding), ceil_mode, count_include_pad, divisor_override
    )


def adaptive_max_pool1d(input: Tensor, output_size: OutputSize, return_indices: bool = False) -> Any:
    """`max_pool1d` with the windows that give `output_size`."""
    return _adaptive_max_pool(1, input, output_size, return_indices)


def adaptive_max_pool2d(input: Tensor, output_size: OutputSize, return_indices: bool = False) -> Any:
    """`max_pool2d` with the windows that give `output_size`."""
    return _adaptive_max_pool(2, input, output_size, return_indices)


def adaptive_max_pool3d(input: Tensor, output_size: OutputSize, return_indices: bool = False) -> Any:
    """`max_pool3d` with the windows that give `output_size`."""
    return _adaptive_max_pool(3, input, output_size, return_indices)


def adaptive_avg_pool1d(input: Tensor, output_size: OutputSize) -> Tensor:
    """`avg_pool1d` with the windows that give `output_size`."""
    return _adaptive_avg_pool(1, input, output_size)


def adaptive_avg_pool2d(input: Tensor, output_size: OutputSize) -> Tensor:
    """`avg_pool2d` with the windows that give `output_size`."""
    return _adaptive_avg_pool(2, input, output_size)


def adaptive_avg_pool3d(input: Tensor, output_size: OutputSize) -> Tensor:
    """`avg_pool3d` with the windows that give `output_size`."""
    return _adaptive_avg_pool(3, input, output_size)


class _Pool(Module):
    _rank: ClassVar[int]

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in vars(self).items() if not name.startswith("_"))


class _MaxPool(_Pool):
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
        window = _pool_window(self._rank, self.kernel_size, self.stride, self.padding, self.dilation)
        return _max_pool(input, window, self.ceil_mode, self.return_indices)


class _AvgPool(_Pool):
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
        window = _pool_window(self._rank, self.kernel_size, self.stride, self.padding)
        return _avg_pool(input, window, self.ceil_mode, self.count_include_pad, self.divisor_override)


class _AdaptiveMaxPool(_Pool):
    def __init__(self, output_size: OutputSize, return_indices: bool = False) -> None:
        self.output_size, self.return_indices = output_size, return_indices

    def forward(self, input: Tensor) -> Any:
        return _adaptive_max_pool(self._rank, input, self.output_size, self.return_indices)


class _AdaptiveAvgPool(_Pool):
    def __init__(self, output_size: OutputSize) -> None:
        self.output_size = output_size

    def forward(self, input: Tensor) -> Tensor:
        return _adaptive_avg_pool(self._rank, input, self.output_size)


class MaxPool1d(_MaxPool):
    """`max_pool1d` as a layer."""

    _rank = 1


class MaxPool2d(_MaxPool):
    """`max_pool2d` as a layer."""

    _rank = 2


class MaxPool3d(_MaxPool):
    """`max_pool3d` as a layer."""

    _rank = 3


class AvgPool1d(_AvgPool):
    """`avg_pool1d` as a layer."""

    _rank = 1


class AvgPool2d(_AvgPool):
    """`avg_pool2d` as a layer."""

    _rank = 2


class AvgPool3d(_AvgPool):
    """`avg_pool3d` as a layer."""

    _rank = 3


class AdaptiveMaxPool1d(_AdaptiveMaxPool):
    """`adaptive_max_pool1d` as a layer."""

    _rank = 1


class AdaptiveMaxPool2d(_AdaptiveMaxPool):
    """`adaptive_max_pool2d` as a layer."""

    _rank = 2


class AdaptiveMaxPool3d(_AdaptiveMaxPool):
    """`adaptive_max_pool3d` as a layer."""

    _rank = 3


class AdaptiveAvgPool1d(_AdaptiveAvgPool):
    """`adaptive_avg_pool1d` as a layer."""

    _rank = 1


class AdaptiveAvgPool2d(_AdaptiveAvgPool):
    """`adaptive_avg_pool2d` as a layer."""

    _rank = 2


class AdaptiveAvgPool3d(_AdaptiveAvgPool):
    """`adaptive_avg_pool3d` as a layer."""

    _rank = 3
