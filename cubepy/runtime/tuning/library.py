"""Tuning for the library's ops, whose arrays have no values yet when they are planned."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np

from cubepy.backends.driver import Limits
from cubepy.backends.hardware import lacks_measured_defaults
from cubepy.dsl.classes import is_named_tuple
from cubepy.dsl.types import BF16, ScalarType, from_storage, storage_dtype
from cubepy.errors import CubeError, OutOfMemoryError
from cubepy.runtime.arrays import Dense
from cubepy.runtime.queue import Queue
from cubepy.runtime.replay.capture import Capture, capturing, untraced
from cubepy.runtime.stream import Destination
from cubepy.runtime.tuning import results
from cubepy.runtime.tuning.session import Budget, current_budget
from cubepy.runtime.tuning.trials import Autotuner, Outputs, random_buffer, show, stored_choice

C = TypeVar("C")

DEFAULT_SECONDS = 10.0  # for each plan
# Unasked, nothing is tuned that is too small to matter, or so large that its trials would use up the time.
_FEWEST_FLOPS, _MOST_FLOPS, _MOST_ELEMENTS = 1 << 23, 1 << 36, 1 << 24
_SMALLEST_SHARE = 1 / 500
_SHORT_LIST = 3  # a shorter one is filled with runners-up. Each candidate costs a compilation.
# The vendor, cores, bandwidth and registers of what a GPU may be like in truth, whatever its hardware record says.
_GUESSES = (("NVIDIA", 128, 3000, 255), ("NVIDIA", 32, 500, 255), ("", 8, 50, 64))


@dataclass
class _Untuned:
    """A problem that a plan has met."""

    candidates: Sequence[Any]
    shortlisted: int  # how many of them, from the first
    trial: Callable[..., Any]
    operands: tuple[Any, ...]
    flops: int = 0  # of all its launches


_default_budget: contextvars.ContextVar[Budget | None] = contextvars.ContextVar("cubepy_budget", default=None)
_untuned: contextvars.ContextVar[dict[str, _Untuned] | None] = contextvars.ContextVar("cubepy_untuned", default=None)


def choose(
    queue: Destination,
    name: str,
    key: object,
    flops: int,
    ranked: Callable[[Limits], Sequence[C]],
    trial: Callable[..., Any],
    *operands: Any,
) -> C | None:
    """The candidate that won for `name` and `key`, or else the first that is `ranked` for the device's limits. Both it
    and the key are stored as their `repr`. None means to launch nothing, as the plan will be made again after tuning.

    When tuning, `trial(candidate, *operands)` launches one. It is given scratch operands: each `Dense` within them,
    at any depth of tuples, becomes a real array of random numbers. It must reach no other
    array. What it leaves in those, and in any that it returns, must match what the first candidate does.
    """
    own, problem, budget, untuned = ranked(queue.limits), f"{name} {key!r}", current_budget(), _untuned.get()
    with queue.lock:
        is_new = results.find(queue, problem) is None
        if is_new and budget is None and untuned is None:
            return own[0]
        likeliest = shortlist(ranked, queue.limits)
        candidates = list({repr(each): each for each in (*likeliest, *own)}.values())
        if untuned is not None and is_new and len(likeliest) > 1 and _is_worth_trials(flops, operands):
            untuned.setdefault(problem, _Untuned(candidates, len(likeliest), trial, operands)).flops += flops
            return None
        chosen, is_final = stored_choice(queue, problem, candidates)
        is_open = not is_final and len(candidates) > 1
        if is_open and budget and budget.seconds_left and isinstance(queue, Queue) and not queue.runs_numpy:
            with contextlib.suppress(OutOfMemoryError):
                winner = Autotuner(queue, problem, problem, candidates, _Scratch(queue, trial, operands)).run(budget)
                chosen = chosen if winner is None else winner
    return own[0] if chosen is None else chosen


def dtype_key(dtype: ScalarType, limits: Limits) -> str:
    """A winner that was stored for bf16 without matrix units must not keep a device from them."""
    return "bf16 on matrix units" if dtype is BF16 and limits.bf16_fragments else dtype.name


def shortlist(ranked: Callable[[Limits], Sequence[C]], limits: Limits) -> list[C]:
    """The first choice, and what it would be for GPUs of other sizes or without matrix units."""
    hardware = replace(limits.hardware, has_matrix_units=True)
    guesses = [replace(hardware, vendor=v, cores=c, bandwidth=b, registers=r) for v, c, b, r in _GUESSES]
    others = [*(replace(limits, hardware=guess) for guess in guesses), replace(limits, fragments=(), bf16_fragments=())]
    own = ranked(limits)
    found = {repr(each): each for each in (own[0], *(ranked(other)[0] for other in others))}
    runners_up = own[: _SHORT_LIST - len(found) + 1] if len(found) < _SHORT_LIST else ()
    return list((found | {repr(each): each for each in runners_up}).values())


def _is_worth_trials(flops: int, operands: tuple[Any, ...]) -> bool:
    elements = sum(math.prod(array.shape) for array in _arrays_in(operands))
    return _FEWEST_FLOPS <= flops <= _MOST_FLOPS and elements <= _MOST_ELEMENTS


@contextlib.contextmanager
def default_tuning() -> Iterator[None]:
    """The plans made in this block will be replayed, and share one budget."""
    token = _default_budget.set(Budget(DEFAULT_SECONDS, shows_progress=False))
    try:
        yield
    finally:
        _default_budget.reset(token)


def tunes_by_default(queue: Destination) -> bool:
    is_wanted = _default_budget.get() is not None and current_budget() is None and DEFAULT_SECONDS > 0
    return is_wanted and isinstance(queue, Queue) and lacks_measured_defaults(queue.limits.hardware)


def awaits_tuning() -> bool:
    """Whether the plan that is being made has met a problem to tune, and so will be made again."""
    return bool(_untuned.get())


def tuned_plan(queue: Queue, make_plan: Callable[[], C]) -> C:
    """Plans once to learn which problems dominate and, if any is new, again with their winners."""
    untuned: dict[str, _Untuned] = {}
    token, budget = _untuned.set(untuned), _default_budget.get()
    try:
        plan = make_plan()
    finally:
        _untuned.reset(token)
    if not untuned or budget is None:
        return plan
    untraced(_tune, queue, sorted(untuned.items(), key=lambda item: -item[1].flops), budget)
    return make_plan()


def _tune(queue: Queue, problems: list[tuple[str, _Untuned]], budget: Budget) -> None:
    start, least = time.perf_counter(), _SMALLEST_SHARE * sum(each.flops for _, each in problems)
    deadline, done = start + budget.seconds_left, 0
    dominant = [(problem, each) for problem, each in problems if each.flops >= least and budget.seconds_left]
    for k, (problem, each) in enumerate(dominant):
        if not k:
            way_out = "To skip this, call it within `with cb.tuning(0):`."
            show(f"tuning for this GPU, once, for up to about {budget.seconds_left:.0f} s. {way_out}\n")
        show(f"tuning {k + 1} of {len(dominant)}: {problem}"[:70])
        for _, coming in dominant[k : k + 2] if queue.driver.compiles_in_parallel else ():
            untraced(_start_compiling, queue, coming, deadline)
        budget.seconds_left = max(0.0, deadline - time.perf_counter())
        with contextlib.suppress(OutOfMemoryError):
            trial = _Scratch(queue, each.trial, each.operands)
            Autotuner(queue, problem, problem, each.candidates, trial, most=each.shortlisted).run(budget)
            done += 1
        if not budget.seconds_left:
            break
    if dominant:
        show(f"tried {done} of {len(problems)} kernels in {time.perf_counter() - start:.1f} s\n")
    for problem, each in problems:  # so that only `cb.tuning()` comes back to the rest
        if results.find(queue, problem) is None:
            results.remember(queue, problem, results.Winner(repr(each.candidates[0]), 0.0, is_final=False))


def _start_compiling(queue: Queue, problem: _Untuned, deadline: float) -> None:
    """Launches into a capture that never runs, so that the driver compiles them side by side."""
    capturing.set(Capture())
    operands = _replaced(problem.operands, lambda array: Dense.empty(queue, array.dtype, array.shape))
    for candidate in problem.candidates[: problem.shortlisted]:
        if time.perf_counter() < deadline:
            with contextlib.suppress(CubeError):  # its trial meets that again
                problem.trial(candidate, *operands)


def _replaced(value: Any, swap: Callable[[Dense], Dense]) -> Any:
    if not isinstance(value, tuple):
        return swap(value) if isinstance(value, Dense) else value
    items = [_replaced(item, swap) for item in value]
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
