"""A scalar function after the front end has run: IR that no later rebinding of a name can change."""

from __future__ import annotations

import functools
import hashlib

from cubepy.dsl.ir import Block, Constant, Instruction, Loop, Memory, Op, Space, Value, instructions, walk
from cubepy.dsl.ir.nodes import ONE_UNIT, Module
from cubepy.dsl.ir.printer import format_module
from cubepy.dsl.passes.dead_code import remove_dead_code
from cubepy.dsl.types import ScalarType


class Trace:
    """A kernel calls it like a helper. `body` reads its operands as `PARAMETER`s, and leaves `result` in view."""

    def __init__(self, name: str, operands: tuple[ScalarType, ...], body: Block, result: Value) -> None:
        self.name = name
        self.operands = operands
        self.result = result
        self.dtype: ScalarType = result.type
        keep = Instruction(Op.STORE, None, (result,), place=Memory("result", Space.BUFFER, self.dtype))
        self._module = remove_dead_code(Module("trace", ONE_UNIT, [*body, keep]))
        self.body = self._module.body[:-1]

    def __repr__(self) -> str:
        return f"<trace of {self.name}>"

    @functools.cached_property
    def reports(self) -> bool:
        """Whether it can print, or fail an assertion or a bounds check."""
        return any(type(s) is Instruction and (s.op is Op.REPORT or _may_be_outside(s)) for s in walk(self.body))

    @functools.cached_property
    def is_total(self) -> bool:
        """Whether it surely ends, and in silence, whatever its operands are."""
        return not self.reports and not any(type(statement) is Loop for statement in walk(self.body))

    @functools.cached_property
    def digest(self) -> str:
        """Differs whenever two traces could compile differently, in any process."""
        used = instructions(self.body)
        quoted = [i.location.explain("") for i in used if i.op is Op.LOCATE and i.location]  # by bounds errors
        text = repr((self.operands, format_module(self._module), quoted))
        return hashlib.sha256(text.encode()).hexdigest()


def _may_be_outside(instruction: Instruction) -> bool:
    if instruction.op is not Op.LOCATE:
        return False
    axes = zip(instruction.args[::2], instruction.args[1::2], strict=True)
    return not all(type(i) is Constant and type(n) is Constant and -n.value <= i.value < n.value for i, n in axes)
