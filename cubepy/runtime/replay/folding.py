"""Constant folding: the steps of a capture that read only weights are run once, and not in every call."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from cubepy.runtime.pool import Buffer
from cubepy.runtime.queue import Queue
from cubepy.runtime.replay.capture import Capture, Captured
from cubepy.runtime.replay.replay import Replay

_SMALL_BYTES = 16 << 10  # by which a folded step may grow its data; packed weights stay packed


class Folded(NamedTuple):
    """Both captures number their slots as the original did."""

    once: Capture
    each_call: Capture
    handed: list[int]  # the slots that `once` fills for `each_call`


def _may_fold(step: Captured, sizes: list[int]) -> bool:
    """A fault must be raised, and a print printed, in every call."""
    if step.program is not None and step.program.reports:
        return False
    read, written = (sum(sizes[slot] for slot in slots) for slots in step.accesses())
    return written <= read + _SMALL_BYTES


def fold(capture: Capture, varying: Collection[int]) -> Folded:
    """`varying` are the slots that each call gives or takes. Other inputs are taken for constants."""
    if capture.queue is None or capture.queue.runs_numpy:  # whose steps are whole graphs
        return Folded(Capture(), capture, [])
    restless = {*varying, *capture.foreign, *(slot.number for slot in capture.verdicts.values())}
    kept = {k for k, step in enumerate(capture.steps) if not _may_fold(step, capture.sizes)}
    while True:  # a slot with several writers can make an earlier step restless
        count = len(restless)
        seen: set[int] = set()
        for k, step in enumerate(capture.steps):
            _, written = step.accesses()
            if k in kept or not restless.isdisjoint(step.slots) or not seen.isdisjoint(written):
                kept.add(k)
                restless |= written
                seen.update(step.slots)
        if len(restless) == count:
            break
    once, each_call = copy.copy(capture), copy.copy(capture)
    once.steps = [step for k, step in enumerate(capture.steps) if k not in kept]
    each_call.steps = [step for k, step in enumerate(capture.steps) if k in kept]
    return Folded(
        once, each_call, sorted(seen.intersection(slot for step in once.steps for slot in step.accesses()[1]))
    )


class FoldedConstants:
    """Keeps what `once` fills, and fills it again when a value that it read has been replaced."""

    def __init__(self, queue: Queue, folded: Folded, inputs: Sequence[int]) -> None:
        used = {slot for step in folded.once.steps for slot in step.slots}
        self._read = [k for k, slot in enumerate(inputs) if slot in used]
        self._replay = Replay(queue, folded.once, [inputs[k] for k in self._read], (), folded.handed, ())
        self._seen: list[weakref.ref[Any]] | None = None  # weak, so that old weights are freed
        self._results: list[Buffer] = []
        self.memory = self._replay.memory

    def results(self, values: Sequence[Any]) -> list[Buffer]:
        """`values` are immutable, one for each input, and each has a `buffer`."""
        current = list(map(weakref.ref, map(values.__getitem__, self._read)))
        if current != self._seen:  # a value has one plain reference, so this compares identities
            self._seen, self._results = None, []  # so that the same buffers serve again
            self._replay.use([values[k].buffer for k in self._read])
            self._results = self._replay.run()
            self._seen = current
        return self._results
