"""What `cb.jit` keeps of a trace: a plan, its guards, and how a call's tensors go in and come out."""

from __future__ import annotations

import contextlib
import functools
import operator
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from cubepy.backends.interrupts import HeldInterrupt
from cubepy.dsl.foreign import HOST_ARRAYS
from cubepy.dsl.types import HostArray, ScalarType
from cubepy.errors import TraceError
from cubepy.kernels.layout import Shape
from cubepy.runtime.device import chosen_device, queue_of
from cubepy.runtime.faults.taints import Taint
from cubepy.runtime.faults.verdicts import FaultFlow
from cubepy.runtime.replay.folding import FoldedConstants, fold
from cubepy.runtime.replay.replay import Replay
from cubepy.runtime.replay.sizing import RunSizes, Sizing
from cubepy.runtime.sizes.symbols import SYMBOLIC, Symbols, substituted, varies
from cubepy.tensors import trees, writes
from cubepy.tensors.aliases import require_independent
from cubepy.tensors.autodiff.backward import Joint, Opaque, Outlet, Vertex
from cubepy.tensors.autodiff.checkpoints import Recomputation
from cubepy.tensors.graph import Node, can_donate
from cubepy.tensors.handle import changes
from cubepy.tensors.jit.call_guards import NODE, VERTEX, CallGuards
from cubepy.tensors.jit.functionalization import constants, snapshot
from cubepy.tensors.jit.tracing import Draw, Trace, slot_of
from cubepy.tensors.ops import creation, views
from cubepy.tensors.schedule.execution import realise
from cubepy.tensors.tensor import Tensor

# What becomes of an output's vertex, unless it is None, an `Opaque` one, or the number of the input whose it is.
_NEW_LEAF, _RECOMPUTED = "a new leaf", "recomputed"
_STEPPED = "this came from a cb.jit function that updates parameters, so its gradient is no longer known"
_ERRATIC = "this came from a cb.jit function that uses {}, so it cannot be run again for its gradient"
_STORED = "a cb.jit function stored this tensor, and only what it returns has a gradient"

_BUFFER, _TAINT = operator.attrgetter("buffer"), operator.attrgetter("taint")
_MAX_SIZES = 1024  # for which a plan keeps its numbers
_NO_LOCK = contextlib.nullcontext()


class StateChanged(Exception):
    """Another thread has moved or converted a weight since the plan was chosen. Nothing has run."""


class Incoming:
    """A NumPy argument, described as the node that it would be. A replay takes it with no copy between."""

    __slots__ = ("buffer", "dtype", "queue", "shape")

    def __init__(self, array: HostArray) -> None:
        self.queue, self.shape = queue_of(None), array.shape
        self.buffer, self.dtype = creation.converted(self.queue, array)


def as_tensors(arguments: Sequence[Any]) -> list[Tensor]:
    return [creation.tensor(x.buffer) if type(x) is Incoming else x for x in arguments]


class _Output(NamedTuple):
    dtype: ScalarType
    place: int  # of its buffer, among the replay's and the constants; if negative, among the inputs'
    vertex: Any


class _Form(NamedTuple):
    """What depends on the sizes of a call."""

    sizes: RunSizes | None
    shapes: list[Shape]  # of the outputs
    tree: trees.Tree


class Executable:
    """Its outputs are the function's results, then the inputs that it wrote, then the tensors that it stored."""

    def __init__(self, trace: Trace, pinned: Mapping[int, Tensor], symbols: Symbols | None = None) -> None:
        self.guards, self.runs = CallGuards(trace, pinned), 0
        self._queue: Any = trace.capture.queue
        self._used_at = object()  # the mark of `changes` at which the replay was given the state's buffers
        self._positions, self._state = trace.positions, trace.state
        self._settings_read, self._settings_written = trace.settings_read, list(trace.settings_written.values())
        self._live, self._pages = trace.live, [np.frombuffer(page.data, np.uint8) for page in trace.pages]
        self._identities = trace.identities
        self._gives_sizes = any(isinstance(value, SYMBOLIC) for value in trees.others(trace.tree))
        self._gives_arrays = any(isinstance(value, HOST_ARRAYS) for value in trees.others(trace.tree))
        self._gives_gradients = bool(trees.gradient_keys(trace.tree))
        self._vertices, count = [vertex for _, vertex in trace.before], len(trace.positions)
        self._written = [k for k, before in enumerate(trace.before) if trace.after[k] != before]
        self._written_arguments = [trace.positions[k] for k in self._written if k < count]
        written_state = [self._state[k - count] for k in self._written if k >= count]
        self.writes_state, self._written_views = bool(written_state), [x for x in written_state if x._is_view]
        self._kept, self._kept_results, self._refusals = trace.kept, trace.kept_results, trace.refusals
        self.branches = bool(symbols and symbols.guards)  # on a variable size
        self._symbols, self._fixed = symbols, _Form(None, [], trace.tree)
        self.at = functools.lru_cache(maxsize=_MAX_SIZES)(functools.partial(Executable._at, weakref.proxy(self)))
        self._prepare_replay(trace, made=self._place_outputs(trace))

    def _at(self, dims: tuple[int, ...]) -> _Form | None:
        """None if the plan does not hold where its dims have these sizes."""
        assert self._symbols is not None
        if (sizes := self._sizing.at(dims)) is None:
            return None
        tree = substituted(self._fixed.tree, self._symbols.evaluator(dims)) if self._gives_sizes else self._fixed.tree
        return _Form(sizes, sizes.shapes, tree)

    def result_shapes(self, dims: tuple[int, ...]) -> list[Shape] | None:
        shapes = None if self._symbols is None else self._sizing.shapes_at(dims)
        return shapes and shapes[: len(self._identities)]

    def _place_outputs(self, trace: Trace) -> tuple[int, ...]:
        """Works out where each output is found. Returns the buffers that the replay must give."""
        values = [*trace.results, *(trace.after[k] for k in self._written), *trace.kept_values]
        inputs, held = list(map(slot_of, trace.before)), trace.capture.plan.constants
        slots = list(map(slot_of, values))
        fixed = [slot for slot in dict.fromkeys(slots) if slot in held]
        made = tuple(slot for slot in dict.fromkeys(slots) if slot not in held and slot not in inputs)
        self._constants = [held[slot] for slot in fixed]
        places = {slot: place for place, slot in enumerate([*inputs, *made, *fixed], -len(inputs))}
        steps = any(vertex and vertex.is_leaf for vertex in map(self._vertices.__getitem__, self._written))
        erratic = trace.reach.erratic if trace.reach else ""
        problem = _STEPPED * steps or (erratic and _ERRATIC.format(erratic))
        problems = [problem] * (len(values) - len(trace.kept)) + [_STORED] * len(trace.kept)
        self._outputs = [
            _Output(node.dtype, places[slot], self._fate(vertex, problem))
            for (node, vertex), slot, problem in zip(values, slots, problems, strict=True)
        ]
        self._fixed.shapes.extend(node.shape for node, _ in values)
        self._recomputes = any(output.vertex is _RECOMPUTED for output in self._outputs)
        self._keeps_arguments = self._recomputes or any(each.place < -len(trace.state) for each in self._outputs)
        return made

    def _prepare_replay(self, trace: Trace, made: tuple[int, ...]) -> None:
        queue, count, inputs = self._queue, len(trace.positions), tuple(map(slot_of, trace.before))
        self._argument_slots, self._state_slots = inputs[:count], inputs[count:]
        arguments = (*self._argument_slots, *(page.slot.number for page in trace.pages))
        staged = {*arguments, *made} - {slot_of(trace.after[k]) for k in self._written if k >= count}
        taints = {slot_of(x): _TAINT(x.node.buffer) for x in (*trace.results, *trace.after, *trace.kept_values)}
        self._overwritten = list(map(inputs.index, trace.capture.plan.overwritten))
        self._faults = FaultFlow(queue, trace.capture, map(taints.get, (*made, *trace.capture.plan.overwritten)))
        arguments += self._faults.verdict_slots
        constant = tuple(slot for slot in self._argument_slots if slot in trace.capture.constant_arguments)
        self._constant_inputs = list(map(inputs.index, constant))
        self._constant_values: list[weakref.ref[Node]] = []
        self._keeps_arguments |= bool(constant)
        others = tuple(slot for slot in arguments if slot not in constant)
        whole = replace(trace.capture.plan, inputs=others, outputs=made, state=self._state_slots + constant)
        may_grow = trace.capture.constant_arguments | trace.capture.unpacked
        once, self.plan = fold(whole, [inputs[k] for k in self._written], may_grow)
        self.plan.inputs, self.plan.state = arguments, self._state_slots + once.outputs
        self._folded = FoldedConstants(queue, once) if once.outputs else None
        sizing = None
        if self._symbols is not None:
            cores = queue.limits.hardware.cores
            ends = (*trace.before, *trace.results, *trace.after, *trace.kept_values)
            ports = {slot_of(x): x.node.bytes for x in ends if any(map(varies, x.node.shape))}
            sizing = self._sizing = Sizing(self._symbols, self.plan, ports, self._fixed.shapes, cores)
        self._written_slots = dict.fromkeys(inputs[k] for k in self._written)
        self._writes_only_state = not (self._written_arguments or trace.kept)
        self._replay = queue and Replay(queue, self.plan, staged, sizing)
        self.plan.memory = sum(part.memory for part in (self._folded, self._replay) if part)

    def _fate(self, vertex: Vertex | None, problem: str) -> Any:
        if vertex is None:
            return None
        if vertex in self._vertices:
            return self._vertices.index(vertex)
        if vertex.is_leaf:
            return _NEW_LEAF
        return Opaque(problem) if problem else _RECOMPUTED

    def run(
        self,
        function: Callable[..., Any],
        call: trees.Tree,
        arguments: list[Any],
        given: list[Any],
        dims: tuple[int, ...] = (),
    ) -> Any:
        """An idle GPU waits for all that comes before the replay, so as little does as can."""
        form: Any = self.at(dims) if dims else self._fixed
        views_written = self._views_written(given) if self._written_arguments or self._written_views else ()
        if self._keeps_arguments:
            arguments = as_tensors(arguments)
        inputs: list[Any] = list(map(arguments.__getitem__, self._positions))
        if pending := [x._own_node for x in inputs if type(x) is not Incoming and x._own_node.buffer is None]:
            realise(pending)  # together, since they may share work
            del pending
        replay = self._replay
        with self._queue.lock if replay else _NO_LOCK:  # which keeps other threads from replacing the state
            if changes.mark is not self.guards.fitted_at and replay and not self.guards.state_fits():
                raise StateChanged
            overwritten = [*map((inputs + self._state).__getitem__, self._overwritten)] if self._overwritten else []
            before = {id(x): (x, snapshot(x)) for x in overwritten} if self._recomputes else {}
            for x in overwritten:
                _take_buffer(x)
            if self._constant_inputs:
                values = [weakref.ref(inputs[k]._own_node) for k in self._constant_inputs]
                if values != self._constant_values:
                    self._constant_values, self._used_at = values, object()
            if replay and changes.mark is not self._used_at:
                self._use_state(replay)
            is_awaited = replay and self._queue.was_read
            drawn = list(map(_draw, self._live))
            buffers = [x.buffer if type(x) is Incoming else x._buffer_to_read() for x in inputs]
            # Ctrl-C must not leave some of the state updated and the rest not.
            with HeldInterrupt(yields_to_second=True) if overwritten else _NO_LOCK:
                made = self._replayed(replay, buffers, overwritten, form) + self._constants if replay else []
                inputs += self._state
                joint = (
                    self._joint(function, call, arguments, inputs, drawn, form, before) if self._recomputes else None
                )
                result = self._deliver(inputs, made, joint, form)
                for view in views_written:
                    writes.update_bases(view)
            if is_awaited and self.writes_state and changes.mark is not self._used_at and self.guards.state_fits():
                self._use_state(replay)  # now, while the GPU works, and not when it waits for the next call
                replay.reserve_results()
            return result

    def _views_written(self, given: list[Any]) -> list[Tensor]:
        """Refuses a write that could not reach what the caller gave."""
        written = [given[position] for position in self._written_arguments]
        if any(isinstance(x, HOST_ARRAYS) for x in written):
            raise TraceError("a function under cb.jit cannot write a NumPy argument, or PyTorch's. Pass a tensor.")
        if found := [x for x in written if x._is_view] + self._written_views:
            require_independent("a function under cb.jit", found, given + self._state)
        return found

    def _replayed(self, replay: Replay, buffers: list[Any], overwritten: list[Tensor], form: _Form) -> list[Any]:
        tainted = _tainted(self._argument_slots, buffers) + self._tainted_state
        verdicts = self._faults.verdicts(tainted)
        base = self._faults.start()
        made = replay.run(buffers + self._pages + verdicts, form.sizes)
        updated = list(map(_BUFFER, map(NODE, overwritten)))
        for buffer in updated:
            buffer.taint = None
        self._faults.taint(made + updated, tainted, base)
        return made

    def _use_state(self, replay: Replay) -> None:
        nodes = list(map(NODE, self._state))
        if not all(buffers := list(map(_BUFFER, nodes))):
            realise(nodes)
            buffers = list(map(_BUFFER, nodes))
        self._tainted_state = _tainted(self._state_slots, buffers) if any(map(_TAINT, buffers)) else []
        nodes += [value() for value in self._constant_values]
        replay.use(buffers + self._folded.results(nodes) if self._folded else buffers)
        self._used_at = self.guards.fitted_at

    def _joint(
        self,
        function: Callable[..., Any],
        call: trees.Tree,
        arguments: list[Any],
        inputs: list[Any],
        drawn: list[Any],
        form: _Form,
        before: Any,
    ) -> Joint:
        """The way back for gradients, which runs the function again. `before` has the inputs that were overwritten."""
        return Recomputation(
            function,
            call,
            arguments,
            {id(x): (x, snapshot(x)) for x in inputs} | before,
            {key: value for key, (_, value) in self._settings_read.items()},
            [constants(self._queue, draw.dtype, numbers) for draw, numbers in zip(self._live, drawn, strict=True)],
            [inputs[k] for k in self._written],
            form.shapes[: len(self._identities) + len(self._written)],
            chosen_device(),
            self.guards.python,
        ).joint()

    def _deliver(self, inputs: list[Any], made: list[Any], joint: Any, form: _Form) -> Any:
        nodes: list[Node] = []
        queue, vertices = self._queue, []
        for shape, (dtype, place, fate) in zip(form.shapes, self._outputs):  # noqa: B905 - `strict` costs time here
            if type(fate) is int:
                fate = inputs[fate]._own_vertex
            elif type(fate) is str:
                fate = Vertex() if fate is _NEW_LEAF else Outlet(joint, len(nodes))
            buffer = inputs[place]._buffer_to_read() if place < 0 else made[place]
            nodes.append(Node(queue, shape, dtype, buffer))
            vertices.append(fate)
        keys: Any = dict(zip(self._vertices, map(VERTEX, inputs), strict=True)) if self._gives_gradients else {}
        count, handles = len(self._identities), inputs.copy()
        for number, identity in enumerate(self._identities):
            if identity < len(handles):
                handles.append(handles[identity])
            elif (stored := self._kept_results.get(number)) is not None:
                handles.append(stored)
            else:
                handles.append(Tensor._of(nodes[number], vertices[number]))
        targets = [*map(inputs.__getitem__, self._written), *self._kept]
        mark = self._used_at
        for target, node, vertex in zip(targets, nodes[count:], vertices[count:], strict=True):
            if vertex is not target._own_vertex:
                target._follow(vertex)
            is_same = node.buffer is target._own_node.buffer
            before, after = target._bind(node)
            mark = after if before is mark and is_same else None
        if targets and mark and self._writes_only_state:  # each kept its buffer, and nothing else changed
            self.guards.fitted_at = self._used_at = mark
            kept = [each for each in self._tainted_state if each[0] not in self._written_slots]
            self._tainted_state = kept + _tainted([*self._written_slots], [*map(_BUFFER, nodes[count:])])
        for number, stored in self._kept_results.items():  # stored and returned, so it has a result's gradient
            stored._follow(vertices[number])
        results = handles[len(inputs) :]
        for number, refusal in self._refusals.items():
            views.read_only((results + self._kept)[number], refusal)
        for write, value in self._settings_written:
            write(value)
        tree = trees.with_arrays_copied(form.tree) if self._gives_arrays else form.tree
        return trees.unflatten(tree, iter(results), keys)


def _take_buffer(x: Tensor) -> None:
    """Moves the tensor's value to a copy, if anything else can still ask for it."""
    if x._own_node.buffer is None:
        realise([x._own_node])
    if not can_donate([x._own_node]):
        old = x._own_node
        x._move(Node(old.queue, old.shape, old.dtype, old.queue.duplicate(old.buffer)))


def _draw(draw: Draw) -> Any:
    numbers = draw.produce()
    if draw.packer is not None:
        draw.packer.pack_into(draw.page, draw.offset, *numbers)
    return numbers


def _tainted(slots: Sequence[int], buffers: Sequence[Any]) -> list[tuple[int, Taint]]:
    return [(slots[k], buffer.taint) for k, buffer in enumerate(buffers) if getattr(buffer, "taint", None)]
