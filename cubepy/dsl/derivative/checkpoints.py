"""Runs a loop's turns in reverse order, each from the state that it began with.

That state is computed again from a few checkpoints, placed as in Griewank's binomial checkpointing: with `s` of them,
C(s + r, r) turns take `r` repetitions. So memory is fixed, and a loop may have any length.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from cubepy.dsl.derivative.arguments import Arguments
from cubepy.dsl.derivative.tile_rules import mapped
from cubepy.dsl.derivative.undo_log import UndoLog, as_word, from_word
from cubepy.dsl.frontend.entry import inline_helper
from cubepy.dsl.function import func
from cubepy.dsl.ir import Builder, Memory, Op, Space, Value, Variable
from cubepy.dsl.ir.tiles import Access
from cubepy.dsl.types import I32, TileType, lanes_of
from cubepy.errors import GradientError

_FEWEST_SLOTS, _MOST_SLOTS, _TILE_SLOTS = 4, 16, 8
_LOCAL_WORDS = 512  # that one loop's checkpoints may take in a unit, unless that leaves too few
MOST_UNROLLED = 32  # elements of an array that is copied or cleared


class Checkpoints:
    """Room for the contents of some places. Scalars are kept in the unit, and tiles in scratch memory."""

    def __init__(
        self, arguments: Arguments, places: Sequence[Any], logs: Mapping[Memory, UndoLog], is_single: bool
    ) -> None:
        self.arguments, self.build = arguments, arguments.build
        self.logs = [logs[place] for place in places if place in logs]
        held = [place for place in places if place not in logs] + [each for log in self.logs for each in log.variables]
        self.slots = 1 if is_single else _slots_for(held)
        self.stores = {place: self._room_for(place) for place in held}

    def _room_for(self, place: Variable | Memory) -> Variable | Memory | int:
        name = f"saved_{place.name}"
        if isinstance(place, Memory):
            return Memory(name, Space.LOCAL, place.element, place.length * self.slots)
        if self.slots == 1:
            return Variable(name, place.type)
        if not isinstance(place.type, TileType):
            return Memory(name, Space.LOCAL, place.type, self.slots)
        if place.type.element.size > 4:
            raise GradientError(f"a loop that carries a 64-bit tile, as `{place.name}` is, has no gradient. Use f32.")
        first = self.arguments.scratch_words
        self.arguments.scratch_words += math.prod(place.type.shape) * self.slots
        return first

    def _window(self, first: int, slot: Value, tile: TileType) -> list[Value]:
        build, (rows, columns) = self.build, tile.shape
        offset = build.add(build.add(self.arguments.own_scratch(), first), build.mul(slot, rows * columns))
        return [offset, *(build.constant(I32, number) for number in (columns, 1, rows, columns))]

    def save(self, slot: Value) -> None:
        build = self.build
        for log in self.logs:
            log.gather()
        for place, room in self.stores.items():
            if isinstance(room, Variable):
                build.set(room, build.get(place))
            elif isinstance(room, int):
                operands = *self._window(room, slot, place.type), mapped(build, as_word, build.get(place))
                build.emit(Op.TILE_STORE, None, operands, Access(1, 1), self.arguments.scratch)
            elif isinstance(place, Variable):
                build.store(room, slot, build.get(place))
            else:
                for k in build.each_index(place.length, MOST_UNROLLED):
                    build.store(room, build.add(build.mul(slot, place.length), k), build.load(place, k))

    def restore(self, slot: Value) -> None:
        build = self.build
        for place, room in self.stores.items():
            if isinstance(room, Variable):
                build.set(place, build.get(room))
            elif isinstance(room, int):
                build.set(place, self._tile(room, slot, place.type))
            elif isinstance(place, Variable):
                build.set(place, build.load(room, slot))
            else:
                for k in build.each_index(place.length, MOST_UNROLLED):
                    build.store(place, k, build.load(room, build.add(build.mul(slot, place.length), k)))
        for log in self.logs:
            log.rewind()

    def _tile(self, first: int, slot: Value, tile: TileType) -> Value:
        window, scratch = self._window(first, slot, tile), self.arguments.scratch
        words = self.build.emit(Op.TILE_LOAD, TileType(I32, tile.shape), window, Access(1, 1), scratch)
        return mapped(self.build, lambda build, word: from_word(build, word, tile.element), words)


def _slots_for(places: Sequence[Any]) -> int:
    if any(isinstance(getattr(place, "type", None), TileType) for place in places):
        return _TILE_SLOTS
    words = sum(p.length * lanes_of(p.element) if isinstance(p, Memory) else lanes_of(p.type) for p in places)
    return max(_FEWEST_SLOTS, min(_MOST_SLOTS, _LOCAL_WORDS // words))


@func
def _distance_to_next(turns: int, free: int) -> int:
    """How many of these turns to run before the next checkpoint, with so many slots free. With none, all."""
    repetitions, reach = 1, free + 2.0
    while free > 0 and reach < turns:
        repetitions += 1
        reach = reach * (free + 1 + repetitions) / repetitions
    return max(1, turns // (free + 1 + repetitions) * repetitions, repetitions - 1) if free > 0 else turns


def reverse_turns(
    build: Builder,
    count: Value,
    state: Checkpoints | None,
    advance: Callable[[Value], None],
    reverse: Callable[[Value], None],
) -> None:
    """`advance` runs the turn of a number forward, and `reverse` forward and then backward."""
    remaining, newest = Variable("remaining", I32), Variable("newest", I32)
    marks = Memory("marks", Space.LOCAL, I32, state.slots if state else 0)  # the turn that each checkpoint precedes
    build.set(remaining, count)
    if state:
        build.set(newest, 0)
        build.store(marks, build.zero(I32), build.zero(I32))
        state.save(build.zero(I32))
    with build.loop() as label:
        build.break_if(build.apply(Op.EQ, build.get(remaining), 0), label)
        build.set(remaining, turn := build.sub(build.get(remaining), 1))
        if state:
            _reach(build, turn, state, marks, newest, advance)
        reverse(turn)


def _reach(
    build: Builder, turn: Value, state: Checkpoints, marks: Memory, newest: Variable, advance: Callable[[Value], None]
) -> None:
    reached, goal = Variable("reached", I32), Variable("goal", I32)

    def set_out(at: Value, slot: Value) -> None:
        build.set(newest, slot)
        free = build.sub(build.constant(I32, state.slots - 1), slot)
        build.set(goal, build.add(at, inline_helper(build, _distance_to_next, I32, build.sub(turn, at), free)))

    slot = build.get(newest)
    slot = build.select(build.apply(Op.GT, build.load(marks, slot), turn), build.sub(slot, 1), slot)
    state.restore(slot)
    build.set(reached, start := build.load(marks, slot))
    set_out(start, slot)
    with build.loop() as label:
        build.break_if(build.apply(Op.EQ, at := build.get(reached), turn), label)
        with build.when(build.apply(Op.EQ, at, build.get(goal))):
            slot = build.add(build.get(newest), 1)
            state.save(slot)
            build.store(marks, slot, at)
            set_out(at, slot)
        advance(at)
        build.set(reached, build.add(at, 1))
