"""Traces a module with `torch.export`, as often as its modes and its branches on sizes call for."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
import itertools
import threading
import warnings
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.fx.experimental import _config as shape_config

from cubepy.dsl.types import ScalarType
from cubepy.errors import CubeError, DTypeError, UnsupportedTorchError
from cubepy.importers.torch import copying, exported, hidden_state, tripwires
from cubepy.importers.torch.assignments import Assignments
from cubepy.importers.torch.custom_gradients import traced_backward
from cubepy.importers.torch.dtypes import TORCH_DTYPES
from cubepy.importers.torch.exported import Trace
from cubepy.importers.torch.failures import failure
from cubepy.importers.torch.modes import Modes, ModeSwitch
from cubepy.importers.torch.translation import WRAPPED, UserOps
from cubepy.kernels.layout import Shape
from cubepy.runtime.sizes.dims import Dim
from cubepy.tensors import trees
from cubepy.tensors.jit.guards import Guard, Guards


class Setting(NamedTuple):
    """What a trace depends on besides its inputs."""

    modes: Modes
    tracked: frozenset[int | str]  # the inputs, by number, and the parameters, by name, that need gradients
    outer: tuple[Any, ...]  # the values of the globals and such that the model reads


_TRACED = torch.Tensor, torch.SymInt, torch.SymFloat, torch.SymBool
_lock = threading.RLock()  # `torch.export` changes global state


class _Flat(torch.nn.Module):  # type: ignore[misc]
    """Tensors in and tensors out, so that PyTorch need not know the classes that hold them."""

    def __init__(self, module: Any, call: Any) -> None:
        super().__init__()
        self.add_module(WRAPPED, module)
        self._call = call

    def forward(self, tensors: list[Any]) -> Any:
        return self._call(tensors)


class Tracer:
    def __init__(self, module: Any, ops: UserOps) -> None:
        self._module, self._ops = copying.hollow_copy(module), ops
        self._views = list(copying.weight_views(module))
        self._originals = weakref.WeakValueDictionary([*module.named_parameters(), *module.named_buffers()])
        with _lock:
            self._modes, self.outer_settings = ModeSwitch(self._module), hidden_state.outer_settings(self._module)
        self.parameters = tuple(name for name, _ in module.named_parameters())
        self._tracked = frozenset[int | str](name for name, x in module.named_parameters() if x.requires_grad)
        self._asks_for_tracking = False
        try:
            parameters = list(inspect.signature(module.forward).parameters.values())
        except ValueError:
            parameters = [inspect.Parameter("args", inspect.Parameter.VAR_POSITIONAL)]
        self.positional = tuple(each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD)
        self.names = tuple(each.name for each in parameters)
        self._starred = next((each.name for each in parameters if each.kind is each.VAR_POSITIONAL), None)

    def _position_names(self, count: int) -> list[str]:
        starred = (f"{self._starred}_{k}" for k in range(count if self._starred else 0))
        return [*self.positional, *starred][:count]

    def named(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """A call's arguments, in the order of `forward`'s parameters."""
        given = dict(zip(self._position_names(len(args)), args, strict=False))
        if len(given) < len(args) or given.keys() & kwargs.keys():
            found = f"{len(args)} by position" + "".join(f" and `{name}`" for name in kwargs)
            raise DTypeError(f"this model's inputs are {', '.join(self.names) or 'none'}, and it got {found}")
        order = [*given, *self.names, *kwargs]
        return given | {name: kwargs[name] for name in sorted(kwargs, key=order.index)}

    def modes_after(self, mode: bool) -> Modes:
        with _lock:
            return self._modes.after(mode)

    def setting(self, modes: Modes, tracked: Callable[[], frozenset[int | str]]) -> Setting:
        """Which tensors need gradients counts only once the model was seen to ask, as it does to register a hook."""
        outer = tuple(map(hidden_state.value_of, self.outer_settings))
        return Setting(modes, tracked() if self._asks_for_tracking else self._tracked, outer)

    @contextlib.contextmanager
    def _tracking(self, setting: Setting) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            for name, x in self._module.named_parameters():
                undo.callback(x.requires_grad_, x.requires_grad)
                x.requires_grad_(name in setting.tracked)
            yield

    def trace(
        self,
        setting: Setting,
        arguments: dict[str, trees.Tree],
        dtypes: Sequence[ScalarType],
        shapes: Sequence[Shape],
        dims: Sequence[Mapping[int, Dim]],
    ) -> Trace:
        """For these shapes, and for as many other sizes of the `dims` as the model treats alike."""
        found: dict[str, Any] = {}
        symbols: list[Any] = []
        seen: list[hidden_state.Attributes] = []  # before and after each call
        touched: list[Guard] = []  # of its surroundings

        def call(tensors: list[Any]) -> list[Any]:
            _tell_sizes(tensors, dims)
            symbols.extend(size.node for x in tensors for size in x.shape if isinstance(size, torch.SymInt))
            seen.append(hidden_state.attributes(self._module))
            named = self._module.named_parameters()
            frozen = [x for name, x in named if name in setting.tracked and not x.requires_grad]  # by its own `train`
            with Assignments(self._module, tensors, frozen) as assignments:
                outputs, found["results"], found["changed"] = self._call(arguments, tensors)
            self._asks_for_tracking |= assignments.asks_for_tracking
            outputs = assignments.finish(outputs)
            seen.append(hidden_state.attributes(self._module))
            touched.extend(guards.failed())
            return outputs

        def twice(both: list[Any]) -> list[Any]:
            return list(map(call, both))[1]

        def twice_forgetting(both: list[Any]) -> list[Any]:
            with hidden_state.restoring(self._module, guards):
                call(both[0])
            return call(both[1])

        def examples() -> list[Any]:
            return [  # no leaves, which could not be written
                torch.zeros(shape, dtype=TORCH_DTYPES[dtype], requires_grad=k in setting.tracked).clone()
                for k, (shape, dtype) in enumerate(zip(shapes, dtypes, strict=True))
            ]

        hints = [{axis: torch.export.Dim.AUTO(min=dim.min, max=dim.max) for axis, dim in own.items()} for own in dims]
        with _lock, torch.inference_mode(False), torch.enable_grad(), shape_config.patch(backed_size_oblivious=True):
            guards = hidden_state.surroundings(self._module)
            program = self._exported(setting, guards, call, examples(), (hints,) if any(dims) else None)
            _guard_squeezes(program.graph)
            found["fixed_at"] = _fixed_at(symbols)
            trace = dataclasses.replace(
                exported.read(program, self._ops, True, self._originals.items()), arguments=arguments, **found
            )
            # Most often a cache, or a value to look at.
            if assigned := hidden_state.changed(*seen[-2:]) or sorted({each.name for each in touched}):
                if any(type(each.value) is bytes for each in touched):  # a graph's constant may be that very array
                    raise hidden_state.refusal(assigned)
                real = self._exported(setting, guards, twice, [examples(), examples()], None)
                if counters := hidden_state.counters(*seen[-2:]):
                    raise hidden_state.refusal(counters)
                as_graph = self._exported(setting, guards, twice_forgetting, [examples(), examples()], None)
                with warnings.catch_warnings(action="ignore"):
                    if not hidden_state.compute_the_same(real, as_graph):
                        raise hidden_state.refusal(assigned)
        return trace

    def _call(
        self, arguments: dict[str, trees.Tree], tensors: list[Any]
    ) -> tuple[list[Any], trees.Tree, tuple[str, ...]]:
        """Its outputs, how they nest, and the arguments that it changed."""
        leaves, outputs = iter(tensors), list[Any]()
        given = {name: trees.unflatten(tree, leaves) for name, tree in arguments.items()}
        before = {name: _contents(value) for name, value in given.items()}
        names = list(itertools.takewhile(given.__contains__, self._position_names(len(given))))
        result = self._module(*(given[name] for name in names), **{k: given[k] for k in given if k not in names})
        changed = {name: given[name] for name in given if _contents(given[name]) != before[name]}
        result = (result, changed) if changed else result
        trees.register_holders(result, _TRACED)
        tree = trees.flatten(result, outputs, also=_TRACED)
        for each in trees.others(tree):
            is_fixed_shape = isinstance(each, torch.Size) and all(type(size) is int for size in each)
            if isinstance(each, dict | list | tuple | set | deque) and not is_fixed_shape:
                raise UnsupportedTorchError(f"the model returns a {type(each).__name__}. Return a dict or a list.")
        return outputs, tree, tuple(changed)

    def _exported(self, setting: Setting, guards: Guards, call: Any, example: list[Any], sizes: Any) -> Any:
        def in_modes(tensors: list[Any]) -> Any:
            # Errors are explained in here too, or PyTorch would print the graph so far.
            with self._explaining(), hidden_state.restoring(self._module, guards), _unvalidated():
                self._modes.set(setting.modes)
                for view in self._views:
                    view.rebuild(self._module)
                with tripwires.set_on(self._module):
                    return call(tensors)

        with (
            self._explaining(),
            warnings.catch_warnings(action="ignore"),
            traced_backward(),
            self._tracking(setting),
            hidden_state.restoring(self._module, guards),  # PyTorch leaves it with copies of its lists and dicts
        ):
            return torch.export.export(_Flat(self._module, in_modes), (example,), dynamic_shapes=sizes, strict=False)

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except CubeError:
            raise
        except Exception as error:
            raise failure(self._module, error) from error


@contextlib.contextmanager
def _unvalidated() -> Iterator[None]:
    """Distributions branch on their arguments' values to check them. `torch.compile` turns that off too."""
    kind = torch.distributions.Distribution
    before, kind._validate_args = kind._validate_args, False
    try:
        yield
    finally:
        kind._validate_args = before


def _contents(value: Any) -> tuple[trees.Tree, list[int]]:
    leaves: list[Any] = []
    trees.register_holders(value, _TRACED)
    return trees.flatten(value, leaves, also=_TRACED), list(map(id, leaves))


def _tell_sizes(tensors: Sequence[Any], dims: Sequence[Mapping[int, Dim]]) -> None:
    """What a `Dim` promises besides its range."""
    first: dict[Dim, Any] = {}
    for tensor, own in zip(tensors, dims, strict=True):
        for axis, dim in own.items():
            torch._check(tensor.shape[axis] == first.setdefault(dim, tensor.shape[axis]))
            torch._check(tensor.shape[axis] % dim.multiple_of == 0)


def _fixed_at(symbols: Sequence[Any]) -> str:
    """The first line that took one of these sizes for a plain number."""
    for each in symbols:
        if each.expr.is_Integer and (place := each.shape_env.replacements_slocs.get(each._expr)):
            return f"{place.framework_loc.filename}:{place.framework_loc.lineno}"
    return ""


def _guard_squeezes(graph: Any) -> None:
    """PyTorch assumes that `squeeze` keeps an axis whose size varies. Comparing that size with 1 makes it a guard."""
    for node in graph.nodes:
        if getattr(node.target, "overloadpacket", None) in (torch.ops.aten.squeeze, torch.ops.aten.squeeze_):
            shape, axes = node.args[0].meta["val"].shape, node.args[1] if node.args[1:] else None
            for size in shape if axes is None or not shape else [shape[k] for k in np.ravel(axes)]:
                if isinstance(size, torch.SymInt) and size.node.hint is not None:
                    bool(size == 1)
