"""What the C-like emitters share: indented lines, and expressions folded back together."""

from __future__ import annotations

import abc
from collections import Counter
from typing import Any

from cubepy.backends.namer import Namer
from cubepy.dsl.ir import (
    Block,
    Break,
    Constant,
    Continue,
    If,
    Instruction,
    Loop,
    Module,
    Op,
    Statement,
    Value,
    instructions,
    walk,
)
from cubepy.dsl.ir.nodes import parameters, places
from cubepy.dsl.ir.opcodes import COMPARISONS, PURE, WRITES
from cubepy.dsl.types import BOOL

INFIX = {
    Op.ADD: "+",
    Op.SUB: "-",
    Op.MUL: "*",
    Op.DIV: "/",
    Op.QUOTIENT: "/",
    Op.AND: "&",
    Op.OR: "|",
    Op.XOR: "^",
    Op.EQ: "==",
    Op.NE: "!=",
    Op.LT: "<",
    Op.LE: "<=",
    Op.GT: ">",
    Op.GE: ">=",
}
_MAX_INLINE_LENGTH = 72
_MOVABLE = PURE | {Op.GET, Op.LOAD}
# The operands that need no parentheses, in every language and for every reader.
_TIGHTER = {
    **dict.fromkeys((Op.ADD, Op.SUB), (Op.MUL,)),
    **dict.fromkeys(COMPARISONS, (Op.ADD, Op.SUB, Op.MUL)),
}


class TextEmitter(abc.ABC):
    """A value that is used once and has no name is written where it is used, unless a statement
    comes between. Expressions carry their own parentheses."""

    def __init__(self, module: Module, namer: Namer) -> None:
        self.module = module
        self.namer = namer
        self.lines: list[str] = []
        self.depth = 0
        self.names: dict[Any, str] = {place: namer.name(place.name) for place in places(module.body)}
        self._uses: Counter[Value] = Counter()
        self._assigned: set[Value] = set()
        for statement in walk(module.body):
            if isinstance(statement, Instruction) and statement.op is Op.SET:
                self._assigned.add(statement.args[0])
            self._uses.update([statement.condition] if isinstance(statement, If) else getattr(statement, "args", ()))
        self._pending: dict[Instruction, str] = {}
        used, member_namer = instructions(module.body), Namer(namer.language)
        self.atomic = {i.place for i in used if i.op is Op.ATOMIC}
        self.written = {i.place for i in used if i.op in WRITES}
        self.parameters = namer.name("parameters")
        self.members = {scalar.detail: member_namer.name(scalar.name) for scalar in parameters(module.body)}

    @abc.abstractmethod
    def constant(self, constant: Constant) -> str: ...

    @abc.abstractmethod
    def instruction(self, instruction: Instruction, args: list[str]) -> str:
        """An expression, or a statement without its semicolon, for an op that languages spell differently."""

    @abc.abstractmethod
    def definition(self, name: str, instruction: Instruction, expression: str) -> str: ...

    loop_header: str
    discarding: str  # what comes before an expression whose value is not used

    def line(self, text: str) -> None:
        self.lines.append("    " * self.depth + text)

    def operand(self, value: Value) -> str:
        if isinstance(value, Constant):
            return self.constant(value)
        return self._pending.pop(value) if value in self._pending else self.names[value]

    def _expression(self, instruction: Instruction, args: list[str]) -> str:
        match instruction.op:
            case Op.GET:
                return self.names[instruction.place]
            case Op.SET:
                return f"{self.names[instruction.place]} = {bare(args[0])}"
            case Op.PARAMETER:
                return f"{self.parameters}.{self.members[instruction.detail]}"
            case Op.NOT:
                return f"({'!' if instruction.type is BOOL else '~'}{args[0]})"
            case Op.EXTRACT:
                return f"{args[0]}.{'xyzw'[instruction.detail]}"
        return self.instruction(instruction, args)

    def infix(self, instruction: Instruction, symbol: str, args: list[str]) -> str:
        tighter = _TIGHTER.get(instruction.op, ())
        left, right = (
            bare(text) if isinstance(value, Instruction) and value.op in tighter else text
            for value, text in zip(instruction.args, args, strict=True)
        )
        return f"({left} {symbol} {right})"

    def block(self, block: Block, is_loop: bool = False) -> None:
        start = len(self.lines)
        self.depth += 1
        for statement in block:
            if isinstance(statement, Instruction):
                self._instruction(statement)
                continue
            condition = self.operand(statement.condition) if isinstance(statement, If) else ""
            self._define_pending()
            if is_loop and len(self.lines) == start and _breaks_unless(statement):
                self.lines[-1] = "    " * (self.depth - 1) + f"while ({bare(condition)}) {{"
            elif isinstance(statement, If):
                self._branch(condition, statement.then, statement.otherwise)
            elif isinstance(statement, Loop):
                self.line(self.loop_header + " {")
                self.block(statement.body, is_loop=True)
                self.line("}")
            else:
                self.line({Break: "break;", Continue: "continue;"}.get(type(statement), "return;"))
            is_loop = False
        self.depth -= 1

    def _branch(self, condition: str, then: Block, otherwise: Block) -> None:
        if not then:
            condition, then, otherwise = f"!{condition}", otherwise, then
        self.line(f"if ({bare(condition)}) {{")
        self.block(then)
        if otherwise:
            self.line("} else {")
            self.block(otherwise)
        self.line("}")

    def _instruction(self, instruction: Instruction) -> None:
        is_free = instruction.op in (Op.PARAMETER, Op.POSITION) or self._only_retypes(instruction)
        text = self._expression(instruction, [self.operand(arg) for arg in instruction.args])
        if is_free:
            self.names[instruction] = text
        elif instruction.op in _MOVABLE:
            # A variable's name is enough for what is read from it or assigned to it.
            is_worth_a_name = instruction.name and instruction.op is not Op.GET and instruction not in self._assigned
            if self._uses[instruction] == 1 and not is_worth_a_name and len(text) <= _MAX_INLINE_LENGTH:
                self._pending[instruction] = text
            else:
                self._define(instruction, text)
        else:
            self._define_pending()
            if self._uses[instruction]:
                self._define(instruction, text)
            else:
                self.line(("" if instruction.type is None else self.discarding) + text + ";")

    def _only_retypes(self, instruction: Instruction) -> bool:
        """Whether it is the bits of a named value under another type, which is clearest when repeated at each use."""
        if instruction.op not in (Op.CAST, Op.BITCAST) or instruction.name:
            return False
        source, result = instruction.args[0], instruction.type
        keeps_bits = instruction.op is Op.BITCAST or (result.is_integer and source.type.is_integer)
        return keeps_bits and source.type.size == result.size and "(" not in self.names.get(source, "(")

    def _define(self, instruction: Instruction, text: str) -> None:
        self.names[instruction] = self.namer.name(instruction.name or _hint(instruction))
        self.line(self.definition(self.names[instruction], instruction, bare(text)) + ";")

    def _define_pending(self) -> None:
        """Reads must happen before the effect or control flow that comes next."""
        for instruction, text in self._pending.items():
            self._define(instruction, text)
        self._pending.clear()


def _breaks_unless(statement: Statement) -> bool:
    return isinstance(statement, If) and not statement.then and [type(s) for s in statement.otherwise] == [Break]


def _hint(instruction: Instruction) -> str:
    """What to call a value that the user did not name."""
    if instruction.place is not None:
        suffix = {Op.GET: "", Op.ATOMIC: "_before"}.get(instruction.op, "_element")
        return f"{instruction.place.name}{suffix}"
    if instruction.type is BOOL:
        return "holds"
    return {Op.ADD: "sum", Op.SUB: "difference", Op.MUL: "product", Op.QUOTIENT: "quotient"}.get(instruction.op, "")


def integer_digits(value: int) -> str:
    """Hexadecimal for what is likely a mask or a float's bits."""
    return hex(value) if 0xFFFF <= value <= 0xFFFF_FFFF and value % 1000 else str(value)


def bare(expression: str) -> str:
    """Without the parentheses around the whole. No other expression starts with one."""
    return expression[1:-1] if expression.startswith("(") else expression
