"""Intercepts `torch.autograd.Function.apply`, for which PyTorch has no hook, even where it was bound beforehand."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction, _SingleLevelFunction

# Given the `Function`, what goes on as PyTorch would, and the call's arguments and keywords.
Handler = Callable[[Any, Callable[[], Any], tuple[Any, ...], dict[str, Any]], Any]


@contextlib.contextmanager
def intercepted(handler: Handler) -> Iterator[None]:
    """For this block and thread."""
    thread = threading.get_ident()

    def apply(function: Any, /, *args: Any, **kwargs: Any) -> Any:
        proceed = functools.partial(super(_SingleLevelFunction, function).apply, *args, **kwargs)
        return handler(function, proceed, args, kwargs) if threading.get_ident() == thread else proceed()

    def start(context: Any) -> None:
        if threading.get_ident() == thread and torch.is_grad_enabled():
            _divert_forward(context._forward_cls, handler, undo)

    with contextlib.ExitStack() as undo:
        if isinstance(vars(torch.autograd.Function).get("apply"), classmethod):  # which calls its base class's
            _replace(_SingleLevelFunction, "apply", classmethod(apply), undo)
        else:  # From PyTorch 2.14 it is all C++, which makes a context and then looks up `forward`.
            _replace(BackwardCFunction, "__init__", start, undo)
        yield


def _replace(owner: type, name: str, value: Any, undo: contextlib.ExitStack[Any]) -> None:
    if name in vars(owner):
        undo.callback(setattr, owner, name, vars(owner)[name])
    else:
        undo.callback(delattr, owner, name)
    setattr(owner, name, value)


def _set_grad_untraced(is_enabled: bool) -> None:
    with torch._C.DisableTorchFunction():
        torch._C._set_grad_enabled(is_enabled)


def _divert_forward(function: Any, handler: Handler, undo: contextlib.ExitStack[Any]) -> None:
    """For one call."""
    own, thread, diversion = function.forward, threading.get_ident(), undo.enter_context(contextlib.ExitStack())
    takes_context = function.setup_context is _SingleLevelFunction.setup_context

    @functools.wraps(own)
    def forward(*args: Any, **kwargs: Any) -> Any:
        def proceed() -> Any:
            _set_grad_untraced(False)
            return own(*args, **kwargs)

        if threading.get_ident() != thread:
            return own(*args, **kwargs)
        diversion.close()
        _set_grad_untraced(True)
        try:
            return handler(function, proceed, args[takes_context:], kwargs)
        finally:
            _set_grad_untraced(False)

    _replace(function, "forward", staticmethod(forward), diversion)
