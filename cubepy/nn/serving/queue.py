"""The bounded queue between callers and workers. Every change to a request's state happens under its one lock."""

from __future__ import annotations

import contextlib
import itertools
import math
import threading
import time
from collections import Counter, OrderedDict, deque
from collections.abc import Iterator, Sequence, Sized
from typing import Any

from cubepy.dsl.types import HostArray
from cubepy.errors import ClosedError, OverloadError
from cubepy.nn.serving.arrays import BatchKey, Outputs
from cubepy.nn.serving.batches import Batch, PaddedBatch, UniformBatch
from cubepy.nn.serving.grouping import grouped
from cubepy.nn.serving.requests import Request, wake_callers
from cubepy.nn.serving.statistics import LATENCY_WINDOW, Statistics, percentiles

_MAX_TIMER_SLACK = 2e-3  # seconds by which a wait is cut short to make up for a coarse timer
_BATCHES_REGROUPED = 8  # at once. A request is overtaken by no more than these hold.

Outcome = tuple[Request, Any, BaseException | None]  # with its value, or else its error


class BatchQueue:
    def __init__(self, batch_size: int, batch_timeout: float, limit: int) -> None:
        self._batch_size, self._batch_timeout, self.limit = batch_size, batch_timeout, limit
        self._lock = threading.RLock()  # the garbage collector may call `close` in a thread that holds it
        self._changed = threading.Condition(self._lock)
        self._batches: OrderedDict[Batch, None] = OrderedDict()  # oldest first
        self._open: dict[BatchKey, Batch] = {}  # those that take more rows
        self._waiting: dict[Request, list[Batch]] = {}  # those of its batches that no worker has taken
        self._timer_slack = 0.0
        self._counts = dict.fromkeys(("accepted", "answered", "failed", "expired", "cancelled", "refused"), 0)
        self._batch_sizes, self._latencies = Counter[int](), deque[float](maxlen=LATENCY_WINDOW)
        self._closed: str | None = None

    def _require_open(self) -> None:
        if self._closed is not None:
            raise ClosedError(self._closed)

    def _require_room(self) -> None:
        self._require_open()
        if len(self._waiting) >= self.limit:
            self._counts["refused"] += 1
            raise OverloadError(f"the queue is full, with {self.limit:,} requests waiting. Try again later.")

    def put(self, request: Request, key: BatchKey, inputs: list[HostArray], timeout: float | None) -> None:
        rows = request.rows = len(inputs[0])
        # Half of a short deadline is left for the model.
        due = request.arrived + (self._batch_timeout if timeout is None else min(self._batch_timeout, timeout / 2))
        whole: list[Batch] = []
        first = 0
        if request.extent is not None:
            inputs = [array.copy() for array in inputs]
        if rows > self._batch_size:
            whole = self._split(request, key, inputs)
            first = len(whole) * self._batch_size
            inputs, rows = [array[first:] for array in inputs], rows - first
        with self._lock:
            self._require_room()
            batch = earlier = self._open.get(key)
            if batch is None or batch.rows + rows > self._batch_size:
                batch = self._new_batch(request, key, due)
            batch.add(request, inputs, first)
            batches = self._waiting[request] = [*whole, batch]
            self._counts["accepted"] += 1
            if batch is not earlier:
                if earlier is not None:
                    earlier.due = 0.0
                self._batches.update(dict.fromkeys(batches))
                self._open[key] = batch
            elif whole:
                self._batches.update(dict.fromkeys(whole))
                self._batches.move_to_end(batch)  # a request's last rows are taken last
            if whole or batch.rows == self._batch_size:
                due = 0.0
            if batch is not earlier or due < batch.due:
                batch.due = min(due, batch.due)
                self._changed.notify_all()

    def _new_batch(self, request: Request, key: BatchKey, due: float = 0.0) -> Batch:
        return UniformBatch(key, self._batch_size, due) if request.extent is None else PaddedBatch(key, (), due)

    def _split(self, request: Request, key: BatchKey, inputs: list[HostArray]) -> list[Batch]:
        """Full batches of all but the last rows. They are copied outside the lock."""
        with self._lock:
            self._require_room()
        request.parts, batches = {}, []
        for first in range(0, request.rows - self._batch_size, self._batch_size):
            batches.append(self._new_batch(request, key))
            batches[-1].add(request, [array[first : first + self._batch_size] for array in inputs], first)
        return batches

    def take(self, warm_ups: Sized, wait: bool) -> Batch | None:
        """The oldest batch that is due. Waiting for one ends when there are warm-ups, or all is done."""
        with self._lock:
            while not warm_ups:
                now, soonest = time.perf_counter(), math.inf
                early = min(self._timer_slack, self._batch_timeout / 2)
                for batch in self._batches:
                    if batch.due - early <= now or self._closed is not None:
                        is_ready = not isinstance(batch, PaddedBatch) or batch.is_grouped
                        return self._start(batch if is_ready else self._regroup(batch, now))
                    soonest = min(soonest, batch.due - early)
                if not wait or self._closed is not None:
                    break
                if not self._changed.wait(min(soonest - now, threading.TIMEOUT_MAX) if self._batches else None):
                    late = min(time.perf_counter() - soonest, _MAX_TIMER_SLACK)
                    self._timer_slack += (late - self._timer_slack) / 4
            return None

    def _regroup(self, oldest: Batch, now: float) -> Batch:
        """Replaces it and the next batches that are due by groups of similar lengths. Returns the first of those."""
        following = itertools.islice(itertools.dropwhile(lambda b: b is not oldest, self._batches), _BATCHES_REGROUPED)
        pieces = []
        for batch in [b for b in following if b is oldest or (b.key == oldest.key and b.due <= now)]:
            assert isinstance(batch, PaddedBatch)
            self._remove(batch)
            for piece in batch.pieces:
                if not piece.request.is_settled:
                    self._waiting[piece.request].remove(batch)
                    pieces.append(piece)
        for group in reversed(grouped(pieces, self._batch_size)):
            batch = PaddedBatch(oldest.key, group)
            batch.is_grouped, self._batches[batch] = True, None
            self._batches.move_to_end(batch, last=False)
            for piece in group:
                self._waiting[piece.request].append(batch)
        return batch

    def _start(self, batch: Batch) -> Batch:
        self._remove(batch)
        rows = 0
        for request, start, stop, _ in batch.segments:
            if not request.is_settled:
                rows += stop - start
                request.has_started = True
                (left := self._waiting[request]).remove(batch)
                if not left:
                    del self._waiting[request]
        self._batch_sizes[rows] += 1
        return batch

    def _remove(self, batch: Batch) -> None:
        del self._batches[batch]
        if self._open.get(batch.key) is batch:
            del self._open[batch.key]

    def add_part(self, request: Request, first: int, part: Outputs) -> list[Outputs] | None:
        """All of a split request's parts in order, once this is the last."""
        with self._lock:
            if request.parts is None:
                return None
            request.parts[first] = part
            if len(request.parts) * self._batch_size < request.rows:
                return None
            return [part for _, part in sorted(request.parts.items())]

    def _settle(self, request: Request, outcome: str) -> None:
        request.is_settled, request.parts = True, None
        self._counts[outcome] += 1
        for batch in self._waiting.pop(request, ()):
            batch.withdrawn += 1
            if batch.withdrawn == len(batch.segments) and batch in self._batches:
                self._remove(batch)

    def answer(self, outcomes: Sequence[Outcome], failure: str = "failed") -> None:
        """Those that were settled meanwhile stay as they are."""
        settled = []
        with self._lock:
            now = time.perf_counter()
            for request, value, error in outcomes:
                if not request.is_settled:
                    self._settle(request, "answered" if error is None else failure)
                    request.value, request.error = value, error
                    settled.append(request)
            self._latencies.extend([now - request.arrived for request in settled if request.error is None])
        wake_callers(settled)

    def withdraw(self, request: Request) -> bool:
        """Whether it was still unanswered."""
        with self._lock:
            if request.is_settled:
                return False
            self._settle(request, "cancelled")
            return True

    @contextlib.contextmanager
    def while_open(self) -> Iterator[None]:
        """For giving workers warm-ups, which they then cannot miss."""
        with self._lock:
            self._require_open()
            yield
            self._changed.notify_all()

    def close(self) -> None:
        with self._lock:
            self._closed = self._closed or "this Serving is closed"
            self._changed.notify_all()

    def after_fork(self) -> None:
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._closed = "this Serving's workers stayed in the parent of this forked process. Make a new one here."

    def statistics(self) -> Statistics:
        with self._lock:
            counts = {**self._counts, "queue_depth": len(self._waiting)}
            batch_sizes, latencies = dict(sorted(self._batch_sizes.items())), list(self._latencies)
        return Statistics(**counts, batch_sizes=batch_sizes, latency_ms=percentiles(latencies))
