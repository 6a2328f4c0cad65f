"""The PyTorch module that `cb.to_torch` gives."""

from __future__ import annotations

import uuid
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch._dynamo
from torch.fx.immutable_collections import immutable_dict, immutable_list

from cubepy.errors import DTypeError, GradientError
from cubepy.importers.torch.dtypes import TORCH_DTYPES, Place
from cubepy.importers.torch.embedded import operators
from cubepy.importers.torch.embedded.mirrors import Mirror
from cubepy.importers.torch.embedded.seeding import new_seed
from cubepy.importers.torch.embedded.transfers import downloaded, require_plain, uploaded
from cubepy.importers.torch.embedded.wrapped import Wrapped, as_leaves, gradients
from cubepy.nn.module import Module, Parameter
from cubepy.runtime.device import Device
from cubepy.tensors import Tensor, trees
from cubepy.tensors.autodiff.backward import grad_mode
from cubepy.tensors.tensor import realize

_wrapped = weakref.WeakValueDictionary[str, Wrapped]()  # by a key, which dynamo can pass on


class Layer(torch.nn.Module):  # type: ignore[misc]
    """It has a copy of a module's weights, under the same names, and those are the ones that it uses."""

    def __init__(self, function: Callable[..., Any], device: Device | None) -> None:
        super().__init__()
        self._wrapped = Wrapped(function, device)
        self._enrol()
        self._paths = tuple(tuple(name.split(".")) for name in self._wrapped.weights)
        saved = function.state_dict() if isinstance(function, Module) else {}
        for name, weight in self._wrapped.weights.items():
            owner, (*folders, last) = self, name.split(".")
            for part in folders:
                if part not in owner._modules:
                    owner.add_module(part, torch.nn.Module())
                owner = owner._modules[part]
            value = downloaded(weight, TORCH_DTYPES[weight.dtype]).clone()  # in PyTorch's own memory
            if isinstance(weight, Parameter):
                owner.register_parameter(last, torch.nn.Parameter(value, weight.requires_grad))
            else:
                owner.register_buffer(last, value, persistent=name in saved)
        self.train(getattr(function, "training", True))

    def _enrol(self) -> None:
        self._key, self._wrapped.calls = uuid.uuid4().hex, {}
        _wrapped[self._key] = self._wrapped

    def __setstate__(self, state: Any) -> None:
        super().__setstate__(state)
        if _wrapped.get(self._key) is not self._wrapped:  # it was pickled, and not copied
            self._enrol()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        weights = []
        for path in self._paths:
            found = self
            for part in path:
                found = getattr(found, part)
            weights.append(found)
        return _apply(self._key, self.training, weights, args, kwargs)

    def extra_repr(self) -> str:
        return self._wrapped.name


def _plain(value: Any) -> Any:
    """Without fx's own containers. A number that varies becomes a constant, for which PyTorch adds a guard."""
    if type(value) in (dict, immutable_dict):
        return {key: _plain(item) for key, item in value.items()}
    if type(value) in (tuple, list, immutable_list):
        return (tuple if type(value) is tuple else list)(map(_plain, value))
    kinds = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}
    if isinstance(value, Tensor):
        raise DTypeError("a cb.to_torch layer takes PyTorch's tensors, not cubepy's")
    return kinds[type(value)](value) if type(value) in kinds else value


@torch._dynamo.nonstrict_trace  # type: ignore[untyped-decorator]
def _apply(key: str, training: bool, weights: Sequence[Any], args: Any, kwargs: Any) -> Any:
    return _applied(key, training, weights, args, kwargs)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _applied(key: str, training: bool, weights: Sequence[Any], args: Any, kwargs: Any) -> Any:
    wrapped, inputs = _wrapped[key], list(weights)
    call = trees.flatten(_plain((args, kwargs)), inputs, also=torch.Tensor)
    for x in inputs:
        require_plain(x)
    if torch._C._len_torch_dispatch_stack() or torch.compiler.is_compiling():
        try:
            hash(call)
        except TypeError as error:
            raise DTypeError(f"PyTorch can trace `{wrapped.name}` only with tensors and constants: {error}") from None
        outcome, outputs = operators.traced(wrapped, call, training, inputs)
    else:
        found: list[Any] = []
        outputs = _Eager.apply((wrapped, call, training, torch.is_grad_enabled(), found), *inputs)
        (outcome,) = found
    for k, value in zip(outcome.written, outputs[len(outputs) - len(outcome.written) :], strict=True):
        weights[k].detach().copy_(value.detach())
    return trees.unflatten(outcome.tree, iter(outputs))


class _Eager(torch.autograd.Function):  # type: ignore[misc]
    """What the gradients need stays on the device."""

    @staticmethod
    def forward(ctx: Any, settings: Any, *inputs: Any) -> tuple[Any, ...]:
        wrapped, call, training, records, found = settings
        place, count = Place(wrapped.device), len(wrapped.weights)
        with place.device, grad_mode(records):
            given = Mirror(place, True).tensors(inputs[:count]) + [uploaded(x.clone(), place) for x in inputs[count:]]
            leaves = as_leaves(given, [records and wanted for wanted in ctx.needs_input_grad[1:]])
            outcome = wrapped.run(call, training, leaves, lambda: uploaded(new_seed(), place))
            realize(*outcome.outputs)
        found.append(outcome)
        outputs = tuple(downloaded(x, TORCH_DTYPES[x.dtype]) for x in outcome.outputs)
        ctx.mark_non_differentiable(*(y for x, y in zip(outcome.outputs, outputs, strict=True) if not x.requires_grad))
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(torch.empty(0, device="cpu"))
        ctx.place, ctx.name, ctx.leaves, ctx.outputs = place, wrapped.name, leaves, outcome.outputs
        return outputs

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        if torch.is_grad_enabled():
            raise GradientError(f"under to_torch, the gradients of `{ctx.name}` have no gradients. Drop create_graph.")
        _ = ctx.saved_tensors  # which raises if an earlier backward pass has freed the graph
        with ctx.place.device:
            given = [None if grad is None else uploaded(grad, ctx.place) for grad in grads]
            found = gradients(ctx.outputs, given, ctx.leaves)
            realize(*(x for x in found if x is not None))
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            del ctx.leaves, ctx.outputs
        return None, *(None if x is None else downloaded(x, TORCH_DTYPES[x.dtype]) for x in found)
