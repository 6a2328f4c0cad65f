"""How much work fills a GPU, and how large a cube it takes."""

from __future__ import annotations

import math

from cubepy.backends.driver import Limits
from cubepy.runtime.arrays import Dense

_UNITS_PER_CORE = 2048


def limits_of(array: Dense) -> Limits:
    return array.stream.queue.limits


def usual_cube_size(array: Dense) -> int:
    return array.stream.queue.target.forall_units


def rounded_cores(limits: Limits) -> int:
    """To the nearest power of two, as the sizes that are compared with it tend to be."""
    return 1 << round(math.log2(limits.hardware.cores))


def resident_units(limits: Limits) -> int:
    """About as many as the GPU runs at once."""
    return rounded_cores(limits) * _UNITS_PER_CORE


def is_timed(limits: Limits) -> bool:
    """Whether the heuristics were timed with this GPU's compiler, or it stands in for one that they were."""
    return limits.hardware.vendor == "NVIDIA" or limits.hardware.family == "software"


def has_registers(limits: Limits, needed: int) -> bool:
    """Whether a unit can hold that many values. Mesa's compilers need nearly as many again for addresses and copies."""
    return is_timed(limits) or needed <= limits.hardware.registers // 2 + 8


def largest_group(limits: Limits, most: int) -> int:
    return 1 << min(most, limits.max_units).bit_length() - 1


def power_of_two_from(least: int) -> int:
    return 1 << (max(1, least) - 1).bit_length()
