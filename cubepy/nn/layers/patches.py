"""An image's sliding windows as columns, and back."""

from __future__ import annotations

import math

from cubepy.dsl.mathematics import where
from cubepy.errors import ShapeError
from cubepy.kernels.layout import Shape
from cubepy.kernels.windows import Window
from cubepy.nn.arguments import require_floats
from cubepy.nn.layers.shaping import Stateless
from cubepy.nn.layers.spatial import Sizes, as_window, grid_of, image_size, per_axis
from cubepy.tensors import Tensor
from cubepy.tensors.ops import creation, gathering


def window_coordinates(like: Tensor, window: Window, grid: Shape, axis: int) -> Tensor:
    """Of each tap at each place, along one axis. It broadcasts to the shape `(*window.size, *grid)`."""
    rank, (size, stride, padding, dilation) = len(grid), (each[axis] for each in window)
    taps = creation.flat_index(like._node.queue, (size, *[1] * (2 * rank - 1 - axis)))
    starts = creation.flat_index(like._node.queue, (grid[axis], *[1] * (rank - 1 - axis)))
    return taps * dilation + starts * stride - padding


def _positions(like: Tensor, size: Shape, window: Window, grid: Shape) -> Tensor:
    """In the flattened image, or -1 in its padding."""
    along = [window_coordinates(like, window, grid, axis) for axis in range(len(size))]
    return gathering.flat_positions([where(at < n, at, -1) for at, n in zip(along, size, strict=True)], size)


def unfold(input: Tensor, kernel_size: Sizes, dilation: Sizes = 1, padding: Sizes = 0, stride: Sizes = 1) -> Tensor:
    """`(N, C, H, W)` as `(N, C * taps, places)`: a column for each place of the window."""
    size, window = image_size("unfold", input, 2), as_window(2, kernel_size, stride, padding, dilation)
    grid, (*batch, channels) = grid_of("unfold", size, window, window.padding), input.shape[:-2]
    flat = input.reshape(*batch, channels, math.prod(size))
    taken = gathering.rows_at(flat, _positions(input, size, window, grid), flat.ndim - 1)
    return taken.reshape(*batch, channels * math.prod(window.size), math.prod(grid)).copy()


def summed_windows(columns: Tensor, size: Shape, window: Window, grid: Shape) -> Tensor:
    """`fold` for any number of spatial axes."""
    taps, places = math.prod(window.size), math.prod(grid)
    if columns.ndim not in (2, 3) or columns.shape[-2] % taps or columns.shape[-1] != places:
        raise ShapeError(
            f"shape {columns.shape} does not hold blocks of {window.size} at {grid} places, "
            f"which need shape (batch, channels * {taps}, {places})"
        )
    leading = (*columns.shape[:-2], columns.shape[-2] // taps)
    positions = _positions(columns, size, window, grid).reshape(1, taps * places, 1)
    sums = gathering.summed_at(columns.reshape(math.prod(leading), taps * places, 1), positions, math.prod(size))
    return sums.reshape(*leading, *size).astype(columns.dtype).copy()


def fold(
    input: Tensor, output_size: Sizes, kernel_size: Sizes, dilation: Sizes = 1, padding: Sizes = 0, stride: Sizes = 1
) -> Tensor:
    """`(N, C * taps, places)` as `(N, C, *output_size)`. Where windows overlap, their elements are added."""
    require_floats("fold", input)
    size, window = per_axis("output_size", output_size, 2), as_window(2, kernel_size, stride, padding, dilation)
    return summed_windows(input, size, window, grid_of("fold", size, window, window.padding))


class Unfold(Stateless):
    """`unfold` as a layer."""

    def __init__(self, kernel_size: Sizes, dilation: Sizes = 1, padding: Sizes = 0, stride: Sizes = 1) -> None:
        self.kernel_size, self.dilation, self.padding, self.stride = kernel_size, dilation, padding, stride

    def forward(self, input: Tensor) -> Tensor:
        return unfold(input, self.kernel_size, self.dilation, self.padding, self.stride)


class Fold(Stateless):
    """`fold` as a layer."""

    def __init__(
        self, output_size: Sizes, kernel_size: Sizes, dilation: Sizes = 1, padding: Sizes = 0, stride: Sizes = 1
    ) -> None:
        self.output_size, self.kernel_size = output_size, kernel_size
        self.dilation, self.padding, self.stride = dilation, padding, stride

    def forward(self, input: Tensor) -> Tensor:
        return fold(input, self.output_size, self.kernel_size, self.dilation, self.padding, self.stride)
