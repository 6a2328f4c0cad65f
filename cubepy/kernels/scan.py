"""Running totals. A long axis is cut into chunks, and a scan of their totals gives each chunk its start."""

from __future__ import annotations

from typing import Any

from cubepy.dsl.annotations import Array, Const, i32
from cubepy.dsl.intrinsics import index
from cubepy.kernels.elementwise import contiguous
from cubepy.kernels.formula import Reduction
from cubepy.kernels.heuristics.occupancy import limits_of
from cubepy.kernels.heuristics.reductions import scan_chunk_size
from cubepy.kernels.layout import View, read_lanes, store_lanes
from cubepy.runtime.arrays import Dense
from cubepy.runtime.launch.kernel import kernel
from cubepy.runtime.sizes.symbols import highest, maximum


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


def _scan(x: Dense, how: Reduction) -> Dense:
    blocks, length, columns = x.shape
    out = Dense.empty(x.stream, x.dtype, x.shape)
    if 0 in x.shape:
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
