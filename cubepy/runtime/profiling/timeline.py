"""Pairs the dispatches that a queue is given with the times that its driver measures."""

from __future__ import annotations

from typing import Any, NamedTuple

from cubepy.backends.driver import MAX_TIMED, Command, Driver
from cubepy.runtime.profiling.metadata import LaunchMetadata

_COPY = "(copy)"


class Dispatch(NamedTuple):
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


class Timeline:
    """Its queue's lock guards it."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._awaited: list[tuple[str, LaunchMetadata]] = []
        self._dispatches: list[Dispatch] = []
        self.readers = 0

    def record(self, program: Any, command: Command, note: LaunchMetadata) -> None:
        """Queue a command, with a clock on it. With no program it is a copy."""
        if program is not None and not hasattr(program, "shader"):  # NumPy ops, which add themselves one by one
            self._driver.record_all([command])
            return
        if len(self._awaited) == MAX_TIMED:
            self.dispatches()
        self._driver.record_timed(command)
        self._awaited.append(
            (_COPY, LaunchMetadata(bytes=2 * command.cubes)) if program is None else (program.shader.name, note)
        )

    def add(self, kernel: str, start: float, end: float, note: LaunchMetadata) -> None:
        """Work that the host did, timed by `time.perf_counter`."""
        self.dispatches().append(Dispatch(kernel, start, end - start, *note))

    def dispatches(self) -> list[Dispatch]:
        """All so far, once they have run."""
        if self._awaited:
            awaited, self._awaited = self._awaited, []
            # Ctrl-C can leave the driver with a span that nothing awaits.
            for (kernel, note), (start, end) in zip(awaited, self._driver.timings(), strict=False):
                self._dispatches.append(Dispatch(kernel, start, max(end - start, 0.0), *note))
        return self._dispatches
