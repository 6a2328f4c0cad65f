"""Cleans up tile IR before layouts are chosen."""

from __future__ import annotations

from collections import Counter

from cubepy.dsl.ir import Block, Instruction, Module, Op, Rewriter, Value, instructions
from cubepy.dsl.ir.opcodes import WRITES
from cubepy.dsl.passes.dead_code import remove_dead_code
from cubepy.dsl.passes.scopes import dissolve_scopes


def simplify(module: Module) -> Module:
    """Reads an array that nobody writes once for each slice, and adds products straight to their totals."""
    return remove_dead_code(_Simplifier(remove_dead_code(dissolve_scopes(module))).run())


class _Simplifier(Rewriter):
    def __init__(self, module: Module) -> None:
        super().__init__(module)
        used = instructions(module.body)
        self.written = {i.place for i in used if i.op in WRITES}
        self.uses = Counter(arg for i in used for arg in i.args)
        self.loads: dict[tuple[object, ...], Value] = {}
        self.products: set[Value] = set()  # of the current block

    def nested(self, statements: Block) -> Block:
        loads, products, self.products = dict(self.loads), self.products, set()
        block = super().nested(statements)
        self.loads, self.products = loads, products
        return block

    def instruction(self, old: Instruction, args: list[Value]) -> Value | None:
        if old.op is Op.TILE_LOAD and old.place not in self.written:
            key = (old.place, old.type, old.detail, *args)
            if key not in self.loads:
                self.loads[key] = self.build.emit(old.op, old.type, args, old.detail, old.place)
            return self.loads[key]
        if old.op is Op.TILE_MATMUL and self.uses[old] == 1:
            self.products.add(old)
        if old.op is Op.TILE_MAP and _is_sum(old):
            for k, product in enumerate(old.args):
                if product in self.products:
                    return self.build.emit(Op.TILE_MATMUL, old.type, (*self.values[product].args, args[1 - k]))
        return super().instruction(old, args)


def _is_sum(map_: Instruction) -> bool:
    result = map_.detail.result
    is_plain = isinstance(result, Instruction) and result.op is Op.ADD and len(map_.detail.body) == 3
    return is_plain and [arg.type for arg in map_.args] == [map_.type] * 2
