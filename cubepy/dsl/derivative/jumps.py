"""Prepares a kernel to be run backward: jumps become flags, so that each block has one way in and one way out.

A loop then ends in its only `break`. What follows a jump is guarded piece by piece, not nested, so a value may be
used out of view until `visibility` has run.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

from cubepy.dsl.ir import (
    Block,
    Break,
    Constant,
    Continue,
    If,
    Instruction,
    Label,
    Loop,
    Module,
    Op,
    Return,
    Rewriter,
    Scope,
    Space,
    Statement,
    Value,
    Variable,
    instructions,
    walk,
)
from cubepy.dsl.ir.opcodes import WRITES
from cubepy.dsl.types import BOOL

Flags = dict[Variable, None]


class JumpFree(Rewriter):
    """It also drops messages, which the launch has sent, and shares loads, so that each element gets one sum."""

    def __init__(self, module: Module) -> None:
        super().__init__(module)
        self.flags: dict[tuple[type, Label | None], Variable] = {}
        self.counters: dict[Label, dict[Variable, Any]] = {}
        self.written = {i.place for i in instructions(module.body) if i.op in WRITES}
        self.loads: dict[tuple[Any, ...], Value] = {}
        self.body = self.cleared(*self.arm(module.body))

    def instruction(self, old: Instruction, args: list[Value]) -> Value | None:
        if old.op in (Op.REPORT, Op.TILE_CHECK):
            return None
        if old.op not in (Op.LOAD, Op.TILE_LOAD) or old.place.space is not Space.BUFFER or old.place in self.written:
            return super().instruction(old, args)
        where = [arg.args if isinstance(arg, Instruction) and arg.op is Op.LOCATE else arg for arg in args]
        if (key := (old.place, old.type, old.detail, *where)) not in self.loads:
            self.loads[key] = self.build.emit(old.op, old.type, args, old.detail, old.place)
        return self.loads[key]

    def arm(self, statements: Block) -> tuple[Block, Flags]:
        """The new block, and the flags that it may raise."""
        raised: Flags = {}
        loads = len(self.loads)
        with self.build.inside([]) as block, ExitStack() as guard:
            for statement in statements:
                if (flags := self.statement(statement)) and statement is not statements[-1]:
                    guard.close()
                    guard.enter_context(self.build.when(self.build.invert(self.any_of(raised | flags))))
                raised |= flags
        while len(self.loads) > loads:
            self.loads.popitem()
        return block, raised

    def statement(self, statement: Statement) -> Flags:
        build = self.build
        if isinstance(statement, Instruction):
            self.rewrite(statement)
            return {}
        if isinstance(statement, If):
            (then, first), (otherwise, second) = self.arm(statement.then), self.arm(statement.otherwise)
            build.branch(self.value(statement.condition), then, otherwise)
            return first | second
        if not isinstance(statement, Loop | Scope):
            target = type(statement), None if isinstance(statement, Return) else statement.label
            build.set(self.flags.setdefault(target, Variable("jumped", BOOL)), True)
            return {self.flags[target]: None}
        body, raised = self.arm(statement.body)
        left, again = (self.flags.get((kind, statement.label)) for kind in (Break, Continue))
        if isinstance(statement, Scope):
            build.block += self.cleared(body, [left] if left else [])
        else:
            with build.inside(self.cleared(body, raised)) as turn:  # all, so that no flag is carried between turns
                build.break_if(self.any_of(flag for flag in raised if flag is not again), statement.label)
            build.block.append(Loop(statement.label, turn))
            self.counters[statement.label] = _counters(statement)
        return {flag: None for flag in raised if flag not in (left, again)}

    def cleared(self, body: Block, flags: Iterable[Variable]) -> Block:
        with self.build.inside([]) as block:
            for flag in flags:
                self.build.set(flag, False)
        return block + body

    def any_of(self, flags: Iterable[Variable]) -> Value:
        return functools.reduce(functools.partial(self.build.apply, Op.OR), map(self.build.get, flags))


def _counters(loop: Loop) -> dict[Variable, Any]:
    """The induction variables: integers to which every turn adds the same constant."""
    sets = Counter(i.place for i in instructions(loop.body) if i.op is Op.SET)
    found, reads = {}, set()
    for statement in loop.body:
        if not isinstance(statement, Instruction):
            if any(isinstance(each, Continue) and each.label is loop.label for each in walk([statement])):
                break
        elif statement.op is Op.GET:
            reads.add(statement)
        elif statement.op is Op.SET and sets[statement.place] == 1:
            match statement.args[0]:
                case Instruction(Op.ADD, dtype, (Instruction() as before, Constant(_, step))) if dtype.is_integer:
                    if before in reads and before.place is statement.place:
                        found[statement.place] = step
    return found
