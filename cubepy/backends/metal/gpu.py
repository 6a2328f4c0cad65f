"""Finds Metal's GPUs, and learns what one can do."""

from __future__ import annotations

import importlib
import platform
import sys
from dataclasses import dataclass
from typing import Any

from cubepy.backends.driver import DISCRETE, GRANULE, INTEGRATED, Adapter, Limits
from cubepy.backends.hardware import identify
from cubepy.backends.shader import FragmentShape
from cubepy.dsl.target import Target
from cubepy.errors import DeviceError

_BUFFER_SLOTS = 31  # the scalars take one
_INLINE_BYTES = 4096  # the most that `setBytes` takes
_APPLE_PLANE_SIZE = 32


@dataclass(frozen=True)
class Gpu:
    """An `MTLDevice`, with PyObjC's `Metal` and `objc` modules."""

    device: Any
    metal: Any
    objc: Any

    def adapter(self) -> Adapter:
        return Adapter(str(self.device.name()), INTEGRATED if self.device.hasUnifiedMemory() else DISCRETE, self)

    def capabilities(self) -> tuple[Target, Limits]:
        """The families are those of Apple's feature set tables. Apple7 is the M1."""
        is_apple7 = self.device.supportsFamily_(self.metal.MTLGPUFamilyApple7)
        is_metal3 = is_apple7 or self.device.supportsFamily_(self.metal.MTLGPUFamilyMetal3)
        flags = {
            "f16": True,
            "i64": is_metal3 or self.device.supportsFamily_(self.metal.MTLGPUFamilyApple3),
            "planes": is_metal3,
            "fragments": is_apple7,
            "float_atomics": is_metal3,
        }
        limits = Limits(
            max_units=self.device.maxThreadsPerThreadgroup().width,
            max_shared_bytes=self.device.maxThreadgroupMemoryLength(),
            max_buffers=_BUFFER_SLOTS - 1,
            max_array_bytes=self.device.maxBufferLength() // GRANULE * GRANULE,
            plane_size=_APPLE_PLANE_SIZE if is_apple7 else None,
            fragments=(FragmentShape(8, 8, 8, "f32"), FragmentShape(8, 8, 8, "f16")) if is_apple7 else (),
            hardware=identify(self.adapter(), f"Metal of macOS {platform.mac_ver()[0]}"),
        )
        features = tuple(name for name, present in flags.items() if present)
        return Target("msl", features, min(256, limits.max_units), _INLINE_BYTES, strict_floats=True), limits


def adapters(graphics_api: str | None) -> list[Adapter]:
    try:
        metal, objc = importlib.import_module("Metal"), importlib.import_module("objc")
    except ImportError:
        if sys.platform != "darwin":
            raise DeviceError(f"Metal needs macOS, and this is {platform.system()}") from None
        raise DeviceError("PyObjC's Metal bindings are not installed") from None
    found = [Gpu(device, metal, objc).adapter() for device in metal.MTLCopyAllDevices()]
    if not found:
        raise DeviceError("Metal lists no GPU")
    return found
