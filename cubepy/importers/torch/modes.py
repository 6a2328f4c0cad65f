"""Puts a module in train or eval mode, with all that its own `train` and `eval` do besides."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from cubepy.errors import UnsupportedTorchError
from cubepy.importers.torch import hidden_state
from cubepy.importers.torch.assignments import Assignments

Modes = tuple[bool, ...]  # of each submodule


@contextlib.contextmanager
def keeping_requires_grad(module: Any) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        for x in module.parameters():
            undo.callback(x.requires_grad_, x.requires_grad)
        yield


class ModeSwitch:
    def __init__(self, module: Any) -> None:
        self._module, self._imported = module, self._flags(module)
        self._after = {mode: (mode,) * len(self._imported) for mode in (False, True)}
        self._may_refresh = False
        if overriding := [each for each in module.modules() if _overrides(each)]:
            for mode in self._after:
                with contextlib.suppress(Exception), self._rehearsing():  # a trace that needs it says what is wrong
                    _switch(module, mode)
                    self._after[mode] = self._flags(module)
            if not self._imported[0] and any(map(hidden_state.holds_plain_floats, overriding)):
                with contextlib.suppress(Exception), self._rehearsing(), self._keeping_weights():
                    _switch(module, True)
                    _switch(module, False)
                    self._may_refresh = True

    @staticmethod
    def _flags(module: Any) -> Modes:
        return tuple(each.training for each in module.modules())

    def after(self, mode: bool) -> Modes:
        """What the model's own `train` or `eval` leaves, which may keep a part of it in the other mode."""
        return self._after[mode]

    def set(self, modes: Modes) -> None:
        """Within the trace, since a model's own `train` may compute something from its weights."""
        parts = list(self._module.modules())
        for each, mode in zip(parts, self._imported, strict=True):
            each.training = mode  # one that could not be copied may have been switched since
        with self._keeping_weights():
            # What it cached for eval mode is of the weights as they were imported, and is dropped by `train`.
            if is_refreshed := self._may_refresh and not modes[0]:
                _switch(self._module, True)
            if is_refreshed or modes[0] != self._imported[0] or self._imported != modes == self._after[modes[0]]:
                _switch(self._module, modes[0])
            for each, mode in zip(parts, modes, strict=True):
                if each.training != mode:
                    each.train(mode)
                    each.training = mode

    @contextlib.contextmanager
    def _rehearsing(self) -> Iterator[None]:
        """Nothing that the block does lasts."""
        module = self._module
        with (
            hidden_state.restoring(module, hidden_state.surroundings(module)),
            keeping_requires_grad(module),
            FakeTensorMode(allow_non_fake_inputs=True),
            Assignments(module),
        ):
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


def _overrides(module: Any) -> bool:
    plain = torch.nn.Module
    return any(
        getattr(getattr(module, name), "__func__", None) is not getattr(plain, name) for name in ("train", "eval")
    )


def _switch(module: Any, mode: bool) -> None:
    module.train() if mode else module.eval()


def _weights(module: Any) -> dict[str, tuple[Any, ...]]:
    named = *module.named_parameters(), *module.named_buffers()
    return {name: (id(x), x._version, x.requires_grad) for name, x in named}
