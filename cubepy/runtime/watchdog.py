"""Estimates how long work takes, so that no submission outlasts a watchdog. That of Windows allows 2 s."""

from __future__ import annotations

from cubepy.backends.driver import Hardware
from cubepy.runtime.profiling.metadata import LaunchMetadata
from cubepy.runtime.sizes.symbols import highest

MAX_SECONDS = 0.2  # of a submission, which leaves the estimate room to be wrong
_CORE_FLOPS = 50e9  # in a second: what a core of a small GPU reaches in a product
_CUBE_BYTES = 4096  # taken as the traffic of each cube of a launch that has no metadata


class Pace:
    """The seconds that a GPU needs for a flop, a byte and a cube."""

    def __init__(self, hardware: Hardware) -> None:
        self.flop, self.byte = 1 / (hardware.cores * _CORE_FLOPS), 1e-9 / hardware.bandwidth
        self.cube, self._cores = _CUBE_BYTES * self.byte, hardware.cores

    def seconds(self, work: LaunchMetadata) -> float:
        return work.flops * self.flop + work.bytes * self.byte

    def cubes_at_once(self, work: LaunchMetadata, cubes: int) -> int:
        """How many of a launch's cubes fit a submission. To leave a core without one would save no time."""
        if (seconds := highest(work.flops) * self.flop + highest(work.bytes) * self.byte) <= MAX_SECONDS:
            return cubes
        return max(1, int(cubes * MAX_SECONDS / seconds) // self._cores) * self._cores
