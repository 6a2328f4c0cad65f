"""Frees the graphs of losses that are kept after their step, as in `losses.append(loss)` or `total += loss`.

A graph may be used again after `backward()`, so only one that several newer losses have followed is freed.
"""

from __future__ import annotations

import threading
import weakref

from cubepy.runtime.replay.capture import capturing
from cubepy.tensors.autodiff.backward import Opaque, Vertex
from cubepy.tensors.graph import Node, Primitive
from cubepy.tensors.schedule.execution import realise

_KEPT = 4
_FREED = Opaque(
    f"this loss's graph was freed, since weights have been updated and {_KEPT} later losses are still kept. "
    "Compute it again, or keep only `loss.detach()` of the others."
)
_LEADS_NOWHERE = Primitive("freed", lambda x: (x.shape, x.dtype), None, lambda grad, *_: (grad,))


class _Losses(threading.local):
    def __init__(self) -> None:
        self._losses: weakref.WeakKeyDictionary[Vertex, weakref.ref[Node]] = weakref.WeakKeyDictionary()

    def note(self, vertex: Vertex, node: Node) -> None:
        """That `backward()` was called on it."""
        if vertex.parents and capturing.get() is None:
            self._losses.pop(vertex, None)
            self._losses[vertex] = weakref.ref(node)

    def free_old(self) -> None:
        """To be called when weights are updated."""
        if len(self._losses) <= _KEPT or capturing.get() is not None:
            return
        for vertex in list(self._losses)[:-_KEPT]:
            if (node := self._losses.pop(vertex)()) is not None:
                realise([node])
            vertex.parents, vertex.inputs, vertex.primitive = (_FREED,), (), _LEADS_NOWHERE


losses = _Losses()
