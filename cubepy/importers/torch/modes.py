"""Puts a module in train or eval mode, with all that its own `train` and `eval` do besides."""

from __future__ import annotations

import contextlib
import inspect
import itertools
from collections.abc import Iterator
from types import MethodType
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from cubepy.errors import UnsupportedTorchError
from cubepy.importers.torch import hidden_state
from cubepy.importers.torch.assignments import Assignments

Modes = tuple[bool, ...]  # of each submodule

_NAMES_OF_MODES = "mode", "train", "training", "is_train", "is_training", "flag", "args"


class ModeSwitch:
    def __init__(self, module: Any) -> None:
        self._module, self._imported = module, _flags(module)
        self._overriding = [each for each in module.modules() if _overrides(each, "train") or _overrides(each, "eval")]
        self._after: dict[bool, Modes] = {}
        self._may_refresh = False
        if not self._imported[0] and any(map(hidden_state.holds_plain_floats, self._overriding)):
            with contextlib.suppress(Exception), self._rehearsing():  # then it is traced as it is
                with self._keeping_weights():
                    self._switch(True)
                    self._switch(False)
                self._may_refresh = True

    def after(self, mode: bool) -> Modes:
        """What the model's own `train` or `eval` leaves, which may keep a part of it in the other mode."""
        if mode not in self._after:
            self._after[mode] = (mode,) * len(self._imported)
            if self._overriding:
                with contextlib.suppress(Exception), self._rehearsing():  # a trace that needs it says what is wrong
                    self._switch(mode)
                    self._after[mode] = _flags(self._module)
        return self._after[mode]

    def set(self, modes: Modes) -> None:
        """Within the trace, since a model's own `train` may compute something from its weights."""
        parts = self._prepared()
        with self._keeping_weights():
            # What it cached for eval mode is of the weights as they were imported, and is dropped by `train`.
            if is_refreshed := self._may_refresh and not modes[0]:
                self._switch(True)
            if is_refreshed or modes[0] != self._imported[0] or self._imported != modes == self._after.get(modes[0]):
                self._switch(modes[0])
            for each, mode in zip(parts, modes, strict=True):
                if each.training != mode:
                    each.train(mode)
                    each.training = mode

    def _prepared(self) -> list[Any]:
        """Its parts, in the modes in which they were imported. The caller restores their attributes."""
        for each, name in itertools.product(self._overriding, ("train", "eval")):
            if not _is_a_switch(each, name):
                vars(each)[name] = MethodType(getattr(torch.nn.Module, name), each)
        for each, mode in zip(parts := list(self._module.modules()), self._imported, strict=True):
            each.training = mode  # one that could not be copied may have been switched since
        return parts

    def _switch(self, mode: bool) -> None:
        self._module.train(True) if mode else self._module.eval()

    @contextlib.contextmanager
    def _rehearsing(self) -> Iterator[None]:
        """Nothing that the block does lasts."""
        module, fake = self._module, FakeTensorMode(allow_non_fake_inputs=True)
        with hidden_state.restoring(module, hidden_state.surroundings(module)):
            for held in (held for each in self._prepared() for held in (each._parameters, each._buffers)):
                held.update({name: fake.from_tensor(x) for name, x in held.items() if x is not None})
            with fake, Assignments(module):
                yield

    @contextlib.contextmanager
    def _keeping_weights(self) -> Iterator[None]:
        """To freeze one is no change, since a trace can follow that."""
        before = _weights(self._module)
        with Assignments(self._module) as assignments:
            yield
        after = _weights(self._module)
        for name in before | after:
            old, new = before.get(name, ()), after.get(name, ())
            if old[:2] != new[:2] or new[2] > old[2] or old[0] in assignments.data:
                raise UnsupportedTorchError(
                    f"the model's own train() changes `{name}`, so it can run only in the mode in which it was "
                    "imported. Call .eval() or .train() on the PyTorch module first. Exporting, quantizing and "
                    "serving need .eval()."
                )


def _flags(module: Any) -> Modes:
    return tuple(each.training for each in module.modules())


def _overrides(module: Any, name: str) -> bool:
    return getattr(getattr(module, name), "__func__", None) is not getattr(torch.nn.Module, name)


def _is_a_switch(module: Any, name: str) -> bool:
    """An agent's `train(self, batch)` is another thing, which only has the name."""
    parameters = inspect.signature(getattr(module, name)).parameters.values()
    if name == "eval":
        return all(each.default is not each.empty or each.name in ("args", "kwargs") for each in parameters)
    first = next(iter(parameters), None)
    return first is not None and (
        isinstance(first.default, bool) or first.name in _NAMES_OF_MODES or first.annotation in (bool, "bool")
    )


def _weights(module: Any) -> dict[str, tuple[Any, ...]]:
    named = *module.named_parameters(), *module.named_buffers()
    return {name: (id(x), x._version, x.requires_grad) for name, x in named}
