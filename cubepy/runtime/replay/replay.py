"""Runs a capture again and again, as commands that the driver has recorded beforehand.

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
from cubepy.runtime.replay.barrier_schedule import SMALL_BYTES, in_waves
from cubepy.runtime.replay.capture import Capture, Captured

_MAX_COPIED_BYTES = 1 << 20
_MAX_SPARES = 3  # buffers for each result
_MAX_RECORDINGS = 8
_LONG_STEPS = 16  # so many keep the GPU busy while the host queues the copies of their results
_ALLOCATION = operator.attrgetter("allocation")


def share_buffers(
    waves: Sequence[Sequence[Captured]], sizes: Sequence[int], apart: Collection[int]
) -> tuple[dict[int, int], list[int]]:
    """For each slot that is not set apart, a buffer that no live slot has; and those buffers' sizes."""
    lives: dict[int, int] = {}  # a bit for each step from a slot's first use to its last
    start = 0
    for wave in waves:
        for k, step in enumerate(wave, start):
            for slot in step.slots:
                if slot not in apart:
                    # To share within a wave would cost a barrier, which is worth it only for a large value.
                    first, last = (start, start + len(wave) - 1) if sizes[slot] <= SMALL_BYTES else (k, k)
                    lives[slot] = (2 << last) - (lives[slot] & -lives[slot] if slot in lives else 1 << first)
        start += len(wave)
    homes: dict[int, int] = {}
    capacities: list[int] = []
    taken: list[int] = []
    # The largest first, or a small value that lives long could keep a large buffer from all others.
    for slot in sorted(lives, key=sizes.__getitem__, reverse=True):
        life = lives[slot]
        home = homes[slot] = next((k for k in reversed(range(len(taken))) if not taken[k] & life), len(taken))
        if home == len(taken):
            capacities.append(sizes[slot])
            taken.append(0)
        taken[home] |= life
    return homes, capacities


class Replay:
    """`steady` slots keep the buffers of the last `use`, and each run gives the `arguments`, as buffers or as values.

    Slots that are `restless` get a different buffer in most runs.
    """

    def __init__(
        self,
        queue: Queue,
        capture: Capture,
        steady: Sequence[int],
        arguments: Sequence[int],
        outputs: Sequence[int],
        restless: Collection[int],
    ) -> None:
        waves = in_waves(capture)
        self._queue, self._steps, self._sizes = queue, [step for wave in waves for step in wave], capture.sizes
        used = {slot for step in capture.steps for slot in step.slots}
        copied = {slot for slot in restless if slot in used and self._sizes[slot] <= _MAX_COPIED_BYTES}
        homes, capacities = share_buffers(waves, capture.sizes, {*steady, *arguments, *outputs, *capture.fixed})
        shared = [queue.allocate(size) for size in capacities]
        self._own: dict[int, Buffer] = {slot: queue.allocate(self._sizes[slot]) for slot in copied}
        self._own |= capture.fixed | {slot: shared[home] for slot, home in homes.items()}
        self._copied_in = [(k, slot) for k, slot in enumerate(arguments) if slot in copied]
        self._direct_in = [k for k, slot in enumerate(arguments) if slot in used and slot not in copied]
        self._copied_out = [slot for slot in outputs if slot in copied]
        self._outputs = outputs
        self._spares: dict[int, list[Buffer]] = {slot: [] for slot in outputs if slot not in copied}
        self._reserved: dict[int, Buffer] = {}
        self._steady_in = [k for k, slot in enumerate(steady) if slot in used]
        self._steady: list[Any] = []  # allocations and not buffers, which would keep old weights from the pool
        self._steady_ids: tuple[int, ...] = ()
        self._direct = [*(steady[k] for k in self._steady_in), *(arguments[k] for k in self._direct_in), *self._spares]
        self._recordings: dict[tuple[Any, ...], Recording] = {}  # the least recently used first
        kept = (*capacities, *(self._sizes[slot] for slot in {*copied, *capture.fixed, *outputs}))
        self.memory = sum(map(size_class, kept))

    def use(self, steady: Sequence[Buffer]) -> None:
        """It does not hold them: the caller sees that they are alive in each run."""
        self._steady = list(map(_ALLOCATION, map(steady.__getitem__, self._steady_in)))
        self._steady_ids = tuple(map(id, self._steady))

    def reserve_results(self) -> None:
        """Does now a part of the next run's work, if that needs no more memory."""
        if all(ALONE in references(spares) for spares in self._spares.values()):
            self._reserved = self._free_spares()

    def run(self, arguments: Sequence[Buffer | HostArray] = ()) -> list[Buffer]:
        queue, own, sizes = self._queue, self._own, self._sizes
        with queue.lock:
            results, self._reserved = self._reserved or self._free_spares(), {}
            given = map(arguments.__getitem__, self._direct_in)
            buffers = [queue.upload(each) if isinstance(each, np.ndarray) else each for each in given]
            direct = list(map(_ALLOCATION, (*buffers, *results.values())))
            key = self._steady_ids, *map(id, direct)  # a recording holds its allocations, so their ids stay theirs
            recording = self._recordings.pop(key, None) or self._record(self._steady + direct)
            self._recordings[key] = recording
            for k, slot in self._copied_in:
                if isinstance(argument := arguments[k], np.ndarray):
                    queue.write(own[slot], argument)
                else:
                    queue.copy(argument, own[slot], sizes[slot])
            queue.replay(recording)
            if len(self._steps) >= _LONG_STEPS:
                queue.submit_if_awaited()
            for slot in self._copied_out:
                queue.copy(own[slot], results.setdefault(slot, queue.allocate(sizes[slot])), sizes[slot])
            queue.submit_soon([(results[slot], sizes[slot]) for slot in self._copied_out])
            return [results[slot] for slot in self._outputs]

    def _free_spares(self) -> dict[int, Buffer]:
        return {slot: self._spare(slot, spares) for slot, spares in self._spares.items()}

    def _spare(self, slot: int, spares: list[Buffer]) -> Buffer:
        if ALONE in (counts := references(spares)):
            spares[counts.index(ALONE)].taint = None
            return spares[counts.index(ALONE)]
        spares[_MAX_SPARES - 1 :] = [self._queue.allocate(self._sizes[slot])]
        return spares[-1]

    def _record(self, direct: list[Any]) -> Recording:
        if len(self._recordings) >= _MAX_RECORDINGS:
            del self._recordings[next(iter(self._recordings))]
        allocations = {slot: buffer.allocation for slot, buffer in self._own.items()} | dict(
            zip(self._direct, direct, strict=True)
        )
        steps = [(s.program, [allocations[slot] for slot in s.slots], s.scalars, s.cubes) for s in self._steps]
        return self._queue.prerecord(steps, direct)
