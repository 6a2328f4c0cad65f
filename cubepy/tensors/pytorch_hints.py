"""Attributes that PyTorch has and cubepy lacks. Asking for one says what to write instead."""

from __future__ import annotations

from typing import Any, NoReturn


class _Absent:
    """Unlike `__getattr__`, this does not slow the lookup of every other attribute."""

    def __init__(self, name: str, advice: str) -> None:
        self._name, self._advice = name, advice

    def __get__(self, instance: Any, owner: type) -> NoReturn:
        raise AttributeError(f"{owner.__name__!r} object has no attribute {self._name!r}. {self._advice}")


NO_STORED_GRADIENTS = (
    "Gradients are a value, and nothing accumulates: write `grads = loss.backward()`, "
    "then `optimizer.step(grads)` or `grads[parameter]`."
)


def redirect(cls: type, **advice: str) -> None:
    for name, text in advice.items():
        setattr(cls, name, _Absent(name, text))
