"""Whom a kernel's fault reaches: its owner, and whoever reads a value that depends on it.

The host learns of a fault only at the next read-back. Until then each buffer carries a `Taint`, which names the
launches that could have spoilt it. Each such launch has a *record* in the report buffer, and a bit in the taint.
"""

from __future__ import annotations

import contextlib
import contextvars
import operator
import sys
import threading
import weakref
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from cubepy.errors import CubeError

_TAINT = operator.attrgetter("taint")


class FaultScope:
    """Work that owns its faults, whichever thread runs it. Those left when it ends go with it."""

    has_ended = False

    def done(self) -> bool:
        return self.has_ended


Owner = tuple[threading.Thread, Any]  # with its `FaultScope` or asyncio task, if it has one

# The records of one launch or one replay: the first, their senders, their owner, and a bit for each of a user's kernel.
Claim = tuple[int, Sequence[Any], Owner, int]

current_scope: contextvars.ContextVar[FaultScope | None] = contextvars.ContextVar("cubepy_fault_scope", default=None)


@contextlib.contextmanager
def own_faults() -> Iterator[None]:
    """Reads in this block raise only the faults of its own launches, and of the values that they read."""
    token = current_scope.set(scope := FaultScope())
    try:
        yield
    finally:
        scope.has_ended = True
        current_scope.reset(token)


def current_owner() -> Owner:
    scope: Any = current_scope.get()
    if scope is None and (asyncio := sys.modules.get("asyncio.tasks")) and asyncio.events._get_running_loop():
        scope = asyncio.current_task()
    return threading.current_thread(), scope


class Fault:
    """A library op's fault `lasts`. After a user's own launch, a thread that was told may look at what it wrote."""

    def __init__(self, kind: type[CubeError], message: str, lasts: bool) -> None:
        self.kind, self.message, self.lasts = kind, message, lasts
        self.told: weakref.WeakSet[threading.Thread] = weakref.WeakSet()


class Ledger:
    """The verdicts on the launches between two read-backs."""

    def __init__(self) -> None:
        self.faults: dict[int, Fault] | None = None  # by record, once they are known
        self.claims: list[Claim] = []
        self._taken: dict[Owner, int] = {}

    def take_direct(self) -> Taint | None:
        """Of the caller's own launches since it last asked."""
        caller, records = current_owner(), 0
        for first, _, owner, direct in self.claims[self._taken.get(caller, 0) :]:
            records |= direct << first if owner == caller else 0
        self._taken[caller] = len(self.claims)
        return Taint(self, records) if records else None


@dataclass(slots=True, eq=False)
class Taint:
    ledger: Ledger | None
    suspects: int  # a bit for each of the ledger's records
    fault: Fault | None = None  # one that is known already
    is_direct: bool = False  # whether a user's own launch wrote the buffer

    def known_fault(self) -> Fault | None:
        found = [self.fault] if self.fault else []
        if self.ledger is not None and self.ledger.faults:
            found += [fault for record, fault in self.ledger.faults.items() if self.suspects >> record & 1]
        if found and self.is_direct:
            thread = threading.current_thread()
            found = [fault for fault in found if fault.lasts or thread not in fault.told]
        return next((fault for fault in found if fault.lasts), found[0]) if found else None


def merged(taints: Iterable[Taint | None], is_direct: bool = False) -> Taint | None:
    """That of a value made from all of these. The caller holds the queue's lock, so only one ledger is open."""
    ledger, suspects, fault = None, 0, None
    for taint in taints:
        if taint is None:
            continue
        own = taint.ledger
        if own is not None and own.faults is None:
            ledger, suspects = own, suspects | taint.suspects
        found = taint.known_fault() if taint.fault or (own is not None and own.faults) else None
        if found and (fault is None or (found.lasts and not fault.lasts)):
            fault = found
    return Taint(ledger, suspects, fault, is_direct) if suspects or fault else None


def spread(program: Any, buffers: Sequence[Any], own: Taint | None) -> None:
    """What a launch writes depends on all that it binds, and on the launch itself."""
    taint = own
    for buffer in buffers:
        if (earlier := buffer.taint) is None:
            continue
        if own is None or not own.is_direct or earlier.ledger is not own.ledger or earlier.fault:
            taint = merged((own, *map(_TAINT, buffers)), program.is_direct)
            break
        own.suspects |= earlier.suspects  # a loop of launches comes here, and `merged` would slow it by a fifth
    else:
        if own is None:
            return
    for position, _ in program.writes:
        buffers[position].taint = taint
