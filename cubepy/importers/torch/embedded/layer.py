"""The PyTorch module that `cb.to_torch` gives."""

from __future__ import annotations

import uuid
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
import torch._dynamo
from torch.fx.immutable_collections import immutable_dict, immutable_list

from cubepy.errors import DTypeError, GradientError, UnsupportedTorchError
from cubepy.importers.torch.dtypes import Place
from cubepy.importers.torch.embedded import operators
from cubepy.importers.torch.embedded.mirrors import Mirror
from cubepy.importers.torch.embedded.seeding import new_seed
from cubepy.importers.torch.embedded.transfers import downloaded, require_plain, returned_dtype, uploaded
from cubepy.importers.torch.embedded.wrapped import Modes, Wrapped, as_leaves, gradients, modes_after
from cubepy.nn.module import Module, Parameter
from cubepy.runtime.device import Device
from cubepy.tensors import Tensor, trees
from cubepy.tensors.autodiff.backward import grad_mode
from cubepy.tensors.tensor import realize

_wrapped = weakref.WeakValueDictionary[str, Wrapped]()  # by a key, which dynamo can pass on


class Part(torch.nn.Module):  # type: ignore[misc]
    """It holds the weights and the mode of the module at `name`, or stands for a list or a dict of modules."""

    def __init__(self, wrapped: Wrapped, name: str | None = None) -> None:
        super().__init__()
        self._wrapped, self._name = wrapped, name
        self.training = name not in wrapped.modules or wrapped.modules[name].training

    def train(self, mode: bool = True) -> Self:
        own = None if self._name is None else self._wrapped.modules.get(self._name)
        if own is None or type(own).train is Module.train:
            super().train(mode)
            return self
        parts = dict(self.named_modules())
        for name, training in modes_after(own, mode, {name: part.training for name, part in parts.items()}).items():
            parts[name].training = training
        return self

    def _owner(self, name: str) -> tuple[Any, str]:
        owner, (*folders, last) = self, name.split(".")
        for part in folders:
            if part not in owner._modules:
                owner._modules[part] = Part(self._wrapped)
            owner = owner._modules[part]
        return owner, last


class Layer(Part):
    """It has a copy of a module's weights and modes, under the same names, and those are the ones that it uses."""

    def __init__(self, function: Callable[..., Any], device: Device | None) -> None:
        super().__init__(Wrapped(function, device), "")
        self._enrol()
        self._parts = tuple(tuple(name.split(".")) if name else () for name in self._wrapped.modules)
        made = {id(module): Part(self._wrapped, name) for name, module in self._wrapped.modules.items() if name}
        named = list(function._walk()) if isinstance(function, Module) else []
        for name, item in named:
            if id(item) in made:  # one that has several names stays one
                owner, last = self._owner(name)
                owner._modules[last] = made[id(item)]
        self._paths = tuple(tuple(name.split(".")) for name in self._wrapped.weights)
        saved = function.state_dict() if isinstance(function, Module) else {}
        copies = {id(weight): _copied(weight) for weight in self._wrapped.weights.values()}
        for name, item in named:  # a tied weight stays one too
            if id(item) in copies:
                owner, last = self._owner(name)
                if isinstance(item, Parameter):
                    owner.register_parameter(last, copies[id(item)])
                else:
                    owner.register_buffer(last, copies[id(item)], persistent=name in saved)

    def _enrol(self) -> None:
        self._key = uuid.uuid4().hex
        _wrapped[self._key] = self._wrapped

    def __setstate__(self, state: Any) -> None:
        super().__setstate__(state)
        if _wrapped.get(self._key) is not self._wrapped:  # it was pickled, and not copied
            self._enrol()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        weights, modes = [], []
        for path in self._parts:
            found = self
            for part in path:
                found = found._modules[part]
            modes.append(found.training)
        for path in self._paths:
            found = self
            for part in path:
                found = getattr(found, part)
            weights.append(found)
        return _apply(self._key, tuple(modes), weights, args, kwargs)

    def extra_repr(self) -> str:
        return self._wrapped.name


def _copied(weight: Tensor) -> Any:
    value = downloaded(weight, returned_dtype(weight.dtype)).clone()  # in PyTorch's own memory
    return torch.nn.Parameter(value, weight.requires_grad) if isinstance(weight, Parameter) else value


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
def _apply(key: str, modes: Modes, weights: Sequence[Any], args: Any, kwargs: Any) -> Any:
    return _applied(key, modes, weights, args, kwargs)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _applied(key: str, modes: Modes, weights: Sequence[Any], args: Any, kwargs: Any) -> Any:
    wrapped, inputs = _wrapped[key], list(weights)
    call = trees.flatten(_plain((args, kwargs)), inputs, also=torch.Tensor)
    for x in inputs:
        require_plain(x)
    if torch._C._len_torch_dispatch_stack() or torch.compiler.is_compiling():
        try:
            hash(call)
        except TypeError as error:
            raise DTypeError(f"PyTorch can trace `{wrapped.name}` only with tensors and constants: {error}") from None
        outcome, outputs = operators.traced(wrapped, call, modes, inputs)
    elif torch._C._are_functorch_transforms_active():
        raise UnsupportedTorchError(
            f"torch.vmap and torch.func cannot transform the cb.to_torch layer `{wrapped.name}`. Give it the whole "
            "batch or call it in a loop, and take gradients with backward() or torch.autograd.grad."
        )
    else:
        found: list[Any] = []
        outputs = _Eager.apply((wrapped, call, modes, torch.is_grad_enabled(), found), *inputs)
        (outcome,) = found
    for k, value in zip(outcome.written, outputs[len(outputs) - len(outcome.written) :], strict=True):
        weights[k].detach().copy_(value.detach())
    return trees.unflatten(outcome.tree, iter(outputs))


class _Eager(torch.autograd.Function):  # type: ignore[misc]
    """What the gradients need stays on the device."""

    @staticmethod
    def forward(ctx: Any, settings: Any, *inputs: Any) -> tuple[Any, ...]:
        wrapped, call, modes, records, found = settings
        place, count = Place(wrapped.device), len(wrapped.weights)
        with place.device, grad_mode(records):
            given = Mirror(place, True).tensors(inputs[:count]) + [uploaded(x.clone(), place) for x in inputs[count:]]
            leaves = as_leaves(given, [records and wanted for wanted in ctx.needs_input_grad[1:]])
            outcome = wrapped.run(call, modes, leaves, lambda: uploaded(new_seed(), place))
            realize(*outcome.outputs)
        found.append(outcome)
        outputs = tuple(downloaded(x, returned_dtype(x.dtype)) for x in outcome.outputs)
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
        return None, *(None if x is None else downloaded(x, returned_dtype(x.dtype)) for x in found)
