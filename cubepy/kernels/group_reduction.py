"""Reductions within a *group*: a power of two of neighbouring units, which work on one row together."""

from __future__ import annotations

from typing import Any

from cubepy.dsl.function import func
from cubepy.dsl.intrinsics import CUBE_DIM, UNIT_POS, shared, sync_cube

FAN_IN = 8  # values combined between barriers


@func
def fold(values: Any, how: Any) -> Any:
    """Pairwise, for a power of two of values."""
    for half in tuple(len(values) >> level for level in range(1, 8) if len(values) >> level):
        values = tuple(how.combine(values[k], values[k + half]) for k in range(half))
    return values[0]


@func
def reduce_group(value: Any, group_size: int, how: Any) -> Any:
    """`value` combined over the group, for each of its units."""
    if group_size == 1:
        return value
    partial = shared(how.dtype, CUBE_DIM)
    widths = tuple(group_size // FAN_IN**k for k in range(4) if group_size > FAN_IN**k)
    partial[UNIT_POS] = value
    for width in widths[1:]:
        sync_cube()
        if UNIT_POS % group_size < width:
            partial[UNIT_POS] = fold(tuple(partial[UNIT_POS + k * width] for k in range(FAN_IN)), how)
    sync_cube()
    return fold(tuple(partial[UNIT_POS // group_size * group_size + k] for k in range(widths[-1])), how)
