"""Rewrites a kernel so that a browser can prove what `uniformity` already has: that every unit reaches each barrier.

WGSL's own analysis is coarser. It distrusts all that is read from writable memory, and it does not see that units
which part at a `continue` meet again for the next turn. FXC, wgpu's compiler on DirectX 12, likewise wants a
barrier after the read of a value that decides whether another is reached.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from cubepy.dsl.ir import (
    Block,
    Break,
    Continue,
    If,
    Instruction,
    Label,
    Loop,
    Memory,
    Module,
    Op,
    Return,
    Rewriter,
    Scope,
    Space,
    Statement,
    blocks_of,
    instructions,
    walk,
)
from cubepy.dsl.ir.opcodes import PLANE_OPS, WRITES
from cubepy.dsl.passes.scopes import dissolve_scopes
from cubepy.dsl.passes.uniformity import UNIFORM, UNIT, Analysis, Divergence
from cubepy.dsl.target import Target
from cubepy.dsl.types import I32, U32

# The detail of a `LOAD` that has a barrier on each side, and that WGSL therefore trusts.
UNIFORM_LOAD = "uniform"


def prove_barriers(module: Module, target: Target) -> Module:
    if not target.checks_barriers or not any(i.op is Op.BARRIER for i in instructions(module.body)):
        return module
    module = _without_continues(module)
    deciding: set[If] = set()
    _find_deciding(module.body, frozenset([None]), frozenset(), deciding)
    analysis = _WgslAnalysis(module, deciding)
    analysis.run(module.body)
    return _Broadcasts(module, analysis.unproven).run() if analysis.unproven else module


def _without_continues(module: Module) -> Module:
    """Each becomes a break from a scope around the loop's body, after which WGSL sees the units meet.

    It does not if the scope also returns, so then returns become breaks too.
    """
    for loop in [statement for statement in walk(module.body) if isinstance(statement, Loop)]:
        turn = Scope(Label(), loop.body)
        if _redirect(turn, Continue, loop.label):
            loop.body = [turn]
    module = dissolve_scopes(module)
    scopes = [statement for statement in walk(module.body) if isinstance(statement, Scope)]
    if not any(isinstance(statement, Return) for statement in walk([*scopes])):
        return module
    whole = Scope(Label(), module.body)
    _redirect(whole, Return, None)
    return dissolve_scopes(replace(module, body=[whole]))


def _redirect(scope: Scope, kind: type, label: Label | None) -> bool:
    """Make the jumps of that kind and label leave `scope` instead. Returns whether there were any."""
    found = False
    for block in [block for statement in walk([scope]) for block in blocks_of(statement)]:
        if block and isinstance(block[-1], kind) and _label_of(block[-1]) is label:
            block[-1], found = Break(scope.label), True
    return found


def _label_of(jump: Any) -> Label | None:
    return None if isinstance(jump, Return) else jump.label


def _find_deciding(block: Block, around: frozenset[Any], skipping: frozenset[Any], found: set[If]) -> None:
    """Collect the branches that decide whether a barrier is reached.

    `around` has the labels that enclose the block, with None for the kernel. `skipping` has those to which a jump
    from the block's end would pass over a barrier, or over such a branch.
    """
    for statement in reversed(block):
        decides = any(
            inner.op is Op.BARRIER
            if isinstance(inner, Instruction)
            else isinstance(inner, Break | Return) and _label_of(inner) in skipping
            for inner in walk([statement])
        )
        if not decides:
            continue
        if isinstance(statement, If):
            found.add(statement)
            for arm in blocks_of(statement):
                _find_deciding(arm, around, skipping, found)
        elif isinstance(statement, Loop | Scope):
            inside = around | {statement.label}
            _find_deciding(statement.body, inside, inside if isinstance(statement, Loop) else skipping, found)
        skipping = around


class _WgslAnalysis(Analysis):
    def __init__(self, module: Module, deciding: set[If]) -> None:
        super().__init__()
        self.deciding = deciding
        self.unproven: set[If] = set()
        writes = (i.place for i in instructions(module.body) if i.op in WRITES)
        self.written_buffers = {memory for memory in writes if memory.space is Space.BUFFER}

    def condition_of(self, branch: If) -> Divergence:
        divergence = super().condition_of(branch)
        if branch not in self.deciding:
            return divergence
        if divergence.level > UNIFORM.level:
            self.unproven.add(branch)
        return UNIFORM

    def instruction(self, instruction: Instruction, control: Divergence) -> None:
        op, place = instruction.op, instruction.place
        if (
            op in PLANE_OPS
            or (op is Op.POSITION and instruction.detail in ("unit", "plane", "lane"))
            or (op is Op.LOAD and (place.space is Space.SHARED or place in self.written_buffers))
        ):
            self.values[instruction] = Divergence(UNIT)
        elif op is not Op.BARRIER:
            super().instruction(instruction, control)


class _Broadcasts(Rewriter):
    """All units agree on each of these conditions, so the first one's can stand for theirs."""

    def __init__(self, module: Module, branches: set[If]) -> None:
        super().__init__(module)
        self.branches = branches
        self.cell = Memory("agreed", Space.SHARED, U32, length=1)

    def control(self, statement: Statement) -> None:
        if not (isinstance(statement, If) and statement in self.branches):
            super().control(statement)
            return
        build, first = self.build, self.build.constant(I32, 0)
        with build.when(build.apply(Op.EQ, build.emit(Op.POSITION, U32, detail="unit"), 0)):
            build.store(self.cell, first, build.select(self.value(statement.condition), build.constant(U32, 1), 0))
        agreed = build.apply(Op.NE, build.emit(Op.LOAD, U32, [first], UNIFORM_LOAD, self.cell), 0)
        build.branch(agreed, self.nested(statement.then), self.nested(statement.otherwise))
