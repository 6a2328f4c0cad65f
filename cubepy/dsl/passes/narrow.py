"""Computes i8, u8, bf16, and f16 where the device lacks it, in 32 bits.

A register always holds a value that the narrow type could: each result is wrapped or rounded. Only fragments, and
the shared memory that they are loaded from, keep real bf16. What enters those is already rounded, so the cast is exact.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from cubepy.dsl.ir import Constant, Instruction, Memory, Module, Op, Rewriter, Space, Value, Variable, instructions
from cubepy.dsl.ir.nodes import types_in
from cubepy.dsl.ir.opcodes import FRAGMENT_OPS
from cubepy.dsl.passes.arithmetic import LoweringBuilder, inline_polyfill
from cubepy.dsl.polyfills import halves
from cubepy.dsl.target import Target
from cubepy.dsl.types import BF16, BOOL, F16, F32, I8, I32, U8, U32, ScalarType, VectorType, widened

_MAY_LEAVE_RANGE = {Op.ADD, Op.SUB, Op.MUL, Op.NEG, Op.FMA, Op.NOT, Op.SHIFT_LEFT, Op.CAST}


def widen_narrow_types(module: Module, target: Target) -> Module:
    pass_ = _Narrow(module, target)
    used = instructions(module.body)
    needed = (
        not pass_.emulated.isdisjoint(types_in(used))
        or not {Op.FROM_BITS, Op.TO_BITS}.isdisjoint(i.op for i in used)
        or any(map(_is_shared_bool, {i.place for i in used}))
    )
    return pass_.run() if needed else module


def _is_shared_bool(place: Any) -> bool:
    """These are kept as words: through wgpu, NVIDIA's driver reads them all as false."""
    return isinstance(place, Memory) and place.space is Space.SHARED and place.element is BOOL


class _Narrow(Rewriter):
    def __init__(self, module: Module, target: Target) -> None:
        super().__init__(module)
        # Comparisons and divisions are lowered already.
        self.target = replace(target, strict_floats=True)
        self.build = LoweringBuilder(self.target, in_polyfill=True)
        self.emulated = {I8, U8, BF16} | ({F16} if "f16" not in target.features else set())
        self.places: dict[Any, Any] = {None: None}
        self.fragment_memories = {i.place for i in instructions(module.body) if i.op in FRAGMENT_OPS} - {None}

    def wide(self, type_: Any) -> Any:
        return widened(type_) if type_ in self.emulated else type_

    def constant(self, old: Constant) -> Value:
        return self.build.constant(self.wide(old.type), old.value)

    def instruction(self, old: Instruction, args: list[Value]) -> Value | None:
        if old.op is Op.FROM_BITS:
            return self.from_bits(args[0], old.type)
        if old.op is Op.TO_BITS:
            return self.to_bits(args[0], old.args[0].type)
        if _is_shared_bool(old.place):
            return self.through_words(old, args)
        if old.op in FRAGMENT_OPS or old.place in self.fragment_memories:
            return self.as_it_is(old, args)
        if old.place not in self.places:
            field = "type" if isinstance(old.place, Variable) else "element"
            self.places[old.place] = replace(old.place, **{field: self.wide(getattr(old.place, field))})
        result = self.build.emit(old.op, self.wide(old.type), args, old.detail, self.places[old.place])
        if old.type in self.emulated and old.op in _MAY_LEAVE_RANGE:
            return self.from_bits(self.to_bits(result, old.type), old.type)
        return result

    def as_it_is(self, old: Instruction, args: list[Value]) -> Value:
        build = self.build
        args = [build.cast(arg, BF16) if was.type is BF16 else arg for arg, was in zip(args, old.args, strict=True)]
        result = build.emit(old.op, old.type, args, old.detail, old.place)
        return build.cast(result, F32) if old.type is BF16 else result

    def through_words(self, access: Instruction, args: list[Value]) -> Value | None:
        build, words = self.build, self.places.setdefault(access.place, replace(access.place, element=U32))
        if access.op is Op.LOAD:
            return build.convert(build.load(words, args[0]), BOOL)
        build.store(words, args[0], build.convert(args[1], U32))
        return None

    def to_bits(self, value: Value, dtype: ScalarType) -> Value:
        build = self.build
        if dtype is BOOL:
            return build.convert(value, U32)
        if dtype.is_integer:
            return build.apply(Op.AND, build.cast(value, U32), 0xFF)
        if dtype not in self.emulated:
            return build.bitcast(build.construct([value, build.zero(F16)]), U32)
        return inline_polyfill(build, self.target, halves.f16_bits if dtype is F16 else halves.bf16_bits, U32, value)

    def from_bits(self, bits: Value, dtype: ScalarType) -> Value:
        build = self.build
        if dtype is I8:
            return build.apply(Op.SHIFT_RIGHT, build.cast(build.apply(Op.SHIFT_LEFT, bits, 24), I32), 24)
        if dtype.size == 1:
            return build.convert(build.apply(Op.AND, bits, 0xFF), self.wide(dtype))
        if dtype is BF16:
            return build.bitcast(build.apply(Op.SHIFT_LEFT, bits, 16), F32)
        if dtype not in self.emulated:
            return build.extract(build.bitcast(bits, VectorType(F16, 2)), 0)
        return inline_polyfill(build, self.target, halves.f16_value, F32, bits)
