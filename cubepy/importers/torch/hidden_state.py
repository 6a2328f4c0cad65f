"""Finds state that a model keeps in plain attributes or in globals. A graph would repeat its first call for ever."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from types import FunctionType, SimpleNamespace
from typing import Any

import numpy as np
import torch

from cubepy.errors import UnsupportedTorchError
from cubepy.tensors.jit.guards import Guard, Guards, cell_value
from cubepy.tensors.jit.reach import Reach

Attributes = dict[str, list[Any]]

_HOOKS = "_forward_hooks", "_forward_pre_hooks"  # of which one may remove itself
_PYTORCHS_OWN = {*vars(torch.nn.Module()), "_flat_weights", "_flat_weight_refs"} - {*_HOOKS}
_SCALARS = int, float, bool, str
_CONTAINERS = dict, list, tuple, set, deque
_NO_RECORDS = torch.nn.Module, torch.Tensor, type, *_SCALARS, *_CONTAINERS


def _is_record(value: Any) -> bool:
    """Whether it is an object that the model may keep values in. A logger, for one, is shared with other code."""
    package = type(value).__module__.partition(".")[0]
    is_own = package not in sys.stdlib_module_names and package not in ("torch", "numpy", "cubepy")
    return isinstance(value, SimpleNamespace) or (is_own and not isinstance(value, _NO_RECORDS))


def _inside(value: Any, containers: dict[int, Any]) -> Iterator[Any]:
    """What it holds at any depth. The containers on the way are noted."""
    if _is_record(value):
        value = getattr(value, "__dict__", value)
    if not isinstance(value, _CONTAINERS) or id(value) in containers:
        yield value
    else:
        containers[id(value)] = value
        for item in _items(value):
            yield from _inside(item, containers)


def _items(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def _snapshot(value: Any) -> Any:
    return hash(value.tobytes()) if isinstance(value, np.ndarray) else value


def attributes(module: Any) -> Attributes:
    """By name, what each holds. What several share, such as a configuration, is listed once."""
    containers: dict[int, Any] = {}
    return {
        f"{prefix}.{name}".lstrip("."): list(
            map(_snapshot, _inside([*value.values()] if name in _HOOKS else value, containers))
        )
        for prefix, owner in module.named_modules()
        for name, value in (vars(owner) | owner._parameters | owner._buffers).items()
        if name not in _PYTORCHS_OWN
    }


def reach_of(module: Any) -> Reach:
    """The other state that its code can get at: globals, closures, class attributes, slots and arrays."""
    modules = list(module.modules())
    held = [x for x in _inside([vars(each) for each in modules], {}) if not isinstance(x, torch.Tensor)]
    cells = (cell for x in held if isinstance(x, FunctionType) for cell in x.__closure__ or ())  # a library's too
    # Tracing swaps the modules' own weights, which a guard would take for a change.
    return Reach(None, [*map(type, modules), *held, *map(cell_value, cells)], skipped=modules)


def surroundings(module: Any) -> Guards:
    reach = reach_of(module)
    caches = [each for each in reach.visited if isinstance(each, functools._lru_cache_wrapper)]
    guards = reach.finish()
    guards.generators = []  # a trace keeps the numbers that it drew
    guards.contents += map(_on_cache, caches)
    return guards


def outer_settings(module: Any) -> tuple[Guard, ...]:
    """On the numbers, flags and strings among its surroundings, which the user may change between calls."""
    guards = reach_of(module).finish()
    return tuple(each for each in (*guards.bindings, *guards.contents) if _is_setting(each.value))


def _is_setting(value: Any) -> bool:
    return any(map(_is_setting, value)) if type(value) is tuple else value is None or type(value) in _SCALARS


def value_of(setting: Guard) -> Any:
    return tuple(map(_key, value)) if type(value := setting.read()) is tuple else _key(value)


def holds_plain_floats(module: Any) -> bool:
    own = [value for name, value in vars(module).items() if name not in _PYTORCHS_OWN]
    return any(isinstance(x, torch.Tensor) and x.is_floating_point() for x in _inside(own, {}))


def _on_cache(function: Any) -> Guard:
    """It would keep the trace's fake tensors, and give them to the user's later calls."""
    known = function.cache_info().misses

    def clear(_: object) -> None:
        nonlocal known
        known = function.cache_clear() or 0

    return Guard(function.__name__, lambda: function.cache_info().misses > known, clear, False)


@contextlib.contextmanager
def restoring(module: Any, guards: Guards) -> Iterator[None]:
    """Undoes what the block does to its attributes and its surroundings."""
    containers: dict[int, Any] = {}
    list(_inside([vars(each) for each in module.modules()], containers))
    saved = [(each, dict(each) if isinstance(each, dict) else list(each)) for each in containers.values()]
    try:
        yield
    finally:
        guards.restore()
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
