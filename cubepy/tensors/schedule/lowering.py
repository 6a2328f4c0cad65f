"""The first half of scheduling: views stop being nodes, and become the layouts through which ops read.

A kernel may give its result with the axes in another order, as convolution does with channels last. Elementwise ops
after it keep that order, so a network's layers hand their results on without a copy.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from cubepy.dsl.types import ScalarType, widened
from cubepy.kernels.formula import identity
from cubepy.kernels.layout import Arrangement, Layout, Shape, inverse
from cubepy.runtime.queue import Queue
from cubepy.runtime.sizes.symbols import highest, varies
from cubepy.tensors.graph import (
    ARRANGED,
    CONSTANT,
    FLAT_INDEX,
    RESULT,
    Elementwise,
    Launching,
    Primitive,
    Rearranging,
    Reducing,
    Unpacking,
    Updating,
    WithEpilogue,
)
from cubepy.tensors.schedule.updates import has_updates, stored_ahead

# Under a broadcast an op is repeated for each copy, which is worth saving a kernel if it is cheap or small.
_CHEAP_OPS, _SMALL_SIZE = 8, 1 << 16
_DEEPEST_SINK = 128

GIVEN = Primitive("given", lambda x: (x.shape, x.dtype), None, None)
_COPY = Elementwise("copy", lambda x: (x.shape, x.dtype), None, None, identity)


class Entry(NamedTuple):
    """A node without its data. Sources are places in the same list."""

    primitive: Primitive | None
    settings: tuple[Any, ...]
    shape: Shape
    dtype: ScalarType
    is_recomputed: bool
    sources: tuple[int, ...]
    holders: int  # references to it, those of the list's nodes included


class Input(NamedTuple):
    op: Op
    layout: Layout
    views: tuple[tuple[Any, tuple[Any, ...]], ...] = ()  # the functions that gave that layout, with their settings
    is_private: bool = False  # whether nothing else reads the op
    is_arranged: bool = False  # whether a kernel chose the order of its axes

    @property
    def is_whole(self) -> bool:
        """Whether it is all of the op's elements, in their order."""
        return self.layout.is_dense and math.prod(self.layout.shape) == self.op.size

    def through(self, view: Any, settings: tuple[Any, ...]) -> Input | None:
        layout = view(self.layout, *settings)
        return None if layout is None else self._replace(layout=layout, views=(*self.views, (view, settings)))

    def permuted(self, axes: Shape) -> Input:
        return self._replace(layout=self.layout.permuted(axes), views=(*self.views, (Layout.permuted, (axes,))))

    def operands(self) -> list[Input] | None:
        """The inputs of an elementwise op, through the same views, if strides can give those."""
        operands: list[Any] = self.op.inputs
        for view in self.views:
            operands = [source and source.through(*view) for source in operands]
        return None if None in operands else operands

    @property
    def order(self) -> Shape | None:
        """That which an elementwise op should keep."""
        return self.layout.order if self.is_arranged and math.prod(self.layout.shape) == self.op.size else None


class PackedInput(NamedTuple):
    """Which rows of a packed matrix an op's further inputs stand for."""

    packing: Any
    first: int
    rows: int
    is_transposed: bool = False


@dataclass(eq=False)
class Op:
    primitive: Primitive  # `GIVEN` if the value is in memory already
    settings: tuple[Any, ...]  # a reduction's are its blocks, length and columns; a constant's is its node
    shape: Shape
    dtype: ScalarType
    inputs: list[Input]
    places: list[int] = field(default_factory=list)  # the nodes that its buffer would settle
    orders: dict[int, Shape] = field(default_factory=dict)  # of those among them whose axes it has rearranged
    packed: PackedInput | None = None
    is_constant: bool = False  # whether it comes from a plan's weights alone, and so will be folded
    is_root: bool = False
    is_ahead: bool = False  # whether it must be stored in its turn, before an update of what it reads
    is_recomputed: bool = False  # whether kernels have computed it twice already, and not stored it
    is_held: bool = False  # whether something outside this graph may yet ask for it
    chain: float = 0  # the elementwise ops that lead to it, or infinity if a kernel before could take it in

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_generated(self) -> bool:
        return self.primitive is CONSTANT or self.primitive is FLAT_INDEX


def lower(queue: Queue, entries: Sequence[Entry], roots: Sequence[int], constant: Collection[int]) -> list[Op]:
    """The ops that the roots need, each after its inputs."""
    ahead: Collection[int] = ()
    if has_updates(entries):
        mentions = Counter(source for entry in entries for source in entry.sources)
        ahead = stored_ahead(entries, {place for place, entry in enumerate(entries) if entry.holders > mentions[place]})
    ops = _Lowering(queue, entries, {*roots, *ahead}, constant).ops
    for op in ops if ahead else ():
        op.is_ahead = any(place in ahead for place in op.places)
    needed = {op for op in ops if op.is_root}
    for op in reversed(ops):
        if op in needed:
            needed.update(source.op for source in op.inputs)
    return [op for op in ops if op in needed or (op.primitive is RESULT and op.inputs[0].op in needed)]


class _Lowering:
    def __init__(
        self, queue: Queue, entries: Sequence[Entry], roots: Collection[int], constant: Collection[int]
    ) -> None:
        self.fuses = queue.fuses
        self.ops: list[Op] = []
        self.result_orders: dict[Op, tuple[Shape | None, ...]] = {}
        self.sunk: dict[Input, Input] = {}
        self.copies: dict[Input, Input] = {}
        self.stored: dict[Any, Op] = {}
        readers = Counter(source for entry in entries for source in set(entry.sources))
        mentions = Counter(source for entry in entries for source in entry.sources)
        seen: list[Input] = []
        for place, entry in enumerate(entries):
            value = self.value(entry, [seen[source] for source in entry.sources], place in roots)
            value.op.is_constant |= place in constant
            if entry.primitive is CONSTANT:
                value.op.settings = (place,)
            if place in roots and (value.op.is_generated or not value.is_whole):
                value = self.copy(value)
            if place in roots or not isinstance(entry.primitive, Rearranging):
                value.op.places.append(place)
                value.op.is_recomputed |= entry.is_recomputed
                if order := value.order:
                    value.op.orders[place] = order
            value.op.is_root |= place in roots
            value.op.is_held |= entry.holders > mentions[place]
            seen.append(value._replace(is_private=value.is_private and readers[place] == 1 and place not in roots))

    def add(
        self, primitive: Primitive, settings: tuple[Any, ...], shape: Shape, dtype: ScalarType, inputs: list[Input]
    ) -> Input:
        op = Op(primitive, settings, shape, dtype, inputs)
        stored = [source.op for source in inputs if not source.op.is_generated]
        op.is_constant = bool(stored) and all(source.is_constant for source in stored) and not varies(op.size)
        if isinstance(primitive, Elementwise):
            op.chain = 1 + sum(source.chain for source in {each.op for each in inputs})
        elif isinstance(primitive, Reducing | WithEpilogue):
            op.chain = math.inf
        self.ops.append(op)
        return Input(op, Layout.dense(shape), is_private=True)

    def copy(self, value: Input) -> Input:
        if value not in self.copies:
            copy = self.add(_COPY, (), value.layout.shape, value.op.dtype, [self.sink(value)])
            self.copies[value] = copy._replace(is_private=False)
        return self.copies[value]

    def value(self, entry: Entry, inputs: list[Input], is_root: bool) -> Input:
        primitive, settings = entry.primitive, entry.settings
        if isinstance(primitive, Rearranging):
            viewed = inputs[0].through(primitive.layout, settings) or self.copy(inputs[0]).through(
                primitive.layout, settings
            )
            assert viewed is not None
            return viewed._replace(is_arranged=True) if primitive is ARRANGED else viewed
        if primitive is RESULT:
            orders = self.result_orders[inputs[0].op]
            return self.add_in(orders[settings[0]] if orders else None, entry, inputs)
        if isinstance(primitive, Updating):
            base = inputs[0] if inputs[0].is_whole and not inputs[0].op.is_generated else self.copy(inputs[0])
            return self.add_in(None, entry, [base, *inputs[1:]])
        if isinstance(primitive, Launching):
            return self.launched(primitive, entry, inputs)
        order = None
        if isinstance(primitive, Reducing):
            inputs[0], settings = _gather_axes(inputs[0], settings[0])
        elif not is_root and (order := next(filter(None, (value.order for value in inputs)), None)):
            inputs = [value.permuted(order) for value in inputs]
        return self.add_in(order, entry._replace(settings=settings), [self.sink(value) for value in inputs])

    def add_in(self, order: Shape | None, entry: Entry, inputs: list[Input]) -> Input:
        """An op that gives the entry's elements with their axes in `order`."""
        shape = entry.shape if order is None else tuple(entry.shape[axis] for axis in order)
        value = self.add(entry.primitive or GIVEN, entry.settings, shape, entry.dtype, inputs)
        return value if order is None else value.permuted(inverse(order))._replace(is_arranged=True)

    def launched(self, primitive: Launching, entry: Entry, inputs: list[Input]) -> Input:
        packed = None
        if isinstance(primitive, WithEpilogue) and primitive.weight_rows is not None:
            inputs[1] = _before_widening(inputs[1])
            weight, layout = inputs[1][:2]
            packed = _packed(weight, primitive.weight_rows(layout))
            if packed is None and len(layout.shape) == 2 and (packed := _packed(weight, layout)):
                packed = packed._replace(is_transposed=True)
        orders, result, results = Arrangement((None,) * len(inputs), None)
        if primitive.arrange is not None:
            orders, result, results = primitive.arrange(*(value.layout for value in inputs), *entry.settings)
        if packed:
            inputs, orders = [inputs[0], *inputs[1].op.inputs], (orders[0], *[None] * len(inputs[1].op.inputs))
        value = self.add_in(result, entry, [self.in_memory(*each) for each in zip(inputs, orders, strict=True)])
        value.op.packed, self.result_orders[value.op] = packed, results
        return value

    def in_memory(self, value: Input, order: Shape | None) -> Input:
        if order is None:
            return self.copy(value) if value.op.is_generated else value._replace(op=self.earliest_like(value.op))
        moved = value.permuted(order)
        return (
            value if moved.layout.is_dense and not value.op.is_generated else self.copy(moved).permuted(inverse(order))
        )

    def earliest_like(self, op: Op) -> Op:
        """A small value that kernels read, such as a mask that each layer inverts, is computed once."""
        if (
            not (self.fuses and isinstance(op.primitive, Elementwise) and op.primitive.is_total)
            or highest(op.size) > _SMALL_SIZE
        ):
            return op
        sources = (source[:2] for source in op.inputs)
        return self.stored.setdefault((op.primitive, op.settings, op.shape, op.dtype, *sources), op)

    def sink(self, value: Input, depth: int = 0) -> Input:
        """`view(f(a, b))` as `f(view(a), view(b))`, so that `f` can join the kernel that reads it."""
        op, size = value.op, math.prod(value.layout.shape)
        if not (self.fuses and value.is_private and isinstance(op.primitive, Elementwise)) or value.is_whole:
            return value
        if (
            op.chain == math.inf
            or not op.primitive.is_total
            or (op.is_constant and highest(size) > highest(op.size))
            or depth > _DEEPEST_SINK
            or (highest(size) > max(highest(op.size), _SMALL_SIZE) and op.chain > _CHEAP_OPS)
        ):
            return value
        if value not in self.sunk:
            if (inputs := value.operands()) is None:
                return value
            inputs = [self.sink(source, depth + 1) for source in inputs]
            self.sunk[value] = self.add(op.primitive, op.settings, value.layout.shape, op.dtype, inputs)
        return self.sunk[value]


def _before_widening(value: Input) -> Input:
    op = value.op
    if isinstance(op.primitive, Elementwise) and op.primitive.function is identity:
        (source,) = op.inputs
        if source.op.dtype.is_float and widened(source.op.dtype) is op.dtype:
            return (value.operands() or [value])[0]
    return value


def _packed(op: Op, rows: Layout | None) -> PackedInput | None:
    """None unless the layout is whole, neighbouring rows of a packed matrix."""
    if rows is None or not isinstance(op.primitive, Unpacking):
        return None
    first, rest = divmod(rows.offset, op.shape[1])
    is_whole_rows = not rest and rows.shape[1] == op.shape[1] and rows._replace(offset=0).is_dense
    return PackedInput(op.settings[0], first, rows.shape[0]) if is_whole_rows else None


def _gather_axes(value: Input, axes: tuple[int, ...]) -> tuple[Input, tuple[int, int, int]]:
    """The reduced axes as neighbours, placed among the others as they lie in memory if that can be."""
    shape = value.layout.shape
    kept = [axis for axis in range(len(shape)) if axis not in axes]
    orders = {split: (*kept[:split], *axes, *kept[split:]) for split in range(len(kept), -1, -1)}
    unmoved = [split for split, order in orders.items() if order == tuple(range(len(shape)))]
    dense = [split for split, order in orders.items() if value.layout.permuted(order).is_dense]
    split = [*dense, *unmoved, len(kept)][0]
    blocks, length, columns = (math.prod(shape[a] for a in part) for part in (kept[:split], axes, kept[split:]))
    return value.permuted(orders[split]), (blocks, length, columns)
