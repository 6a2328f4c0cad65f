"""The driver protocol over wgpu-py."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import wgpu

from cubepy.backends.copying import copy_bytes, in_pieces
from cubepy.backends.driver import (
    GRANULE,
    MAX_TIMED,
    Adapter,
    Command,
    Driver,
    Span,
)
from cubepy.backends.interrupts import irreversible, uninterrupted
from cubepy.backends.raw import RawLaunch
from cubepy.backends.shader import Shader
from cubepy.backends.wgpu import native
from cubepy.backends.wgpu.native import translating_errors
from cubepy.backends.wgpu.physical import SLOT, capabilities, open_device
from cubepy.backends.wgpu.recordings import Lookahead, Recorded
from cubepy.dsl.passes.launch import fold_cubes
from cubepy.dsl.types import HostArray
from cubepy.errors import ArgumentError, DeviceError, DTypeError, LaunchError

_SLOTS = 256  # dispatches whose scalars one submission holds
_MAX_BIND_GROUPS = 4096
_STAGING_BYTES = 8 << 20
_STAGED_UPLOAD = 1 << 20  # from this size, wgpu's own staging buffer for each upload costs more than keeping ours
_MAX_UPLOADS = 4
_IN_FLIGHT = 64  # submissions; waiting at that point bounds the memory that they hold


@translating_errors
def open_driver(adapter: Adapter, debug: bool) -> Driver:
    return WgpuDriver(open_device(adapter.handle))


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
    @translating_errors
    def __init__(self, device: Any) -> None:
        self._device, adapter = device, device.adapter
        self.target, self.limits = capabilities(device)
        # On OpenGL, wgpu aborts if one thread waits long for another.
        self.compiles_in_parallel = adapter.info["backend_type"] != "OpenGL"
        self.identity = self.limits.hardware.driver
        usage = wgpu.BufferUsage.UNIFORM | wgpu.BufferUsage.COPY_DST
        self._uniforms = self._device.create_buffer(size=SLOT * _SLOTS, usage=usage)
        self._scalars = bytearray()
        self._layouts: dict[tuple[bool, ...], tuple[Any, Any]] = {}
        self._bind_groups: dict[tuple[Any, ...], Any] = {}
        self._numbers = itertools.count()
        self._batch = 0
        self._unfinished = 0
        self._encoder: Any = None
        self._pass: Any = None
        self._bound: _Pipeline | None = None
        self._finished: list[Any] = []  # command buffers that come before the open encoder's
        self._has_written = False  # since the last submission, which is what releases an upload's memory
        self._has_replayed = False  # in this batch, which then counts as using every allocation
        self._lookahead = Lookahead()
        self.is_software = adapter.info["adapter_type"] == "CPU"
        self._spins = not self.is_software  # which needs the core itself
        self._download = native.Mappable(device, _STAGING_BYTES, False, self._spins)
        # Where the last submission left allocations in that buffer, and how many of their bytes.
        self._fetched: dict[_Allocation, tuple[int, int]] = {}
        self._uploads: deque[native.Mappable] = deque()  # each asked to be mapped, the oldest first
        self._marker = self.allocate(GRANULE)
        self._queries: Any = None
        self._timed = 0

    @translating_errors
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

    @translating_errors
    def write(self, allocation: _Allocation, data: HostArray, offset: int = 0) -> None:
        for start in range(0, data.size, _STAGING_BYTES):
            chunk = data[start : start + _STAGING_BYTES]
            if chunk.size >= _STAGED_UPLOAD and (staging := self._upload_staging()) is not None:
                copy_bytes(staging.wait()[: chunk.size], chunk)
                self._send_staged(staging, allocation, offset + start, chunk.size)
                continue
            if allocation.batch == self._batch or self._has_replayed:  # it runs ahead of all that is not submitted
                self.submit()
            padded = np.pad(chunk, (0, -chunk.size % 4)) if chunk.size % 4 else chunk
            native.write(self._device, allocation.buffer, offset + start, padded)
            self._has_written = True

    def _require_alive(self) -> None:
        """On a lost device an empty write raises, whereas to submit, poll or use a mapping would abort the process."""
        native.write(self._device, self._marker.buffer, 0, b"")

    def _upload_staging(self) -> native.Mappable | None:
        self._require_alive()
        if not self._uploads or (len(self._uploads) < _MAX_UPLOADS and not self._uploads[0].is_ready()):
            try:
                fresh = native.Mappable(self._device, _STAGING_BYTES, True, self._spins)
            except wgpu.GPUError:
                return self._uploads[0] if self._uploads else None
            fresh.ask(_STAGING_BYTES)
            self._uploads.appendleft(fresh)
        return self._uploads[0]

    @uninterrupted
    def _send_staged(self, staging: native.Mappable, allocation: _Allocation, start: int, size: int) -> None:
        self._uploads.popleft()  # if a call below fails, nothing must wait for it to be mapped
        staging.unmap()
        self._outside_pass().copy_buffer_to_buffer(staging.buffer, 0, allocation.buffer, start, size + -size % 4)
        self._send()
        staging.ask(_STAGING_BYTES)
        self._uploads.append(staging)

    @translating_errors
    def read(self, requests: Sequence[tuple[_Allocation, HostArray]]) -> None:
        self._require_alive()
        fetched = {} if self._has_unsent else self._fetched
        if all(allocation in fetched and array.size <= fetched[allocation][1] for allocation, array in requests):
            self._receive([(fetched[allocation][0], array) for allocation, array in requests])
            return
        pieces = in_pieces(requests, _STAGING_BYTES)
        while pieces:
            places = self._send_download([(allocation, start, chunk.size) for allocation, start, chunk in pieces])
            self._receive([(at, pieces.popleft()[2]) for at in places])

    @translating_errors
    def submit_for_reading(self, expected: Sequence[tuple[_Allocation, int]]) -> None:
        if not expected or expected[0][1] > _STAGING_BYTES:
            self.submit()
            return
        self._require_alive()
        places = self._send_download([(allocation, 0, size) for allocation, size in expected])
        self._fetched = {allocation: (at, size) for (allocation, size), at in zip(expected, places, strict=False)}

    def _send_download(self, pieces: Sequence[tuple[_Allocation, int, int]]) -> list[int]:
        """Submit, with copies of as many (allocation, start, size) as fit the download buffer. Returns their places."""
        self._fetched = {}
        self._download.unmap()
        encoder, places, at = self._outside_pass(), [], 0
        for allocation, start, size in pieces:
            if at + size > _STAGING_BYTES:
                break
            encoder.copy_buffer_to_buffer(allocation.buffer, start, self._download.buffer, at, size + -size % 4)
            places.append(at)
            at += size + -size % 8
        self._send()
        self._download.ask(at)
        return places

    def _receive(self, arrays: Sequence[tuple[int, HostArray]]) -> None:
        self._lookahead.encode()
        downloaded, self._unfinished = self._download.wait(), 0
        for at, array in arrays:
            copy_bytes(array, downloaded[at : at + array.size])

    @translating_errors
    def copy(self, source: _Allocation, destination: _Allocation, size: int) -> None:
        self._outside_pass().copy_buffer_to_buffer(source.buffer, 0, destination.buffer, 0, size + -size % 4)
        source.batch = destination.batch = self._batch

    @translating_errors
    def compile(self, shader: Shader, saved: bytes) -> tuple[_Pipeline, bytes]:
        group_layout, layout = self._layout(tuple(binding.written for binding in shader.bindings))
        if shader.is_raw:
            module = self._device.create_shader_module(code=shader.code.decode())
        else:
            module = native.trusted_module(self._device, shader.code)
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
            self._layouts.setdefault(written, (group, self._device.create_pipeline_layout(bind_group_layouts=[group])))
        return self._layouts[written]

    @translating_errors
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

    @translating_errors
    def record_raw(
        self, pipeline: _Pipeline, allocations: Sequence[_Allocation], scalars: bytes, launch: RawLaunch
    ) -> None:
        group = self._bind_group(pipeline, allocations, launch.sizes)
        self._dispatch(pipeline, allocations, group, scalars, launch.grid)

    def _dispatch(
        self, pipeline: _Pipeline, allocations: Sequence[_Allocation], group: Any, scalars: bytes, grid: tuple[int, ...]
    ) -> None:
        if len(self._scalars) == SLOT * _SLOTS:
            self.submit()
        if self._pass is None:
            self._begin_pass()
        if pipeline is not self._bound:
            self._bound = None  # or Ctrl-C could leave it wrong
            self._pass.set_pipeline(pipeline.handle)
            self._bound = pipeline
        offset = len(self._scalars)
        self._scalars += scalars.ljust(SLOT, b"\0")
        native.encode(self._pass, [native.encodable(None, group, offset, grid)])
        is_awaited = False
        for allocation in allocations:
            allocation.batch = self._batch
            is_awaited |= allocation.is_adopted
        if is_awaited:
            self.submit()

    def prerecord(self, commands: Sequence[Command]) -> Recorded:
        return Recorded(self._device, commands)

    @translating_errors
    def replay(self, recorded: Recorded) -> None:
        if recorded.is_prepared or (recorded.has_run and recorded.prepare(self._bind_group)):
            self._append(recorded)
        else:
            recorded.has_run = True  # many arrangements of buffers never come again
            self.record_all(recorded.commands)

    @uninterrupted
    def _append(self, recorded: Recorded) -> None:
        if self._encoder is not None:
            self._finish_encoder()
        self._finished.append(self._lookahead.take(recorded))
        self._has_replayed = True

    @translating_errors
    def record_timed(self, command: Command) -> None:
        if "timestamp-query" not in self._device.features:
            return super().record_timed(command)
        if len(self._scalars) == SLOT * _SLOTS:
            self.submit()
        self._queries = self._queries or self._device.create_query_set(type="timestamp", count=2 * MAX_TIMED)
        start = {"beginning_of_pass_write_index": 2 * self._timed}
        end = {"end_of_pass_write_index": 2 * self._timed + 1}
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

    @translating_errors
    def timings(self) -> Sequence[Span]:
        ticks, self._timed = np.empty((self._timed, 2), np.uint64), 0
        if not ticks.size:
            return super().timings()
        usage = wgpu.BufferUsage.QUERY_RESOLVE | wgpu.BufferUsage.COPY_SRC
        resolved = _Allocation(self._device.create_buffer(size=ticks.nbytes, usage=usage), -1)
        self._outside_pass().resolve_query_set(self._queries, 0, ticks.size, resolved.buffer, 0)
        self.read([(resolved, ticks.reshape(-1).view(np.uint8))])
        tick = native.tick_seconds(self._device)
        return [(start * tick, end * tick) for start, end in ticks.tolist()]

    def _bind_group(
        self, pipeline: _Pipeline, allocations: Sequence[_Allocation], sizes: Sequence[int], uniforms: Any = None
    ) -> Any:
        ranges = [(a.buffer, size) for a, size in zip(allocations, sizes, strict=True)]
        ranges.append((uniforms or self._uniforms, SLOT))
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

    def _outside_pass(self) -> Any:
        if self._pass is not None:
            self._end_pass()
        return self._commands()

    @irreversible
    def _end_pass(self) -> None:
        finished, self._pass = self._pass, None
        finished.end()

    @property
    def _has_unsent(self) -> bool:
        return bool(self._encoder is not None or self._finished or self._has_written)

    @translating_errors
    def submit(self) -> None:
        if self._has_unsent:
            self._send()
            if self._unfinished > _IN_FLIGHT:
                self.wait()

    @irreversible
    def _finish_encoder(self) -> None:
        encoder, self._encoder = self._outside_pass(), None
        self._finished.append(encoder.finish())

    @irreversible
    def _send(self) -> None:
        if self._encoder is not None:
            self._finish_encoder()
        finished, scalars = self._finished, self._scalars
        self._finished, self._scalars, self._has_written, self._has_replayed = [], bytearray(), False, False
        native.write(self._device, self._uniforms, 0, scalars)  # even if there are none, as `_require_alive`
        self._device.queue.submit(finished)
        self._batch, self._fetched = self._batch + 1, {}
        self._unfinished += 1

    @translating_errors
    def wait(self) -> None:
        """A read is the one way to wait that tells of a lost device, and that Ctrl-C can end."""
        if self._unfinished or self._has_unsent:
            self.read([(self._marker, np.empty(4, np.uint8))])
