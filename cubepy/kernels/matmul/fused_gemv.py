"""Fused GEMV: a matmul whose one row the kernel computes itself, as when a layer norm comes before a projection.

Each cube makes the whole row again, in shared memory, while its weights are on their way. That is quicker than to wait
for a kernel that makes it once. It can multiply the row by two matrices, as a gated layer does.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from cubepy.backends.driver import Limits
from cubepy.dsl.annotations import Array, Const, f32
from cubepy.dsl.function import func
from cubepy.dsl.intrinsics import CUBE_DIM, CUBE_POS, UNIT_POS, shared, sync_cube, vector
from cubepy.dsl.mathematics import fma
from cubepy.dsl.types import F32, ScalarType
from cubepy.kernels import rows
from cubepy.kernels.formula import Fused, Recipe, summing
from cubepy.kernels.group_reduction import reduce_group
from cubepy.kernels.heuristics.gemv import (
    FUSED_GROUP_SIZE,
    PARTIAL_BYTES,
    fused_cube_size,
    fused_weights_held,
    is_worth_fusing,
    packed_methods,
)
from cubepy.kernels.heuristics.occupancy import limits_of, power_of_two_from
from cubepy.kernels.layout import QUAD, Layout, View
from cubepy.kernels.matmul import packed_gemv as packed
from cubepy.kernels.matmul.operands import Axis, Matrices, Operand, as_operand, load_lanes, own_lines, with_runs
from cubepy.kernels.matmul.packing import Packed, PackedRows
from cubepy.kernels.matmul.problem import Sizes, store
from cubepy.runtime.launch.kernel import kernel

_SUM = summing(F32)


class FusedRow(NamedTuple):
    """The last result of a formula over one row. Those before it are stored."""

    recipe: Recipe
    length: int
    dtype: ScalarType


def _row_bytes(depth: int, units: int) -> int:
    """The row's room is rounded up to a power of two, and each reduction has a word for each unit."""
    return F32.size * (max(power_of_two_from(depth), QUAD * units) + rows.MAX_REDUCTIONS * units)


def fuses_row(b: Layout, is_packed: bool, dtype: ScalarType, widest: int, limits: Limits) -> bool:
    """Whether a matmul with the matrix `b` should make its row itself, from values of up to `widest` bytes."""
    if len(b.shape) != 2 or not dtype.is_float or widest > F32.size:
        return False
    depth, columns = b.shape
    units = fused_cube_size(limits)
    fits = _row_bytes(depth, units) + units * (PARTIAL_BYTES if is_packed else 2 * F32.size) <= limits.max_shared_bytes
    return fits and depth % QUAD == 0 and b.strides[0] == 1 and is_worth_fusing(depth, columns, is_packed, limits)


@func
def add_products(total: Any, row: Array[Any], depths: Any, loads: Any, end: int) -> Any:
    a = Matrices(row, 0, (1,), (0,), 1, 0, 1, Axis.DEPTH, QUAD if len(loads[0]) >= QUAD else 1)
    for k, weights in zip(depths, loads, strict=True):
        for value, weight in zip(load_lanes(a, (0,), k, end, len(weights), row.dtype), weights, strict=True):
            total = fma(value, row.dtype(weight), total)
    return total


@func
def load_columns(matrices: Any, column: int, depths: Any, end: int, dtype: Any) -> Any:
    return tuple(
        tuple(load_lanes(b, own_lines(b, 0, column, b.run), k, end, b.run, dtype) for k in depths) for b in matrices
    )


@kernel(checked=False)
def fused_gemv(
    epilogue: Fused, sizes: Sizes, a: rows.Rows, matrices: tuple[Any, ...], dtype: Const[Any], held: Const[int]
) -> None:
    """A group takes one column, a unit `held` weights at a time. Spare groups repeat the last, and store nothing."""
    column, member = divmod(CUBE_POS * CUBE_DIM + UNIT_POS, FUSED_GROUP_SIZE)
    lanes, end = matrices[0].run, sizes.depth
    depths = tuple((turn * FUSED_GROUP_SIZE + member) * lanes for turn in range(held // lanes))
    first_loads = load_columns(matrices, column, depths, end, dtype)
    room = a.turns * CUBE_DIM * QUAD
    row, results = shared(f32, room), a.evaluate(0, True)
    a.store_elements(row, 0, results[-1])
    if CUBE_POS == 0:
        a.store(0, results)
    sync_cube()
    totals = tuple(add_products(f32(0), row, depths, loads, end) for loads in first_loads)
    if room > held * FUSED_GROUP_SIZE:
        for start in range(held * FUSED_GROUP_SIZE, end, held * FUSED_GROUP_SIZE):
            later = tuple(start + k for k in depths)
            fetched = load_columns(matrices, column, later, end, dtype)
            totals = tuple(add_products(totals[n], row, later, loads, end) for n, loads in enumerate(fetched))
    sums = tuple((reduce_group(total, FUSED_GROUP_SIZE, _SUM),) for total in totals)
    if member == 0:
        store(epilogue, sizes, 0, 0, 0, column, *sums)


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
def fused_packed_gemv(
    epilogue: Fused, sizes: Sizes, a: rows.Rows, matrices: tuple[Packed, ...], method: Const[packed.PackedGemv]
) -> None:
    blocks = packed.first_blocks(matrices, sizes.depth, method)
    row: Any = _SwizzledRow(shared(f32, a.turns * CUBE_DIM * QUAD))
    results = a.evaluate(0, True)
    held = tuple(f32(value) for value in results[-1]) * (a.turns * QUAD // len(results[-1]))
    for turn, quad in enumerate(a.places()):
        row.data.vectors(QUAD)[row.place(quad)] = vector(*held[turn * QUAD : (turn + 1) * QUAD])
    if CUBE_POS == 0:
        a.store(0, results)
    sync_cube()
    packed.multiply(epilogue, sizes, row, matrices, blocks, method)


def _operand(matrix: View | PackedRows) -> Operand:
    if isinstance(matrix, PackedRows):
        return matrix.operand(groups=1)
    return as_operand(View(matrix.data, matrix.layout.broadcast((1, *matrix.layout.shape)).permuted((0, 2, 1))))


def multiply(a: FusedRow, matrices: Sequence[View | PackedRows], epilogue: Recipe) -> None:
    """For one matrix that `fuses_row` accepts, or for two of one kind."""
    operands, limits, count = tuple(map(_operand, matrices)), limits_of(epilogue.outs[0]), len(matrices)
    b, units = operands[0], fused_cube_size(limits)
    sizes = Sizes(1, 1, b.outer, a.length, split_depth=a.length, is_interleaved=False)
    row, after = rows.bind(a.recipe, a.length, QUAD, units), epilogue.bind(1, b.outer)
    described = sizes._replace(batches=count).described
    if isinstance(b, Packed) and packed.has_whole_blocks(b, a.length):
        method = packed_methods(1, count * b.outer, a.length, b, limits, _row_bytes(a.length, units))[0]
        method = replace(method, unit_columns=max(1, method.unit_columns // count))
        launcher = described(fused_packed_gemv[-(-b.outer // method.columns), units], f"fused {method}")
        launcher(after, sizes, row, operands, method)
    else:
        launcher = described(fused_gemv[-(-b.outer * FUSED_GROUP_SIZE // units), units], "fused GEMV")
        held = fused_weights_held(a.length, a.dtype.size, limits) // count
        operands = tuple(with_runs(each, 16 // a.dtype.size, Axis.DEPTH) for each in operands)
        launcher(after, sizes, row, operands, a.dtype, held)
