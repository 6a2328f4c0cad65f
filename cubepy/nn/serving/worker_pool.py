"""The threads of one `Serving`. They do not refer to it, so one that is dropped can close itself."""

from __future__ import annotations

import atexit
import ctypes
import os
import sys
import threading
from collections.abc import Sequence
from concurrent.futures import Future

from cubepy.dsl.types import HostArray
from cubepy.nn.serving.arrays import BatchKey
from cubepy.nn.serving.deadlines import Deadlines
from cubepy.nn.serving.queue import BatchQueue
from cubepy.nn.serving.worker import Worker
from cubepy.runtime.replay.capture import untraced

_running: set[WorkerPool] = set()


class WorkerPool:
    def __init__(self, queue: BatchQueue, workers: Sequence[Worker]) -> None:
        self._queue, self._workers = queue, workers
        self.deadlines = Deadlines(queue)
        self.idents: set[int] = set()  # of the workers that have not ended
        self._left = list(workers)
        self._threads = [
            threading.Thread(target=self._work, args=(worker,), name=f"cubepy serving {k}", daemon=True)
            for k, worker in enumerate(workers)
        ]
        _running.add(self)
        for thread in self._threads:
            thread.start()

    def _work(self, worker: Worker) -> None:
        self.idents.add(threading.get_ident())
        if sys.platform == "win32":  # or a wait for a batch or a deadline ends only at the next tick, of 15.6 ms
            ctypes.windll.winmm.timeBeginPeriod(1)
        try:
            untraced(worker.serve)
        finally:
            if sys.platform == "win32":
                ctypes.windll.winmm.timeEndPeriod(1)
            self.idents.discard(threading.get_ident())
            self._left.remove(worker)
            if not self._left:
                self.deadlines.stop()
                _running.discard(self)

    def warm_up(self, key: BatchKey, inputs: list[HostArray]) -> None:
        futures = [Future[None]() for _ in self._workers]
        with self._queue.while_open():
            for worker, future in zip(self._workers, futures, strict=True):
                worker.warm_ups.append((key, inputs, future))
        for future in futures:
            future.result()

    def close(self) -> None:
        self._queue.close()
        if threading.get_ident() not in self.idents and self in _running:  # a worker cannot wait for itself
            for thread in self._threads:
                thread.join()
            self.deadlines.join()


@atexit.register
def _close_all() -> None:
    """A driver crashes if a thread still uses it while Python shuts down."""
    for pool in list(_running):
        pool.close()


def _after_fork() -> None:
    while _running:
        _running.pop()._queue.after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
