"""An accepted request, and the three ways in which its caller waits: blocked, through a future, or in asyncio."""

from __future__ import annotations

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # it is slow to import
    import asyncio

    from cubepy.nn.serving.axes import Extent


class Request:
    """Whoever settles it, under the queue's lock, is the only one to wake its caller."""

    # Defaults on the class keep a request cheap to make.
    loop: asyncio.AbstractEventLoop | None = None
    is_settled = has_started = False
    parts: dict[int, Any] | None = None  # if it was split: the outputs so far, by first row
    rows = 0
    extent: Extent | None = None  # if it may be padded
    value: Any = None
    error: BaseException | None = None

    def __init__(self) -> None:
        self.arrived = time.perf_counter()

    def wake(self) -> None:
        raise NotImplementedError

    def outcome(self) -> Any:
        """Returns or raises it, once: the request lets go of it, since a deadline may keep the request for long."""
        value, self.value = self.value, None
        if self.error is None:
            return value
        try:
            raise self.error
        finally:
            self.error = None


class BlockingRequest(Request):
    """A bare lock, which costs a fraction of a future."""

    def __init__(self) -> None:
        self.arrived = time.perf_counter()
        self.lock = threading.Lock()
        self.lock.acquire()

    def wake(self) -> None:
        self.lock.release()


class FutureRequest(Request, Future[Any]):
    def __init__(self, withdraw: Callable[[Request], bool]) -> None:
        Request.__init__(self)
        Future.__init__(self)
        self._withdraw = withdraw

    def running(self) -> bool:
        return self.has_started and not self.done()

    def cancel(self) -> bool:
        if not self.has_started and self._withdraw(self):
            Future.cancel(self)
            self.set_running_or_notify_cancel()  # or `concurrent.futures.wait` would not hear of it
        return self.cancelled()

    def wake(self) -> None:
        try:
            self.set_result(self.outcome()) if self.error is None else self.set_exception(self.error)
        except BaseException:  # a future lets SystemExit out of a callback, which would end the worker
            logging.getLogger("cubepy.serving").exception("a future's callback failed")


class AsyncRequest(Request):
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.arrived = time.perf_counter()
        self.loop = loop
        self.settled: asyncio.Future[None] = loop.create_future()

    def wake(self) -> None:
        if not self.settled.done():
            self.settled.set_result(None)


def wake_callers(requests: Iterable[Request]) -> None:
    """Each event loop is disturbed once, however many of its tasks wait."""
    by_loop: dict[asyncio.AbstractEventLoop, list[Request]] = {}
    for request in requests:
        if request.loop is None:
            request.wake()
        else:
            by_loop.setdefault(request.loop, []).append(request)
    for loop, waiting in by_loop.items():
        with contextlib.suppress(RuntimeError):  # it has closed
            loop.call_soon_threadsafe(_wake_each, waiting)


def _wake_each(requests: list[Request]) -> None:
    for request in requests:
        request.wake()
