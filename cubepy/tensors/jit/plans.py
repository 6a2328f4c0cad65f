"""What `cb.jit` keeps of a trace, and how a call runs it."""

from __future__ import annotations

import contextlib
import operator
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from cubepy.dsl.foreign import HOST_ARRAYS
from cubepy.dsl.types import HostArray
from cubepy.errors import TraceError
from cubepy.runtime.device import chosen_device, queue_of
from cubepy.runtime.faults.taints import Taint
from cubepy.runtime.faults.verdicts import FaultFlow
from cubepy.runtime.replay.folding import FoldedConstants, fold
from cubepy.runtime.replay.replay import Replay
from cubepy.tensors import trees
from cubepy.tensors.autodiff.backward import Joint, Opaque, Outlet, Vertex
from cubepy.tensors.autodiff.checkpoints import Run
from cubepy.tensors.graph import Node
from cubepy.tensors.handle import changes
from cubepy.tensors.jit.assumptions import Assumptions
from cubepy.tensors.jit.functionalization import constants, fields_for
from cubepy.tensors.jit.tracing import Trace, Value
from cubepy.tensors.ops import creation
from cubepy.tensors.schedule.execution import realise
from cubepy.tensors.tensor import Tensor

# What becomes of an output's vertex, unless it is None, an `Opaque` one, or the number of the input whose it is.
_NEW_LEAF, _RECOMPUTED = "a new leaf", "recomputed"
_STEPPED = "this came from a cb.jit function that updates parameters, so its gradient is no longer known"
_ERRATIC = "this came from a cb.jit function that uses {}, so it cannot be run again for its gradient"
_STORED = "a cb.jit function stored this tensor, and only what it returns has a gradient"

_NODE, _VERTEX, _BUFFER, _TAINT = map(operator.attrgetter, ("_node", "_vertex", "buffer", "taint"))
_NO_LOCK = contextlib.nullcontext()


class StateChanged(Exception):
    """Another thread has moved or converted a weight since the plan was chosen. Nothing has run."""


class Incoming:
    """A NumPy argument, with the fields of the tensor that it would be. A replay takes it with no copy between."""

    __slots__ = ("_dtype", "_shape", "_stream", "values")
    _vertex, _is_view = None, False

    def __init__(self, array: HostArray) -> None:
        self._stream = queue_of(None)
        self.values, self._dtype = creation.converted(self._stream, array)
        self._shape = array.shape

    def _buffer_to_read(self) -> HostArray:
        return self.values


def as_tensors(arguments: Sequence[Any]) -> list[Tensor]:
    return [creation.tensor(x.values) if type(x) is Incoming else x for x in arguments]


class _Output(NamedTuple):
    shape: tuple[int, ...]
    dtype: Any
    buffer: int  # among the inputs', the replay's and the constants'
    vertex: Any
    is_view: bool


class Plan:
    """`kernels` names each dispatch of a call, and `memory` is the bytes of its temporaries and results."""

    def __init__(self, trace: Trace, pinned: Mapping[int, Tensor]) -> None:
        self._queue: Any = trace.capture.queue
        self._assumptions = Assumptions(trace, pinned)
        self._used_at = object()  # the mark of `changes` at which the replay was given the state's buffers
        self._positions, self._state = trace.positions, trace.state
        self._settings_read, self._settings_written = trace.settings_read, list(trace.settings_written.values())
        self._live, self._pages = trace.live, [np.frombuffer(page.data, np.uint8) for page in trace.pages]
        self._tree, self._identities = trace.tree, trace.identities
        self._gives_arrays = any(isinstance(value, HOST_ARRAYS) for value in trees.others(trace.tree))
        self._runs = 0
        self._gives_gradients = bool(trees.gradient_keys(trace.tree))
        self._vertices = [fields["_vertex"] for fields in trace.before]
        self._written = [
            k for k, (fields, after) in enumerate(zip(trace.before, trace.after, strict=True))
            if after.node is not fields["_node"] or after.vertex is not fields["_vertex"]
        ]  # fmt: skip
        self._written_arguments = [trace.positions[k] for k in self._written if k < len(trace.positions)]
        self._writes_state = len(self._written) > len(self._written_arguments)
        self._kept = [value.handle for value in trace.kept]
        self._kept_results = {k: value.handle for k, value in enumerate(trace.results) if value.handle() is not None}
        inputs = [fields["_node"].buffer.number for fields in trace.before]
        self._prepare_replay(trace, inputs, made=self._place_outputs(trace, inputs))

    def _place_outputs(self, trace: Trace, inputs: list[int]) -> list[int]:
        """Works out where each output is found. Returns the slots that the replay must give."""
        values, held = [*trace.results, *(trace.after[k] for k in self._written), *trace.kept], trace.capture.fixed
        slots = [_slot(value) for value in values]
        fixed = [slot for slot in dict.fromkeys(slots) if slot in held]
        made = [slot for slot in dict.fromkeys(slots) if slot not in held and slot not in inputs]
        self._constants = [held[slot] for slot in fixed]
        numbers = {slot: number for number, slot in enumerate([*inputs, *made, *fixed])}
        steps = any(self._vertices[k] is not None and self._vertices[k].is_leaf for k in self._written)
        erratic = trace.reach.erratic if trace.reach else ""
        problem = _STEPPED * steps or (erratic and _ERRATIC.format(erratic))
        problems = [problem] * (len(values) - len(trace.kept)) + [_STORED] * len(trace.kept)
        self._outputs = [
            _Output(value.node.shape, value.node.dtype, numbers[slot], self._fate(value.vertex, problem), value.is_view)
            for value, slot, problem in zip(values, slots, problems, strict=True)
        ]
        self._recomputes = any(output.vertex is _RECOMPUTED for output in self._outputs)
        self._keeps_arguments = self._recomputes or any(each.buffer < len(trace.positions) for each in self._outputs)
        return made

    def _prepare_replay(self, trace: Trace, inputs: list[int], made: list[int]) -> None:
        queue, count = self._queue, len(trace.positions)
        self._argument_slots, self._state_slots = inputs[:count], inputs[count:]
        arguments, state = [*inputs[:count], *(page.slot.number for page in trace.pages)], inputs[count:]
        restless = {*arguments, *made} - {_slot(trace.after[k]) for k in self._written if k >= count}
        taints = {_slot(value): _TAINT(value.node.buffer) for value in (*trace.results, *trace.after, *trace.kept)}
        self._faults = FaultFlow(queue, trace.capture, map(taints.get, made))
        arguments += self._faults.verdict_slots
        folded = fold(trace.capture, {*arguments, *(inputs[k] for k in self._written), *made})
        self._capture = folded.each_call
        self._prologue = FoldedConstants(queue, folded, state) if folded.handed else None
        self._replay = queue and Replay(queue, self._capture, [*state, *folded.handed], arguments, made, restless)

    def _fate(self, vertex: Vertex | None, problem: str) -> Any:
        if vertex is None:
            return None
        if vertex in self._vertices:
            return self._vertices.index(vertex)
        if vertex.is_leaf:
            return _NEW_LEAF
        return Opaque(problem) if problem else _RECOMPUTED

    @property
    def kernels(self) -> tuple[str, ...]:
        return tuple(_name(step) for step in self._capture.steps if step.program is not None)

    @property
    def memory(self) -> int:
        return sum(part.memory for part in (self._prologue, self._replay) if part)

    def __str__(self) -> str:
        lines = [f"{len(self.kernels)} kernels, {self.memory:,} bytes"]
        for step in self._capture.steps:
            moved = sum(self._capture.sizes[slot] for slot in step.slots)
            lines.append(f"{moved:>15,} B  {'copy' if step.program is None else _name(step)}")
        return "\n".join(lines)

    __repr__ = __str__

    def _run(self, function: Callable[..., Any], call: trees.Tree, arguments: list[Any], given: list[Any]) -> Any:
        """An idle GPU waits for all that comes before the replay, so as little does as can."""
        for position in self._written_arguments:
            if isinstance(given[position], HOST_ARRAYS):
                raise TraceError("a function under cb.jit cannot write a NumPy argument, or PyTorch's. Pass a tensor.")
        if self._keeps_arguments:
            arguments = as_tensors(arguments)
        inputs: list[Any] = list(map(arguments.__getitem__, self._positions))
        if len(pending := [x._node for x in inputs if type(x) is not Incoming and x._node.buffer is None]) > 1:
            realise(pending)  # together, since they may share work
        buffers, replay = [x._buffer_to_read() for x in inputs], self._replay
        with self._queue.lock if replay else _NO_LOCK:  # which keeps other threads from replacing the state
            if replay and changes.mark is not self._used_at:
                if changes.mark is not self._assumptions.fitted_at and not self._assumptions.state_fits():
                    raise StateChanged
                self._use_state(replay)
            is_awaited = replay and self._queue.was_read
            drawn = list(map(self._draw, self._live))
            made = self._replayed(replay, buffers) + self._constants if replay else []
            inputs += self._state
            joint = self._joint(function, call, arguments, inputs, drawn) if self._recomputes else None
            result = self._deliver(inputs, made, joint)
            if is_awaited and self._writes_state and self._assumptions.state_fits():
                self._use_state(replay)  # now, while the GPU works, and not when it waits for the next call
                replay.reserve_results()
            return result

    def _replayed(self, replay: Replay, buffers: list[Any]) -> list[Any]:
        tainted = _tainted(self._argument_slots, buffers) + self._tainted_state
        verdicts = self._faults.verdicts(tainted)
        base = self._faults.start()
        made = replay.run(buffers + self._pages + verdicts)
        self._faults.taint(made, tainted, base)
        return made

    def _use_state(self, replay: Replay) -> None:
        nodes = list(map(_NODE, self._state))
        if not all(buffers := list(map(_BUFFER, nodes))):
            realise(nodes)
            buffers = list(map(_BUFFER, nodes))
        self._tainted_state = _tainted(self._state_slots, buffers) if any(map(_TAINT, buffers)) else []
        self._watched = list(map(weakref.ref, nodes))  # so that a launch which writes one in place marks a change
        replay.use(buffers + self._prologue.results(nodes) if self._prologue else buffers)
        self._used_at = self._assumptions.fitted_at

    @staticmethod
    def _draw(draw: Any) -> Any:
        numbers = draw.produce()
        if draw.packer is not None:
            draw.packer.pack_into(draw.page, draw.offset, *numbers)
        return numbers

    def _joint(
        self, function: Callable[..., Any], call: trees.Tree, arguments: list[Any], inputs: list[Any], drawn: list[Any]
    ) -> Joint:
        """The way back for gradients, which runs the function again."""
        return Run(
            function,
            call,
            arguments,
            {id(x): (x, fields_for(x._node, x._vertex)) for x in inputs},
            {key: value for key, (_, value) in self._settings_read.items()},
            [constants(self._queue, draw.dtype, numbers) for draw, numbers in zip(self._live, drawn, strict=True)],
            [inputs[k] for k in self._written],
            [output.shape for output in self._outputs[: len(self._identities) + len(self._written)]],
            chosen_device(),
            self._assumptions.guards,
        ).joint()

    def _deliver(self, inputs: list[Any], made: list[Any], joint: Any) -> Any:
        vertices, values = list(map(_VERTEX, inputs)), []
        for number, (shape, dtype, place, fate, _) in enumerate(self._outputs):
            if type(fate) is int:
                fate = vertices[fate]
            elif type(fate) is str:
                fate = Vertex() if fate is _NEW_LEAF else Outlet(joint, number)
            buffer = inputs[place]._buffer_to_read() if place < len(inputs) else made[place - len(inputs)]
            values.append((Node(self._queue, shape, dtype).settle(buffer), fate))
        count, handles = len(self._identities), inputs.copy()
        for number, identity in enumerate(self._identities):
            kept = self._kept_results[number]() if number in self._kept_results else None
            if identity < len(handles):
                handles.append(handles[identity])
            else:
                handles.append(Tensor._of(*values[number]) if kept is None else kept)
                handles[-1]._is_view = self._outputs[number].is_view
        targets = [*(inputs[k] for k in self._written), *(reference() for reference in self._kept)]
        for target, (node, vertex) in zip(targets, values[count:], strict=True):
            if target is not None:
                if vertex is not target._vertex:
                    target._follow(vertex)
                target._bind(node)
        for number, reference in self._kept_results.items():  # stored and returned, so it has a result's gradient
            if self._identities[number] >= len(inputs) and (handle := reference()) is not None:
                handle._follow(values[number][1])
        for write, value in self._settings_written:
            write(value)
        keys = dict(zip(self._vertices, vertices, strict=True)) if self._gives_gradients else {}
        tree = trees.with_arrays_copied(self._tree) if self._gives_arrays else self._tree
        return trees.unflatten(tree, iter(handles[len(inputs) :]), keys)


def _tainted(slots: Sequence[int], buffers: Sequence[Any]) -> list[tuple[int, Taint]]:
    return [(slots[k], buffer.taint) for k, buffer in enumerate(buffers) if getattr(buffer, "taint", None)]


def _slot(value: Value) -> int:
    buffer: Any = value.node.buffer
    return int(buffer.number)


def _name(step: Any) -> str:
    kernel = step.program.shader.name if hasattr(step.program, "shader") else "numpy"
    return f"{kernel}: {step.label}" if step.label else kernel
