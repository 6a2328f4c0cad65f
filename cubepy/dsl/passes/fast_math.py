"""Keeps IEEE 754 results under Metal's fast math, which regroups floats and assumes that each is finite.

Compilers have no algebra for `fma`. So `a + b` becomes `fma(a, 1, b)` and `a * b` becomes `fma(a, b, -0.0)`, which are
exact and still one instruction. Those constants, and every zero, infinity and NaN, are known only at run time.
"""

from __future__ import annotations

from collections import Counter

import numpy as np

from cubepy.dsl.ir import Constant, Instruction, Module, Op, Rewriter, Value, instructions
from cubepy.dsl.ir.nodes import TOTAL_PARAMETER
from cubepy.dsl.passes.opaque import is_ordinary_constant
from cubepy.dsl.target import Target
from cubepy.dsl.types import F16, F32, I32, U32

_FLOATS = (F16, F32)  # Metal has no f64


def withstand_fast_math(module: Module, target: Target) -> Module:
    return _Fused(module).run() if target.has_fast_math else module


class _Fused(Rewriter):
    def __init__(self, module: Module) -> None:
        super().__init__(module)
        self.uses = Counter(arg for i in instructions(module.body) for arg in i.args)
        build, total = self.build, self.build.emit(Op.PARAMETER, U32, detail=TOTAL_PARAMETER)
        self.zero = build.sub(total, build.apply(Op.MIN, total, I32.highest))
        self.one, self.minus_zero = self.hidden(1.0), self.hidden(-0.0)
        for value, name in ((self.zero, "zero"), (self.one, "one"), (self.minus_zero, "minus_zero")):
            assert isinstance(value, Instruction)
            value.name = name

    def instruction(self, old: Instruction, args: list[Value]) -> Value | None:
        build, args = self.build, list(map(self.operand, args))
        if old.op is Op.BITCAST and args[0].type is F32 and getattr(args[0], "op", None) is not Op.BITCAST:
            return build.cast(self.bits(args[0], Op.OR), old.type)  # or a test for NaN would be known to fail
        if old.type not in _FLOATS:
            return super().instruction(old, args)
        match old.op:
            case Op.ADD | Op.SUB:
                return self.sum(old, args)
            case Op.MUL:
                return build.apply(Op.FMA, *args, build.cast(self.minus_zero, old.type))
            case Op.NEG:
                minus_one = build.apply(Op.NEG, build.cast(self.one, old.type))
                return build.apply(Op.FMA, args[0], minus_one, build.cast(self.minus_zero, old.type))
            case Op.DIV if not isinstance(args[1], Constant):  # each in its own way, so that `x / x` stays
                sides = self.bits(args[0], Op.XOR), self.bits(args[1], Op.OR)
                args = [build.cast(build.bitcast(bits, F32), old.type) for bits in sides]
        return super().instruction(old, args)

    def sum(self, old: Instruction, terms: list[Value]) -> Value:
        """It takes in a product that has no other use, as drivers do."""
        build = self.build
        k, factors = 1, [build.cast(self.one, old.type), terms[1]]
        for position, term in enumerate(old.args):
            if isinstance(term, Instruction) and term.op is Op.MUL and self.uses[term] == 1:
                k, factors = position, [self.operand(self.value(factor)) for factor in term.args]
        operands = [*factors, terms[1 - k]]
        if old.op is Op.SUB:
            operands[0 if k else 2] = build.apply(Op.NEG, operands[0 if k else 2])
        return build.apply(Op.FMA, *operands)

    def operand(self, value: Value) -> Value:
        if isinstance(value, Constant) and value.type in _FLOATS and not is_ordinary_constant(value):
            return self.build.cast(self.hidden(value.value), value.type)
        return value

    def hidden(self, number: float) -> Value:
        return self.build.bitcast(self.build.apply(Op.XOR, self.zero, int(np.float32(number).view(np.uint32))), F32)

    def bits(self, value: Value, through: Op) -> Value:
        return self.build.apply(through, self.build.bitcast(self.build.cast(value, F32), U32), self.zero)
