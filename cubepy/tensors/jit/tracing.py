"""Runs a function once with no values, and writes down what it would have done."""

from __future__ import annotations

import struct
import weakref
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from cubepy.errors import TraceError
from cubepy.kernels.layout import Shape
from cubepy.runtime.queue import Queue
from cubepy.runtime.replay.capture import Capture, Slot, capturing
from cubepy.runtime.replay.in_place import elide_copies
from cubepy.runtime.sizes.symbols import proving, varies
from cubepy.tensors import trees
from cubepy.tensors.aliases import CAME_OUT
from cubepy.tensors.autodiff.backward import Opaque, Vertex
from cubepy.tensors.graph import Node
from cubepy.tensors.handle import Handle
from cubepy.tensors.jit.functionalization import FunctionalMode, Producer, Snapshot, snapshot
from cubepy.tensors.jit.guards import Guards
from cubepy.tensors.jit.reach import Reach
from cubepy.tensors.ops import views
from cubepy.tensors.schedule.execution import realise
from cubepy.tensors.tensor import Tensor

_PAGE_BYTES = 1024
_FORMATS = {"f32": "f", "f64": "d", "i32": "i", "u32": "I"}
_OUTSIDE = (
    "within cb.jit, backward() reached a tensor that was computed outside the function. "
    "Compute it inside, or .detach() it."
)
_CHANGED = (
    "a function under cb.jit cannot change a list, dict or dataclass that it is given. "
    'Return the new value, or write a tensor in place, as in `state["h"][...] = value`.'
)


@dataclass
class Page:
    """Live numbers, which each run uploads together."""

    slot: Any
    data: bytearray = field(default_factory=bytearray)


class Draw(NamedTuple):
    produce: Producer
    dtype: Any
    page: bytearray
    offset: int
    packer: struct.Struct | None  # None for an effect


def slot_of(value: Snapshot) -> int:
    buffer: Any = value.node.buffer
    return int(buffer.number)


def expect_constant(x: Tensor) -> None:
    """If it is an argument of the function being traced, what depends on it and on weights alone is folded."""
    owner: Any = x._node.owner
    if (capture := capturing.get()) is not None and type(owner.buffer) is Slot and not any(map(varies, owner.shape)):
        capture.constant_arguments.add(owner.buffer.number)


class Trace(FunctionalMode):
    """Its inputs are the arguments that got stand-ins, and then the handles that the function reached."""

    def __init__(
        self,
        function: Callable[..., Any],
        call: trees.Tree,
        arguments: Sequence[Tensor],
        pinned: Collection[int],
        reach: Reach | None = None,
        shapes: Sequence[Shape] = (),
    ) -> None:
        """Arguments at `pinned` positions are passed as they are: the function can reach them in other ways too.

        The others take these `shapes`, if some sizes are symbols.
        """
        super().__init__(reach)
        self.capture = Capture(self._constant_slots)
        self.pages: list[Page] = []
        self.live: list[Draw] = []
        first = {id(arguments[k]): k for k in reversed(range(len(arguments))) if k not in pinned}
        self.positions = sorted(first.values())
        vertices = [arguments[k]._vertex for k in self.positions]
        self.before = [
            self.first_sight(arguments[k], (shapes[k] if shapes else arguments[k].shape)) for k in self.positions
        ]
        self._stand_in_vertices = {v: seen.vertex for v, seen in zip(vertices, self.before, strict=True) if v}
        token = capturing.set(self.capture)
        try:
            with self.active():
                self._run(function, call, arguments)
                self._find_stored()
                realise([value.node for value in (*self.results, *self.after, *self.kept_values)])
                self._update_in_place()
        finally:
            capturing.reset(token)
            self.guards = reach.finish() if reach else Guards()
            self.capture.constant_slots = tuple  # the plan keeps the capture, and should not keep the trace

    def _constant_slots(self) -> set[int]:
        return {slot_of(each.before) for each in self.reached.values() if not each.is_written}

    def _run(self, function: Callable[..., Any], call: trees.Tree, arguments: Sequence[Tensor]) -> None:
        stand_ins = {id(arguments[k]): Tensor._of(*seen) for k, seen in zip(self.positions, self.before, strict=True)}
        passed = [stand_ins.get(id(x), x) for x in arguments]
        args, keywords = trees.unflatten(call, iter(passed), self._stand_in_vertices)
        form = trees.flatten((args, keywords), [])
        results: list[Tensor] = []
        self.tree = trees.flatten(function(*args, **keywords), results)
        if not trees.still_holds((args, keywords), form, passed):
            raise TraceError(_CHANGED)
        self.results = [snapshot(result._state) for result in results]
        self.state = [reached.handle for reached in self.reached.values()]
        self.before += [reached.before for reached in self.reached.values()]
        inputs = [*stand_ins.values(), *self.state]
        self.after = [snapshot(handle._state) for handle in inputs]
        # For each result, the number of the first input or result that is the same handle.
        numbers = {id(handle): number for number, handle in reversed(list(enumerate([*inputs, *results])))}
        self.identities = [numbers[id(result)] for result in results]
        self._returned = {k: weakref.ref(x) for k, x in enumerate(results) if self.identities[k] == len(inputs) + k}
        self._visible = {alias for x in (*inputs, *results) if (alias := x._alias) is not None}
        self.refusals = {k: refusal for k in self._returned if (refusal := self._refusal(results[k]))}

    def _find_stored(self) -> None:
        """A tensor that outlives the function is in Python state, unless that is as it was. Then it is garbage."""
        is_garbage = self.made and self.reach and self.reach.took_no_tensor(trees.others(self.tree))
        self.kept: list[Any] = [] if is_garbage else list(self.made.values())
        self.kept_values = list(map(snapshot, self.kept))
        returned = {k: reference() for k, reference in self._returned.items()}
        self.kept_results = {k: x for k, x in returned.items() if x is not None and self.kept}
        numbered = enumerate(self.kept, len(self.results))
        self.refusals |= {k: refusal for k, x in numbered if (refusal := self._refusal(x))}

    def _update_in_place(self) -> None:
        """An input whose final value is an updated copy of it then ends in the slot that it came in."""
        values: list[Any] = [value.node.buffer for value in (*self.results, *self.after, *self.kept_values)]
        ends = zip(self.before, self.after, strict=True)
        finals = {slot_of(old): slot_of(new) for old, new in ends if not any(map(varies, old.node.shape))}
        renamed = elide_copies(self.capture.plan, finals, {slot.number for slot in values})
        for slot in values:
            slot.number = renamed.get(slot.number, slot.number)

    def _refusal(self, handle: Handle) -> str:
        """Why the caller may not write it. A plan gives new tensors, which are no views of what the caller has."""
        if (alias := handle._alias) is None:
            return ""
        with proving():
            *bases, _ = lineage = alias.lineage()
        return lineage[0].refusal or CAME_OUT * (not self._visible.isdisjoint(bases))

    def first_sight(self, handle: Handle, shape: Shape | None = None) -> Snapshot:
        """Only an argument is given a shape."""
        node, vertex = super().first_sight(handle)
        if vertex is not None and (shape is not None or not vertex.is_leaf):
            vertex = Vertex() if vertex.is_leaf else Opaque(_OUTSIDE)
        stand_in = Node(node.queue, node.shape if shape is None else shape, node.dtype)
        stand_in.buffer = self.capture.input(node.queue, stand_in.bytes)
        return Snapshot(stand_in, vertex)

    def numbers(self, queue: Queue | None, dtype: Any, count: int, produce: Producer) -> list[Node]:
        if queue is None:
            self.live.append(Draw(produce, dtype, bytearray(), 0, None))
            return []
        packer = struct.Struct(f"<{count}{_FORMATS[dtype.name]}")
        if not self.pages or len(self.pages[-1].data) + dtype.size + packer.size > _PAGE_BYTES:
            self.pages.append(Page(self.capture.allocate(queue, _PAGE_BYTES)))
        page = self.pages[-1]
        first = -(-len(page.data) // dtype.size)
        page.data += bytes(first * dtype.size + packer.size - len(page.data))
        self.live.append(Draw(produce, dtype, page.data, first * dtype.size, packer))
        whole = Tensor._of(Node(queue, (_PAGE_BYTES // dtype.size,), dtype, page.slot))
        return [views.take(whole, first + k)._node for k in range(count)]
