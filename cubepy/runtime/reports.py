"""Reads what kernels left in the report buffer: their prints, and the first fault."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from cubepy.backends.driver import Driver
from cubepy.dsl.ir.nodes import Field, Site
from cubepy.dsl.passes.reports import CURSOR, FAULT, LOG, LOG_WORDS
from cubepy.dsl.types import SCALAR_TYPES, HostArray, widened
from cubepy.errors import BoundsError, CubeError, CutLoopError, KernelAssertionError, RangeError
from cubepy.runtime.program import Program

# Launches that may await a look before one is forced, which bounds the memory that they hold.
MAX_UNREAD = 4096

_FAULTS = {"bounds": BoundsError, "assert": KernelAssertionError, "range": RangeError, "driver": CutLoopError}


class Reports:
    def __init__(self, driver: Driver, guarded: Callable[..., Any], allocate: Callable[[int], Any]) -> None:
        """`guarded` makes a call that queues work or waits for it."""
        self._driver, self._guarded, self._allocate = driver, guarded, allocate
        self.allocation: Any = None
        # By token, the sites of those launched since the last look. Not the programs, whose pipelines are large.
        self.senders: dict[int, tuple[Site, ...]] = {}
        self._issued = 0
        self.faults = 0  # how many looks have found one
        self.fault: CubeError | None = None

    def token(self, program: Program) -> int:
        """What a launch signs its reports with: always the same, so that it can be prerecorded.

        But each launch that prints has its own, so that output can be put in launch order.
        """
        token = program.token
        if token not in self.senders:
            if self.allocation is None:
                allocation = self._allocate(4 * (LOG + LOG_WORDS))
                self._guarded(self._clear, allocation)
                self.allocation = allocation
            if len(self.senders) >= MAX_UNREAD:
                self._guarded(self.collect, [])
            if not token:
                token = self._issued = self._issued % 0xFFFFFFFF + 1
                program.token = 0 if program.prints else token
            self.senders[token] = program.shader.sites
        return token

    def collect(self, requests: list[tuple[Any, HostArray]]) -> None:
        """Do the reads, and in the same round trip see whether anything was reported."""
        if not self.senders:
            self._driver.read(requests) if requests else self._driver.wait()
            return
        header = np.empty(LOG, np.uint32)
        self._driver.read([*requests, (self.allocation, header.view(np.uint8))])
        if header[CURSOR]:
            self._print(int(header[CURSOR]))
        self.faults += bool(header[FAULT])
        if header[FAULT] and self.fault is None:
            site = self.senders[int(header[FAULT])][header[FAULT + 1]]
            self.fault = _FAULTS[site.kind](_render(site, iter(header[FAULT + 2 :].tolist())))
        if header[CURSOR] or header[FAULT]:
            self._clear(self.allocation)
        self.senders = {}

    def with_header(self, expected: list[tuple[Any, int]]) -> list[tuple[Any, int]]:
        """All that `collect` would read, with these."""
        return [*expected, (self.allocation, 4 * LOG)] if self.senders else expected

    def raise_fault(self) -> None:
        if self.fault is not None:
            fault, self.fault = self.fault, None
            raise fault

    def _clear(self, allocation: Any) -> None:
        self._driver.write(allocation, np.zeros(4 * LOG, np.uint8))

    def _print(self, claimed: int) -> None:
        log = np.empty(LOG + min(claimed, LOG_WORDS), np.uint32)
        self._driver.read([(self.allocation, log.view(np.uint8))])
        words, lines = iter(log[LOG:].tolist()), []
        while token := next(words, 0):
            unit, site = next(words), next(words)
            lines.append((token, unit, _render(self.senders[token][site], words)))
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
