"""The IR as text: for people, and for the digest that identifies a trace."""

from __future__ import annotations

from typing import Any

from cubepy.dsl.ir.nodes import (
    Block,
    Constant,
    If,
    Instruction,
    Loop,
    Memory,
    Module,
    Return,
    Scope,
    places,
)


def format_module(module: Module) -> str:
    return _Printer().module(module)


class _Printer:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.names: dict[Any, str] = {}

    def module(self, module: Module) -> str:
        self.lines.append(f"kernel {module.name}, cube {module.geometry.cube}")
        for place in places(module.body):
            if isinstance(place, Memory):
                kind = f"{place.space.value} {place.element}[{place.length or ''}]"
            else:
                kind = f"variable {place.type}"
            self.lines.append(f"  {self.name(place)}: {kind}")
        self.block(module.body, "  ")
        return "\n".join(self.lines) + "\n"

    def name(self, node: Any) -> str:
        if isinstance(node, Constant):
            return f"{node.value}:{node.type}"
        if node not in self.names:
            sigil = "%" if isinstance(node, Instruction) else "$" if hasattr(node, "name") else "@"
            hint = getattr(node, "name", "")
            self.names[node] = f"{sigil}{hint}{'.' if hint else ''}{len(self.names)}"
        return self.names[node]

    def block(self, block: Block, indent: str) -> None:
        for statement in block:
            word = type(statement).__name__.lower()
            if isinstance(statement, Instruction):
                self.lines.append(indent + self.instruction(statement))
            elif isinstance(statement, If):
                self.lines.append(f"{indent}if {self.name(statement.condition)}:")
                self.block(statement.then, indent + "  ")
                if statement.otherwise:
                    self.lines.append(f"{indent}else:")
                    self.block(statement.otherwise, indent + "  ")
            elif isinstance(statement, Loop | Scope):
                self.lines.append(f"{indent}{word} {self.name(statement.label)}:")
                self.block(statement.body, indent + "  ")
            elif isinstance(statement, Return):
                self.lines.append(indent + word)
            else:
                self.lines.append(f"{indent}{word} {self.name(statement.label)}")

    def instruction(self, instruction: Instruction) -> str:
        result = "" if instruction.type is None else f"{self.name(instruction)}: {instruction.type} = "
        detail = "" if instruction.detail is None else f"[{instruction.detail}]"
        place = () if instruction.place is None else (instruction.place,)
        operands = ", ".join(self.name(node) for node in (*place, *instruction.args))
        return f"{result}{instruction.op.value}{detail} {operands}".rstrip()
