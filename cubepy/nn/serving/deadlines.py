"""A thread that fails requests at their deadlines, even while the model is stuck."""

from __future__ import annotations

import heapq
import itertools
import threading
import time

from cubepy.errors import DeadlineError
from cubepy.nn.serving.queue import BatchQueue, Outcome
from cubepy.nn.serving.requests import Request

_SWEEP_MINIMUM = 256


class Deadlines:
    def __init__(self, queue: BatchQueue) -> None:
        self._queue = queue
        self._changed = threading.Condition()
        self._heap: list[tuple[float, int, Request]] = []
        self._order = itertools.count()
        self._sweep_at = _SWEEP_MINIMUM
        self._is_stopped = False
        self._thread: threading.Thread | None = None

    def watch(self, request: Request, timeout: float) -> None:
        with self._changed:
            if self._is_stopped:
                return
            if len(self._heap) >= self._sweep_at:  # or distant deadlines would pile up
                self._heap = sorted(entry for entry in self._heap if not entry[2].is_settled)
                self._sweep_at = _SWEEP_MINIMUM + 2 * len(self._heap)
            heapq.heappush(self._heap, (request.arrived + timeout, next(self._order), request))
            if self._thread is None:
                self._thread = threading.Thread(target=self._run, name="cubepy deadlines", daemon=True)
                self._thread.start()
            elif self._heap[0][2] is request:
                self._changed.notify()

    def _run(self) -> None:
        while not self._is_stopped:
            self._queue.answer(self._next_expired(), failure="expired")

    def _next_expired(self) -> list[Outcome]:
        with self._changed:
            now, expired = time.perf_counter(), list[Outcome]()
            while self._heap and self._heap[0][0] <= now:
                deadline, _, request = heapq.heappop(self._heap)
                if not request.is_settled:
                    where = "while the model ran" if request.has_started else "in the queue"
                    error = DeadlineError(f"the deadline of {1e3 * (deadline - request.arrived):.4g} ms passed {where}")
                    expired.append((request, None, error))
            if not expired and not self._is_stopped:
                self._changed.wait(min(self._heap[0][0] - now, threading.TIMEOUT_MAX) if self._heap else None)
            return expired

    def stop(self) -> None:
        with self._changed:
            self._is_stopped, self._heap = True, []
            self._changed.notify()

    def join(self) -> None:
        if self._thread is not None and self._thread is not threading.current_thread():
            self._thread.join()
