"""Removes the instructions that only say what a value's gradient is."""

from __future__ import annotations

from cubepy.dsl.ir import Instruction, Module, Op, Rewriter, Value, instructions


def remove_gradient_marks(module: Module) -> Module:
    has_marks = any(i.op in (Op.STRAIGHT_THROUGH, Op.FACTORS) for i in instructions(module.body))
    return _Unmarked(module).run() if has_marks else module


class _Unmarked(Rewriter):
    def instruction(self, old: Instruction, args: list[Value]) -> Value | None:
        if old.op is Op.STRAIGHT_THROUGH:
            return args[0]
        if old.op is Op.FACTORS:
            return self.build.construct(args[old.detail**2 :])
        return super().instruction(old, args)
