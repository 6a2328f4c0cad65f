"""Matmuls on the ordinary arithmetic units, for any dtype and device.

A cube computes one tile of the result. It stages a tile of each operand in shared memory, laid out
`[depth][outer]`, and each unit keeps a block of sums in registers, so that one value read feeds
many multiply-adds. The next tiles are fetched into registers while these are multiplied.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from cubepy.backends.driver import Limits
from cubepy.dsl.annotations import Array, Const
from cubepy.dsl.function import func
from cubepy.dsl.intrinsics import UNIT_POS, local, shared, sync_cube, unroll, vector, vector_type
from cubepy.dsl.mathematics import fma
from cubepy.dsl.types import ScalarType, widened
from cubepy.kernels.formula import Fused
from cubepy.kernels.layout import QUAD
from cubepy.kernels.matmul.operands import A, Axis, B, Operand, with_runs
from cubepy.kernels.matmul.problem import Problem, Sizes, Tile, own_depths, own_tile, store
from cubepy.kernels.matmul.shared_tiles import fetch_share, is_in_tile, own_share, shared_tile_shape, vector_positions
from cubepy.kernels.matmul.sliced_k import reduce_slices, slice_sums_shape
from cubepy.runtime.launch.kernel import kernel

RUN = 8  # neighbouring units that take neighbouring columns
PADDING = QUAD  # staggers the rows of a tile over the banks of shared memory
_SHALLOW = 16
_SHORT_FORMULA = 1  # steps


@dataclass(frozen=True)
class Tiling:
    rows: int
    columns: int
    depth: int
    unit_rows: int
    unit_columns: int
    slices: int = 1

    def __str__(self) -> str:
        return f"registers {self.rows}x{self.columns}x{self.depth} by {self.units}"

    @property
    def units(self) -> int:
        return self.slices * (self.rows // self.unit_rows) * (self.columns // self.unit_columns)

    @property
    def registers(self) -> int:
        """The sums, the values of two depths, and the next tiles."""
        held = self.unit_rows * self.unit_columns + 2 * (self.unit_rows + self.unit_columns)
        return held + (self.rows + self.columns) * self.depth // self.units

    def fits(self, limits: Limits, dtype: ScalarType) -> bool:
        staged = self.depth * (self.rows + self.columns + 2 * PADDING)
        shared_bytes = (staged + math.prod(slice_sums_shape(self))) * widened(dtype).size
        has_registers = self.unit_rows * self.unit_columns < limits.hardware.registers
        return has_registers and self.units <= limits.max_units and shared_bytes <= limits.max_shared_bytes

    def launch(self, problem: Problem, splits: int) -> None:
        problem = problem.split_k(splits, self.depth)
        problem = problem._replace(a=with_runs(problem.a, QUAD), b=with_runs(problem.b, QUAD))
        launcher = register_matmul[problem.splits * problem.tiles(self), self.units]
        problem.launch(launcher, 1 if problem.sizes.columns % QUAD else QUAD, self, widened(problem.dtype))


@func
def swizzled_line(k: int, depth: int) -> int:
    """A deep tile has its lines shuffled, or the units that stage neighbouring quads would all use two banks."""
    return k if depth <= _SHALLOW else k % QUAD * (depth // QUAD) + k // QUAD


@func
def stage_tile(staged: Array[Any], operand: Operand, quads: Any) -> None:
    depth, pitch = staged.shape
    lines, width = shared_tile_shape(operand, pitch - PADDING, depth)
    for turn, (line, along) in enumerate(vector_positions(lines, width, QUAD)):
        if is_in_tile(turn, line, lines, width, QUAD):
            if operand.inner is Axis.DEPTH:
                for lane, value in enumerate(tuple(quads[turn])):
                    staged[swizzled_line(along + lane, depth), line] = value
            else:
                staged.vectors(QUAD)[swizzled_line(line, depth) * (pitch // QUAD) + along // QUAD] = quads[turn]


@func
def read_line(staged: Array[Any], k: int, own: int, count: int) -> Any:
    """This unit's `count` values at one depth: quads spread evenly across the tile."""
    width = staged.shape[1]
    first, spacing = k * (width // QUAD) + own, (width - PADDING) // count
    quads = tuple(staged.vectors(QUAD)[first + n * spacing] for n in range(count // QUAD))
    return tuple(value for quad in quads for value in quad)


@func
def own_quads(tiling: Tiling) -> tuple[int, int, int]:
    """This unit's slice, and which quad of rows and of columns is its first. A plane gets a compact patch."""
    own_slice, unit = divmod(UNIT_POS, tiling.units // tiling.slices) if tiling.slices > 1 else (0, UNIT_POS)
    down = tiling.rows // tiling.unit_rows
    return own_slice, unit // RUN % down, unit // (RUN * down) * RUN + unit % RUN


@func
def store_sums(epilogue: Fused, sizes: Sizes, own: Tile, quads: Array[Any], number: int, tiling: Tiling) -> None:
    quad, lane = divmod(number * epilogue.lanes, QUAD)
    i, j = divmod(quad, tiling.unit_columns // QUAD)
    down, across = tiling.rows * QUAD // tiling.unit_rows, tiling.columns * QUAD // tiling.unit_columns
    values = tuple(quads[quad]) if epilogue.lanes == QUAD else (tuple(quads[quad])[lane],)
    row, column = own.top + i // QUAD * down + i % QUAD, own.left + j * across + lane
    store(epilogue, sizes, own.split, own.batch, row, column, values)


@kernel(checked=False)
def register_matmul(epilogue: Fused, sizes: Sizes, a: A, b: B, tiling: Const[Tiling], dtype: Const[Any]) -> None:
    tile = own_tile(sizes, tiling)
    start, end = own_depths(sizes, tile.split)
    own_slice, own_row, own_column = own_quads(tiling)
    a_share = own_share(a, tile.batch, tile.top, tiling.rows, tiling.depth, QUAD)
    b_share = own_share(b, tile.batch, tile.left, tiling.columns, tiling.depth, QUAD)
    a_staged = shared(dtype, (tiling.depth, tiling.rows + PADDING))
    b_staged = shared(dtype, (tiling.depth, tiling.columns + PADDING))
    sums = local(dtype, (tiling.unit_rows, tiling.unit_columns))

    a_next, b_next = fetch_share(a, a_share, start, end, QUAD, dtype), fetch_share(b, b_share, start, end, QUAD, dtype)
    stage_tile(a_staged, a, a_next)
    stage_tile(b_staged, b, b_next)
    sync_cube()
    for first in range(start, end, tiling.depth):
        a_next = fetch_share(a, a_share, first + tiling.depth, end, QUAD, dtype)
        b_next = fetch_share(b, b_share, first + tiling.depth, end, QUAD, dtype)
        for k in tuple(step * tiling.slices + own_slice for step in range(tiling.depth // tiling.slices)):
            a_values = read_line(a_staged, k, own_row, tiling.unit_rows)
            b_values = read_line(b_staged, k, own_column, tiling.unit_columns)
            for i, a_value in enumerate(a_values):
                # Back and forth, so that each multiply-add shares an operand with the last.
                for j, b_value in tuple(enumerate(b_values))[:: -1 if i % 2 else 1]:
                    sums[i, j] = fma(a_value, b_value, sums[i, j])
        sync_cube()
        stage_tile(a_staged, a, a_next)
        stage_tile(b_staged, b, b_next)
        sync_cube()

    across = tiling.unit_columns // QUAD
    quads = local(vector_type(dtype, QUAD), tiling.unit_rows * across)
    for n in unroll(range(len(quads))):
        quads[n] = vector(*tuple(sums[n // across, n % across * QUAD + lane] for lane in range(QUAD)))
    if tiling.slices > 1:  # whose units have one quad of rows and of columns
        slice_sums = shared(dtype, slice_sums_shape(tiling))
        for i in unroll(range(QUAD)):
            line = own_slice * tiling.rows + own_row * QUAD + i
            slice_sums.vectors(QUAD)[line * (slice_sums.shape[1] // QUAD) + own_column] = quads[i]
        reduce_slices(epilogue, sizes, tile, slice_sums, tiling)
        return
    own = tile._replace(top=tile.top + own_row * QUAD, left=tile.left + own_column * QUAD)
    # A long epilogue is compiled once, in a real loop. That costs the results their registers, but only at the end.
    if len(epilogue.steps) <= _SHORT_FORMULA and epilogue.lanes == QUAD:
        for n in unroll(range(len(quads))):
            store_sums(epilogue, sizes, own, quads, n, tiling)
    else:
        for number in range(len(quads) * (QUAD // epilogue.lanes)):
            store_sums(epilogue, sizes, own, quads, number, tiling)
