"""Pairs the dispatches that a queue is given with the times that its driver measures."""

from __future__ import annotations

from typing import NamedTuple

from cubepy.backends.driver import MAX_TIMED, Command, Driver
from cubepy.runtime.profiling.metadata import LaunchMetadata
from cubepy.runtime.program import COPY, Program

_COPY = "(copy)"


class TimedDispatch(NamedTuple):
    """One run of a kernel. Times are in seconds, and `flops` is 0 where it is not known."""

    kernel: str
    start: float
    time: float
    flops: int
    bytes: int
    detail: str
    ops: str
    line: str

    @property
    def is_copy(self) -> bool:
        return self.kernel == _COPY


def _timed(kernel: str, start: float, end: float, metadata: LaunchMetadata) -> TimedDispatch:
    flops, size, detail, ops, line, sizes = metadata
    return TimedDispatch(kernel, start, max(end - start, 0.0), flops, size, detail.format(*sizes), ops, line)


class Timeline:
    """Its queue's lock guards it."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._awaited: list[tuple[str, LaunchMetadata]] = []
        self._dispatches: list[TimedDispatch] = []
        self.readers = 0

    def record(self, program: Program, command: Command, metadata: LaunchMetadata) -> None:
        """Queue a command, with a clock on it."""
        if program.times_itself:
            self._driver.record_all([command])
            return
        if len(self._awaited) == MAX_TIMED:
            self.dispatches()
        self._driver.record_timed(command)
        self._awaited.append(
            (_COPY, LaunchMetadata(bytes=2 * command.cubes)) if program is COPY else (program.shader.name, metadata)
        )

    def add(self, kernel: str, start: float, end: float, metadata: LaunchMetadata) -> None:
        """Work that the host did, timed by `time.perf_counter`."""
        self.dispatches().append(_timed(kernel, start, end, metadata))

    def dispatches(self) -> list[TimedDispatch]:
        """All so far, once they have run."""
        if self._awaited:
            awaited, self._awaited = self._awaited, []
            # Ctrl-C can leave the driver with a span that nothing awaits.
            for (kernel, metadata), (start, end) in zip(awaited, self._driver.timings(), strict=False):
                self._dispatches.append(_timed(kernel, start, end, metadata))
        return self._dispatches
