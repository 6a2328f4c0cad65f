"""The driver protocol over wgpu-py."""

from __future__ import annotations

import functools
import itertools
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import numpy as np
import wgpu

from cubepy.backends.driver import (
    DISCRETE,
    GRANULE,
    INTEGRATED,
    MAX_TIMED,
    SOFTWARE,
    Adapter,
    Command,
    Driver,
    Limits,
    Span,
)
from cubepy.backends.interrupts import uninterrupted
from cubepy.backends.raw import RawLaunch
from cubepy.backends.shader import Shader
from cubepy.backends.software import has_loop_faults, loses_loop_values
from cubepy.dsl.passes.launch import fold_cubes
from cubepy.dsl.target import Target
from cubepy.dsl.types import HostArray
from cubepy.errors import ArgumentError, DeviceError, DTypeError, LaunchError, OutOfMemoryError

F = TypeVar("F", bound=Callable[..., Any])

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
_SLOT = 256  # bytes of scalars per dispatch, and the largest offset alignment that WebGPU allows
_SLOTS = 256
_MAX_BIND_GROUPS = 4096
_TRANSFER_CHUNK = 64 << 20
_IN_FLIGHT = 64  # submissions; waiting at that point bounds the memory that they hold


def adapters(graphics_api: str | None) -> list[Adapter]:
    found = wgpu.gpu.enumerate_adapters_sync()
    by_api = [
        [
            Adapter(adapter_name(a), _RANKS.get(a.info["adapter_type"], INTEGRATED), a)
            for a in found
            if a.info["backend_type"] == name
        ]
        for api, name in GRAPHICS_APIS.items()
        if graphics_api in (None, api)
    ]
    # Each GPU appears under every API, so keep one: the best that reaches hardware.
    return min(filter(None, by_api), key=lambda group: all(a.rank == SOFTWARE for a in group), default=[])


def adapter_name(adapter: Any) -> str:
    return f"{adapter.info['device']} on {adapter.info['backend_type']}"


def _abandon_objects() -> None:
    """A forked child lacks the driver's threads, so releasing anything there crashes or hangs."""
    for owner in (wgpu.GPUObjectBase, wgpu.GPUAdapter):
        owner.__del__ = lambda self: None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_abandon_objects)


def _mesa_version(description: str) -> tuple[int, ...]:
    found = re.search(r"Mesa (\d+)\.(\d+)", description)
    return tuple(map(int, found.groups())) if found else ()


def _translating_errors(method: F) -> F:
    @functools.wraps(method)
    def call(*args: Any) -> Any:
        try:
            return method(*args)
        except (wgpu.GPUError, RuntimeError) as error:
            if isinstance(error, DeviceError):
                raise
            is_memory = isinstance(error, wgpu.GPUOutOfMemoryError) or "not enough memory" in str(error).lower()
            raise (OutOfMemoryError if is_memory else DeviceError)(f"wgpu failed: {error}") from error

    return cast(F, call)


@_translating_errors
def open_driver(adapter: Adapter, debug: bool) -> Driver:
    features = [theirs for theirs in (*_FEATURES.values(), "timestamp-query") if theirs in adapter.handle.features]
    return WgpuDriver(adapter.handle.request_device_sync(required_features=features))


@dataclass(eq=False, slots=True)
class _Allocation:
    buffer: Any
    number: int
    batch: int = -1  # the last one that used it
    is_adopted: bool = False  # whether it is the user's, who orders other work around ours


@dataclass(eq=False, slots=True)
class _Pipeline:
    handle: Any
    layout: Any


class WgpuDriver(Driver):
    @_translating_errors
    def __init__(self, device: Any) -> None:
        features = [ours for ours, theirs in _FEATURES.items() if theirs in device.features]
        self._device, adapter, limits = device, device.adapter, device.limits
        units = min(limits["max-compute-invocations-per-workgroup"], limits["max-compute-workgroup-size-x"])
        self.limits = Limits(
            max_units=units,
            max_shared_bytes=limits["max-compute-workgroup-storage-size"],
            max_buffers=min(64, limits["max-storage-buffers-per-shader-stage"]),
            max_array_bytes=min(limits["max-storage-buffer-binding-size"], limits["max-buffer-size"])
            // GRANULE
            * GRANULE,
            plane_size=None,
            fragments=(),
        )
        self.target = Target(
            "wgsl",
            tuple(features),
            min(256, units),
            parameter_bytes=_SLOT,
            lane_stores=False,
            has_loop_faults=has_loop_faults(adapter.info["device"], _mesa_version(adapter.info["description"])),
            loses_loop_values=loses_loop_values(adapter.info["device"], _mesa_version(adapter.info["description"])),
        )
        self.identity = f"wgpu {wgpu.__version__} {adapter.info['description']}"
        usage = wgpu.BufferUsage.UNIFORM | wgpu.BufferUsage.COPY_DST
        self._uniforms = self._device.create_buffer(size=_SLOT * _SLOTS, usage=usage)
        self._scalars = bytearray()
        self._layouts: dict[tuple[bool, ...], tuple[Any, Any]] = {}
        self._bind_groups: dict[tuple[Any, ...], Any] = {}
        self._numbers = itertools.count()
        self._batch = 0
        self._unfinished = 0
        self._encoder: Any = None
        self._pass: Any = None
        self._bound: _Pipeline | None = None
        self._staging: Any = None
        self._queries: Any = None
        self._timed = 0

    @_translating_errors
    def allocate(self, size: int) -> _Allocation:
        usage = wgpu.BufferUsage.STORAGE | wgpu.BufferUsage.COPY_SRC | wgpu.BufferUsage.COPY_DST
        return _Allocation(self._device.create_buffer(size=size, usage=usage), next(self._numbers))

    def adopt(self, buffer: Any) -> _Allocation:
        if not isinstance(buffer, wgpu.GPUBuffer):
            raise DTypeError(f"wgpu_array takes a wgpu.GPUBuffer, not a {type(buffer).__name__}")
        if buffer._device is not self._device:
            raise DeviceError("the buffer belongs to another wgpu device. Use cb.device(the buffer's GPUDevice).")
        if not buffer.usage & wgpu.BufferUsage.STORAGE:
            raise ArgumentError("a kernel can use a buffer only if it was created with wgpu.BufferUsage.STORAGE")
        if not 0 < buffer.size <= self.limits.max_array_bytes or buffer.size % 4:
            limit = self.limits.max_array_bytes
            raise ArgumentError(
                f"the buffer has {buffer.size:,} bytes, and must have a multiple of 4, from 4 to {limit:,}"
            )
        return _Allocation(buffer, next(self._numbers), is_adopted=True)

    def free(self, allocation: _Allocation) -> None:
        # Never `destroy()`: wgpu aborts if queued work still uses the buffer. It goes with its last reference.
        for key in [key for key in self._bind_groups if allocation.number in key]:
            del self._bind_groups[key]

    @_translating_errors
    def write(self, allocation: _Allocation, data: HostArray) -> None:
        if allocation.batch == self._batch:  # an upload runs ahead of whatever is not yet submitted
            self.submit()
        for start in range(0, data.size, _TRANSFER_CHUNK):
            chunk = data[start : start + _TRANSFER_CHUNK]
            self._device.queue.write_buffer(
                allocation.buffer, start, np.pad(chunk, (0, -chunk.size % 4)) if chunk.size % 4 else chunk
            )
        self._commands()  # so that the next submit happens, and releases the upload's memory

    @_translating_errors
    def read(self, requests: Sequence[tuple[_Allocation, HostArray]]) -> None:
        for allocation, destination in requests:
            for start in range(0, destination.size, _TRANSFER_CHUNK):
                chunk = destination[start : start + _TRANSFER_CHUNK]
                chunk[:] = np.frombuffer(self._download(allocation.buffer, start, chunk.size), np.uint8, chunk.size)
                self._staging.unmap()

    def _download(self, buffer: Any, start: int, size: int) -> Any:
        size += -size % 4
        if self._staging is None or self._staging.size < size or self._staging.map_state != "unmapped":
            usage = wgpu.BufferUsage.MAP_READ | wgpu.BufferUsage.COPY_DST
            self._staging = self._device.create_buffer(size=size, usage=usage)
        self._outside_pass().copy_buffer_to_buffer(buffer, start, self._staging, 0, size)
        self.submit()
        self._staging.map_sync("READ_NOSYNC", 0, size)  # plain READ would make an empty submit first
        self._unfinished = 0
        return self._staging.read_mapped(0, size, copy=False)

    @_translating_errors
    def copy(self, source: _Allocation, destination: _Allocation, size: int) -> None:
        self._outside_pass().copy_buffer_to_buffer(source.buffer, 0, destination.buffer, 0, size + -size % 4)
        source.batch = destination.batch = self._batch

    @_translating_errors
    def compile(self, shader: Shader, saved: bytes) -> tuple[_Pipeline, bytes]:
        group_layout, layout = self._layout(tuple(binding.written for binding in shader.bindings))
        module = self._device.create_shader_module(code=shader.code.decode())
        handle = self._device.create_compute_pipeline(
            layout=layout, compute={"module": module, "entry_point": shader.entry_point}
        )
        return _Pipeline(handle, group_layout), b""

    def _layout(self, written: tuple[bool, ...]) -> tuple[Any, Any]:
        if written not in self._layouts:
            kinds: list[Any] = [{"type": "storage" if w else "read-only-storage"} for w in written]
            kinds.append({"type": "uniform", "has_dynamic_offset": True})
            entries = [
                {"binding": k, "visibility": wgpu.ShaderStage.COMPUTE, "buffer": kind} for k, kind in enumerate(kinds)
            ]
            group = self._device.create_bind_group_layout(entries=entries)
            self._layouts[written] = group, self._device.create_pipeline_layout(bind_group_layouts=[group])
        return self._layouts[written]

    @_translating_errors
    def record(self, pipeline: _Pipeline, allocations: Sequence[_Allocation], scalars: bytes, cubes: int) -> None:
        key = (pipeline.layout, *[allocation.number for allocation in allocations])
        group = self._bind_groups.get(key)
        if group is None:
            group = self._bind_group(pipeline, allocations, [allocation.buffer.size for allocation in allocations])
            if not any(allocation.is_adopted for allocation in allocations):  # which the user may destroy
                if len(self._bind_groups) >= _MAX_BIND_GROUPS:
                    del self._bind_groups[next(iter(self._bind_groups))]
                self._bind_groups[key] = group
        self._dispatch(pipeline, allocations, group, scalars, fold_cubes(cubes))

    @_translating_errors
    def record_raw(
        self, pipeline: _Pipeline, allocations: Sequence[_Allocation], scalars: bytes, launch: RawLaunch
    ) -> None:
        self._dispatch(
            pipeline, allocations, self._bind_group(pipeline, allocations, launch.sizes), scalars, launch.grid
        )

    def _dispatch(
        self, pipeline: _Pipeline, allocations: Sequence[_Allocation], group: Any, scalars: bytes, grid: tuple[int, ...]
    ) -> None:
        if len(self._scalars) == _SLOT * _SLOTS:
            self.submit()
        if self._pass is None:
            self._begin_pass()
        if pipeline is not self._bound:
            self._bound = None  # or Ctrl-C could leave it wrong
            self._pass.set_pipeline(pipeline.handle)
            self._bound = pipeline
        offset = len(self._scalars)
        self._scalars += scalars.ljust(_SLOT, b"\0")
        self._pass.set_bind_group(0, group, [offset])
        self._pass.dispatch_workgroups(*grid)
        is_awaited = False
        for allocation in allocations:
            allocation.batch = self._batch
            is_awaited |= allocation.is_adopted
        if is_awaited:
            self.submit()

    @_translating_errors
    def record_timed(self, command: Command) -> None:
        if "timestamp-query" not in self._device.features:
            return super().record_timed(command)
        if len(self._scalars) == _SLOT * _SLOTS:
            self.submit()
        self._queries = self._queries or self._device.create_query_set(type="timestamp", count=2 * MAX_TIMED)
        start, end = (
            {"beginning_of_pass_write_index": 2 * self._timed},
            {"end_of_pass_write_index": 2 * self._timed + 1},
        )
        # Only a pass can be timed, so a copy goes between two empty ones.
        self._begin_timed_pass(start if command.pipeline is None else start | end)
        self.record_all([command])
        if command.pipeline is None:
            self._begin_timed_pass(end)
        self._outside_pass()
        self._timed += 1
        return None

    @uninterrupted
    def _begin_timed_pass(self, indices: dict[str, int]) -> None:
        writes = {"query_set": self._queries, **indices}
        self._pass, self._bound = self._outside_pass().begin_compute_pass(timestamp_writes=writes), None

    @_translating_errors
    def timings(self) -> Sequence[Span]:
        from wgpu.backends.wgpu_native import lib

        ticks, self._timed = np.empty((self._timed, 2), np.uint64), 0
        if not ticks.size:
            return super().timings()
        usage = wgpu.BufferUsage.QUERY_RESOLVE | wgpu.BufferUsage.COPY_SRC
        resolved = _Allocation(self._device.create_buffer(size=ticks.nbytes, usage=usage), -1)
        self._outside_pass().resolve_query_set(self._queries, 0, ticks.size, resolved.buffer, 0)
        self.read([(resolved, ticks.reshape(-1).view(np.uint8))])
        tick = lib.wgpuQueueGetTimestampPeriod(self._device.queue._internal) * 1e-9
        return [(start * tick, end * tick) for start, end in ticks.tolist()]

    def _bind_group(self, pipeline: _Pipeline, allocations: Sequence[_Allocation], sizes: Sequence[int]) -> Any:
        ranges = [(a.buffer, size) for a, size in zip(allocations, sizes, strict=True)] + [(self._uniforms, _SLOT)]
        entries = [
            {"binding": k, "resource": {"buffer": b, "offset": 0, "size": size}} for k, (b, size) in enumerate(ranges)
        ]
        try:
            return self._device.create_bind_group(layout=pipeline.layout, entries=entries)
        except wgpu.GPUValidationError as error:  # nothing was queued, so the device stays usable
            raise LaunchError(f"wgpu refused the kernel's buffers: {error}") from None

    def _commands(self) -> Any:
        if self._encoder is None:
            self._encoder = self._device.create_command_encoder()
        return self._encoder

    @uninterrupted
    def _begin_pass(self) -> None:
        self._pass, self._bound = self._commands().begin_compute_pass(), None

    @uninterrupted
    def _outside_pass(self) -> Any:
        if self._pass is not None:
            finished, self._pass = self._pass, None
            finished.end()
        return self._commands()

    @_translating_errors
    def submit(self) -> None:
        if self._encoder is not None:
            self._send()
            if self._unfinished > _IN_FLIGHT:
                self.wait()

    @uninterrupted
    def _send(self) -> None:
        encoder, scalars = self._outside_pass(), self._scalars
        self._encoder, self._scalars = None, bytearray()
        if scalars:
            self._device.queue.write_buffer(self._uniforms, 0, scalars)
        self._device.queue.submit([encoder.finish()])
        self._batch += 1
        self._unfinished += 1

    @_translating_errors
    def wait(self) -> None:
        self._unfinished = 0
        self.submit()
        self._device.queue.on_submitted_work_done_sync()
