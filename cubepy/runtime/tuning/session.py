"""When tuning happens and for how long, and how its results are shipped."""

from __future__ import annotations

import contextlib
import numbers
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from cubepy.errors import ArgumentError
from cubepy.runtime import drafts
from cubepy.runtime.tuning import results

# Called when choices may have changed, so that later layers can drop the plans that hold the old ones.
ON_NEW_EPOCH: list[Callable[[], None]] = []
_epoch = 0


@dataclass(eq=False)
class Budget:
    seconds_left: float
    shows_progress: bool


_budgets: list[Budget] = []  # of the `tuning` blocks that are open, in any thread


def epoch() -> int:
    return _epoch


def _start_epoch() -> None:
    global _epoch
    for forget in ON_NEW_EPOCH:
        forget()
    _epoch += 1


def current_budget() -> Budget | None:
    return next(reversed(_budgets), None)


def checked_seconds(budget_s: object) -> float:
    if isinstance(budget_s, bool) or not isinstance(budget_s, numbers.Real) or not float(budget_s) >= 0:
        raise ArgumentError(f"budget_s is a number of seconds, from 0 up, not {budget_s!r}")
    return float(budget_s)


def bucket(size: int) -> str:
    """Sizes tune as one if they round up to the same power of two, and 16, 4 or neither divides them."""
    ceiling = 1 << (abs(size) - 1).bit_length() if size else 0
    return f"{-ceiling if size < 0 else ceiling}/{next(factor for factor in (16, 4, 1) if size % factor == 0)}"


@contextlib.contextmanager
def tuning(budget_s: float = 60.0, *, progress: bool = True) -> Iterator[None]:
    """Within this block, ops that have several kernels try them all, and keep the quickest from then on.

    It holds for all threads. Once trials have taken `budget_s` seconds, the remaining ops use their defaults.
    `with cb.tuning(0):` turns off all tuning, also what `cb.jit` does unasked on a GPU with no measured defaults.
    """
    budget = Budget(checked_seconds(budget_s), bool(progress))
    _budgets.append(budget)
    try:
        if budget.seconds_left:
            _start_epoch()
        yield
    finally:
        _budgets.remove(budget)


def save_tuning(path: str | os.PathLike[str]) -> None:
    """Write all that has been tuned on this machine, or loaded, to a file for `cb.load_tuning`."""
    drafts.write_output(Path(path), results.encode(results.everything()))


def load_tuning(path: str | os.PathLike[str]) -> None:
    """Use a file's results in this process, on the devices and drivers on which they were measured."""
    results.adopt(results.read(Path(path)))
    _start_epoch()
