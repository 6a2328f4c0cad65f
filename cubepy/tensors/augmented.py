"""Tells a write that reaches a tensor from one that would be lost, by who holds it and what Python does next.

Python calls `__iadd__` on a view both for `t[i] += 1` and for `view += 1`, but only the first stores it back.
"""

from __future__ import annotations

import opcode
import operator
import sys
from typing import Any


class _Probe:
    """Measures the references to an object within a method, which differ between versions of Python."""

    references = 0

    def __getitem__(self, index: int) -> _Probe:
        return _Probe()

    def __setitem__(self, index: int, item: Any) -> None:
        _Probe.references = item or sys.getrefcount(self)

    def __iadd__(self, other: object) -> Any:
        return sys.getrefcount(self)


def _measure() -> tuple[int, int, int | None]:
    """Those to an item that only the statement holds: in `+=`, in `operator.iadd`, and in item assignment."""
    probe: Any = _Probe()
    probe[0] += 0
    augmented, called = _Probe.references, operator.iadd(probe[0], 0)  # type: ignore[no-untyped-call]
    probe[0][0] = 0
    assigned = _Probe.references
    probe[0] = 0
    return augmented, called, assigned if assigned < _Probe.references else None  # or a variable looks the same


_AUGMENTED, _CALLED, _ASSIGNED = _measure()


def is_stored_back(references: int) -> bool:
    """For an in-place operator to call, with `sys.getrefcount(self)`."""
    frame = sys._getframe(1).f_back
    if frame is None or references not in (_AUGMENTED, _CALLED):
        return False
    names = (opcode.opname[code] for code in frame.f_code.co_code[frame.f_lasti + 2 :: 2])
    following = (name for name in names if name not in ("CACHE", "CALL"))  # Python 3.11 may call from a PRECALL
    if (first := next(following, "")) == "SWAP":  # which brings the container back to the top of the stack
        return references == _AUGMENTED
    # As in `t[i] = operator.iadd(t[i], 1)`, which SciPy writes.
    after_loads = next((name for name in following if not name.startswith("LOAD_FAST")), "")
    return references == _CALLED and first.startswith("LOAD_FAST") and after_loads == "STORE_SUBSCR"


def is_temporary(references: int) -> bool:
    """For `__setitem__` to call, with `sys.getrefcount(self)`: whether only the statement holds the tensor."""
    return references == _ASSIGNED
