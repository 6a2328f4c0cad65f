"""Commands that run again and again.

wgpu cannot run a command buffer twice. So the next one is encoded ahead, while the host waits for the GPU.
"""

from __future__ import annotations

import itertools
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import wgpu

from cubepy.backends.driver import Command
from cubepy.backends.interrupts import uninterrupted
from cubepy.backends.wgpu import native
from cubepy.backends.wgpu.physical import SLOT
from cubepy.dsl.passes.launch import fold_cubes

_MAX_READY = 8  # command buffers encoded ahead; Metal limits how many may be unfinished


class Recorded:
    def __init__(self, device: Any, commands: Sequence[Command]) -> None:
        self._device, self.commands = device, commands
        self.has_run = self.is_prepared = False
        self._parts: list[Any] = []  # each run of dispatches, as a list, and each copy, as its command
        self._groups: list[Any] = []

    def prepare(self, bind_group: Callable[..., Any]) -> bool:
        """Give it scalars and bind groups of its own, if it can keep them."""
        commands = self.commands
        if not commands or any(allocation.is_adopted for each in commands for allocation in each.allocations):
            return False
        scalars = b"".join(each.scalars.ljust(SLOT, b"\0") for each in commands)
        try:
            uniforms = self._device.create_buffer(size=len(scalars), usage="UNIFORM|COPY_DST")
        except wgpu.GPUError:
            return False
        native.write(self._device, uniforms, 0, scalars)
        self._parts, self._groups = [], []
        for is_copy, run in itertools.groupby(enumerate(commands), lambda each: each[1].pipeline is None):
            if is_copy:
                self._parts += (command for _, command in run)
                continue
            self._parts.append([])
            for k, (pipeline, allocations, _, cubes) in run:
                is_ours = type(cubes) is int
                sizes = [allocation.buffer.size for allocation in allocations] if is_ours else cubes.sizes
                self._groups.append(bind_group(pipeline, allocations, sizes, uniforms))
                grid = fold_cubes(cubes) if is_ours else cubes.grid
                self._parts[-1].append(native.encodable(pipeline.handle, self._groups[-1], k * SLOT, grid))
        self.is_prepared = True
        return True

    def encode(self) -> Any:
        encoder = self._device.create_command_encoder()
        for part in self._parts:
            if type(part) is list:
                compute_pass = encoder.begin_compute_pass()
                native.encode(compute_pass, part)
                compute_pass.end()
            else:
                source, destination = part.allocations
                encoder.copy_buffer_to_buffer(source.buffer, 0, destination.buffer, 0, part.cubes + -part.cubes % 4)
        return encoder.finish()


class Lookahead:
    """Expects whatever has just been replayed to be replayed again."""

    def __init__(self) -> None:
        self._spent: deque[weakref.ref[Recorded]] = deque(maxlen=_MAX_READY)
        self._ready: weakref.WeakKeyDictionary[Recorded, Any] = weakref.WeakKeyDictionary()

    def take(self, recorded: Recorded) -> Any:
        """A command buffer that runs it."""
        self._spent.append(weakref.ref(recorded))
        return self._ready.pop(recorded, None) or recorded.encode()

    def encode(self) -> None:
        while self._spent:
            if (recorded := self._spent.pop()()) is not None and recorded not in self._ready:
                self._encode(recorded)

    @uninterrupted
    def _encode(self, recorded: Recorded) -> None:
        for oldest in list(self._ready)[: 1 - _MAX_READY]:
            del self._ready[oldest]
        self._ready[recorded] = recorded.encode()
