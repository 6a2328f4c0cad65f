"""Finds the slices whose place in a loop's next turn can be told during this one."""

from __future__ import annotations

from collections import Counter
from typing import Any

from cubepy.dsl.ir import Constant, Continue, Instruction, Loop, Op, Rewriter, Value, instructions, walk
from cubepy.dsl.ir.opcodes import PURE


class Lookahead:
    """Knows the integers that are arithmetic on a loop's counters and on what the loop does not change."""

    def __init__(self, loop: Loop) -> None:
        inner = instructions(loop.body)
        self.inner = set(inner)
        self.steps: dict[Any, Constant | None] = {}  # for each read of a variable, what a turn adds to it
        self.known: set[Value] = set()
        if any(isinstance(statement, Continue) and statement.label is loop.label for statement in walk(loop.body)):
            return
        writes = Counter(i.place for i in inner if i.op is Op.SET)
        top = [statement for statement in loop.body if isinstance(statement, Instruction)]
        reads: dict[Any, list[Instruction]] = {}
        for instruction in top:
            variable = instruction.place
            if instruction.op is Op.GET:
                reads.setdefault(variable, []).append(instruction)
                self.steps.update({} if writes[variable] else {instruction: None})
            elif instruction.op is Op.SET and writes[variable] == 1:
                new: Any = instruction.args[0]
                if (
                    getattr(new, "op", None) is Op.ADD
                    and new.args[0] in reads.get(variable, ())
                    and type(new.args[1]) is Constant
                ):
                    self.steps.update(dict.fromkeys(reads[variable], new.args[1]))
        for instruction in top:
            is_arithmetic = instruction.op in PURE or instruction.op is Op.TILE_LOAD
            if instruction in self.steps or (is_arithmetic and all(map(self.is_known, instruction.args))):
                self.known.add(instruction)

    def is_known(self, value: Value) -> bool:
        return value in self.known or value not in self.inner

    def operands(self, lowering: Rewriter, load: Instruction, is_next: bool) -> list[Value]:
        """Those that `load` will have in the first turn, asked before the loop, or in the next, asked within it."""
        build, lowered, made = lowering.build, lowering.value, dict[Value, Any]()

        def ahead(value: Any) -> Any:
            if value not in self.inner:
                return lowered(value)
            if value not in made and value in self.steps:
                now, step = lowered(value) if is_next else build.get(value.place), self.steps[value]
                made[value] = build.add(now, lowered(step)) if is_next and step is not None else now
            elif value not in made:
                made[value] = lowering.instruction(value, [ahead(arg) for arg in value.args])
            return made[value]

        return [ahead(arg) for arg in load.args]
