"""Cleans up tile IR before layouts are chosen."""

from __future__ import annotations

from collections import Counter

from cubepy.dsl.ir import Block, Instruction, Module, Op, Rewriter, Value, instructions
from cubepy.dsl.ir.opcodes import WRITES
from cubepy.dsl.passes.dead_code import remove_dead_code
from cubepy.dsl.passes.scopes import dissolve_scopes


def simplify(module: Module) -> Module:
    # Loads come first: until its uses share it, the one where a slice is taken is dead code.
    module = remove_dead_code(_SharedLoads(dissolve_scopes(module)).run())
    return remove_dead_code(_FusedSums(module).run())


class _SharedLoads(Rewriter):
    """Each use of a slice reads it again. If nothing writes its array, the first read serves them all."""

    def __init__(self, module: Module) -> None:
        super().__init__(module)
        self.written = {i.place for i in instructions(module.body) if i.op in WRITES}
        self.loads: dict[tuple[object, ...], Value] = {}

    def nested(self, statements: Block) -> Block:
        visible = dict(self.loads)
        block, self.loads = super().nested(statements), visible
        return block

    def instruction(self, old: Instruction, args: list[Value]) -> Value | None:
        if old.op is not Op.TILE_LOAD or old.place in self.written:
            return super().instruction(old, args)
        if (key := (old.place, old.type, old.detail, *args)) not in self.loads:
            self.loads[key] = self.build.emit(old.op, old.type, args, old.detail, old.place)
        return self.loads[key]


class _FusedSums(Rewriter):
    """A product that is only added to something starts its sums from that."""

    def __init__(self, module: Module) -> None:
        super().__init__(module)
        self.uses = Counter(arg for i in instructions(module.body) for arg in i.args)
        self.products: set[Value] = set()  # of the current block, so that none moves into a loop

    def nested(self, statements: Block) -> Block:
        outer, self.products = self.products, set()
        block, self.products = super().nested(statements), outer
        return block

    def instruction(self, old: Instruction, args: list[Value]) -> Value | None:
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
