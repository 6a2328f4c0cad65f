"""Keeps track of the tensors whose values have not been computed."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections import Counter
from collections.abc import Container
from typing import Any

from cubepy.errors import OutOfMemoryError
from cubepy.runtime.device import BEFORE_SYNC
from cubepy.runtime.queue import Queue
from cubepy.runtime.references import ALONE, references
from cubepy.runtime.replay.capture import untraced
from cubepy.tensors.graph import Node, in_order
from cubepy.tensors.schedule.execution import realise

# Each time this much has been allocated, pending results that alone hold half as much, in several arrays, are run.
BYTES_BETWEEN_CHECKS, _MANY_ARRAYS = 64 << 20, 8


class _Pending(threading.local):
    """Each thread has its own, since a fault belongs to the thread that launches the work."""

    def __init__(self) -> None:
        self.handles: list[weakref.ref[Any]] = []
        self.sweep_at = 256

    def sweep(self, forget: Container[Node] = ()) -> list[Node]:
        """The node of each handle that is still pending, once the handles of those in `forget` are dropped."""
        return untraced(self._sweep, forget)  # outside any mode, which would take these for reached

    def _sweep(self, forget: Container[Node]) -> list[Node]:
        alive = {id(handle): handle for reference in self.handles if (handle := reference()) is not None}
        found = [handle for handle in alive.values() if handle._node.buffer is None and handle._node not in forget]
        self.handles, self.sweep_at = list(map(weakref.ref, found)), 256 + 2 * len(found)
        return [handle._node for handle in found]

    def submit(self, queue: Queue) -> None:
        # A value that is too large to store can still be fused into smaller ones, so only reading it is an error.
        limit = queue.limits.max_array_bytes
        nodes = [node for node in self.sweep() if node.queue is queue and node.bytes <= limit]
        try:
            realise(nodes)
        except OutOfMemoryError:
            for node in nodes:
                with contextlib.suppress(OutOfMemoryError):
                    realise([node])
            if failed := {node for node in nodes if node.buffer is None}:
                self.sweep(forget=failed)  # or every later sync would fail too
                raise

    def free_memory(self, queue: Queue) -> None:
        """Computes small results that keep large arrays alive, as `losses.append(f(x))` and `total += f(x)` do."""
        with queue.lock:
            hoarders, left = _hoarders([node for node in self.sweep() if node.queue is queue])
            queue.pool.lent = min(left, BYTES_BETWEEN_CHECKS // 2)  # so that the next check comes that much sooner
            for node in hoarders:
                with contextlib.suppress(OutOfMemoryError):  # for whoever reads it to hear
                    realise([node])


def _hoarders(roots: list[Node]) -> tuple[list[Node], int]:
    """Those to compute. If they are not yet worth it, none, and the bytes that they hold."""
    places, structure = in_order(roots)
    if len(structure) < _MANY_ARRAYS:
        return [], sum(node.bytes for node in places if node.buffer is not None)
    # A root is in `roots` and in a handle, and every node is in `places`.
    known = Counter(source for *_, sources in structure for source in sources) + Counter(map(places.get, roots * 2))
    is_shared = [count > ALONE + known[place] for place, count in enumerate(references(places))]
    for place in reversed(range(len(structure))):
        for source in structure[place][-1] if is_shared[place] else ():
            is_shared[source] = True
    own = [0 if is_shared[place] or node.buffer is None else node.bytes for node, place in places.items()]
    if len(own) - own.count(0) < _MANY_ARRAYS or sum(own) < BYTES_BETWEEN_CHECKS // 2:
        return [], sum(own)
    for place, (*_, sources) in enumerate(structure):
        own[place] += sum(own[source] for source in set(sources))
    return [node for node in roots if own[places[node]] >= max(1, 2 * node.bytes)], 0


pending = _Pending()
BEFORE_SYNC.append(pending.submit)
