"""Running totals. A long axis is cut into chunks, and a scan of their totals gives each chunk its start."""

from __future__ import annotations

from typing import Any

from cubepy.dsl.annotations import Array, Const, i32
from cubepy.dsl.function import func
from cubepy.dsl.intrinsics import index, unroll, vector
from cubepy.kernels.elementwise import contiguous
from cubepy.kernels.formula import Reduction
from cubepy.kernels.layout import View
from cubepy.runtime.arrays import Dense
from cubepy.runtime.launch.kernel import kernel

_SHORT_CHUNK = 16  # so that neighbouring units of one row stay close in memory
_LONG_CHUNK = 256
_MANY_COLUMNS = 1 << 14  # enough to keep a large GPU busy with long chunks


@func
def _load(x: Array[Any], position: int, lanes: int) -> Any:
    return (x.flat[position],) if lanes == 1 else x.vectors(lanes)[position // lanes]


@kernel(checked=False)
def total_chunks(totals: Array[Any], x: Array[Any], chunk: i32, how: Const[Reduction], lanes: Const[int]) -> None:
    block, part, column = index()
    _, length, columns = x.shape
    total = how.dtype(how.neutral)
    for row in range(part * chunk, part * chunk + chunk, lanes):
        for value in _load(x, (block * length + row) * columns + column, lanes):
            total = how.combine(total, how.dtype(value))
    totals[block, part, column] = total


@kernel(checked=False)
def scan_chunks(
    out: Array[Any], x: Array[Any], before: Any, chunk: i32, how: Const[Reduction], lanes: Const[int]
) -> None:
    """`before` holds the running total at the end of each chunk but the last, if there are several."""
    block, part, column = index()
    _, length, columns = x.shape
    total = how.dtype(how.neutral)
    if before is not None and part > 0:
        total = before[block, part - 1, column]
    for row in range(part * chunk, part * chunk + min(chunk, length - part * chunk), lanes):
        position = (block * length + row) * columns + column
        values = _load(x, position, lanes)
        running: Any = ()
        for k in unroll(range(lanes)):
            total = how.combine(total, how.dtype(values[k]))
            running = (*running, total)
        if lanes == 1:
            out.flat[position] = total
        else:
            out.vectors(lanes)[position // lanes] = vector(*running)


def _scan(x: Dense, how: Reduction) -> Dense:
    blocks, length, columns = x.shape
    out = Dense.empty(x.stream, x.dtype, x.shape)
    if 0 in x.shape:
        return out
    lanes = 4 if columns == 1 and length % 4 == 0 else 1
    chunk = _LONG_CHUNK if columns >= 32 and blocks * columns >= _MANY_COLUMNS else _SHORT_CHUNK
    parts, before = -(-length // chunk), None
    if parts > 1:
        totals = Dense.empty(x.stream, how.dtype, (blocks, parts - 1, columns))
        total_chunks.forall(*totals.shape)(totals, x, chunk, how, lanes)
        before = _scan(totals, how)
    scan_chunks.forall(blocks, parts, columns)(out, x, before, chunk, how, lanes)
    return out


def scan(view: View, how: Reduction) -> Dense:
    """Each element combined with those before it, along the middle one of three axes."""
    return _scan(contiguous(view).reshaped(*view.layout.shape), how)
