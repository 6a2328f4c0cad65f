"""The driver protocol over one Metal command queue.

Buffers are shared with the host. Metal itself orders commands that touch the same buffer, and keeps
alive whatever a command buffer uses, so there are no barriers here and nothing to free.
"""

from __future__ import annotations

import atexit
import functools
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from cubepy.backends.driver import Adapter, Command, Driver, Span
from cubepy.backends.interrupts import irreversible, uninterrupted
from cubepy.backends.metal.gpu import Gpu
from cubepy.backends.msl import entry_point
from cubepy.backends.shader import Shader
from cubepy.dsl.passes.launch import fold_cubes
from cubepy.dsl.types import HostArray
from cubepy.errors import DeviceError, OutOfMemoryError

_IN_FLIGHT = 8  # command buffers; waiting at that point bounds the memory that they hold
_MAX_PIPELINES = 1024


def open_driver(adapter: Adapter, debug: bool) -> Driver:
    return MetalDriver(adapter.handle)


@dataclass(eq=False, slots=True)
class _Allocation:
    buffer: Any
    bytes: HostArray  # the buffer's own memory
    batch: int = -1  # the last one that used it


@dataclass(eq=False, slots=True)
class _Pipeline:
    state: Any
    cube: tuple[int, int, int]


def _explain(error: Any) -> str:
    return "it gave no reason" if error is None else str(error.localizedDescription())


class MetalDriver(Driver):
    compiles_in_parallel = True

    def __init__(self, gpu: Gpu) -> None:
        self._device, self._metal = gpu.device, gpu.metal
        # Command buffers and encoders are autoreleased, and nothing else in a Python process drains a pool.
        self._pool = gpu.objc.autorelease_pool
        self.target, self.limits = gpu.capabilities()
        self.identity = "metal"  # only text is saved: macOS keeps its own cache of compiled shaders
        self._queue = self._device.newCommandQueue()
        if self._queue is None:
            raise DeviceError("Metal could not make a command queue")
        self._options = self._metal.MTLCompileOptions.alloc().init()
        self._options.setLanguageVersion_(self._metal.MTLLanguageVersion3_0)
        self._options.setFastMathEnabled_(False)  # it is on by default, and code that withstands it is longer
        self._state_for = functools.lru_cache(_MAX_PIPELINES)(self._build)
        self._commands: Any = None
        self._encoder: Any = None
        self._is_copying = False  # which kind of encoder that is
        self._bound: _Pipeline | None = None
        self._running: deque[Any] = deque()
        self._batch = 0  # the open command buffer's number; the last few before it are running
        self._timed: list[Any] = []
        atexit.register(self._end_encoder)  # Metal aborts the process if an open one is dropped

    def allocate(self, size: int) -> _Allocation:
        budget = self._device.recommendedMaxWorkingSetSize()  # Metal gives more, and then swaps or fails a command
        if self._device.currentAllocatedSize() + size > budget:
            raise OutOfMemoryError(f"Metal's budget for this GPU is {budget:,} bytes")
        with self._pool():
            buffer = self._device.newBufferWithLength_options_(size, self._metal.MTLResourceStorageModeShared)
            if buffer is None:
                raise OutOfMemoryError(f"Metal refused a buffer of {size:,} bytes")
            return _Allocation(buffer, np.frombuffer(buffer.contents().as_buffer(size), np.uint8))

    def free(self, allocation: _Allocation) -> None:
        """It goes with its last reference."""

    def write(self, allocation: _Allocation, data: HostArray, offset: int = 0) -> None:
        if allocation.batch >= self._batch - len(self._running):  # queued work must see the old bytes
            try:
                staging = self.allocate(data.size + -data.size % 4)
            except OutOfMemoryError:
                self.wait()
            else:
                staging.bytes[: data.size] = data
                self.copy(staging, allocation, data.size, offset)
                return
        allocation.bytes[offset : offset + data.size] = data

    def read(self, requests: Sequence[tuple[_Allocation, HostArray]]) -> None:
        self.wait()
        for allocation, destination in requests:
            destination[:] = allocation.bytes[: destination.size]

    def copy(self, source: _Allocation, destination: _Allocation, size: int, offset: int = 0) -> None:
        self._encode(copying=True).copyFromBuffer_sourceOffset_toBuffer_destinationOffset_size_(
            source.buffer, 0, destination.buffer, offset, size + -size % 4
        )
        source.batch = destination.batch = self._batch

    def compile(self, shader: Shader, saved: bytes) -> tuple[_Pipeline, bytes]:
        state = self._state_for(shader.name, shader.code)
        if (allowed := state.maxTotalThreadsPerThreadgroup()) < shader.units:
            raise DeviceError(f"Metal allows kernel `{shader.name}` {allowed} units per cube, not {shader.units}")
        if "planes" in shader.features and self.limits.plane_size not in (None, state.threadExecutionWidth()):
            raise DeviceError(f"Metal gave kernel `{shader.name}` planes that are not {self.limits.plane_size} wide")
        return _Pipeline(state, (shader.units, 1, 1)), b""

    def _build(self, name: str, code: bytes) -> Any:
        with self._pool():
            # Warnings come as an error too, so only the result tells of failure.
            library, error = self._device.newLibraryWithSource_options_error_(code.decode(), self._options, None)
            function = None if library is None else library.newFunctionWithName_(entry_point(name))
            if function is None:
                raise DeviceError(f"Metal could not compile kernel `{name}`: {_explain(error)}")
            state, error = self._device.newComputePipelineStateWithFunction_error_(function, None)
            if state is None:
                raise DeviceError(f"Metal could not make a pipeline for kernel `{name}`: {_explain(error)}")
            return state

    def record(self, pipeline: _Pipeline, allocations: Sequence[_Allocation], scalars: bytes, cubes: int) -> None:
        encoder = self._encode(copying=False)
        if pipeline is not self._bound:
            self._bound = None  # or Ctrl-C could leave it wrong
            encoder.setComputePipelineState_(pipeline.state)
            self._bound = pipeline
        for index, allocation in enumerate(allocations):
            encoder.setBuffer_offset_atIndex_(allocation.buffer, 0, index)
            allocation.batch = self._batch
        if scalars:
            scalars += bytes(-len(scalars) % 8)  # a struct is padded to its widest member
            encoder.setBytes_length_atIndex_(scalars, len(scalars), len(allocations))
        encoder.dispatchThreadgroups_threadsPerThreadgroup_((*fold_cubes(cubes), 1), pipeline.cube)

    def record_timed(self, command: Command) -> None:
        """Metal times whole command buffers, so it gets one to itself."""
        self.wait()
        self.record_all([command])
        self._timed.append(self._commands)
        self.submit()

    def timings(self) -> Sequence[Span]:
        self.wait()
        timed, self._timed = self._timed, []
        return [(commands.GPUStartTime(), commands.GPUEndTime()) for commands in timed]

    def _encode(self, copying: bool) -> Any:
        if self._encoder is None or self._is_copying != copying:
            self._start_encoder(copying)
        return self._encoder

    @uninterrupted
    def _start_encoder(self, copying: bool) -> None:
        self._end_encoder()
        with self._pool():
            if self._commands is None:
                self._commands = self._queue.commandBuffer()
            if (commands := self._commands) is not None:
                self._encoder = commands.blitCommandEncoder() if copying else commands.computeCommandEncoder()
        if self._encoder is None:
            raise DeviceError("Metal could not start a command buffer")
        self._is_copying, self._bound = copying, None

    def _end_encoder(self) -> None:
        if self._encoder is not None:
            encoder, self._encoder = self._encoder, None
            encoder.endEncoding()

    def submit(self) -> None:
        if self._commands is not None:
            self._commit()
            if len(self._running) > _IN_FLIGHT:
                self._finish_oldest()

    @irreversible
    def _commit(self) -> None:
        with self._pool():
            self._end_encoder()
            commands, self._commands = self._commands, None
            commands.commit()
        self._running.append(commands)
        self._batch += 1

    def wait(self) -> None:
        self.submit()
        while self._running:
            self._finish_oldest()

    def _finish_oldest(self) -> None:
        with self._pool():
            commands = self._running[0]
            commands.waitUntilCompleted()
            if commands.status() == self._metal.MTLCommandBufferStatusError:
                self.has_lost_work, error = True, commands.error()
                is_memory = error is not None and error.code() == self._metal.MTLCommandBufferErrorOutOfMemory
                raise (OutOfMemoryError if is_memory else DeviceError)(f"Metal failed: {_explain(error)}")
            self._running.popleft()  # last, or Ctrl-C could hide its failure
