"""Reads what kernels left in the report buffer, prints their prints, and raises each fault for its owner."""

from __future__ import annotations

import bisect
import operator
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from cubepy.backends.driver import Driver
from cubepy.backends.interrupts import uninterrupted
from cubepy.dsl.ir.nodes import Field, Site
from cubepy.dsl.passes.reports import CURSOR, LOG, LOG_WORDS, RECORD_WORDS, RECORDS, SENDER_BITS
from cubepy.dsl.types import SCALAR_TYPES, HostArray, widened
from cubepy.errors import BoundsError, CutLoopError, KernelAssertionError, RangeError
from cubepy.runtime.faults.taints import Fault, FaultScope, Ledger, Owner, Taint, current_owner
from cubepy.runtime.program import Sender

_FAULTS = {"bounds": BoundsError, "assert": KernelAssertionError, "range": RangeError, "driver": CutLoopError}
_MAX_ORPHANS = 64  # faults of threads and tasks that have ended, which are kept to be printed at exit


def token(record: int, sender: int) -> int:
    return record << SENDER_BITS | sender + 1


class _Untold(NamedTuple):
    first: Fault
    faults: weakref.WeakSet[Fault]


class Reports:
    def __init__(self, driver: Driver, guarded: Callable[..., Any], allocate: Callable[[int], Any]) -> None:
        """`guarded` makes a call that queues work or waits for it."""
        self._driver, self._guarded, self._allocate = driver, guarded, allocate
        self._allocation: Any = None
        self.ledger = Ledger()
        self._watchers: dict[Owner, int] = {}  # further owners of some records
        self._next = 1
        self._base: int | None = 0  # what the buffer's `BASE` holds, or None while that changes
        self._untold: dict[Owner, _Untold] = {}

    @property
    def allocation(self) -> Any:
        if self._allocation is None:
            allocation = self._allocate(4 * (LOG + LOG_WORDS))
            self._guarded(self._clear, allocation, RECORDS)
            self._allocation = allocation
        return self._allocation

    def for_launch(self, sender: Sender) -> tuple[int, Taint]:
        """Its token, and the taint of what it writes."""
        if self._next == RECORDS:
            self._guarded(self.collect, [])
        first, base, ledger = self._next, self._base, self.ledger
        self._next = first + 1
        ledger.claims.append((first, (sender,), current_owner(), sender.is_direct))
        if base is None or base >= first:
            base = self._rebase(0)
        return first - base << SENDER_BITS | 1, Taint(ledger, 1 << first, None, sender.is_direct)

    def for_replay(self, records: int, senders: Sequence[Sender], direct: int) -> int:
        """Moves its records, which count from 1, to unused ones. Returns by how much."""
        if self._next + records > RECORDS:
            self._guarded(self.collect, [])
        base = self._next - 1
        self._next += records
        self.ledger.claims.append((base + 1, senders, current_owner(), direct >> 1))
        return base if base == self._base else self._rebase(base)

    def _rebase(self, base: int) -> int:
        self._base = None
        self._guarded(self._driver.write, self.allocation, np.array([base], np.uint32).view(np.uint8))
        self._base = base
        return base

    def watch(self, suspects: int) -> None:
        """The caller is told of their faults too."""
        owner = current_owner()
        self._watchers[owner] = self._watchers.get(owner, 0) | suspects

    def collect(self, requests: list[tuple[Any, HostArray]]) -> None:
        """Do the reads, and in the same round trip see whether anything was reported."""
        if not self.ledger.claims:
            self._driver.read(requests) if requests else self._driver.wait()
            return
        words = np.empty(self._next * RECORD_WORDS, np.uint32)
        self._driver.read([*requests, (self.allocation, words.view(np.uint8))])
        if np.count_nonzero(words[1:]):
            self._print(int(words[CURSOR]))
            self._judge(words.reshape(-1, RECORD_WORDS))
        else:
            self._close({})

    def _close(self, faults: dict[int, Fault]) -> None:
        fresh: Any = faults, Ledger(), {}, 1
        # In one statement with no call, which Ctrl-C cannot split.
        self.ledger.faults, self.ledger, self._watchers, self._next = fresh

    @uninterrupted
    def _judge(self, records: HostArray) -> None:
        self._base = None
        self._clear(self.allocation, len(records))
        self._base = 0
        faults = {}
        for record in (np.flatnonzero(records[1:, 0]) + 1).tolist():
            signed, number, *values = records[record].tolist()
            launcher, sender = self._origin(record, signed)
            site = sender.sites[number]
            fault = faults[record] = Fault(_FAULTS[site.kind], _render(site, iter(values)), not sender.is_direct)
            for owner in (launcher, *(each for each, watched in self._watchers.items() if watched >> record & 1)):
                self._untold.setdefault(owner, _Untold(fault, weakref.WeakSet())).faults.add(fault)
        self._close(faults)
        ended = [(thread, scope) for thread, scope in self._untold if not thread.is_alive() or (scope and scope.done())]
        for owner in {*ended[_MAX_ORPHANS:], *(each for each in ended if type(each[1]) is FaultScope)}:
            del self._untold[owner]

    def _origin(self, record: int, signed: int) -> tuple[Owner, Sender]:
        claims = self.ledger.claims
        _, senders, owner, _ = claims[bisect.bisect_right(claims, record, key=operator.itemgetter(0)) - 1]
        return owner, senders[signed % (1 << SENDER_BITS) - 1]

    def with_records(self, expected: list[tuple[Any, int]]) -> list[tuple[Any, int]]:
        """All that `collect` would read, with these."""
        return [*expected, (self.allocation, 4 * RECORD_WORDS * self._next)] if self.ledger.claims else expected

    def untold(self) -> Fault | None:
        """The caller's first fault that has not been raised for it."""
        untold = self._untold.get(current_owner()) if self._untold else None
        return untold and untold.first

    def awaits_caller(self) -> bool:
        """Whether a read could raise a fault of the caller's."""
        owner = current_owner()
        return owner in self._untold or any(each == owner for _, _, each, _ in self.ledger.claims)

    def adopt_tasks(self) -> None:
        """The faults of all this thread's asyncio tasks become the caller's."""
        own = current_owner()
        for thread, scope in list(self._untold):
            if thread is own[0] and scope is not own[1] and FaultScope not in (type(scope), type(own[1])):
                untold = self._untold.pop((thread, scope))
                self._untold.setdefault(own, untold).faults.update(list(untold.faults))

    def raise_fault(self, fault: Fault) -> NoReturn:
        """If it is the caller's own, one error stands for all of the caller's faults so far."""
        owner, told = current_owner(), [fault]
        if (untold := self._untold.get(owner)) and fault in untold.faults:
            told += self._untold.pop(owner).faults
            fault = fault if untold.first.lasts else untold.first  # which no later read would raise
        for each in told:
            each.told.add(threading.current_thread())
        raise fault.kind(fault.message)

    def unheard(self) -> list[Fault]:
        """Those that nobody was told of."""
        firsts = (each.first for (_, scope), each in self._untold.items() if type(scope) is not FaultScope)
        return [fault for fault in firsts if not fault.told]

    def _clear(self, allocation: Any, records: int) -> None:
        self._driver.write(allocation, np.zeros(4 * RECORD_WORDS * records, np.uint8))

    def _print(self, claimed: int) -> None:
        if not claimed:
            return
        log = np.empty(LOG + min(claimed, LOG_WORDS), np.uint32)
        self._driver.read([(self.allocation, log.view(np.uint8))])
        words, lines = iter(log[LOG:].tolist()), []
        while signed := next(words, 0):
            unit, site = next(words), next(words)
            _, sender = self._origin(signed >> SENDER_BITS, signed)
            lines.append((signed, unit, _render(sender.sites[site], words)))
        # By launch and unit: the order in which a Python loop over the units would have printed.
        sys.stdout.write("".join(text for *_, text in sorted(lines, key=lambda line: line[:2])))
        if claimed > LOG_WORDS:
            sys.stdout.write(
                f"[cubepy: later output was dropped; kernels can print {4 * LOG_WORDS:,} bytes between syncs]\n"
            )


def _render(site: Site, words: Iterator[int]) -> str:
    return "".join(piece if isinstance(piece, str) else _format(piece, words) for piece in site.pieces)


def _format(field: Field, words: Iterator[int]) -> str:
    dtype = SCALAR_TYPES[field.dtype]
    wide = widened(dtype)
    value = np.array([next(words) for _ in range(wide.size // 4)], "<u4").view(wide.dtype).astype(dtype.dtype)[0]
    try:
        return str(value) if field.spec is None else format(value.item(), field.spec)
    except (ValueError, OverflowError):  # such as "c" with no such character
        return str(value)
