"""Sliced-K: a cube's units form *slices*, which each compute its whole tile over their share of every step's depth.

That shortens the wait for a matmul too small to fill the GPU, and needs no second kernel as split-K does.
"""

from __future__ import annotations

from typing import Any

from cubepy.dsl.annotations import Array
from cubepy.dsl.function import func
from cubepy.dsl.intrinsics import CUBE_DIM, UNIT_POS, sync_cube
from cubepy.kernels.formula import Fused
from cubepy.kernels.layout import QUAD, lanes_of, read_run
from cubepy.kernels.matmul.problem import Sizes, Tile, Tiling, store


@func
def slice_sums_shape(tiling: Tiling) -> tuple[int, int]:
    """Of the shared memory in which the slices' sums meet: one tile below another, with padded rows."""
    return tiling.slices * tiling.rows if tiling.slices > 1 else 0, tiling.columns + QUAD


@func
def reduce_slices(epilogue: Fused, sizes: Sizes, tile: Tile, slice_sums: Array[Any], tiling: Tiling) -> None:
    lanes, pitch = epilogue.lanes, slice_sums.shape[1] // epilogue.lanes
    sync_cube()
    for number in range(UNIT_POS, tiling.rows * tiling.columns // lanes, CUBE_DIM):
        row, along = divmod(number, tiling.columns // lanes)
        lines = tuple(k * tiling.rows + row for k in range(tiling.slices))
        total = sum(read_run(slice_sums.flat, lanes, line * pitch + along, slice_sums.dtype) for line in lines)
        values = lanes_of(total, lanes)
        store(epilogue, sizes, tile.split, tile.batch, tile.top + row, tile.left + along * lanes, values)
