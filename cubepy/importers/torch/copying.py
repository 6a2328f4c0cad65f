"""The module as the tracer has it: a copy that later changes to the original do not reach."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.utils.hooks import RemovableHandle

from cubepy.errors import UnsupportedTorchError
from cubepy.importers.torch import hidden_state
from cubepy.importers.torch.overlaps import overlapping, span


def hollow_copy(module: Any) -> Any:
    """With weights that are never written, and so take no memory. Tracing needs only their shapes.

    It is the module itself if no copy would behave as it does.
    """
    for name, part in module.named_modules():
        shown = f"`{name}`" if name else "the model"
        if isinstance(part, torch.jit.ScriptModule):
            raise UnsupportedTorchError(f"{shown} is TorchScript. Use the module that it was made from.")
        if any(map(torch.nn.parameter.is_lazy, (*part.parameters(False), *part.buffers(False)))):
            raise UnsupportedTorchError(f"{shown} is lazy, and has no weights yet. Call the model once first.")
    memo = {}
    for each in (*module.parameters(), *module.buffers()):
        hollow = torch.empty(each.shape, dtype=each.dtype)
        memo[id(each)] = (
            torch.nn.Parameter(hollow, each.requires_grad) if isinstance(each, torch.nn.Parameter) else hollow
        )
    for value in (value for each in module.modules() for value in vars(each).values()):
        if isinstance(value, torch.Tensor) and id(value) not in memo:
            memo[id(value)] = value.detach().cpu().clone()
    with contextlib.suppress(Exception):  # it holds such a thing as a lock, a file or a generator
        twin = copy.deepcopy(module, memo)
        # Functions are not copied, so a lambda that mentions `self` would still mean the original.
        reached = (each for each in hidden_state.reach_of(twin).visited if not isinstance(each, torch.Tensor | tuple))
        reached = (each.hooks_dict_ref() if isinstance(each, RemovableHandle) else each for each in reached)
        if not any(id(each) in memo for each in reached):
            return twin
    return module


class WeightView(NamedTuple):
    """A plain attribute that shares a parameter's memory, and so follows it as it is trained."""

    name: str
    base: str
    layout: tuple[Any, Any, int]  # as `as_strided` takes it
    has_gradient: bool

    def rebuild(self, module: Any) -> None:
        owner, _, attribute = self.name.rpartition(".")
        view = module.get_parameter(self.base).as_strided(*self.layout)
        vars(module.get_submodule(owner))[attribute] = view if self.has_gradient else view.detach()


def weight_views(module: Any) -> Iterator[WeightView]:
    parameters = dict(module.named_parameters())
    plain = {
        f"{prefix}.{name}".lstrip("."): value
        for prefix, owner in module.named_modules()
        for name, value in vars(owner).items()
        if isinstance(value, torch.Tensor)
    }
    for (name, view), (other, base) in overlapping((plain | parameters).items()):
        if name in plain and other in parameters and base.is_contiguous() and view.dtype == base.dtype:
            (first, end), (base_first, base_end) = span(view), span(base)
            if base_first <= first and end <= base_end:
                start = view.storage_offset() - base.storage_offset()
                yield WeightView(name, other, (view.shape, view.stride(), start), view.grad_fn is not None)
