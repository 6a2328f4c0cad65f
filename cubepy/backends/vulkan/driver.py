"""The driver protocol over one Vulkan queue: batched submits, and barriers only at hazards."""

from __future__ import annotations

import contextlib
import time
import weakref
from collections import deque
from collections.abc import Sequence
from typing import Any

from cubepy.backends.copying import copy_bytes, in_pieces
from cubepy.backends.driver import SPIN_SECONDS, Adapter, Command, Driver, Span
from cubepy.backends.interrupts import irreversible, uninterrupted
from cubepy.backends.raw import RawLaunch
from cubepy.backends.shader import Shader
from cubepy.backends.vulkan.api import NULL, VK, ffi, struct
from cubepy.backends.vulkan.batch import Batch
from cubepy.backends.vulkan.clock import Clock
from cubepy.backends.vulkan.memory import Allocation, Heap, describe
from cubepy.backends.vulkan.physical import PhysicalDevice
from cubepy.backends.vulkan.pipelines import Pipeline, Pipelines
from cubepy.backends.vulkan.staging import STAGING_BYTES, Stagings, aligned
from cubepy.dsl.passes.launch import MAX_COLUMNS, fold_cubes
from cubepy.dsl.types import HostArray
from cubepy.errors import OutOfMemoryError

_IN_FLIGHT = 8  # batches
_INLINE_BYTES = 2048  # of an upload that goes in the command buffer itself, and needs no staging
_COMPUTE = VK.PIPELINE_BIND_POINT_COMPUTE
_COMPUTE_STAGE = VK.SHADER_STAGE_COMPUTE_BIT


def open_driver(adapter: Adapter, debug: bool) -> Driver:
    return VulkanDriver(PhysicalDevice(adapter.handle))


def _barrier(sources: int, targets: int, written: int, accessed: int) -> tuple[Any, ...]:
    """The arguments of `vkCmdPipelineBarrier` after the command buffer."""
    memory = struct("MemoryBarrier", srcAccessMask=written, dstAccessMask=accessed)
    return sources, targets, 0, 1, memory, 0, NULL, 0, NULL


_STAGES = VK.PIPELINE_STAGE_COMPUTE_SHADER_BIT | VK.PIPELINE_STAGE_TRANSFER_BIT
_WRITES = VK.ACCESS_SHADER_WRITE_BIT | VK.ACCESS_TRANSFER_WRITE_BIT
_BETWEEN_COMMANDS = _barrier(
    _STAGES, _STAGES, _WRITES, _WRITES | VK.ACCESS_SHADER_READ_BIT | VK.ACCESS_TRANSFER_READ_BIT
)
# It holds kernels back too: one could otherwise write the report buffer while it is being read.
_BEFORE_HOST = _barrier(
    VK.PIPELINE_STAGE_TRANSFER_BIT,
    VK.PIPELINE_STAGE_HOST_BIT | _STAGES,
    VK.ACCESS_TRANSFER_WRITE_BIT,
    VK.ACCESS_HOST_READ_BIT,
)


class _Recorded:
    """Commands, and from their second replay on a secondary batch that holds them."""

    def __init__(self, commands: Sequence[Command]) -> None:
        self.commands = commands
        self.batch: Batch | None = None
        self.has_run = False


class VulkanDriver(Driver):
    compiles_in_parallel = True

    def __init__(self, physical: PhysicalDevice) -> None:
        self.target, self.limits, self.identity = physical.target, physical.limits, physical.identity
        self._physical, self.raw_limits = physical, physical.raw_limits
        self._device = device = physical.open()
        queue = ffi.new("VkQueue *")
        device.GetDeviceQueue(device.owner, physical.family, 0, queue)
        self._queue = queue[0]
        self._heap = Heap(device, physical.memory, physical.max_allocations, physical.is_discrete)
        self._pipelines = Pipelines(device, physical)
        self.is_software = physical.is_software
        self._spin_seconds = 0.0 if physical.is_software else SPIN_SECONDS  # which needs the core itself
        self._open: Batch | None = None
        self._running: deque[Batch] = deque()
        self._idle: list[Batch] = []
        self._idle_secondary: deque[Batch] = deque()  # filled by the garbage collector, on any thread
        self._begun: Batch | None = None  # ahead of its use, while the host had to wait anyway
        self._stagings = Stagings(self._heap, self.wait)
        # Where the last batch left allocations in the download buffer, and how many of their bytes.
        self._fetched: dict[Allocation, tuple[int, int]] = {}
        self._clock: Clock | None = None
        self._region = struct("BufferCopy")
        # A barrier orders all that the queue was given before it, so this carries across batches.
        self.barriers = 0
        # What the open batch has bound, so that it is not bound again.
        self._pipeline: Pipeline | None = None
        self._descriptors = self._scalars = b""

    def allocate(self, size: int) -> Allocation:
        return self._heap.allocate(size)

    def free(self, allocation: Allocation) -> None:
        last = self._open or (self._running[-1] if self._running else None)
        if last is None:
            self._heap.release(allocation)
        else:
            last.garbage.append(allocation)

    def compile(self, shader: Shader, saved: bytes) -> tuple[Pipeline, bytes]:
        return self._pipelines.create(shader, saved)

    def record(self, pipeline: Pipeline, allocations: Sequence[Allocation], scalars: bytes, cubes: int) -> None:
        batch = self._open or self._begin()
        self._bind(batch, pipeline, self._order(batch.commands, allocations, pipeline.writes), scalars)
        if cubes <= MAX_COLUMNS:
            self._device.CmdDispatch(batch.commands, cubes, 1, 1)
        else:
            self._device.CmdDispatch(batch.commands, *fold_cubes(cubes), 1)

    def record_raw(
        self, pipeline: Pipeline, allocations: Sequence[Allocation], scalars: bytes, launch: RawLaunch
    ) -> None:
        batch = self._open or self._begin()
        self._order(batch.commands, allocations, pipeline.writes)
        exact = (describe(a.slab, a.offset, size) for a, size in zip(allocations, launch.sizes, strict=True))
        self._bind(batch, pipeline, b"".join(exact), scalars)
        self._device.CmdDispatch(batch.commands, *launch.grid)

    def _bind(self, batch: Batch, pipeline: Pipeline, descriptors: bytes, scalars: bytes) -> None:
        device, commands, layout = self._device, batch.commands, pipeline.layout
        # Each record of what is bound is dropped before it changes, so that Ctrl-C cannot leave it wrong.
        if pipeline is not self._pipeline:
            self._pipeline = None
            batch.held.add(pipeline)
            device.CmdBindPipeline(commands, _COMPUTE, pipeline.handle)
            self._pipeline, self._scalars = pipeline, b""
        if descriptors != self._descriptors:  # equal ones have equal length, and so the same layout
            self._descriptors = b""
            batch.bind_set(layout, descriptors)
            self._descriptors = descriptors
        if scalars != self._scalars:
            self._scalars = b""
            device.CmdPushConstants(commands, layout.handle, _COMPUTE_STAGE, 0, len(scalars), scalars)
            self._scalars = scalars

    def prerecord(self, commands: Sequence[Command]) -> _Recorded:
        return _Recorded(commands)

    def replay(self, recorded: _Recorded) -> None:
        if not recorded.has_run:  # many arrangements of buffers never come again
            recorded.has_run = True
            self.record_all(recorded.commands)
        else:
            batch = self._open or self._begin()
            self._separate(batch.commands)  # validation would not see one within the secondary
            secondary = recorded.batch or self._record_secondary(batch, recorded)
            batch.held.add(recorded)
            self._pipeline, self._descriptors = None, b""
            self._device.CmdExecuteCommands(batch.commands, 1, secondary.pointer)
            self.barriers += 1

    @uninterrupted
    def _record_secondary(self, primary: Batch, recorded: _Recorded) -> Batch:
        """It comes after a barrier and ends with one, so it needs no account of what it touches."""
        batch = self._idle_secondary.pop() if self._idle_secondary else Batch(self._device, self._physical.family, True)
        batch.held.clear()
        batch.begin()
        self._open, self._pipeline, self._descriptors = batch, None, b""
        try:
            self.record_all(recorded.commands)
            self._separate(batch.commands)
            self._device.EndCommandBuffer(batch.commands)
        except BaseException:
            self._idle_secondary.append(batch)
            raise
        finally:
            self._open, self._pipeline, self._descriptors = primary, None, b""
        recorded.batch = batch
        weakref.finalize(recorded, self._idle_secondary.append, batch)
        return batch

    def record_timed(self, command: Command) -> None:
        if not self._physical.tick_bits:
            return super().record_timed(command)
        self._clock = self._clock or Clock(self._device, self._physical.tick_nanoseconds, self._physical.tick_bits)
        return self._between_stamps(self._open or self._begin(), self._clock, command)

    @uninterrupted
    def _between_stamps(self, batch: Batch, clock: Clock, command: Command) -> None:
        clock.stamp(batch.commands)
        self._separate(batch.commands)
        self.record_all([command])
        clock.stamp(batch.commands)

    def timings(self) -> Sequence[Span]:
        self.wait()
        return self._clock.spans() if self._clock else super().timings()

    def _order(self, commands: int, allocations: Sequence[Allocation], writes: Sequence[bool]) -> bytes:
        """Put a barrier before a command that needs one. Returns the allocations' descriptors."""
        now, descriptors = self.barriers, b""
        for allocation, written in zip(allocations, writes):  # noqa: B905 - `strict` costs time here
            if allocation.written_at == now or (written and allocation.read_at == now):
                now = self._separate(commands)
                break
        for allocation, written in zip(allocations, writes):  # noqa: B905
            descriptors += allocation.descriptor
            if written:
                allocation.written_at = now
            else:
                allocation.read_at = now
        return descriptors

    def _separate(self, commands: int) -> int:
        self._device.CmdPipelineBarrier(commands, *_BETWEEN_COMMANDS)
        self.barriers += 1
        return self.barriers

    def _transfer(self, batch: Batch, source: tuple[int, int], destination: tuple[int, int], size: int) -> None:
        """Copy between two (buffer, offset) places."""
        self._region[0] = source[1], destination[1], size
        self._device.CmdCopyBuffer(batch.commands, source[0], destination[0], 1, self._region)

    def copy(self, source: Allocation, destination: Allocation, size: int) -> None:
        batch = self._open or self._begin()
        self._order(batch.commands, (source, destination), (False, True))
        self._transfer(batch, (source.slab.buffer, source.offset), (destination.slab.buffer, destination.offset), size)

    def write(self, allocation: Allocation, data: HostArray, offset: int = 0) -> None:
        offset += allocation.offset
        if data.size <= _INLINE_BYTES:
            words, commands = data.tobytes() + bytes(-data.size % 4), (self._open or self._begin()).commands
            self._order(commands, (allocation,), (True,))
            self._device.CmdUpdateBuffer(commands, allocation.slab.buffer, offset, len(words), words)
            return
        for start in range(0, data.size, STAGING_BYTES):
            chunk = data[start : start + STAGING_BYTES]
            if self._open and self._open.staged + chunk.size > STAGING_BYTES:
                self.submit()
            staging = (self._open and self._open.staging) or self._stagings.take()
            batch = self._open or self._begin()
            batch.staging, at = staging, batch.staged
            if start == 0:
                self._order(batch.commands, (allocation,), (True,))
            batch.staged += aligned(chunk.size)
            copy_bytes(staging.bytes[at : at + chunk.size], chunk)
            self._transfer(batch, (staging.buffer, at), (allocation.slab.buffer, offset + start), chunk.size)

    def read(self, requests: Sequence[tuple[Allocation, HostArray]]) -> None:
        downloaded, fetched = self._stagings.download.bytes, self._fetched
        if all(allocation in fetched and array.size <= fetched[allocation][1] for allocation, array in requests):
            self.wait()
            for allocation, array in requests:
                array[:] = downloaded[(at := fetched[allocation][0]) : at + array.size]
            return
        pieces = in_pieces(requests, STAGING_BYTES)
        while pieces:
            places = self._download([(allocation, start, chunk.size) for allocation, start, chunk in pieces])
            self.wait()
            for at in places:
                chunk = pieces.popleft()[2]
                copy_bytes(chunk, downloaded[at : at + chunk.size])

    def submit_for_reading(self, expected: Sequence[tuple[Allocation, int]]) -> None:
        places = self._download([(allocation, 0, size) for allocation, size in expected])
        self.submit()
        self._fetched = {allocation: (at, size) for (allocation, size), at in zip(expected, places, strict=False)}

    def _download(self, pieces: Sequence[tuple[Allocation, int, int]]) -> list[int]:
        """Queue copies to the download buffer, of as many (allocation, start, size) as fit. Returns their places."""
        batch, staging, places, at = self._open or self._begin(), self._stagings.download, [], 0
        self._separate(batch.commands)  # always: writes to the report buffer are not tracked
        for allocation, start, size in pieces:
            if at + size > STAGING_BYTES:
                break
            allocation.read_at = self.barriers
            self._transfer(batch, (allocation.slab.buffer, allocation.offset + start), (staging.buffer, at), size)
            places.append(at)
            at += aligned(size)
        self._device.CmdPipelineBarrier(batch.commands, *_BEFORE_HOST)
        return places

    def _begin(self) -> Batch:
        self._fetched = {}  # whatever is recorded next may change them
        while self._running and self._running[0].has_finished():
            self._retire()
        while len(self._running) >= _IN_FLIGHT:
            self._finish_oldest()
        batch, self._begun = self._begun or self._fresh_batch(), None
        self._pipeline, self._descriptors, self._open = None, b"", batch
        return batch

    def _fresh_batch(self) -> Batch:
        batch = self._idle.pop() if self._idle else Batch(self._device, self._physical.family)
        batch.begin()
        return batch

    def submit(self) -> None:
        if self._open is not None:
            self._send()

    @irreversible
    def _send(self) -> None:
        batch, self._open = self._open, None
        assert batch is not None
        batch.submit(self._queue)
        self._running.append(batch)

    def wait(self) -> None:
        self.submit()
        if self._running and self._begun is None:
            with contextlib.suppress(OutOfMemoryError):  # waiting may be what makes room
                self._begun = self._fresh_batch()
        while self._running:
            self._finish_oldest()

    def _finish_oldest(self) -> None:
        oldest, sleep_at = self._running[0], time.perf_counter() + self._spin_seconds
        while not oldest.has_finished(wait=time.perf_counter() >= sleep_at):
            pass
        self._retire()

    def _retire(self) -> None:
        batch = self._running.popleft()
        batch.held.clear()
        if (staging := batch.staging) is not None:
            batch.staging = None
            self._stagings.idle.append(staging)
        while batch.garbage:
            self._heap.release(batch.garbage.pop())
        self._idle.append(batch)
