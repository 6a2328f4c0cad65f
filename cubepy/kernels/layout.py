"""Where an array's elements lie in a buffer. Views change this and move no data."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

from cubepy.dsl.annotations import Array, i32, u32
from cubepy.dsl.function import func
from cubepy.dsl.intrinsics import vector, vector_type
from cubepy.runtime.arrays import Dense
from cubepy.runtime.sizes.symbols import highest

Shape = tuple[int, ...]

QUAD = 4  # the lanes of a vector that every dtype and target has


class Span(NamedTuple):
    """The indices that a slice takes along one axis."""

    start: int
    step: int
    length: int


class Layout(NamedTuple):
    shape: Shape
    strides: tuple[int, ...]
    offset: int = 0

    @classmethod
    def dense(cls, shape: Shape) -> Layout:
        return cls(shape, tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape))))

    @property
    def is_dense(self) -> bool:
        axes = zip(self.shape, self.strides, Layout.dense(self.shape).strides, strict=True)
        return 0 in self.shape or (self.offset == 0 and all(n == 1 or have == want for n, have, want in axes))

    @property
    def order(self) -> Shape | None:
        """The axes from the slowest to the fastest, if the elements fill a buffer in an order other than row-major."""
        order = tuple(sorted(range(len(self.shape)), key=lambda axis: -highest(self.strides[axis])))
        return order if not self.is_dense and self.permuted(order).is_dense else None

    def longest_run(self, axis: int, runs: Sequence[int] = (QUAD,)) -> int:
        """The first of `runs` such that the axis is made of aligned vectors of that length, or else 1."""
        axis %= len(self.shape)
        steps = [stride for k, stride in enumerate(self.strides) if k != axis and highest(self.shape[k]) > 1]
        sizes = (self.shape[axis], self.offset, *steps) if self.strides[axis] == 1 else (1,)
        return next((run for run in runs if not any(size % run for size in sizes)), 1)

    def permuted(self, axes: Sequence[int]) -> Layout:
        return Layout(tuple(self.shape[a] for a in axes), tuple(self.strides[a] for a in axes), self.offset)

    def broadcast(self, shape: Shape) -> Layout:
        kept = tuple(0 if n == 1 else stride for n, stride in zip(self.shape, self.strides, strict=True))
        return Layout(shape, (0,) * (len(shape) - len(kept)) + kept, self.offset)

    def sliced(self, spans: Sequence[Span]) -> Layout:
        axes = list(zip(spans, self.strides, strict=True))
        strides = tuple(span.step * stride if highest(span.length) > 1 else 0 for span, stride in axes)
        offset = self.offset + sum(span.start * stride for span, stride in axes if highest(span.length))
        return Layout(tuple(span.length for span in spans), strides, offset)

    def reshaped(self, shape: Shape) -> Layout | None:
        """None if no strides give that shape, so that the elements must be copied."""
        if 0 in shape:
            return Layout.dense(shape)
        (runs,) = merge_axes([self])
        remaining, strides = list(zip(runs.shape, runs.strides, strict=True)), []
        length, stride = 1, 1
        for size in reversed(shape):
            if length == 1 and remaining:
                length, stride = remaining.pop()
            if length % size:  # of variable sizes, that may only be beyond proof
                return Layout.dense(shape) if self.is_dense else None
            strides.append(stride if highest(size) > 1 else 0)
            length, stride = length // size, stride * size
        return Layout(shape, tuple(reversed(strides)), self.offset)


def merge_axes(layouts: Sequence[Layout]) -> list[Layout]:
    """Layouts of one shape with as few axes as all of them allow, and at least one."""
    sizes: list[int] = []
    columns: list[tuple[int, ...]] = []
    for axis, size in enumerate(layouts[0].shape):
        strides = tuple(layout.strides[axis] for layout in layouts)
        if size == 1:
            continue
        if sizes and all(outer == inner * size for outer, inner in zip(columns[-1], strides, strict=True)):
            sizes[-1], columns[-1] = sizes[-1] * size, strides
        else:
            sizes.append(size)
            columns.append(strides)
    shape = tuple(sizes) or (1,)
    return [Layout(shape, tuple(c[k] for c in columns) or (0,), layout.offset) for k, layout in enumerate(layouts)]


def inverse(order: Shape) -> Shape:
    return tuple(map(order.index, range(len(order))))


def channels_last(rank: int) -> Shape:
    """The order in which kernels like the axes of `(images, channels, ...)`."""
    return (0, *range(2, rank), 1)


class Arrangement(NamedTuple):
    """The orders in which an op needs its inputs to fill their buffers, or None for any layout; and its result's."""

    inputs: tuple[Shape | None, ...]
    result: Shape | None
    results: tuple[Shape | None, ...] = ()  # instead, if it has several


class View(NamedTuple):
    """A flat array seen through a layout."""

    data: Dense
    layout: Layout

    @property
    def array(self) -> Array[Any]:
        """The data, with the type that it has within a kernel."""
        return cast("Array[Any]", self.data)

    def longest_run(self, axis: int) -> int:
        """The most neighbours along the axis that one access can move."""
        return self.layout.longest_run(axis, (8, QUAD, 2) if self.data.dtype.size == 2 else (QUAD,))


class Strided(NamedTuple):
    """A view as a kernel's argument."""

    data: Array[Any]
    offset: i32
    strides: tuple[i32, ...]

    @func
    def position(self, *coordinates: int) -> int:
        return self.offset + sum(n * stride for n, stride in zip(coordinates, self.strides, strict=True))

    @func
    def at(self, *coordinates: int) -> Any:
        return self.data[self.position(*coordinates)]


def strided(view: View, shape: Shape | None = None) -> Strided:
    """Broadcast to the shape. Axes of length 1 have no stride, so any coordinate will do along them."""
    _, strides, offset = view.layout.broadcast(shape or view.layout.shape)
    return Strided(view.array, offset, strides)


@func
def read_run(data: Array[Any], run: int, number: int, dtype: Any) -> Any:
    """A *run* is neighbouring elements that one access moves: a vector, or a number if there is only one."""
    return dtype(data[number]) if run == 1 else vector_type(dtype, run)(data.vectors(run)[number])


@func
def read_lanes(data: Array[Any], run: int, number: int, dtype: Any) -> Any:
    return lanes_of(read_run(data, run, number, dtype), run)


@func
def lanes_of(loaded: Any, run: int) -> Any:
    return (loaded,) if run == 1 else tuple(loaded)


@func
def store_lanes(out: Array[Any], number: int, lanes: Any) -> None:
    if len(lanes) == 1:
        out[number] = lanes[0]
    else:
        out.vectors(len(lanes))[number] = vector(*lanes)


@func
def locate(flat_index: Any, shape: tuple[Any, ...], strides: tuple[int, ...], offset: int) -> int:
    """The position in the buffer of element `flat_index`, counting in row-major order."""
    rest, position = u32(flat_index), offset
    for size, stride in zip(shape[:0:-1], strides[:0:-1], strict=True):
        position += i32(rest % u32(size)) * stride
        rest //= u32(size)
    return position + i32(rest) * strides[0]


@func
def unravel(flat: Any, shape: Any) -> Any:
    """Row-major coordinates. The first is not wrapped, so the first size does not matter."""
    rest: Any = u32(flat)
    coordinates: Any = ()
    for size in shape[:0:-1]:
        coordinates = (i32(rest % u32(size)), *coordinates)
        rest //= u32(size)
    return (i32(rest), *coordinates)
