"""The groups and splits of matmuls without tiles, and when a GEMV computes its own row."""

from __future__ import annotations

from cubepy.backends.driver import Limits
from cubepy.kernels.heuristics.occupancy import largest_group, power_of_two_from, resident_units

MAX_ROWS = 4  # or columns, up to which a tile would be nearly empty
FUSED_GROUP_SIZE = 32
_SHORTEST_SPLIT = 16  # loads for each unit
_FUSED_DEPTHS = range(128, 4096 + 1)


def group_size(columns: int, loads: int, limits: Limits) -> int:
    """A small group wastes the least on adding up, and a large one keeps the GPU busy with few columns."""
    if loads <= 32:
        return 8
    if loads <= 128 and columns * 16 >= resident_units(limits):
        return 16
    return 128 if loads >= 512 and columns * 128 <= 2 * resident_units(limits) else 32


def split_counts(units: int, loads: int, limits: Limits) -> list[int]:
    """The likeliest first. Split-K costs a second kernel, so it is for long sums that leave the GPU idle."""
    idle = resident_units(limits) // max(1, units)
    wanted = min(idle, loads // _SHORTEST_SPLIT) if loads > 2 * _SHORTEST_SPLIT else 1
    return list(dict.fromkeys(max(1, count) for count in (wanted, wanted // 4, wanted * 2, 1)))


def is_worth_fusing(depth: int, columns: int, limits: Limits) -> bool:
    """Once the cubes do not all run at once, to compute the row in each costs more than it saves."""
    return depth in _FUSED_DEPTHS and 1 < columns <= resident_units(limits) // FUSED_GROUP_SIZE


def fused_cube_size(limits: Limits) -> int:
    return largest_group(limits, 256)


def overflow_check_group_size(elements: int, depth: int, cube_size: int, limits: Limits) -> int:
    """Each unit should have at least 64 terms to add."""
    return power_of_two_from(min(cube_size, resident_units(limits) // elements, depth // 64))
