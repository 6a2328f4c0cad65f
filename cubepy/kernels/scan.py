"""Running totals. A long axis is cut into parts, and a scan of their totals gives each part its start.

So memory is read twice and written once, and no cube waits for another. A part of a long row is a *tile*, which a cube
reads in vectors. Any other is a *chunk*, which one unit goes along.
"""

from __future__ import annotations

from typing import Any

from cubepy.dsl.annotations import Array, Const, i32
from cubepy.dsl.function import func
from cubepy.dsl.intrinsics import CUBE_DIM, CUBE_POS, UNIT_POS, index
from cubepy.kernels.cube_scan import cube_scan
from cubepy.kernels.elementwise import contiguous
from cubepy.kernels.formula import Reduction
from cubepy.kernels.heuristics.occupancy import limits_of, usual_cube_size
from cubepy.kernels.heuristics.reductions import SHORTEST_TILED_SCAN, scan_chunk_size, scan_turns
from cubepy.kernels.layout import View, read_lanes, store_lanes
from cubepy.runtime.arrays import Dense
from cubepy.runtime.launch.kernel import kernel
from cubepy.runtime.sizes.symbols import highest, maximum

_FEW_TOTALS = 17  # from which chunks would take three dispatches, and a tile takes one


@kernel(checked=False)
def total_chunks(totals: Array[Any], x: Array[Any], chunk_size: i32, how: Const[Reduction], lanes: Const[int]) -> None:
    block, chunk, column = index()
    _, length, columns = x.shape
    total = how.dtype(how.neutral)
    for row in range(chunk * chunk_size, chunk * chunk_size + chunk_size, lanes):
        for value in read_lanes(x.flat, lanes, ((block * length + row) * columns + column) // lanes, how.dtype):
            total = how.combine(total, value)
    totals[block, chunk, column] = total


@kernel(checked=False)
def scan_chunks(
    out: Array[Any], x: Array[Any], before: Any, chunk_size: i32, how: Const[Reduction], lanes: Const[int]
) -> None:
    """`before` holds the running total at the end of each chunk but the last, if there are several."""
    block, chunk, column = index()
    _, length, columns = x.shape
    total = how.dtype(how.neutral)
    if before is not None and chunk > 0:
        total = before[block, chunk - 1, column]
    for row in range(chunk * chunk_size, chunk * chunk_size + min(chunk_size, length - chunk * chunk_size), lanes):
        number = ((block * length + row) * columns + column) // lanes
        running: Any = ()
        for value in read_lanes(x.flat, lanes, number, how.dtype):
            total = how.combine(total, value)
            running = (*running, total)
        store_lanes(out.flat, number, running)


@func
def _running(values: Any, how: Any) -> Any:
    totals = values[:1]
    for value in values[1:]:
        totals = (*totals, how.combine(totals[-1], value))
    return totals


@kernel(checked=False)
def scan_tiles(
    out: Array[Any],
    x: Array[Any],
    before: Any,
    tiles: i32,
    how: Const[Reduction],
    shape: Const[tuple[int, int]],
    gives_totals: Const[bool],
) -> None:
    """A unit loads some vectors of some lanes, which are the `shape`. It writes running totals, or only the tile's."""
    (row, tile), (turns, lanes) = divmod(CUBE_POS, tiles), shape
    vectors, skipped = (x.shape[1] - 1) // lanes + 1, tile * turns * CUBE_DIM
    first, left = row * vectors + skipped, vectors - skipped
    places = tuple(turn * CUBE_DIM + UNIT_POS for turn in range(turns))
    # What is read in place of vectors past the end comes after all that is written.
    loaded = tuple(read_lanes(x.flat, lanes, first + min(place, left - 1), how.dtype) for place in places)
    within, scanned = tuple(_running(values, how) for values in loaded), cube_scan(turns * CUBE_DIM, how)
    for place, totals in zip(places, within, strict=True):
        scanned.put(place, totals[-1])
    scanned.run()
    if gives_totals:
        if UNIT_POS == 0:
            out.flat[CUBE_POS] = scanned.total()
        return
    for place, totals in zip(places, within, strict=True):
        start = scanned.before(place)
        if before is not None and tile > 0:
            start = how.combine(before[row, tile - 1, 0], start)
        if place < left:
            store_lanes(out.flat, first + place, tuple(how.combine(start, total) for total in totals))


def _scan_rows(out: Dense, x: Dense, how: Reduction) -> None:
    (rows, length, _), units = x.shape, usual_cube_size(x)
    lanes = 4 if length % 4 == 0 or rows == 1 else 1
    turns = scan_turns(highest(length) // lanes, units)
    tiles, before = -(-length // (units * turns * lanes)), None
    if highest(tiles) > 1:
        totals = Dense.empty(x.stream, how.dtype, (rows, whole := maximum(0, tiles - 1), 1))
        scan_tiles[rows * whole, units](totals, x, None, whole, how, (turns, lanes), True)
        before = _scan(totals, how, _FEW_TOTALS)
    scan_tiles[rows * tiles, units](out, x, before, tiles, how, (turns, lanes), False)


def _scan(x: Dense, how: Reduction, shortest_tiled: int = SHORTEST_TILED_SCAN) -> Dense:
    blocks, length, columns = x.shape
    out = Dense.empty(x.stream, x.dtype, x.shape)
    if 0 in x.shape:
        return out
    if columns == 1 and highest(length) >= shortest_tiled:
        _scan_rows(out, x, how)
        return out
    lanes = 4 if columns == 1 and length % 4 == 0 else 1
    chunk_size = scan_chunk_size(highest(blocks), highest(columns), limits_of(x))
    chunks, before = -(-length // chunk_size), None
    if highest(chunks) > 1:
        totals = Dense.empty(x.stream, how.dtype, (blocks, maximum(0, chunks - 1), columns))
        total_chunks.forall(*totals.shape)(totals, x, chunk_size, how, lanes)
        before = _scan(totals, how)
    scan_chunks.forall(blocks, chunks, columns)(out, x, before, chunk_size, how, lanes)
    return out


def scan(view: View, how: Reduction) -> Dense:
    """Each element combined with those before it, along the middle one of three axes."""
    return _scan(contiguous(view).reshaped(*view.layout.shape), how)
