"""What a plan with variable sizes needs for each run: the words that its kernels read, and their numbers of cubes.

A kernel's cubes leave at once if they are past its total, which is one of those words. So commands that were recorded
with somewhat more cubes than a run needs serve many sizes.
"""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from cubepy.backends.raw import RawLaunch
from cubepy.dsl.types import HostArray
from cubepy.runtime.replay.plan import Dispatch, Plan
from cubepy.runtime.sizes.expressions import compiled
from cubepy.runtime.sizes.ranges import spread_over
from cubepy.runtime.sizes.symbols import Symbols, highest, substituted, varies
from cubepy.runtime.sizes.table import Table


class RunSizes(NamedTuple):
    dims: tuple[int, ...]
    words: HostArray
    cubes: tuple[int, ...]  # for each variable number of cubes, how many to record; then the numbers of raw launches
    bytes: dict[int, int]  # of the inputs and outputs that vary
    shapes: list[tuple[int, ...]]


class SpareCubes:
    def __init__(self, most: Sequence[int], cores: int) -> None:
        """`most` has the upper bound of each number of cubes."""
        self._most, self._cores = most, cores
        # By which dispatches run: the fewest and the most cubes that each recording serves.
        self._recorded: dict[tuple[bool, ...], list[tuple[list[int], tuple[int, ...]]]] = {}

    def added(self, needed: Sequence[int]) -> tuple[int, ...]:
        """A spare cube for each core costs next to nothing. Beyond those, at most half are spare."""
        known = self._recorded.setdefault(tuple(map(bool, needed)), [])
        for fewest, counts in known:
            if all(map(operator.le, needed, counts)) and all(map(operator.ge, needed, fewest)):
                return counts
        counts = tuple(n and min(n + n // 2 + self._cores, most) for n, most in zip(needed, self._most, strict=True))
        known.append(([(count - self._cores) // 2 - self._cores for count in counts], counts))
        return counts


class Sizing:
    def __init__(
        self,
        symbols: Symbols,
        plan: Plan,
        ports: Mapping[int, int],
        shapes: Sequence[Sequence[int]],
        cores: int,
    ) -> None:
        """`ports` has the bytes of the inputs and outputs that vary, by their buffers. Each run is told `shapes`."""
        counts = dict.fromkeys(each.cubes for each in plan.dispatches if varies(each.cubes))
        self._symbols, self._places = symbols, {count: k for k, count in enumerate(counts)}
        self._spares, self.ports, table = SpareCubes(list(map(highest, counts)), cores), tuple(ports), Table(symbols)
        # A raw kernel reads no table and spares no cubes, so it is recorded for its very numbers.
        raw = [each for each in plan.dispatches if type(each.cubes) is RawLaunch]
        exact = [n for each in raw for n in (*each.cubes.grid, *each.cubes.sizes, *each.scalars) if varies(n)]
        wanted = [list(map(table.number, sizes)) for sizes in (plan.words, counts, exact, ports.values(), *shapes)]
        self._evaluate, self._shape_count = compiled(table.expressions, table.guards, *wanted), len(shapes)
        for dispatch in plan.dispatches:  # so that no later size waits for the driver's compiler
            dispatch.program.awaited_pipeline()

    def at(self, dims: tuple[int, ...]) -> RunSizes | None:
        """None where a guard fails."""
        guards, words, cubes, exact, sizes, *shapes = self._evaluate(dims)
        if not all(guards):
            return None
        by_port, counts = dict(zip(self.ports, sizes, strict=True)), self._spares.added(cubes) + exact
        return RunSizes(dims, np.array(words, np.int64).astype(np.uint32), counts, by_port, shapes)

    def around(self, dims: tuple[int, ...]) -> list[RunSizes]:
        """What later calls are likely to need: each dim over all its range, with the others as they are now."""
        points = ((*dims[:k], n, *dims[k + 1 :]) for k, dim in enumerate(self._symbols.dims) for n in spread_over(dim))
        return list({sizes.cubes: sizes for sizes in map(self.at, points) if sizes}.values())

    def shapes_at(self, dims: tuple[int, ...]) -> list[tuple[int, ...]] | None:
        """Only those, with no recording set aside for these sizes."""
        guards, *values = self._evaluate(dims)
        return values[len(values) - self._shape_count :] if all(guards) else None

    def dispatches(self, planned: Sequence[Dispatch], sizes: RunSizes) -> list[Dispatch]:
        """Those that run at these sizes, with plain numbers."""
        found, evaluator = [], self._symbols.evaluator(sizes.dims)
        for program, buffers, scalars, cubes, label in planned:
            if type(cubes) is RawLaunch:
                launch, given = substituted((cubes, tuple(scalars)), evaluator)
                found += [Dispatch(program, buffers, list(given), launch, label)] * all(launch.grid)
            elif cubes := sizes.cubes[self._places[cubes]] if varies(cubes) else cubes:
                metadata = [substituted(last, evaluator) for last in scalars[-1:]]
                found.append(Dispatch(program, buffers, scalars[:-1] + metadata, cubes, label))
        return found
