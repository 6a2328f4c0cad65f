"""Stable sorts of rows, and binary search.

Long rows of up to 32 bits are sorted or selected from by radix. The rest take a merge sort, which drops early what
cannot be among the first `keep`.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from cubepy.dsl.annotations import Array, Const, i32
from cubepy.dsl.function import func
from cubepy.dsl.intrinsics import index
from cubepy.dsl.mathematics import isnan
from cubepy.dsl.types import I32, widened
from cubepy.kernels.elementwise import contiguous
from cubepy.kernels.heuristics import reductions as heuristics
from cubepy.kernels.heuristics.occupancy import limits_of
from cubepy.kernels.heuristics.reductions import FIRST_SORTED_RUN, MERGED_PER_UNIT
from cubepy.kernels.layout import View
from cubepy.kernels.radix_select import select_in_tiles
from cubepy.kernels.radix_sort import radix_sort
from cubepy.runtime.arrays import Dense
from cubepy.runtime.launch.kernel import kernel
from cubepy.runtime.sizes.symbols import highest, minimum


class Runs(NamedTuple):
    """Rows of sorted runs. Each has `width` items, except that a row's last may have fewer."""

    keys: Array[Any]
    origins: Array[i32]
    width: i32


@func
def precedes(a: Any, b: Any, descending: bool) -> Any:
    """Strictly. NaN is greater than every number."""
    low, high = (b, a) if descending else (a, b)
    return (low < high) | (isnan(high) & (not isnan(low))) if a.dtype.is_float else low < high


@kernel(checked=False)
def rank_runs(out: Runs, x: Array[Any], descending: Const[bool]) -> None:
    """Each element finds its place in its run by counting those that go before it."""
    row, origin = index()
    run, key, rank = origin // FIRST_SORTED_RUN, out.keys.dtype(x[row, origin]), 0
    start = run * FIRST_SORTED_RUN
    for other in range(start, start + min(FIRST_SORTED_RUN, x.shape[1] - start)):
        rival = out.keys.dtype(x[row, other])
        rank += int(not precedes(key, rival, descending) if other < origin else precedes(rival, key, descending))
    if rank < out.width:
        out.keys[row, run * out.width + rank] = key
        out.origins[row, run * out.width + rank] = origin


@kernel(checked=False)
def merge_runs(out: Runs, runs: Runs, descending: Const[bool]) -> None:
    """Each unit searches for where its share of a merged pair starts in both runs, and merges from there."""
    row, pair, share = index()
    keys, length, done = runs.keys, runs.keys.shape[1], share * MERGED_PER_UNIT
    start = 2 * pair * runs.width
    middle = start + min(runs.width, length - start)
    end = middle + min(runs.width, length - middle)
    low, high = max(0, done - (end - middle)), min(done, middle - start)
    while low < high:
        taken = low + (high - low) // 2
        if precedes(keys[row, middle + done - taken - 1], keys[row, start + taken], descending):
            high = taken
        else:
            low = taken + 1
    left, right = start + low, middle + done - low
    for place in range(done, min(done + MERGED_PER_UNIT, end - start, out.width)):
        from_right = left == middle or (right < end and precedes(keys[row, right], keys[row, left], descending))
        source = right if from_right else left
        out.keys[row, pair * out.width + place] = keys[row, source]
        out.origins[row, pair * out.width + place] = runs.origins[row, source]
        left, right = left + int(not from_right), right + int(from_right)


def _room_for_runs(x: Dense, length: int, span: int, keep: int) -> Any:
    """For the first `keep` of every `span` of `length` items."""
    width = minimum(span, keep)
    shape = (x.shape[0], minimum(length, length // span * width + minimum(length % span, width)))
    keys, origins = Dense.empty(x.stream, widened(x.dtype), shape), Dense.empty(x.stream, I32, shape)
    return Runs(keys, origins, width)  # type: ignore[arg-type]


def sort(view: View, keep: int, descending: bool) -> tuple[Dense, ...]:
    """The first `keep` elements of each sorted row, widened, and where they come from."""
    rows, length = view.layout.shape
    if not rows * keep:
        return tuple(Dense.empty(view.data.stream, dtype, (rows, keep)) for dtype in (widened(view.data.dtype), I32))
    x = contiguous(view).reshaped(rows, length)
    if x.dtype.size <= 4:
        if highest(length) >= heuristics.SHORTEST_RADIX_SELECT and highest(keep) <= heuristics.MOST_SELECTED:
            return _selected(x, keep, descending)
        if highest(length) >= heuristics.SHORTEST_RADIX_SORT:
            return radix_sort(x, keep, descending)
    return _merge_sort(x, keep, descending)


def _selected(x: Dense, keep: int, descending: bool) -> tuple[Dense, ...]:
    """Each pass keeps the first of each tile, until there is only one tile."""
    units, origins = heuristics.radix_cube_size(limits_of(x)), None
    span, longest = units * heuristics.KEYS_PER_UNIT, highest(x.shape[1])
    while True:
        rows, length = x.shape
        runs, tiles = _room_for_runs(x, length, span, keep), -(-length // span)
        select_in_tiles[rows * tiles * minimum(keep, 1), units](runs, x, origins, tiles, descending)
        if longest <= span:
            return runs.keys, runs.origins
        x, origins, longest = runs.keys, runs.origins, -(-longest // span) * highest(keep)


def _merge_sort(x: Dense, keep: int, descending: bool) -> tuple[Dense, ...]:
    rows, length = x.shape
    runs = _room_for_runs(x, length, FIRST_SORTED_RUN, keep)
    rank_runs.forall(rows, length)(runs, x, descending)
    for _ in range((-(-highest(length) // FIRST_SORTED_RUN) - 1).bit_length()):  # until one run is left
        length = runs.keys.shape[1]
        merged = _room_for_runs(x, length, 2 * runs.width, keep)
        pairs, shares = -(-length // (2 * runs.width)), -(-merged.width // MERGED_PER_UNIT)
        merge_runs.forall(rows, pairs, shares)(merged, runs, descending)
        runs = merged
    return runs.keys, runs.origins


@kernel(checked=False)
def bisect(out: Array[i32], ordered: Array[Any], values: Array[Any], after_equals: Const[bool]) -> None:
    value, low, high = values[index()], 0, len(ordered)
    while low < high:
        middle = low + (high - low) // 2
        found = ordered[middle]
        if not precedes(value, found, False) if after_equals else precedes(found, value, False):
            low = middle + 1
        else:
            high = middle
    out[index()] = low


def searchsorted(ordered: View, values: View, after_equals: bool) -> Dense:
    wanted = contiguous(values)
    out = Dense.empty(wanted.stream, I32, wanted.shape)
    bisect.forall(*out.shape)(out, contiguous(ordered), wanted, after_equals)
    return out
