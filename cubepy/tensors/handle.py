"""What makes a tensor a handle: it names a value, and writing it makes it name another."""

from __future__ import annotations

import contextvars
import weakref
from collections.abc import Callable
from typing import Any, Protocol, Self

from cubepy.dsl.annotations import DType
from cubepy.runtime.arrays import DeviceArray
from cubepy.runtime.queue import Queue
from cubepy.runtime.replay.capture import capturing
from cubepy.tensors.aliases import Alias
from cubepy.tensors.autodiff.backward import Vertex
from cubepy.tensors.graph import Node, Updating
from cubepy.tensors.schedule.execution import realise
from cubepy.tensors.schedule.pending import BYTES_BETWEEN_CHECKS, pending

# A graph deeper than this is run, so that a loop that never reads back stays in bounded memory.
MAX_DEPTH = 128
_MAX_TRACED_DEPTH = 4096  # a plan is better for seeing a whole network at once
_SLACK = 16  # by which an op that is best left pending, such as a view, may pass those


class Changes:
    """`mark` is replaced when any handle takes another value or vertex. Until then, a plan need not look at them.

    A handle lets go of a value only under its queue's lock, so a plan that holds the lock need not hold its weights.
    """

    mark = object()


changes = Changes()


class State:
    """What a handle names. Each handle is its own state, except under a mode, which keeps another for it."""

    __slots__ = ("_own_alias", "_own_node", "_own_vertex")

    def __init__(self, node: Node, vertex: Vertex | None) -> None:
        self._own_node, self._own_vertex = node, vertex
        self._own_alias: Alias | None = None


class Mode(Protocol):
    """What a handle asks of a `FunctionalMode`."""

    def state_of(self, handle: Handle) -> State: ...
    def adopt(self, handle: Handle) -> None: ...


active_mode: contextvars.ContextVar[Any] = contextvars.ContextVar("cubepy_mode", default=None)
_mode: Callable[[], Mode | None] = active_mode.get


def _bound_depth(node: Node) -> None:
    """Storing a view may copy it. So may running an update now, before its tensor has let go of the old value."""
    limit = MAX_DEPTH if node.queue.runs_numpy or not capturing.get() else _MAX_TRACED_DEPTH
    if node.depth <= limit + _SLACK * (node.primitive is not None and node.primitive.stays_pending):
        return
    if isinstance(node.primitive, Updating):
        awaited = [*node.sources, *node.pending_earlier()]
        realise([each for each in awaited if each.depth > limit // 2])
        node.depth = 1 + max(each.depth for each in awaited)
    else:
        realise([node])


class Handle(State, DeviceArray):
    """Only this class sets a state's value and vertex, so that no change goes unmarked."""

    __slots__ = ("__weakref__",)

    @classmethod
    def _of(cls, node: Node, vertex: Vertex | None = None) -> Self:
        return object.__new__(cls)._start(node, vertex)

    def _start(self, node: Node, vertex: Vertex | None) -> Self:
        self._own_node, self._own_vertex, self._own_alias = node, vertex, None
        if vertex is not None and vertex.holder is None:
            vertex.holder = weakref.ref(self)
        if (mode := _mode()) is not None:
            mode.adopt(self)
        if node.buffer is None:
            self._await(node)
        return self

    @property
    def _state(self) -> State:
        return self if (mode := _mode()) is None else mode.state_of(self)

    # These spell `_state` out, since every op reads them.
    @property
    def _node(self) -> Node:
        return (self if (mode := _mode()) is None else mode.state_of(self))._own_node

    @property
    def _vertex(self) -> Vertex | None:
        return (self if (mode := _mode()) is None else mode.state_of(self))._own_vertex

    @property
    def shape(self) -> tuple[int, ...]:
        return (self if (mode := _mode()) is None else mode.state_of(self))._own_node.shape

    @property
    def dtype(self) -> DType:
        return (self if (mode := _mode()) is None else mode.state_of(self))._own_node.dtype

    @property
    def _stream(self) -> Queue:
        return (self if (mode := _mode()) is None else mode.state_of(self))._own_node.queue

    @property
    def _alias(self) -> Alias | None:
        return (self if (mode := _mode()) is None else mode.state_of(self))._own_alias

    @property
    def _is_view(self) -> bool:
        return (alias := self._alias) is not None and alias.is_view

    def _set_alias(self, alias: Alias) -> Alias:
        self._state._own_alias = alias
        return alias

    def _is_leaf(self) -> bool:
        return (vertex := self._vertex) is not None and vertex.is_leaf

    def _bind(self, node: Node) -> tuple[object, object]:
        """Name `node` from now on, which outdates any views. Returns the marks of `changes` before and after that."""
        state, mark = self if (mode := _mode()) is None else mode.state_of(self), object()
        if (alias := state._own_alias) is not None:
            alias.version += 1
        with state._own_node.queue.lock:
            # In one statement, which neither Ctrl-C nor another thread can split.
            before, state._own_node, changes.mark = changes.mark, node, mark
        if node.buffer is None:
            self._await(node)
        return before, mark

    def _move(self, node: Node) -> None:
        """The same for a realised node of equal value, so views stay valid. No mode is active."""
        with node.queue.lock:
            self._own_node, changes.mark = node, object()

    def _set_vertex(self, vertex: Vertex | None) -> None:
        self._state._own_vertex, changes.mark = vertex, object()

    def _follow(self, vertex: Vertex | None) -> None:
        """The same, for a vertex whose gradient may be asked for by this handle."""
        self._set_vertex(vertex)
        if vertex is not None:
            vertex.holder = weakref.ref(self)

    def _await(self, node: Node) -> None:
        if node.depth > MAX_DEPTH:
            _bound_depth(node)
        if node.buffer is None and capturing.get() is None:
            (handles := pending.handles).append(weakref.ref(self))
            if node.queue.pool.lent > BYTES_BETWEEN_CHECKS:
                pending.free_memory(node.queue)
            elif not len(handles) % 256 and len(handles) >= pending.sweep_at:
                pending.sweep()

    def _buffer_to_read(self) -> Any:
        if (node := (self if (mode := _mode()) is None else mode.state_of(self))._own_node).buffer is None:
            realise([node])
        return node.buffer
