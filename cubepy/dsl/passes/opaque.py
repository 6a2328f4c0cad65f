"""Hides floats from the driver's optimiser where its algebra would change the result.

Drivers have been seen to take `1.0 / 0.0` and `nan * 0.0` for zero, and `(x + 1) - x` for one.
"""

from __future__ import annotations

import math

from cubepy.dsl.ir import Constant, Instruction, Memory, Module, Op, Rewriter, Space, Value, instructions
from cubepy.dsl.ir.nodes import TOTAL_PARAMETER
from cubepy.dsl.target import Target
from cubepy.dsl.types import F32, I32, U32, ScalarType

# Only drivers without float controls get these wrong.
_LOOSE = {Op.ADD, Op.MUL, Op.FMA}
_SUMS = {Op.ADD, Op.SUB, Op.NEG, Op.GET, Op.LOAD}  # what is, or may hold, a term that cancels


def hide_from_optimiser(module: Module, target: Target) -> Module:
    return _Opaque(module, target).run()


def is_ordinary_constant(value: Value) -> bool:
    return isinstance(value, Constant) and value.value != 0 and math.isfinite(value.value)


def _is_input(value: Instruction) -> bool:
    return value.op is Op.PARAMETER or (isinstance(value.place, Memory) and value.place.space is not Space.LOCAL)


class _Opaque(Rewriter):
    def __init__(self, module: Module, target: Target) -> None:
        super().__init__(module)
        self.guarded = {Op.DIV, Op.SUB} | (set() if target.strict_floats else _LOOSE)
        writes = [i for i in instructions(module.body) if i.op in (Op.SET, Op.STORE)]
        self.varying = {i.place for i in writes if not isinstance(i.args[-1], Constant)}

    def instruction(self, old: Instruction, args: list[Value]) -> Value | None:
        if old.op in self.guarded and isinstance(old.type, ScalarType) and old.type.is_float:
            args = [self.hidden(arg, k) if self.is_at_risk(old, k) else arg for k, arg in enumerate(args)]
        return super().instruction(old, args)

    def is_at_risk(self, user: Instruction, position: int) -> bool:
        operand, last = user.args[position], user.args[-1]
        if isinstance(operand, Constant):
            return not is_ordinary_constant(operand)
        if user.op is Op.DIV and is_ordinary_constant(last):
            return False
        if user.op not in (Op.DIV, Op.SUB):
            return operand.place is not None and not _is_input(operand) and operand.place not in self.varying
        # Anything may be zero once the driver has unrolled a loop, which only a division gets wrong.
        if not _is_input(operand) and (user.op is Op.DIV or operand.op in _SUMS):
            return True
        return position == 0 and isinstance(last, Instruction) and (last.op, last.place) == (operand.op, operand.place)

    def hidden(self, value: Value, position: int) -> Value:
        """`value`, chosen by a condition that holds in every launch, though the driver cannot know it."""
        build, total = self.build, self.build.emit(Op.PARAMETER, U32, detail=TOTAL_PARAMETER)
        other = build.cast(build.bitcast(total, F32), value.type)
        # The bound differs by position, so that `x - x` has two different operands.
        return build.select(build.apply(Op.LE, total, I32.highest + position), value, other)
