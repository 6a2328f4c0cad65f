"""Interval arithmetic over pending integers, so that what cannot overflow is not checked."""

from __future__ import annotations

import math
from collections.abc import Callable

from cubepy.runtime.sizes.symbols import highest, lowest
from cubepy.tensors.graph import CONSTANT, FLAT_INDEX, Node, Rearranging
from cubepy.tensors.ops import sizes
from cubepy.tensors.tensor import Tensor

Bounds = tuple[int, int]

_DEEPEST = 24


def _around(*numbers: int) -> Bounds:
    return min(numbers), max(numbers)


def of_product(a: Bounds, b: Bounds) -> Bounds:
    return _around(*(left * right for left in a for right in b))


def of_sum(each: Bounds, count: int) -> Bounds:
    """Of up to `count` terms."""
    return of_product(each, (0, highest(count)))


# By a primitive's name: the bounds of its result if nothing wraps, from those of its sources.
RULES: dict[str, Callable[..., Bounds]] = {
    **dict.fromkeys(("astype", "max", "min"), lambda x: x),
    "add": lambda a, b: (a[0] + b[0], a[1] + b[1]),
    "subtract": lambda a, b: (a[0] - b[1], a[1] - b[0]),
    "multiply": of_product,
    "negative": lambda x: (-x[1], -x[0]),
    "abs": lambda x: (0, max(-x[0], x[1])),
    "minimum": lambda a, b: (min(a[0], b[0]), min(a[1], b[1])),
    "maximum": lambda a, b: (max(a[0], b[0]), max(a[1], b[1])),
    "remainder": lambda a, b: _around(0, *b),
    "where": lambda condition, a, b: _around(*a, *b),
    "gather": lambda x, positions: _around(0, *x),
    "concat": lambda *parts: _around(*(end for part in parts for end in part)),
}


def bounds(x: Tensor) -> Bounds:
    """No element of this tensor of bools or integers is outside them."""
    with x._node.queue.lock:
        return _bounds(x._node, {}, 0)


def may_wrap(x: Tensor) -> bool:
    """Whether the op that gives these integers may have a result that does not fit them."""
    with x._node.queue.lock:
        found = _unwrapped(x._node, {}, 0)
    return found is None or not x.dtype.holds(*found)


def _bounds(node: Node, known: dict[Node, Bounds], depth: int) -> Bounds:
    if node not in known:
        found = _unwrapped(node, known, depth) if depth < _DEEPEST else None
        known[node] = found if found and node.dtype.holds(*found) else (node.dtype.lowest, node.dtype.highest)
    return known[node]


def _unwrapped(node: Node, known: dict[Node, Bounds], depth: int) -> Bounds | None:
    primitive = node.primitive
    if primitive is CONSTANT:
        return int(node.number), int(node.number)
    if primitive is FLAT_INDEX:
        return 0, highest(math.prod(node.shape))
    if primitive is sizes.SIZE:
        return lowest(node.settings[0]), highest(node.settings[0])
    if primitive is None or primitive.numpy is None:  # as with a user's op, which may have any name
        return None
    if node.dtype.is_bool or any(source.dtype.is_float for source in node.sources):
        return None
    sources = [_bounds(source, known, depth + 1) for source in node.sources]
    if isinstance(primitive, Rearranging):
        return sources[0]
    if primitive.name == "sum":
        return of_sum(sources[0], math.prod(node.sources[0].shape[axis] for axis in node.settings[0]))
    if primitive.name == "cumulative_sum":
        return of_sum(sources[0], node.shape[1])
    return RULES[primitive.name](*sources) if primitive.name in RULES else None
