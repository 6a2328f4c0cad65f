"""Tensors nested in tuples, lists, dicts, dataclasses and `Gradients`, taken out and put back."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from enum import Enum
from types import ModuleType
from typing import Any

import numpy as np

from cubepy.dsl.foreign import HOST_ARRAYS, copy_of
from cubepy.tensors.autodiff.backward import Gradients, Vertex
from cubepy.tensors.tensor import Tensor

# A tree is None for a tensor, and otherwise a kind, its labels and its branches. Equal trees hold the same things.
Tree = tuple[Any, Any, tuple[Any, ...]] | None
OTHER = "anything else"
# Classes whose instances are no more than their attributes, such as the caches that imported models pass around.
HOLDERS: set[type] = set()


def flatten(value: Any, tensors: list[Any], also: Any = ()) -> Tree:
    """Appends the tensors, and values of the types `also`, to `tensors`."""
    if isinstance(value, (Tensor, also)):
        tensors.append(value)
        return None
    kind: Any = type(value)
    labels: Any = None
    if kind is tuple or kind is list or (isinstance(value, tuple) and _is_named(kind)):
        items = value
    elif isinstance(value, dict) and kind.__name__ in ("dict", "OrderedDict"):
        labels, items = tuple(value), value.values()
    elif kind is Gradients:
        labels = tuple(vertex for vertex in value._by_vertex if vertex.is_leaf)
        items = [value._by_vertex[vertex] for vertex in labels]
    elif dataclasses.is_dataclass(kind) and not callable(value):
        labels = tuple(field.name for field in dataclasses.fields(value))
        items = [getattr(value, name) for name in labels]
    elif kind in HOLDERS:
        labels, items = tuple(vars(value)), vars(value).values()
    else:  # 1, 1.0 and True are equal in Python, and so are 0.0 and -0.0; NaN is not equal to itself
        return OTHER, (kind, _Exact(value) if isinstance(value, float | np.floating) else value), ()
    return kind, labels, tuple([flatten(item, tensors, also) for item in items])


def _is_named(kind: type) -> bool:
    """A named tuple, or a struct sequence such as PyTorch's ops return."""
    return hasattr(kind, "_make") or getattr(kind, "n_fields", 0) == getattr(kind, "n_sequence_fields", None)


def register_holders(value: Any, also: Any, ancestors: tuple[int, ...] = ()) -> bool:
    """Adds the classes of the objects in `value` that hold tensors to `HOLDERS`, and says whether it holds any."""
    leaves: list[Any] = []
    found = False
    for each in others(flatten(value, leaves, also)):
        is_object = hasattr(each, "__dict__") and not (callable(each) or isinstance(each, dict | ModuleType | Enum))
        if is_object and id(each) not in ancestors and register_holders(vars(each), also, (*ancestors, id(each))):
            HOLDERS.add(type(each))
            found = True
    return found or bool(leaves)


def still_holds(value: Any, tree: Tree, tensors: Sequence[Any]) -> bool:
    """Whether nothing was added to, removed from or replaced in what `unflatten` built of these."""
    found: list[Any] = []
    return flatten(value, found) == tree and list(map(id, found)) == list(map(id, tensors))


def with_arrays_copied(tree: Tree) -> Tree:
    """For use later, when the caller may have filled a NumPy array with something else."""
    if tree is None:
        return None
    kind, labels, branches = tree
    if kind is OTHER and isinstance(labels[1], HOST_ARRAYS):
        labels = labels[0], copy_of(labels[1])
    return kind, labels, tuple(map(with_arrays_copied, branches))


def others(tree: Tree) -> list[Any]:
    """What it holds besides tensors, and the classes that hold them."""
    if tree is None:
        return []
    kind, labels, branches = tree
    return [labels[1]] if kind is OTHER else [kind, *(value for branch in branches for value in others(branch))]


def gradient_keys(tree: Tree) -> set[Vertex]:
    """The vertices for which it holds `Gradients`."""
    if tree is None:
        return set()
    kind, labels, branches = tree
    return set(labels) if kind is Gradients else set().union(*map(gradient_keys, filter(None, branches)))


class _Exact(str):
    value: Any

    def __new__(cls, value: Any) -> _Exact:
        text = super().__new__(cls, repr(value))
        text.value = value
        return text


def unflatten(tree: Tree, tensors: Iterator[Any], vertices: Mapping[Vertex, Any] | None = None) -> Any:
    """`vertices` replaces keys of `Gradients`."""
    if tree is None:
        return next(tensors)
    kind, labels, branches = tree
    if kind is OTHER:
        return labels[1].value if type(labels[1]) is _Exact else labels[1]
    items = [unflatten(branch, tensors, vertices) for branch in branches]
    if labels is None:
        return kind._make(items) if hasattr(kind, "_make") else kind(items)
    if kind is Gradients:
        labels = [(vertices or {}).get(vertex, vertex) for vertex in labels]
    if not (dataclasses.is_dataclass(kind) or kind in HOLDERS):
        return kind(dict(zip(labels, items, strict=True)))
    built: Any = (dict if issubclass(kind, dict) else object).__new__(kind)
    for name, item in zip(labels, items, strict=True):
        object.__setattr__(built, name, item)
        if isinstance(built, dict) and item is not None:  # a dataclass that is also a dict, as in `transformers`
            built[name] = item
    return built
