"""Gives pending nodes their values: by cached plans on a GPU, and by NumPy on `cpu`."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from cubepy.dsl.types import HostArray, from_storage, storage_dtype
from cubepy.runtime.profiling.metadata import are_wanted
from cubepy.runtime.queue import Queue
from cubepy.runtime.references import ALONE, references
from cubepy.runtime.replay.capture import Capture, capturing
from cubepy.runtime.replay.plan import Plan
from cubepy.runtime.tuning import ON_NEW_EPOCH
from cubepy.tensors.graph import CONSTANT, FLAT_INDEX, Node, in_order
from cubepy.tensors.schedule.lowering import Entry
from cubepy.tensors.schedule.on_host import capture_numpy, run_numpy
from cubepy.tensors.schedule.scheduler import Schedule, schedule

_MAX_SCHEDULES = 512
_OWN_REFERENCES = ALONE + 1  # `_run_plans` holds each node in a list and in a dict
_NOTHING: frozenset[int] = frozenset()


def realise(nodes: Sequence[Node]) -> None:
    """Queue the work that the nodes await."""
    if len(nodes) == 1 and (node := nodes[0]).depth == 1 and not node.queue.runs_numpy and _run_one_op(node):
        return
    for queue in {node.queue: None for node in nodes if node.buffer is None}:
        with queue.lock:
            roots = [node for node in nodes if node.buffer is None and node.queue is queue]
            if not queue.runs_numpy:
                _run_plans(queue, roots)
            elif (capture := capturing.get()) is None:
                run_numpy(queue, roots)
            else:
                capture_numpy(queue, roots, capture)


@functools.lru_cache(maxsize=_MAX_SCHEDULES)
def _schedule(
    queue: Queue,
    structure: tuple[Any, ...],
    counts: tuple[int, ...],
    roots: tuple[int, ...],
    steady: frozenset[int],
) -> Schedule:
    entries = [Entry._make((*entry, count - _OWN_REFERENCES)) for entry, count in zip(structure, counts, strict=True)]
    return schedule(queue, entries, roots, steady)


def _steady_places(order: list[Node], capture: Capture) -> frozenset[int]:
    steady = capture.steady_slots()
    return frozenset(k for k, node in enumerate(order) if getattr(node.buffer, "number", None) in steady)


def _run_plans(queue: Queue, roots: list[Node]) -> None:
    places, structure = in_order(roots)
    order = list(places)
    numbers, capture = [node.number for node in order], capturing.get()
    steady = _NOTHING if capture is None else _steady_places(order, capture)
    key = queue, tuple(structure), references(order), tuple(map(places.get, roots)), steady
    count, given, tasks, settled, orders = _schedule(*key)
    values: list[Any] = [None] * count
    for value, place, aliases in given:
        values[value] = order[place].buffer
        for alias in aliases:
            order[alias].settle(values[value])
    # Hold each node and value only while it is needed, so that its memory serves the kernels after it.
    waiting = {place: order[place] for place in settled}
    lines = [node.line for node in order] if are_wanted() else None
    del order, places
    for plan, inputs, outputs, done, label, chief in tasks:
        if capture is not None:
            capture.label = label
        buffers = plan.run(
            queue, [values[value] for value in inputs], numbers, (label, lines[chief]) if lines else None
        )
        for value, owners in reversed(outputs):
            values[value] = buffers.pop()
            for place in owners:
                if place in orders:
                    waiting.pop(place).settle_in(orders[place], values[value])
                else:
                    waiting.pop(place).settle(values[value])
        for value in done:
            values[value] = None
    if capture is not None:
        capture.label = ""


def _run_one_op(node: Node) -> bool:
    """A short cut for the commonest eager case, where no source awaits anything. False if it does not apply."""
    with node.queue.lock:
        sources = node.sources
        key: list[Any] = [node.queue, node.primitive, node.settings, node.shape, node.dtype]
        for source in sources:
            key += source.primitive, source.shape, source.dtype, sources.index(source)
        if not sources or capturing.get() is not None or (known := _one_op(*key)) is None:
            return False
        plan, inputs = known
        distinct = list(dict.fromkeys(sources))
        numbers = [source.number for source in distinct]
        cause = (key[1].name, node.line) if are_wanted() else None
        node.settle(plan.run(node.queue, [distinct[place].buffer for place in inputs], numbers, cause)[0])
        return True


@functools.lru_cache(maxsize=_MAX_SCHEDULES)
def _one_op(
    queue: Queue, primitive: Any, settings: Any, shape: Any, dtype: Any, *described: Any
) -> tuple[Plan, list[int]] | None:
    """The plan, if one is enough, and which of the distinct sources it reads."""
    sources = [described[k : k + 4] for k in range(0, len(described), 4)]
    distinct = list(dict.fromkeys(sources))
    if any(source[0] not in (None, CONSTANT, FLAT_INDEX) for source in distinct):
        return None
    entries = [Entry(source[0], (), source[1], source[2], (), 0) for source in distinct]
    entries.append(Entry(primitive, settings, shape, dtype, tuple(map(distinct.index, sources)), 0))
    _, given, tasks, _, _ = schedule(queue, entries, [len(distinct)])
    places = {value: place for value, place, _ in given}
    return (tasks[0].plan, [places[value] for value in tasks[0].inputs]) if len(tasks) == 1 else None


ON_NEW_EPOCH.extend((_schedule.cache_clear, _one_op.cache_clear))


def download(node: Node) -> HostArray:
    if (capture := capturing.get()) is not None:
        capture.refuse_reading()
    realise([node])
    assert node.buffer is not None
    stored = np.empty(node.shape, storage_dtype(node.dtype))
    node.queue.finish([(node.buffer, stored)])
    return from_storage(stored, node.dtype)
