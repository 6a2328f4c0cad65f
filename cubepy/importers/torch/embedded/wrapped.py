"""A cubepy function or module as a pure function of flat lists of tensors, which is what PyTorch can call."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping, Sequence
from pickle import PicklingError, dumps
from typing import Any, NamedTuple, Self

from cubepy.dsl.types import I32, I64
from cubepy.errors import ArgumentError, DTypeError
from cubepy.importers.torch.embedded.seeding import Seeded
from cubepy.nn.module import Module
from cubepy.runtime.device import Device, current_device
from cubepy.tensors import Tensor, trees
from cubepy.tensors.autodiff.backward import backpropagate, grad_mode
from cubepy.tensors.handle import Handle
from cubepy.tensors.jit.functionalization import FunctionalMode, Snapshot
from cubepy.tensors.jit.reach import Reach
from cubepy.tensors.ops import creation, overflow

Modes = tuple[bool, ...]  # whether each of `Wrapped.modules` is in train mode


class Outcome(NamedTuple):
    tree: trees.Tree  # of the results
    outputs: list[Tensor]  # the results, and then the new values of the weights that were written
    written: list[int]  # those weights' numbers
    is_random: bool


class _Substituting(Seeded):
    def __init__(self, seed: Callable[[], Tensor], values: dict[int, Snapshot]) -> None:
        super().__init__(seed)
        self._values = values

    def first_sight(self, handle: Handle) -> Snapshot:
        return self._values.get(id(handle)) or Snapshot(super().first_sight(handle).node)


class Wrapped:
    def __init__(self, function: Callable[..., Any], device: Device | None) -> None:
        self.function, self._device = function, device
        self.name = getattr(function, "__name__", type(function).__name__)
        is_module = isinstance(function, Module)
        self.weights: dict[str, Tensor] = dict(_weights(function)) if is_module else {}
        self.modules = dict(function.named_modules()) if isinstance(function, Module) else {}
        self.calls: dict[Any, Any] = {}  # that PyTorch has traced, which are known by name for as long as this lives
        # What any run has read from outside, by id.
        self.tensors_seen = weakref.WeakValueDictionary[int, Any]()
        self.modules_seen = weakref.WeakValueDictionary[int, Module]()

    def __reduce__(self) -> tuple[Any, ...]:
        try:
            dumps((self.function, self._device))
        except (PicklingError, AttributeError, TypeError) as error:
            raise PicklingError(
                f"a cb.to_torch layer is saved with its function and its `device=`, and those of `{self.name}` cannot "
                "be pickled. Save the model's state_dict() instead, and load it into a new model."
            ) from error
        return Wrapped, (self.function, self._device)

    def __deepcopy__(self, memo: object) -> Self:
        return self

    @property
    def device(self) -> Device:
        return self._device or current_device()

    def run(self, call: trees.Tree, modes: Modes, inputs: Sequence[Tensor], seed: Callable[[], Tensor]) -> Outcome:
        """`inputs` has values for the weights, and then the call's tensors."""
        function, weights = self.function, list(self.weights.values())
        inputs = [self._narrowed(x) for x in inputs]
        values = {id(own): Snapshot(x._node, x._vertex) for own, x in zip(weights, inputs, strict=False)}
        given = [x.copy() for x in inputs[len(weights) :]]
        mode = _Substituting(seed, values | {id(x): Snapshot(x._node, x._vertex) for x in given})
        results: list[Tensor] = []
        with mode.active():
            mode.calls(function)  # so that a plan is guarded on the Python state that it reads
            for module, training in zip(self.modules.values(), modes, strict=True):  # each before those that it holds
                if module.training != training:
                    module.train(training)
            for module, training in zip(self.modules.values(), modes, strict=True):  # as a later one may hold it too
                module.training = training
            args, kwargs = trees.unflatten(call, iter(given))
            tree = trees.flatten(function(*args, **kwargs), results)
            changed = {key for key, reached in mode.reached.items() if reached.is_written}
            written = [k for k, own in enumerate(weights) if id(own) in changed]
            outputs = [Tensor._of(x._node, x._vertex) for x in results] + [weights[k].detach() for k in written]
        passed = values.keys() | map(id, given)
        self.tensors_seen.update({key: each.handle for key, each in mode.reached.items() if key not in passed})
        owners = (getattr(read, "__self__", None) for read, _ in mode.settings_read.values())
        self.modules_seen.update({id(each): each for each in owners if isinstance(each, Module)})
        if changed - values.keys():
            what = "its argument" if changed.intersection(map(id, given)) else "a tensor from outside"
            raise ArgumentError(
                f"`{self.name}` writes {what}, which PyTorch would not see. Write a new tensor or a .copy() and return "
                "it, or make it a buffer of a module."
            )
        if any(each is not None and not isinstance(each, type) for each in trees.others(tree)):
            raise DTypeError(f"under to_torch, `{self.name}` must return only tensors, which may be nested")
        return Outcome(tree, outputs, written, mode.count > 0)

    def _narrowed(self, x: Tensor) -> Tensor:
        """PyTorch's integers are int64 by default, and cubepy's are i32."""
        problem = f"an int64 argument of `{self.name}` does not fit in i32"
        return overflow.narrowed(x, I32, problem) if x.dtype is I64 else x


def _weights(module: Any) -> list[tuple[str, Tensor]]:
    return [*module.named_parameters(), *module.named_buffers()]


def modes_after(module: Module, training: bool, before: Mapping[str, bool]) -> dict[str, bool]:
    """What its own `train` would make of these modes of its modules, by name. The module stays as it is."""
    parts = {name: part for name, part in module.named_modules() if name in before}
    reach = Reach(module.train, (), is_exact=True)
    with FunctionalMode().active():
        for name, part in parts.items():
            part.training = before[name]
        try:
            module.train(training)
        finally:
            reach.finish().restore()
        return {name: part.training for name, part in parts.items()}


def as_leaves(inputs: Sequence[Tensor], wanted: Sequence[bool]) -> list[Tensor]:
    return [creation.tracked(x.detach(), is_wanted) for x, is_wanted in zip(inputs, wanted, strict=True)]


def gradients(outputs: Sequence[Tensor], grads: Sequence[Tensor | None], leaves: Sequence[Tensor]) -> list[Any]:
    """None for a leaf that has no part in these outputs."""
    seeds: dict[Any, Tensor] = {}
    with grad_mode(False):
        for output, grad in zip(outputs, grads, strict=True):
            if grad is not None and (vertex := output._vertex) is not None:
                seeds[vertex] = seeds[vertex] + grad if vertex in seeds else grad
        found = backpropagate(seeds)
    return [found.get(x._vertex) for x in leaves]  # type: ignore[arg-type]
