"""Host-visible buffers, through which all bytes pass between the host and arrays."""

from __future__ import annotations

from collections.abc import Callable

from cubepy.backends.vulkan.memory import Heap, Staging
from cubepy.errors import OutOfMemoryError

STAGING_BYTES = 8 << 20
_ALIGNMENT = 64


def aligned(size: int) -> int:
    return size + -size % _ALIGNMENT


class Stagings:
    """One for each direction exists from the start, so a transfer never fails for want of memory."""

    def __init__(self, heap: Heap, wait: Callable[[], None]) -> None:
        """`wait` finishes all work, which brings back those that are on loan."""
        self._heap, self._wait = heap, wait
        self.download = heap.staging(STAGING_BYTES)
        self.idle = [heap.staging(STAGING_BYTES)]

    def take(self) -> Staging:
        if not self.idle:
            try:
                return self._heap.staging(STAGING_BYTES)
            except OutOfMemoryError:
                self._wait()
                if not self.idle:
                    raise
        return self.idle.pop()
