"""Guards on a call of a `cb.jit` function: on its arguments, its state, its settings and its Python state."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from typing import Any

from cubepy.tensors.handle import changes
from cubepy.tensors.jit.tracing import Trace
from cubepy.tensors.tensor import Tensor

# A call after any change looks at every weight, and `map` with these does so without running Python.
# No mode is active during a call, so each handle is its own state.
NODE, VERTEX = operator.attrgetter("_own_node"), operator.attrgetter("_own_vertex")
_TYPE = operator.attrgetter("shape", "dtype", "queue")


class CallGuards:
    def __init__(self, trace: Trace, pinned: Mapping[int, Tensor]) -> None:
        self._state, self._pinned = trace.state, pinned
        self._state_ids, self.python = set(map(id, trace.state)), trace.guards
        seen = trace.before[len(trace.positions) :]  # which another thread may have changed since
        self._types, self._vertices = [_TYPE(node) for node, _ in seen], [vertex for _, vertex in seen]
        self._has_history = any(vertex and not vertex.is_leaf for vertex in self._vertices)
        self._readers = [read for read, _ in trace.settings_read.values()]
        self._readings = [value for _, value in trace.settings_read.values()]
        self.fitted_at = object()  # the mark of `changes` at which the state last fitted

    def hold(self, arguments: Sequence[Any]) -> bool:
        """For arguments of the kinds that were traced."""
        for k, x in enumerate(arguments):
            if self._pinned[k] is not x if k in self._pinned else id(x) in self._state_ids:
                return False
        if changes.mark is not self.fitted_at and not self.state_fits():
            return False
        return list(map(operator.call, self._readers)) == self._readings and self.python.hold()

    def state_fits(self) -> bool:
        mark, vertices = changes.mark, list(map(VERTEX, self._state))
        is_alike = all(map(_is_like, vertices, self._vertices)) if self._has_history else vertices == self._vertices
        if not is_alike or list(map(_TYPE, map(NODE, self._state))) != self._types:
            return False
        self.fitted_at = mark
        return True


def _is_like(vertex: Any, traced: Any) -> bool:
    """Any history will do for another, since a plan does not look into it."""
    return vertex is traced or bool(vertex and traced and not vertex.is_leaf and not traced.is_leaf)
