"""Arrays of shape `(batch, heads, capacity, features)` of which only the first tokens count, as in a key-value cache.

*Lasts* are the place of each row's last token, with shape `()` or `(batch,)`. What lies beyond may be anything. The ops
here hide it from any reader, and attention sees through them, so that it never reads that far.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from cubepy.dsl.function import func
from cubepy.dsl.mathematics import where
from cubepy.dsl.types import BOOL
from cubepy.kernels.layout import Layout, Shape
from cubepy.tensors.autodiff.backward import recording
from cubepy.tensors.graph import Elementwise, Node, Rearranging, S, Updating
from cubepy.tensors.ops import views
from cubepy.tensors.ops.creation import flat_index
from cubepy.tensors.ops.operators import PRIMITIVES
from cubepy.tensors.tensor import Tensor, apply, apply_update

_AND, _ = PRIMITIVES["and"]


class _Hiding(Elementwise):
    stays_pending = True


class _Abandoning(Updating):
    def spoilt_by(self, sources: Sequence[S]) -> Sequence[S]:
        return ()


@func
def _filled(place: Any, last: Any, x: Any) -> Any:
    return where(place <= last, x, x.dtype(0))


@func
def _visible(place: Any, last: Any) -> Any:
    return place <= last


FILLED = _Hiding(
    "filled",
    result=lambda place, last, x: (x.shape, x.dtype),
    numpy=lambda place, last, x: np.where(place <= last, x, 0),
    gradient=lambda grad, y, place, last, x: (None, None, where(place <= last, grad, 0)),
    function=_filled,
)
VISIBLE = _Hiding("visible", lambda place, last: (place.shape, BOOL), np.less_equal, None, _visible)
ABANDON = _Abandoning("abandon", lambda x: (x.shape, x.dtype), lambda *_: None, None, lambda *_: None)


def _spread(lasts: Tensor, shape: Shape) -> Tensor:
    return views.broadcast_to(lasts.reshape(*lasts.shape, 1, 1, 1) if lasts.shape else lasts, shape)


def filled(x: Tensor, lasts: Tensor) -> Tensor:
    """`x` with zeros beyond the last tokens."""
    places = views.broadcast_to(flat_index(x._node.queue, (x.shape[2], 1)), x.shape)
    return apply(FILLED, [places, _spread(lasts, x.shape), x])


def visible(lasts: Tensor, count: int, capacity: int) -> Tensor:
    """True for what each of the last `count` tokens may see. With a last for each row, it has four axes."""
    queue = lasts._node.queue
    places = flat_index(queue, (capacity,)) + (count - 1) - flat_index(queue, (count, 1))
    shape = (*lasts.shape, 1, count, capacity) if lasts.shape else (count, capacity)
    return apply(VISIBLE, [views.broadcast_to(places, shape), _spread(lasts, shape)])


def abandoned(x: Tensor) -> Tensor:
    """`x` as it is, for when none of it counts any more. It no longer depends on any fault."""
    buffer = x._node.buffer
    return x if buffer is not None and buffer.taint is None else apply_update(ABANDON, [x])


class Cached(NamedTuple):
    """What attention reads in place of `filled` keys and values and a `visible` mask."""

    key: Tensor
    value: Tensor
    masks: list[Tensor]  # the others
    lasts: Tensor
    is_causal: bool  # or else each query sees all the tokens


def as_cached(key: Tensor, value: Tensor, masks: Sequence[Tensor], scores: Shape) -> Cached | None:
    """None unless all three hide the same tokens. The caller holds the queue's lock, and is `proving`."""
    if len(scores) != 4 or not masks or key.shape[0] != scores[0] or value.shape[0] != scores[0]:
        return None
    if not (keys := _stored(key)) or not (values := _stored(value)):
        return None
    terms, lasts = [term for mask in masks for term in _conjuncts(mask)], keys[1]
    for k, term in enumerate(terms):
        mask = term._node.owner
        if mask.primitive is VISIBLE and mask.sources[1].owner is lasts is values[1] and _is_spread(term._node):
            count, others = mask.shape[-2], terms[:k] + terms[k + 1 :]
            if count in (1, scores[2]) and mask.shape[-1] == scores[3] and lasts.buffer is not None:
                return Cached(keys[0], values[0], others, Tensor._of(lasts), is_causal=count == scores[2])
    return None


def _conjuncts(mask: Tensor) -> list[Tensor]:
    """Masks that together hide what it does."""
    node = mask._node
    if node.primitive is views.BROADCAST:
        return _conjuncts(Tensor._of(node.sources[0])) if node.dtype.is_bool else [mask]
    if node.primitive is _AND and node.depth < 16:
        return [term for source in node.sources for term in _conjuncts(Tensor._of(source))]
    return [mask]


def _is_spread(node: Node, shape: Shape | None = None) -> bool:
    """Whether it is its owner, taken to have `shape`, after broadcasting."""
    shape, layout = shape or node.owner.shape, node.layout
    is_kept = len(shape) <= len(node.shape) and all(
        n in (1, m) for n, m in zip(shape[::-1], node.shape[::-1], strict=False)
    )
    return is_kept and layout is not None and layout.broadcast(node.shape) == Layout.dense(shape).broadcast(node.shape)


def _stored(x: Tensor) -> tuple[Tensor, Node] | None:
    """What `x` is the filled part of, and the lasts. Its heads may have been repeated, each in its group."""
    node, vertex = x._node, x._vertex if recording.get() else None
    if (owner := node.owner).primitive is not FILLED or x.ndim != 4:
        return None
    batch, heads, *tokens = owner.shape
    if (x.shape[0], *x.shape[2:]) != (batch, *tokens):
        return None
    if not _is_spread(node):
        groups = node.sources[0]
        is_grouped = node.primitive is views.RESHAPE and groups.shape == (batch, heads, x.shape[1] // heads, *tokens)
        if not (is_grouped and _is_spread(groups, (batch, heads, 1, *tokens))):
            return None
    while vertex is not None and isinstance(vertex.primitive, Rearranging):
        vertex = vertex.parents[0]
    if vertex is not None and vertex.result is not owner:
        return None
    return Tensor._of(owner.sources[2], vertex and vertex.parents[2]), owner.sources[1].owner
