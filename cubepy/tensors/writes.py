"""Writing a tensor: by assignment, or as a result of a kernel's launch. A write to a view reaches its base."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from cubepy.errors import GradientError
from cubepy.tensors import gates
from cubepy.tensors.aliases import Alias, require_independent
from cubepy.tensors.autodiff.backward import Opaque, recording
from cubepy.tensors.autodiff.kept_losses import losses
from cubepy.tensors.graph import Node, Rearranging, Updating, can_donate
from cubepy.tensors.ops import views
from cubepy.tensors.schedule.execution import realise
from cubepy.tensors.tensor import Tensor


def assign(target: Tensor, value: Tensor) -> None:
    """`target` names `value`'s value from now on. Under `no_grad`, a parameter stays one."""
    lineage = _writable_lineage(target)
    if lineage and recording.get() and not target.requires_grad and any(map(_is_tracked, lineage)):
        raise GradientError(
            "this view was taken within `cb.no_grad()`, so a write to it would cut its base off from gradients. "
            "Take the view outside, or write within `cb.no_grad()` too."
        )
    _store(target, value)
    if lineage:
        _write_back(lineage)


def _is_tracked(alias: Alias) -> bool:
    return (tensor := alias.tensor()) is not None and tensor.requires_grad


def update_bases(view: Tensor) -> None:
    """For a tensor that has just been bound to another value."""
    if lineage := _writable_lineage(view):
        _write_back(lineage)


def _writable_lineage(target: Tensor) -> list[Alias]:
    """Empty unless it is a view."""
    if (alias := target._alias) is None or not alias.is_view:
        return []
    lineage = alias.writable_lineage()
    if (owner := lineage[0].tensor()) is not None:
        _require_changeable(owner)
    return lineage


def _require_changeable(target: Tensor) -> None:
    if target._is_leaf() and recording.get():
        raise GradientError("a tensor made with requires_grad=True can be changed only within `cb.no_grad()`")


def _store(target: Tensor, value: Tensor) -> None:
    if target._is_leaf():  # a step that is written by hand
        _require_changeable(target)
        value = gates.Gate([value])(value, target)
        losses.free_old()
    elif recording.get():  # or, as in PyTorch, the gradient passes as if nothing had been written
        _forget_version(target)
        target._follow(value._vertex)
    target._bind(value._node)


def _forget_version(target: Tensor) -> None:
    """Nothing else names what an earlier write to a part left, so `backward()` need not keep its gradient."""
    vertex = target._vertex
    if vertex and isinstance(vertex.primitive, Rearranging | Updating) and vertex.holder and vertex.holder() is target:
        vertex.holder = None


def _write_back(lineage: list[Alias]) -> None:
    """Stores the last one's value in each before it. A base that is gone is skipped, or rebuilt from its own."""
    tensors: list[Any] = [alias.tensor() for alias in lineage]
    values, steps = tensors.copy(), [alias.step for alias in lineage]
    first = next(k for k, tensor in enumerate(tensors) if tensor is not None)
    for k in range(first + 1, len(lineage) - 1):
        if values[k] is None:
            values[k] = views.taken(values[k - 1], steps[k], shape=steps[k + 1][-1])
    for k in reversed(range(first, len(lineage) - 1)):
        values[k] = views.put_back(values[k], steps[k + 1], values[k + 1])
        if tensors[k] is not None:
            _store(tensors[k], values[k])
    for alias in lineage[1:]:
        alias.base.version += 1
        alias.base_version = alias.base.version


def launch_result(target: Tensor, kernel: str, arguments: Sequence[Any], written: Sequence[Any]) -> Any:
    """Gives `target` a new node, which a launch is about to compute from the old one. Returns its buffer.

    The launch runs at once, since its prints and faults must not wait for a reader.
    """
    state = target._state
    if state._own_alias is not None and _writable_lineage(target):
        require_independent(f"kernel `{kernel}`", [x for x in written if isinstance(x, Tensor)], written)
    if state._own_node.buffer is None:
        realise([state._own_node])
    donates = can_donate([state._own_node])
    old: Any = state._own_node
    target._bind(Node(old.queue, old.shape, old.dtype, old.buffer if donates else old.queue.duplicate(old.buffer)))
    for argument in arguments:
        if getattr(argument, "_vertex", None) is not None:
            _lose_gradient(target, kernel)  # until `launches.record` gives it one
            break
    return state._own_node.buffer


def _lose_gradient(target: Tensor, kernel: str) -> None:
    """Under `no_grad` it keeps its history, as it does through an assignment."""
    if recording.get() and target.dtype.is_float:
        advice = (
            ", which was made with requires_grad=True. Pass its `.copy()`, or launch within `cb.no_grad()`."
            if target._is_leaf()
            else ", and a raw kernel has no gradient. "
            "Wrap the launch in `cb.custom_op`, or `.detach()` it, or launch within `cb.no_grad()`."
        )
        target._set_vertex(Opaque(f"the loss depends on a tensor that kernel `{kernel}` wrote{advice}"))
