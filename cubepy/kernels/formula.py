"""Fused elementwise work, which any kernel can do as it reads (its prologue) or as it writes (its epilogue)."""

from __future__ import annotations

import enum
import math
from typing import Any, NamedTuple

from cubepy.dsl.annotations import Array, Const, f32, i32
from cubepy.dsl.function import func
from cubepy.dsl.mathematics import fma
from cubepy.dsl.types import ScalarType
from cubepy.kernels.heuristics.elementwise import vector_lanes
from cubepy.kernels.layout import Layout, View, locate, merge_axes, store_lanes, unravel
from cubepy.runtime.arrays import Dense
from cubepy.runtime.sizes.symbols import lowest

_LONG_ROW = 16  # so that a vector lies within two rows


class Reduction(NamedTuple):
    combine: Any  # a helper of two values
    neutral: Any
    dtype: ScalarType  # in which values are combined


class Operation(NamedTuple):
    """`function` of earlier values, as a `dtype`. In a kernel over rows, it can be a `Reduction` of one."""

    function: Any
    operands: tuple[int, ...]
    dtype: ScalarType


class Formula(NamedTuple):
    """Values are numbered: the arrays' elements, the counters, the scalars, what the kernel gives, and the steps."""

    steps: tuple[Operation, ...]
    results: tuple[int, ...]
    per_row: frozenset[int] = frozenset()  # in a kernel over rows, the values that are one for each row


class Recipe(NamedTuple):
    """A formula with its data. Layouts may differ in shape: each is walked in row-major order."""

    formula: Formula
    views: tuple[View, ...] = ()
    counters: tuple[Layout, ...] = ()  # whose values are the positions that they give
    scalars: tuple[Any, ...] = ()
    outs: tuple[Dense, ...] = ()  # one for each result, unless the kernel consumes them
    is_total: bool = True  # whether it is harmless on the garbage past an array's end

    def lanes_for(self, size: int) -> int:
        arrays = (*self.outs, *(view.data for view in self.views))
        lanes = vector_lanes(max((array.dtype.size for array in arrays), default=4))
        return lanes if self.is_total or size % lanes == 0 else 1

    def bind(self, lanes: int, row_length: int | None = None) -> Fused:
        steps, results, per_row = self.formula
        layouts = (*(view.layout for view in self.views), *self.counters)
        walks = [_walk(layout, 1 if k in per_row else lanes, k in per_row) for k, layout in enumerate(layouts)]
        for k, walk in enumerate(walks[: len(self.views)]):
            if walk.access is Access.ROWS and walk.shape[1:] == (row_length,) and walk.strides[0] == 0:
                walks[k] = Walk(Access.REPEAT, False, walk.offset, (), ())
        operands = tuple(Source(view.array, walk) for view, walk in zip(self.views, walks, strict=False))
        stores = tuple((result, result in per_row) for result in results)
        return Fused(operands, tuple(walks[len(operands) :]), self.scalars, self.outs, steps, stores, lanes)  # type: ignore[arg-type]


@func
def identity(value: Any) -> Any:
    return value


@func
def add(a: Any, b: Any) -> Any:
    return a + b


@func
def add_in_any_order(a: Any, b: Any) -> Any:
    """`passes.sums` leaves `fma` alone, where it would make each step of a reduction two."""
    return fma(a, 1, b) if a.dtype is f32 else a + b


def summing(dtype: ScalarType) -> Reduction:
    return Reduction(add_in_any_order, 0, dtype)


def reading(view: View) -> Recipe:
    """Just the view's elements."""
    return Recipe(Formula((), (0,)), (view,))


def writing(out: Dense) -> Recipe:
    """Just what the kernel gives, as `out`'s dtype."""
    return Recipe(Formula((Operation(identity, (0,), out.dtype),), (1,)), outs=(out.reshaped(math.prod(out.shape)),))


class Access(enum.Enum):
    DENSE = "laid out like the result"
    ROWS = "whole vectors along the last axis"
    SPLAT = "the same along the last axis"
    RAGGED_ROWS = "neighbours along a last axis that may end within a vector"
    RAGGED_SPLAT = "the same along such an axis"
    GATHER = "lane by lane"
    REPEAT = "where the length of a row is given, whole vectors that are the same in every row"


class Walk(NamedTuple):
    access: Const[Access]
    per_row: Const[bool]
    offset: i32
    shape: tuple[i32, ...]
    strides: tuple[i32, ...]


class Source(NamedTuple):
    data: Array[Any]
    walk: Walk


class Fused(NamedTuple):
    """A recipe as a kernel's argument. It is evaluated for a vector of `lanes` neighbouring elements."""

    operands: tuple[Source, ...]
    counters: tuple[Walk, ...]
    scalars: tuple[Any, ...]
    outs: tuple[Array[Any], ...]
    steps: Const[tuple[Operation, ...]]
    results: Const[tuple[tuple[int, bool], ...]]  # each value's number, and whether it is per row
    lanes: Const[int]


def _walk(layout: Layout, lanes: int, per_row: bool) -> Walk:
    (merged,) = merge_axes([layout])
    shape, strides, offset = merged
    if merged.is_dense:
        return Walk(Access.DENSE, per_row, 0, (), ())
    access = Access.GATHER
    if lanes > 1 and (len(shape) == 1 or shape[-1] % lanes == 0):
        if strides[-1] == 1 and not any(n % lanes for n in (offset, *strides[:-1])):
            access = Access.ROWS
        elif strides[-1] == 0:
            access = Access.SPLAT
    elif lanes > 1 and lowest(shape[-1]) >= _LONG_ROW and strides[-1] in (0, 1):
        access = Access.RAGGED_ROWS if strides[-1] == 1 else Access.RAGGED_SPLAT
    return Walk(access, per_row, offset, shape, strides)


@func
def straddled(walk: Walk, first: int) -> Any:
    """Where element `first` lies, how many its row has from there on, and where the next row starts."""
    _, _, offset, shape, strides = walk
    last = math.prod(shape[:-1]) - 1
    row, column = unravel(first, (0, shape[-1]))
    start, following = tuple(locate(min(row + k, last), shape[:-1], strides[:-1], offset) for k in range(2))
    return start + column * strides[-1], shape[-1] - column, following


@func
def positions(walk: Walk, vector: int, lanes: int) -> Any:
    """Where a vector's elements lie."""
    access, _, offset, shape, strides = walk
    if access is Access.DENSE:
        return tuple(i32(vector * lanes + k) for k in range(lanes))
    if access is Access.RAGGED_ROWS or access is Access.RAGGED_SPLAT:  # one division, and not one for each lane
        start, left, following = straddled(walk, vector * lanes)
        step = int(access is Access.RAGGED_ROWS)
        return tuple(start + k * step if k < left else following + (k - left) * step for k in range(lanes))
    if access is Access.GATHER and lanes > 1:
        last = math.prod(shape) - 1  # the last vector may reach past the end
        return tuple(locate(min(vector * lanes + k, last), shape, strides, offset) for k in range(lanes))
    first = locate(vector * lanes, shape, strides, offset)
    return tuple(first + k * (access is Access.ROWS) for k in range(lanes))


@func
def fetch(operand: Source, vector: int, lanes: int) -> Any:
    data, walk = operand
    if lanes > 1 and walk.access is Access.DENSE:
        return tuple(data.vectors(lanes)[vector])
    if walk.access is Access.REPEAT:  # `vector` counts within the row
        return tuple(data.vectors(lanes)[walk.offset // lanes + vector])
    if walk.access is Access.RAGGED_SPLAT:
        start, left, following = straddled(walk, vector * lanes)
        own, other = data[start], data[following]
        return tuple(own if k < left else other for k in range(lanes))
    places = positions(walk, vector, lanes)
    if walk.access is Access.ROWS:
        return tuple(data.vectors(lanes)[places[0] // lanes])
    if walk.access is Access.SPLAT:
        return (data[places[0]],) * lanes
    return tuple(data[place] for place in places)


@func
def apply_step(step: Any, values: Any) -> Any:
    """Each value is a tuple with an item for each element, or one item for all."""
    operands = tuple(values[k] for k in step.operands)
    count = max(tuple(len(operand) for operand in operands))
    return tuple(step.dtype(step.function(*tuple(o[n % len(o)] for o in operands))) for n in range(count))


@func
def evaluate(fused: Fused, vector: int, given: Any, within_row: int = 0) -> Any:
    """For each result, a tuple of its lanes. `given` holds such tuples too."""
    values = (
        *tuple(fetch(o, within_row if o.walk.access is Access.REPEAT else vector, fused.lanes) for o in fused.operands),
        *tuple(positions(walk, vector, fused.lanes) for walk in fused.counters),
        *tuple((scalar,) for scalar in fused.scalars),
        *given,
    )
    for step in fused.steps:
        values = (*values, apply_step(step, values))
    return tuple(values[k] * (fused.lanes // len(values[k])) for k, _ in fused.results)


@func
def evaluate_and_store(fused: Fused, vector: int, given: Any, within_row: int = 0) -> None:
    for out, lanes in zip(fused.outs, evaluate(fused, vector, given, within_row), strict=True):
        store_lanes(out, vector, lanes)
