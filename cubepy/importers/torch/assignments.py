"""Follows what `torch.export` drops: assignments to buffers and to `.data`, freezing, and hooks on gradients."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

from cubepy.errors import UnsupportedTorchError
from cubepy.importers.torch import hidden_state, marks, stand_ins, tripwires

_TRACKING = torch.Tensor.requires_grad.__get__, torch.Tensor.grad_fn.__get__, torch.Tensor.is_leaf.__get__
_FREEZING = torch.Tensor.requires_grad_, torch.Tensor.requires_grad.__set__


class _GradFn:
    """Stands for a tensor's `grad_fn`, to see the hooks that it gets."""

    def __init__(self, tensor: Any) -> None:
        self._own = tensor.grad_fn
        self.register_hook = self.register_prehook = functools.partial(marks.hook, tensor)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._own, name)


def _buffers(module: Any) -> list[tuple[dict[str, Any], str, Any]]:
    return [(each._buffers, name, x) for each in module.modules() for name, x in each._buffers.items() if x is not None]


def _fits(old: Any, new: Any) -> bool:
    return bool(old.dtype == new.dtype and old.ndim == new.ndim and old.shape == new.shape)


class Assignments(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Active during one call. An assignment leaves the old memory as it is, so it becomes a write only at the end."""

    def __init__(self, module: Any, inputs: Sequence[Any] = (), frozen: Sequence[Any] = ()) -> None:
        super().__init__()
        self._module, self._buffers = module, _buffers(module)
        held = hidden_state.attributes(module) | {"an input": list(inputs)}
        self._names = {id(x): name for name, own in held.items() for x in own if isinstance(x, torch.Tensor)}
        self.asks_for_tracking = False  # whether the model looked at which tensors need gradients
        self.data: dict[int, tuple[Any, Any]] = {}  # by its id, a tensor and what now stands for it
        self._frozen = set(map(id, frozen))  # the parameters that the model itself has frozen

    def _current(self, value: Any) -> Any:
        current = self.data[id(value)][1] if id(value) in self.data else value
        return current.detach() if id(value) in self._frozen else current

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():
            return func(*args, **kwargs)
        if func == torch.Tensor.data.__set__:
            return self._set_data(*args)
        if func in _FREEZING and isinstance(args[0], torch.nn.Parameter):
            result = func(*args, **kwargs)
            (self._frozen.discard if args[0].requires_grad else self._frozen.add)(id(args[0]))
            return result
        if kwargs.get("generator") is not None:
            raise tripwires.seeding_refusal()
        if self.data or self._frozen:
            args, kwargs = pytree.tree_map(self._current, (args, kwargs))
        if func == torch.Tensor.data.__get__:
            return args[0].detach()
        self.asks_for_tracking |= func in _TRACKING
        if func == torch.Tensor.grad_fn.__get__:
            return args[0].grad_fn and _GradFn(args[0])
        if func in (torch.Tensor.register_hook, torch.Tensor.register_post_accumulate_grad_hook):
            return marks.hook(args[0])
        return stand_ins.call(func, args, kwargs)

    def _set_data(self, tensor: Any, value: Any) -> None:
        if not _fits(tensor, value):
            raise UnsupportedTorchError(
                f"the model gives the `.data` of `{self._names.get(id(tensor), 'a tensor')}` another shape or dtype, "
                "which a graph cannot follow. Use a new variable for that value."
            )
        self.data[id(tensor)] = tensor, marks.with_history(self._current(value).detach(), self._current(tensor))

    def finish(self, outputs: list[Any]) -> list[Any]:
        """Makes the writes, and gives the outputs as they were before those.

        A buffer that a write cannot stand for stays assigned, and so counts as hidden state.
        """
        writes = {key: pair for key, pair in self.data.items() if key in self._names}
        before, after = (Counter(id(x) for *_, x in each) for each in (self._buffers, _buffers(self._module)))
        for owner, name, old in self._buffers:
            new = owner.get(name)
            if new is not None and new is not old and before[id(old)] == after[id(new)] == 1 and _fits(old, new):
                writes[id(old)], owner[name] = (old, self._current(new)), old
        outputs = list(map(self._current, outputs))
        if writes:
            outputs = [x.clone() if isinstance(x, torch.Tensor) else x for x in outputs]
            for target, value in [(old, new.detach().clone()) for old, new in writes.values()]:
                target.detach().copy_(value)
        return outputs
