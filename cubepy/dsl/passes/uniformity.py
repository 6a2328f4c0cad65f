"""Refuses a barrier that only part of a cube may reach, or a fragment that only part of a plane may.

On hardware either hangs or gives garbage, so it is found here: by following what depends on a
unit's own position, through values, variables and control flow.
"""

from __future__ import annotations

import operator
from typing import Any, NamedTuple

from cubepy.dsl.ir import (
    Block,
    Break,
    Continue,
    If,
    Instruction,
    Jump,
    Loop,
    Module,
    Op,
    Return,
    Scope,
    Space,
    blocks_of,
    instructions,
)
from cubepy.dsl.ir.opcodes import ARITHMETIC, FRAGMENT_OPS

CUBE, PLANE, UNIT = range(3)


class Divergence(NamedTuple):
    """How far something varies: not within a cube, between its planes, or between units."""

    level: int = CUBE
    source: str = ""
    cause: str = ""  # for control flow, the statement that split it


UNIFORM = Divergence()
_LEVEL = operator.attrgetter("level")
State = dict[Any, Divergence]


def check_uniformity(module: Module) -> None:
    if any(i.op is Op.BARRIER or i.op in FRAGMENT_OPS for i in instructions(module.body)):
        Analysis().run(module.body)


def _most_divergent(*divergences: Divergence) -> Divergence:
    return max(divergences, key=_LEVEL, default=UNIFORM)


def _merge(into: State | None, other: State | None) -> State | None:
    if into is None or other is None:
        return other if into is None else into
    return into | {
        key: divergence for key, divergence in other.items() if divergence.level > into.get(key, UNIFORM).level
    }


class Analysis:
    """Where paths part and meet, only the places that the statement writes are saved and merged."""

    def __init__(self) -> None:
        self.values: dict[Any, Divergence] = {}
        self.variables: State = {}
        self.written: dict[Any, list[Any]] = {}  # by `If`, and by the label of a loop or scope
        # By (kind of jump, label): the variables where it lands, and the split that some units took.
        self.at_targets: dict[Any, State | None] = {}
        self.diverged: State = {}
        self.loop_heads: dict[Loop, tuple[State | None, State]] = {}

    def run(self, body: Block) -> None:
        self.find_writes(body)
        self.block(body, UNIFORM)

    def condition_of(self, branch: If) -> Divergence:
        return self.values.get(branch.condition, UNIFORM)

    def find_writes(self, block: Block) -> dict[Any, None]:
        found: dict[Any, None] = {}
        for statement in block:
            if isinstance(statement, If | Loop | Scope):
                inner = [place for arm in blocks_of(statement) for place in self.find_writes(arm)]
                self.written[statement if isinstance(statement, If) else statement.label] = inner
                found.update(dict.fromkeys(inner))
            elif isinstance(statement, Instruction) and statement.op in (Op.SET, Op.STORE):
                found[statement.place] = None
        return found

    def snapshot(self, key: Any) -> State:
        return {place: self.variables.get(place, UNIFORM) for place in self.written[key]}

    def resume(self, state: State | None) -> bool:
        self.variables.update(state or {})
        return state is not None

    def block(self, block: Block, control: Divergence) -> bool:
        """Whether the end of the block can be reached."""
        for statement in block:
            here = _most_divergent(control, *self.diverged.values())
            if isinstance(statement, Instruction):
                self.instruction(statement, here)
                continue
            if isinstance(statement, If):
                after = self.branch(statement, control)
            elif isinstance(statement, Scope):
                after = self.rejoin(Break, statement, self.end_of(statement.body, statement.label, control))
            elif isinstance(statement, Loop):
                after = self.loop(statement, control)
            else:
                self.jump(statement, here)
                return False
            if not self.resume(after):
                return False
        return True

    def end_of(self, block: Block, key: Any, control: Divergence) -> State | None:
        return self.snapshot(key) if self.block(block, control) else None

    def branch(self, branch: If, control: Divergence) -> State | None:
        condition = self.condition_of(branch)
        line = branch.location.in_user_code().line if branch.location else 0
        control = _most_divergent(control, condition._replace(cause=f"The condition on line {line}"))
        variables, before = self.snapshot(branch), dict(self.diverged)
        then = self.end_of(branch.then, branch, control)
        diverged, self.diverged = self.diverged, before
        self.resume(variables)
        otherwise = self.end_of(branch.otherwise, branch, control)
        self.diverged = _merge(self.diverged, diverged) or {}
        return _merge(then, otherwise)

    def loop(self, loop: Loop, control: Divergence) -> State | None:
        # What an earlier pass over an outer loop found still holds, so nesting costs no more passes.
        head, diverged = self.loop_heads.get(loop, (None, {}))
        head, diverged = _merge(head, self.snapshot(loop.label)), _merge(diverged, self.diverged) or {}
        while True:
            self.diverged = dict(diverged)
            self.resume(head)
            end = self.rejoin(Continue, loop, self.end_of(loop.body, loop.label, control))
            widened = _merge(head, end), _merge(diverged, self.diverged) or {}
            if widened == (head, diverged):
                break
            head, diverged = widened
        self.loop_heads[loop] = widened
        return self.rejoin(Break, loop, None)

    def jump(self, jump: Jump, control: Divergence) -> None:
        target = Return if isinstance(jump, Return) else (type(jump), jump.label)
        if not isinstance(jump, Return):
            self.at_targets[target] = _merge(self.at_targets.get(target), self.snapshot(jump.label))
        if control.level > self.diverged.get(target, UNIFORM).level:
            place = jump.location.in_user_code() if jump.location else None
            word = place.text.encode()[place.start : place.end].decode().partition(" ")[0] if place else ""
            if place and word in ("return", "break", "continue"):
                control = control._replace(cause=f"The `{word}` on line {place.line}")
            self.diverged[target] = control

    def rejoin(self, kind: type, target: Loop | Scope, falling: State | None) -> State | None:
        self.diverged.pop((kind, target.label), None)
        return _merge(falling, self.at_targets.pop((kind, target.label), None))

    def instruction(self, instruction: Instruction, control: Divergence) -> None:
        op, place, variables = instruction.op, instruction.place, self.variables
        operands = [self.values.get(arg, UNIFORM) for arg in instruction.args]
        divergence = _most_divergent(*operands)
        if op in ARITHMETIC:
            self.values[instruction] = divergence
            return
        if op is Op.BARRIER and control.level > CUBE:
            _refuse(instruction, "this barrier is not reached by every unit of the cube", control, "barrier")
        if op in FRAGMENT_OPS and control.level > PLANE:
            _refuse(
                instruction, "this fragment operation is not reached by every unit of the plane", control, "operation"
            )
        if op in FRAGMENT_OPS and op is not Op.FRAGMENT_CONSTRUCT and divergence.level > PLANE:
            _refuse(instruction, "a fragment needs the same operands in every unit of the plane", divergence, "")
        if op is Op.POSITION and instruction.detail.startswith(("UNIT_POS", "ABSOLUTE_POS", "PLANE_POS")):
            divergence = Divergence(PLANE if instruction.detail == "PLANE_POS" else UNIT, instruction.detail)
        elif op in (Op.FRAGMENT_EXTRACT, Op.FRAGMENT_CONSTRUCT):
            divergence = Divergence(UNIT if op is Op.FRAGMENT_EXTRACT else PLANE, "a fragment")
        elif op in (Op.ATOMIC, Op.PLANE_SCAN):
            divergence = Divergence(UNIT, "the result of an atomic" if op is Op.ATOMIC else "a scan")
        elif op in (Op.PLANE_REDUCE, Op.PLANE_BALLOT, Op.PLANE_SHUFFLE):
            divergence = _most_divergent(Divergence(PLANE, "a plane operation"), control, *operands[1:])
        elif op is Op.SET:
            variables[place] = _most_divergent(divergence, control)
        elif op is Op.GET or (op in (Op.LOAD, Op.STORE) and place.space is Space.LOCAL):
            divergence = _most_divergent(divergence, variables.get(place, UNIFORM))
            if op is Op.STORE:
                variables[place] = _most_divergent(divergence, control)
        self.values[instruction] = divergence


def _refuse(instruction: Instruction, problem: str, divergence: Divergence, noun: str) -> None:
    assert instruction.location is not None
    _, source, cause = divergence
    if noun:
        advice = f"{cause} depends on {source}. Guard the work with `if`, and keep the {noun} outside it."
    else:
        advice = f"One depends on {source}. Derive it from PLANE_POS or CUBE_POS."
    raise instruction.location.error(problem, advice)
