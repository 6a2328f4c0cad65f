"""A cube's units can form *layers*, which each compute its whole tile over their own share of every slab's depth.

That shortens the wait for a product too small to fill the GPU, and needs no second kernel as parts do.
"""

from __future__ import annotations

from typing import Any

from cubepy.dsl.annotations import Array
from cubepy.dsl.function import func
from cubepy.dsl.intrinsics import CUBE_DIM, UNIT_POS, sync_cube
from cubepy.kernels.formula import Fused
from cubepy.kernels.layout import QUAD
from cubepy.kernels.matmul.operands import lanes_of, read_run
from cubepy.kernels.matmul.problem import Product, Tile, store


@func
def layered_shape(tiling: Any) -> tuple[int, int]:
    """Of the shared memory in which the layers' sums meet: one tile below another, with padded rows."""
    return tiling.layers * tiling.rows if tiling.layers > 1 else 0, tiling.columns + QUAD


@func
def add_layers(after: Fused, product: Product, tile: Tile, layered: Array[Any], tiling: Any) -> None:
    lanes, pitch = after.lanes, layered.shape[1] // after.lanes
    sync_cube()
    for number in range(UNIT_POS, tiling.rows * tiling.columns // lanes, CUBE_DIM):
        row, group = divmod(number, tiling.columns // lanes)
        lines = tuple(layer * tiling.rows + row for layer in range(tiling.layers))
        total = sum(read_run(layered.flat, lanes, line * pitch + group, layered.dtype) for line in lines)
        store(after, product, tile.part, tile.batch, tile.top + row, tile.left + group * lanes, lanes_of(total, lanes))
