"""Keeps faults out of state that lasts, such as weights: where a new value depends on one, the old value stays."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from cubepy.dsl.function import func
from cubepy.dsl.mathematics import where
from cubepy.dsl.types import I32, to_storage
from cubepy.kernels.layout import Shape
from cubepy.runtime.faults.taints import Taint, merged
from cubepy.runtime.faults.verdicts import verdict
from cubepy.runtime.queue import Queue
from cubepy.runtime.replay.capture import capturing
from cubepy.tensors.graph import CONSTANT, Elementwise, Node, S
from cubepy.tensors.ops import creation, views
from cubepy.tensors.schedule.execution import realise
from cubepy.tensors.tensor import Tensor


class _Gating(Elementwise):
    def spoilt_by(self, sources: Sequence[S]) -> Sequence[S]:
        return sources[2:]


@func
def _gate(is_sound: Any, new: Any, old: Any) -> Any:
    return where(is_sound != 0, new, old)


GATE = _Gating("gate", lambda is_sound, new, old: (new.shape, new.dtype), np.where, None, _gate)


def taints_of(queue: Queue, nodes: Iterable[Node]) -> list[Taint | None]:
    """Of all that the nodes depend on. It launches the checks among those, and leaves the rest pending."""
    with queue.lock:
        waiting = list(nodes)
        if queue.faults_anywhere:
            realise(waiting)
        seen, found = set(waiting), []
        while waiting:
            node = waiting.pop()
            if node.primitive is None or node.primitive.may_fault:
                found.append(node)
            else:
                for source in node.sources[2:] if node.primitive is GATE else node.sources:
                    if source.primitive is not CONSTANT and source not in seen:
                        seen.add(source)
                        waiting.append(source)
        del seen  # references to a value would make the scheduler store it
        realise(found)
        return [node.buffer.taint for node in found]  # type: ignore[union-attr]


class Gate:
    """Open unless one of `values` depends on a fault. The device decides that, so nothing waits."""

    def __init__(self, values: Sequence[Tensor]) -> None:
        queue = values[0]._node.queue
        buffer = verdict(queue, taints_of(queue, (value._node for value in values)))
        self._is_open: dict[Shape, Node] = {(): Node(queue, (), I32, buffer)} if buffer else {}

    def __call__(self, new: Tensor, old: Tensor) -> Tensor:
        """`new` must come from the gate's values, or from sound ones."""
        if not self._is_open:
            return new
        node = new._node
        queue, shape = node.queue, node.shape
        if shape not in self._is_open:
            self._is_open[shape] = Node(queue, shape, I32, None, views.BROADCAST, (self._is_open[()],), (shape,))
        return Tensor._of(Node(queue, shape, node.dtype, None, GATE, (self._is_open[shape], node, old._node)))


def seed_for(loss: Tensor) -> Tensor:
    """The loss's gradient by itself. Through it, every gradient depends on the faults of the whole forward pass.

    Those include the user's own launches since the last backward pass: a kernel that only asserts has no result.
    """
    queue, capture = loss._node.queue, capturing.get()
    with queue.lock:
        taints = [*taints_of(queue, [loss._node]), (capture or queue.reports).ledger.take_direct()]
        if capture is None and (untold := queue.reports.untold()) and not untold.lasts:
            taints.append(Taint(None, 0, untold))
        if (taint := merged(taints)) is None:
            return creation.constant(queue, loss.shape, loss.dtype, 1)
        buffer = queue.upload(to_storage(np.ones(1, loss.dtype.dtype), loss.dtype))
        buffer.taint = taint
        return Tensor._of(Node(queue, loss.shape, loss.dtype, buffer))
