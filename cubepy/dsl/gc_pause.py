"""Keeps Python's cycle collector out of a compilation.

A long kernel makes enough nodes to set off full collections, each of which walks the whole heap and frees
nothing. They took a third of its compile time.
"""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def gc_paused() -> Iterator[None]:
    if not gc.isenabled():  # by the program, or by another thread that will turn it on again
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
