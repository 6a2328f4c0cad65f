"""Where launches go: to a device, or into a plan."""

from __future__ import annotations

import abc
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from cubepy.backends.driver import Limits
from cubepy.dsl.target import Target
from cubepy.dsl.types import HostArray
from cubepy.errors import DeviceError, OutOfMemoryError
from cubepy.runtime.compiling import Specialisation
from cubepy.runtime.faults.taints import Taint
from cubepy.runtime.program import COPY, Program
from cubepy.runtime.replay.capture import Capture, capturing
from cubepy.runtime.sizes.symbols import highest
from cubepy.runtime.watchdog import Pace


class Stream(abc.ABC):
    queue: Destination  # that the launches are compiled for

    @abc.abstractmethod
    def allocate(self, size: int) -> Any: ...

    @abc.abstractmethod
    def dispatch(self, program: Program, buffers: Sequence[Any], scalars: list[Any], cubes: Any) -> Taint | None:
        """`cubes` is their number, or a raw kernel's `RawLaunch`. Returns the launch's own taint."""


class Destination(Stream):
    """What kernels are chosen and compiled for. It is only a description, so all that it is given goes to the current
    capture. Export plans against one, and a `Queue` adds a device that can run the work.
    """

    runs_numpy = False  # whether tensor ops take their NumPy form
    fuses = True
    faults_anywhere = False  # whether any kernel of the library may report, and not only those that check something
    audits = False  # whether unchecked kernels report their strays too

    def __init__(self, label: str, identity: str, target: Target, limits: Limits) -> None:
        self.queue, self.label, self.identity = self, label, identity
        self.target, self.limits, self.pace = target, limits, Pace(limits.hardware)
        self.lock = threading.RLock()

    @abc.abstractmethod
    def program(self, kernel: Specialisation) -> Program: ...

    def allocate(self, size: int) -> Any:
        if (most := highest(size)) > (limit := self.limits.max_array_bytes):
            problem = f"an array of {most:,} bytes is larger than the {limit:,} that {self.label} allows for one"
            why = (
                f". Memory is planned for the upper bounds of the dims, and this is `{size}` bytes: lower their `max`."
            )
            raise OutOfMemoryError(problem + why * (most is not size))
        return _capture().allocate(self, size)

    def upload(self, data: HostArray) -> Any:
        return _capture().constant(self, np.frombuffer(data.tobytes(), np.uint8))

    def dispatch(self, program: Program, buffers: Sequence[Any], scalars: list[Any], cubes: Any) -> Taint | None:
        return _capture().dispatch(self, program, buffers, scalars, cubes)

    def copy(self, source: Any, destination: Any, size: int) -> None:
        if size:
            self.dispatch(COPY, (source, destination), [], size)

    def duplicate(self, source: Any) -> Any:
        buffer = self.allocate(source.size)
        self.copy(source, buffer, source.size)
        buffer.taint = source.taint
        return buffer

    def finish(self, reads: Sequence[tuple[Any, HostArray]] = ()) -> None:
        _capture().refuse_reading()

    def submit_soon(self) -> None:
        """A plan is submitted when it runs."""


def _capture() -> Capture:
    if (capture := capturing.get()) is None:
        raise DeviceError("this tensor was made while a model was being exported, and has no value")
    return capture
