"""A bundle's bytes, read a block at a time, so that the host never holds its weights.

A file is not mapped: its pages would count as the process's memory, and truncating it would be a bus error.
"""

from __future__ import annotations

import bisect
import itertools
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from cubepy.errors import BundleError

BLOCK_BYTES = 1 << 20

Bytes = bytes | memoryview


class Source(NamedTuple):
    size: int
    read: Callable[[int, int], Bytes]  # from a start to an end

    @classmethod
    def of(cls, *parts: Data) -> Source:
        starts = [0, *itertools.accumulate(map(len, parts))]

        def read(start: int, end: int) -> bytes:
            touched = range(bisect.bisect_right(starts, start) - 1, min(bisect.bisect_left(starts, end), len(parts)))
            return b"".join(parts[k][max(0, start - starts[k]) : end - starts[k]] for k in touched)

        return cls(starts[-1], read)


class Checked:
    """Knows the checksum up to each block, so that whatever is read later is what was summed."""

    def __init__(self, source: Source, summed_from: int) -> None:
        self._source, self._summed_from = source, summed_from
        self._sums, self._latest = [0], (-1, memoryview(b""))
        for number in range(-(-source.size // BLOCK_BYTES)):
            self._sums.append(self._load(number)[1])
        self.checksum = self._sums[-1]

    def _load(self, number: int) -> tuple[memoryview, int]:
        start = number * BLOCK_BYTES
        end = min(start + BLOCK_BYTES, self._source.size)
        if len(block := memoryview(self._source.read(start, end))) != end - start:
            raise BundleError("the bundle was truncated while it was being read")
        return block, zlib.crc32(block[max(0, self._summed_from - start) :], self._sums[number])

    def _block(self, number: int) -> memoryview:
        if (latest := self._latest)[0] != number:
            block, checksum = self._load(number)
            if checksum != self._sums[number + 1]:
                raise BundleError("the bundle was altered while it was being read")
            self._latest = latest = number, block
        return latest[1]

    def read(self, start: int, end: int) -> bytes:
        firsts = range(start - start % BLOCK_BYTES, end, BLOCK_BYTES)
        return b"".join(self._block(k // BLOCK_BYTES)[max(0, start - k) : end - k] for k in firsts)


class Region:
    """Bytes that are read only when they are sliced."""

    def __init__(self, read: Callable[[int, int], Bytes], start: int, size: int) -> None:
        self._read, self._start, self._size = read, start, size

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, part: slice) -> Bytes:
        start, end, _ = part.indices(self._size)
        return self._read(self._start + start, self._start + end) if start < end else b""


Data = Bytes | Region


def in_blocks(parts: Sequence[Data]) -> Iterator[Bytes]:
    return (part[start : start + BLOCK_BYTES] for part in parts for start in range(0, len(part), BLOCK_BYTES))
