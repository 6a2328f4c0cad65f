"""Finds wgpu's adapters, opens one, and learns what it can do."""

from __future__ import annotations

import re
from typing import Any

import wgpu

from cubepy.backends.driver import DISCRETE, GRANULE, INTEGRATED, SOFTWARE, Adapter, Limits
from cubepy.backends.hardware import identify
from cubepy.backends.software import has_loop_faults, loses_loop_values
from cubepy.backends.turnip import miscompiles_signed_max
from cubepy.dsl.target import Target

# Our names for wgpu's, best first.
GRAPHICS_APIS = {"metal": "Metal", "vulkan": "Vulkan", "dx12": "D3D12", "opengl": "OpenGL"}
_FEATURES = {
    "f16": "shader-f16",
    "i64": "shader-int64",
    "f64": "shader-f64",
    "planes": "subgroup",
    "float_atomics": "shader-float32-atomic",
}
_RANKS = {"DiscreteGPU": DISCRETE, "CPU": SOFTWARE}
_METAL_BUFFERS = 29  # of 31 slots, wgpu takes one for our scalars and one for the sizes of arrays
SLOT = 256  # bytes of scalars per dispatch, and the largest offset alignment that WebGPU allows


def adapters(graphics_api: str | None) -> list[Adapter]:
    found = wgpu.gpu.enumerate_adapters_sync()
    by_api = [
        [_described(adapter) for adapter in found if adapter.info["backend_type"] == name]
        for api, name in GRAPHICS_APIS.items()
        if graphics_api in (None, api)
    ]
    # Each GPU appears under every API, so keep one: the best that reaches hardware.
    return min(filter(None, by_api), key=lambda group: all(a.rank == SOFTWARE for a in group), default=[])


def adapter_name(adapter: Any) -> str:
    return f"{adapter.info['device']} on {adapter.info['backend_type']}"


def _described(adapter: Any) -> Adapter:
    return Adapter(adapter_name(adapter), _RANKS.get(adapter.info["adapter_type"], INTEGRATED), adapter)


def _mesa_version(description: str) -> tuple[int, ...]:
    found = re.search(r"Mesa (\d+)\.(\d+)\.(\d+)", description)
    return tuple(map(int, found.groups())) if found else ()


def open_device(adapter: Any) -> Any:
    features = [theirs for theirs in (*_FEATURES.values(), "timestamp-query") if theirs in adapter.features]
    return adapter.request_device_sync(required_features=features)


def capabilities(device: Any) -> tuple[Target, Limits]:
    limits, info = device.limits, device.adapter.info
    units = min(limits["max-compute-invocations-per-workgroup"], limits["max-compute-workgroup-size-x"])
    driver = info["device"], _mesa_version(info["description"])
    is_metal = info["backend_type"] == GRAPHICS_APIS["metal"]
    target = Target(
        "wgsl",
        tuple(ours for ours, theirs in _FEATURES.items() if theirs in device.features),
        min(256, units),
        parameter_bytes=SLOT,
        lane_stores=False,
        has_fast_math=is_metal,  # wgpu never turns it off
        checks_barriers=info["backend_type"] == GRAPHICS_APIS["dx12"],
        has_loop_faults=has_loop_faults(*driver),
        loses_loop_values=loses_loop_values(*driver),
        miscompiles_signed_max=miscompiles_signed_max(*driver),
    )
    largest = min(limits["max-storage-buffer-binding-size"], limits["max-buffer-size"])
    return target, Limits(
        max_units=units,
        max_shared_bytes=limits["max-compute-workgroup-storage-size"],
        max_buffers=min(_METAL_BUFFERS if is_metal else 64, limits["max-storage-buffers-per-shader-stage"]),
        max_array_bytes=largest // GRANULE * GRANULE,
        plane_size=None,
        fragments=(),
        hardware=identify(
            _described(device.adapter), f"wgpu {wgpu.__version__} {info['description']}", info["vendor_id"]
        ),
    )
