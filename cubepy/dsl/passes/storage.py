"""Gives each memory the one element type, its *cell*, that a shader can declare.

A kernel may see a memory as scalars and as vectors of any width. The cell is the widest access
that keeps writes exact, so vector accesses stay single 16-byte moves. Scalars narrower than 32
bits are packed into u32 words, in memory and in vectors alike.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace
from typing import Any

from cubepy.dsl.ir import Instruction, Memory, Module, Op, Rewriter, Space, Value, Variable, instructions
from cubepy.dsl.ir.opcodes import FRAGMENT_OPS
from cubepy.dsl.target import Target
from cubepy.dsl.types import (
    F16,
    FRAGMENT_ALIGNMENT,
    U32,
    ScalarType,
    Type,
    VectorType,
    element_of,
    lanes_of,
    with_lanes,
)


def lay_out_storage(module: Module, target: Target) -> Module:
    return _Storage(module, target).run()


def _is_packed(type_: Any) -> bool:
    return isinstance(type_, VectorType) and type_.element.size < 4


def _in_words(type_: Any) -> Any:
    return with_lanes(U32, -(-type_.size // 4)) if _is_packed(type_) else type_


def _accessed(access: Instruction) -> Any:
    return access.args[-1].type if access.op in (Op.STORE, Op.FRAGMENT_STORE) else access.type


def _widest(uses: list[Instruction], element: ScalarType) -> int:
    return max((_accessed(use).size for use in uses if use.op in (Op.LOAD, Op.STORE)), default=element.size)


class _Storage(Rewriter):
    def __init__(self, module: Module, target: Target) -> None:
        super().__init__(module)
        self.target = target
        self.has_f16 = "f16" in target.features
        accesses: dict[Any, list[Instruction]] = defaultdict(list)
        for instruction in instructions(module.body):
            accesses[instruction.place].append(instruction)
        # Arrays lie end to end in shared memory, each aligned only to its cell, and a fragment needs 16 bytes.
        has_fragments = any(use.op in FRAGMENT_OPS for uses in accesses.values() for use in uses)
        self.granule = FRAGMENT_ALIGNMENT if has_fragments else 1
        self.places = {place: self.laid_out(place, uses) for place, uses in accesses.items() if place is not None}

    def laid_out(self, place: Any, uses: list[Instruction]) -> Any:
        if isinstance(place, Variable):
            return replace(place, type=_in_words(place.type))
        if place.space is Space.LOCAL:
            return replace(place, element=_in_words(place.element))
        cell = self.cell(place, uses)
        # The last vector may reach past the last element, and must not land in another array.
        reach = max(cell.size, _widest(uses, place.element), self.granule)
        return replace(place, element=cell, length=-(-place.length * place.element.size // reach) * reach // cell.size)

    def cell(self, memory: Any, uses: list[Instruction]) -> ScalarType | VectorType:
        element: ScalarType = memory.element
        widest = _widest(uses, element)
        narrowest_write = min((_accessed(use).size for use in uses if use.op is Op.STORE), default=widest)
        if any(use.op is Op.ATOMIC for use in uses):
            return element
        if element.size < 4:
            feeds_fragments = memory.space is Space.SHARED and any(use.op in FRAGMENT_OPS for use in uses)
            is_native = self.has_f16 if element is F16 else feeds_fragments
            if (is_native and narrowest_write < 4) or (memory.space is Space.SHARED and widest < 4):
                return element  # a later pass widens one that is not native
            if narrowest_write < 4:
                return U32  # written with atomics
            element = U32
        return with_lanes(element, (widest if self.target.lane_stores else narrowest_write) // element.size)

    def instruction(self, old: Instruction, args: list[Value]) -> Value | None:
        build, place = self.build, self.places.get(old.place)
        if old.op is Op.CONSTRUCT and _is_packed(old.type):
            return self.pack(args)
        if old.op is Op.EXTRACT and _is_packed(old.args[0].type):
            return self.unpack(args[0], old.type, old.detail)
        if isinstance(place, Memory) and place.space is not Space.LOCAL:
            if old.op is Op.LOAD:
                return self.load(place, args[0], old.type)
            if old.op is Op.STORE:
                self.store(place, args[0], args[1], old.args[1].type)
                return None
            if old.op in (Op.FRAGMENT_LOAD, Op.FRAGMENT_STORE):
                per_cell = place.element.size // old.place.element.size  # type: ignore[union-attr]
                args[:2] = [self.divided(number, per_cell)[0] for number in args[:2]]
        return build.emit(old.op, _in_words(old.type), args, old.detail, place)

    def pack(self, lanes: list[Value]) -> Value:
        build, dtype = self.build, lanes[0].type
        per_word, words = 4 // dtype.size, []
        for first in range(0, len(lanes), per_word):
            group = lanes[first : first + per_word]
            if dtype is F16 and self.has_f16:
                words.append(build.bitcast(build.construct([*group, build.zero(F16)][:2]), U32))
                continue
            word: Value = build.constant(U32, 0)
            for k, lane in enumerate(group):
                word = build.apply(
                    Op.OR, word, build.apply(Op.SHIFT_LEFT, build.emit(Op.TO_BITS, U32, [lane]), k * dtype.bits)
                )
            words.append(word)
        return build.construct(words)

    def unpack(self, words: Value, dtype: ScalarType, lane: int) -> Value:
        build = self.build
        position, k = divmod(lane, 4 // dtype.size)
        word = build.extract(words, position)
        if dtype is F16 and self.has_f16:
            return build.extract(build.bitcast(word, VectorType(F16, 2)), k)
        return build.emit(Op.FROM_BITS, dtype, [build.apply(Op.SHIFT_RIGHT, word, k * dtype.bits)])

    def divided(self, index: Value, by: int) -> tuple[Value, Value]:
        """The quotient and remainder by a power of two."""
        return self.build.apply(Op.SHIFT_RIGHT, index, by.bit_length() - 1), self.build.apply(Op.AND, index, by - 1)

    def addresses(self, memory: Any, index: Value, size: int) -> tuple[Type, list[tuple[Value, ...]]]:
        """The pieces of an access of `size` bytes: their type, and where each is."""
        build, cell = self.build, memory.element
        piece = cell if size >= cell.size else element_of(cell)
        count = size // piece.size
        positions = [build.add(build.mul(index, count), k) for k in range(count)]
        return piece, [(p,) if piece == cell else self.divided(p, lanes_of(cell)) for p in positions]

    def within_word(self, index: Value, dtype: ScalarType) -> tuple[Value, Value]:
        """The word that holds a narrow scalar, and the scalar's first bit in it."""
        word, k = self.divided(index, 4 // dtype.size)
        return word, self.build.mul(self.build.cast(k, U32), dtype.bits)

    def load(self, memory: Memory, index: Value, type_: Any) -> Value:
        build, cell = self.build, element_of(memory.element)
        if type_.size < cell.size:
            word, shift = self.within_word(index, type_)
            return build.emit(Op.FROM_BITS, type_, [build.apply(Op.SHIFT_RIGHT, self.load(memory, word, U32), shift)])
        piece, addresses = self.addresses(memory, index, type_.size)
        pieces = [build.emit(Op.LOAD, piece, address, place=memory) for address in addresses]
        lanes = [lane for each in pieces for lane in build.lanes(each)]
        return self.pack(lanes) if _is_packed(type_) and cell.size < 4 else build.construct(lanes)

    def store(self, memory: Memory, index: Value, value: Value, type_: Any) -> None:
        build, cell = self.build, element_of(memory.element)
        if type_.size < cell.size:
            # Other units may be writing the rest of the word.
            word, shift = self.within_word(index, type_)
            mask = build.apply(Op.SHIFT_LEFT, build.constant(U32, (1 << type_.bits) - 1), shift)
            build.atomic("and", memory, word, build.invert(mask))
            build.atomic("or", memory, word, build.apply(Op.SHIFT_LEFT, build.emit(Op.TO_BITS, U32, [value]), shift))
            return
        is_split = _is_packed(type_) and cell.size < 4
        lanes = [self.unpack(value, cell, k) for k in range(type_.lanes)] if is_split else build.lanes(value)
        piece, addresses = self.addresses(memory, index, type_.size)
        for k, address in enumerate(addresses):
            part = build.construct(lanes[k * lanes_of(piece) : (k + 1) * lanes_of(piece)])
            build.emit(Op.STORE, None, (*address, part), place=memory)
