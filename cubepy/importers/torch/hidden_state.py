"""Finds state that a model keeps in plain attributes. A graph would repeat its first call for ever."""

from __future__ import annotations

import contextlib
import dataclasses
from collections import deque
from collections.abc import Iterable, Iterator
from types import SimpleNamespace
from typing import Any

import torch

from cubepy.errors import UnsupportedTorchError

Attributes = dict[str, list[Any]]

_PYTORCHS_OWN = {*vars(torch.nn.Module()), "_flat_weights", "_flat_weight_refs"}
_SCALARS = int, float, bool, str


def _inside(value: Any, containers: dict[int, Any]) -> Iterator[Any]:
    """What it holds at any depth. The containers on the way are noted."""
    if isinstance(value, SimpleNamespace) or (dataclasses.is_dataclass(value) and not isinstance(value, type)):
        value = value if isinstance(value, torch.nn.Module) else getattr(value, "__dict__", value)
    if not isinstance(value, dict | list | tuple | set | deque):
        yield value
    elif id(value) not in containers:
        containers[id(value)] = value
        for item in _items(value):
            yield from _inside(item, containers)


def _items(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def attributes(module: Any) -> Attributes:
    """By name, what each holds."""
    return {
        f"{prefix}.{name}".lstrip("."): list(_inside(value, {}))
        for prefix, owner in module.named_modules()
        for name, value in (vars(owner) | owner._parameters | owner._buffers).items()
        if name not in _PYTORCHS_OWN
    }


@contextlib.contextmanager
def restoring(module: Any) -> Iterator[None]:
    """Undoes what the block does to its attributes."""
    containers: dict[int, Any] = {}
    list(_inside([vars(each) for each in module.modules()], containers))
    saved = [(each, dict(each) if isinstance(each, dict) else list(each)) for each in containers.values()]
    try:
        yield
    finally:
        for each, was in saved:
            if list(map(id, _items(each))) != list(map(id, _items(was))):
                each.clear()
                (each.update if isinstance(each, dict | set) else each.extend)(was)


def _key(value: Any) -> Any:
    return repr(value) if type(value) in _SCALARS else id(value)


def changed(before: Attributes, after: Attributes) -> list[str]:
    return [name for name in before | after if [*map(_key, after.get(name, ()))] != [*map(_key, before.get(name, ()))]]


def counters(before: Attributes, after: Attributes) -> list[str]:
    """Those whose numbers or flags changed."""
    pair = (
        {name: [x for x in own if type(x) in (int, float, bool)] for name, own in each.items()}
        for each in (before, after)
    )
    return changed(*pair)


def compute_the_same(first: Any, second: Any) -> bool:
    """Whether two exported programs get their results, and what they write, by the same ops from the same values."""
    numbers: dict[Any, int] = {}

    def outputs(module: Any, given: Iterable[Any]) -> Any:
        found, draws = dict(zip(module.graph.find_nodes(op="placeholder"), given, strict=True)), 0
        for node in module.graph.nodes:
            key: Any = node.target, repr(torch.fx.map_arg((node.args, node.kwargs), found.__getitem__))
            if node.op == "placeholder":
                key = found[node]
            elif node.op == "get_attr":
                held = getattr(module, node.target)
                is_graph = isinstance(held, torch.fx.GraphModule)
                key = outputs(held, range(len(held.graph.find_nodes(op="placeholder")))) if is_graph else _values(held)
            elif torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()):
                key = key, (draws := draws + 1)
            found[node] = numbers.setdefault(key, len(numbers))
        return found[module.graph.output_node()]

    def described(program: Any) -> Any:
        program = program.run_decompositions({})
        given = [
            _values(program.constants[each.target])
            if each.kind.name == "CONSTANT_TENSOR"
            else each.target or each.arg.name
            for each in program.graph_signature.input_specs
        ]
        return outputs(program.graph_module, given), [each.target for each in program.graph_signature.output_specs]

    return bool(described(first) == described(second))


def _values(tensor: Any) -> Any:
    return tensor.shape, tensor.dtype, tensor.detach().to_dense().flatten().clone().view(torch.uint8).numpy().tobytes()


def refusal(names: Iterable[str]) -> UnsupportedTorchError:
    return UnsupportedTorchError(
        f"the model keeps state from call to call in {', '.join(f'`{name}`' for name in names)}, which a graph cannot "
        "follow. Keep it in a buffer of its own whose shape and dtype never change, or pass it in and return it. If "
        "only the first call sets it, call the model once before you import it."
    )
