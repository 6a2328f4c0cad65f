"""The operands of a matmul, and how a kernel reads them."""

from __future__ import annotations

import enum
from typing import Any, NamedTuple, Protocol, Self, TypeVar

from cubepy.dsl.annotations import Array, Const, i32
from cubepy.dsl.function import func
from cubepy.dsl.intrinsics import vector_type
from cubepy.kernels.layout import View, lanes_of, locate, read_run
from cubepy.runtime.sizes.symbols import highest


class Axis(enum.Enum):
    """That along which the elements of a run are neighbours."""

    DEPTH = "depth"
    OUTER = "outer"
    BATCH = "batch"


class Operand(Protocol):
    """A named tuple that any matmul kernel can read. Past its edge it repeats itself, and those results are dropped."""

    @property
    def outer(self) -> int:
        """The result's rows or columns. Its other axis is the *depth*, K, which is summed over."""

    @property
    def inner(self) -> Axis: ...

    @property
    def run(self) -> int: ...

    def line(self, batch: int, outer: int) -> Any:
        """What a unit can work out once about an outer position."""

    def load(self, line: Any, k: int, is_wanted: bool, dtype: Any) -> Any:
        """The run at one depth of a line, or zeros if it is not wanted."""

    def _replace(self, *, inner: Axis = ..., run: int = ...) -> Self: ...


# A kernel's own parameter cannot be annotated with a protocol.
A = TypeVar("A", bound=Operand)
B = TypeVar("B", bound=Operand)


@func
def filled(dtype: Any, run: int, values: Any) -> Any:
    return dtype(values[0]) if run == 1 else vector_type(dtype, run)(*values)


@func
def within_edge(operand: Operand, outer: int) -> Any:
    return min(outer, operand.outer - (operand.run if operand.inner is Axis.OUTER else 1))


class Matrices(NamedTuple):
    """A batch of strided matrices."""

    data: Array[Any]
    offset: i32
    batch_shape: tuple[i32, ...]
    batch_strides: tuple[i32, ...]
    outer: i32
    outer_stride: i32
    depth_stride: i32
    inner: Const[Axis]
    run: Const[int]

    @func
    def line(self, batch: int, outer: int) -> Any:
        start = locate(batch, self.batch_shape, self.batch_strides, self.offset)
        return (start + within_edge(self, outer) * self.outer_stride) // self.run

    @func
    def load(self, line: int, k: int, is_wanted: bool, dtype: Any) -> Any:
        is_along_run = self.inner is Axis.DEPTH and self.run > 1
        step = k // self.run if is_along_run else k * (self.depth_stride // self.run)
        return read_run(self.data, self.run, line + step, dtype) if is_wanted else filled(dtype, self.run, (0,))


def as_operand(view: View, inner: Axis | None = None) -> Matrices:
    """From a view of shape `(*batches, outer, depth)`. By default, runs lie along the axis of the closest elements."""
    shape, strides, offset = view.layout
    if inner is None:
        is_deep = shape[-2] == 1 or (
            highest(shape[-1]) > 1 and 0 < highest(abs(strides[-1])) <= highest(abs(strides[-2]))
        )
        inner = Axis.DEPTH if is_deep else Axis.OUTER
    run = view.longest_run({Axis.DEPTH: -1, Axis.OUTER: -2, Axis.BATCH: -3}[inner])
    return Matrices(view.array, offset, shape[:-2], strides[:-2], shape[-2], strides[-2], strides[-1], inner, run)


def with_runs(operand: Operand, longest: int, inner: Axis | None = None) -> Operand:
    """With runs of at most `longest`, or of single elements if they do not lie along `inner`."""
    run = min(operand.run, longest) if inner in (None, operand.inner) else 1
    return operand._replace(run=run, inner=inner or operand.inner)


@func
def own_lines(operand: Operand, batch: int, outer: int, lanes: int) -> Any:
    """Those that `lanes` neighbours along the operand's inner axis lie on."""
    if operand.inner is Axis.OUTER:
        return tuple(operand.line(batch, outer + n) for n in range(0, lanes, operand.run))
    return (operand.line(batch, outer),)


@func
def load_before(operand: Operand, line: Any, k: int, end: Any, dtype: Any) -> Any:
    return operand.load(line, k, end is None or k < end, dtype)


@func
def load_lanes(operand: Operand, lines: Any, k: int, end: Any, lanes: int, dtype: Any) -> Any:
    """A tuple of `lanes` neighbours, which are zero from the depth `end` on."""
    if operand.inner is Axis.DEPTH:
        runs = tuple(load_before(operand, lines[0], k + n, end, dtype) for n in range(0, lanes, operand.run))
    else:
        runs = tuple(load_before(operand, line, k, end, dtype) for line in lines)
    return tuple(value for run in runs for value in lanes_of(run, operand.run))


@func
def load_vector(operand: Operand, lines: Any, k: int, end: Any, lanes: int, dtype: Any) -> Any:
    """The same as a vector, which a whole run is already."""
    if operand.run == lanes:
        return load_before(operand, lines[0], k, end, dtype)
    return vector_type(dtype, lanes)(*load_lanes(operand, lines, k, end, lanes, dtype))
