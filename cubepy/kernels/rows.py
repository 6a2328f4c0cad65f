"""One kernel for formulas that reduce rows and go on to use the results, such as softmax and layer norm.

A group of units holds a whole row in registers, so memory is read once however many reductions there are.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from cubepy.dsl.annotations import Array, Const, i32
from cubepy.dsl.function import func
from cubepy.dsl.intrinsics import CUBE_DIM, CUBE_POS, UNIT_POS
from cubepy.kernels.formula import Access, Fused, Recipe, Reduction, Source, apply_step, fetch, positions
from cubepy.kernels.group_reduction import fold, reduce_group
from cubepy.kernels.heuristics.occupancy import limits_of, power_of_two_from, usual_cube_size
from cubepy.kernels.heuristics.reductions import are_few_long_rows, fused_row_group_size
from cubepy.kernels.layout import store_lanes
from cubepy.runtime.launch.kernel import kernel
from cubepy.runtime.sizes.ranges import by_range
from cubepy.runtime.sizes.symbols import highest

MAX_REDUCTIONS = 4  # each takes shared memory
_SHORT_ROW = 32  # below which variable lengths share a kernel


@func
def joined(parts: Any) -> Any:
    return tuple(item for part in parts for item in part)


@func
def fetch_row(operand: Source, row: int, width: int, places: Any, lanes: int, is_early: bool) -> Any:
    """NVIDIA's compiler puts a load off until it is used, unless it has a condition."""
    if operand.walk.per_row:
        return fetch(operand, row, 1)
    first = 0 if operand.walk.access is Access.REPEAT else row * width
    if is_early:
        zeros = (operand.data.dtype(0),) * lanes
        return joined(tuple(fetch(operand, first + place, lanes) if place < width else zeros for place in places))
    return joined(tuple(fetch(operand, first + min(place, width - 1), lanes) for place in places))


@func
def reduce_row(step: Any, held: Any, is_real: Any, lanes: int, group_size: int) -> Any:
    how = step.function
    own = tuple(
        how.dtype(held[n % len(held)]) if is_real[n // lanes] else how.dtype(how.neutral)
        for n in range(len(is_real) * lanes)
    )
    return (step.dtype(reduce_group(fold(own, how), group_size, how)),)


class Rows(NamedTuple):
    """A formula over rows of `width` vectors. A unit with none of its own repeats a real one, and stores nothing."""

    fused: Fused
    width: i32
    group_size: Const[int]
    turns: Const[int]
    reduces: Const[tuple[bool, ...]]

    @func
    def places(self) -> Any:
        """This unit's vectors within its row."""
        return tuple(turn * self.group_size + UNIT_POS % self.group_size for turn in range(self.turns))

    @func
    def evaluate(self, row: int, loads_first: bool) -> Any:
        """For each result, what this unit holds of it. The whole cube must call this.

        To load all first saves a wait for memory after each reduction, and takes more registers.
        """
        fused, width, places = self.fused, self.width, self.places()
        lanes, is_real = fused.lanes, tuple(place < width for place in places)
        vectors = tuple(row * width + min(place, width - 1) for place in places)
        values: Any = (
            *tuple(fetch_row(each, row, width, places, lanes, True) if loads_first else () for each in fused.operands),
            *tuple(
                positions(w, row, 1) if w.per_row else joined(tuple(positions(w, vector, lanes) for vector in vectors))
                for w in fused.counters
            ),
            *tuple((scalar,) for scalar in fused.scalars),
        )
        for step, reduces in zip(fused.steps, self.reduces, strict=True):
            for k in step.operands:
                if len(values[k]) == 0:
                    fetched = fetch_row(fused.operands[k], row, width, places, lanes, False)
                    values = (*values[:k], fetched, *values[k + 1 :])
            held = values[step.operands[0]]
            made = reduce_row(step, held, is_real, lanes, self.group_size) if reduces else apply_step(step, values)
            values = (*values, made)
        return tuple(values[result] for result, _ in fused.results)

    @func
    def store_elements(self, out: Array[Any], row: int, held: Any) -> None:
        lanes = self.fused.lanes
        spread = tuple(out.dtype(value) for value in held) * (self.turns * lanes // len(held))
        for turn, place in enumerate(self.places()):
            if place < self.width:
                store_lanes(out, row * self.width + place, spread[turn * lanes : (turn + 1) * lanes])

    @func
    def store(self, row: int, results: Any) -> None:
        """The first results, as many as there are `outs`."""
        for k, out in enumerate(self.fused.outs):
            if not self.fused.results[k][1]:
                self.store_elements(out, row, results[k])
            elif UNIT_POS % self.group_size == 0:
                out[row] = results[k][0]


@kernel(checked=False)
def fused_rows(rows: Rows, count: i32, are_few: Const[bool]) -> None:
    row = CUBE_POS * (CUBE_DIM // rows.group_size) + UNIT_POS // rows.group_size
    results = rows.evaluate(min(row, count - 1), are_few)
    if row < count:
        rows.store(row, results)


def bind(recipe: Recipe, length: int, lanes: int, group_size: int, longest: int = 0) -> Rows:
    """A variable length is at most `longest`."""
    reduces = tuple(isinstance(step.function, Reduction) for step in recipe.formula.steps)
    turns = power_of_two_from(-(-((longest or length) // lanes) // group_size))
    return Rows(recipe.bind(lanes, length), length // lanes, group_size, turns, reduces)


def apply(recipe: Recipe, rows: int, length: int) -> None:
    lanes = next(count for count in (recipe.lanes_for(length), 4, 1) if length % count == 0)
    limits = limits_of(recipe.outs[0])

    def choose(top: int) -> tuple[int, int, bool]:
        are_few = are_few_long_rows(highest(rows), top, limits)
        return fused_row_group_size(top, lanes, are_few, limits), top, are_few

    for _, (group_size, longest, are_few) in by_range(length, _SHORT_ROW, choose):
        units = max(group_size, usual_cube_size(recipe.outs[0]))
        bound = bind(recipe, length, lanes, group_size, longest)
        fused_rows[-(-rows * group_size // units), units](bound, rows, are_few)
