"""Holds Ctrl-C back during something that must not be left half done."""

from __future__ import annotations

import functools
import importlib
import threading
from collections.abc import Callable
from typing import Any, Self, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])

_signal = importlib.import_module("_signal")  # `signal` adds microseconds to each call, to make enums


class HeldInterrupt:
    """Ctrl-C within this block is delivered at its end, unless it has been taken."""

    __slots__ = ("_arrived", "_handler", "_yields_to_second")

    def __init__(self, yields_to_second: bool = False) -> None:
        self._yields_to_second = yields_to_second
        self._arrived: Callable[[], Any] | None = None

    def __enter__(self) -> Self:
        handler = _signal.getsignal(_signal.SIGINT)
        self._handler = handler if callable(handler) and threading.current_thread() is threading.main_thread() else None
        if self._handler is not None:
            _signal.signal(_signal.SIGINT, self._hold)
        return self

    def _hold(self, *details: Any) -> None:
        assert self._handler is not None
        self._arrived = functools.partial(self._handler, *details)
        if self._yields_to_second:
            _signal.signal(_signal.SIGINT, self._handler)

    def take(self) -> Callable[[], Any] | None:
        """None, or once, a function that delivers it."""
        arrived, self._arrived = self._arrived, None
        return arrived

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if self._handler is not None:
            _signal.signal(_signal.SIGINT, self._handler)
            if self._arrived is not None and kind is not KeyboardInterrupt:
                self._arrived()


def uninterrupted(method: F) -> F:
    """For quick methods that never wait for the GPU."""

    @functools.wraps(method)
    def call(*args: Any) -> Any:
        with HeldInterrupt():
            return method(*args)

    return cast(F, call)


def irreversible(method: F) -> F:
    """As `uninterrupted`, for a driver's method that loses queued work if it fails."""

    @functools.wraps(method)
    def call(driver: Any) -> Any:
        with HeldInterrupt():
            try:
                return method(driver)
            except BaseException:
                driver.has_lost_work = True
                raise

    return cast(F, call)
