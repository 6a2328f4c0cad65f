"""Keeps constant positions inside their memory: shader compilers reject one outside it even where it never runs.

`x[-1]` leaves one behind its bounds test, and unrolling can put one in an arm that no unit takes.
"""

from __future__ import annotations

from cubepy.dsl.ir import Constant, Instruction, Memory, Module, Rewriter, Value, instructions


def clamp_constant_indices(module: Module) -> Module:
    return _InBounds(module).run() if any(map(_is_out_of_bounds, instructions(module.body))) else module


def _is_out_of_bounds(access: Instruction) -> bool:
    memory = access.place
    if not isinstance(memory, Memory) or not access.args or not isinstance(position := access.args[0], Constant):
        return False
    return position.value < 0 or 0 < memory.length <= position.value


class _InBounds(Rewriter):
    def instruction(self, old: Instruction, args: list[Value]) -> Value | None:
        return super().instruction(old, [self.build.zero(args[0].type), *args[1:]] if _is_out_of_bounds(old) else args)
