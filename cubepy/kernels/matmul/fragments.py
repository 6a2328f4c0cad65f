"""Products of f16 on the matrix units, with f32 sums.

A cube computes one tile of the result, and each of its planes a block of fragments within it. Slabs
of the operands pass through shared memory in the orientation that they have in the buffer, so every
move is 16 bytes; the next slab is fetched into registers while this one is multiplied.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from cubepy.backends.driver import Limits
from cubepy.dsl.annotations import Array, Const, f16, f32
from cubepy.dsl.function import func
from cubepy.dsl.intrinsics import (
    CUBE_DIM,
    PLANE_POS,
    UNIT_POS,
    fragment_type,
    load_fragment,
    local,
    mma,
    shared,
    store_fragment,
    sync_cube,
    unroll,
)
from cubepy.dsl.types import F16, ScalarType
from cubepy.kernels.formula import Fused, writing
from cubepy.kernels.layout import QUAD, Layout
from cubepy.kernels.matmul.operands import Axis, lanes_of, read_run
from cubepy.kernels.matmul.problem import Problem, Product, Rates, Tile, own_depths, own_tile, store
from cubepy.kernels.matmul.shared_tiles import fetch_share, is_in_slab, own_share, slab_shape, vector_positions
from cubepy.kernels.matmul.sliced_k import add_layers, layered_shape
from cubepy.runtime.launch.kernel import kernel

LANES = 8
PADDING = LANES  # staggers the lines of a slab over the banks of shared memory
_MANY_SLABS = 16  # from which fetching one too many costs less than checking every load


@dataclass(frozen=True)
class Tiling:
    fragment: tuple[int, int, int]  # the device's rows, columns and depth
    plane_size: int
    planes: tuple[int, int]  # down and across a tile
    block: tuple[int, int, int]  # fragments per plane: down, across, and deep
    rates: Rates
    layers: int = 1

    def __str__(self) -> str:
        return f"fragments {self.rows}x{self.columns}x{self.depth} by {self.units}"

    @property
    def rows(self) -> int:
        return self.planes[0] * self.block[0] * self.fragment[0]

    @property
    def columns(self) -> int:
        return self.planes[1] * self.block[1] * self.fragment[1]

    @property
    def depth(self) -> int:
        return self.layers * self.block[2] * self.fragment[2]

    @property
    def units(self) -> int:
        return self.layers * self.planes[0] * self.planes[1] * self.plane_size

    @property
    def strip(self) -> int:
        """The elements of shared memory that one row of fragments from each plane takes."""
        return self.planes[0] * self.fragment[0] * (self.columns + PADDING)

    def fits(self, limits: Limits, result: ScalarType) -> bool:
        slabs = sum(extent * self.depth + max(extent, self.depth) * PADDING for extent in (self.rows, self.columns))
        sums = math.prod(layered_shape(self)) if self.layers > 1 or result is F16 else self.strip
        return self.units <= limits.max_units and 2 * max(slabs, self.strip) + 4 * sums <= limits.max_shared_bytes

    def launch(self, problem: Problem, parts: int) -> None:
        problem = problem.cut(parts, self.depth)
        product, after, result = problem.product, problem.after, problem.result_dtype
        launcher = fragment_product[problem.parts * problem.tiles(self.rows, self.columns), self.units]
        is_whole = product.depth >= _MANY_SLABS * self.depth and product.depth % self.depth == 0
        if self.layers > 1:
            problem.launch(launcher, 1 if product.columns % QUAD else QUAD, self, is_whole, False, result)
            return
        if problem.parts == 1:
            most = min(after.lanes_for(problem.size), LANES if result is F16 else QUAD)  # sums are read in 16 bytes
            lanes = next(n for n in (most, QUAD, 1) if product.columns % n == 0)
            problem.launch(launcher, lanes, self, is_whole, False, result)
            return
        rows, columns = (_rounded_up(n, size) for n, size in zip(product[1:3], self.fragment, strict=False))
        partial = problem.partial_sums(product.batches * rows * columns)
        problem.described(launcher)(
            writing(partial).bind(1), product, problem.a, problem.b, self, is_whole, True, result
        )
        padded = Layout.dense((problem.parts, product.batches, rows, columns))
        real = padded._replace(shape=(problem.parts, *product[:3]))
        problem.add_parts(partial, real.permuted((0, 2, 1, 3)) if product.is_interleaved else real)


# Planes, block, rates and layers.
_SHAPES = (
    ((1, 2), (1, 1, 4), Rates(2.6e5, 0.25, 850), 4),
    ((2, 2), (1, 2, 4), Rates(5.2e5, 0.2, 2400), 2),
    ((2, 4), (4, 4, 2), Rates(1.2e6, 0.46, 7000)),
    ((2, 2), (4, 4, 4), Rates(1.13e6, 0.3, 5400)),
    ((2, 2), (4, 4, 2), Rates(1.27e6, 0.34, 6800)),
    ((2, 2), (4, 2, 2), Rates(8.0e5, 0.35, 8400)),
    ((2, 2), (2, 2, 2), Rates(6.3e5, 0.29, 8700)),
    ((2, 2), (1, 2, 4), Rates(5.1e5, 0.26, 4900)),
    ((2, 2), (1, 1, 8), Rates(3.2e5, 0.21, 2000)),
)


def largest_fragment(limits: Limits) -> tuple[int, int, int] | None:
    sizes = [(m, n, k) for m, n, k, total in limits.fragments if total == "f32" and not (m | n | k) % LANES]
    return max(sizes, key=lambda size: size[0] * size[1] * size[2]) if sizes and limits.plane_size else None


def tilings(limits: Limits, result: ScalarType = F16) -> Iterator[Tiling]:
    """Those that the device can run. Results leave as fragments of f16, so it must have those too."""
    fragment = largest_fragment(limits)
    if fragment is None or limits.plane_size is None or (*fragment, "f16") not in limits.fragments:
        return iter(())
    candidates = (Tiling(fragment, limits.plane_size, *shape) for shape in _SHAPES)
    return (tiling for tiling in candidates if tiling.fits(limits, result))


@func
def _rounded_up(count: int, multiple: int) -> int:
    return (count + multiple - 1) // multiple * multiple


@func
def stage_slab(slabs: Array[Any], start: int, shape: tuple[int, int], vectors: Any) -> None:
    lines, width = shape
    for turn, (line, along) in enumerate(vector_positions(lines, width, LANES)):
        if is_in_slab(turn, line, lines, width, LANES):
            slabs.vectors(LANES)[start // LANES + line * ((width + PADDING) // LANES) + along // LANES] = vectors[turn]


@func
def read_fragment(kind: Any, slabs: Array[Any], start: int, width: int, is_deep: bool, at: Any, is_b: bool) -> Any:
    """`at` is the outer position and the depth."""
    line, along = at if is_deep else at[::-1]
    return load_fragment(kind, slabs, start + line * (width + PADDING) + along, width + PADDING, is_deep == is_b)


@func
def store_partial(out: Array[Any], product: Product, tile: Tile, sums: Array[Any], tiling: Any) -> None:
    """Straight to memory, which has room for whole fragments. The tile is the plane's own."""
    m, n, _ = tiling.fragment
    rows, columns = _rounded_up(product.rows, m), _rounded_up(product.columns, n)
    for i in unroll(range(sums.shape[0])):
        for j in unroll(range(sums.shape[1])):
            row, column = tile.top + i * m, tile.left + j * n
            if row < rows and column < columns:
                first = ((tile.part * product.batches + tile.batch) * rows + row) * columns + column
                store_fragment(sums[i, j], out, first, columns)


@func
def store_results(after: Fused, product: Product, tile: Tile, sums: Array[Any], slabs: Array[Any], tiling: Any) -> None:
    """Which unit holds which element of a fragment is the driver's secret, so sums leave through shared memory.

    As many strips go at a time as it has room for. The loops are real, so that the formula is compiled once.
    """
    m, n, _ = tiling.fragment
    down, across = sums.shape
    at_once = max(
        tuple(count for count in range(1, down + 1) if down % count == 0 and count * tiling.strip <= len(slabs))
    )
    pitch, lanes, per_line = tiling.columns + PADDING, after.lanes, tiling.columns // after.lanes
    plane_row, plane_column = divmod(PLANE_POS, tiling.planes[1])
    for turn in range(down // at_once):
        for i in unroll(range(down)):
            if turn == i // at_once:
                for j in unroll(range(across)):
                    first = (plane_row * at_once + i % at_once) * m * pitch + (plane_column * across + j) * n
                    store_fragment(fragment_type("sum", slabs.dtype, m, n)(sums[i, j]), slabs, first, pitch)
        sync_cube()
        for number in range(UNIT_POS, tiling.planes[0] * at_once * m * per_line, CUBE_DIM):
            line, group = divmod(number, per_line)
            row = line // (at_once * m) * (down * m) + turn * (at_once * m) + line % (at_once * m)
            values = lanes_of(read_run(slabs, lanes, line * (pitch // lanes) + group, slabs.dtype), lanes)
            store(after, product, 0, tile.batch, tile.top + row, tile.left + group * lanes, values)
        sync_cube()


@func
def store_layers(after: Fused, product: Product, tile: Tile, sums: Array[Any], own: Any, tiling: Any) -> None:
    """`own` is the plane's layer, row and column."""
    (m, n, _), layered = tiling.fragment, shared(f32, layered_shape(tiling))
    pitch = layered.shape[1]
    for i in unroll(range(sums.shape[0])):
        for j in unroll(range(sums.shape[1])):
            store_fragment(sums[i, j], layered, (own[0] * tiling.rows + own[1] + i * m) * pitch + own[2] + j * n, pitch)
    add_layers(after, product, tile, layered, tiling)


@kernel(checked=False)
def fragment_product(
    after: Fused,
    product: Product,
    a: Any,
    b: Any,
    tiling: Const[Tiling],
    is_whole: Const[bool],
    is_partial: Const[bool],
    result: Const[Any],
) -> None:
    m, n, k = tiling.fragment
    down, across, deep = tiling.block
    a_type, b_type = fragment_type("a", f16, m, k), fragment_type("b", f16, k, n)
    tile = own_tile(product, tiling.rows, tiling.columns)
    start, end = own_depths(product, tile.part)
    layer, plane = divmod(PLANE_POS, tiling.planes[0] * tiling.planes[1]) if tiling.layers > 1 else (0, PLANE_POS)
    own_row, own_column = plane // tiling.planes[1] * (down * m), plane % tiling.planes[1] * (across * n)
    a_shape, b_shape = slab_shape(a, tiling.rows, tiling.depth), slab_shape(b, tiling.columns, tiling.depth)
    b_start = a_shape[0] * (a_shape[1] + PADDING)
    slabs = shared(f16, max(b_start + b_shape[0] * (b_shape[1] + PADDING), tiling.strip))
    a_slab, b_slab = (slabs, 0, a_shape[1], a.inner is Axis.DEPTH), (slabs, b_start, b_shape[1], b.inner is Axis.DEPTH)
    a_share = own_share(a, tile.batch, tile.top, tiling.rows, tiling.depth, LANES)
    b_share = own_share(b, tile.batch, tile.left, tiling.columns, tiling.depth, LANES)
    sums = local(fragment_type("sum", f32, m, n), (down, across))

    a_next, b_next = fetch_share(a, a_share, start, end, LANES, f16), fetch_share(b, b_share, start, end, LANES, f16)
    stage_slab(slabs, 0, a_shape, a_next)
    stage_slab(slabs, b_start, b_shape, b_next)
    sync_cube()
    for first in range(start, end, tiling.depth):
        # Where all slabs are whole, the last step fetches its own again, so that no load needs a condition.
        ahead, limit = (
            (min(first + tiling.depth, end - tiling.depth), None) if is_whole else (first + tiling.depth, end)
        )
        a_next = fetch_share(a, a_share, ahead, limit, LANES, f16)
        b_next = fetch_share(b, b_share, ahead, limit, LANES, f16)
        for at in tuple((layer * deep + step) * k for step in range(deep)):
            b_parts = tuple(read_fragment(b_type, *b_slab, (own_column + j * n, at), True) for j in range(across))
            for i in unroll(range(down)):
                a_part = read_fragment(a_type, *a_slab, (own_row + i * m, at), False)
                for j, b_part in enumerate(b_parts):
                    sums[i, j] = mma(a_part, b_part, sums[i, j])
        sync_cube()
        stage_slab(slabs, 0, a_shape, a_next)
        stage_slab(slabs, b_start, b_shape, b_next)
        sync_cube()
    if tiling.layers > 1:
        store_layers(after, product, tile, sums, (layer, own_row, own_column), tiling)
    elif is_partial:
        own = tile._replace(top=tile.top + own_row, left=tile.left + own_column)
        store_partial(after.outs[0], product, own, sums, tiling)
    elif result is F16:
        store_results(after, product, tile, sums, slabs, tiling)
    else:
        store_results(after, product, tile, sums, shared(f32, tiling.strip), tiling)
