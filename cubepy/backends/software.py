"""Precautions for the software drivers: SwiftShader, and Mesa's llvmpipe (on Vulkan, lavapipe)."""

from __future__ import annotations

import mmap
import os

from cubepy.errors import OutOfMemoryError

_SPARE_BYTES = 64 << 20  # for the driver's compiler, which aborts if it finds none

# The oldest release seen to be right. The precautions cost little on one that does not need them.
_SOUND_VERSION = (26, 2)


def has_loop_faults(device_name: str, mesa_version: tuple[int, ...]) -> bool:
    return "llvmpipe" in device_name and mesa_version < _SOUND_VERSION


def loses_loop_values(device_name: str, mesa_version: tuple[int, ...]) -> bool:
    return "SwiftShader" in device_name or has_loop_faults(device_name, mesa_version)


def require_host_memory(size: int, held: int) -> None:
    """lavapipe grants any allocation, and then crashes at the first use of one that the system refused."""
    if hasattr(os, "sysconf") and held + size > (total := os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE):
        raise OutOfMemoryError(f"a software driver uses the host's memory, which is {total:,} bytes")
    try:
        mmap.mmap(-1, size + _SPARE_BYTES).close()
    except (OSError, MemoryError):
        raise OutOfMemoryError("a software driver uses the host's memory, and the system grants no more") from None
