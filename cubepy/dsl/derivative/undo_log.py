"""Lets a unit put back what it overwrote in an array, so that a loop which read the array can be run again.

Each store first notes the old element, unless the same store last wrote the same element. So a loop that keeps updating
`x[i]` takes one entry, and a checkpoint holds such elements itself.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from cubepy.dsl.derivative import addresses
from cubepy.dsl.derivative.arguments import Arguments
from cubepy.dsl.derivative.gradient_path import refuse
from cubepy.dsl.ir import Builder, Instruction, Memory, Op, Return, Value, Variable
from cubepy.dsl.ir.nodes import Site, TileGeometry
from cubepy.dsl.types import I32, ScalarType, element_of, widened

_ADVICE = "Write to another array than the one that is read, or keep the values in a `cb.local` array."


def as_word(build: Builder, value: Value) -> Value:
    return build.bitcast(build.convert(value, widened(value.type)), I32)


def from_word(build: Builder, word: Value, dtype: ScalarType) -> Value:
    return build.convert(build.bitcast(word, widened(dtype)), dtype)


class UndoLog:
    def __init__(self, arguments: Arguments, number: int, array: Memory, stores: Sequence[Instruction]) -> None:
        if isinstance(arguments.geometry, TileGeometry) or element_of(array.element).size > 4:
            refuse(stores[0], f"this overwrites `{array.name}`, whose old values a loop needs", _ADVICE)
        self.arguments, self.build, self.number, self.array = arguments, arguments.build, number, array
        self.length = Variable("logged", I32)
        # For each lane of each store, the position that it last wrote, and room for the element there.
        self.latest = {
            (store, lane): (Variable("position", I32), Variable("element", array.element))
            for store in stores
            for lane in range(addresses.moved_lanes(store))
        }
        self.variables = [Variable("mark", I32), *(each for pair in self.latest.values() for each in pair)]

    def start(self) -> None:
        self.build.set(self.length, 0)
        for position, element in self.latest.values():
            self.build.set(position, -1)
            self.build.set(element, self.build.zero(element.type))

    def _entry(self, number: Value) -> tuple[Value, Value]:
        build, arguments = self.build, self.arguments
        entry = build.add(build.mul(arguments.capacity(), self.number), number)
        first = build.add(arguments.own_scratch(), build.mul(entry, 2))
        return first, build.add(first, 1)

    def note(self, store: Instruction, value: Callable[[Value], Value]) -> None:
        build, arguments = self.build, self.arguments
        for lane, (at, fits) in enumerate(addresses.elements(build, store, value, lambda: arguments.size(self.array))):
            last, _ = self.latest[store, lane]
            with build.when(build.all_of([fits, build.apply(Op.NE, at, build.get(last))])):
                length = build.get(self.length)
                with build.when(build.apply(Op.GE, length, arguments.capacity())):
                    build.emit(Op.REPORT, None, (), self._overflow(store))
                    build.block.append(Return())
                words = at, as_word(build, build.load(self.array, at))
                for index, word in zip(self._entry(length), words, strict=True):
                    build.store(arguments.scratch, index, word)
                build.set(self.length, build.add(length, 1))
                build.set(last, at)

    def _overflow(self, store: Instruction) -> Site:
        assert store.location is not None
        problem = f"one unit overwrites more of `{self.array.name}` than the backward pass has room to put back"
        return Site("assert", (store.location.explain(problem, _ADVICE),))

    def _written(self) -> Iterator[tuple[Value, Variable]]:
        for position, element in self.latest.values():
            at = self.build.get(position)
            with self.build.when(self.build.apply(Op.GE, at, 0)):
                yield at, element

    def gather(self) -> None:
        """Makes `variables` all that a checkpoint needs."""
        self.build.set(self.variables[0], self.build.get(self.length))
        for at, element in self._written():
            self.build.set(element, self.build.load(self.array, at))

    def rewind(self) -> None:
        """To the checkpoint that `variables` have been restored from."""
        build, dtype = self.build, self.array.element
        assert isinstance(dtype, ScalarType)
        with build.loop() as label:
            build.break_if(build.apply(Op.LE, build.get(self.length), build.get(self.variables[0])), label)
            length: Any = build.sub(build.get(self.length), 1)
            at, word = (build.load(self.arguments.scratch, index) for index in self._entry(length))
            build.store(self.array, at, from_word(build, word, dtype))
            build.set(self.length, length)
        for at, element in self._written():
            build.store(self.array, at, build.get(element))
