"""Gives pending nodes their values: by cached plans on a GPU, and by NumPy on `cpu`."""

from __future__ import annotations

import functools
import math
import time
from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np

from cubepy.dsl.types import HostArray, convert, from_storage, storage_dtype, to_storage
from cubepy.ops import elementwise
from cubepy.ops.formula import Formula, Recipe, Step
from cubepy.ops.layout import Layout, View
from cubepy.runtime.arrays import Dense
from cubepy.runtime.capture import Capture, capturing
from cubepy.runtime.notes import Note, are_wanted, user_line
from cubepy.runtime.plan import Plan
from cubepy.runtime.pool import Buffer
from cubepy.runtime.queue import Queue
from cubepy.runtime.references import ALONE, references
from cubepy.runtime.tuning import ON_NEW_EPOCH
from cubepy.tensors.graph import CONSTANT, FLAT_INDEX, Elementwise, Launching, Node, Reducing, in_order
from cubepy.tensors.lowering import Entry
from cubepy.tensors.scheduler import Schedule, schedule

_MAX_SCHEDULES = 512
_OWN_REFERENCES = ALONE + 1  # `_run_plans` holds each node in a list and in a dict
_COSTLY = (Launching, Reducing)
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
                _run_numpy(queue, roots)
            else:
                _capture_numpy(queue, roots, capture)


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


class _NumpyProgram:
    """A graph that `cpu` runs as one step of a plan. To the queue and the driver it looks like a program."""

    reports = spills = prints = False

    def __init__(self, queue: Queue, structure: list[tuple[Any, ...]], order: list[Node], results: list[int]) -> None:
        self.pipeline, self._queue = self, queue
        self._nodes, self._results = [(s, n.number, n.line) for s, n in zip(structure, order, strict=True)], results

    def pack(self, scalars: list[Any]) -> bytes:
        return b""

    def run(self, allocations: Sequence[HostArray], scalars: bytes, cubes: int) -> None:
        """The allocations are those of the nodes that have values, and then those of the results."""
        nodes: list[Node] = []
        remaining = iter(allocations)
        for (primitive, settings, shape, dtype, sources), number, line in self._nodes:
            nodes.append(
                Node(self._queue, shape, dtype, primitive, tuple([nodes[k] for k in sources]), settings, number)
            )
            nodes[-1].line = line
            if primitive is None:
                nodes[-1].settle(Buffer(next(remaining), 0))
        results = [nodes[place] for place in self._results]
        del nodes
        _run_numpy(self._queue, results)
        for node, allocation in zip(results, remaining, strict=True):
            assert node.buffer is not None
            allocation[: node.bytes] = node.buffer.allocation[: node.bytes]


def _capture_numpy(queue: Queue, roots: list[Node], capture: Capture) -> None:
    places, structure = in_order(roots)
    order = list(places)
    results = list(dict.fromkeys([*roots, *(node for node in order if isinstance(node.primitive, _COSTLY))]))
    inputs, outputs = [n.buffer for n in order if n.buffer is not None], [queue.allocate(n.bytes) for n in results]
    capture.label = " ".join(node.primitive.name for node in order if node.primitive and node.sources)
    capture.dispatch(
        queue,
        _NumpyProgram(queue, structure, order, [places[n] for n in results]),
        inputs + outputs,
        [],
        1,
    )
    capture.label = ""
    for node, buffer in zip(results, outputs, strict=True):
        node.settle(buffer)


@np.errstate(all="ignore")
def _run_numpy(queue: Queue, roots: list[Node]) -> None:
    # Hold each node only until its last use, so that its memory serves the ops after it.
    order = deque(in_order(roots)[0])
    last_user = {source: id(node) for node in order for source in node.sources}
    wanted = set(roots)
    values: dict[Node, HostArray] = {}
    while order:
        node = order.popleft()
        sources = node.sources
        compute, arrays = _value if queue.timeline is None else _timed_value, [values[s] for s in sources]
        try:
            values[node] = compute(node, arrays)
        except MemoryError:
            values[node] = queue.with_room(node.bytes, compute, node, arrays)
        del arrays
        # A costly result is kept, in case something else awaits it.
        if node.buffer is None and (node in wanted or isinstance(node.primitive, _COSTLY)):
            node.settle(upload(queue, values[node], node))
            # The value may have been a view of a source's memory, which the node no longer holds.
            values[node] = _value(node, [])
        for source in sources:
            if last_user.get(source) == id(node):
                del values[source], last_user[source]


def _timed_value(node: Node, arrays: list[HostArray]) -> HostArray:
    primitive, timeline, start = node.primitive, node.queue.timeline, time.perf_counter()
    value = _value(node, arrays)
    if timeline is not None and primitive is not None and primitive.numpy is not None:
        end, size = time.perf_counter(), value.nbytes + sum(array.nbytes for array in arrays)
        timeline.add("numpy", start, end, Note(bytes=size, ops=primitive.name, line=node.line or user_line()))
    return value


def _value(node: Node, arrays: list[HostArray]) -> HostArray:
    primitive: Any = node.primitive
    if primitive is CONSTANT:
        number = np.array(node.number, node.dtype.dtype)  # `np.broadcast_to` costs more than a small op
        return np.ndarray(node.shape, number.dtype, number, strides=(0,) * len(node.shape))
    if primitive is FLAT_INDEX:
        return np.arange(math.prod(node.shape), dtype=np.int32).reshape(node.shape)
    if primitive is not None and primitive.numpy is not None:
        return convert(np.asarray(primitive.numpy(*arrays, *node.settings)), node.dtype)
    if primitive is not None:  # its kernel is its only form
        dense = (
            Dense(node.queue, upload(node.queue, a, s), s.dtype, (a.size,))
            for a, s in zip(arrays, node.sources, strict=True)
        )
        views = (View(data, Layout.dense(array.shape)) for data, array in zip(dense, arrays, strict=True))
        if isinstance(primitive, Elementwise):
            formula = Formula((Step(primitive.function, tuple(range(len(arrays))), node.dtype),), (len(arrays),))
            out = Dense.empty(node.queue, node.dtype, (math.prod(node.shape),))
            elementwise.apply(Recipe(formula, tuple(views), outs=(out,), is_total=primitive.is_total))
            node.settle(out.buffer)
        else:
            node.settle(primitive.launch(*views, *node.settings).buffer)
    assert node.buffer is not None
    stored = node.buffer.allocation.view(storage_dtype(node.dtype))[: math.prod(node.shape)]
    return from_storage(stored, node.dtype).reshape(node.shape)


def upload(queue: Queue, values: HostArray, like: Node) -> Any:
    return queue.upload(to_storage(values, like.dtype))


def download(node: Node) -> HostArray:
    if (capture := capturing.get()) is not None:
        capture.refuse_reading()
    realise([node])
    assert node.buffer is not None
    stored = np.empty(node.shape, storage_dtype(node.dtype))
    node.queue.finish([(node.buffer, stored)])
    return from_storage(stored, node.dtype)
