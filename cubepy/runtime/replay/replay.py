"""Runs a plan again and again, as commands that the driver has recorded beforehand.

Recorded commands name their buffers, so those should change as little as they can from run to run. Temporaries
belong to the replay. Small arguments and results are copied through buffers of its own. The others are used where
they are, with a recording for each arrangement: results take turns among a few buffers, so arrangements repeat.
"""

from __future__ import annotations

import operator
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from cubepy.dsl.types import HostArray
from cubepy.runtime.pool import Buffer, size_class
from cubepy.runtime.queue import Queue, Recording
from cubepy.runtime.references import ALONE, references
from cubepy.runtime.replay.barrier_schedule import in_levels
from cubepy.runtime.replay.memory import share_buffers
from cubepy.runtime.replay.plan import Plan
from cubepy.runtime.replay.sizing import RunSizes, Sizing

_MAX_COPIED_BYTES = 1 << 20
_MAX_SPARES = 3  # buffers for each result
_MAX_RECORDINGS, _MAX_SIZE_CLASSES = 8, 32
_LONG_PLAN = 16  # so many dispatches keep the GPU busy while the host queues the copies of their results
_ALLOCATION = operator.attrgetter("allocation")


class Replay:
    """The plan's state keeps the buffers of the last `use`, and each run gives its inputs, as buffers or as values.

    Inputs and outputs that are `staged` get a different buffer in most runs, so small ones are copied. So are all
    whose size varies, or each result would hold the memory of the largest.
    """

    def __init__(self, queue: Queue, plan: Plan, staged: Collection[int], sizing: Sizing | None = None) -> None:
        levels, sizes, used = in_levels(plan), plan.sizes, plan.used
        self._queue, self._dispatches, self._sizes = queue, [each for level in levels for each in level], sizes
        copied = {slot for slot in staged if slot in used and sizes[slot] <= _MAX_COPIED_BYTES} - {*plan.overwritten}
        self._sizing, self._table = sizing, plan.table
        self._words: HostArray | None = None  # that the table holds
        if sizing is not None:
            copied |= used & {*sizing.ports, plan.table}
        homes, capacities = share_buffers(
            levels, sizes, {*copied, *plan.state, *plan.inputs, *plan.outputs, *plan.constants}
        )
        shared = [queue.allocate(size) for size in capacities]
        self._own: dict[int, Buffer] = {slot: queue.allocate(sizes[slot]) for slot in copied}
        self._own |= plan.constants | {slot: shared[home] for slot, home in homes.items()}
        self._copied_sizes = {slot: sizes[slot] for slot in copied}
        self._copied_in = [(k, slot) for k, slot in enumerate(plan.inputs) if slot in copied]
        self._direct_in = [k for k, slot in enumerate(plan.inputs) if slot in used and slot not in copied]
        self._copied_out = [slot for slot in plan.outputs if slot in copied]
        self._outputs, self._overwrites = plan.outputs, bool(plan.overwritten)
        self._spares: dict[int, list[Buffer]] = {slot: [] for slot in plan.outputs if slot not in copied}
        self._reserved: dict[int, Buffer] = {}
        self._state_in = [k for k, slot in enumerate(plan.state) if slot in used]
        self._state: list[Any] = []  # allocations and not buffers, which would keep old weights from the pool
        self._state_ids: tuple[int, ...] = ()
        self._direct = [plan.state[k] for k in self._state_in] + [plan.inputs[k] for k in self._direct_in]
        self._direct += self._spares
        self._recordings: dict[tuple[Any, ...], Recording] = {}  # the least recently used first
        kept = (*capacities, *(sizes[slot] for slot in {*copied, *plan.constants, *plan.outputs}))
        self.memory = sum(map(size_class, kept))

    def use(self, state: Sequence[Buffer]) -> None:
        """It does not hold them: the caller sees that they are alive in each run."""
        self._state = list(map(_ALLOCATION, map(state.__getitem__, self._state_in)))
        self._state_ids = tuple(map(id, self._state))

    def reserve_results(self) -> None:
        """Does now a part of the next run's work, if that needs no more memory."""
        if all(ALONE in references(spares) for spares in self._spares.values()):
            self._reserved = self._free_spares()

    def run(self, arguments: Sequence[Buffer | HostArray] = (), at: RunSizes | None = None) -> list[Buffer]:
        queue, own, sizes = self._queue, self._own, self._copied_sizes
        with queue.lock:
            results, self._reserved = self._reserved or self._free_spares(), {}
            given = map(arguments.__getitem__, self._direct_in)
            buffers = [queue.upload(each) if isinstance(each, np.ndarray) else each for each in given]
            direct = list(map(_ALLOCATION, (*buffers, *results.values())))
            key = self._state_ids, *map(id, direct)  # a recording holds its allocations, so their ids stay theirs
            if at is not None:
                if self._sizing and not (self._recordings or direct):  # to record takes longer than many a run
                    for likely in self._sizing.around(at.dims):
                        self._recordings[*key, likely.cubes, None] = self._record(self._state, likely)
                key += at.cubes, queue.timeline and at.dims  # a profile shows the work at these very sizes
                sizes = self._copied_sizes | at.bytes
                if at.words is not self._words and self._table in own:
                    self._words = None  # in case the write fails
                    queue.write(own[self._table], at.words)
                    self._words = at.words
            recording = self._recordings.pop(key, None) or self._record(self._state + direct, at)
            self._recordings[key] = recording
            for k, slot in self._copied_in:
                if isinstance(argument := arguments[k], np.ndarray):
                    queue.write(own[slot], argument)
                else:
                    queue.copy(argument, own[slot], sizes[slot])
            if self._overwrites:  # then nothing may fail once it has run
                results |= {slot: queue.allocate(sizes[slot]) for slot in self._copied_out}
            queue.replay(recording)
            if len(self._dispatches) >= _LONG_PLAN:
                queue.submit_if_awaited()
            for slot in self._copied_out:
                results[slot] = results.get(slot) or queue.allocate(sizes[slot])
                queue.copy(own[slot], results[slot], sizes[slot])
            queue.submit_soon([(results[slot], sizes[slot]) for slot in self._copied_out])
            return [results[slot] for slot in self._outputs]

    def _free_spares(self) -> dict[int, Buffer]:
        found = {}
        for slot, spares in self._spares.items():
            if ALONE in (counts := references(spares)):
                found[slot] = spare = spares[counts.index(ALONE)]
                spare.taint = None
            else:
                found[slot] = self._queue.allocate(self._sizes[slot])
                spares[_MAX_SPARES - 1 :] = [found[slot]]
        return found

    def _record(self, direct: list[Any], at: RunSizes | None) -> Recording:
        if len(self._recordings) >= _MAX_RECORDINGS * (1 if at is None else _MAX_SIZE_CLASSES):
            del self._recordings[next(iter(self._recordings))]
        allocations = {slot: buffer.allocation for slot, buffer in self._own.items()}
        allocations.update(zip(self._direct, direct, strict=True))
        dispatches = self._sizing.dispatches(self._dispatches, at) if self._sizing and at else self._dispatches
        return self._queue.prerecord(dispatches, allocations, direct)
