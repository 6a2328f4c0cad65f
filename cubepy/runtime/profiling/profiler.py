"""`cb.profile`: where a device's time goes, by the device's own clock.

Library ops say what a launch does through `metadata.described(launcher, flops=..., detail=...)`.
"""

from __future__ import annotations

import json
import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from cubepy.errors import ArgumentError
from cubepy.runtime import drafts
from cubepy.runtime.device import Device
from cubepy.runtime.device import device as find_device
from cubepy.runtime.profiling import metadata
from cubepy.runtime.profiling.timeline import TimedDispatch

_WIDEST_LABEL = 72


class KernelTotal(NamedTuple):
    """The sum of the dispatches that differ only in when they ran."""

    kernel: str
    calls: int
    time: float
    flops: int
    bytes: int
    detail: str
    ops: str
    line: str


class Profile:
    """What a device ran during a `with cb.profile()` block. Print it for a table."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._first: int | None = None
        self._dispatches: tuple[TimedDispatch, ...] | None = None

    def __enter__(self) -> Profile:
        if self._first is not None:
            raise ArgumentError("a profile covers one `with` block. Call cb.profile() again for another.")
        self._device.sync()  # so that earlier work is not counted
        self._first = self._device._queue.start_timing()
        metadata.profiles.append(self)
        return self

    def __exit__(self, kind: type | None, *exception: object) -> None:
        try:
            if kind is None:
                self._device.sync()
        finally:
            metadata.profiles.remove(self)
            found = self._device._queue.stop_timing()[self._first :]
            self._dispatches = tuple(each._replace(start=each.start - found[0].start) for each in found)

    @property
    def dispatches(self) -> tuple[TimedDispatch, ...]:
        """Each run of a kernel, in order."""
        if self._dispatches is None:
            raise ArgumentError("a profile has its results once its `with` block has ended")
        return self._dispatches

    @property
    def kernels(self) -> tuple[KernelTotal, ...]:
        """A total for each kernel and line, the slowest first."""
        groups: dict[tuple[str, str, str, str], list[TimedDispatch]] = defaultdict(list)
        for each in self.dispatches:
            groups[each.kernel, each.detail, each.ops, each.line].append(each)
        return tuple(sorted(map(_total, groups.values()), key=lambda total: -total.time))

    @property
    def time(self) -> float:
        """The seconds that kernels took, without the gaps between them."""
        return sum(each.time for each in self.dispatches)

    def table(self, *, in_order: bool = False, limit: int | None = None) -> str:
        """A row for each of `kernels`, or with `in_order` for each of `dispatches`; at most `limit` of them."""
        totals = [_total([each]) for each in self.dispatches] if in_order else self.kernels
        shown, whole = totals[:limit], self.time
        rows = [("calls", "total us", "each us", "share", "GB/s", "TFLOP/s", "line", "kernel")]
        rows += (_cells(total, whole) for total in shown)
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = [f"{len(self.dispatches):,} dispatches, {whole * 1e3:,.3f} ms on {self._device._queue.label}"]
        lines += ("  ".join([*map(str.rjust, row[:6], widths), row[6].ljust(widths[6]), row[7]]) for row in rows)
        if len(shown) < len(totals):
            lines.append(f"... and {len(totals) - len(shown):,} more")
        return "\n".join(lines)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a trace, in the JSON format that Perfetto and chrome://tracing open."""
        track = {"pid": 1, "tid": 1}
        events: list[dict[str, object]] = [
            {"ph": "M", "name": "process_name", **track, "args": {"name": "cubepy"}},
            {"ph": "M", "name": "thread_name", **track, "args": {"name": self._device._queue.label}},
        ]
        for each in self.dispatches:
            known = {name: value for name in each._fields[3:] if (value := getattr(each, name))}
            span = {"ts": each.start * 1e6, "dur": each.time * 1e6}
            events.append({"ph": "X", "cat": "kernel", "name": each.kernel, **track, **span, "args": known})
        drafts.write_output(Path(path), json.dumps({"traceEvents": events, "displayTimeUnit": "ns"}).encode())

    def __repr__(self) -> str:
        return "<cubepy profile, unfinished>" if self._dispatches is None else self.table()


def _total(group: Sequence[TimedDispatch]) -> KernelTotal:
    first = group[0]
    time, flops, size = (sum(getattr(each, name) for each in group) for name in ("time", "flops", "bytes"))
    return KernelTotal(first.kernel, len(group), time, flops, size, first.detail, first.ops, first.line)


def _cells(total: KernelTotal, whole: float) -> tuple[str, str, str, str, str, str, str, str]:
    def rate(amount: int, unit: float) -> str:
        per_second = amount / unit / total.time if total.time else 0
        return "" if not per_second else f"{per_second:,.0f}" if per_second >= 100 else f"{per_second:.3g}"

    ops = total.ops if len(total.ops) <= _WIDEST_LABEL else total.ops[: _WIDEST_LABEL - 3] + "..."
    return (
        f"{total.calls:,}",
        f"{total.time * 1e6:,.1f}",
        f"{total.time * 1e6 / total.calls:,.1f}",
        f"{total.time / whole if whole else 0:.1%}",
        rate(total.bytes, 1e9),
        rate(total.flops, 1e12),
        os.path.basename(total.line),
        total.kernel + f" [{total.detail}]" * bool(total.detail) + f": {ops}" * bool(ops),
    )


def profile(device: Device | str | None = None) -> Profile:
    """`with cb.profile() as p:` times every kernel that `device`, or the current one, runs during the block."""
    return Profile(find_device(device))
