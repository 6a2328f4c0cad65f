"""Traces a bundle's functions against a profile, which gives plans whose constants are the weights."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from cubepy.deploy.branches import for_all_sizes
from cubepy.deploy.destination import launch_copies
from cubepy.deploy.drawing import Drawing, new_generator
from cubepy.deploy.entries import Function, Shapes
from cubepy.deploy.format.contents import DTYPES, MAX_RANK, Buffer, Kind, TensorSpec
from cubepy.deploy.linking import Unlinked, UnlinkedEntry, holding, link
from cubepy.deploy.playback import Playback
from cubepy.deploy.repeating import CHANGES_STATE, has_counted, require_repeatable, require_unaffected
from cubepy.deploy.state import require_separate, store_finals
from cubepy.dsl.types import U8, to_storage
from cubepy.errors import ExportError, TraceError, VariableSizeError
from cubepy.nn.inference import Substitutes
from cubepy.runtime.device import Device, queue_of
from cubepy.runtime.queue import Queue
from cubepy.runtime.replay.capture import Slot
from cubepy.runtime.replay.folding import fold
from cubepy.runtime.replay.plan import Plan
from cubepy.runtime.sizes.symbols import Symbols, highest
from cubepy.tensors import trees
from cubepy.tensors.graph import Node
from cubepy.tensors.handle import Handle
from cubepy.tensors.jit.dynamic_shapes import shapes_of
from cubepy.tensors.jit.functionalization import FunctionalMode, Snapshot
from cubepy.tensors.jit.reach import Reach
from cubepy.tensors.jit.tracing import Trace, slot_of
from cubepy.tensors.tensor import Tensor

_READS_BACK = (
    "the model reads a tensor back, which a bundle cannot do: it is planned once, when no values exist. "
    "Choose between values with cb.where."
)


class _Relocating(FunctionalMode):
    """Shows every tensor as if it were on the planning device."""

    def __init__(self, queue: Queue) -> None:
        super().__init__()
        self._queue = queue

    def first_sight(self, handle: Handle) -> Snapshot:
        node = super().first_sight(handle).node
        return Snapshot(Node(self._queue, node.shape, node.dtype))


class _Trace(Trace):
    def __init__(self, state: Collection[int], *arguments: Any) -> None:
        self._state = state
        super().__init__(*arguments)

    def _constant_slots(self) -> set[int]:
        """State is no constant even where it is only read."""
        return super()._constant_slots() - {slot_of(x.before) for key, x in self.reached.items() if key in self._state}


class _Traced(NamedTuple):
    trace: Trace
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    changes_python: bool
    symbols: Symbols | None


class Planner:
    """A tensor is known to be a weight only when every entry has been traced, and none has written it."""

    def __init__(self, device: Device, substitutes: Substitutes, written: Iterable[Tensor]) -> None:
        """`written` is the state that is known beforehand."""
        self._device, self._substitutes, self._generator = device, substitutes, new_generator()
        self._state = {id(each): each for each in written}
        self._cached_from: set[int] = set()
        self._bytes: dict[int, bytes] = {}  # of each weight, by its id

    def plan(
        self, functions: Sequence[Function], output_names: Sequence[Sequence[str]]
    ) -> tuple[list[list[Unlinked]], list[Buffer]]:
        """Each function's plans, and the state."""
        traced = [
            [each for shapes in function.batches for each in self._variants(function, shapes, names)]
            for function, names in zip(functions, output_names, strict=True)
        ]
        for (function, _), (other, variants) in itertools.permutations(zip(functions, traced, strict=True), 2):
            if variants[0].changes_python:
                self._require_unaffected(function, other)
        if not self._cached_from.isdisjoint(self._state):
            raise ExportError(CHANGES_STATE)
        read = [handle for variants in traced for each in variants for handle in each.trace.state]
        require_separate(self._state.values(), read)
        state = [holding(Kind.RANDOM if x is self._generator else Kind.STATE, _stored(x)) for x in self._state.values()]
        return [list(map(self._unlinked, variants)) for variants in traced], state

    def _stand_ins(self, function: Function, patterns: Shapes, sizes: Sequence[int]) -> list[Tensor]:
        shapes = shapes_of(patterns, function.dims, sizes)
        queue, limit = self._device._queue, self._device.limits.max_array_bytes
        nodes = [Node(queue, shape, x.dtype) for shape, x in zip(shapes, function.inference.example, strict=True)]
        for name, node in zip(function.input_names, nodes, strict=True):
            if (size := highest(node.bytes)) > limit:  # nothing allocates an input, which would check it
                raise ExportError(
                    f"input `{name}` of shape {node.shape} is {size:,} bytes, and {queue.label} allows {limit:,}"
                )
            node.settle(Slot(-1, 0))  # type: ignore[arg-type]
        return list(map(Tensor._of, nodes))

    def _trace(self, function: Function, stand_ins: Sequence[Tensor], reach: Reach | None = None) -> Trace:
        def evaluate(*inputs: Tensor) -> tuple[Tensor, ...]:
            result, _ = function.inference.call(inputs, Drawing(self._substitutes, self._generator))
            for handle, value in result.written:
                if id(handle) in self._substitutes:
                    raise ExportError("the model writes a weight only at some sizes. Give an example at one of those.")
                handle._bind(value._node)
            return result.tensors

        try:
            with self._device, _Relocating(self._device._queue).active():
                return _Trace(self._state, evaluate, trees.flatten((tuple(stand_ins), {}), []), stand_ins, (), reach)
        except VariableSizeError:
            raise
        except TraceError as error:
            raise ExportError(_READS_BACK) from error

    def _variants(self, function: Function, patterns: Shapes, output_names: Sequence[str]) -> list[_Traced]:
        traced = functools.partial(self._traced, function, patterns, output_names)
        variants = for_all_sizes(function.dims, function.sizes, traced) if function.dims else [traced(None)]
        if len({tuple((len(x.shape), x.dtype) for x in each.outputs) for each in variants}) > 1:
            line = next(line for each in variants if each.symbols for line in each.symbols.guards.values())
            raise ExportError(
                f"{line}: the dtypes of the model's outputs, or their numbers of axes, depend on the sizes. "
                "Give both sides of that branch the same. If it is a squeeze(), name only axes of fixed size, or give "
                "the Dim min=2."
            )
        for each in variants:
            if each.changes_python:
                self._require_repeatable(function, patterns, each.symbols.traced if each.symbols else ())
        return variants

    def _require_repeatable(self, function: Function, patterns: Shapes, sizes: Sequence[int]) -> None:
        stand_ins, inference = self._stand_ins(function, patterns, sizes), function.inference
        with inference.restoring():
            first = self._trace(function, stand_ins)
            second = self._trace(function, stand_ins, Reach(inference.model, ()))
            self._cached_from |= require_repeatable(first, second, self._trace(function, stand_ins))

    def _traced(
        self, function: Function, patterns: Shapes, output_names: Sequence[str], symbols: Symbols | None
    ) -> _Traced:
        with symbols.active() if symbols else contextlib.nullcontext(), function.inference.restoring() as reach:
            stand_ins = self._stand_ins(function, patterns, symbols.sizes if symbols else ())
            inputs, trace = _specs(function.input_names, [x._node for x in stand_ins]), self._trace(function, stand_ins)
            changes_python = bool(trace.kept or reach.unseen or reach.erratic or reach.finish().failed())
        if len(trace.results) != len(output_names):
            raise ExportError("the number of the model's outputs depends on the sizes")
        self._state |= {key: each.handle for key, each in trace.reached.items() if each.is_written}
        return _Traced(
            trace, inputs, _specs(output_names, [value.node for value in trace.results]), changes_python, symbols
        )

    def _require_unaffected(self, function: Function, other: Function) -> None:
        def trace(each: Function) -> Trace:
            return self._trace(each, self._stand_ins(each, each.batches[0], each.sizes))

        with function.inference.restoring(), other.inference.restoring():
            first, second, _ = trace(function), trace(function), trace(other)
            reads = Reach(function.inference.model, ()).finish()
            trace(other)
            require_unaffected(function.name, other.name, has_counted(reads), (first, second), trace(function))

    def _unlinked(self, traced: _Traced) -> Unlinked:
        trace, count, numbers = traced.trace, len(traced.inputs), {key: k for k, key in enumerate(self._state)}
        plan, slots = trace.capture.plan, tuple(map(slot_of, trace.before))
        plan.inputs, plan.outputs = slots[:count], tuple(map(slot_of, trace.results))
        plan.constants = {slot: data.tobytes() for slot, data in plan.constants.items()}
        state, finals = {}, {}
        for slot, handle, after in zip(slots[count:], trace.state, trace.after[count:], strict=True):
            if (key := id(handle)) in numbers:
                state[slot], finals[slot] = numbers[key], slot_of(after)
            else:
                plan.constants[slot] = self._bytes[key] = self._bytes.get(key) or _stored(handle)
        store_finals(plan, finals, slots)
        launch_copies(trace.capture)
        return Unlinked(_folded(plan, state), traced.inputs, traced.outputs, state, traced.symbols)


def _stored(tensor: Tensor) -> bytes:
    return to_storage(tensor.numpy(), tensor.dtype).tobytes()


def _folded(plan: Plan, state: Collection[int]) -> Plan:
    """What depends on weights alone is done now, on `cpu`, so that the file is the same whatever GPU is here."""
    once, each_call = fold(plan, state)
    specs = tuple(TensorSpec(str(slot), (plan.sizes[slot],), U8) for slot in once.outputs)
    entry = UnlinkedEntry("", "tuple", (), [Unlinked(once, (), specs)])
    results = Playback(link([entry], {}), queue_of("cpu")).run(0, [])
    folded = {slot: result.tobytes() for slot, result in zip(once.outputs, results, strict=True)}
    return replace(each_call, constants=plan.constants | folded)


def _specs(names: Sequence[str], nodes: Sequence[Node]) -> tuple[TensorSpec, ...]:
    specs = tuple(TensorSpec(name, node.shape, node.dtype) for name, node in zip(names, nodes, strict=True))
    for name, shape, dtype in specs:
        if dtype not in DTYPES:
            raise ExportError(f"`{name}` is {dtype}, and a bundle has no 64-bit types")
        if len(shape) > MAX_RANK:
            raise ExportError(f"`{name}` has {len(shape)} axes, and a bundle allows {MAX_RANK}")
    return specs
