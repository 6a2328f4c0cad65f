"""Refuses a model that keeps state between calls, in which one caller's rows would change another's answer."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from cubepy.errors import ArgumentError
from cubepy.nn.module import Module
from cubepy.tensors.handle import active_mode
from cubepy.tensors.jit.functionalization import FunctionalMode, write_setting

_WATCHED_CALLS = 2  # since the first may only make the state


def _state_error(evidence: str) -> ArgumentError:
    return ArgumentError(
        f"a model with state cannot be served, since all callers would share that state, and this one {evidence}. "
        "Make the state an input and an output."
    )


def require_stateless(bundle: Any) -> None:
    if bundle.has_state:
        raise _state_error("is a bundle that keeps tensors between calls")


def refuse_writing_plan() -> None:
    raise _state_error("writes a tensor that it keeps")


def _require_no_writes(module: Module, mode: FunctionalMode) -> None:
    for handle, before, now in mode.reached.values():
        if now._own_node is not before.node:
            name = next((f"`{name}`" for name, item in module._walk() if item is handle), "a tensor that it keeps")
            raise _state_error(f"writes {name}")


def without_state(module: Module, names: Sequence[str]) -> Callable[..., Any]:
    """`module` as a function with these parameters. If it writes a tensor that it keeps, it raises, and none changes.

    Every trace is watched for that, and so are the first plain calls.
    """
    watched = 0

    def forward(*inputs: Any, **named: Any) -> Any:
        nonlocal watched
        if (mode := active_mode.get()) is not None:
            result = module(*inputs, **named)
            _require_no_writes(module, mode)
            return result
        if watched == _WATCHED_CALLS:
            return module(*inputs, **named)
        with (mode := FunctionalMode()).active():  # it may write the copies
            result = module(*(x.copy() for x in inputs), **{name: x.copy() for name, x in named.items()})
        _require_no_writes(module, mode)
        for key, (write, value) in mode.settings_written.items():
            write_setting(key, write, value)
        watched += 1
        return result

    forward.input_names = names  # type: ignore[attr-defined]
    return forward
