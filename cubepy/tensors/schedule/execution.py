"""Gives pending nodes their values: by cached plans on a GPU, and by NumPy on `cpu`."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from cubepy.dsl.location import user_line
from cubepy.dsl.types import HostArray, from_storage, storage_dtype
from cubepy.runtime.faults.taints import merged
from cubepy.runtime.profiling.metadata import profiles
from cubepy.runtime.queue import Queue
from cubepy.runtime.references import ALONE, references
from cubepy.runtime.replay.capture import Capture, capturing
from cubepy.runtime.sizes.symbols import planning, proving
from cubepy.runtime.tuning import ON_NEW_EPOCH, tuned_plan, tunes_by_default
from cubepy.tensors.graph import Node, Stacking, can_donate, in_order
from cubepy.tensors.schedule.lowering import Entry
from cubepy.tensors.schedule.on_host import run_on_host
from cubepy.tensors.schedule.scheduler import schedule
from cubepy.tensors.schedule.tasks import Schedule, Update

_MAX_SCHEDULES = 512
_OWN_REFERENCES = ALONE + 1  # `_run_tasks` holds each node in a list and in a dict
_NOTHING: frozenset[int] = frozenset()
_BUFFER, _NUMBER = operator.attrgetter("buffer"), operator.attrgetter("number")


def realise(nodes: Sequence[Node]) -> None:
    """Queue the work that the nodes await."""
    for node in nodes:
        if node.buffer is None:
            with (queue := node.queue).lock:
                roots = [each for each in nodes if each.buffer is None and each.queue is queue]
                (run_on_host if queue.runs_numpy else _run_tasks)(queue, roots, capturing.get())


@functools.lru_cache(maxsize=_MAX_SCHEDULES)
def _schedule(
    queue: Queue,
    structure: tuple[Any, ...],
    counts: tuple[int, ...],
    roots: tuple[int, ...],
    constant: frozenset[int],
    tunes: bool,
) -> Schedule:
    if tunes:
        return tuned_plan(queue, lambda: _schedule.__wrapped__(queue, structure, counts, roots, constant, False))
    entries = [Entry._make((*entry, count - _OWN_REFERENCES)) for entry, count in zip(structure, counts, strict=True)]
    with proving():
        return schedule(queue, entries, roots, constant)


ON_NEW_EPOCH.append(_schedule.cache_clear)


def _constant_places(order: list[Node], capture: Capture) -> frozenset[int]:
    slots = capture.constant_slots()
    return frozenset(k for k, node in enumerate(order) if getattr(node.buffer, "number", None) in slots)


def _run_tasks(queue: Queue, roots: list[Node], capture: Capture | None) -> None:
    """Every eager op comes through here, so it is written out with few calls."""
    places, structure = in_order(roots)
    order = [*places]
    constant = _NOTHING if capture is None else _constant_places(order, capture)
    tunes = capture is not None and tunes_by_default(queue)
    # No other trace has this one's symbols, so its schedules are not worth keeping.
    make = _schedule if capture is None or planning.get() is None else _schedule.__wrapped__
    further, tasks, settled, aliases, left_pending, has_numbers = make(
        queue, tuple(structure), references(order), tuple(map(places.get, roots)), constant, tunes
    )
    buffers: list[Any] = [*map(_BUFFER, order), *further]
    for alias, place in aliases:
        order[alias].settle(buffers[place])
    for place in left_pending:
        order[place].computations += 1
    numbers = [*map(_NUMBER, order)] if has_numbers else ()
    lines = [node.line for node in order] if capture is not None or profiles else None
    # Hold each node and buffer only while it is needed, so that its memory serves the kernels after it.
    waiting = [*map(order.__getitem__, settled)]
    del order, places
    for allocations, update, dispatches, outputs, done, label, line_place in tasks:
        if capture is not None:
            capture.label = label
        if update is not None:
            buffers[update.buffer] = _to_update(waiting[-1], update, buffers, done)
            allocations = allocations[1:]
        for number, size in allocations:
            buffers[number] = queue.allocate(size)
        launches = []
        for program, pick, scalars, cubes, late in dispatches:
            scalars = scalars.copy()  # the queue writes its token there
            for position, place in late:
                scalars[position] = numbers[place]
            if lines:
                scalars[-1] = scalars[-1]._replace(ops=label, line=lines[line_place] or user_line())
            launches.append(queue.dispatch(program, pick(buffers), scalars, cubes))
        for number, orders, sources, by_launches in outputs:
            if buffers[number].taint is not None:
                buffers[number].taint = merged([buffers[k].taint for k in sources] + launches * by_launches)
            for axes in orders:
                waiting.pop().settle(buffers[number], axes)
        for number in done:
            buffers[number] = None
    if capture is not None:
        capture.label = ""


def _to_update(node: Node, update: Update, buffers: list[Any], done: list[int]) -> Any:
    """The base's buffer, if neither a later task nor another node needs it. So a failure later on loses nothing."""
    base = update.base
    if base in done and (
        update.is_scratch or (node.sources[0].owner.buffer is buffers[base] and can_donate([node.sources[0]], 1))
    ):
        return buffers[base]
    return node.queue.duplicate(buffers[base])


def download(node: Node) -> HostArray:
    if (capture := capturing.get()) is not None:
        capture.refuse_reading()
    if type(node.primitive) is Stacking and (parts := node.sources):
        return np.concatenate([download(part) for part in parts])
    realise([node])
    assert node.buffer is not None
    stored = np.empty(node.shape, storage_dtype(node.dtype))
    node.queue.finish([(node.buffer, stored)])
    return from_storage(stored, node.dtype)
