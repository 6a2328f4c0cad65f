"""Keeps the `backward` of a `torch.autograd.Function`, which `torch.export` drops.

It is traced beside the forward pass, from stand-ins for the results' gradients. Translation then moves the steps that
depend on those into a program of their own.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.autograd.function import _SingleLevelFunction
from torch.nn.modules._functions import BackwardHookFunction
from torch.utils.checkpoint import CheckpointFunction

from cubepy.importers.torch import marks
from cubepy.importers.torch.graph import Program, Slot, Step, slots_in
from cubepy.importers.torch.interception import intercepted

_library = torch.library.Library("cubepy_import", "FRAGMENT")
_library.define("cotangent(Tensor result) -> Tensor")
_library.define(
    "with_gradient(Tensor[] results, Tensor[] inputs, Tensor[] cotangents, Tensor?[] gradients, str problem) "
    "-> Tensor[]"
)
torch.library.register_fake("cubepy_import::cotangent", torch.empty_like, lib=_library)
torch.library.register_fake(
    "cubepy_import::with_gradient", lambda results, *_: [torch.empty_like(each) for each in results], lib=_library
)


class _Context:
    """The part of PyTorch's `ctx` that a `forward` and a `backward` use."""

    def __init__(self, args: Sequence[Any]) -> None:
        self.needs_input_grad = tuple(map(_is_float, args))
        self.saved_tensors: tuple[Any, ...] = ()
        self._constant: tuple[Any, ...] = ()

    def save_for_backward(self, *tensors: Any) -> None:
        self.saved_tensors = tensors

    def mark_non_differentiable(self, *tensors: Any) -> None:
        self._constant = tensors

    def mark_dirty(self, *args: Any) -> None:
        pass

    save_for_forward = set_materialize_grads = mark_dirty


def _is_float(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def _applied(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    context, detached = _Context(args), [x.detach() if isinstance(x, torch.Tensor) else x for x in args]
    if function.setup_context is _SingleLevelFunction.setup_context:
        returned = function.forward(context, *detached, **kwargs)
    else:
        returned = function.forward(*detached, **kwargs)
        function.setup_context(context, tuple(detached), returned)
    results = list(returned) if isinstance(returned, tuple) else [returned]
    tracked = [k for k, x in enumerate(results) if _is_float(x) and not any(x is each for each in context._constant)]
    if not tracked or not any(context.needs_input_grad):
        return returned
    cotangents = {k: torch.ops.cubepy_import.cotangent(results[k]) for k in tracked}
    zeros = [torch.zeros_like(x) if isinstance(x, torch.Tensor) else None for x in results]
    try:
        found = function.backward(context, *(cotangents.get(k, zero) for k, zero in enumerate(zeros)))
        found = found if isinstance(found, tuple) else (found,)
        gradients, problem = [found[k] for k, x in enumerate(args) if _is_float(x)], ""
    except Exception as error:  # which matters only to those who train
        gradients, problem = [], f"{function.__name__}.backward could not be traced. {type(error).__name__}: {error}"
    inputs, own = list(filter(_is_float, args)), [results[k] for k in tracked]
    joined = torch.ops.cubepy_import.with_gradient(own, inputs, list(cotangents.values()), gradients, problem)
    for k, result in zip(tracked, joined, strict=True):
        results[k] = result
    return tuple(results) if isinstance(returned, tuple) else results[0]


def _handled(function: Any, proceed: Callable[[], Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if function is CheckpointFunction:  # which only saves memory
        return args[0](*args[2:])
    if function is BackwardHookFunction:
        for each in filter(_is_float, args):
            marks.hook(each)
        return proceed()
    is_own = function.__module__.startswith(("torch._library", "torch._functorch", "torch.utils.checkpoint"))
    return proceed() if is_own or not torch.is_grad_enabled() else _applied(function, args, kwargs)


def traced_backward() -> AbstractContextManager[None]:
    return intercepted(_handled)


def set_apart(steps: list[Step]) -> list[Step]:
    """The steps of the forward pass. Each `with_gradient` gets its backward pass, and the values that this reads."""
    forward, backward = [], dict[int, Step]()
    for step in steps:
        if step.name == "cubepy_import.with_gradient":
            results, inputs, given, gradients, problem = step.args
            own = {slot.number for slot in given}
            needed, taken = set(slots_in(gradients)), []
            for each in reversed(backward.values()):
                if each.slot in needed - own:
                    taken.append(each)
                    needed.update(each.reads())
            captured = sorted(needed - own - backward.keys())
            program = Program([*slots_in(given), *captured], taken[::-1], gradients)
            step.args = [results, inputs, program, list(map(Slot, captured)), problem]
        if step.name == "cubepy_import.cotangent" or not backward.keys().isdisjoint(step.reads()):
            backward[step.slot] = step
        else:
            forward.append(step)
    return forward
