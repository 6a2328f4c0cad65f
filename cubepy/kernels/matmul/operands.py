"""The operands of a product, and how a kernel reads them.

An operand's *outer* axis is the result's rows or columns, and its *depth* is summed over. Every kind has a `line`
method, for what a unit can work out once about an outer position, and a `load` method, which gives a *run* of
neighbours at one depth of that line, or zeros if they are not wanted. Past its edge an operand repeats itself, and
those results are dropped.
"""

from __future__ import annotations

import enum
from typing import Any, NamedTuple

from cubepy.dsl.annotations import Array, Const, i32
from cubepy.dsl.function import func
from cubepy.dsl.intrinsics import vector_type
from cubepy.kernels.layout import View, locate


class Axis(enum.Enum):
    """That along which the elements of a run are neighbours."""

    DEPTH = "depth"
    OUTER = "outer"
    BATCH = "batch"


@func
def filled(dtype: Any, run: int, values: Any) -> Any:
    return dtype(values[0]) if run == 1 else vector_type(dtype, run)(*values)


@func
def read_run(data: Array[Any], run: int, number: int, dtype: Any) -> Any:
    return dtype(data[number]) if run == 1 else vector_type(dtype, run)(data.vectors(run)[number])


@func
def lanes_of(loaded: Any, run: int) -> Any:
    return (loaded,) if run == 1 else tuple(loaded)


@func
def within_edge(operand: Any, outer: int) -> Any:
    return min(outer, operand.outer - (operand.run if operand.inner is Axis.OUTER else 1))


class Factor(NamedTuple):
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


def factor(view: View, inner: Axis | None = None) -> Factor:
    """From a view of shape `(*batches, outer, depth)`. By default, runs lie along the axis of the closest elements."""
    shape, strides, offset = view.layout
    if inner is None:
        is_deep = shape[-2] == 1 or (shape[-1] > 1 and 0 < abs(strides[-1]) <= abs(strides[-2]))
        inner = Axis.DEPTH if is_deep else Axis.OUTER
    run = view.longest_run({Axis.DEPTH: -1, Axis.OUTER: -2, Axis.BATCH: -3}[inner])
    data: Any = view.data
    return Factor(data, offset, shape[:-2], strides[:-2], shape[-2], strides[-2], strides[-1], inner, run)


def with_runs(operand: Any, longest: int, inner: Axis | None = None) -> Any:
    """With runs of at most `longest`, or of single elements if they do not lie along `inner`."""
    run = min(operand.run, longest) if inner in (None, operand.inner) else 1
    return operand._replace(run=run, inner=inner or operand.inner)


@func
def own_lines(operand: Any, batch: int, outer: int, lanes: int) -> Any:
    """Those that `lanes` neighbours along the operand's inner axis lie on."""
    if operand.inner is Axis.OUTER:
        return tuple(operand.line(batch, outer + n) for n in range(0, lanes, operand.run))
    return (operand.line(batch, outer),)


@func
def load_before(operand: Any, line: Any, k: int, end: Any, dtype: Any) -> Any:
    return operand.load(line, k, end is None or k < end, dtype)


@func
def load_lanes(operand: Any, lines: Any, k: int, end: Any, lanes: int, dtype: Any) -> Any:
    """A tuple of `lanes` neighbours, which are zero from the depth `end` on."""
    if operand.inner is Axis.DEPTH:
        runs = tuple(load_before(operand, lines[0], k + n, end, dtype) for n in range(0, lanes, operand.run))
    else:
        runs = tuple(load_before(operand, line, k, end, dtype) for line in lines)
    return tuple(value for run in runs for value in lanes_of(run, operand.run))


@func
def load_vector(operand: Any, lines: Any, k: int, end: Any, lanes: int, dtype: Any) -> Any:
    """The same as a vector, which a whole run is already."""
    if operand.run == lanes:
        return load_before(operand, lines[0], k, end, dtype)
    return vector_type(dtype, lanes)(*load_lanes(operand, lines, k, end, lanes, dtype))
