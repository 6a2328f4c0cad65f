"""Products on the ordinary arithmetic units, for any dtype and device.

A cube computes one tile of the result. It stages a slab of each operand in shared memory, laid out
`[depth][outer]`, and each unit keeps a block of sums in registers, so that one value read feeds
many multiply-adds. The next slab is fetched into registers while this one is multiplied.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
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
from cubepy.kernels.matmul.operands import Axis, with_runs
from cubepy.kernels.matmul.problem import Problem, Product, Rates, Tile, own_depths, own_tile, store
from cubepy.kernels.matmul.shared_tiles import fetch_share, is_in_slab, own_share, slab_shape, vector_positions
from cubepy.kernels.matmul.sliced_k import add_layers, layered_shape
from cubepy.runtime.launch.kernel import kernel

RUN = 8  # neighbouring units that take neighbouring columns
PADDING = QUAD  # staggers the rows of a slab over the banks of shared memory
_SHALLOW = 16
_SHORT_FORMULA = 1  # steps


@dataclass(frozen=True)
class Tiling:
    rows: int
    columns: int
    depth: int
    unit_rows: int
    unit_columns: int
    rates: Rates
    layers: int = 1

    def __str__(self) -> str:
        return f"registers {self.rows}x{self.columns}x{self.depth} by {self.units}"

    @property
    def units(self) -> int:
        return self.layers * (self.rows // self.unit_rows) * (self.columns // self.unit_columns)

    def shared_bytes(self, dtype: ScalarType) -> int:
        slabs = self.depth * (self.rows + self.columns + 2 * PADDING)
        return (slabs + math.prod(layered_shape(self))) * widened(dtype).size

    def launch(self, problem: Problem, parts: int) -> None:
        problem = problem.cut(parts, self.depth)._replace(a=with_runs(problem.a, QUAD), b=with_runs(problem.b, QUAD))
        launcher = register_product[problem.parts * problem.tiles(self.rows, self.columns), self.units]
        problem.launch(launcher, 1 if problem.product.columns % QUAD else QUAD, self, widened(problem.dtype))


TILINGS = (
    Tiling(16, 32, 64, unit_rows=4, unit_columns=4, rates=Rates(7.8e4, 0.35, 1100), layers=4),
    Tiling(32, 32, 32, unit_rows=4, unit_columns=4, rates=Rates(1.1e5, 0.3, 2000), layers=2),
    Tiling(128, 128, 16, unit_rows=8, unit_columns=8, rates=Rates(1.7e5, 0.65, 7700)),
    Tiling(128, 64, 16, unit_rows=8, unit_columns=8, rates=Rates(1.9e5, 0.65, 6900)),
    Tiling(64, 64, 16, unit_rows=8, unit_columns=8, rates=Rates(1.68e5, 0.89, 7800)),
    Tiling(128, 32, 16, unit_rows=8, unit_columns=4, rates=Rates(1.46e5, 0.42, 6600)),
    Tiling(32, 32, 16, unit_rows=4, unit_columns=4, rates=Rates(1.03e5, 0.31, 7400)),
)


def tilings(limits: Limits, dtype: ScalarType) -> Iterator[Tiling]:
    return (t for t in TILINGS if t.units <= limits.max_units and t.shared_bytes(dtype) <= limits.max_shared_bytes)


@func
def slab_line(k: int, depth: int) -> int:
    """A deep slab has its lines shuffled, or the units that stage neighbouring quads would all use two banks."""
    return k if depth <= _SHALLOW else k % QUAD * (depth // QUAD) + k // QUAD


@func
def stage_slab(slab: Array[Any], operand: Any, quads: Any) -> None:
    depth, pitch = slab.shape
    lines, width = slab_shape(operand, pitch - PADDING, depth)
    for turn, (line, along) in enumerate(vector_positions(lines, width, QUAD)):
        if is_in_slab(turn, line, lines, width, QUAD):
            if operand.inner is Axis.DEPTH:
                for lane, value in enumerate(tuple(quads[turn])):
                    slab[slab_line(along + lane, depth), line] = value
            else:
                slab.vectors(QUAD)[slab_line(line, depth) * (pitch // QUAD) + along // QUAD] = quads[turn]


@func
def read_line(slab: Array[Any], k: int, own: int, count: int) -> Any:
    """This unit's `count` values at one depth: quads spread evenly across the slab."""
    width = slab.shape[1]
    first, spacing = k * (width // QUAD) + own, (width - PADDING) // count
    quads = tuple(slab.vectors(QUAD)[first + n * spacing] for n in range(count // QUAD))
    return tuple(value for quad in quads for value in quad)


@func
def own_quads(tiling: Any) -> tuple[int, int, int]:
    """This unit's layer, and which quad of rows and of columns is its first. A plane gets a compact patch."""
    layer, unit = divmod(UNIT_POS, tiling.units // tiling.layers) if tiling.layers > 1 else (0, UNIT_POS)
    down = tiling.rows // tiling.unit_rows
    return layer, unit // RUN % down, unit // (RUN * down) * RUN + unit % RUN


@func
def store_group(after: Fused, product: Product, own: Tile, quads: Array[Any], number: int, tiling: Any) -> None:
    quad, lane = divmod(number * after.lanes, QUAD)
    i, j = divmod(quad, tiling.unit_columns // QUAD)
    down, across = tiling.rows * QUAD // tiling.unit_rows, tiling.columns * QUAD // tiling.unit_columns
    values = tuple(quads[quad]) if after.lanes == QUAD else (tuple(quads[quad])[lane],)
    store(
        after, product, own.part, own.batch, own.top + i // QUAD * down + i % QUAD, own.left + j * across + lane, values
    )


@kernel(checked=False)
def register_product(after: Fused, product: Product, a: Any, b: Any, tiling: Const[Tiling], dtype: Const[Any]) -> None:
    tile = own_tile(product, tiling.rows, tiling.columns)
    start, end = own_depths(product, tile.part)
    layer, own_row, own_column = own_quads(tiling)
    a_share = own_share(a, tile.batch, tile.top, tiling.rows, tiling.depth, QUAD)
    b_share = own_share(b, tile.batch, tile.left, tiling.columns, tiling.depth, QUAD)
    a_slab = shared(dtype, (tiling.depth, tiling.rows + PADDING))
    b_slab = shared(dtype, (tiling.depth, tiling.columns + PADDING))
    sums = local(dtype, (tiling.unit_rows, tiling.unit_columns))

    a_next, b_next = fetch_share(a, a_share, start, end, QUAD, dtype), fetch_share(b, b_share, start, end, QUAD, dtype)
    stage_slab(a_slab, a, a_next)
    stage_slab(b_slab, b, b_next)
    sync_cube()
    for first in range(start, end, tiling.depth):
        a_next = fetch_share(a, a_share, first + tiling.depth, end, QUAD, dtype)
        b_next = fetch_share(b, b_share, first + tiling.depth, end, QUAD, dtype)
        for k in tuple(step * tiling.layers + layer for step in range(tiling.depth // tiling.layers)):
            a_values = read_line(a_slab, k, own_row, tiling.unit_rows)
            b_values = read_line(b_slab, k, own_column, tiling.unit_columns)
            for i, a_value in enumerate(a_values):
                # Back and forth, so that each multiply-add shares an operand with the last.
                for j, b_value in tuple(enumerate(b_values))[:: -1 if i % 2 else 1]:
                    sums[i, j] = fma(a_value, b_value, sums[i, j])
        sync_cube()
        stage_slab(a_slab, a, a_next)
        stage_slab(b_slab, b, b_next)
        sync_cube()

    across = tiling.unit_columns // QUAD
    quads = local(vector_type(dtype, QUAD), tiling.unit_rows * across)
    for n in unroll(range(len(quads))):
        quads[n] = vector(*tuple(sums[n // across, n % across * QUAD + lane] for lane in range(QUAD)))
    if tiling.layers > 1:  # whose units have one quad of rows and of columns
        layered = shared(dtype, layered_shape(tiling))
        for i in unroll(range(QUAD)):
            line = layer * tiling.rows + own_row * QUAD + i
            layered.vectors(QUAD)[line * (layered.shape[1] // QUAD) + own_column] = quads[i]
        add_layers(after, product, tile, layered, tiling)
        return
    own = tile._replace(top=tile.top + own_row * QUAD, left=tile.left + own_column * QUAD)
    # A long formula is compiled once, in a real loop. That costs the results their registers, but only at the end.
    if len(after.steps) <= _SHORT_FORMULA and after.lanes == QUAD:
        for n in unroll(range(len(quads))):
            store_group(after, product, own, quads, n, tiling)
    else:
        for number in range(len(quads) * (QUAD // after.lanes)):
            store_group(after, product, own, quads, number, tiling)
