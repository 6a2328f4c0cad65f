"""Shows how an epoch goes: a bar on a terminal or in a notebook, and plain lines in a log."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # importing rich would slow the start of programs that never train
    from rich.console import Console

_REFRESH_SECONDS = 0.1
_LOG_SECONDS = 60.0
_BAR_WIDTH = 30

Show = Callable[[int, str], None]


def described(figures: Mapping[str, float]) -> str:
    return "  ".join(f"{name} {value:{'.3g' if name == 'lr' else '.4f'}}" for name, value in figures.items())


@contextlib.contextmanager
def _on_terminal(console: Console, title: str, batches: int) -> Iterator[Show]:
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

    columns = TextColumn(title), BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}", markup=False)
    with Progress(*columns, TimeRemainingColumn(), console=console, transient=True, auto_refresh=False) as bar:
        task = bar.add_task("", total=batches)
        yield lambda done, text: bar.update(task, completed=done, description=text, refresh=True)


@contextlib.contextmanager
def _in_notebook(title: str, batches: int) -> Iterator[Show]:
    """Every notebook obeys a carriage return, whereas rich's bar needs ipywidgets."""
    width = 0

    def show(done: int, text: str) -> None:
        nonlocal width
        line = f"{title} {'━' * (_BAR_WIDTH * done // batches):<{_BAR_WIDTH}} {done}/{batches} {text}"
        width = max(width, len(line))
        print(f"\r{line:<{width}}", end="", flush=True)

    try:
        yield show
    finally:
        print(f"\r{'':<{width}}\r", end="", flush=True)


@contextlib.contextmanager
def epoch_bar(title: str, batches: int, figures: Callable[[], Mapping[str, float]]) -> Iterator[Callable[[int], None]]:
    """Yields a function to call with the batches done. Reading the figures waits for the GPU, so it is rare."""
    from rich.console import Console

    console = Console()
    is_live = console.is_jupyter or (console.is_terminal and not console.is_dumb_terminal)
    display: contextlib.AbstractContextManager[Show]
    if is_live:
        display = _in_notebook(title, batches) if console.is_jupyter else _on_terminal(console, title, batches)
    else:
        display = contextlib.nullcontext(lambda done, text: print(f"{title}  {done}/{batches}  {text}", flush=True))
    shown = time.monotonic()

    def advance(done: int) -> None:
        nonlocal shown
        if time.monotonic() - shown > (_REFRESH_SECONDS if is_live else _LOG_SECONDS) or (is_live and done == batches):
            show(done, described(figures()))
            shown = time.monotonic()

    with display as show:
        yield advance
