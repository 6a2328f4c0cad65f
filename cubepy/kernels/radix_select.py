"""Finds the few elements of a tile that a stable sort would put first, without sorting the rest."""

from __future__ import annotations

from typing import Any

from cubepy.dsl.annotations import Array, Const, i32, u32
from cubepy.dsl.function import func
from cubepy.dsl.intrinsics import CUBE_DIM, UNIT_POS, atomic_add, shared, sync_cube
from cubepy.kernels.cube_scan import cube_scan
from cubepy.kernels.heuristics.reductions import KEYS_PER_UNIT, MOST_SELECTED
from cubepy.kernels.radix_sort import COUNTING, DIGITS, digit_of, own_places, own_tile, radix_key
from cubepy.runtime.launch.kernel import kernel


@func
def _threshold(keys: Any, real: int, wanted: int) -> Any:
    """The greatest of the `wanted` least keys, and how many of those equal it. A unit's first `real` keys count.

    Each round settles a byte, from the highest, by counting the keys that agree with the bytes so far.
    """
    histogram, running, found = shared(u32, DIGITS), cube_scan(DIGITS, COUNTING), shared(u32, 2)
    threshold, settled, ties = u32(0), u32(0), u32(wanted)
    for shift in range(24, -1, -8):
        for digit in own_places(DIGITS):
            histogram[digit] = 0
        sync_cube()
        for k, key in enumerate(keys):
            if k < real and key & settled == threshold:
                atomic_add(histogram, digit_of(key, shift), 1)
        sync_cube()
        for digit in own_places(DIGITS):
            running.put(digit, histogram[digit])
        running.run()
        for digit in own_places(DIGITS):
            if (lower := running.before(digit)) < ties <= lower + histogram[digit]:
                found[0], found[1] = u32(digit), lower
        sync_cube()
        threshold |= found[0] << u32(shift)
        settled |= u32(DIGITS - 1) << u32(shift)
        ties -= found[1]
    return threshold, i32(ties)


@kernel(checked=False)
def select_in_tiles(out: Any, x: Array[Any], origins: Array[i32] | None, tiles: i32, descending: Const[bool]) -> None:
    """`out` is `Runs`. A row's only tile sorts what it gives. Of several, each keeps the order, and so the ties'."""
    row, tile, start, length = own_tile(x, tiles)
    first, wanted, wide = UNIT_POS * KEYS_PER_UNIT, min(out.width, length), out.keys.dtype
    columns = tuple(start + min(first + k, length - 1) for k in range(KEYS_PER_UNIT))
    keys = tuple(radix_key(wide(x[row, column]), descending) for column in columns)
    threshold, ties = _threshold(keys, length - first, wanted)

    running = cube_scan(CUBE_DIM, COUNTING)  # of the lower keys, and in the upper half of the equal ones
    kinds = tuple(u32(key < threshold) | u32(key == threshold) << 16 for key in keys)
    running.put(UNIT_POS, sum(kind if first + k < length else u32(0) for k, kind in enumerate(kinds)))
    running.run()
    chosen_keys, chosen_columns = shared(u32, MOST_SELECTED), shared(i32, MOST_SELECTED)
    earlier = i32(running.before(UNIT_POS))
    for k, key in enumerate(keys):
        if first + k < length and (key < threshold or (key == threshold and earlier >> 16 < ties)):
            place = (earlier & 0xFFFF) + min(earlier >> 16, ties)
            chosen_keys[place], chosen_columns[place] = key, start + first + k
        earlier += i32(kinds[k])
    sync_cube()

    for own in range(UNIT_POS, wanted, CUBE_DIM):
        key, column, rank = chosen_keys[own], chosen_columns[own], own
        if tiles == 1:
            rank = 0
            for other in range(wanted):
                rank += int(chosen_keys[other] <= key if other < own else chosen_keys[other] < key)
        out.keys[row, tile * out.width + rank] = wide(x[row, column])
        out.origins[row, tile * out.width + rank] = column if origins is None else origins[row, column]
