"""Running totals within a cube, in shared memory."""

from __future__ import annotations

from typing import Any, NamedTuple

from cubepy.dsl.annotations import Array, Const
from cubepy.dsl.function import func
from cubepy.dsl.intrinsics import UNIT_POS, shared, sync_cube, unroll

RUN = 16  # items that a unit combines between barriers


@func
def padded(number: int) -> int:
    """With a gap after each run, so that units which go along neighbouring runs use different banks."""
    return number + (number >> 4)


class CubeScan(NamedTuple):
    """The first level has the items, a power of two of them. Each further one has the totals of the last one's runs."""

    levels: tuple[Array[Any], ...]
    counts: Const[tuple[int, ...]]
    how: Const[Any]

    @func
    def get(self, number: int) -> Any:
        return self.levels[0][padded(number)]

    @func
    def put(self, number: int, item: Any) -> None:
        self.levels[0][padded(number)] = item

    @func
    def run(self) -> None:
        """The whole cube must call this, once it has put every item."""
        for items, totals, count in zip(self.levels, self.levels[1:], self.counts, strict=False):
            sync_cube()
            if UNIT_POS * RUN < count:
                total, first = self.how.dtype(self.how.neutral), padded(UNIT_POS * RUN)
                for k, item in enumerate(tuple(items[first + n] for n in range(min(RUN, count)))):
                    items[first + k] = total
                    total = self.how.combine(total, item)
                totals[padded(UNIT_POS)] = total
        sync_cube()

    @func
    def before(self, number: int) -> Any:
        """The earlier items combined."""
        total = self.get(number)
        for level in unroll(range(1, len(self.levels) - 1)):
            total = self.how.combine(self.levels[level][padded(number >> 4 * level)], total)
        return total

    @func
    def total(self) -> Any:
        return self.levels[-1][0]


@func
def cube_scan(count: int, how: Any) -> CubeScan:
    """Room for `count` items, which is at most `RUN` for each unit."""
    counts = tuple(max(1, count // RUN**level) for level in range(5) if count * RUN > RUN**level)
    return CubeScan(tuple(shared(how.dtype, padded(each)) for each in counts), counts, how)
