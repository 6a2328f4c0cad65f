"""How an axis is shared among units: in reductions, in fused kernels over rows, in scans and in sorts."""

from __future__ import annotations

from cubepy.backends.driver import Limits
from cubepy.kernels.heuristics.occupancy import largest_group, power_of_two_from, resident_units, rounded_cores

MAX_STEPS, _MIN_STEPS = 64, 8  # loads for each unit of a reduction
_COLUMN_GROUP, _WIDE_COLUMN_GROUP, _LARGE_CUBE = 8, 32, 1024
_SHORT_FORMULA = 6  # steps

_MAX_ROW_GROUP = 512
_USUAL_HELD, _MAX_HELD = 16, 32  # elements in each unit's registers
_SLOW_ROW, _LONG_ROW = 1024, 8192

_SHORT_CHUNK, _LONG_CHUNK = 16, 256
SHORTEST_TILED_SCAN = 512
FIRST_SORTED_RUN, MERGED_PER_UNIT = 32, 8
# A radix sort takes as many passes as merging does at 256 elements, but rows should fill its tiles.
SHORTEST_RADIX_SORT, SHORTEST_RADIX_SELECT = 8192, 1024
FEW_SORTED_TILES = 40  # whose counts each cube adds up itself, sooner than a scan's three kernels would
KEYS_PER_UNIT, MOST_SELECTED = 16, 512  # a quarter of the smallest tile, so that each pass leaves far fewer


def reduction_splits(steps: int, units: int, limits: Limits) -> int:
    """For work that would take each of `units` units `steps` steps."""
    if steps <= MAX_STEPS:
        return 1
    return -(-steps // min(MAX_STEPS, max(_MIN_STEPS, steps * units // resident_units(limits))))


def row_cube_size(rows: int, steps: int, usual: int, limits: Limits) -> int:
    """The time of a few unsplit rows is that of waiting for each load, so they get the largest cube."""
    is_waiting = _MIN_STEPS < steps <= MAX_STEPS and 4 * rows <= rounded_cores(limits)
    return largest_group(limits, _LARGE_CUBE) if is_waiting else usual


def column_group_size(length: int, tasks: int, limits: Limits) -> int:
    """A few long columns leave the GPU idle, so more units share each."""
    if length > MAX_STEPS and tasks * _WIDE_COLUMN_GROUP <= resident_units(limits) // 32:
        return _WIDE_COLUMN_GROUP
    return _COLUMN_GROUP if length >= _COLUMN_GROUP else 1


def loads_in_flight(length: int, formula_steps: int) -> int:
    """Several, if that does not mean compiling a long formula several times."""
    return 4 if length > MAX_STEPS and formula_steps <= _SHORT_FORMULA else 1


def longest_row(limits: Limits) -> int:
    """That a group can hold in its registers."""
    return _MAX_HELD * largest_group(limits, _MAX_ROW_GROUP)


def are_few_long_rows(rows: int, length: int, limits: Limits) -> bool:
    """Their time is that of one unit's instructions and waits, since they leave most cores idle."""
    return length >= _SLOW_ROW and 4 * rows <= rounded_cores(limits)


def fused_row_group_size(length: int, lanes: int, are_few: bool, limits: Limits) -> int:
    """Short rows get a unit for each vector, and only some sizes, so that there are fewer kernels to compile."""
    vectors = length // lanes
    if are_few:
        return min(largest_group(limits, _LARGE_CUBE), power_of_two_from(vectors))
    turns = 1 if vectors <= 128 else (_USUAL_HELD if length < _LONG_ROW else _MAX_HELD) // lanes
    wanted = min(largest_group(limits, _MAX_ROW_GROUP), power_of_two_from(-(-vectors // turns)))
    return next((size for size in (2, 8, 32, 128) if size >= wanted), wanted)


def radix_cube_size(limits: Limits) -> int:
    """Large tiles write longer runs of each digit. A unit takes some 110 bytes of shared memory."""
    return 256 if limits.max_units >= 256 and limits.max_shared_bytes >= 32 << 10 else 128


def scan_turns(vectors: int, units: int) -> int:
    """The vectors that each unit of a tile loads, for a row of that many."""
    return 4 if vectors > units else 1


def scan_chunk_size(blocks: int, columns: int, limits: Limits) -> int:
    """Short chunks keep the units of one row close in memory. Long ones need many columns to fill the GPU."""
    return _LONG_CHUNK if columns >= 32 and 16 * blocks * columns >= resident_units(limits) else _SHORT_CHUNK
