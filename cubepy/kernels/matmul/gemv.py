"""GEMV: matmuls with so few rows or columns that a tile would be nearly empty. Memory sets their speed."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from cubepy.dsl.annotations import Array, Const, i32
from cubepy.dsl.function import func
from cubepy.dsl.intrinsics import CUBE_DIM, CUBE_POS, UNIT_POS, index, local
from cubepy.dsl.mathematics import fma
from cubepy.dsl.types import widened
from cubepy.kernels.formula import Fused, Reduction, summing
from cubepy.kernels.group_reduction import reduce_group
from cubepy.kernels.heuristics.occupancy import usual_cube_size
from cubepy.kernels.layout import QUAD, unravel
from cubepy.kernels.matmul.operands import A, Axis, B, Operand, load_lanes, own_lines, with_runs
from cubepy.kernels.matmul.problem import Problem, Sizes, own_depths, store
from cubepy.runtime.launch.kernel import kernel
from cubepy.runtime.sizes.symbols import highest, minimum, varies

TURNS = 4  # loads in flight at once
_UNROLLED_DEPTH = 25


@dataclass(frozen=True)
class DirectGemv:
    """A unit sums a few neighbouring results by itself."""

    def __str__(self) -> str:
        return "direct GEMV"

    def launch(self, problem: Problem, splits: int) -> None:
        a, b, depth = problem.a, problem.b, problem.sizes.depth
        if a.inner is b.inner is Axis.BATCH:
            lanes = QUAD if min(a.run, b.run) >= QUAD else 1
            a, b = with_runs(a, lanes), with_runs(b, lanes)
        else:
            lanes = QUAD if b.inner is Axis.OUTER and b.run >= QUAD else 1
            a, b = with_runs(a, 1, Axis.OUTER), with_runs(b, lanes, Axis.OUTER)
        # Taps are worth a kernel for each count of them, since their divisions then vanish.
        unrolled = (
            depth if a.inner is Axis.BATCH and not varies(depth) and depth <= _UNROLLED_DEPTH and splits == 1 else 0
        )
        problem = problem.split_k(splits, TURNS)._replace(a=a, b=b)
        launcher = direct_gemv.forall(problem.splits * problem.size // lanes)
        problem.launch(launcher, lanes, unrolled, widened(problem.dtype))


@dataclass(frozen=True)
class GroupGemv:
    """A group walks along the depth of one column, for every row at once."""

    group_size: int

    def __str__(self) -> str:
        return f"GEMV by groups of {self.group_size}"

    def launch(self, problem: Problem, splits: int) -> None:
        batches, rows, columns = problem.sizes[:3]
        b = with_runs(problem.b, 8 if problem.dtype.size == 2 else QUAD, Axis.DEPTH)
        a = with_runs(problem.a, b.run, Axis.DEPTH)
        problem = problem.split_k(splits, b.run * self.group_size)._replace(a=a, b=b)
        tasks = problem.splits * batches * columns * minimum(rows, 1)  # a variable number of rows may be 0
        units = usual_cube_size(problem.epilogue.outs[0])
        launcher = group_gemv[-(-tasks * self.group_size // units), units]
        problem.launch(
            launcher, 1, tasks, highest(rows), self.group_size, problem.dtype, summing(widened(problem.dtype))
        )


@func
def add_products(totals: Array[Any], a: Operand, a_lines: Any, b: Operand, b_lines: Any, depths: Any, end: int) -> None:
    a_loads = tuple(load_lanes(a, a_lines, k, end, a.run, totals.dtype) for k in depths)
    b_loads = tuple(load_lanes(b, b_lines, k, end, b.run, totals.dtype) for k in depths)
    for a_values, b_values in zip(a_loads, b_loads, strict=True):
        for lane, b_value in enumerate(b_values):
            totals[lane] = fma(a_values[lane % a.run], b_value, totals[lane])


@kernel(checked=False)
def direct_gemv(epilogue: Fused, sizes: Sizes, a: A, b: B, unrolled: Const[int], dtype: Const[Any]) -> None:
    batches, rows, columns, lanes = sizes.batches, sizes.rows, sizes.columns, epilogue.lanes
    if unrolled:
        (row, batch), split, column = unravel(index() * lanes, (0, batches)), 0, 0
    elif sizes.is_interleaved:
        split, row, batch, column = unravel(index() * lanes, (0, rows, batches, columns))
    else:
        split, batch, row, column = unravel(index() * lanes, (0, batches, rows, columns))
    a_lines, b_lines, totals = (a.line(batch, row),), (b.line(batch, column),), local(dtype, lanes)
    if unrolled:
        add_products(totals, a, a_lines, b, b_lines, tuple(range(unrolled)), unrolled)
    else:
        start, end = own_depths(sizes, split)
        for first in range(start, end, TURNS):
            add_products(totals, a, a_lines, b, b_lines, tuple(first + turn for turn in range(TURNS)), end)
    store(epilogue, sizes, split, batch, row, column, tuple(totals[lane] for lane in range(lanes)))


@kernel(checked=False)
def group_gemv(
    epilogue: Fused,
    sizes: Sizes,
    a: A,
    b: B,
    tasks: i32,
    rows: Const[int],
    group_size: Const[int],
    dtype: Const[Any],
    how: Const[Reduction],
) -> None:
    """A task is one split of one column. Spare groups repeat the last, and store nothing."""
    task, member, lanes = CUBE_POS * (CUBE_DIM // group_size) + UNIT_POS // group_size, UNIT_POS % group_size, b.run
    split, batch, column = unravel(min(task, tasks - 1), (0, sizes.batches, sizes.columns))
    start, end = own_depths(sizes, split)
    a_lines = tuple(own_lines(a, batch, row, lanes) for row in range(rows))
    b_lines, totals = own_lines(b, batch, column, lanes), local(how.dtype, rows)
    turns = 2 * TURNS if rows == 1 and lanes == QUAD else TURNS
    for first in range(start + member * lanes, end, turns * group_size * lanes):
        depths = tuple(first + turn * group_size * lanes for turn in range(turns))
        b_loads = tuple(load_lanes(b, b_lines, k, end, lanes, dtype) for k in depths)
        for k, b_values in zip(depths, b_loads, strict=True):
            for row, lines in enumerate(a_lines):
                for a_value, b_value in zip(load_lanes(a, lines, k, end, lanes, dtype), b_values, strict=True):
                    totals[row] = fma(how.dtype(a_value), how.dtype(b_value), totals[row])
    sums = tuple(reduce_group(totals[row], group_size, how) for row in range(rows))
    if task < tasks and member < rows:
        store(epilogue, sizes, split, batch, member, column, (sums[member],))
