"""How `cpu` gives pending nodes their values: by each primitive's NumPy form."""

from __future__ import annotations

import math
import time
from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np

from cubepy.backends.shader import Binding, Shader
from cubepy.dsl.ir.nodes import SIZES_ARGUMENT
from cubepy.dsl.location import user_line
from cubepy.dsl.types import HostArray, convert, from_storage, storage_dtype, to_storage
from cubepy.kernels import elementwise
from cubepy.kernels.formula import Formula, Operation, Recipe
from cubepy.kernels.layout import Layout, View
from cubepy.runtime.arrays import Dense
from cubepy.runtime.faults.taints import Taint, merged
from cubepy.runtime.profiling.metadata import LaunchMetadata
from cubepy.runtime.program import Program
from cubepy.runtime.queue import Queue
from cubepy.runtime.replay.capture import Capture
from cubepy.runtime.sizes.symbols import planning, proving, substituted
from cubepy.tensors.graph import (
    CONSTANT,
    FLAT_INDEX,
    RESULT,
    Elementwise,
    Launching,
    MultiResult,
    Node,
    Rearranging,
    Reducing,
    Unpacking,
    Updating,
    can_donate,
    in_order,
)
from cubepy.tensors.schedule.updates import Structure, has_updates, owners_in, stored_ahead


class _NumpyGraph(Program):
    """A graph that `cpu` runs as one dispatch of a plan. It is its own pipeline.

    With no results, it ends in an update of its first buffer.
    """

    times_itself = True

    def __init__(self, queue: Queue, structure: list[tuple[Any, ...]], order: list[Node], results: list[int]) -> None:
        given = sum(node.buffer is not None for node in order)
        self._symbols = planning.get() if any(map(_varies, structure)) else None
        bindings = tuple(Binding(k, k >= given if results else k == 0) for k in range(given + len(results)))
        bindings += (Binding(SIZES_ARGUMENT, False),) * (self._symbols is not None)
        super().__init__(Shader("numpy", b"", 0, 0, bindings, (), ()), self, is_direct=False)
        self._queue, self._results = queue, results
        self._nodes = [(s, n.number, n.line) for s, n in zip(structure, order, strict=True)]
        last_uses = {source: place for place, entry in enumerate(structure) for source in entry[-1]}
        homes = {place: given + k for k, place in enumerate(results)}
        # For each node: its sources, those of them that nothing later reads, and the allocation that it fills.
        self._flow = [
            (sources, [k for k in {*sources} if last_uses[k] == place], homes.get(place))
            for place, (*_, sources) in enumerate(structure)
        ]
        self._latest: tuple[list[int] | None, list[Node]] = None, []  # sizes, and the nodes at those

    def _nodes_at(self, sizes: list[int]) -> list[Node]:
        """They hold no sources or buffers, and only say what to compute."""
        if self._latest[0] != sizes:
            evaluate, nodes = self._symbols.evaluator(sizes) if self._symbols is not None else None, []
            for (primitive, settings, shape, dtype, _, _), number, line in self._nodes:
                if evaluate is not None:
                    settings, shape = substituted((settings, shape), evaluate)
                nodes.append(Node(self._queue, shape, dtype, None, primitive, (), settings))
                nodes[-1].number, nodes[-1].line = number, line
            self._latest = sizes, nodes
        return self._latest[1]

    @np.errstate(all="ignore")
    def run(self, allocations: Sequence[HostArray], scalars: bytes, cubes: int) -> None:
        """The allocations are those of the nodes that have values, and then those of the results."""
        nodes = self._nodes_at([] if self._symbols is None else allocations[-1].view(np.int32).tolist())
        compute, given = _value if self._queue.timeline is None else _timed_value, iter(allocations)
        update = None if self._results else nodes[-1]
        values: list[Any] = []
        for node, (sources, freed, home) in zip(nodes, self._flow, strict=True):
            if node.primitive is None:
                stored = _viewed(next(given), node)
                values.append(stored if update and not values else from_storage(stored, node.dtype))
                continue
            arrays = [values[k] for k in sources]
            if node is update:
                arrays[1:] = (to_storage(values[k], nodes[k].dtype) for k in sources[1:])
            try:
                value = compute(node, arrays)
            except MemoryError:
                value = self._queue.with_room(node.bytes, compute, node, arrays)
            if home is not None:
                stored = _viewed(allocations[home], node)
                stored[...] = to_storage(value, node.dtype)
                value = from_storage(stored, node.dtype)
            values.append(value)
            for source in freed:
                values[source] = None


def _varies(entry: tuple[Any, ...]) -> bool:
    symbols, settings_and_shape = planning.get(), entry[1:3]
    return symbols is not None and substituted(settings_and_shape, symbols.as_traced) is not settings_and_shape


def _is_costly(node: Node) -> bool:
    """Then it is stored, in case something else awaits it."""
    primitive = node.primitive
    return primitive is RESULT or (isinstance(primitive, Launching | Reducing) and type(primitive) is not MultiResult)


def _is_kernel(node: Node) -> bool:
    """Whether its kernel is its only form."""
    return bool(node.sources) and node.primitive.numpy is None  # type: ignore[union-attr]


def _note_taint(node: Node, taints: dict[Node, Taint]) -> None:
    """`taints` has those of its sources."""
    taint = node.buffer and node.buffer.taint
    if taints and node.primitive is not None:
        taint = merged(map(taints.get, node.primitive.spoilt_by(node.sources)))
    if taint:
        taints[node] = taint


def run_on_host(queue: Queue, roots: list[Node], capture: Capture | None) -> None:
    """A root that is all of another value, in the same order, shares its buffer."""
    shared = {x: x.owner for x in roots if isinstance(x.primitive, Rearranging) and _is_dense_view(x)}
    if shared:
        roots = list(dict.fromkeys(shared.get(root, root) for root in roots))
    if roots := [root for root in roots if root.buffer is None]:
        if capture is None:
            _run_numpy(queue, roots)
        else:
            _capture_numpy(queue, roots, capture)
    for root, owner in shared.items():
        root.settle(owner.buffer)  # type: ignore[arg-type]


def _capture_numpy(queue: Queue, roots: list[Node], capture: Capture) -> None:
    """Kernels are dispatches of their own, so that their faults are known apart."""
    _run_updates(queue, _update_steps(roots, *in_order(roots)), capture)
    unpacking = [node for node in in_order(roots)[0] if isinstance(node.primitive, Unpacking)]
    for node in filter(_is_kernel, in_order(roots)[0]):
        _capture_graph(queue, node.sources, capture)
        capture.label = node.primitive.name  # type: ignore[union-attr]
        with proving():
            node.settle(_launched(node, [source.buffer for source in node.sources]))
    # So is unpacking, which is then folded: NumPy multiplies only what is unpacked.
    for node in unpacking:
        _capture_graph(queue, [node], capture)
        capture.unpacked.add(node.buffer.number)  # type: ignore[union-attr]
    _capture_graph(queue, roots, capture)
    capture.label = ""


def _capture_graph(queue: Queue, nodes: Sequence[Node], capture: Capture) -> None:
    if not (roots := [node for node in nodes if node.buffer is None]):
        return
    places, structure = in_order(roots)
    order = list(places)
    taints: dict[Node, Taint] = {}
    for node in order:
        _note_taint(node, taints)
    results = list(dict.fromkeys([*roots, *filter(_is_costly, order)]))
    inputs, outputs = [n.buffer for n in order if n.buffer is not None], [queue.allocate(n.bytes) for n in results]
    capture.label = " ".join(op.name for node in order if (op := node.primitive) and node.sources and op is not RESULT)
    graph = _NumpyGraph(queue, structure, order, [places[node] for node in results])
    capture.dispatch(queue, graph, inputs + outputs, [], 1)
    for node, buffer in zip(results, outputs, strict=True):
        buffer.taint = taints.get(node)
        node.settle(buffer)


@np.errstate(all="ignore")
def _run_numpy(queue: Queue, roots: list[Node]) -> None:
    # Hold each node only until its last use, so that its memory serves the ops after it.
    places, structure = in_order(roots)
    if steps := _update_steps(roots, places, structure):
        del places
        _run_updates(queue, steps, None)
        places, _ = in_order([root for root in roots if root.buffer is None])
    order = deque(places)
    del places
    last_user = {source: id(node) for node in order for source in node.sources}
    wanted = set(roots)
    values: dict[Node, HostArray] = {}
    taints: dict[Node, Taint] = {}
    while order:
        node = order.popleft()
        sources = node.sources
        _note_taint(node, taints)
        if _is_kernel(node):
            buffer = _launched(node, [queue.upload(to_storage(values[source], source.dtype)) for source in sources])
            if taint := merged([buffer.taint, taints.get(node)]):
                buffer.taint = taints[node] = taint
            node.settle(buffer)
        compute, arrays = _value if queue.timeline is None else _timed_value, [values[s] for s in node.sources]
        try:
            values[node] = compute(node, arrays)
        except MemoryError:
            values[node] = queue.with_room(node.bytes, compute, node, arrays)
        del arrays
        if node.buffer is None and (node in wanted or _is_costly(node)):
            buffer = queue.allocate(node.bytes)
            queue.write(buffer, to_storage(values[node], node.dtype))
            buffer.taint = taints.get(node)
            node.settle(buffer)
            # The value may have been a view of a source's memory, which the node no longer holds.
            values[node] = _value(node, [])
        for source in sources:
            if last_user.get(source) == id(node):
                del values[source], last_user[source]


def _is_dense_view(node: Node) -> bool:
    """Whether it is all the elements of a value that can have a buffer, in their order."""
    owner = node.owner
    is_generated = owner.buffer is None and not owner.sources
    with proving():
        layout = node.layout
        return not is_generated and layout is not None and layout.is_dense and node.bytes == owner.bytes


def _update_steps(roots: list[Node], places: dict[Node, int], structure: Structure) -> deque[list[Node]]:
    """For each update: the values since the one before that are needed from then on, and last the update itself."""
    steps: deque[list[Node]] = deque()
    if not has_updates(structure):
        return steps
    order, owners = list(places), owners_in(structure)
    last_use = {owners[k]: place for place, entry in enumerate(structure) if owners[place] == place for k in entry[-1]}
    wanted = {*map(places.__getitem__, roots), *stored_ahead(structure, range(len(order)))}
    last_use |= {owners[places[root]]: len(order) for root in roots}
    start = 0
    for place, node in enumerate(order):
        if isinstance(node.primitive, Updating):
            stored = [
                order[k]
                for k in range(start, place)
                if k in wanted or (order[k].sources and last_use.get(k, 0) >= place)
            ]
            steps.append([*stored, node])
            start = place + 1
    return steps


def _run_updates(queue: Queue, steps: deque[list[Node]], capture: Capture | None) -> None:
    """Each runs alone, when nothing that was pending before it holds its base."""
    while steps:
        *before, node = steps.popleft()
        run_on_host(queue, before, capture)
        del before
        if not _is_dense_view(node.sources[0]):
            run_on_host(queue, [node.sources[0]], capture)
        donates = can_donate([node.sources[0]])
        buffer = node.sources[0].owner.buffer
        base = Node(queue, node.shape, node.dtype, buffer if donates else queue.duplicate(buffer))
        alone = Node(queue, node.shape, node.dtype, None, node.primitive, (base, *node.sources[1:]), node.settings)
        alone.number, alone.line = node.number, node.line
        _update(alone, capture)
        node.settle(base.buffer)  # type: ignore[arg-type]
        del buffer, base, alone


def _update(node: Node, capture: Capture | None) -> None:
    """Its base has a buffer of its own, and its other sources are at most views."""
    places, structure = in_order([node])
    taints: dict[Node, Taint] = {}
    for each in places:
        _note_taint(each, taints)
    buffers = [each.buffer for each in places if each.buffer is not None]
    if capture is None:
        _evaluate(node)
    else:
        capture.label = node.primitive.name  # type: ignore[union-attr]
        capture.dispatch(node.queue, _NumpyGraph(node.queue, structure, list(places), []), buffers, [], 1)
    buffers[0].taint = taints.get(node)


def _evaluate(node: Node) -> Any:
    """An update, or a view that it reads."""
    if not isinstance(node.primitive, Updating):
        return _value(node, list(map(_evaluate, node.sources)))
    arrays = [_stored(node.sources[0]), *(to_storage(_evaluate(each), each.dtype) for each in node.sources[1:])]
    return (_value if node.queue.timeline is None else _timed_value)(node, arrays)


def _timed_value(node: Node, arrays: list[HostArray]) -> Any:
    primitive: Any = node.primitive
    timeline, start = node.queue.timeline, time.perf_counter()
    value = _value(node, arrays)
    if timeline is not None and primitive not in (None, RESULT) and primitive.numpy is not None:
        end, read = time.perf_counter(), arrays[isinstance(primitive, Updating) :]
        size = sum(x.nbytes for x in (*read, *(value if type(value) is tuple else [value])))
        timeline.add("numpy", start, end, LaunchMetadata(bytes=size, ops=primitive.name, line=node.line or user_line()))
    return value


def _value(node: Node, arrays: list[HostArray]) -> Any:
    primitive: Any = node.primitive
    if primitive is CONSTANT:
        number = np.array(node.number, node.dtype.dtype)  # `np.broadcast_to` costs more than a small op
        return np.ndarray(node.shape, number.dtype, number, strides=(0,) * len(node.shape))
    if primitive is FLAT_INDEX:
        return np.arange(math.prod(node.shape), dtype=np.int32).reshape(node.shape)
    if type(node.primitive) is MultiResult:
        return primitive.numpy(*arrays, *node.settings)
    if isinstance(node.primitive, Updating):
        primitive.numpy(*arrays, *node.settings, node.number)  # which takes them as they are stored
        return ()
    if primitive is not None:
        return convert(np.asarray(primitive.numpy(*arrays, *node.settings)), node.dtype)
    return from_storage(_stored(node), node.dtype)


def _stored(node: Node) -> Any:
    assert node.buffer is not None
    return _viewed(node.buffer.allocation, node)


def _viewed(allocation: HostArray, node: Node) -> Any:
    return np.ndarray(node.shape, storage_dtype(node.dtype), allocation)


def _launched(node: Node, buffers: Sequence[Any]) -> Any:
    primitive: Any = node.primitive
    views = tuple(
        View(Dense(node.queue, buffer, source.dtype, (math.prod(source.shape),)), Layout.dense(source.shape))
        for buffer, source in zip(buffers, node.sources, strict=True)
    )
    if not isinstance(primitive, Elementwise):
        return primitive.launch(*views, *node.settings).buffer
    formula = Formula((Operation(primitive.function, tuple(range(len(views))), node.dtype),), (len(views),))
    out = Dense.empty(node.queue, node.dtype, (math.prod(node.shape),))
    elementwise.apply(Recipe(formula, views, outs=(out,), is_total=primitive.is_total))
    return out.buffer
