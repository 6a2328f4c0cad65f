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


class Spread(NamedTuple):
    """How far something varies: not within a cube, between its planes, or between units."""

    level: int = CUBE
    source: str = ""
    cause: str = ""  # for control flow, the statement that split it


UNIFORM = Spread()
_LEVEL = operator.attrgetter("level")
State = dict[Any, Spread]


def check_uniformity(module: Module) -> None:
    if any(i.op is Op.BARRIER or i.op in FRAGMENT_OPS for i in instructions(module.body)):
        Analysis().run(module.body)


def _widest(*spreads: Spread) -> Spread:
    return max(spreads, key=_LEVEL, default=UNIFORM)


def _merge(into: State | None, other: State | None) -> State | None:
    if into is None or other is None:
        return other if into is None else into
    return into | {key: spread for key, spread in other.items() if spread.level > into.get(key, UNIFORM).level}


class Analysis:
    """Where paths part and meet, only the places that the statement writes are saved and merged."""

    def __init__(self) -> None:
        self.values: dict[Any, Spread] = {}
        self.variables: State = {}
        self.written: dict[Any, list[Any]] = {}  # by `If`, and by the label of a loop or scope
        # By (kind of jump, label): the variables where it lands, and the split that some units took.
        self.landings: dict[Any, State | None] = {}
        self.departed: State = {}
        self.loop_heads: dict[Loop, tuple[State | None, State]] = {}

    def run(self, body: Block) -> None:
        self.find_writes(body)
        self.block(body, UNIFORM)

    def condition_of(self, branch: If) -> Spread:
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

    def block(self, block: Block, control: Spread) -> bool:
        """Whether the end of the block can be reached."""
        for statement in block:
            here = _widest(control, *self.departed.values())
            if isinstance(statement, Instruction):
                self.instruction(statement, here)
                continue
            if isinstance(statement, If):
                after = self.branch(statement, control)
            elif isinstance(statement, Scope):
                after = self.land(Break, statement, self.end_of(statement.body, statement.label, control))
            elif isinstance(statement, Loop):
                after = self.loop(statement, control)
            else:
                self.jump(statement, here)
                return False
            if not self.resume(after):
                return False
        return True

    def end_of(self, block: Block, key: Any, control: Spread) -> State | None:
        return self.snapshot(key) if self.block(block, control) else None

    def branch(self, branch: If, control: Spread) -> State | None:
        condition = self.condition_of(branch)
        line = branch.location.in_user_code().line if branch.location else 0
        control = _widest(control, condition._replace(cause=f"The condition on line {line}"))
        variables, before = self.snapshot(branch), dict(self.departed)
        then = self.end_of(branch.then, branch, control)
        departed, self.departed = self.departed, before
        self.resume(variables)
        otherwise = self.end_of(branch.otherwise, branch, control)
        self.departed = _merge(self.departed, departed) or {}
        return _merge(then, otherwise)

    def loop(self, loop: Loop, control: Spread) -> State | None:
        # What an earlier pass over an outer loop found still holds, so nesting costs no more passes.
        head, departed = self.loop_heads.get(loop, (None, {}))
        head, departed = _merge(head, self.snapshot(loop.label)), _merge(departed, self.departed) or {}
        while True:
            self.departed = dict(departed)
            self.resume(head)
            end = self.land(Continue, loop, self.end_of(loop.body, loop.label, control))
            widened = _merge(head, end), _merge(departed, self.departed) or {}
            if widened == (head, departed):
                break
            head, departed = widened
        self.loop_heads[loop] = widened
        return self.land(Break, loop, None)

    def jump(self, jump: Jump, control: Spread) -> None:
        target = Return if isinstance(jump, Return) else (type(jump), jump.label)
        if not isinstance(jump, Return):
            self.landings[target] = _merge(self.landings.get(target), self.snapshot(jump.label))
        if control.level > self.departed.get(target, UNIFORM).level:
            place = jump.location.in_user_code() if jump.location else None
            word = place.text.encode()[place.start : place.end].decode().partition(" ")[0] if place else ""
            if place and word in ("return", "break", "continue"):
                control = control._replace(cause=f"The `{word}` on line {place.line}")
            self.departed[target] = control

    def land(self, kind: type, target: Loop | Scope, falling: State | None) -> State | None:
        self.departed.pop((kind, target.label), None)
        return _merge(falling, self.landings.pop((kind, target.label), None))

    def instruction(self, instruction: Instruction, control: Spread) -> None:
        op, place, variables = instruction.op, instruction.place, self.variables
        operands = [self.values.get(arg, UNIFORM) for arg in instruction.args]
        spread = _widest(*operands)
        if op in ARITHMETIC:
            self.values[instruction] = spread
            return
        if op is Op.BARRIER and control.level > CUBE:
            _refuse(instruction, "this barrier is not reached by every unit of the cube", control, "barrier")
        if op in FRAGMENT_OPS and control.level > PLANE:
            _refuse(
                instruction, "this fragment operation is not reached by every unit of the plane", control, "operation"
            )
        if op in FRAGMENT_OPS and spread.level > PLANE:
            _refuse(instruction, "a fragment needs the same operands in every unit of the plane", spread, "")
        if op is Op.POSITION and instruction.detail.startswith(("UNIT_POS", "ABSOLUTE_POS", "PLANE_POS")):
            spread = Spread(PLANE if instruction.detail == "PLANE_POS" else UNIT, instruction.detail)
        elif op in (Op.ATOMIC, Op.PLANE_SCAN):
            spread = Spread(UNIT, "the result of an atomic" if op is Op.ATOMIC else "a scan")
        elif op in (Op.PLANE_REDUCE, Op.PLANE_BALLOT, Op.PLANE_SHUFFLE):
            spread = _widest(Spread(PLANE, "a plane operation"), control, *operands[1:])
        elif op is Op.SET:
            variables[place] = _widest(spread, control)
        elif op is Op.GET or (op in (Op.LOAD, Op.STORE) and place.space is Space.LOCAL):
            spread = _widest(spread, variables.get(place, UNIFORM))
            if op is Op.STORE:
                variables[place] = _widest(spread, control)
        self.values[instruction] = spread


def _refuse(instruction: Instruction, problem: str, spread: Spread, noun: str) -> None:
    assert instruction.location is not None
    if noun:
        advice = f"{spread.cause} depends on {spread.source}. Guard the work with `if`, and keep the {noun} outside it."
    else:
        advice = f"One depends on {spread.source}. Derive it from PLANE_POS or CUBE_POS."
    raise instruction.location.error(problem, advice)
