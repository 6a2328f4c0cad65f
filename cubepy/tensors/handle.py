"""What makes a tensor a handle: it names a value, and writing it makes it name another."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any, Self

from cubepy.errors import ArgumentError, GradientError
from cubepy.runtime.arrays import DeviceArray
from cubepy.runtime.references import ALONE, references
from cubepy.runtime.replay.capture import capturing
from cubepy.tensors.autodiff.backward import Opaque, Vertex, recording
from cubepy.tensors.graph import Node
from cubepy.tensors.schedule.execution import realise
from cubepy.tensors.schedule.pending import BYTES_BETWEEN_CHECKS, pending

# A graph deeper than this is run, so that a loop that never reads back stays in bounded memory.
MAX_DEPTH = 128
_MAX_TRACED_DEPTH = 4096  # a plan is better for seeing a whole network at once
# When only a handle refers to its value, and only that to its buffer, nobody can see it change in place.
_SOLE_OWNER = ALONE + 1, ALONE + 1
_UNKNOWN_FAMILY = object()  # of a view that came out of a plan, or stands in for another


class Changes:
    """`mark` is replaced when any handle takes another value or vertex. Until then, a plan need not look at them.

    A handle lets go of a value only under its queue's lock, so a plan that holds the lock need not hold its weights.
    """

    mark = object()


changes = Changes()


class Handle(DeviceArray):
    """Only this class sets `_node` and `_vertex`, so that no change goes unmarked."""

    __slots__ = ("__weakref__", "_dtype", "_family", "_is_view", "_node", "_shape", "_stream", "_vertex")

    _node: Node
    _vertex: Vertex | None
    _is_view: bool  # the result of indexing or reshaping, a write to which would be lost
    _family: object  # shared by all that would share memory in NumPy or PyTorch, once there are several

    @classmethod
    def _of(cls, node: Node, vertex: Vertex | None = None) -> Self:
        handle = object.__new__(cls)
        handle._vertex = vertex  # first: that is how an overlay knows a new handle
        handle._is_view, handle._family = False, None
        if vertex is not None and vertex.holder is None:
            vertex.holder = weakref.ref(handle)
        handle._bind(node, True)
        return handle

    def _bind(self, node: Node, is_new: bool = False) -> None:
        if is_new:
            self._node, self._dtype, self._shape, self._stream = node, node.dtype, node.shape, node.queue
        else:
            fields = node, node.dtype, node.shape, node.queue, object()
            with self._node.queue.lock:  # in one statement with no call, which Ctrl-C cannot split
                self._node, self._dtype, self._shape, self._stream, changes.mark = fields
        if node.depth > MAX_DEPTH and (node.depth > _MAX_TRACED_DEPTH or node.queue.runs_numpy or not capturing.get()):
            realise([node])
        elif node.buffer is None and capturing.get() is None:
            (handles := pending.handles).append(weakref.ref(self))
            if node.queue.pool.lent > BYTES_BETWEEN_CHECKS:
                pending.free_memory(node.queue)
            elif not len(handles) % 256 and len(handles) >= pending.sweep_at:
                pending.sweep()

    def _assign(self, value: Handle) -> None:
        """Name `value`'s value from now on. Under `no_grad`, a parameter stays one."""
        self._require_own_value()
        if not self._is_leaf():
            self._follow(value._vertex)
        elif recording.get():
            raise GradientError("a tensor made with requires_grad=True can be changed only within `cb.no_grad()`")
        self._bind(value._node)

    def _set_vertex(self, vertex: Vertex | None) -> None:
        self._vertex, changes.mark = vertex, object()

    def _follow(self, vertex: Vertex | None) -> None:
        """The same, for a vertex whose gradient may be asked for by this handle."""
        self._set_vertex(vertex)
        if vertex is not None:
            vertex.holder = weakref.ref(self)

    def _is_leaf(self) -> bool:
        return self._vertex is not None and self._vertex.is_leaf

    def _join(self, original: Handle) -> Self:
        if original._family is None:
            original._family = _UNKNOWN_FAMILY if original._is_view else object()
        self._family = original._family
        return self

    def _require_own_value(self) -> None:
        """The last of a family may be written, since nothing is left that could miss the write."""
        if self._is_view and references((self._family,)) != (ALONE + 1,):
            raise ArgumentError(
                "this tensor came from indexing or reshaping another, which a write to it would not change. "
                "Write to the original, as in `t[index] = ...`, or take a `.copy()` first."
            )

    def _buffer_to_read(self) -> Any:
        if self._node.buffer is None:
            realise([self._node])
        return self._node.buffer

    def _buffer_to_write(self, kernel: str, arguments: Sequence[Any]) -> Any:
        if self._is_view:
            self._require_own_value()
        if self._node.buffer is None:
            realise([self._node])
        if references((self._node, self._node.buffer)) != _SOLE_OWNER:
            node = self._node
            assert node.buffer is not None
            self._bind(Node(node.queue, node.shape, node.dtype).settle(node.queue.duplicate(node.buffer)))
        elif weakref.getweakrefcount(node := self._node):  # a plan uses this value, and must see it change
            self._bind(Node(node.queue, node.shape, node.dtype).settle(node.buffer))  # type: ignore[arg-type]
        for argument in arguments:
            if getattr(argument, "_vertex", None) is not None:
                self._lose_gradient(kernel)
                break
        return self._node.buffer

    def _lose_gradient(self, kernel: str) -> None:
        if recording.get() and self._dtype.is_float:
            problem = (
                f"the loss depends on a tensor that kernel `{kernel}` wrote, and a kernel has no gradient. "
                "Wrap the launch in `cb.custom_op`, or `.detach()` it, or launch within `cb.no_grad()`."
            )
            self._set_vertex(Opaque(problem))
        elif not self._is_leaf():
            self._set_vertex(None)
