"""The protocol that each kind of device implements. The runtime does everything else."""

from __future__ import annotations

import abc
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from cubepy.backends.raw import RawLaunch, RawLimits
from cubepy.backends.shader import FragmentShape, Shader, build_shader
from cubepy.dsl.ir import Module
from cubepy.dsl.target import Target
from cubepy.dsl.types import BF16, F16, HostArray, ScalarType

# Every allocation is a multiple of this, so the last vector of an array is always inside it.
GRANULE = 256
# Commands that may be timed between two calls of `timings`. WebGPU allows a set 4,096 timestamps.
MAX_TIMED = 2048

# A wait polls for this long before it sleeps, since to wake a thread can take as long as a small model does.
SPIN_SECONDS = 2e-3
RESTART = "Restart the process."

Span = tuple[float, float]  # a start and an end, in seconds


@dataclass(frozen=True)
class Hardware:
    """What the library's heuristics know of a GPU. It guides speed alone, so an estimate can stand in for a fact."""

    vendor: str  # this and the family are empty where unknown
    family: str
    driver: str  # its name and version
    cores: int  # NVIDIA's SMs, AMD's compute units or Arm's shader cores. A cube runs on one.
    bandwidth: int  # of memory, in GB/s
    registers: int  # of 32 bits, that a unit can have before it spills
    plane_sizes: tuple[int, int]  # the smallest and the largest
    has_matrix_units: bool = True  # False where fragments, if there are any, are emulated or known to be slow


@dataclass(frozen=True)
class Limits:
    max_units: int  # per cube
    max_shared_bytes: int
    max_buffers: int  # per kernel
    max_array_bytes: int
    plane_size: int | None  # None where the driver chooses it kernel by kernel
    fragments: tuple[FragmentShape, ...]  # with operands of f16
    hardware: Hardware
    bf16_fragments: tuple[FragmentShape, ...] = ()
    has_integer_dots: bool = False  # whether one instruction sums the products of four pairs of bytes


def fragments_of(limits: Limits, operands: ScalarType) -> tuple[FragmentShape, ...]:
    return {F16: limits.fragments, BF16: limits.bf16_fragments}.get(operands, ())


def largest_fragment(limits: Limits, operands: ScalarType) -> tuple[int, int, int] | None:
    """Of those with f32 sums. Sizes are multiples of 8, so that rows are aligned in shared memory."""
    shapes = (shape[:3] for shape in fragments_of(limits, operands) if shape.total == "f32")
    return max((shape for shape in shapes if not math.gcd(*shape) % 8), key=math.prod, default=None)


@dataclass(frozen=True)
class Adapter:
    """A device that could be opened."""

    name: str
    rank: int  # DISCRETE, INTEGRATED, HOST or SOFTWARE
    handle: Any = None
    pci_address: tuple[int, ...] = ()  # its domain, bus, device and function, where the driver tells


DISCRETE, INTEGRATED, HOST, SOFTWARE = range(4)


class Command(NamedTuple):
    """The arguments of `record` or `record_raw`. With no pipeline, it copies `cubes` bytes between its allocations."""

    pipeline: Any
    allocations: Sequence[Any]
    scalars: bytes
    cubes: Any


class Driver(abc.ABC):
    """One ordered queue. The runtime serialises calls, and never passes a size or count of zero.

    Allocations and pipelines are the driver's own objects. Every failure is a `DeviceError`.
    """

    target: Target
    limits: Limits
    raw_limits = RawLimits()
    # Changes whenever the driver's own compiled code may, and so is part of every cache key.
    identity: str
    # Whether allocations are NumPy arrays of bytes, on which tensor ops can run directly.
    is_host = False
    is_software = False  # whether it is a GPU's driver that runs on the host
    # Whether `compile` may be called on any thread, during other calls.
    compiles_in_parallel = False
    # Set where a failure drops queued work. Without it, an `OutOfMemoryError` leaves the driver usable.
    has_lost_work = False
    _host_spans: tuple[Span, ...] = ()

    @abc.abstractmethod
    def allocate(self, size: int) -> Any:
        """Memory with any contents."""

    @abc.abstractmethod
    def free(self, allocation: Any) -> None:
        """Give memory back, once queued work is done with it."""

    @abc.abstractmethod
    def write(self, allocation: Any, data: HostArray, offset: int = 0) -> None:
        """Queue an upload of bytes, to an offset that is a multiple of 4. They are copied before this returns."""

    @abc.abstractmethod
    def read(self, requests: Sequence[tuple[Any, HostArray]]) -> None:
        """Finish queued work, and fill each array of bytes from the start of its allocation."""

    def submit_for_reading(self, expected: Sequence[tuple[Any, int]]) -> None:
        """As `submit`, with a hint that the next call reads some of these allocations, each up to its size."""
        self.submit()

    @abc.abstractmethod
    def copy(self, source: Any, destination: Any, size: int) -> None:
        """Queue a copy."""

    def build(self, module: Module) -> Shader:
        """The front end's IR as the shader that `compile` takes."""
        return build_shader(module, self.target)

    @abc.abstractmethod
    def compile(self, shader: Shader, saved: bytes) -> tuple[Any, bytes]:
        """A pipeline, and bytes that make the next compilation quick if passed back as `saved`."""

    @abc.abstractmethod
    def record(self, pipeline: Any, allocations: Sequence[Any], scalars: bytes, cubes: int) -> None:
        """Queue a dispatch, with one allocation per binding."""

    def record_raw(self, pipeline: Any, allocations: Sequence[Any], scalars: bytes, launch: RawLaunch) -> None:
        """As `record`, for a raw kernel. Only drivers that take WGSL or SPIR-V are asked."""
        raise NotImplementedError

    def prerecord(self, commands: Sequence[Command]) -> Any:
        """Whatever makes `replay` quickest. It is replayed only while the commands' allocations live."""
        return commands

    def replay(self, recorded: Any) -> None:
        """Queue prerecorded commands."""
        self.record_all(recorded)

    def record_all(self, commands: Sequence[Command]) -> None:
        for pipeline, allocations, scalars, cubes in commands:
            if pipeline is None:
                self.copy(allocations[0], allocations[1], cubes)
            else:
                (self.record if type(cubes) is int else self.record_raw)(pipeline, allocations, scalars, cubes)

    def record_timed(self, command: Command) -> None:
        """Queue a command that runs alone, and measure it. This is the way of a device with no clock of its own."""
        self.wait()
        start = time.perf_counter()
        self.record_all([command])
        self.wait()
        self._host_spans += ((start, time.perf_counter()),)

    def timings(self) -> Sequence[Span]:
        """Finish queued work, and tell when each command ran that was timed since the last call."""
        spans, self._host_spans = self._host_spans, ()
        return spans

    @abc.abstractmethod
    def submit(self) -> None:
        """Start what has been queued."""

    @abc.abstractmethod
    def wait(self) -> None:
        """Start and finish what has been queued."""
