"""Checks and times the candidates for one problem, and keeps the winner."""

from __future__ import annotations

import math
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from cubepy.dsl.types import HostArray, ScalarType, convert, to_storage
from cubepy.errors import CubeError
from cubepy.runtime.device import device_of
from cubepy.runtime.faults.taints import own_faults
from cubepy.runtime.queue import Queue
from cubepy.runtime.replay.capture import untraced
from cubepy.runtime.stream import Destination
from cubepy.runtime.tuning import results
from cubepy.runtime.tuning.session import Budget

Outputs = list[tuple[HostArray, ScalarType]]
# Queues a candidate's work on scratch copies, and gives a function that reads back all that it may have written.
Trial = Callable[[Any], Callable[[], Outputs]]

# Candidates may sum in another order. Each is relative to an element, plus a typical one.
_TOLERANCES = {"f64": 1e-9, "f32": 1e-4, "f16": 4e-3, "bf16": 3e-2}
_CLOSE = 1.5  # those within this factor of the quickest are timed again
_MARGIN = 1.03  # within this, the earlier candidate wins: the difference may be noise
_ROUNDS, _MAX_RUNS, _ROUND_SECONDS = 3, 8, 0.01


class Verdict(NamedTuple):
    """What became of a candidate: its time in seconds, or why it has none."""

    candidate: Any
    time: float | None
    problem: str | None


WRONG, _UNTIMED = "its output differs", "the device's clock read zero"


@dataclass(eq=False)
class Autotuner:
    queue: Queue
    title: str
    problem: str
    candidates: Sequence[Any]
    trial: Trial
    reference: Any = None  # a candidate that only gives the right outputs. Without one, the first that runs does.
    tolerance: float | None = None
    most: int | None = None  # of the candidates to try
    errors: list[CubeError] = field(default_factory=list)
    _times: dict[int, list[float]] = field(default_factory=dict)
    _problems: dict[int, str] = field(default_factory=dict)

    def run(self, budget: Budget) -> Any:
        """The winner, or None if no candidate works. The caller holds the queue's lock."""
        start = time.perf_counter()
        try:
            untraced(self._try_all, start + budget.seconds_left, budget.shows_progress)
        finally:
            budget.seconds_left = max(0.0, budget.seconds_left - (time.perf_counter() - start))
        medians = self._medians()
        if not self._times:
            return None
        if len(medians) < len(self._times):  # nothing can be compared with a candidate that has no time
            if budget.shows_progress:
                show(f"could not tune {self.title}: {_UNTIMED}\n")
            return self.candidates[min(self._times)]
        best = next(k for k, seconds in medians.items() if seconds <= _MARGIN * min(medians.values()))
        tried = len(self._times) + len(self._problems)
        winner = results.Winner(repr(self.candidates[best]), medians[best], tried == len(self.candidates))
        results.remember(self.queue, self.problem, winner)
        if budget.shows_progress:
            gain = f", {medians[0] / winner.seconds:.2f} times as quick as the default" if best and 0 in medians else ""
            counts = f"{tried} of {len(self.candidates)} tried, {len(self._problems)} rejected"
            show(f"tuned {self.title}: {winner.candidate} takes {winner.seconds * 1e6:,.1f} us{gain} ({counts})\n")
        return self.candidates[best]

    def verdicts(self) -> tuple[Verdict, ...]:
        medians, problems = self._medians(), dict.fromkeys(self._times, _UNTIMED) | self._problems
        return tuple(
            Verdict(candidate, medians.get(k), None if k in medians else problems.get(k, "time ran out"))
            for k, candidate in enumerate(self.candidates)
        )

    def _medians(self) -> dict[int, float]:
        return {k: statistics.median(times) for k, times in self._times.items() if times}

    def _try_all(self, deadline: float, shows_progress: bool) -> None:
        with device_of(self.queue), self.queue.autotune_trial():
            expected = None if self.reference is None else self._outputs(self.reference)
            for k, candidate in enumerate(self.candidates[: self.most]):
                if self._times and time.perf_counter() > deadline:
                    return
                if shows_progress:
                    show(f"tuning {self.title}: {k + 1} of {len(self.candidates)}")
                try:
                    with own_faults():
                        outputs = self._outputs(candidate)
                        expected = outputs if expected is None else expected
                        if difference := _difference(outputs, expected, self.tolerance):
                            self._problems[k] = f"{WRONG} {difference}"
                        else:
                            self._times[k] = self._time(candidate, 2) or self._time(candidate, 2)
                except CubeError as error:
                    self.queue.look()  # which raises if the device itself has failed
                    self.errors.append(error)
                    self._problems[k] = str(error)
            self._time_the_close_ones(deadline)

    def _time_the_close_ones(self, deadline: float) -> None:
        """In turns, so that a change of the GPU's clock rate meets them all."""
        for _ in range(_ROUNDS):
            quickest = {k: min(times) for k, times in self._times.items() if times}
            close = [k for k, seconds in quickest.items() if seconds <= _CLOSE * min(quickest.values())]
            if len(close) < 2 or time.perf_counter() > deadline:
                return
            for k in close:
                runs = min(_MAX_RUNS, math.ceil(_ROUND_SECONDS / quickest[k]))
                self._times[k] += self._time(self.candidates[k], runs)

    def _outputs(self, candidate: Any) -> Outputs:
        # Reused memory may hold the last candidate's answer, where this one writes nothing.
        with self.queue.poisoning():
            outputs = self.trial(candidate)()
        self.queue.finish()
        return outputs

    def _time(self, candidate: Any, runs: int) -> list[float]:
        """By the device's clock, without the copies that make scratch arrays, and without runs that read zero."""
        first = self.queue.start_timing()
        try:
            for _ in range(runs):
                self.trial(candidate)
            self.queue.finish()
        finally:
            times = [each.time for each in self.queue.stop_timing()[first:] if not each.is_copy]
        if not times:
            return [1e-9]  # it launches nothing
        each_run, rest = divmod(len(times), runs)
        if rest:
            return [sum(times) / runs] * all(times)
        return [sum(run) for k in range(0, len(times), each_run) if all(run := times[k : k + each_run])]


def _difference(outputs: Outputs, expected: Outputs, tolerance: float | None) -> str | None:
    if [(array.shape, dtype) for array, dtype in outputs] != [(array.shape, dtype) for array, dtype in expected]:
        return "in shape or dtype"
    for (got, dtype), (wanted, _) in zip(outputs, expected, strict=True):
        agrees = got == wanted
        if dtype.is_float and not agrees.all():
            got, wanted = (array.astype(np.promote_types(array.dtype, np.float32)) for array in (got, wanted))
            sizes = np.abs(wanted[np.isfinite(wanted) & (wanted != 0)])
            relative = _TOLERANCES[dtype.name] if tolerance is None else tolerance
            with np.errstate(all="ignore"):
                agrees = np.isclose(got, wanted, relative, relative * np.median(sizes) if sizes.size else 0, True)
        if not agrees.all():
            where = tuple(map(int, np.unravel_index(np.argmin(agrees), agrees.shape)))
            return f"at index {list(where)}, with {got[where]} for {wanted[where]}"
    return None


def show(text: str) -> None:
    """A line with no end is overwritten by the next, so only a terminal gets it."""
    if sys.stderr is not None and sys.stderr.isatty():
        print(f"\r\x1b[Kcubepy: {text}", end="", file=sys.stderr, flush=True)
    elif sys.stderr is not None and text.endswith("\n"):
        print(f"cubepy: {text}", end="", file=sys.stderr, flush=True)


def stored_choice(queue: Destination, problem: str, candidates: Sequence[Any]) -> tuple[Any, bool]:
    """The candidate that won before, if it is among these, and whether all had been tried."""
    if (winner := results.find(queue, problem)) is not None:
        for candidate in candidates:
            if repr(candidate) == winner.candidate:
                return candidate, winner.is_final
    return None, False


def random_buffer(queue: Queue, generator: np.random.Generator, dtype: ScalarType, shape: tuple[int, ...]) -> Any:
    """For an array that has no values yet. Integers may be indices, so they are 0 or 1."""
    values = (
        generator.random(shape, np.float32) * 2 - 1 if dtype.is_float else generator.integers(0, 2, shape, np.uint8)
    )
    return queue.upload(to_storage(convert(np.asarray(values), dtype), dtype))
