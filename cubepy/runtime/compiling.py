"""Lets the driver compile on other threads, while Python goes on to a plan's next kernel."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable
from typing import Any


@functools.cache
def _workers() -> Any:
    from concurrent.futures import ThreadPoolExecutor

    return ThreadPoolExecutor(min(8, os.cpu_count() or 1), "cubepy compiler")


class Compilation:
    def __init__(self, make_pipeline: Callable[[], Any]) -> None:
        self._make_pipeline = make_pipeline
        self._started: Any = None
        with contextlib.suppress(RuntimeError):  # Python is exiting, or may start no thread
            self._started = _workers().submit(make_pipeline)

    def pipeline(self) -> Any:
        """A failure is raised once, and the next call tries again."""
        if (started := self._started) is None:
            return self._make_pipeline()
        if started.exception() is not None:
            self._started = None
        return started.result()
