"""A bundle's buffers on a device. They are filled a block at a time, and afterwards nothing needs the file."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from cubepy.deploy.format.contents import Buffer, Kind
from cubepy.deploy.format.source import BLOCK_BYTES, Bytes, Data, Region, in_blocks
from cubepy.dsl.annotations import Array, u32
from cubepy.dsl.intrinsics import index
from cubepy.dsl.types import U32
from cubepy.runtime import pool
from cubepy.runtime.arrays import Dense
from cubepy.runtime.launch.kernel import kernel
from cubepy.runtime.queue import Queue

_MAX_STAGED_BYTES = 16 << 20  # a driver may hold a copy of each write until the device has taken it


@kernel(checked=False)
def clear(words: Array[u32], first: int) -> None:
    words[first + index()] = 0


class Storage:
    def __init__(self, described: Sequence[Buffer], queue: Queue) -> None:
        self._queue, self._staged = queue, 0
        self._layout = [(size, kind, len(data)) for size, kind, data in described]
        self.buffers: list[pool.Buffer] = [queue.allocate(each.size) for each in described]
        self._starts: dict[int, pool.Buffer] = {}  # the data of what runs change
        for number, (size, kind, data) in enumerate(described):
            self._zero(self.buffers[number], len(data), size)
            self._write(self.buffers[number], data, 0)
            if kind >= Kind.STATE and len(data):
                self._starts[number] = queue.allocate(len(data))
                queue.copy(self.buffers[number], self._starts[number], len(data))

    def reset(self) -> None:
        for number, (size, kind, length) in enumerate(self._layout):
            if kind == Kind.STATE:
                self._zero(self.buffers[number], length, size)
                if length:
                    self._queue.copy(self._starts[number], self.buffers[number], length)

    def as_loaded(self) -> tuple[Buffer, ...]:
        """For another device. Their data is read back as it is needed, one buffer at a time."""
        latest: dict[int, memoryview] = {}

        def region(number: int, length: int) -> Region:
            def read(start: int, end: int) -> Bytes:
                if number not in latest:
                    latest.clear()
                    array = np.empty(length, np.uint8)
                    self._queue.finish([(self._starts.get(number, self.buffers[number]), array)])
                    latest[number] = array.data
                return latest[number][start:end]

            return Region(read, 0, length)

        return tuple(Buffer(size, kind, region(k, length)) for k, (size, kind, length) in enumerate(self._layout))

    def _zero(self, buffer: pool.Buffer, start: int, end: int) -> None:
        if end - start > BLOCK_BYTES and not self._queue.runs_numpy:
            clear.forall((end - start) // 4)(Dense(self._queue, buffer, U32, (end // 4,)), start // 4)
        else:
            self._write(buffer, Region(lambda first, last: bytes(last - first), 0, end - start), start)

    def _write(self, buffer: pool.Buffer, data: Data, offset: int) -> None:
        for block in in_blocks([data]):
            self._queue.write(buffer, np.frombuffer(block, np.uint8), offset)
            offset, self._staged = offset + len(block), self._staged + len(block)
            if self._staged >= _MAX_STAGED_BYTES:
                self._queue.look()
                self._staged = 0
