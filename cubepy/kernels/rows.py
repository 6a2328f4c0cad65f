"""One kernel for formulas that reduce rows and go on to use the results, such as softmax and layer norm.

A team holds a whole row in registers, so memory is read once however many reductions there are.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from cubepy.backends.driver import Limits
from cubepy.dsl.annotations import Array, Const, i32
from cubepy.dsl.function import func
from cubepy.dsl.intrinsics import CUBE_DIM, CUBE_POS, UNIT_POS
from cubepy.kernels.formula import Access, Fused, Operand, Recipe, Reduction, apply_step, fetch, positions, store_group
from cubepy.kernels.group_reduction import fold, largest_team, power_of_two_from, reduce_team
from cubepy.runtime.launch.kernel import kernel

MAX_REDUCTIONS = 4  # each takes shared memory
_MAX_TEAM = 512
_USUAL_HELD, _MAX_HELD = 16, 32  # elements per unit
_LONG_ROW = 8192


def longest_row(limits: Limits) -> int:
    return _MAX_HELD * largest_team(limits, _MAX_TEAM)


@func
def joined(parts: Any) -> Any:
    return tuple(item for part in parts for item in part)


@func
def fetch_row(operand: Operand, row: int, width: int, places: Any, lanes: int) -> Any:
    if operand.walk.per_row:
        return fetch(operand, row, 1)
    first = 0 if operand.walk.access is Access.REPEAT else row * width
    return joined(tuple(fetch(operand, first + min(place, width - 1), lanes) for place in places))


@func
def reduce_row(step: Any, held: Any, is_real: Any, lanes: int, team: int) -> Any:
    how = step.function
    own = tuple(
        how.dtype(held[n % len(held)]) if is_real[n // lanes] else how.dtype(how.neutral)
        for n in range(len(is_real) * lanes)
    )
    return (step.dtype(reduce_team(fold(own, how), team, how)),)


class Rows(NamedTuple):
    """A formula over rows of `width` groups. A unit with no group of its own repeats a real one, and stores nothing."""

    fused: Fused
    width: i32
    team: Const[int]
    turns: Const[int]
    reduces: Const[tuple[bool, ...]]

    @func
    def places(self) -> Any:
        """This unit's groups within its row."""
        return tuple(turn * self.team + UNIT_POS % self.team for turn in range(self.turns))

    @func
    def evaluate(self, row: int) -> Any:
        """For each result, what this unit holds of it. The whole cube must call this."""
        fused, width, places = self.fused, self.width, self.places()
        lanes, is_real = fused.lanes, tuple(place < width for place in places)
        groups = tuple(row * width + min(place, width - 1) for place in places)
        values: Any = (
            *(((),) * len(fused.operands)),
            *tuple(
                positions(w, row, 1) if w.per_row else joined(tuple(positions(w, group, lanes) for group in groups))
                for w in fused.counters
            ),
            *tuple((scalar,) for scalar in fused.scalars),
        )
        for step, reduces in zip(fused.steps, self.reduces, strict=True):
            for k in step.operands:  # only now, since until then an operand would take up registers
                if len(values[k]) == 0:
                    values = (*values[:k], fetch_row(fused.operands[k], row, width, places, lanes), *values[k + 1 :])
            held = values[step.operands[0]]
            made = reduce_row(step, held, is_real, lanes, self.team) if reduces else apply_step(step, values)
            values = (*values, made)
        return tuple(values[result] for result, _ in fused.results)

    @func
    def store_elements(self, out: Array[Any], row: int, held: Any) -> None:
        lanes = self.fused.lanes
        spread = tuple(out.dtype(value) for value in held) * (self.turns * lanes // len(held))
        for turn, place in enumerate(self.places()):
            if place < self.width:
                store_group(out, row * self.width + place, spread[turn * lanes : (turn + 1) * lanes])

    @func
    def store(self, row: int, results: Any) -> None:
        """The first results, as many as there are `outs`."""
        for k, out in enumerate(self.fused.outs):
            if not self.fused.results[k][1]:
                self.store_elements(out, row, results[k])
            elif UNIT_POS % self.team == 0:
                out[row] = results[k][0]


@kernel(checked=False)
def fused_rows(rows: Rows, count: i32) -> None:
    row = CUBE_POS * (CUBE_DIM // rows.team) + UNIT_POS // rows.team
    results = rows.evaluate(min(row, count - 1))
    if row < count:
        rows.store(row, results)


def bind(recipe: Recipe, length: int, lanes: int, team: int) -> Rows:
    reduces = tuple(isinstance(step.function, Reduction) for step in recipe.formula.steps)
    width = length // lanes
    return Rows(recipe.bind(lanes, length), width, team, power_of_two_from(-(-width // team)), reduces)


def apply(recipe: Recipe, rows: int, length: int) -> None:
    driver = recipe.outs[0].stream.queue.driver
    lanes = next(count for count in (recipe.lanes_for(length), 4, 1) if length % count == 0)
    width = length // lanes
    # Short rows get a unit for each group, which also makes fewer kernels to compile.
    usual_turns = 1 if width <= 128 else (_USUAL_HELD if length < _LONG_ROW else _MAX_HELD) // lanes
    team = min(largest_team(driver.limits, _MAX_TEAM), power_of_two_from(-(-width // usual_turns)))
    team = team if team > 128 else next(size for size in (2, 8, 32, 128) if size >= team)
    units = max(team, driver.target.forall_units)
    fused_rows[-(-rows * team // units), units](bind(recipe, length, lanes, team), rows)
