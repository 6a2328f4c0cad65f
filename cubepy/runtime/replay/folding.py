"""Constant folding: the dispatches of a plan that read only weights are run once, and not in every call."""

from __future__ import annotations

import weakref
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from cubepy.runtime.pool import Buffer
from cubepy.runtime.queue import Queue
from cubepy.runtime.replay.plan import Dispatch, Plan, accesses
from cubepy.runtime.replay.replay import Replay

_SMALL_BYTES = 16 << 10  # by which a folded dispatch may grow its data; packed weights stay packed


def _may_fold(dispatch: Dispatch, sizes: list[int], may_grow: Collection[int]) -> bool:
    """A fault must be raised, and a print printed, in every call."""
    read, written = (sum(sizes[buffer] for buffer in buffers) for buffers in accesses(dispatch))
    return not dispatch.program.reports and (
        written <= read + _SMALL_BYTES or any(k in may_grow for k in dispatch.buffers)
    )


def fold(plan: Plan, updated: Collection[int] = (), may_grow: Collection[int] = ()) -> tuple[Plan, Plan]:
    """What runs once, and the rest, whose state ends with the first's outputs. Each call changes `updated` state.

    What reads a buffer that `may_grow` is folded however large its results are.
    """
    varying = {*plan.inputs, *plan.outputs, *updated, *plan.overwritten, *plan.external, plan.reports, plan.table}
    kept = {k for k, dispatch in enumerate(plan.dispatches) if not _may_fold(dispatch, plan.sizes, may_grow)}
    while True:  # a buffer with several writers can make an earlier dispatch vary
        count = len(varying)
        seen: set[int] = set()
        for k, dispatch in enumerate(plan.dispatches):
            _, written = accesses(dispatch)
            if k in kept or not varying.isdisjoint(dispatch.buffers) or not seen.isdisjoint(written):
                kept.add(k)
                varying |= written
                seen.update(dispatch.buffers)
        if len(varying) == count:
            break
    once = [dispatch for k, dispatch in enumerate(plan.dispatches) if k not in kept]
    each_call = [dispatch for k, dispatch in enumerate(plan.dispatches) if k in kept]
    folded = tuple(sorted(seen.intersection(buffer for dispatch in once for buffer in accesses(dispatch)[1])))
    return (
        replace(plan, dispatches=once, table=None, words=[], inputs=(), outputs=folded, overwritten=()),
        replace(plan, dispatches=each_call, state=plan.state + folded),
    )


class FoldedConstants:
    """Keeps the outputs of what runs once, and runs it again when a value that it read has been replaced."""

    def __init__(self, queue: Queue, once: Plan) -> None:
        used = once.used
        self._read = [k for k, buffer in enumerate(once.state) if buffer in used]
        self._replay = Replay(queue, once, staged=())
        self._seen: list[weakref.ref[Any]] | None = None  # weak, so that old weights are freed
        self._results: list[Buffer] = []
        self.memory = self._replay.memory

    def results(self, values: Sequence[Any]) -> list[Buffer]:
        """`values` are immutable, one for each buffer of the state, and each has a `buffer`."""
        current = list(map(weakref.ref, map(values.__getitem__, self._read)))
        if current != self._seen:  # a value has one plain reference, so this compares identities
            self._seen, self._results = None, []  # so that the same buffers serve again
            self._replay.use([value.buffer for value in values])
            self._results = self._replay.run()
            self._seen = current
        return self._results
