"""The driver protocol over NumPy arrays. Work runs at once, so there is nothing to wait for."""

from __future__ import annotations

import platform
from collections.abc import Sequence
from typing import Any

import numpy as np

from cubepy.backends.cpu.encoding import decode
from cubepy.backends.cpu.interpreter import Program
from cubepy.backends.cpu.planes import PLANE_SIZE
from cubepy.backends.driver import HOST, Adapter, Driver, Limits
from cubepy.backends.hardware import identify
from cubepy.backends.shader import FragmentShape, Shader
from cubepy.dsl.target import FEATURES, Target
from cubepy.dsl.types import HostArray
from cubepy.errors import OutOfMemoryError


def adapters(graphics_api: str | None) -> list[Adapter]:
    return [Adapter(f"NumPy on {platform.machine() or 'this processor'}", HOST)]


def open_driver(adapter: Adapter, debug: bool) -> Driver:
    return CpuDriver(debug)


class CpuDriver(Driver):
    is_host = True
    identity = "numpy"
    target = Target("numpy", tuple(FEATURES), parameter_bytes=1 << 30)
    # Those of a large GPU, so that what runs here has a chance there.
    limits = Limits(
        max_units=1024,
        max_shared_bytes=64 * 1024,
        max_buffers=64,
        max_array_bytes=1 << 34,
        plane_size=PLANE_SIZE,
        fragments=tuple(FragmentShape(n, n, n, total) for n in (16, 8) for total in ("f32", "f16")),
        hardware=identify(Adapter("NumPy", HOST), f"NumPy {np.__version__}", plane_sizes=(PLANE_SIZE, PLANE_SIZE)),
        bf16_fragments=tuple(FragmentShape(n, n, n, "f32") for n in (16, 8)),
        has_integer_dots=True,
    )

    def __init__(self, debug: bool) -> None:
        self.debug = debug

    def allocate(self, size: int) -> HostArray:
        try:
            return np.zeros(size, np.uint8)
        except MemoryError:
            raise OutOfMemoryError(f"the host has no room for {size:,} bytes") from None

    def free(self, allocation: Any) -> None:
        """Dropping the array frees it."""

    def write(self, allocation: HostArray, data: HostArray, offset: int = 0) -> None:
        allocation[offset : offset + data.size] = data

    def read(self, requests: Sequence[tuple[HostArray, HostArray]]) -> None:
        for allocation, destination in requests:
            destination[:] = allocation[: destination.size]

    def copy(self, source: HostArray, destination: HostArray, size: int) -> None:
        destination[:size] = source[:size]

    def compile(self, shader: Shader, saved: bytes) -> tuple[Program, bytes]:
        return Program(decode(shader.code), self.debug), b""

    def record(self, pipeline: Program, allocations: Sequence[HostArray], scalars: bytes, cubes: int) -> None:
        pipeline.run(allocations, scalars, cubes)

    def submit(self) -> None:
        """Nothing is ever queued."""

    def wait(self) -> None:
        """Nothing is ever queued."""
