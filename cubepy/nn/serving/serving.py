"""`nn.Serving`."""

from __future__ import annotations

import bisect
import math
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, Self

from cubepy.dsl.types import HostArray
from cubepy.errors import ArgumentError, DTypeError, ServingError
from cubepy.nn.arguments import as_count, as_seconds
from cubepy.nn.foreign import imported
from cubepy.nn.serving.arrays import BatchKey, as_arguments, as_inputs
from cubepy.nn.serving.axes import doubling
from cubepy.nn.serving.declarations import axes_of, batch_sizes_of
from cubepy.nn.serving.queue import BatchQueue
from cubepy.nn.serving.requests import AsyncRequest, BlockingRequest, FutureRequest, Request
from cubepy.nn.serving.runners import runner_for
from cubepy.nn.serving.statistics import Statistics
from cubepy.nn.serving.worker import Worker
from cubepy.nn.serving.worker_pool import WorkerPool
from cubepy.runtime.device import Device, device

DEFAULT_BATCH_SIZE = 32
_LONGEST_WAIT = 0.1 if sys.platform == "win32" else -1  # there, Ctrl-C does not end a wait for a lock


def _sizes(batch_size: int | None, pad_to: Iterable[int] | None, possible: Sequence[int] | None) -> Sequence[int]:
    """The numbers of rows with which the model is called, rising."""
    largest = None if batch_size is None else as_count("batch_size", batch_size)
    if pad_to is not None:
        if not isinstance(pad_to, Iterable) or not (sizes := sorted({as_count("each of pad_to", n) for n in pad_to})):
            raise ArgumentError(f"pad_to takes a list of batch sizes, not {pad_to!r}")
        if largest not in (None, sizes[-1]):
            raise ArgumentError(f"the largest of pad_to must be batch_size, which is {largest}, not {sizes[-1]}")
    elif possible is None:
        return doubling(range(1, (largest or DEFAULT_BATCH_SIZE) + 1))
    elif within := possible[bisect.bisect(possible, 0) : bisect.bisect(possible, largest or possible[-1])]:
        return within
    else:
        sizes = [largest or 0]
    if possible is not None and (missing := [size for size in sizes if size not in possible]):
        listed = [*possible[:2], "…", possible[-1]] if isinstance(possible, range) and possible[3:] else possible
        raise ArgumentError(f"the model takes batches of {', '.join(map(str, listed))} rows, not of {missing[0]}")
    return sizes


class Serving:
    """Joins many callers' rows into batches for `model`, and gives each caller its own rows of the result.

    `model` is a compiled model, a module, a loaded bundle, or any callable on NumPy batches. A request waits at most
    `batch_timeout_ms` for more rows, and is refused if `max_queue` are waiting. Batches have up to `batch_size` rows,
    by default 32, and are padded to a power of two or to one of `pad_to`. Each of `devices` gets a worker. `before`
    turns a request's arguments into the model's, and `after` turns its rows of the result into its answer.

    `dynamic_shapes` names the axes that vary, as for `cb.jit`; a bundle has its own. Given the `padding` value of each
    input, by name, requests that differ along those axes share a batch, and each answer is trimmed to its own shape.
    """

    def __init__(
        self,
        model: Any,
        batch_size: int | None = None,
        batch_timeout_ms: float = 2.0,
        *,
        max_queue: int = 4096,
        pad_to: Iterable[int] | None = None,
        dynamic_shapes: Any = None,
        padding: Mapping[str, Any] | None = None,
        devices: Sequence[Device | str] | None = None,
        before: Callable[..., Any] | None = None,
        after: Callable[[Any], Any] | None = None,
        jit: bool = True,
    ) -> None:
        batch_timeout, limit = as_seconds("batch_timeout_ms", batch_timeout_ms), as_count("max_queue", max_queue)
        if math.isinf(batch_timeout):
            raise ArgumentError("batch_timeout_ms must be finite, or a lone request would wait for ever")
        for name, hook in (("before", before), ("after", after)):
            if hook is not None and not callable(hook):
                raise DTypeError(f"`{name}` takes a function, not a {type(hook).__name__}")
        if devices is not None and not (isinstance(devices, list | tuple) and devices):
            raise ArgumentError(f'devices takes a list such as ["vulkan:0", "vulkan:1"], not {devices!r}')
        self._devices = tuple(map(device, devices or [None]))
        models = [imported(model, each) for each in self._devices]
        self._axes = axes = axes_of(models[0], dynamic_shapes, padding)
        possible = axes.rows.sizes if axes.rows else batch_sizes_of(models[0])
        self._sizes = _sizes(batch_size, pad_to, possible)
        if isinstance(sizes := self._sizes, range) and not axes.rows:  # each size would need a plan
            self._sizes = doubling(sizes[: max(bisect.bisect(sizes, batch_size or DEFAULT_BATCH_SIZE), 1)])
        runners = [runner_for(*pair, bool(jit), axes) for pair in zip(models, self._devices, strict=True)]
        self._before = before
        self._queue = BatchQueue(self._sizes[-1], batch_timeout, limit)
        self._pool = WorkerPool(self._queue, [Worker(self._queue, each, self._sizes, axes, after) for each in runners])
        weakref.finalize(self, self._queue.close)

    @property
    def batch_size(self) -> int:
        """The most rows in a batch."""
        return self._sizes[-1]

    def _inputs(self, positional: Sequence[Any], named: Mapping[str, Any]) -> tuple[BatchKey, list[HostArray]]:
        if self._before is not None:
            positional, named = as_arguments(self._before(*positional, **named))
        return as_inputs(positional, named)

    def _put(self, request: Request, inputs: Sequence[Any], named: Mapping[str, Any], timeout_ms: float | None) -> None:
        timeout = None if timeout_ms is None else as_seconds("timeout_ms", timeout_ms)
        key, arrays = self._inputs(inputs, named)
        key, request.extent = self._axes.place(key)
        self._queue.put(request, key, arrays, timeout)
        if timeout is not None:
            self._pool.deadlines.watch(request, timeout)

    def _require_other_thread(self) -> None:
        if threading.get_ident() in self._pool.idents:
            raise ServingError("a model, hook or callback would wait for ever on its own Serving. Use submit().")

    def run(self, /, *inputs: Any, timeout_ms: float | None = None, **named: Any) -> Any:
        """The model's result for these rows. After `timeout_ms` it raises `DeadlineError`."""
        self._require_other_thread()
        request = BlockingRequest()
        self._put(request, inputs, named, timeout_ms)
        try:
            while not request.lock.acquire(True, _LONGEST_WAIT):
                pass
        except BaseException:
            self._queue.withdraw(request)
            raise
        return request.outcome()

    def submit(self, /, *inputs: Any, timeout_ms: float | None = None, **named: Any) -> Future[Any]:
        """Like `run`, without waiting. The inputs are copied. The future can be cancelled until its batch starts."""
        request = FutureRequest(self._queue.withdraw)
        self._put(request, inputs, named, timeout_ms)
        return request

    async def run_async(self, /, *inputs: Any, timeout_ms: float | None = None, **named: Any) -> Any:
        """Like `run`, for asyncio. Cancelling the task withdraws the request."""
        import asyncio  # here, since it is slow to import

        request = AsyncRequest(asyncio.get_running_loop())
        self._put(request, inputs, named, timeout_ms)
        try:
            await request.settled
        except BaseException:
            self._queue.withdraw(request)
            raise
        return request.outcome()

    def warm_up(self, /, *inputs: Any, **named: Any) -> None:
        """Run an example request at every batch size and across all dims, so that callers wait for no compiler."""
        self._require_other_thread()
        key, arrays = self._inputs(inputs, named)
        self._axes.place(key)
        self._pool.warm_up(key, arrays)

    def statistics(self) -> Statistics:
        """The counts of requests and batches so far, and the latest latencies."""
        return self._queue.statistics()

    def _device_failure(self) -> str | None:
        """Why a device will never answer again, for health checks."""
        queues = (each._queue for each in self._devices)
        return next((f"{queue.label} cannot be used: {queue._failure}" for queue in queues if queue._failure), None)

    def close(self) -> None:
        """Refuse new requests, and wait until those that were accepted are answered."""
        self._pool.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        import asyncio

        await asyncio.to_thread(self.close)
