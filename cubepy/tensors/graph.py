"""Immutable values, and the primitives that compute them from one another."""

from __future__ import annotations

import enum
import math
import operator
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, TypeVar

from cubepy.backends.driver import Limits
from cubepy.dsl.location import user_line
from cubepy.dsl.types import ScalarType
from cubepy.errors import DeviceError
from cubepy.kernels.formula import Reduction
from cubepy.kernels.layout import Arrangement, Layout, Shape, inverse
from cubepy.runtime.arrays import Dense
from cubepy.runtime.pool import Buffer
from cubepy.runtime.profiling.metadata import profiles
from cubepy.runtime.queue import Queue
from cubepy.runtime.references import ALONE, references
from cubepy.runtime.replay.capture import capturing

S = TypeVar("S")


class Saves(enum.Enum):
    """The values that an op's gradient reads. Kernels store what is saved, and it lives as long as the graph."""

    ALL = "the inputs and the result"
    FACTORS = "of two inputs, each one if the other is tracked"
    POSITIONS = "the inputs that are not floats"
    NOTHING = "only shapes and dtypes"


@dataclass(frozen=True, eq=False)
class Primitive:
    """An op, declared once. Each of its functions ends with the op's own `settings`.

    `result(*sources)` gives the shape and dtype, `numpy(*arrays)` the value on `cpu`, and
    `gradient(grad, result, *inputs)` for each input a tensor, or a function that makes it if needed.
    """

    name: str
    result: Callable[..., tuple[Shape, ScalarType]]
    numpy: Callable[..., Any] | None
    gradient: Callable[..., tuple[Any, ...]] | None
    saves: Saves = field(default=Saves.ALL, kw_only=True)
    stays_pending: ClassVar[bool] = False  # whether its readers usually spare it being computed

    @property
    def may_fault(self) -> bool:
        return False

    def spoilt_by(self, sources: Sequence[S]) -> Sequence[S]:
        """Those whose faults pass on to the result."""
        return sources


@dataclass(frozen=True, eq=False)
class Elementwise(Primitive):
    """On a GPU it is a scalar `function` in the kernel language, fused with its neighbours."""

    function: Any
    is_total: bool = True  # false if it may loop, assert or print, and so must see real elements only

    @property
    def may_fault(self) -> bool:
        return not self.is_total and getattr(self.function, "reports", True)


@dataclass(frozen=True, eq=False)
class Rearranging(Primitive):
    """On a GPU it changes the `layout` through which the next kernel reads."""

    layout: Callable[..., Layout | None]
    saves: Saves = field(default=Saves.POSITIONS, kw_only=True)
    stays_pending = True


@dataclass(frozen=True, eq=False)
class Launching(Primitive):
    """On a GPU it has kernels of its own: `launch(*views)` gives the result.

    If they read or write elements in another order than row-major, `arrange(*layouts)` says which.
    """

    launch: Callable[..., Dense]
    arrange: Callable[..., Arrangement] | None = None

    @property
    def may_fault(self) -> bool:
        """A check gives integers, and has no NumPy form, so that it is reported in the same way on every device."""
        return self.numpy is None and self.gradient is None


@dataclass(frozen=True, eq=False)
class MultiResult(Launching):
    """`result`, `numpy` and `launch` give one item for each result. `gradient` gets a list of the results, and a dict
    of the gradients that they have, by number.

    Its own node has no value. Each result is a `RESULT` node that reads it, and all are computed together.
    """

    result: Callable[..., Any]
    launch: Callable[..., Any]


@dataclass(frozen=True, eq=False)
class Updating(Launching):
    """Its result is its first input, the *base*, with some elements changed. Those must not depend on their old values.

    Its forms write in place, in the base's buffer if that can be donated and else in a copy. They are
    `launch(out, recipe of the other inputs, *settings, number)` and `numpy(out, *others, *settings, number)`.
    """

    launch: Callable[..., Any]
    saves: Saves = field(default=Saves.POSITIONS, kw_only=True)  # so that the base can be donated


@dataclass(frozen=True, eq=False)
class Unpacking(Launching):
    """It gives a matrix from packed arrays, which a primitive with `weight_rows` reads in its place."""


@dataclass(frozen=True, eq=False)
class Stacking(Launching):
    """It gives a matrix from parts of its rows. That may be too large to store, so it is read back part by part."""


@dataclass(frozen=True, eq=False)
class WithEpilogue(Launching):
    """Its kernels take in the elementwise ops after it: `launch(*views, *settings, recipe)` gives nothing.

    With `weight_rows`, they read a second input that is narrower than the first, or packed. It gives that input's
    layout as a row for each output, or None.

    Where `fuses_row(second input's layout, is_packed, dtype, widest, limits)`, the first input may be a `FusedRow`, and
    the second then a list of views. The epilogue is given the product with each.
    """

    launch: Callable[..., Any]
    weight_rows: Callable[[Layout], Layout | None] | None = None
    fuses_row: Callable[[Layout, bool, ScalarType, int, Limits], bool] | None = None


@dataclass(frozen=True, eq=False)
class Reducing(Primitive):
    """Its settings start with the sorted axes, and `reduction(dtype)` says how a result of that dtype is combined."""

    reduction: Callable[[ScalarType], Reduction]


def _no_sources(*_: Any) -> Any:
    raise AssertionError("a generated value is given its shape and dtype")


# Values that need no memory: one number everywhere, and each element's flat index.
CONSTANT = Primitive("constant", _no_sources, None, None)
FLAT_INDEX = Primitive("flat_index", _no_sources, None, None)
RESULT = Primitive("result", _no_sources, operator.getitem, None)  # of a `MultiResult`, by number
# What a value becomes once a kernel has stored it with its axes in another order.
ARRANGED = Rearranging("arranged", _no_sources, lambda x, axes: x.transpose(axes), None, Layout.permuted)

_RECURSION_DEPTH = 200
_MAX_PARTS = 16


class Node:
    """A value: pending while it has a primitive, and realised once it has a buffer instead."""

    # Most nodes keep these, so they are set only where they differ.
    number: Any = None  # a CONSTANT's or an update's; not a setting, so that a new one needs no new plan
    line = ""  # the user's, for a profile
    results: Sequence[weakref.ref[Node]] = ()  # a `MultiResult`'s, so that a graph with one has all that are alive
    parts: dict[weakref.ref[Node], None] | None = None  # the slices and rows that have been taken of it
    earlier: Sequence[weakref.ref[Node]] = ()  # an update's: those of its base, so that a graph has them before it
    unpacked: tuple[Any, Node] | None = None  # on `cpu`, the weight that it holds packed, after a key
    computations = 0  # by kernels that did not store it

    def __init__(
        self,
        queue: Queue,
        shape: Shape,
        dtype: ScalarType,
        buffer: Buffer | None = None,
        primitive: Primitive | None = None,
        sources: tuple[Node, ...] = (),
        settings: tuple[Any, ...] = (),
    ) -> None:
        self.queue = queue
        self.shape = shape
        self.dtype = dtype
        self.buffer = buffer
        self.primitive = primitive
        self.sources = sources
        self.settings = settings
        depth = 0
        for source in sources:
            if source.queue is not queue:
                raise DeviceError(
                    f"{primitive and primitive.name} got tensors on {queue.label} and on {source.queue.label}. "
                    "Move them to one with tensor.to(device)."
                )
            if source.depth >= depth:
                depth = source.depth + 1
        self.depth: int = depth
        if depth and (profiles or capturing.get()):
            self.line = user_line()

    @classmethod
    def constant(cls, queue: Queue, shape: Shape, dtype: ScalarType, number: Any) -> Node:
        node = cls(queue, shape, dtype, None, CONSTANT)
        node.number = number
        return node

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.size

    @property
    def owner(self) -> Node:
        """What it is a pending view of, or itself."""
        node = self
        while type(node.primitive) is Rearranging and (sources := node.sources):
            node = sources[0]
        return node

    @property
    def layout(self) -> Layout | None:
        """Where its elements lie in its owner, unless no strides can say."""
        views, node = [], self
        while type(primitive := node.primitive) is Rearranging:
            views.append((primitive.layout, node.settings))
            node = node.sources[0]
        layout: Layout | None = Layout.dense(node.shape)
        for view, settings in reversed(views):
            layout = layout and view(layout, *settings)
        return layout

    def add_part(self, part: Node) -> None:
        if (parts := self.parts) is None:
            parts = self.parts = {}
        parts[weakref.ref(part, parts.pop)] = None

    def follow_parts(self, base: Node) -> None:
        """For an update of `base`. With many parts, it is quicker to copy the base than each of them."""
        if base.parts and len(references := list(base.parts)) <= _MAX_PARTS:
            self.earlier = references
            self.depth = max([self.depth, *(part.depth + 1 for part in self.pending_earlier())])

    def pending_earlier(self) -> list[Node]:
        return [part for reference in self.earlier if (part := reference()) is not None and part.sources]

    def settle(self, buffer: Buffer, order: Shape | None = None) -> None:
        """Take the computed value, and let go of what it was computed from. The buffer may have the axes in `order`."""
        if self.earlier:
            self.earlier = ()
        if order is None:
            self.buffer, self.primitive, self.sources, self.settings, self.depth = buffer, None, (), (), 0
        else:
            stored = Node(self.queue, tuple(self.shape[axis] for axis in order), self.dtype, buffer)
            self.primitive, self.sources, self.settings, self.depth = ARRANGED, (stored,), (inverse(order),), 1


def blank(node: Node) -> Node:
    """Its shape and dtype, without its value."""
    return Node.constant(node.queue, node.shape, node.dtype, 0.0)


def can_donate(nodes: list[Any], borrowers: int = 0) -> bool:
    """Whether a kernel may overwrite the buffer that the one node in this list has or is a view of, because only one
    handle or node can still ask for its value. The caller holds the buffer itself in so many `borrowers`.

    A stray reference, such as a debugger's, costs a copy and changes no result.
    """
    while nodes[-1].buffer is None:
        nodes.append(nodes[-1].sources[0])
    nodes.append(nodes[-1].buffer)
    return references(nodes) == (ALONE + 1,) * (len(nodes) - 1) + (ALONE + 1 + borrowers,)


def in_order(roots: list[Node]) -> tuple[dict[Node, int], list[tuple[Any, ...]]]:
    """A place for the roots and all that they await, each after its sources; and each without its data."""
    places: dict[Node, int] = {}
    structure: list[tuple[Any, ...]] = []
    for root in roots:
        waiting = [root]
        while waiting:
            node = waiting.pop()
            awaited = (*node.sources, *node.pending_earlier()) if node.depth > _RECURSION_DEPTH else ()
            if awaited and (unseen := [each for each in awaited if each not in places]):
                waiting += node, unseen[0]
            elif node not in places:
                _visit(node, places, structure)
    return places, structure


def _visit(node: Node, places: dict[Node, int], structure: list[tuple[Any, ...]]) -> int:
    """Recursion is quickest, and only `cb.jit` lets a graph grow too deep for it."""
    sources: tuple[int, ...] = ()
    for source in node.sources:
        if (place := places.get(source)) is None:
            if source.sources:
                place = _visit(source, places, structure)
            else:  # most are, and a call costs more than the rest
                place = places[source] = len(structure)
                structure.append((source.primitive, (), source.shape, source.dtype, False, ()))
        sources += (place,)
    for part in node.pending_earlier() if node.earlier else ():
        if part not in places:
            _visit(part, places, structure)
    if node in places:  # as one of its source's results
        return places[node]
    place = places[node] = len(structure)
    structure.append((node.primitive, node.settings, node.shape, node.dtype, node.computations > 1, sources))
    for reference in node.results:
        if (result := reference()) is not None and result.primitive is RESULT:
            _visit(result, places, structure)
    return place
