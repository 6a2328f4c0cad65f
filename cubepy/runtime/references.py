"""Tells whether anything else refers to a value, so that its memory can be reused or changed in place."""

from __future__ import annotations

from collections.abc import Iterable
from sys import getrefcount


def references(items: Iterable[object]) -> tuple[int, ...]:
    return tuple(map(getrefcount, items))


# The count of an item that only its container holds. Measured, because it may differ between versions of Python.
ALONE = references([object()])[0]
