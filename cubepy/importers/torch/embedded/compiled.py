"""One of AOTAutograd's graphs, as a function of PyTorch's tensors that replays a plan."""

from __future__ import annotations

import contextlib
import functools
import logging
import operator
import threading
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from cubepy.dsl.types import F32, F64
from cubepy.errors import CubeError
from cubepy.importers.torch.dtypes import Place
from cubepy.importers.torch.embedded.buckets import Bucket, Numbers, Range
from cubepy.importers.torch.embedded.layouts import Layout, make_views, view_groups
from cubepy.importers.torch.embedded.mirrors import Mirror
from cubepy.importers.torch.embedded.operators import closures_called, tokens_given, tokens_taken
from cubepy.importers.torch.embedded.seeding import Seeded, is_random, new_seed
from cubepy.importers.torch.embedded.transfers import argument
from cubepy.importers.torch.graph import Program
from cubepy.importers.torch.running import run
from cubepy.runtime.device import Device, chosen_device
from cubepy.tensors import Tensor
from cubepy.tensors.jit.executable import Incoming, as_tensors
from cubepy.tensors.jit.jitted import MAX_PLANS, Jitted

_log = logging.getLogger("cubepy")
_NOTHING = contextlib.nullcontext()

# What a forward pass saves stays on the device, by name. Autograd holds a ticket for it, whose storage is the key.
_saved = weakref.WeakKeyDictionary[Any, tuple[Device, dict[str, Tensor]]]()


def _example(node: Any) -> Any:
    return node.meta.get("val") if isinstance(node, torch.fx.Node) else node


def _text(size: Any) -> str:
    return str(size.node.expr if hasattr(size, "node") else size)


def _is_double(example: Any) -> bool:
    return isinstance(example, torch.Tensor) and example.dtype is torch.float64


def _picker(positions: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    return operator.itemgetter(*positions) if len(positions) > 1 else lambda items: [items[k] for k in positions]


class CompiledGraph:
    def __init__(
        self,
        module: Any,
        program: Program,
        device: Callable[[], Device],
        weights: Collection[int] = (),
        result_count: int | None = None,
        saved_names: Collection[str] | None = None,
    ) -> None:
        """A forward graph saves its outputs after the first `result_count`, and a backward one takes them by name."""
        placeholders, outputs = module.graph.find_nodes(op="placeholder"), module.graph.output_node().args[0]
        nodes = [n for each in module.modules() if isinstance(each, torch.fx.GraphModule) for n in each.graph.nodes]
        examples = list(map(_example, placeholders))
        used = {k: x for k, x in enumerate(examples) if isinstance(x, torch.Tensor) and placeholders[k].users}
        self.program, self.in_autograd = program, result_count is not None
        self.weights = [k for k, x in used.items() if k in weights and all(type(size) is int for size in x.shape)]
        self.axes = {k: list(map(_text, x.shape)) for k, x in used.items() if k not in self.weights}
        others = {k: x for k, x in enumerate(examples) if not isinstance(x, torch.Tensor)}
        self.numbers = Numbers({k: used[k] for k in self.axes} | others)
        self.symbols = {k: _text(x) for k, x in others.items() if hasattr(x, "node")}
        tensors = {k: x for k, x in enumerate(map(_example, outputs)) if isinstance(x, torch.Tensor)}
        self.layouts = {k: Layout(x, set(self.numbers.names)) for k, x in tensors.items()}
        self.is_random = any(map(is_random, nodes))
        self.saves = {k: outputs[k].name for k in tensors if result_count is not None and k >= result_count}
        # Gradients that shared memory would be added to twice.
        self._views = view_groups({k: x for k, x in self.layouts.items() if k not in self.saves}, saved_names is None)
        self._takes = {k: placeholders[k].name for k in self.axes if placeholders[k].name in (saved_names or ())}
        # Dynamo passes a Python float that varies as a double of no axes.
        doubles = [x for x in map(_example, nodes) if _is_double(x)]
        results = (x for k, x in tensors.items() if k not in self.saves)
        self.has_only_python_doubles = not any(x.ndim for x in doubles) and not any(map(_is_double, results))
        self._tokens_given, self._tokens_taken = tokens_given(outputs), tokens_taken(placeholders)
        called = closures_called(nodes)
        self._repeated = called if saved_names is not None else []
        self._tokenless = [each for each in called if self.in_autograd and each not in self._tokens_given.values()]
        self._device, self._pick_weights = device, _picker(self.weights)
        self._runners: dict[Device, _Runner] = {}
        self._boxed_call = True  # AOTAutograd passes one list. Its wrappers copy only an instance's attributes.

    def __call__(self, inputs: list[Any]) -> list[Any]:
        device, given = None, inputs.copy()
        inputs.clear()  # so that what was saved is freed as soon as it can be
        for k, name in self._takes.items():
            if (ticket := _saved.get(given[k].untyped_storage())) is not None:
                device, given[k] = ticket[0], ticket[1][name]
        device = device or self._device()
        if (runner := self._runners.get(device)) is None:
            runner = self._runners[device] = _Runner(self, device, lambda _: self._runners.pop(device, None))
        values = self.numbers.read(given) if self.numbers.names else []
        # Hooks on saved tensors may copy, compress or drop them, so they get real ones.
        keeps = bool(self.saves) and torch._C._autograd._top_saved_tensors_default_hooks(True) is None
        for closure in self._repeated:
            closure.require_repeatable()
        watched = [(k, closure.watch()) for k, closure in self._tokens_given.items()]
        tokenless = [closure.watch() for closure in self._tokenless]
        with self._as_in_forward(given) if self._tokens_taken else _NOTHING:
            outputs = runner.run(given, self._pick_weights(given), values, keeps)
        if keeps:
            ticket = torch.zeros((), device="cpu")
            _saved[ticket.untyped_storage()] = device, {name: outputs[k] for k, name in self.saves.items()}
            for k in self.saves:
                outputs[k] = ticket
        for k, token in watched:
            outputs[k] = token(len(watched) == 1)
        for token in tokenless:
            token(True)
        for k, x in enumerate(outputs):
            if isinstance(x, Tensor):
                outputs[k] = self.layouts[k].fetched(x) if k in self.layouts else x.item()
        for group in self._views:
            make_views(outputs, group, dict(zip(self.numbers.names, values, strict=True)))
        return outputs

    @contextlib.contextmanager
    def _as_in_forward(self, given: Sequence[Any]) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for k, closure in self._tokens_taken.items():
                stack.enter_context(closure.as_at(given[k]))
            yield


class _Runner:
    """A graph's weights and plans on one device."""

    def __init__(self, graph: CompiledGraph, device: Device, discard: Callable[[Any], Any]) -> None:
        narrows = graph.has_only_python_doubles and "f64" not in device.features
        self._graph, self._place = graph, Place(device, F64, F32) if narrows else Place(device)
        self._mirror, self._weights = Mirror(self._place, graph.in_autograd), list[Tensor]()
        self._functions: dict[Any, _Function] = {}  # the least recently used first
        self._was_current, self._lock = False, threading.RLock()
        self._discard, self._owner = discard, None

    def run(self, inputs: list[Any], weights: Sequence[Any], values: list[Any], keeps: bool) -> list[Any]:
        graph, place = self._graph, self._place
        arguments = [x if isinstance(x := inputs[k], Tensor) else argument(x, place) for k in graph.axes]
        bucket = graph.numbers.bucket(values) if values else ()
        if values:  # a number reaches a plan as the length of an empty array
            arguments += [np.empty((n, 0), bool) for n, own in zip(values, bucket, strict=True) if type(own) is Range]
        if graph.is_random:
            arguments.append(new_seed().numpy())
        with self._lock, _NOTHING if chosen_device() is place.device else place.device:
            key = repr(bucket) if values else "", keeps  # as text, since 0.0 is not -0.0
            function = self._functions.pop(key, None) or _Function(graph, place, self._weights, inputs, bucket, keeps)
            self._functions[key] = function
            if len(self._functions) > MAX_PLANS:
                del self._functions[next(iter(self._functions))]
            # A graph writes nothing, so it can start on the weights that are there while they are checked.
            outputs = function.run(arguments) if self._was_current and function.has_plan else None
            self._was_current = self._mirror.is_surely_current(weights) or not self._refresh(weights)
            return outputs if self._was_current and outputs is not None else function.run(arguments)

    def _refresh(self, weights: Sequence[Any]) -> bool:
        """Whether any has changed."""
        fresh, has_changed = self._mirror.tensors(weights), not self._weights
        self._weights += [x.detach() for x in fresh[len(self._weights) :]]
        for own, x in zip(self._weights, fresh, strict=True):
            if own._node is not x._node:
                own._bind(x._node)
                has_changed = True
        # Dynamo keeps a graph after its model has gone, and the device's memory should not stay with it.
        parameter = next((each for each in weights if isinstance(each, torch.nn.Parameter)), None)
        self._owner = None if parameter is None else weakref.ref(parameter, self._discard)  # type: ignore[assignment]
        return has_changed


class _Function:
    """A graph for one bucket of sizes. Its attributes are private, so that `cb.jit` spends no guards on them."""

    def __init__(
        self,
        graph: CompiledGraph,
        place: Place,
        weights: list[Tensor],
        inputs: Sequence[Any],
        bucket: Bucket,
        keeps: bool,
    ) -> None:
        self._graph, self._place, self._weights, self._keeps = graph, place, weights, keeps
        self._fixed = [None if isinstance(x, torch.Tensor | Tensor) else x for x in inputs]
        self._bucket, dims = dict(zip(graph.numbers.names, bucket, strict=True)), graph.numbers.dims(bucket)
        shapes = [[dims.get(name) for name in names] for names in graph.axes.values()]
        shapes += [[dims.get(name), None] for name, own in self._bucket.items() if type(own) is Range]
        shapes += [[None]] * graph.is_random
        # A partial of a weak proxy, so that no cycle holds the plan's memory.
        call = functools.partial(_Function._outputs, weakref.proxy(self))
        self._planned: Any = Jitted(_Call(call), dynamic_shapes=[shapes] if dims else None)
        self.has_plan = False

    def run(self, arguments: list[Any]) -> list[Any]:
        problem = None
        if self._planned is not None:
            try:
                outputs, self.has_plan = self._planned(*arguments), True
                return outputs
            except CubeError as error:
                problem = str(error)
        outputs = self._outputs(as_tensors([x if isinstance(x, Tensor) else Incoming(x) for x in arguments]))
        if problem is not None:  # the fault was the plan's, and not the call's
            _log.info("torch.compile runs a graph on the device op by op, with no plan: %s", problem)
            self._planned, self.has_plan = None, False
        return outputs

    def _outputs(self, arguments: Sequence[Tensor]) -> list[Any]:
        graph, inputs, rest = self._graph, self._fixed.copy(), iter(arguments[len(self._graph.axes) :])
        sizes = {name: next(rest).shape[0] if type(own) is Range else own for name, own in self._bucket.items()}
        derived = {name: worked_out(sizes) for name, worked_out in graph.numbers.derived.items()}
        for k, name in graph.symbols.items():
            inputs[k] = (sizes | derived).get(name, inputs[k])
        for k, weight in zip(graph.weights, self._weights, strict=True):
            inputs[k] = weight
        for (k, names), x in zip(graph.axes.items(), arguments, strict=False):
            # The whole of it, with each derived size as its formula, which reshapes need.
            whole = tuple(slice(derived.get(name)) for name in names)
            inputs[k] = x if derived.keys().isdisjoint(names) else x[whole]
        with Seeded(lambda: arguments[-1]).active() if graph.is_random else _NOTHING:
            outputs = run(graph.program, inputs, self._place)
        for k, layout in graph.layouts.items():
            outputs[k] = (outputs[k] if self._keeps and k in graph.saves else layout.arranged(outputs[k])).detach()
        return outputs


class _Call:
    def __init__(self, function: Callable[[Sequence[Tensor]], list[Any]]) -> None:
        self._function = function

    def __call__(self, *arguments: Tensor) -> list[Any]:
        return self._function(arguments)
