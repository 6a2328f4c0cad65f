"""What a backward pass must compute again, and what it must keep for each loop so that it can."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from cubepy.dsl.derivative.activity import rules_of
from cubepy.dsl.derivative.gradient_path import (
    ASSIGNMENTS,
    READS,
    GradientPath,
    atomic_of,
    refuse_cooperation,
    refuse_order,
)
from cubepy.dsl.derivative.jumps import JumpFree
from cubepy.dsl.derivative.partials import partial_of
from cubepy.dsl.ir import Block, If, Instruction, Loop, Memory, Op, Space, Statement, blocks_of, instructions, walk
from cubepy.dsl.ir.flows import reached
from cubepy.dsl.types import element_of


@dataclass
class Region:
    """The kernel, or one turn of a loop: run forward as far as `kept` says, and then backward."""

    body: Block
    kept: set[Any]
    restored: list[Any] = field(default_factory=list)  # places that it reads, and that change once its loop has begun
    carried: list[Any] = field(default_factory=list)  # those that its turns change, other than its counters
    counters: dict[Any, Any] = field(default_factory=dict)


def is_buffer(place: Any) -> bool:
    return isinstance(place, Memory) and place.space is Space.BUFFER


def exit_of(loop: Loop) -> If:
    last = loop.body[-1]
    assert isinstance(last, If)
    return last


class Recomputation:
    def __init__(self, source: JumpFree, path: GradientPath) -> None:
        self.source, self.path, self.flags = source, path, set(source.flags.values())
        self.first_access = {i.place: i for i in reversed(path.used)}
        self.turns: dict[Loop, Region] = {}
        self.kernel = Region(source.body, self._slice(source.body, repeats=False))
        for instruction in path.used:
            if instruction in self.kernel.kept:
                refuse_cooperation(instruction)
                if instruction.op in ASSIGNMENTS and atomic_of(instruction):
                    refuse_order(instruction)
        self._plan_loops(self.kernel.body, self.kernel.kept, set())

    def _operands(self, statement: Statement) -> list[Any]:
        """What running it backward takes from running it forward."""
        if not isinstance(statement, Instruction):
            return [statement]
        if statement.op is Op.TILE_MAP or rules_of(statement):
            operands = [k for k, arg in enumerate(statement.args) if arg in self.path.active]
            return [value for k in operands if (part := partial_of(statement, k)) for value in part.values(statement)]
        if statement.op is Op.FACTORS or (statement.op is Op.TILE_REDUCE and statement.detail[0] != "sum"):
            return [statement]
        needed: list[Any] = [arg for arg in statement.args if not element_of(arg.type).is_float]
        if statement.op is Op.TILE_MATMUL:
            needed += [statement.args[1 - k] for k in (0, 1) if statement.args[k] in self.path.active]
        return needed

    def _slice(self, body: Block, repeats: bool) -> set[Any]:
        """The backward slice from those operands. A read depends on earlier writes, and on all those in its loops."""
        needs: dict[Any, list[Any]] = defaultdict(list)
        versions: dict[Any, object] = {}

        def note_writes(block: Block) -> None:
            for write in instructions(block):
                if write.op in ASSIGNMENTS:
                    earlier, versions[write.place] = versions.get(write.place), object()
                    needs[versions[write.place]] = [earlier, write]

        def scan(block: Block, parent: Statement | None, repeats: bool) -> None:
            for statement in block:
                if isinstance(statement, Instruction):
                    if not repeats:
                        note_writes([statement])
                    read = versions.get(statement.place) if statement.op in READS else None
                    needs[statement] = [parent, read, *statement.args]
                elif isinstance(statement, Loop):
                    if not repeats:
                        note_writes(statement.body)
                    needs[statement] = [parent, exit_of(statement).condition]
                    scan(statement.body[:-1], statement, True)
                elif isinstance(statement, If):
                    needs[statement] = [parent, statement.condition]
                    scan(statement.then + statement.otherwise, statement, repeats)

        if repeats:
            note_writes(body)
        scan(body, None, repeats)
        return reached(needs, [each for s in walk(body) if s in self.path.reversed for each in self._operands(s)])

    def _plan_loops(self, block: Block, kept: set[Any], written_later: set[Any]) -> None:
        for statement in reversed(block):
            if isinstance(statement, If):
                for arm in reversed(blocks_of(statement)):
                    self._plan_loops(arm, kept, written_later)
                continue
            written_later.update(i.place for i in instructions([statement]) if i.op in ASSIGNMENTS and i in kept)
            if isinstance(statement, Loop) and statement in self.path.reversed:
                turn = self.turns[statement] = self._turn(statement, written_later)
                self._plan_loops(turn.body, turn.kept, set())

    def _turn(self, loop: Loop, written_later: set[Any]) -> Region:
        body = loop.body[:-1]
        kept, inside = self._slice(body, repeats=True), instructions(body)
        # A place that is first touched by a write within the loop is declared there, and starts afresh in each turn.
        fresh = {i.place for i in inside if i.op in ASSIGNMENTS and self.first_access[i.place] is i}
        read = dict.fromkeys(i.place for i in inside if i.op in READS and i in kept and i.place not in self.flags)
        restored = [place for place in read if place in written_later and (is_buffer(place) or place not in fresh)]
        written = {i.place for i in inside if i.op in ASSIGNMENTS and i in kept}
        counters = {place: step for place, step in self.source.counters[loop.label].items() if place in restored}
        return Region(body, kept, restored, [p for p in restored if p in written and p not in counters], counters)
