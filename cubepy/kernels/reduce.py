"""Reductions of columns and of long rows, with a prologue and an epilogue.

A long axis is split, and the partial results are reduced in turn. That fills the GPU and keeps rounding errors small.
"""

from __future__ import annotations

from typing import NamedTuple

from cubepy.dsl.annotations import Const, i32
from cubepy.dsl.intrinsics import CUBE_DIM, CUBE_POS, UNIT_POS, local, shared, sync_cube, unroll
from cubepy.kernels.formula import Fused, Recipe, Reduction, evaluate, evaluate_and_store, reading, writing
from cubepy.kernels.group_reduction import fold, reduce_group
from cubepy.kernels.heuristics import reductions as heuristics
from cubepy.kernels.heuristics.occupancy import limits_of, usual_cube_size
from cubepy.kernels.layout import QUAD, Layout, View
from cubepy.runtime.arrays import Dense
from cubepy.runtime.launch.kernel import kernel
from cubepy.runtime.sizes.ranges import by_range
from cubepy.runtime.sizes.symbols import lowest


@kernel(checked=False)
def reduce_rows(
    prologue: Fused,
    epilogue: Fused,
    splits: i32,
    length: i32,
    how: Const[Reduction],
    ragged: Const[bool],
    turns: Const[int],
) -> None:
    """A cube gives one split of a row. `ragged` rows start or end within a vector."""
    lanes = prologue.lanes
    row, split = divmod(CUBE_POS, splits)
    start, end = row * length, row * length + length
    totals = local(how.dtype, lanes)
    for k in unroll(range(lanes)):
        totals[k] = how.neutral
    last, stride = (end - 1) // lanes, splits * CUBE_DIM
    for first in range(start // lanes + split * CUBE_DIM + UNIT_POS, last + 1, turns * stride):
        vectors = tuple(first + turn * stride for turn in range(turns))
        loaded = tuple(evaluate(prologue, min(vector, last), ())[0] for vector in vectors)
        for vector, values in zip(vectors, loaded, strict=True):
            for k, value in enumerate(values):
                if start <= vector * lanes + k < end if ragged else vector <= last:
                    totals[k] = how.combine(totals[k], how.dtype(value))
    total = reduce_group(fold(tuple(totals[k] for k in range(lanes)), how), CUBE_DIM, how)
    if UNIT_POS == 0:
        evaluate_and_store(epilogue, CUBE_POS, ((total,),))


@kernel(checked=False)
def reduce_columns(
    prologue: Fused,
    epilogue: Fused,
    tasks: i32,
    splits: i32,
    length: i32,
    vectors: i32,
    how: Const[Reduction],
    group_size: Const[int],
    turns: Const[int],
) -> None:
    """A task is one split of one vector of columns. Its group's units lie apart, so that neighbours read neighbours."""
    lanes, across = prologue.lanes, CUBE_DIM // group_size
    task, member = CUBE_POS * across + UNIT_POS % across, UNIT_POS // across
    block, split, vector = task // vectors // splits, task // vectors % splits, task % vectors
    totals = local(how.dtype, lanes)
    for k in unroll(range(lanes)):
        totals[k] = how.neutral
    if task < tasks:
        for first in range(split * group_size + member, length, turns * splits * group_size):
            rows = tuple(first + turn * splits * group_size for turn in range(turns))
            loaded = tuple(
                evaluate(prologue, (block * length + min(r, length - 1)) * vectors + vector, ())[0] for r in rows
            )
            for row, values in zip(rows, loaded, strict=True):
                if row < length:
                    for k, value in enumerate(values):
                        totals[k] = how.combine(totals[k], how.dtype(value))
    if group_size > 1:
        partial = shared(how.dtype, (lanes, CUBE_DIM))
        for k in unroll(range(lanes)):
            partial[k, UNIT_POS] = totals[k]
        sync_cube()
        if member == 0:
            for k in unroll(range(lanes)):
                totals[k] = fold(tuple(partial[k, UNIT_POS + n * across] for n in range(group_size)), how)
    if task < tasks and member == 0:
        evaluate_and_store(epilogue, task, (tuple(totals[k] for k in range(lanes)),))


class _Method(NamedTuple):
    by_rows: bool
    units: int
    group_size: int
    splits: int
    turns: int


def reduce(prologue: Recipe, blocks: int, length: int, columns: int, how: Reduction, epilogue: Recipe) -> None:
    """Combine the prologue's one result, of shape `(blocks, length, columns)`, along its middle axis."""
    if not blocks * columns:
        return
    out, is_row = epilogue.outs[0], columns == 1
    usual, limits = usual_cube_size(out), limits_of(out)
    row_lanes, column_lanes = prologue.lanes_for(blocks * length), 1 if columns % QUAD else QUAD
    fewest = max(1, lowest(blocks))  # to plan for too few costs little, and for too many leaves the GPU idle

    def choose(length: int, columns: int) -> _Method:
        turns = heuristics.loads_in_flight(length, len(prologue.formula.steps)) if prologue.is_total else 1
        if is_row and length > heuristics.MAX_STEPS:
            steps = -(-length // (row_lanes * usual))
            splits = heuristics.reduction_splits(steps, fewest * usual, limits)
            return _Method(True, heuristics.row_cube_size(fewest, steps, usual, limits), 0, splits, turns)
        tasks = fewest * columns // column_lanes
        group_size = heuristics.column_group_size(length, tasks, limits)
        splits = heuristics.reduction_splits(-(-length // group_size), tasks * group_size, limits)
        return _Method(False, usual, group_size, splits, turns)

    for _, (by_rows, units, group_size, splits, turns) in by_range(length, heuristics.MAX_STEPS, choose, columns):
        partial = Dense.empty(out.stream, how.dtype, (blocks * splits * columns,)) if splits > 1 else None
        now, lanes = epilogue if partial is None else writing(partial), row_lanes if by_rows else column_lanes
        if by_rows:
            launcher = reduce_rows[blocks * splits, units]
            launcher(prologue.bind(lanes), now.bind(1), splits, length, how, length % lanes != 0, turns)
        else:
            tasks, vectors = blocks * splits * columns // lanes, columns // lanes
            launcher = reduce_columns[-(-tasks * group_size // units), units]
            launcher(prologue.bind(lanes), now.bind(lanes), tasks, splits, length, vectors, how, group_size, turns)
        if partial is not None:
            reduce(reading(View(partial, Layout.dense(partial.shape))), blocks, splits, columns, how, epilogue)
