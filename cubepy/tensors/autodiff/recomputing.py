"""Gradients of formulas that keep only their inputs, and compute the rest again.

A value that two kernels read is stored. So what is cheap to compute gets a node of its own in each.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from cubepy.tensors.autodiff.backward import Vertex, backpropagate, grad_mode, recording
from cubepy.tensors.graph import Node, Primitive, Rearranging, blank
from cubepy.tensors.ops.arithmetic import CAST
from cubepy.tensors.tensor import Tensor, apply


def formula(name: str, gradient: Callable[..., tuple[Any, ...]]) -> Primitive:
    """An op that other ops compute, for `with_gradient`."""
    return Primitive(name, lambda x, *_: (x.shape, x.dtype), None, gradient)


def with_gradient(
    op: Primitive, value: Tensor, inputs: Sequence[Tensor], *settings: Any, keeps_result: bool = False
) -> Tensor:
    """An untracked `value`, as the op's result."""
    node, parents = value._node, tuple(x._vertex for x in inputs)
    if not (any(parents) and recording.get()):
        return value
    sources = tuple(x._node for x in inputs)
    return Tensor._of(node, Vertex(op, parents, sources, node if keeps_result else blank(node), settings))


def before_widening(x: Tensor) -> Tensor:
    """Untracked, and in the narrower floats that it has yet to be converted from, if there are any."""
    views: list[tuple[Primitive, tuple[Any, ...]]] = []
    node: Node = x._node
    with node.queue.lock:
        while isinstance(node.primitive, Rearranging):
            views.append((node.primitive, node.settings))
            (node,) = node.sources
        source = node.sources[0] if node.primitive is CAST else node
    if not (source.dtype.is_float and source.dtype.size < node.dtype.size):
        return x.detach()
    narrow = Tensor._of(source)
    for view, settings in reversed(views):
        narrow = apply(view, [narrow], *settings)
    return narrow


def widened_again(x: Tensor) -> Tensor:
    """The same value and gradient. A kernel that reads it does its own conversion, so the wide form is not stored."""
    return Tensor._of(before_widening(x).astype(x.dtype)._node, x._vertex)


def _gradient_by_recomputing(grad: Tensor, result: Tensor, x: Tensor, function: Any) -> tuple[Tensor]:
    start = x._vertex or Vertex()
    with grad_mode(True):
        end = function(Tensor._of(widened_again(x)._node, start))._vertex
    return (backpropagate({end: grad}, ends={start})[start],)


_RECOMPUTED = formula("recomputed", _gradient_by_recomputing)


def recomputed(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """`function(x)`, for an elementwise formula of `x` alone. The kernel of its gradient computes it again."""
    if x._vertex is None:
        return function(x)
    return with_gradient(_RECOMPUTED, function(x.detach()), [x], function)
