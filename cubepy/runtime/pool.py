"""Keeps freed device memory for reuse, since asking the driver is slow."""

from __future__ import annotations

import functools
import gc
import weakref
from collections import defaultdict, deque
from collections.abc import Callable
from typing import Any, NamedTuple

from cubepy.backends.driver import GRANULE, Driver
from cubepy.backends.software import require_host_memory
from cubepy.errors import OutOfMemoryError
from cubepy.runtime.faults.taints import Taint

# Reserved memory may pass the peak in use by this factor, or by this many bytes, before idle blocks go.
_HEADROOM = 1.2
_SLACK = 4 << 20
_MAX_LEAVING = 256 << 20


class MemoryUsage(NamedTuple):
    """Bytes that live arrays hold, and those plus the ones kept for reuse."""

    used: int
    reserved: int


class Buffer:
    """A block on loan from the pool. The queue is ordered, so it can be lent again at once."""

    __slots__ = ("__weakref__", "allocation", "size", "taint")

    def __init__(self, allocation: Any, size: int) -> None:
        self.allocation = allocation
        self.size = size
        self.taint: Taint | None = None


@functools.lru_cache(maxsize=1024)
def size_class(size: int) -> int:
    """Eight sizes per doubling, so that less than an eighth of a block is wasted."""
    step = max(GRANULE, 1 << max(0, size.bit_length() - 4))
    return max(GRANULE, -(-size // step) * step)


class Pool:
    def __init__(self, driver: Driver, limit: int | None, wait: Callable[[], None]) -> None:
        """`wait` finishes queued work, and only then is a freed block really gone."""
        self._driver, self._wait = driver, wait
        self._limit = limit
        self._idle: dict[int, list[Any]] = defaultdict(list)  # the least recently returned size first
        # Were a block held by its buffer alone, collecting a cycle would finalise both, and a dead block would return.
        self._loans: dict[weakref.ref[Buffer], tuple[Any, int]] = {}
        # A buffer can die on any thread, in the middle of anything. Its return takes no lock, and runs no
        # Python: a `__del__` would swallow a Ctrl-C that arrived in it.
        self._returns: deque[weakref.ref[Buffer]] = deque()
        self._used = self._reserved = self._peak = 0
        self.lent = 0  # bytes, since whoever watches this last reset it
        self._leaving = 0  # bytes freed since the last wait

    def usage(self) -> MemoryUsage:
        self._collect()
        return MemoryUsage(self._used, self._reserved)

    def take(self, size: int) -> Buffer:
        if self._returns:
            self._collect()
        if (size := size_class(size)) > (largest := self._driver.limits.max_array_bytes):
            size = largest
        idle = self._idle.get(size)
        allocation = idle.pop() if idle else self._grow(size)
        buffer = Buffer(allocation, size)
        self._loans[weakref.ref(buffer, self._returns.append)] = allocation, size
        self._used += size
        self.lent += size
        if self._used > self._peak:
            self._peak = self._used
        return buffer

    def _collect(self) -> None:
        while self._returns:
            # No call comes before the last line, so Ctrl-C cannot land between these.
            allocation, size = self._loans[self._returns[0]]
            blocks = self._idle[size]
            del self._loans[self._returns[0]], self._returns[0], self._idle[size]
            self._idle[size] = blocks
            self._used -= size
            blocks.append(allocation)

    def _grow(self, size: int) -> Any:
        limit = self._limit
        if limit is not None and self._used + size > limit:
            self._collect_cycles()
            if self._used + size > limit:
                raise self._exhausted(size, f"memory_limit is {limit:,}")
        peak = max(self._peak, self._used + size)
        ceiling = max(int(peak * _HEADROOM), peak + _SLACK)
        self._shrink(min(ceiling, limit or ceiling) - size)
        if self._reserved + self._leaving + size > (limit or ceiling + _MAX_LEAVING):
            self._finish_freeing()
        allocation = self.allocate(size)
        self._reserved += size
        return allocation

    def allocate(self, size: int) -> Any:
        """Straight from the driver."""
        return self.with_room(size, self._allocate, size)

    def _allocate(self, size: int) -> Any:
        if self._driver.is_software:
            require_host_memory(size, self._reserved)
        return self._driver.allocate(size)

    def with_room(self, size: int, action: Callable[..., Any], *args: Any) -> Any:
        """Run what needs `size` bytes. If it finds no room, give back all that can go, and run it again."""
        try:
            return action(*args)
        except MemoryError:
            pass  # leaving this block frees what its traceback holds
        self._collect_cycles()
        self.release_idle()
        self._finish_freeing()
        try:
            return action(*args)
        except MemoryError as error:
            raise self._exhausted(size, str(error)) from None

    def release_idle(self) -> None:
        self._collect()
        self._shrink(0)

    def _collect_cycles(self) -> None:
        """Python's collector counts objects, and does not know how much of the device a few of them hold."""
        gc.collect()
        self._collect()

    def _finish_freeing(self) -> None:
        self._wait()
        self._leaving = 0

    def _shrink(self, target: int) -> None:
        for size, blocks in self._idle.items():
            while blocks and self._reserved > target:
                self._reserved -= size
                self._leaving += size
                self._driver.free(blocks.pop())

    def _exhausted(self, size: int, reason: str) -> OutOfMemoryError:
        return OutOfMemoryError(
            f"out of memory: {size:,} bytes are needed with {self._used:,} in use ({reason}). "
            "Drop tensors that are no longer needed, or use a smaller batch."
        )
