"""A cubepy function or module as a pure function of flat lists of tensors, which is what PyTorch can call."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

from cubepy.dsl.types import I32, I64
from cubepy.errors import ArgumentError, DTypeError
from cubepy.importers.torch.embedded.seeding import Seeded
from cubepy.nn.module import Module
from cubepy.runtime.device import Device, current_device
from cubepy.tensors import Tensor, trees
from cubepy.tensors.autodiff.backward import backpropagate, grad_mode
from cubepy.tensors.handle import Handle
from cubepy.tensors.jit.functionalization import Snapshot
from cubepy.tensors.ops import creation, overflow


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
        self.calls: dict[Any, Any] = {}  # that PyTorch has traced, which are known by name for as long as this lives

    def __deepcopy__(self, memo: object) -> Self:
        return self

    @property
    def device(self) -> Device:
        return self._device or current_device()

    def run(self, call: trees.Tree, training: bool, inputs: Sequence[Tensor], seed: Callable[[], Tensor]) -> Outcome:
        """`inputs` has values for the weights, and then the call's tensors."""
        function, weights = self.function, list(self.weights.values())
        inputs = [self._narrowed(x) for x in inputs]
        values = {id(own): Snapshot(x._node, x._vertex) for own, x in zip(weights, inputs, strict=False)}
        given = [x.copy() for x in inputs[len(weights) :]]
        mode = _Substituting(seed, values | {id(x): Snapshot(x._node, x._vertex) for x in given})
        results: list[Tensor] = []
        with mode.active():
            mode.calls(function)  # so that a plan is guarded on the Python state that it reads
            if isinstance(function, Module) and function.training != training:
                function.train(training)
            args, kwargs = trees.unflatten(call, iter(given))
            tree = trees.flatten(function(*args, **kwargs), results)
            changed = {key for key, reached in mode.reached.items() if reached.is_written}
            written = [k for k, own in enumerate(weights) if id(own) in changed]
            outputs = [Tensor._of(x._node, x._vertex) for x in results] + [weights[k].detach() for k in written]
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
