"""Ops that leave a value as it is, and say what becomes of its gradient.

A mark is made beside a tensor. Once the graph is functional, what reads that value reads the mark.
"""

from __future__ import annotations

from collections import OrderedDict
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

_library = torch.library.Library("cubepy_import", "FRAGMENT")
_library.define("hooked(Tensor value) -> Tensor")
_library.define("with_history(Tensor value, Tensor old) -> Tensor")
_library.define("rewritten(Tensor value, Tensor old) -> Tensor")
_library.define("lost(Tensor value, Tensor written) -> Tensor")
for _name in ("hooked", "with_history", "rewritten", "lost"):
    torch.library.register_fake(f"cubepy_import::{_name}", lambda value, *_: torch.empty_like(value), lib=_library)
_HOOKED = torch.fx.node.has_side_effect(torch.ops.cubepy_import.hooked.default)
_REWRITTEN = torch.fx.node.has_side_effect(torch.ops.cubepy_import.rewritten.default)
_MODELS_OWN = "cubepy_detach"  # in `meta["custom"]`, which outlives decomposition
_CLONE, _DETACH = torch.ops.aten.clone.default, torch.ops.aten.detach.default


def hook(tensor: Any, function: Any = None) -> Any:
    """In place of `register_hook`."""
    _HOOKED(tensor)
    return RemovableHandle(OrderedDict())


def with_history(value: Any, old: Any) -> Any:
    """Its gradient goes to `old`."""
    with torch.enable_grad():
        return torch.ops.cubepy_import.with_history(value, old) if value.is_floating_point() else value.clone()


def aliases(node: Any) -> list[Any]:
    """If it writes in place: itself, and the views by which it reaches a tensor, which comes last."""
    schema = getattr(node.target, "_schema", None)
    if schema is None or not schema.is_mutable:
        return []
    found = [node]
    while node.op == "call_function" and node.args and isinstance(node.args[0], torch.fx.Node):
        schema = getattr(node.target, "_schema", None)
        if schema is not None and not any(each.alias_info for each in schema.returns):
            break
        found.append(node := node.args[0])
    return found


def mark_detached_writes(module: Any) -> None:
    """A write through `.data` or `detach()` changes a tensor's values, and not its history."""
    graph = module.graph
    for each in (each for each in module.modules() if isinstance(each, torch.fx.GraphModule)):
        for node in each.graph.find_nodes(op="call_function", target=_DETACH):
            node.meta["custom"] = {**node.meta.get("custom", {}), _MODELS_OWN: True}
    for node in list(graph.nodes):
        chain = aliases(node)
        if not any(each.target is _DETACH for each in chain) or not _is_float(base := chain[-1]):
            continue
        with graph.inserting_before(node):
            if node.target is torch.ops.aten.copy_.default and _is_float(node.args[1]):
                node.update_arg(1, _added(node, _CLONE, node.args[1]))  # or the mark would be on what was copied
            old = _added(node, _CLONE, base)
        with graph.inserting_after(node):
            _added(node, _REWRITTEN, base, old)
    module.recompile()


def _is_float(node: Any) -> bool:
    example = getattr(node, "meta", {}).get("val")
    return isinstance(example, torch.Tensor) and example.is_floating_point()


def _added(beside: Any, target: Any, *args: Any) -> Any:
    node = beside.graph.call_function(target, args)
    node.meta = dict(beside.meta, val=args[0].meta["val"])
    return node


def connect(graph: Any) -> None:
    for mark in [node for node in graph.nodes if node.target in (_HOOKED, _REWRITTEN)]:
        value = mark.args[0]
        if mark.target is _HOOKED:  # which also gets the gradients of the uses that came before it
            (graph.find_nodes(op="placeholder")[-1] if value.op == "placeholder" else value).append(mark)
        for user in [user for user in value.users if user > mark]:
            user.replace_input_with(value, mark)
        if mark.target is _REWRITTEN:
            _keep_own_history(mark)


def _keep_own_history(mark: Any) -> None:
    """PyTorch detaches a written tensor anew, which would lose the history that the write gave it."""
    graph, value = mark.graph, mark.args[0]
    detached = [node for node in graph.find_nodes(op="call_function", target=_DETACH) if value < node]
    for node in [node for node in detached if node < mark][-1:]:
        node.replace_all_uses_with(node.args[0])
    for node in (node for node in detached if _MODELS_OWN not in node.meta.get("custom", ())):
        source = node.args[0]
        while getattr(source.target, "is_view", False):
            source = source.args[0]
        if source is mark:  # it may be another alias than the one that was written
            with graph.inserting_after(node):
                lost = _added(node, torch.ops.cubepy_import.lost.default, node, value)
            node.replace_all_uses_with(lost, lambda user: user is not lost)  # noqa: B023
