"""Functions that run before and after a module's `forward`."""

from __future__ import annotations

import contextlib
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

from cubepy.errors import DTypeError


@dataclass(frozen=True, eq=False)
class Hook:
    """Not a tuple, or a function that is a module would count as a child of the one that it hooks."""

    function: Callable[..., Any]
    is_before: bool
    with_kwargs: bool
    always_call: bool = False

    def before(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        changed = self.function(module, args, kwargs) if self.with_kwargs else self.function(module, args)
        if changed is None:
            return args, kwargs
        if not self.with_kwargs:
            return changed if isinstance(changed, tuple) else (changed,), kwargs
        if not isinstance(changed, tuple) or len(changed) != 2:
            raise DTypeError(f"a pre-hook with_kwargs returns None or (args, kwargs), not a {type(changed).__name__}")
        return changed

    def after(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> Any:
        changed = self.function(module, args, *[kwargs] * self.with_kwargs, output)
        return output if changed is None else changed


class RemovableHandle:
    """`remove()` takes the hook off its module, and so does the end of a `with` block."""

    def __init__(self, module: Any, hook: Hook) -> None:
        self._module, self._hook = weakref.ref(module), hook

    def remove(self) -> None:
        if (module := self._module()) is not None:
            module._hooks = tuple(hook for hook in module._hooks if hook is not self._hook)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()


def add(module: Any, hook: Hook, prepend: bool) -> RemovableHandle:
    """By assignment, which is what the guards of a plan notice."""
    if not callable(hook.function):
        raise DTypeError(f"a hook is a function, not a {type(hook.function).__name__}")
    module._hooks = (hook, *module._hooks) if prepend else (*module._hooks, hook)
    return RemovableHandle(module, hook)


@contextlib.contextmanager
def _as_warning() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        warnings.warn(f"a hook with always_call raised {error!r} while another error was on its way", stacklevel=2)


def call(module: Any, hooks: Sequence[Hook], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    output, called = None, []
    try:
        for hook in hooks:
            if hook.is_before:
                args, kwargs = hook.before(module, args, kwargs)
        output = module.forward(*args, **kwargs)
        for hook in module._hooks:  # which a pre-hook may have changed
            if not hook.is_before:
                called.append(hook)
                output = hook.after(module, args, kwargs, output)
    except Exception:
        for hook in module._hooks:
            if hook.always_call and hook not in called:
                with _as_warning():
                    output = hook.after(module, args, kwargs, output)
        raise
    return output
