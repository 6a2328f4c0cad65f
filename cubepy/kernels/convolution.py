"""Convolution and its two gradients, each as a matmul (implicit GEMM) whose first operand is gathered as it is read.

| Result | Rows | Columns | Summed over |
| --- | --- | --- | --- |
| Forward | images and places | output channels | taps and input channels |
| Transposed | images and their elements | input channels | taps and output channels |
| The weight's gradient | taps and input channels | output channels | images and places |

Each group is one matmul of a batch. Channels lie last in memory, so that whole vectors of them are gathered.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from cubepy.dsl.annotations import Array, Const, i32, u32
from cubepy.dsl.function import func
from cubepy.kernels.divisors import Divisor, divisor, unravel_by
from cubepy.kernels.formula import Recipe
from cubepy.kernels.layout import Arrangement, Layout, Shape, View, channels_last, read_run, unravel
from cubepy.kernels.matmul import multiply
from cubepy.kernels.matmul.operands import Axis, Operand, as_operand, filled, within_edge
from cubepy.kernels.matmul.packing import PackedRows
from cubepy.kernels.windows import Window


class Geometry(NamedTuple):
    window: Window
    groups: int
    size: Shape  # of the image over which the window slides
    grid: Shape


class Patches(NamedTuple):
    """Images as an operand: one axis counts images and places, and the other taps and a group's channels.

    An element's coordinate is `(place * stride + tap * dilation - padding) / spacing`, where that is a whole number.
    """

    data: Array[Any]
    offset: i32
    image_stride: i32
    channel_stride: i32
    strides: tuple[i32, ...]
    channels: Divisor
    outer: i32
    size: tuple[i32, ...]
    grid: tuple[Divisor, ...]
    stride: tuple[i32, ...]
    padding: tuple[i32, ...]
    dilation: tuple[i32, ...]
    taps: Const[Shape]
    spacing: Const[Shape]
    sums_places: Const[bool]
    inner: Const[Axis]
    run: Const[int]

    @func
    def at_place(self, number: int) -> Any:
        """A place's share of an element's address, and of its coordinates."""
        place = unravel_by(number, self.grid)
        steps = tuple(place[k + 1] * self.stride[k] - self.padding[k] for k in range(len(self.taps)))
        return self.with_steps(place[0] * self.image_stride, steps)

    @func
    def at_tap(self, number: int) -> Any:
        """The same for a tap and channel."""
        flat, channel = (number, 0) if self.inner is Axis.BATCH else self.channels.divmod(number)
        steps = tuple(tap * dilation for tap, dilation in zip(unravel(flat, self.taps), self.dilation, strict=True))
        return self.with_steps(channel * self.channel_stride, steps)

    @func
    def with_steps(self, address: int, steps: Any) -> Any:
        """Along an axis with no spacing, a share of the coordinate gives a share of the address."""
        return address + sum(step * self.strides[k] for k, step in enumerate(steps) if self.spacing[k] == 1), steps

    @func
    def line(self, batch: int, outer: int) -> Any:
        number = within_edge(self, outer)
        address, steps = self.at_tap(number) if self.sums_places else self.at_place(number)
        return address + self.offset + batch * self.channels.value * self.channel_stride, steps

    @func
    def load(self, line: Any, k: int, is_wanted: bool, dtype: Any) -> Any:
        """Zero in the padding."""
        address, steps = self.at_place(k) if self.sums_places else self.at_tap(k)
        address, is_inside = address + line[0], is_wanted
        for axis, spacing in enumerate(self.spacing):
            coordinate = u32(line[1][axis] + steps[axis])
            is_inside &= coordinate < u32(self.size[axis] * spacing)
            if spacing > 1:
                is_inside &= coordinate % spacing == 0
                address += i32(coordinate // spacing) * self.strides[axis]
        return read_run(self.data, self.run, address // self.run, dtype) if is_inside else filled(dtype, self.run, (0,))


def _filter_order(rank: int) -> Shape:
    """Taps, input channels, output channels."""
    return (*range(2, rank), 1, 0)


def _image_order(images: Layout, groups: int) -> Shape | None:
    """Channels that make no whole vectors, such as a photograph's three, are gathered from where they are."""
    channels = images.shape[1] // groups
    return None if (images.shape[1] if channels == 1 else channels) % 4 else channels_last(len(images.shape))


def arrange_sliding(images: Layout, filters: Layout, geometry: Geometry) -> Arrangement:
    rank = len(images.shape)
    return Arrangement((_image_order(images, geometry.groups), _filter_order(rank)), channels_last(rank))


def arrange_weight_gradient(images: Layout, grad: Layout, geometry: Geometry) -> Arrangement:
    rank = len(images.shape)
    return Arrangement((_image_order(images, geometry.groups), channels_last(rank)), _filter_order(rank))


def weight_rows(filters: Layout) -> Layout | None:
    """A row of taps and input channels for each output channel. Depthwise filters are too small to matter."""
    outputs, inputs, *taps = filters.shape
    rows = filters.permuted(channels_last(len(filters.shape)))
    return rows.reshaped((outputs, inputs * math.prod(taps))) if inputs > 1 else None


def _patches(
    images: View, groups: int, window: Window, grid: Shape, spacing: Shape, inner: Axis, sums_places: bool
) -> Operand:
    (count, channels, *size), (image_stride, channel_stride, *strides), offset = images.layout
    channels, places = channels // groups, count * math.prod(grid)
    is_pointwise = tuple(size) == grid and max(*window.size, *window.stride, *spacing) == 1 and not any(window.padding)
    matrix = images.layout.permuted(channels_last(2 + len(size))).reshaped((places, groups, channels))
    if is_pointwise and matrix is not None:
        return as_operand(View(images.data, matrix.permuted((1, 2, 0) if sums_places else (1, 0, 2))), inner)
    neighbours = images.layout._replace(shape=(count, groups if inner is Axis.BATCH else channels, *size))
    run = View(images.data, neighbours).longest_run(1)
    outer = channels * math.prod(window.size) if sums_places else places
    memory = offset, image_stride, channel_stride, tuple(strides)
    sliding = window.stride, window.padding, window.dilation, window.size, spacing
    sizes = divisor(channels), outer, tuple(size), tuple(map(divisor, grid))
    return Patches(images.array, *memory, *sizes, *sliding, sums_places, inner, run)


def _columns(view: View, groups: int, depth: int, columns: int, inner: Axis) -> Operand:
    """The second operand, from an array that lies as `(depth, groups, columns)`."""
    return as_operand(View(view.data, Layout.dense((depth, groups, columns)).permuted((1, 2, 0))), inner)


def _slide(
    images: View, filters: View | PackedRows, groups: int, window: Window, grid: Shape, spacing: Shape, epilogue: Recipe
) -> None:
    count, channels = images.layout.shape[:2]
    columns = (filters.rows if isinstance(filters, PackedRows) else filters.layout.shape[0]) // groups
    depth, is_depthwise = channels // groups * math.prod(window.size), channels == groups and columns == 1
    a = _patches(images, groups, window, grid, spacing, Axis.BATCH if is_depthwise else Axis.DEPTH, sums_places=False)
    if isinstance(filters, PackedRows):
        b: Operand = filters.operand(groups)
    else:
        b = _columns(filters, groups, depth, columns, Axis.BATCH if is_depthwise else Axis.OUTER)
    multiply((groups, count * math.prod(grid), columns, depth), a, b, images.data.dtype, epilogue, True)


def forward(images: View, filters: View | PackedRows, geometry: Geometry, epilogue: Recipe) -> None:
    """`(N, C, *size)` and `(O, C / groups, *window)` give `(N, O, *grid)`."""
    window, groups, _, grid = geometry
    _slide(images, filters, groups, window, grid, (1,) * len(grid), epilogue)


def transposed(images: View, filters: View, geometry: Geometry, epilogue: Recipe) -> None:
    """`(N, O, *grid)` and `(C, O / groups, *window)` give `(N, C, *size)`."""
    window, groups, size, _ = geometry
    padding, dilation = (tuple(-n for n in each) for each in (window.padding, window.dilation))
    mirrored = Window(window.size, (1,) * len(size), padding, dilation)
    _slide(images, filters, groups, mirrored, size, window.stride, epilogue)


def weight_gradient(images: View, grad: View, geometry: Geometry, epilogue: Recipe) -> None:
    """`(N, C, *size)` and `(N, O, *grid)` give `(O, C / groups, *window)`."""
    window, groups, _, grid = geometry
    (count, channels), columns = images.layout.shape[:2], grad.layout.shape[1] // groups
    rows, depth = channels // groups * math.prod(window.size), count * math.prod(grid)
    inner = Axis.BATCH if channels == groups and columns == 1 else Axis.OUTER
    a = _patches(images, groups, window, grid, (1,) * len(grid), inner, sums_places=True)
    b = _columns(grad, groups, depth, columns, inner)
    multiply((groups, rows, columns, depth), a, b, images.data.dtype, epilogue, True)
