"""The product of one row that the kernel makes itself, as a layer norm feeds a projection in decoding.

Each cube makes the whole row again, in shared memory, while its weights are on their way. That is quicker than to wait
for a kernel that makes it once.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from cubepy.backends.driver import Limits
from cubepy.dsl.annotations import Array, Const
from cubepy.dsl.function import func
from cubepy.dsl.intrinsics import CUBE_DIM, CUBE_POS, UNIT_POS, shared, sync_cube
from cubepy.dsl.mathematics import fma
from cubepy.dsl.types import F32, ScalarType
from cubepy.kernels import rows
from cubepy.kernels.formula import Fused, Recipe, Reduction
from cubepy.kernels.group_reduction import largest_team, reduce_team
from cubepy.kernels.layout import QUAD, Layout, View
from cubepy.kernels.matmul.operands import Axis, Factor, factor, load_lanes, own_lines, with_runs
from cubepy.kernels.matmul.packing import PackedRows
from cubepy.kernels.matmul.problem import Product, pose, store, summing
from cubepy.runtime.launch.kernel import kernel

_UNITS, TEAM = 256, 32
HELD = 32  # weights that a unit has on their way at once
_SHALLOWEST, _DEEPEST = 128, 4096
_MOST_COLUMNS = 8192  # beyond which making the row in every cube costs more than it saves


class MadeRow(NamedTuple):
    """The last result of a formula over one row. Those before it are stored."""

    recipe: Recipe
    length: int
    dtype: ScalarType


def takes_row(b: Layout, dtype: ScalarType, widest: int, limits: Limits) -> bool:
    """Whether a product with the matrix `b` should make its row itself, from values of up to `widest` bytes."""
    if len(b.shape) != 2 or not dtype.is_float or widest > F32.size:
        return False
    depth, columns = b.shape
    units = largest_team(limits, _UNITS)
    # The row's room is rounded up to a power of two, and each reduction has a word for each unit.
    words = max(2 * depth, QUAD * units) + (rows.MAX_REDUCTIONS + 1) * units
    fits = _SHALLOWEST <= depth <= _DEEPEST and words * F32.size <= limits.max_shared_bytes
    return fits and depth % QUAD == 0 and b.strides[0] == 1 and 1 < columns <= _MOST_COLUMNS


@func
def add_products(total: Any, row: Array[Any], depths: Any, loads: Any, end: int) -> Any:
    a = Factor(row, 0, (1,), (0,), 1, 0, 1, Axis.DEPTH, QUAD if len(loads[0]) >= QUAD else 1)
    for k, weights in zip(depths, loads, strict=True):
        for value, weight in zip(load_lanes(a, (0,), k, end, len(weights), row.dtype), weights, strict=True):
            total = fma(value, row.dtype(weight), total)
    return total


@kernel(checked=False)
def row_and_dots(
    after: Fused, product: Product, a: rows.Rows, b: Any, dtype: Const[Any], how: Const[Reduction]
) -> None:
    """A team takes one column. Spare teams repeat the last, and store nothing."""
    column, member = divmod(CUBE_POS * CUBE_DIM + UNIT_POS, TEAM)
    lanes, end, lines = b.run, product.depth, own_lines(b, 0, column, b.run)
    depths = tuple((turn * TEAM + member) * lanes for turn in range(HELD // lanes))
    first_loads = tuple(load_lanes(b, lines, k, end, lanes, dtype) for k in depths)
    room = a.turns * CUBE_DIM * QUAD
    row, results = shared(how.dtype, room), a.evaluate(0)
    a.store_elements(row, 0, results[-1])
    if CUBE_POS == 0:
        a.store(0, results)
    sync_cube()
    total = add_products(how.dtype(0), row, depths, first_loads, end)
    if room > HELD * TEAM:
        for start in range(HELD * TEAM, end, HELD * TEAM):
            later = tuple(start + k for k in depths)
            loads = tuple(load_lanes(b, lines, k, end, lanes, dtype) for k in later)
            total = add_products(total, row, later, loads, end)
    total = reduce_team(total, TEAM, how)
    if member == 0:
        store(after, product, 0, 0, 0, column, (total,))


def multiply(a: MadeRow, matrix: View | PackedRows, after: Recipe) -> None:
    """For a matrix that `takes_row` accepts."""
    if isinstance(matrix, PackedRows):
        b: Any = matrix.operand(groups=1)
    else:
        b = factor(View(matrix.data, matrix.layout.broadcast((1, *matrix.layout.shape)).permuted((0, 2, 1))))
    units = largest_team(after.outs[0].stream.queue.driver.limits, _UNITS)
    made, b = rows.bind(a.recipe, a.length, QUAD, units), with_runs(b, 16 // a.dtype.size, Axis.DEPTH)
    problem = pose((1, 1, b.outer, a.length), made, b, a.dtype, after, False)._replace(method="its own row")
    problem.launch(row_and_dots[-(-b.outer * TEAM // units), units], 1, a.dtype, summing(F32))
