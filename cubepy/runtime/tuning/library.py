"""Tuning for the library's ops, whose arrays have no values yet when they are planned."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from cubepy.dsl.classes import is_named_tuple
from cubepy.dsl.types import from_storage, storage_dtype
from cubepy.errors import OutOfMemoryError
from cubepy.runtime.arrays import Dense
from cubepy.runtime.queue import Queue
from cubepy.runtime.stream import Destination
from cubepy.runtime.tuning.session import current_budget
from cubepy.runtime.tuning.trials import Autotuner, Outputs, random_buffer, stored_choice

C = TypeVar("C")


def choose(
    queue: Destination, name: str, key: object, candidates: Sequence[C], trial: Callable[..., Any], *operands: Any
) -> C:
    """The candidate that won for `name` and `key`, or else the first. Both it and the key are stored as their `repr`.

    When tuning, `trial(candidate, *operands)` launches one. It is given scratch operands: each `Dense` within them,
    at any depth of tuples, becomes a real array of random numbers. It must reach no other
    array. What it leaves in those, and in any that it returns, must match what the first candidate does.
    """
    if len(candidates) == 1:
        return candidates[0]
    problem, budget = f"{name} {key!r}", current_budget()
    with queue.lock:
        chosen, is_final = stored_choice(queue, problem, candidates)
        if (
            not is_final
            and budget is not None
            and budget.seconds_left
            and isinstance(queue, Queue)
            and not queue.runs_numpy
        ):
            with contextlib.suppress(OutOfMemoryError):
                winner = Autotuner(queue, problem, problem, candidates, _Scratch(queue, trial, operands)).run(budget)
                chosen = chosen if winner is None else winner
    return candidates[0] if chosen is None else chosen


def _replaced(value: Any, replace: Callable[[Dense], Dense]) -> Any:
    if not isinstance(value, tuple):
        return replace(value) if isinstance(value, Dense) else value
    items = [_replaced(item, replace) for item in value]
    return type(value)(*items) if is_named_tuple(type(value)) else tuple(items)


def _arrays_in(value: Any) -> list[Dense]:
    if isinstance(value, tuple):
        return [array for item in value for array in _arrays_in(item)]
    return [value] if isinstance(value, Dense) else []


class _Scratch:
    def __init__(self, queue: Queue, trial: Callable[..., Any], operands: tuple[Any, ...]) -> None:
        self._queue, self._trial, self._operands = queue, trial, operands

    @functools.cached_property
    def _originals(self) -> dict[Any, Any]:
        """A real buffer for each of the operands', as long as the longest array that lies in it."""
        generator = np.random.default_rng(0)
        by_length = sorted(_arrays_in(self._operands), key=lambda array: np.prod(array.shape) * array.dtype.size)
        return {
            buffer: random_buffer(self._queue, generator, a.dtype, a.shape)
            for buffer, a in {array.buffer: array for array in by_length}.items()
        }

    def __call__(self, candidate: Any) -> Callable[[], Outputs]:
        queue = self._queue
        buffers = {buffer: queue.duplicate(original) for buffer, original in self._originals.items()}
        operands = _replaced(self._operands, lambda a: Dense(queue, buffers[a.buffer], a.dtype, a.shape))
        return functools.partial(self._read, _arrays_in((operands, self._trial(candidate, *operands))))

    def _read(self, arrays: list[Dense]) -> Outputs:
        stored = [np.empty(array.shape, storage_dtype(array.dtype)) for array in arrays]
        self._queue.finish([(array.buffer, values) for array, values in zip(arrays, stored, strict=True)])
        return [(from_storage(values, array.dtype), array.dtype) for array, values in zip(arrays, stored, strict=True)]
