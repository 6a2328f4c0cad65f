"""Finds state that a model keeps in plain attributes. A graph would repeat its first call for ever."""

from __future__ import annotations

from collections.abc import Container, Iterable
from typing import Any

import torch
from torch.utils import _pytree as pytree

from cubepy.errors import UnsupportedTorchError

Attributes = dict[str, list[Any]]

_PYTORCHS_OWN = frozenset(vars(torch.nn.Module()))


def attributes(module: Any) -> Attributes:
    """By name, the numbers and tensors in each, other than weights."""
    return {
        f"{prefix}.{name}".lstrip("."): [x for x in pytree.tree_leaves(value) if _is_state(x)]
        for prefix, owner in module.named_modules()
        for name, value in vars(owner).items()
        if name not in _PYTORCHS_OWN
    }


def _is_state(value: Any) -> bool:
    return type(value) in (int, float) or (
        isinstance(value, torch.Tensor) and not isinstance(value, torch.nn.Parameter)
    )


def _key(value: Any) -> Any:
    return id(value) if isinstance(value, torch.Tensor) else value


def changed(before: Attributes, after: Attributes) -> list[str]:
    return [name for name, now in after.items() if list(map(_key, now)) != list(map(_key, before.get(name, ())))]


def counters(before: Attributes, after: Attributes) -> list[str]:
    """Those whose numbers changed."""
    pair = (
        {name: [x for x in own if type(x) in (int, float)] for name, own in each.items()} for each in (before, after)
    )
    return changed(*pair)


def reaches_output(graph: Any, inputs: Container[str]) -> bool:
    """Through values, and not only through sizes."""
    reached = {node for node in graph.nodes if node.name in inputs}
    for node in graph.nodes:
        if not reached.isdisjoint(node.all_input_nodes) and not isinstance(node.meta.get("val"), torch.SymInt):
            reached.add(node)
    return graph.output_node() in reached


def refusal(names: Iterable[str]) -> UnsupportedTorchError:
    return UnsupportedTorchError(
        f"the model keeps state from call to call in {', '.join(f'`{name}`' for name in names)}, which a graph cannot "
        "follow. Keep it in a tensor that is registered as a buffer, or pass it in and return it."
    )
