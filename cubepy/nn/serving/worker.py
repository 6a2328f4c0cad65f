"""The loop that runs batches on one device, and gives each caller its rows or its own error."""

from __future__ import annotations

import bisect
import logging
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, Future
from typing import Any, NamedTuple

import numpy as np

from cubepy.dsl.types import HostArray
from cubepy.errors import ServingError
from cubepy.nn.serving.arrays import BatchKey, Outputs, Shapes, joined, read_outputs
from cubepy.nn.serving.axes import Axes, doubling
from cubepy.nn.serving.batches import Batch, PaddedBatch
from cubepy.nn.serving.queue import BatchQueue, Outcome
from cubepy.nn.serving.runners import Runner
from cubepy.nn.serving.trimming import PaddingError, Trimmer
from cubepy.runtime.faults.taints import own_faults

_log = logging.getLogger("cubepy.serving")


def _for_caller(error: BaseException) -> BaseException:
    """Some exceptions would end the caller's thread, task or loop, instead of reporting a failure."""
    if isinstance(error, Exception) and not isinstance(error, StopIteration | CancelledError):
        return error
    wrapped = ServingError(f"the model or a hook raised {error!r}")
    wrapped.__cause__ = error
    return wrapped


class Finished(NamedTuple):
    batch: Batch
    outputs: Outputs
    trimmed: dict[Shapes, Shapes]  # by the shapes of a request, those of its answer if they are not the batch's


class Worker:
    def __init__(
        self, queue: BatchQueue, runner: Runner, sizes: Sequence[int], axes: Axes, after: Callable[[Any], Any] | None
    ) -> None:
        self._queue, self._runner, self._sizes, self._axes, self._after = queue, runner, sizes, axes, after
        self._trimmer, self._has_blamed_padding = Trimmer(runner, axes, sizes[0]), False
        self.warm_ups: deque[tuple[BatchKey, list[HostArray], Future[None]]] = deque()

    def serve(self) -> None:
        """Until the queue is closed and empty."""
        with self._runner.device:
            while True:
                if (batch := self._queue.take(self.warm_ups, wait=True)) is not None:
                    self._run_from(batch)
                elif self.warm_ups:
                    self._warm_up(*self.warm_ups.popleft())
                else:
                    return

    def _warm_up(self, key: BatchKey, inputs: list[HostArray], done: Future[None]) -> None:
        try:
            with own_faults():
                for example in self._axes.examples(key, inputs) if self._runner.compiles_late else [inputs]:
                    for size in doubling(self._sizes) if isinstance(self._sizes, range) else self._sizes:
                        read_outputs(self._runner.start(key, [np.repeat(x[:1], size, axis=0) for x in example]), size)
        except BaseException as error:
            done.set_exception(_for_caller(error))
        else:
            done.set_result(None)

    def _size_for(self, batch: Batch) -> int:
        return self._sizes[bisect.bisect_left(self._sizes, batch.rows)]

    def _run_from(self, batch: Batch | None) -> None:
        """Batch after batch, while some are due. Callers are woken once the next has started, to keep a GPU busy."""
        held: list[Finished] = []
        while batch is not None:
            if not self._runner.starts_at_once(batch.key, self._size_for(batch)):
                self._release(held)
            self._run(batch, held)
            batch = self._queue.take(self.warm_ups, wait=False)
        self._release(held)

    def _run(self, batch: Batch, held: list[Finished]) -> bool:
        """Leaves the outputs in `held`, and tells whether all ran. A failure is halved until its requests are alone."""
        segments = [segment for segment in batch.segments if not segment[0].is_settled]
        is_whole = len(segments) == len(batch.segments)
        if not segments:
            return False
        try:
            held.append(self._attempt(batch if is_whole else batch.of(segments), held))
            return is_whole
        except BaseException as error:
            self._release(held)
            if len(segments) == 1:
                self._queue.answer([(segments[0][0], None, _for_caller(error))])
                return False
            failure = None if isinstance(error, PaddingError) else repr(error)
        have_run = True
        for half in (segments[: len(segments) // 2], segments[len(segments) // 2 :]):
            try:
                smaller = batch.of(half)
            except MemoryError as error:
                self._queue.answer([(segment[0], None, error) for segment in half])
                have_run = False
            else:
                have_run &= self._run(smaller, held)
                self._release(held)
        if have_run and failure and isinstance(batch, PaddedBatch) and batch.is_mixed and not self._has_blamed_padding:
            self._has_blamed_padding = True  # a value that the model refuses would only make it slow
            _log.warning("a padded batch failed, and its parts ran. Check the padding values. It raised %s", failure)
        return have_run and is_whole

    def _attempt(self, batch: Batch, held: list[Finished]) -> Finished:
        size, trimmed = self._size_for(batch), dict[Shapes, Shapes]()
        if isinstance(batch, PaddedBatch) and not self._axes.may_pad and batch.is_mixed:
            raise PaddingError
        with own_faults():
            result = self._runner.start(batch.key, batch.inputs(size))
            self._release(held)
            outputs, queue = read_outputs(result, size), self._runner.device._queue
            if isinstance(batch, PaddedBatch):
                outputs, trimmed = self._trimmer.answer_shapes(batch, outputs)
            if queue.reports.awaits_caller():  # a function may launch a kernel after its last read
                queue.finish()
            return Finished(batch, outputs, trimmed)

    def _answer(self, rows: Any) -> Any:
        assert self._after is not None
        with own_faults():  # it runs in the middle of the next batch
            return self._after(rows)

    def _release(self, held: list[Finished]) -> None:
        if not held:
            return
        batch, outputs, trimmed = held.pop()
        outcomes: list[Outcome] = []
        for request, start, stop, first in batch.segments:
            if request.is_settled:
                continue
            try:
                own = outputs.rows(start, stop, trimmed.get(request.extent.shapes) if request.extent else None)
                if stop - start < request.rows:
                    if (parts := self._queue.add_part(request, first, own)) is None:
                        continue
                    own = joined(parts)
                outcomes.append((request, own.value() if self._after is None else self._answer(own.value()), None))
            except BaseException as error:
                outcomes.append((request, None, _for_caller(error)))
        self._queue.answer(outcomes)
