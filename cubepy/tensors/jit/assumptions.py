"""What a `cb.jit` plan assumes of its arguments, its state and its settings."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from typing import Any

from cubepy.tensors.handle import changes
from cubepy.tensors.jit.functionalization import Fields
from cubepy.tensors.jit.tracing import Trace
from cubepy.tensors.tensor import Tensor

# A call after any change looks at every weight, and `map` with these does so without running Python.
_VERTEX, _TYPE = operator.attrgetter("_vertex"), operator.attrgetter("_shape", "_dtype", "_stream")


def kind_of(argument: Any) -> tuple[Any, ...]:
    """What a plan assumes of a tensor or an `Incoming`."""
    vertex = argument._vertex
    return argument._shape, argument._dtype, argument._stream, vertex and vertex.is_leaf


class Assumptions:
    def __init__(self, trace: Trace, pinned: Mapping[int, Tensor]) -> None:
        self._state, self._pinned = trace.state, pinned
        self.state_ids, self.guards = set(map(id, trace.state)), trace.guards
        seen: list[Fields] = trace.before[len(trace.positions) :]  # which another thread may have changed since
        self._types = [(fields["_shape"], fields["_dtype"], fields["_stream"]) for fields in seen]
        self._vertices = [fields["_vertex"] for fields in seen]
        self._has_history = any(vertex and not vertex.is_leaf for vertex in self._vertices)
        self._readers = [read for read, _ in trace.settings_read.values()]
        self._readings = [value for _, value in trace.settings_read.values()]
        self.fitted_at = object()  # the mark of `changes` at which the state last fitted

    def hold(self, arguments: Sequence[Any]) -> bool:
        """For arguments of the kinds that were traced."""
        for k, x in enumerate(arguments):
            if self._pinned[k] is not x if k in self._pinned else id(x) in self.state_ids:
                return False
        if changes.mark is not self.fitted_at and not self.state_fits():
            return False
        return list(map(operator.call, self._readers)) == self._readings and self.guards.hold()

    def state_fits(self) -> bool:
        mark, vertices = changes.mark, list(map(_VERTEX, self._state))
        is_alike = all(map(_is_like, vertices, self._vertices)) if self._has_history else vertices == self._vertices
        if not is_alike or list(map(_TYPE, self._state)) != self._types:
            return False
        self.fitted_at = mark
        return True


def _is_like(vertex: Any, traced: Any) -> bool:
    """Any history will do for another, since a plan does not look into it."""
    return vertex is traced or bool(vertex and traced and not vertex.is_leaf and not traced.is_leaf)
