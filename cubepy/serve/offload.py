"""Runs functions in other processes. Python's JSON codec holds the GIL, so a thread would not free the server."""

from __future__ import annotations

import asyncio
import functools
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from typing import Any, TypeVar

from cubepy.errors import ServingError

T = TypeVar("T")


async def offloaded(function: Callable[..., T], *args: Any) -> T:
    """The function must be pure, and it, its arguments and its result or exception must pickle."""
    # Twice, since a pool fails every call when one worker ends, as on a service manager's SIGTERM to all processes.
    for _ in range(2):
        try:
            return await asyncio.get_running_loop().run_in_executor(pool := _pool(), function, *args)
        except BrokenProcessPool:
            if pool is _pool():
                _pool.cache_clear()
    raise ServingError("the process that converts large JSON ended abruptly")


@functools.cache
def _pool() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(min(4, os.cpu_count() or 1), multiprocessing.get_context("spawn"), _start_worker)


def _start_worker() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # after Ctrl-C the server still answers what has begun
    threading.Thread(target=_end_with, args=[multiprocessing.parent_process()], daemon=True).start()


def _end_with(server: multiprocessing.process.BaseProcess) -> None:
    """The pool would leave its workers behind if the server were killed."""
    server.join()
    os._exit(1)
