"""Keeps what a unit computed in its last turn of a loop, on a driver that would lose it.

SwiftShader and old llvmpipe save a value for each unit only where two paths meet. If a value is computed before a
loop's every exit and used after it, units that left early get whatever the last turn of their plane left behind. An
exit at the top of the loop, never taken, makes the paths meet.
"""

from __future__ import annotations

from cubepy.dsl.ir import Break, If, Instruction, Loop, Module, Op, Rewriter, Statement, Variable, walk
from cubepy.dsl.ir.nodes import TOTAL_PARAMETER, places
from cubepy.dsl.ir.opcodes import COMPARISONS
from cubepy.dsl.target import Target
from cubepy.dsl.types import BOOL, I32, U32

_HARMLESS = COMPARISONS | {Op.GET, Op.NOT, Op.PARAMETER}


def add_loop_exits(module: Module, target: Target) -> Module:
    if not target.loses_loop_values:
        return module
    is_at_risk = any(isinstance(s, Loop) and not _exits_at_top(s) for s in walk(module.body))
    return _Exits(module).run() if is_at_risk else module


def _only_tests(statement: Statement) -> bool:
    if not isinstance(statement, Instruction):
        return False
    return statement.op in _HARMLESS or (statement.op in (Op.AND, Op.OR) and statement.type is BOOL)


def _exits_at_top(loop: Loop) -> bool:
    """As a `for` does. These are left alone, so that the driver can still unroll them."""
    first = next((s for s in loop.body if not _only_tests(s)), None)
    arms = (first.then, first.otherwise) if isinstance(first, If) else ()
    return any(isinstance(statement, Break) and statement.label is loop.label for arm in arms for statement in arm)


class _Exits(Rewriter):
    def run(self) -> Module:
        # The driver would drop a path on which the variable is undefined.
        for place in places(self.module.body):
            if isinstance(place, Variable):
                self.build.set(place, self.build.zero(place.type))
        return super().run()

    def control(self, statement: Statement) -> None:
        if not isinstance(statement, Loop) or _exits_at_top(statement):
            super().control(statement)
            return
        build = self.build
        with build.inside([]) as body:
            total = build.emit(Op.PARAMETER, U32, detail=TOTAL_PARAMETER)
            build.break_if(build.apply(Op.GT, total, I32.highest), statement.label)
            self.block(statement.body)
        build.block.append(Loop(statement.label, body))
