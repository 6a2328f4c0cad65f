"""Runs a capture again and again, as commands that the driver has recorded beforehand.

Recorded commands name their buffers, so those should change as little as they can from run to run. Temporaries
belong to the replay. Small arguments and results are copied through buffers of its own. The others are used where
they are, with a recording for each arrangement: results take turns among a few buffers, so arrangements repeat.
"""

from __future__ import annotations

import operator
from collections.abc import Collection, Sequence
from typing import Any

from cubepy.dsl.types import HostArray
from cubepy.runtime.capture import Capture, Captured
from cubepy.runtime.pool import Buffer, size_class
from cubepy.runtime.queue import Queue, Recording
from cubepy.runtime.references import ALONE, references

_MAX_COPIED_BYTES = 1 << 20
_MAX_SPARES = 3  # buffers for each result
_MAX_RECORDINGS = 8
_ALLOCATION = operator.attrgetter("allocation")


def share_buffers(
    steps: Sequence[Captured], sizes: Sequence[int], apart: Collection[int]
) -> tuple[dict[int, int], list[int]]:
    """For each slot that is not set apart, a buffer that no live slot has; and those buffers' sizes."""
    lives: dict[int, int] = {}  # a bit for each step from a slot's first use to its last
    for k, step in enumerate(steps):
        for slot in step.slots:
            if slot not in apart:
                lives[slot] = (2 << k) - (lives[slot] & -lives[slot] if slot in lives else 1 << k)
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
    """Slots that are `restless` get a different buffer in most runs. Those `from_host` are given as bytes."""

    def __init__(
        self,
        queue: Queue,
        capture: Capture,
        inputs: Sequence[int],
        from_host: Sequence[int],
        outputs: Sequence[int],
        restless: Collection[int],
    ) -> None:
        self._queue, self._steps, self._sizes = queue, capture.steps, capture.sizes
        used = {slot for step in capture.steps for slot in step.slots}
        copied = {slot for slot in restless if slot in used and self._sizes[slot] <= _MAX_COPIED_BYTES}
        homes, capacities = share_buffers(capture.steps, capture.sizes, {*inputs, *from_host, *outputs, *capture.fixed})
        shared = [queue.allocate(size) for size in capacities]
        self._own: dict[int, Buffer] = {slot: queue.allocate(self._sizes[slot]) for slot in (*copied, *from_host)}
        self._own |= capture.fixed | {slot: shared[home] for slot, home in homes.items()}
        self._copied_in = [(k, slot) for k, slot in enumerate(inputs) if slot in copied]
        self._direct_in = [k for k, slot in enumerate(inputs) if slot in used and slot not in copied]
        self._copied_out = [slot for slot in outputs if slot in copied]
        self._from_host, self._outputs = from_host, outputs
        self._spares: dict[int, list[Buffer]] = {slot: [] for slot in outputs if slot not in copied}
        self._direct = [inputs[k] for k in self._direct_in] + list(self._spares)
        self._recordings: dict[tuple[int, ...], Recording] = {}  # the least recently used first
        # Each launch that prints needs a token of its own, so its commands are never the same twice.
        self._prints = any(step.program is not None and step.program.prints for step in capture.steps)
        kept = (*capacities, *(self._sizes[slot] for slot in {*copied, *from_host, *capture.fixed, *outputs}))
        self.memory = sum(map(size_class, kept))

    def run(self, inputs: Sequence[Buffer], from_host: Sequence[HostArray]) -> list[Buffer]:
        queue, own, sizes = self._queue, self._own, self._sizes
        with queue.lock:
            results = {slot: self._spare(slot, spares) for slot, spares in self._spares.items()}
            direct = list(map(_ALLOCATION, [*map(inputs.__getitem__, self._direct_in), *results.values()]))
            key = tuple(map(id, direct))  # a recording holds its allocations, so their ids stay theirs
            recording = self._recordings.pop(key, None) or self._record(direct)
            if not self._prints:
                self._recordings[key] = recording
            for slot, data in zip(self._from_host, from_host, strict=True):
                queue.write(own[slot], data)
            for k, slot in self._copied_in:
                queue.copy(inputs[k], own[slot], sizes[slot])
            queue.replay(recording)
            for slot in self._copied_out:
                queue.copy(own[slot], results.setdefault(slot, queue.allocate(sizes[slot])), sizes[slot])
            queue.submit_soon([(results[slot], sizes[slot]) for slot in self._copied_out])
            return [results[slot] for slot in self._outputs]

    def _spare(self, slot: int, spares: list[Buffer]) -> Buffer:
        if ALONE in (counts := references(spares)):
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
