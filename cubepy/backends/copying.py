"""Copies bytes between host arrays. One core cannot fill a GPU's link, so several share a large copy."""

from __future__ import annotations

import functools
import os
from collections import deque
from collections.abc import Sequence
from typing import Any

from cubepy.dsl.types import HostArray

_SHARE_BYTES = 1 << 20  # less is copied before another thread wakes
_THREADS = min(4, (os.cpu_count() or 1) // 2)


@functools.cache
def _helpers() -> Any:
    from concurrent.futures import ThreadPoolExecutor

    return ThreadPoolExecutor(_THREADS - 1, "cubepy copier")


def in_pieces(requests: Sequence[tuple[Any, HostArray]], size: int) -> deque[tuple[Any, int, HostArray]]:
    """Each read's allocation, with the start and the destination of each piece that a staging buffer can hold."""
    return deque(
        (allocation, start, destination[start : start + size])
        for allocation, destination in requests
        for start in range(0, destination.size, size)
    )


def copy_bytes(destination: HostArray, source: HostArray) -> None:
    shares = min(_THREADS, source.size // _SHARE_BYTES)
    if shares < 2:
        destination[:] = source
        return
    step, started = -(-source.size // shares), []
    try:
        for start in range(step, source.size, step):
            part = slice(start, start + step)
            try:
                started.append(_helpers().submit(destination.__setitem__, part, source[part]))
            except RuntimeError:  # Python is exiting, or may start no thread
                destination[part] = source[part]
        destination[:step] = source[:step]
    finally:
        for share in started:
            share.result()
