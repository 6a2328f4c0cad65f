"""What a plan with variable sizes needs for each run: the words that its kernels read, and their numbers of cubes.

A kernel's cubes leave at once if they are past its total, which is one of those words. So commands that were recorded
with somewhat more cubes than a run needs serve many sizes.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from cubepy.dsl.types import HostArray
from cubepy.runtime.program import Program
from cubepy.runtime.replay.plan import Dispatch, Plan
from cubepy.runtime.sizes.expressions import evaluate
from cubepy.runtime.sizes.symbols import Symbols, highest, substituted, varies
from cubepy.runtime.sizes.table import Table

_SPARE_CUBES = 8


class RunSizes(NamedTuple):
    dims: tuple[int, ...]
    words: HostArray
    cubes: tuple[int, ...]  # for each variable number of cubes, how many to record
    bytes: dict[int, int]  # of the inputs and outputs that vary
    values: list[int]  # of the table's expressions


class Sizing:
    def __init__(self, symbols: Symbols, plan: Plan[Program], ports: Mapping[int, int], table: Table) -> None:
        """`ports` has the bytes of the inputs and outputs that vary, by their buffers."""
        counts = dict.fromkeys(each.cubes for each in plan.dispatches if varies(each.cubes))
        self._symbols, self._places = symbols, {count: k for k, count in enumerate(counts)}
        self._most, self._cubes = list(map(highest, counts)), list(map(table.number, counts))
        self._words = list(map(table.number, plan.words))
        self.ports = {slot: table.number(size) for slot, size in ports.items()}
        self._guards, self._expressions = table.guards, table.expressions
        self._recorded: dict[tuple[bool, ...], list[tuple[int, ...]]] = {}  # by which dispatches run
        for dispatch in plan.dispatches:  # so that no later size waits for the driver's compiler
            dispatch.program.awaited_pipeline()

    def at(self, dims: tuple[int, ...]) -> RunSizes | None:
        """None where a guard fails."""
        values = evaluate(self._expressions, dims)
        if not all(map(values.__getitem__, self._guards)):
            return None
        words = np.array([values[k] & 0xFFFFFFFF for k in self._words], np.uint32)
        cubes = self._with_spares([values[k] for k in self._cubes])
        return RunSizes(dims, words, cubes, {slot: values[k] for slot, k in self.ports.items()}, values)

    def _with_spares(self, needed: list[int]) -> tuple[int, ...]:
        known = self._recorded.setdefault(tuple(map(bool, needed)), [])
        for counts in known:
            if all(n <= count <= n + n // 2 + 2 * _SPARE_CUBES for n, count in zip(needed, counts, strict=True) if n):
                return counts
        roomy = (n and min(n + n // 4 + _SPARE_CUBES, most) for n, most in zip(needed, self._most, strict=True))
        known.append(tuple(roomy))
        return known[-1]

    def dispatches(self, planned: Sequence[Dispatch[Program]], sizes: RunSizes) -> list[Dispatch[Program]]:
        """Those that run at these sizes, with plain numbers."""
        found, evaluator = [], self._symbols.evaluator(sizes.dims)
        for program, buffers, scalars, cubes, label in planned:
            if cubes := sizes.cubes[self._places[cubes]] if varies(cubes) else cubes:
                metadata = [substituted(last, evaluator) for last in scalars[-1:]]
                found.append(Dispatch(program, buffers, scalars[:-1] + metadata, cubes, label))
        return found
