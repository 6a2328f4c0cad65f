"""Matmuls of f16 or bf16 on the matrix units, with f32 sums.

A cube computes one tile of the result, and each of its planes a block of fragments within it. Tiles
of the operands pass through shared memory in the orientation that they have in the buffer, so every
move is 16 bytes; the next tiles are fetched into registers while these are multiplied.
"""

from __future__ import annotations

import enum
import math
from dataclasses import dataclass
from typing import Any

from cubepy.backends.driver import Limits
from cubepy.dsl.annotations import Array, Const, f32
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
from cubepy.dsl.types import F16, F32, ScalarType
from cubepy.kernels.formula import Fused, writing
from cubepy.kernels.layout import QUAD, Layout, read_lanes
from cubepy.kernels.matmul.operands import A, Axis, B
from cubepy.kernels.matmul.packing import Packed
from cubepy.kernels.matmul.problem import Problem, Sizes, Tile, own_depths, own_tile, store
from cubepy.kernels.matmul.shared_tiles import (
    LANES,
    fetch_share,
    is_in_tile,
    own_share,
    prefetch_share,
    shared_tile_shape,
    unpacked_share,
    vector_positions,
)
from cubepy.kernels.matmul.sliced_k import reduce_slices, slice_sums_shape
from cubepy.kernels.matmul.weight_formats import BLOCK, HALF_BLOCK, has_runs_of
from cubepy.runtime.launch.kernel import kernel
from cubepy.runtime.sizes.symbols import lowest

PADDING = LANES  # staggers the lines of a tile over the banks of shared memory
_MANY_STEPS = 16  # from which fetching one too many costs less than checking every load


class Loads(enum.Enum):
    CHECKED = "each has a condition"
    WHOLE = "all steps are whole, so none has"
    PACKED = "each has a condition, and weights are unpacked after the step's products"


@dataclass(frozen=True)
class Tiling:
    fragment: tuple[int, int, int]  # the device's rows, columns and depth
    plane_size: int
    planes: tuple[int, int]  # down and across a tile
    block: tuple[int, int, int]  # fragments per plane: down, across, and deep
    slices: int = 1
    has_f16_sums: bool = True  # whether the device has such fragments, in which results of f16 can leave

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
        return self.slices * self.block[2] * self.fragment[2]

    @property
    def units(self) -> int:
        return self.slices * self.planes[0] * self.planes[1] * self.plane_size

    @property
    def strip(self) -> int:
        """The elements of shared memory that one row of fragments from each plane takes."""
        return self.planes[0] * self.fragment[0] * (self.columns + PADDING)

    @property
    def registers(self) -> int:
        """The sums, a row of fragments of `b`, one of `a`, and the next tiles."""
        (m, n, k), (down, across, _) = self.fragment, self.block
        held = (down * across * m * n + (across * n + m) * k // 2) // self.plane_size
        return held + (self.rows + self.columns) * self.depth // self.units

    def fits(self, limits: Limits, result: ScalarType) -> bool:
        is_half = result is F16 and self.has_f16_sums
        staged = sum(extent * self.depth + max(extent, self.depth) * PADDING for extent in (self.rows, self.columns))
        sums = math.prod(slice_sums_shape(self)) if self.slices > 1 or is_half else self.strip
        return self.units <= limits.max_units and 2 * max(staged, self.strip) + 4 * sums <= limits.max_shared_bytes

    def packed_run(self, b: Packed, depth: int) -> int:
        """The longer a unit's run of weights, the fewer times it loads and decodes their scales."""
        for run in (BLOCK, HALF_BLOCK):
            is_paired = self.depth == run or self.depth % (2 * run) == 0
            is_even = is_paired and self.columns * self.depth % (run * self.units) == 0
            if is_even and depth % run == 0 and has_runs_of(b.format, run):
                return run
        return LANES

    def launch(self, problem: Problem, splits: int) -> None:
        problem = problem.split_k(splits, self.depth)
        sizes, epilogue, result = problem.sizes, problem.epilogue, problem.result_dtype if self.has_f16_sums else F32
        launcher = fragment_matmul[problem.splits * problem.tiles(self), self.units]
        is_whole = lowest(sizes.depth) >= _MANY_STEPS * self.depth and sizes.depth % self.depth == 0
        loads = Loads.WHOLE if is_whole else Loads.CHECKED
        if isinstance(b := problem.b, Packed) and b.run == LANES:
            loads, problem = Loads.PACKED, problem._replace(b=b._replace(run=self.packed_run(b, sizes.depth)))
        if self.slices > 1:
            problem.launch(launcher, 1 if sizes.columns % QUAD else QUAD, self, loads, False, problem.dtype, result)
            return
        if problem.splits == 1:
            most = min(epilogue.lanes_for(problem.size), LANES if result is F16 else QUAD)  # sums are read in 16 bytes
            lanes = next(n for n in (most, QUAD, 1) if sizes.columns % n == 0)
            problem.launch(launcher, lanes, self, loads, False, problem.dtype, result)
            return
        rows, columns = (_rounded_up(n, size) for n, size in zip(sizes[1:3], self.fragment, strict=False))
        partial = problem.partial_sums(sizes.batches * rows * columns)
        launcher = sizes.described(launcher, problem.method)
        launcher(writing(partial).bind(1), sizes, problem.a, problem.b, self, loads, True, problem.dtype, result)
        padded = Layout.dense((problem.splits, sizes.batches, rows, columns))
        real = padded._replace(shape=(problem.splits, *sizes[:3]))
        problem.reduce_splits(partial, real.permuted((0, 2, 1, 3)) if sizes.is_interleaved else real)


@func
def _rounded_up(count: int, multiple: int) -> int:
    return (count + multiple - 1) // multiple * multiple


@func
def stage_tile(staged: Array[Any], start: int, shape: tuple[int, int], vectors: Any, run: int = LANES) -> None:
    (lines, width), count = shape, run // LANES
    for turn, (line, along) in enumerate(vector_positions(lines, width, run)):
        if is_in_tile(turn, line, lines, width, run):
            first = start // LANES + line * ((width + PADDING) // LANES) + along // LANES
            for n, vector in enumerate(vectors[turn * count : (turn + 1) * count]):
                staged.vectors(LANES)[first + n] = vector


@func
def read_fragment(kind: Any, staged: Array[Any], start: int, width: int, is_deep: bool, at: Any, is_b: bool) -> Any:
    """`at` is the outer position and the depth."""
    line, along = at if is_deep else at[::-1]
    return load_fragment(kind, staged, start + line * (width + PADDING) + along, width + PADDING, is_deep == is_b)


@func
def store_partial(out: Array[Any], sizes: Sizes, tile: Tile, sums: Array[Any], tiling: Tiling) -> None:
    """Straight to memory, which has room for whole fragments. The tile is the plane's own."""
    m, n, _ = tiling.fragment
    rows, columns = _rounded_up(sizes.rows, m), _rounded_up(sizes.columns, n)
    for i in unroll(range(sums.shape[0])):
        for j in unroll(range(sums.shape[1])):
            row, column = tile.top + i * m, tile.left + j * n
            if row < rows and column < columns:
                first = ((tile.split * sizes.batches + tile.batch) * rows + row) * columns + column
                store_fragment(sums[i, j], out, first, columns)


@func
def store_results(
    epilogue: Fused, sizes: Sizes, tile: Tile, sums: Array[Any], staged: Array[Any], tiling: Tiling
) -> None:
    """Which unit holds which element of a fragment is the driver's secret, so sums leave through shared memory.

    As many strips go at a time as it has room for. The loops are real, so that the epilogue is compiled once.
    """
    m, n, _ = tiling.fragment
    down, across = sums.shape
    fitting = tuple(count for count in range(1, down + 1) if down % count == 0 and count * tiling.strip <= len(staged))
    at_once = max(fitting)
    pitch, lanes, per_line = tiling.columns + PADDING, epilogue.lanes, tiling.columns // epilogue.lanes
    plane_row, plane_column = divmod(PLANE_POS, tiling.planes[1])
    for turn in range(down // at_once):
        for i in unroll(range(down)):
            if turn == i // at_once:
                for j in unroll(range(across)):
                    first = (plane_row * at_once + i % at_once) * m * pitch + (plane_column * across + j) * n
                    store_fragment(fragment_type("sum", staged.dtype, m, n)(sums[i, j]), staged, first, pitch)
        sync_cube()
        for number in range(UNIT_POS, tiling.planes[0] * at_once * m * per_line, CUBE_DIM):
            line, along = divmod(number, per_line)
            row = line // (at_once * m) * (down * m) + turn * (at_once * m) + line % (at_once * m)
            values = read_lanes(staged, lanes, line * (pitch // lanes) + along, staged.dtype)
            store(epilogue, sizes, 0, tile.batch, tile.top + row, tile.left + along * lanes, values)
        sync_cube()


@func
def store_slices(epilogue: Fused, sizes: Sizes, tile: Tile, sums: Array[Any], own: Any, tiling: Tiling) -> None:
    """`own` is the plane's slice, row and column."""
    (m, n, _), slice_sums = tiling.fragment, shared(f32, slice_sums_shape(tiling))
    pitch = slice_sums.shape[1]
    for i in unroll(range(sums.shape[0])):
        for j in unroll(range(sums.shape[1])):
            row = own[0] * tiling.rows + own[1] + i * m
            store_fragment(sums[i, j], slice_sums, row * pitch + own[2] + j * n, pitch)
    reduce_slices(epilogue, sizes, tile, slice_sums, tiling)


@kernel(checked=False)
def fragment_matmul(
    epilogue: Fused,
    sizes: Sizes,
    a: A,
    b: B,
    tiling: Const[Tiling],
    loads: Const[Loads],
    is_partial: Const[bool],
    half: Const[Any],
    result: Const[Any],
) -> None:
    m, n, k = tiling.fragment
    down, across, deep = tiling.block
    a_type, b_type = fragment_type("a", half, m, k), fragment_type("b", half, k, n)
    tile = own_tile(sizes, tiling)
    start, end = own_depths(sizes, tile.split)
    own_slice, plane = divmod(PLANE_POS, tiling.planes[0] * tiling.planes[1]) if tiling.slices > 1 else (0, PLANE_POS)
    own_row, own_column = plane // tiling.planes[1] * (down * m), plane % tiling.planes[1] * (across * n)
    a_shape = shared_tile_shape(a, tiling.rows, tiling.depth)
    b_shape = shared_tile_shape(b, tiling.columns, tiling.depth)
    b_start = a_shape[0] * (a_shape[1] + PADDING)
    staged = shared(half, max(b_start + b_shape[0] * (b_shape[1] + PADDING), tiling.strip))
    a_staged = staged, 0, a_shape[1], a.inner is Axis.DEPTH
    b_staged = staged, b_start, b_shape[1], b.inner is Axis.DEPTH
    a_share = own_share(a, tile.batch, tile.top, tiling.rows, tiling.depth, LANES)
    is_packed = loads is Loads.PACKED
    b_run = b.run if is_packed else LANES
    b_share = own_share(b, tile.batch, tile.left, tiling.columns, tiling.depth, b_run)
    sums = local(fragment_type("sum", f32, m, n), (down, across))

    a_next = fetch_share(a, a_share, start, end, LANES, half)
    fetched = prefetch_share(b, b_share, start, end, b_run, half, is_packed)
    b_next = unpacked_share(b, b_share, fetched, start, end, half) if is_packed else fetched
    stage_tile(staged, 0, a_shape, a_next)
    stage_tile(staged, b_start, b_shape, b_next, b_run)
    sync_cube()
    for first in range(start, end, tiling.depth):
        # Where all steps are whole, the last step fetches its own again, so that no load needs a condition.
        ahead = min(first + tiling.depth, end - tiling.depth) if loads is Loads.WHOLE else first + tiling.depth
        limit = None if loads is Loads.WHOLE else end
        a_next = fetch_share(a, a_share, ahead, limit, LANES, half)
        fetched = prefetch_share(b, b_share, ahead, limit, b_run, half, is_packed)
        for at in tuple((own_slice * deep + step) * k for step in range(deep)):
            b_fragments = tuple(read_fragment(b_type, *b_staged, (own_column + j * n, at), True) for j in range(across))
            for i in unroll(range(down)):
                a_fragment = read_fragment(a_type, *a_staged, (own_row + i * m, at), False)
                for j, b_fragment in enumerate(b_fragments):
                    sums[i, j] = mma(a_fragment, b_fragment, sums[i, j])
        b_next = unpacked_share(b, b_share, fetched, ahead, end, half) if is_packed else fetched
        sync_cube()
        stage_tile(staged, 0, a_shape, a_next)
        stage_tile(staged, b_start, b_shape, b_next, b_run)
        sync_cube()
    if tiling.slices > 1:
        store_slices(epilogue, sizes, tile, sums, (own_slice, own_row, own_column), tiling)
    elif is_partial:
        own = tile._replace(top=tile.top + own_row, left=tile.left + own_column)
        store_partial(epilogue.outs[0], sizes, own, sums, tiling)
    elif result is F16:
        store_results(epilogue, sizes, tile, sums, staged, tiling)
    else:
        store_results(epilogue, sizes, tile, sums, shared(f32, tiling.strip), tiling)
