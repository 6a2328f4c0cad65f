"""Leaves the driver no signed maximum to compile, where it would get some of them wrong.

If Turnip, Mesa's driver for Adreno, can prove `0 <= x <= constant`, some releases take `x` for `max(x, constant)`.
The driver also makes maxima of its own, out of `b if a < b else a` and `c < a or c < b`, and finds constants by
unrolling. So signed comparisons go too. With their sign bits flipped, unsigned integers are in the same order.
"""

from __future__ import annotations

from dataclasses import replace

from cubepy.dsl.ir import Break, Constant, If, Instruction, Loop, Module, Op, Rewriter, Statement, Value, walk
from cubepy.dsl.passes.signs import is_nonnegative
from cubepy.dsl.target import Target
from cubepy.dsl.types import Kind, unsigned_like

_ORDERINGS = {Op.LT, Op.LE, Op.GT, Op.GE}


def avoid_signed_maxima(module: Module, target: Target) -> Module:
    return _Unsigned(module).run() if target.miscompiles_signed_max else module


def _is_at_risk(instruction: Instruction) -> bool:
    op, args = instruction.op, instruction.args
    if (op is not Op.MAX and op not in _ORDERINGS) or args[0].type.kind is not Kind.SIGNED:
        return False
    # The fault swaps two numbers that are not negative, which a test of the sign cannot tell apart.
    return not (op in (Op.LT, Op.GE) and isinstance(args[1], Constant) and args[1].value == 0)


def _compares_with_constant(test: Value) -> bool:
    if isinstance(test, Constant):
        return False
    if test.op is Op.NOT:
        return _compares_with_constant(test.args[0])
    return test.op in _ORDERINGS and any(isinstance(arg, Constant) for arg in test.args)


def _counted_exit(loop: Loop) -> If | None:
    """The first branch, if it leaves on a comparison with a constant. Drivers need that as it is, to unroll."""
    first = next((statement for statement in loop.body if not isinstance(statement, Instruction)), None)
    if not isinstance(first, If) or [type(each) for each in (*first.then, *first.otherwise)] != [Break]:
        return None
    return first if _compares_with_constant(first.condition) else None


class _Unsigned(Rewriter):
    def __init__(self, module: Module) -> None:
        super().__init__(module)
        self.counted_exits = {_counted_exit(each) for each in walk(module.body) if isinstance(each, Loop)}

    def instruction(self, old: Instruction, args: list[Value]) -> Value | None:
        if not _is_at_risk(old):
            return super().instruction(old, args)
        build, signed = self.build, args[0].type
        sign = 0 if all(map(is_nonnegative, old.args)) else signed.highest + 1
        left, right = (build.apply(Op.XOR, build.cast(arg, unsigned_like(signed)), sign) for arg in args)
        result = build.apply(old.op, left, right)
        return build.cast(build.apply(Op.XOR, result, sign), signed) if old.op is Op.MAX else result

    def control(self, statement: Statement) -> None:
        if isinstance(statement, If) and statement in self.counted_exits:
            condition = self.unchanged(statement.condition)
            self.values[condition] = condition
            statement = replace(statement, condition=condition)
        super().control(statement)

    def unchanged(self, test: Value) -> Value:
        assert isinstance(test, Instruction)
        if test.op is Op.NOT:
            return self.build.invert(self.unchanged(test.args[0]))
        return self.build.apply(test.op, *map(self.value, test.args))
