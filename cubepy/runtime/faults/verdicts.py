"""Tells kernels whether a value depends on a fault, before the host knows. Follows faults through a replay.

A *verdict* is a buffer with one i32, which is 1 if the value is sound and 0 if it is not.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from cubepy.dsl.annotations import Array, i32, u32
from cubepy.dsl.intrinsics import atomic_add, unroll
from cubepy.dsl.passes.reports import BASE, LOG, RECORD_WORDS
from cubepy.dsl.types import I32, U32
from cubepy.runtime.arrays import Dense
from cubepy.runtime.faults.taints import Taint, merged
from cubepy.runtime.launch.kernel import kernel
from cubepy.runtime.pool import Buffer
from cubepy.runtime.queue import Queue
from cubepy.runtime.replay.capture import INPUT_BITS, Capture, Slot, capturing

_WINDOW = 32  # records that one launch looks at
_MAX_LAUNCHES = 2  # for one verdict, beyond which it is quicker to wait
_LOOK_BACK = 8  # results among which to find one to build on


@kernel(checked=False)
def look_for_faults(
    out: Array[i32], earlier: Array[i32], reports: Array[u32], first: i32, chosen: u32, is_replayed: bool
) -> None:
    start, is_sound = first + (i32(reports[BASE]) if is_replayed else 0), earlier[0]
    for k in unroll(range(_WINDOW)):
        # A write, so that drivers order it after the launches that report.
        if chosen >> k & 1 == 1 and atomic_add(reports, (start + k) * RECORD_WORDS, 0) != 0:
            is_sound = 0
    out[0] = is_sound


@functools.cache
def _sound(queue: Queue) -> Buffer:
    buffer = queue.pool.take(I32.size)
    queue.write(buffer, np.ones(1, np.int32))
    return buffer


def _windows(suspects: int) -> list[tuple[int, int]]:
    windows = []
    while suspects:
        first = (suspects & -suspects).bit_length() - 1
        windows.append((first, (suspects >> first) % (1 << _WINDOW)))
        suspects ^= windows[-1][1] << first
    return windows


def _looked(queue: Queue, earlier: Any, reports: Any, suspects: int) -> Any:
    for window in _windows(suspects):
        out = Dense.empty(queue, I32, (1,))
        arrays = Dense(queue, earlier, I32, (1,)), Dense(queue, reports, U32, (LOG,))
        look_for_faults.forall(1)(out, *arrays, *window, type(reports) is Slot)
        earlier = out.buffer
    return earlier


def verdict(queue: Queue, taints: Sequence[Taint | None]) -> Any:
    """None if all are known to be sound. A fault that is known already is raised."""
    if (capture := capturing.get()) is not None:
        return (taint := merged(taints)) and _planned_verdict(queue, capture, taint.suspects)
    with queue.lock:
        taint = merged(taints)
        if taint and len(_windows(taint.suspects)) > _MAX_LAUNCHES:
            queue.look()
            taint = merged(taints)
        if taint is None:
            return None
        if taint.fault:
            queue.reports.raise_fault(taint.fault)
        queue.reports.watch(taint.suspects)  # or work that another thread's fault undid would go unnoticed
        return _looked(queue, _sound(queue), Buffer(queue.reports.allocation, 0), taint.suspects)


def _planned_verdict(queue: Queue, capture: Capture, suspects: int) -> Slot:
    if suspects not in capture.verdicts:
        own = suspects % (1 << INPUT_BITS)
        if own and capture.reports is None:
            capture.reports = capture.constant(queue, Buffer(queue.reports.allocation, 0))
            capture.plan.reports = capture.reports.number
        capture.verdicts[suspects] = (
            _looked(queue, _planned_verdict(queue, capture, suspects ^ own), capture.reports, own)
            if own
            else capture.allocate(queue, I32.size)  # on inputs alone, which each run gives
        )
    return capture.verdicts[suspects]


class _Dependence(NamedTuple):
    """What can spoil some of a plan's results."""

    numbers: list[int]  # of those results
    inputs: int  # a bit for each
    like: int  # an earlier `_Dependence` whose inputs are all among this one's, or -1
    others: list[int]  # the inputs that that one lacks
    records: int
    is_direct: bool


def _dependences(results: Iterable[Taint | None]) -> list[_Dependence]:
    """Each layer's state depends on all before it. To build on those keeps a run's work linear in the layers."""
    alike: dict[tuple[int, int, bool], list[int]] = defaultdict(list)
    for number, taint in enumerate(results):
        if taint is not None:
            alike[*divmod(taint.suspects, 1 << INPUT_BITS), taint.is_direct].append(number)
    keys, found = sorted(alike, key=lambda key: key[0].bit_count()), []
    for place, (inputs, records, is_direct) in enumerate(keys):
        nearest = range(place - 1, max(place - 1 - _LOOK_BACK, -1), -1)
        like = next((k for k in nearest if not keys[k][0] & ~inputs), -1)
        others = inputs if like < 0 else inputs ^ keys[like][0]
        slots = [slot for slot, bit in enumerate(f"{others:b}"[::-1]) if bit == "1"]
        found.append(_Dependence(alike[inputs, records, is_direct], inputs, like, slots, records, is_direct))
    return found


class FaultFlow:
    """Which of a capture's inputs and launches can spoil each of its results. Inputs are known by their slots."""

    def __init__(self, queue: Queue, capture: Capture, results: Iterable[Taint | None]) -> None:
        self._queue, self._senders, self._records = queue, capture.senders, capture.records
        self._direct = direct.suspects if (direct := capture.ledger.take_direct()) else 0
        given = {bits >> INPUT_BITS: slot for bits, slot in capture.verdicts.items() if not bits % (1 << INPUT_BITS)}
        self._judged, self.verdict_slots = list(given), tuple(slot.number for slot in given.values())
        self._dependences = _dependences(results)

    def verdicts(self, tainted: Sequence[tuple[int, Taint]]) -> list[Buffer]:
        """For the `verdict_slots`."""
        queue = self._queue
        if not (tainted and self._judged):
            return [_sound(queue)] * len(self._judged) if self._judged else []
        return [verdict(queue, _among(tainted, inputs)) or _sound(queue) for inputs in self._judged]

    def start(self) -> int:
        """To be called just before the replay. Returns where its records are."""
        return self._queue.reports.for_replay(self._records, self._senders, self._direct) if self._records else 0

    def taint(self, results: Sequence[Buffer], tainted: Sequence[tuple[int, Taint]], base: int) -> None:
        if not (tainted or self._records):
            return
        ledger = self._queue.reports.ledger
        unjudged = {slot: taint.suspects for slot, taint in tainted if taint.ledger is ledger}
        spoilt = [(slot, taint) for slot, taint in tainted if taint.fault or (taint.ledger and taint.ledger.faults)]
        inherited: list[int] = []
        for numbers, inputs, like, others, records, is_direct in self._dependences:
            suspects = 0
            if unjudged:
                suspects = 0 if like < 0 else inherited[like]
                for slot in others:
                    suspects |= unjudged.get(slot, 0)
                inherited.append(suspects)
            suspects |= records << base
            fault = earlier.fault if spoilt and (earlier := merged(_among(spoilt, inputs))) else None
            if suspects or fault:
                taint = Taint(ledger if suspects else None, suspects, fault, is_direct)
                for number in numbers:
                    results[number].taint = taint


def _among(tainted: Sequence[tuple[int, Taint]], slots: int) -> list[Taint]:
    return [taint for slot, taint in tainted if slots >> slot & 1]
