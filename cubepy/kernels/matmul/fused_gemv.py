"""Fused GEMV: a matmul whose one row the kernel computes itself, as when a layer norm comes before a projection.

Each cube makes the whole row again, in shared memory, while its weights are on their way. That is quicker than to wait
for a kernel that makes it once.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from cubepy.backends.driver import Limits
from cubepy.dsl.annotations import Array, Const, f32
from cubepy.dsl.function import func
from cubepy.dsl.intrinsics import CUBE_DIM, CUBE_POS, UNIT_POS, local, shared, sync_cube, vector
from cubepy.dsl.mathematics import fma
from cubepy.dsl.types import F32, ScalarType
from cubepy.kernels import rows
from cubepy.kernels.formula import Fused, Recipe, Reduction, summing
from cubepy.kernels.group_reduction import reduce_group
from cubepy.kernels.heuristics.gemv import FUSED_GROUP_SIZE, fused_cube_size, is_worth_fusing, packed_methods
from cubepy.kernels.heuristics.occupancy import limits_of
from cubepy.kernels.layout import QUAD, Layout, View
from cubepy.kernels.matmul import packed_gemv as packed
from cubepy.kernels.matmul.operands import Axis, B, Matrices, Operand, as_operand, load_lanes, own_lines, with_runs
from cubepy.kernels.matmul.packing import Packed, PackedRows
from cubepy.kernels.matmul.problem import Sizes, store
from cubepy.runtime.launch.kernel import kernel

HELD = 32  # weights that a unit has on their way at once


class FusedRow(NamedTuple):
    """The last result of a formula over one row. Those before it are stored."""

    recipe: Recipe
    length: int
    dtype: ScalarType


def fuses_row(b: Layout, dtype: ScalarType, widest: int, limits: Limits) -> bool:
    """Whether a matmul with the matrix `b` should make its row itself, from values of up to `widest` bytes."""
    if len(b.shape) != 2 or not dtype.is_float or widest > F32.size:
        return False
    depth, columns = b.shape
    units = fused_cube_size(limits)
    # The row's room is rounded up to a power of two, and each reduction has a word for each unit.
    words = max(2 * depth, QUAD * units) + (rows.MAX_REDUCTIONS + 1) * units
    fits = words * F32.size <= limits.max_shared_bytes and depth % QUAD == 0 and b.strides[0] == 1
    return fits and is_worth_fusing(depth, columns, limits)


@func
def add_products(total: Any, row: Array[Any], depths: Any, loads: Any, end: int) -> Any:
    a = Matrices(row, 0, (1,), (0,), 1, 0, 1, Axis.DEPTH, QUAD if len(loads[0]) >= QUAD else 1)
    for k, weights in zip(depths, loads, strict=True):
        for value, weight in zip(load_lanes(a, (0,), k, end, len(weights), row.dtype), weights, strict=True):
            total = fma(value, row.dtype(weight), total)
    return total


@kernel(checked=False)
def fused_gemv(epilogue: Fused, sizes: Sizes, a: rows.Rows, b: B, dtype: Const[Any], how: Const[Reduction]) -> None:
    """A group takes one column. Spare groups repeat the last, and store nothing."""
    column, member = divmod(CUBE_POS * CUBE_DIM + UNIT_POS, FUSED_GROUP_SIZE)
    lanes, end, lines = b.run, sizes.depth, own_lines(b, 0, column, b.run)
    depths = tuple((turn * FUSED_GROUP_SIZE + member) * lanes for turn in range(HELD // lanes))
    first_loads = tuple(load_lanes(b, lines, k, end, lanes, dtype) for k in depths)
    room = a.turns * CUBE_DIM * QUAD
    row, results = shared(how.dtype, room), a.evaluate(0)
    a.store_elements(row, 0, results[-1])
    if CUBE_POS == 0:
        a.store(0, results)
    sync_cube()
    total = add_products(how.dtype(0), row, depths, first_loads, end)
    if room > HELD * FUSED_GROUP_SIZE:
        for start in range(HELD * FUSED_GROUP_SIZE, end, HELD * FUSED_GROUP_SIZE):
            later = tuple(start + k for k in depths)
            loads = tuple(load_lanes(b, lines, k, end, lanes, dtype) for k in later)
            total = add_products(total, row, later, loads, end)
    total = reduce_group(total, FUSED_GROUP_SIZE, how)
    if member == 0:
        store(epilogue, sizes, 0, 0, 0, column, (total,))


class _SwizzledRow(NamedTuple):
    """A row in shared memory, whose quads are shuffled within each block. Neighbouring blocks then use other banks."""

    data: Array[Any]
    inner: Const[Axis] = Axis.DEPTH
    run: Const[int] = QUAD

    @func
    def place(self, quad: int) -> int:
        return quad ^ quad >> 3 & 7

    @func
    def line(self, batch: int, outer: int) -> int:
        return 0

    @func
    def load(self, line: int, k: int, is_wanted: bool, dtype: Any) -> Any:
        return self.data.vectors(QUAD)[self.place(k >> 2)]


@kernel(checked=False)
def fused_packed_gemv(epilogue: Fused, sizes: Sizes, a: rows.Rows, b: Packed, method: Const[packed.PackedGemv]) -> None:
    first, step = packed.own_place(method)[1] * packed.BLOCK, method.group_size * packed.BLOCK
    blocks = packed.fetch_blocks(b, min(first, sizes.depth - packed.BLOCK), method)
    row: Any = _SwizzledRow(shared(f32, a.turns * CUBE_DIM * QUAD))
    results = a.evaluate(0)
    held = tuple(f32(value) for value in results[-1]) * (a.turns * QUAD // len(results[-1]))
    for turn, quad in enumerate(a.places()):
        row.data.vectors(QUAD)[row.place(quad)] = vector(*held[turn * QUAD : (turn + 1) * QUAD])
    if CUBE_POS == 0:
        a.store(0, results)
    sync_cube()
    totals = local(f32, (1, method.unit_columns))
    for k in range(first, sizes.depth, step):
        packed.add_blocks(totals, row, b, k, blocks)
        if k + step < sizes.depth:
            blocks = packed.fetch_blocks(b, k + step, method)
    packed.store_totals(epilogue, sizes, totals, method)


def multiply(a: FusedRow, matrix: View | PackedRows, epilogue: Recipe) -> None:
    """For a matrix that `fuses_row` accepts."""
    if isinstance(matrix, PackedRows):
        b: Operand = matrix.operand(groups=1)
    else:
        b = as_operand(View(matrix.data, matrix.layout.broadcast((1, *matrix.layout.shape)).permuted((0, 2, 1))))
    limits = limits_of(epilogue.outs[0])
    units, sizes = fused_cube_size(limits), Sizes(1, 1, b.outer, a.length, split_depth=a.length, is_interleaved=False)
    row, after = rows.bind(a.recipe, a.length, QUAD, units), epilogue.bind(1, b.outer)
    if isinstance(b, Packed) and packed.has_whole_blocks(b, a.length):
        method = packed_methods(1, b.outer, a.length, b.format, limits)[0]
        launcher = sizes.described(fused_packed_gemv[-(-b.outer // method.columns), units], f"fused {method}")
        launcher(after, sizes, row, b, method)
    else:
        launcher = sizes.described(fused_gemv[-(-b.outer * FUSED_GROUP_SIZE // units), units], "fused GEMV")
        launcher(after, sizes, row, with_runs(b, 16 // a.dtype.size, Axis.DEPTH), a.dtype, summing(F32))
