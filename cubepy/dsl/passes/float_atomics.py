"""Float atomics that a device lacks, as compare-and-swap loops on the same bits seen as u32."""

from __future__ import annotations

from dataclasses import replace

from cubepy.dsl.ir import Instruction, Memory, Module, Op, Rewriter, Space, Value, Variable, instructions
from cubepy.dsl.target import Target
from cubepy.dsl.types import F32, U32, ScalarType, lanes_of, with_lanes


def lower_float_atomics(module: Module, target: Target) -> Module:
    def is_native(atomic: Instruction) -> bool:
        return "float_atomics" in target.features and atomic.place.space is Space.BUFFER and atomic.detail == "add"

    atomics = [i for i in instructions(module.body) if i.op is Op.ATOMIC and i.type is F32]
    retyped = {i.place: replace(i.place, element=U32) for i in atomics if not is_native(i)}
    return _FloatAtomics(module, retyped).run() if retyped else module


class _FloatAtomics(Rewriter):
    def __init__(self, module: Module, retyped: dict[Memory, Memory]) -> None:
        super().__init__(module)
        self.retyped = retyped

    def instruction(self, old: Instruction, args: list[Value]) -> Value | None:
        build, memory = self.build, self.retyped.get(old.place)
        if memory is None:
            return super().instruction(old, args)
        if old.op is Op.LOAD:
            return self.recast(build.load(memory, args[0], with_lanes(U32, lanes_of(old.type))), F32)
        if old.op is Op.STORE:
            build.store(memory, args[0], self.recast(args[1], U32))
            return None
        if old.op is not Op.ATOMIC:
            return build.emit(old.op, old.type, args, old.detail, memory)
        if old.detail in ("add", "min", "max"):
            return self.update(old.detail, memory, args[0], args[1])
        return build.bitcast(build.atomic(old.detail, memory, args[0], *(build.bitcast(a, U32) for a in args[1:])), F32)

    def recast(self, value: Value, element: ScalarType) -> Value:
        return self.build.construct([self.build.bitcast(lane, element) for lane in self.build.lanes(value)])

    def update(self, name: str, memory: Memory, index: Value, operand: Value) -> Value:
        build, seen = self.build, Variable("seen", U32)
        build.set(seen, build.atomic("load", memory, index))
        with build.loop() as label:
            expected = build.get(seen)
            current = build.bitcast(expected, F32)
            if name == "add":
                wanted = build.add(current, operand)
            else:
                build.break_if(build.invert(build.apply(Op.LT if name == "min" else Op.GT, operand, current)), label)
                wanted = operand
            found = build.atomic("compare_exchange", memory, index, expected, build.bitcast(wanted, U32))
            build.break_if(build.apply(Op.EQ, found, expected), label)
            build.set(seen, found)
        return build.bitcast(build.get(seen), F32)
