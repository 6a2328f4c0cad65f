"""A stable sort of long rows of up to 32 bits, a byte at a time from the lowest.

For each byte, cubes count the digits in their tiles, and a scan of those counts tells each where its keys go. So no
cube waits for another. A cube sorts its tile before it writes, so that equal digits are written together.
"""

from __future__ import annotations

from typing import Any

from cubepy.dsl.annotations import Array, Const, i32, u32
from cubepy.dsl.function import func
from cubepy.dsl.intrinsics import CUBE_DIM, CUBE_POS, UNIT_POS, atomic_add, shared, sync_cube
from cubepy.dsl.mathematics import bitcast
from cubepy.dsl.types import BF16, F16, I32, U32, widened
from cubepy.kernels.cube_scan import cube_scan, padded
from cubepy.kernels.formula import summing
from cubepy.kernels.heuristics.occupancy import limits_of
from cubepy.kernels.heuristics.reductions import FEW_SORTED_TILES, KEYS_PER_UNIT, radix_cube_size
from cubepy.kernels.layout import Layout, View
from cubepy.kernels.scan import scan
from cubepy.runtime.arrays import Dense
from cubepy.runtime.launch.kernel import kernel
from cubepy.runtime.sizes.symbols import highest

DIGITS = 256
COUNTING, _SUM = summing(U32), summing(I32)
_SIGN, _INFINITY, _LAST_KEY = 0x80000000, 0x7F800000, 0xFFFFFFFF
_ZERO_BITS = {F16: 8, BF16: 16}  # whole bytes at the end of a half that has been widened


@func
def radix_key(value: Any, descending: bool) -> Any:
    """A u32 with the order of a 32-bit value. Zeros are equal, and so are NaNs, which are the greatest."""
    key = bitcast(value, u32)
    if value.dtype.is_float:
        size = key & (_SIGN - 1)
        key = u32(_LAST_KEY) if size > _INFINITY else ~key if key > _SIGN else size | _SIGN
    elif value.dtype.is_signed:
        key ^= _SIGN
    return ~key if descending else key


@func
def digit_of(key: Any, shift: int) -> int:
    return i32(key >> u32(shift)) & (DIGITS - 1)


@func
def own_places(count: int) -> Any:
    """A unit's share of `count` places, with neighbours for its neighbours."""
    return tuple(turn * CUBE_DIM + UNIT_POS for turn in range(count // CUBE_DIM))


@func
def own_tile(x: Array[Any], tiles: int) -> Any:
    """This cube's row and tile, the tile's start, and its length."""
    row, tile = divmod(CUBE_POS, tiles)
    start = tile * CUBE_DIM * KEYS_PER_UNIT
    return row, tile, start, min(CUBE_DIM * KEYS_PER_UNIT, x.shape[1] - start)


@kernel(checked=False)
def count_digits(counts: Array[i32], x: Array[Any], shift: i32, wide: Const[Any], descending: Const[bool]) -> None:
    row, tile, start, length = own_tile(x, counts.shape[2])
    places, histogram = own_places(CUBE_DIM * KEYS_PER_UNIT), shared(i32, DIGITS)
    values = tuple(wide(x[row, start + min(place, length - 1)]) for place in places)
    for digit in own_places(DIGITS):
        histogram[digit] = 0
    sync_cube()
    for place, value in zip(places, values, strict=True):
        if place < length:
            atomic_add(histogram, digit_of(radix_key(value, descending), shift), 1)
    sync_cube()
    for digit in own_places(DIGITS):
        counts[row, digit, tile] = histogram[digit]


@func
def sort_tile(words: Array[u32]) -> None:
    """By bits 16 to 23, four at a time. Each unit counts its own words' digits, with two counts in each item."""
    counters, first = cube_scan(8 * CUBE_DIM, COUNTING), UNIT_POS * KEYS_PER_UNIT
    for shift in range(16, 24, 4):
        for number in own_places(8 * CUBE_DIM):
            counters.put(number, u32(0))
        ranked: Any = ()
        for word in tuple(words[padded(first + k)] for k in range(KEYS_PER_UNIT)):
            number, half = _counter(word, shift)
            counts = counters.get(number)
            counters.put(number, counts + (u32(1) << half))
            ranked = (*ranked, word | counts >> half << 24)
        counters.run()
        lower_digits = counters.total() << 16  # which go before all that the upper halves count
        for word in ranked:
            number, half = _counter(word, shift)
            earlier = (counters.before(number) + lower_digits) >> half & 0xFFFF
            words[padded(i32(earlier + (word >> 24)))] = word & 0xFFFFFF
        sync_cube()


@func
def _counter(word: Any, shift: int) -> Any:
    """The item in which this unit counts the word's digit, and the count's first bit."""
    digit = word >> u32(shift)
    return i32(digit & 7) * CUBE_DIM + UNIT_POS, (digit & 8) << 1


@func
def _moved(out: Array[Any], row: int, given: Any, stage: Array[u32], sources: Any, targets: Any) -> None:
    """Through shared memory, since a unit writes other items than it has read."""
    for place, item in zip(own_places(CUBE_DIM * KEYS_PER_UNIT), given, strict=True):
        stage[place] = bitcast(item, u32)
    sync_cube()
    for source, target in zip(sources, targets, strict=True):
        if target < out.shape[1]:
            out[row, target] = bitcast(stage[source], out.dtype)


@func
def find_ends(ends: Array[i32], counts: Array[i32], row: int, tile: int, most_tiles: int) -> None:
    """For one tile, what a scan of all the counts would give."""
    digits, tiles = cube_scan(DIGITS, _SUM), counts.shape[2]
    for digit in own_places(DIGITS):
        found = tuple(counts[row, digit, n] if n < tiles else 0 for n in range(most_tiles))
        digits.put(digit, sum(found))
        ends[digit] = sum(count if n <= tile else 0 for n, count in enumerate(found))
    digits.run()
    for digit in own_places(DIGITS):
        ends[digit] += digits.before(digit)


@kernel(checked=False)
def distribute(
    out: tuple[Array[Any], Array[i32]],
    x: Array[Any],
    origins: Array[i32] | None,
    ends: Array[i32],
    shift: i32,
    descending: Const[bool],
    most_tiles: Const[int],
) -> None:
    """`ends` has where each tile's keys of each digit end, or with `most_tiles` only their counts.

    What lands beyond the rows of `out` is dropped.
    """
    row, tile, start, length = own_tile(x, ends.shape[2])
    places, wide = own_places(CUBE_DIM * KEYS_PER_UNIT), out[0].dtype
    words, offsets = shared(u32, padded(CUBE_DIM * KEYS_PER_UNIT)), shared(i32, DIGITS)
    columns = tuple(start + min(place, length - 1) for place in places)
    digits = tuple(digit_of(radix_key(wide(x[row, column]), descending), shift) for column in columns)
    for place, digit in zip(places, digits, strict=True):  # a word has both, and those past the end stay last
        words[padded(place)] = u32((digit if place < length else DIGITS - 1) << 16 | place)
    if most_tiles:
        find_ends(offsets, ends, row, tile, most_tiles)
    else:
        for digit in own_places(DIGITS):
            offsets[digit] = ends[row, digit, tile]
    sync_cube()
    sort_tile(words)
    ordered = tuple(i32(words[padded(place)]) for place in places)
    for place, word in zip(places, ordered, strict=True):
        if place == length - 1 or (place < length and i32(words[padded(place + 1)]) >> 16 != word >> 16):
            offsets[word >> 16] -= place + 1
    sync_cube()
    sources = tuple(word & 0xFFFF for word in ordered)
    pairs = tuple(zip(places, ordered, strict=True))
    targets = tuple(offsets[word >> 16] + place if place < length else x.shape[1] for place, word in pairs)
    _moved(out[0], row, tuple(wide(x[row, column]) for column in columns), words, sources, targets)
    sync_cube()
    given = columns if origins is None else tuple(origins[row, column] for column in columns)
    _moved(out[1], row, given, words, sources, targets)


def radix_sort(x: Dense, keep: int, descending: bool) -> tuple[Dense, Dense]:
    """The first `keep` elements of each sorted row, widened, and where they come from."""
    (rows, length), wide, units = x.shape, widened(x.dtype), radix_cube_size(limits_of(x))
    tiles, shifts = -(-length // (units * KEYS_PER_UNIT)), range(_ZERO_BITS.get(x.dtype, 0), 32, 8)
    most_tiles = FEW_SORTED_TILES if highest(tiles) <= FEW_SORTED_TILES else 0
    origins: Any = None
    for shift in shifts:
        counts = Dense.empty(x.stream, I32, (rows, DIGITS, tiles))
        count_digits[rows * tiles, units](counts, x, shift, wide, descending)
        listed = View(counts, Layout.dense((rows, DIGITS * tiles, 1)))
        ends = counts if most_tiles else scan(listed, _SUM).reshaped(*counts.shape)
        shape = (rows, keep if shift == shifts[-1] else length)
        out = Dense.empty(x.stream, wide, shape), Dense.empty(x.stream, I32, shape)
        distribute[rows * tiles, units](out, x, origins, ends, shift, descending, most_tiles)
        x, origins = out
    return x, origins
