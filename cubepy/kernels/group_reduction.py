"""A *team* is a power of two of neighbouring units that reduce one row together."""

from __future__ import annotations

from typing import Any

from cubepy.backends.driver import Limits
from cubepy.dsl.function import func
from cubepy.dsl.intrinsics import CUBE_DIM, UNIT_POS, shared, sync_cube

FAN_IN = 8  # values combined between barriers


def power_of_two_from(least: int) -> int:
    return 1 << (max(1, least) - 1).bit_length()


def largest_team(limits: Limits, most: int) -> int:
    return 1 << min(most, limits.max_units).bit_length() - 1


@func
def fold(values: Any, how: Any) -> Any:
    """Pairwise, for a power of two of values."""
    for half in tuple(len(values) >> level for level in range(1, 8) if len(values) >> level):
        values = tuple(how.combine(values[k], values[k + half]) for k in range(half))
    return values[0]


@func
def reduce_team(value: Any, team: int, how: Any) -> Any:
    """`value` combined over the team, for each of its units."""
    if team == 1:
        return value
    partial, widths = shared(how.dtype, CUBE_DIM), tuple(team // FAN_IN**k for k in range(4) if team > FAN_IN**k)
    partial[UNIT_POS] = value
    for width in widths[1:]:
        sync_cube()
        if UNIT_POS % team < width:
            partial[UNIT_POS] = fold(tuple(partial[UNIT_POS + k * width] for k in range(FAN_IN)), how)
    sync_cube()
    return fold(tuple(partial[UNIT_POS // team * team + k] for k in range(widths[-1])), how)
