"""The cube that tiles are lowered for: where a unit is, the scratch memory that units share, and the barriers."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, TypeAlias

from cubepy.dsl.ir import Builder, Constant, Memory, Op, Space, Value
from cubepy.dsl.ir.opcodes import ARITHMETIC
from cubepy.dsl.tiles.layouts import Layout, Spread
from cubepy.dsl.tiles.planning import Plan, cell_of
from cubepy.dsl.types import BOOL, I32, U32, ScalarType, widened

Place: TypeAlias = tuple[int, int]
Elements: TypeAlias = dict[Place, Value]  # a unit's share of a tile, by the offsets of its layout

# Accesses since the last barrier, each a memory and whether it was written. None stands for any.
Pending: TypeAlias = frozenset[tuple[Memory, bool]] | None


class Cube:
    def __init__(self, build: Builder, plan: Plan) -> None:
        self.build, self.plan = build, plan
        self.plane_bits = (plan.plane_size or 1).bit_length() - 1
        self.pending: Pending = frozenset()
        self.uniform: set[Value] = set()  # values that later passes can see to be the same in all units
        self._scratch: dict[tuple[ScalarType, str], Memory] = {}

    def number(self, value: int) -> Value:
        return self.build.constant(I32, value)

    def position(self, name: str) -> Value:
        return self.build.emit(Op.POSITION, I32, detail=name)

    @property
    def unit(self) -> Value:
        """Made from the plane's number, where planes are used, so that its low bits surely are the lane."""
        if not self.plane_bits:
            return self.position("UNIT_POS")
        first = self.build.mul(self.position("PLANE_POS"), 1 << self.plane_bits)
        return self.build.add(first, self.position("UNIT_POS_PLANE"))

    def origin(self, spread: Spread, of_plane: bool = False) -> Value:
        """This unit's first coordinate, or that of its plane."""
        build, total = self.build, self.number(0)
        source, skipped = (self.position("PLANE_POS"), self.plane_bits) if of_plane else (self.unit, 0)
        fields: list[list[int]] = []  # neighbouring bits with doubling weights are taken out together
        for bit, weight in spread.bits:
            if fields and (bit, weight) == (fields[-1][0] + fields[-1][2], fields[-1][1] << fields[-1][2]):
                fields[-1][2] += 1
            elif bit >= skipped:
                fields.append([bit, weight, 1])
        for bit, weight, count in fields:
            taken = build.apply(Op.AND, build.apply(Op.SHR, source, bit - skipped), (1 << count) - 1)
            total = build.add(total, build.mul(taken, weight))
        return total

    def coordinate(self, spread: Spread, offset: int) -> Value:
        return self.build.add(self.origin(spread), offset)

    def is_before(self, spread: Spread, offset: int, end: Any) -> Value:
        """Whether that coordinate is less than `end`, a number or a value."""
        end = getattr(end, "value", end)
        if isinstance(end, int) and not offset < end <= offset + spread.reach:
            return self.build.constant(BOOL, offset < end)
        return self.build.apply(Op.LT, self.coordinate(spread, offset), end)

    def is_inside(self, layout: Layout, place: Place, ends: Sequence[Any]) -> Value:
        return self.build.all_of([self.is_before(*each) for each in zip(layout, place, ends, strict=True)])

    def is_owner(self, layout: Layout) -> Value:
        """Whether this is the first of the units that hold the same elements."""
        spare = self.plan.units - 1 - sum(1 << bit for spread in layout for bit, _ in spread.bits)
        return self.build.apply(Op.EQ, self.build.apply(Op.AND, self.unit, spare), 0)

    def scratch(self, cell: ScalarType, length: int, name: str = "scratch") -> Memory:
        """Partial results have their own, since in WGSL one write of a scalar would split every vector."""
        memory = self._scratch.setdefault((cell, name), Memory(name, Space.SHARED, cell))
        memory.length = max(memory.length, length)
        return memory

    def to_cell(self, value: Value, cell: ScalarType) -> Value:
        if cell is not U32:
            return self.build.convert(value, cell)
        return self.build.bitcast(self.build.convert(value, widened(value.type)), U32)

    def from_cell(self, value: Value, dtype: ScalarType) -> Value:
        return self.build.convert(self.build.bitcast(value, widened(dtype)) if value.type is U32 else value, dtype)

    def touch(self, *memories: Memory, writes: bool = False) -> None:
        """Call it where every unit is, before they access the memories. It adds a barrier if that could race."""
        shared = [
            m for m in memories if m.space is Space.SHARED or (m.space is Space.BUFFER and m in self.plan.written)
        ]
        if not shared:
            return
        if self.pending is None or any(memory in shared and (wrote or writes) for memory, wrote in self.pending):
            self.build.emit(Op.BARRIER, None, detail=True)
            self.pending = frozenset()
        self.pending |= {(memory, writes) for memory in shared}

    def _is_uniform(self, value: Value, depth: int = 8) -> bool:
        if isinstance(value, Constant) or value in self.uniform:
            return True
        return depth > 0 and value.op in ARITHMETIC and all(self._is_uniform(arg, depth - 1) for arg in value.args)

    def broadcast(self, value: Value) -> Value:
        """The first unit's value, in a form that later passes can see to be the same in all."""
        if self._is_uniform(value):
            return value
        build, memory = self.build, self.scratch(cell_of(value.type), 1, "partials")
        self.touch(memory, writes=True)
        with build.when(build.apply(Op.EQ, self.unit, 0)):
            build.store(memory, self.number(0), self.to_cell(value, cell_of(value.type)))
        self.touch(memory)
        return self.from_cell(build.load(memory, self.number(0)), value.type)

    def of_first(self, values: Sequence[Value], bits: Sequence[int]) -> list[list[Value]]:
        """As `among`, where the other bits make no difference. So a few units write, and all read the same places."""
        build, cell, count = self.build, cell_of(values[0].type), 1 << len(bits)
        numbering = Spread(tuple((bit, 1 << k) for k, bit in enumerate(bits)))
        at_once, gathered = self.plan.partials // count, []
        for start in range(0, len(values), at_once):
            batch = values[start : start + at_once]
            memory = self.scratch(cell, len(batch) * count, "partials")
            self.touch(memory, writes=True)
            with build.when(self.is_owner(Layout(Spread(), numbering))):
                for k, value in enumerate(batch):
                    build.store(memory, self.coordinate(numbering, k * count), self.to_cell(value, cell))
            self.touch(memory)
            for k, value in enumerate(batch):
                loaded = (build.load(memory, self.number(k * count + n)) for n in range(count))
                gathered.append([self.from_cell(each, value.type) for each in loaded])
        return gathered

    def among(self, values: Sequence[Value], bits: Sequence[int]) -> list[list[Value]]:
        """For each value, those of all the units that differ from this one only in `bits`, in order."""
        build, units, cell = self.build, self.plan.units, cell_of(values[0].type)
        if len(bits) == 1 and bits[0] < self.plane_bits and cell is U32:
            lane = build.convert(self.position("UNIT_POS_PLANE"), U32)
            lanes = build.apply(Op.AND, lane, ~(1 << bits[0])), build.apply(Op.OR, lane, 1 << bits[0])
            return [[build.emit(Op.PLANE_SHUFFLE, value.type, (value, each)) for each in lanes] for value in values]
        first = build.apply(Op.AND, self.unit, ~sum(1 << bit for bit in bits))
        distances = functools.reduce(lambda found, bit: found + [d + (1 << bit) for d in found], bits, [0])
        at_once, gathered = self.plan.partials // units, []
        for start in range(0, len(values), at_once):
            batch = values[start : start + at_once]
            memory = self.scratch(cell, len(batch) * units, "partials")
            self.touch(memory, writes=True)
            for k, value in enumerate(batch):
                build.store(memory, build.add(self.unit, k * units), self.to_cell(value, cell))
            self.touch(memory)
            for k, value in enumerate(batch):
                loaded = (build.load(memory, build.add(first, k * units + distance)) for distance in distances)
                gathered.append([self.from_cell(each, value.type) for each in loaded])
        return gathered
