"""Products with so few rows or columns that a tile would be nearly empty. Memory sets their speed."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from cubepy.dsl.annotations import Array, Const, i32
from cubepy.dsl.function import func
from cubepy.dsl.intrinsics import CUBE_DIM, CUBE_POS, UNIT_POS, index, local
from cubepy.dsl.mathematics import fma
from cubepy.dsl.types import widened
from cubepy.kernels.formula import Fused, Reduction
from cubepy.kernels.group_reduction import reduce_team
from cubepy.kernels.layout import QUAD, unravel
from cubepy.kernels.matmul.operands import Axis, load_lanes, own_lines, with_runs
from cubepy.kernels.matmul.problem import Problem, Product, own_depths, store, summing
from cubepy.runtime.launch.kernel import kernel

TURNS = 4  # loads in flight at once
_UNROLLED_DEPTH = 25


@dataclass(frozen=True)
class Direct:
    """A unit sums a few neighbouring results by itself."""

    def __str__(self) -> str:
        return "direct"

    def launch(self, problem: Problem, parts: int) -> None:
        a, b, depth = problem.a, problem.b, problem.product.depth
        if a.inner is b.inner is Axis.BATCH:
            lanes = QUAD if min(a.run, b.run) >= QUAD else 1
            a, b = with_runs(a, lanes), with_runs(b, lanes)
        else:
            lanes = QUAD if b.inner is Axis.OUTER and b.run >= QUAD else 1
            a, b = with_runs(a, 1, Axis.OUTER), with_runs(b, lanes, Axis.OUTER)
        # Taps are worth a kernel for each count of them, since their divisions then vanish.
        unrolled = depth if a.inner is Axis.BATCH and depth <= _UNROLLED_DEPTH and parts == 1 else 0
        problem = problem.cut(parts, TURNS)._replace(a=a, b=b)
        launcher = direct_product.forall(problem.parts * problem.size // lanes)
        problem.launch(launcher, lanes, unrolled, widened(problem.dtype))


@dataclass(frozen=True)
class Dots:
    """A team walks along the depth of one column, for every row at once."""

    team: int

    def __str__(self) -> str:
        return f"dots by {self.team}"

    def launch(self, problem: Problem, parts: int) -> None:
        batches, rows, columns = problem.product[:3]
        b = with_runs(problem.b, 8 if problem.dtype.size == 2 else QUAD, Axis.DEPTH)
        a = with_runs(problem.a, b.run, Axis.DEPTH)
        problem = problem.cut(parts, b.run * self.team)._replace(a=a, b=b)
        tasks, units = problem.parts * batches * columns, problem.after.outs[0].stream.queue.driver.target.forall_units
        launcher = dot_products[-(-tasks * self.team // units), units]
        problem.launch(launcher, 1, tasks, rows, self.team, problem.dtype, summing(widened(problem.dtype)))


@func
def add_products(totals: Array[Any], a: Any, a_lines: Any, b: Any, b_lines: Any, depths: Any, end: int) -> None:
    a_loads = tuple(load_lanes(a, a_lines, k, end, a.run, totals.dtype) for k in depths)
    b_loads = tuple(load_lanes(b, b_lines, k, end, b.run, totals.dtype) for k in depths)
    for a_values, b_values in zip(a_loads, b_loads, strict=True):
        for lane, b_value in enumerate(b_values):
            totals[lane] = fma(a_values[lane % a.run], b_value, totals[lane])


@kernel(checked=False)
def direct_product(after: Fused, product: Product, a: Any, b: Any, unrolled: Const[int], dtype: Const[Any]) -> None:
    batches, rows, columns, lanes = product.batches, product.rows, product.columns, after.lanes
    if unrolled:
        (row, batch), part, column = unravel(index() * lanes, (0, batches)), 0, 0
    elif product.is_interleaved:
        part, row, batch, column = unravel(index() * lanes, (0, rows, batches, columns))
    else:
        part, batch, row, column = unravel(index() * lanes, (0, batches, rows, columns))
    a_lines, b_lines, totals = (a.line(batch, row),), (b.line(batch, column),), local(dtype, lanes)
    if unrolled:
        add_products(totals, a, a_lines, b, b_lines, tuple(range(unrolled)), unrolled)
    else:
        start, end = own_depths(product, part)
        for first in range(start, end, TURNS):
            add_products(totals, a, a_lines, b, b_lines, tuple(first + turn for turn in range(TURNS)), end)
    store(after, product, part, batch, row, column, tuple(totals[lane] for lane in range(lanes)))


@kernel(checked=False)
def dot_products(
    after: Fused,
    product: Product,
    a: Any,
    b: Any,
    tasks: i32,
    rows: Const[int],
    team: Const[int],
    dtype: Const[Any],
    how: Const[Reduction],
) -> None:
    """A task is one part of one column. Spare teams repeat the last, and store nothing."""
    task, member, lanes = CUBE_POS * (CUBE_DIM // team) + UNIT_POS // team, UNIT_POS % team, b.run
    part, batch, column = unravel(min(task, tasks - 1), (0, product.batches, product.columns))
    start, end = own_depths(product, part)
    a_lines = tuple(own_lines(a, batch, row, lanes) for row in range(rows))
    b_lines, totals = own_lines(b, batch, column, lanes), local(how.dtype, rows)
    turns = 2 * TURNS if rows == 1 and lanes == QUAD else TURNS
    for first in range(start + member * lanes, end, turns * team * lanes):
        depths = tuple(first + turn * team * lanes for turn in range(turns))
        b_loads = tuple(load_lanes(b, b_lines, k, end, lanes, dtype) for k in depths)
        for k, b_values in zip(depths, b_loads, strict=True):
            for row, lines in enumerate(a_lines):
                for a_value, b_value in zip(load_lanes(a, lines, k, end, lanes, dtype), b_values, strict=True):
                    totals[row] = fma(how.dtype(a_value), how.dtype(b_value), totals[row])
    sums = tuple(reduce_team(totals[row], team, how) for row in range(rows))
    if task < tasks and member < rows:
        store(after, product, part, batch, member, column, (sums[member],))
