"""Gives each tile the layouts in which it is needed.

A product decides the layout of its sums, and whatever is computed from a tile with a layout is *anchored* to the same.
The rest, such as loads and constants, are *free*: they are made in each layout that a user asks for. An anchored tile
that is asked for in another layout passes through shared memory.
"""

from __future__ import annotations

import math
from collections import defaultdict
from typing import Any

from cubepy.dsl.ir import Instruction, Module, Op, instructions
from cubepy.dsl.tiles.layouts import Layout
from cubepy.dsl.tiles.planning import Plan
from cubepy.dsl.types import TileType


class Assignment:
    def __init__(self, module: Module, plan: Plan) -> None:
        self.plan = plan
        used = instructions(module.body)
        self.anchors: dict[Any, Layout] = {}  # of instructions and of variables
        self.wanted: dict[Any, dict[Layout, None]] = defaultdict(dict)
        self._anchor_all(used)
        for instruction in reversed(used):
            for layout in self.made_in(instruction):
                for operand, needed in zip(instruction.args, self.operand_layouts(instruction, layout), strict=True):
                    if needed is not None:
                        self.wanted[operand][needed] = None

    def _anchor_all(self, used: list[Instruction]) -> None:
        """A variable takes the layout of what it is given, which may depend on other variables."""
        open_ = {i.place: None for i in used if i.op is Op.SET and isinstance(i.place.type, TileType)}
        while True:
            for instruction in used:
                self.anchors.pop(instruction, None)
                if isinstance(instruction.type, TileType) and (layout := self._anchor(instruction)):
                    self.anchors[instruction] = layout
                elif instruction.op is Op.SET and instruction.place in open_ and instruction.args[0] in self.anchors:
                    # At once, or a reduction of the variable would settle for a layout of its own.
                    self.anchors[instruction.place] = self.anchors[instruction.args[0]]
            if not open_:
                return
            if self.anchors.keys().isdisjoint(open_):
                largest = max(open_, key=lambda variable: math.prod(variable.type.shape))
                self.anchors[largest] = self.plan.coalesced(largest.type.shape)
            open_ = {variable: None for variable in open_ if variable not in self.anchors}

    def _own(self, tile: Any) -> Layout:
        return self.anchors.get(tile) or self.plan.coalesced(tile.type.shape)

    def _anchor(self, tile: Instruction) -> Layout | None:
        shape, anchors = tile.type.shape, self.anchors
        match tile.op:
            case Op.GET:
                return anchors.get(tile.place)
            case Op.TILE_MATMUL:
                return self.plan.products[tile].layout
            case Op.TILE_REDUCE:
                return self._own(tile.args[0]).projected(shape)
            case Op.TILE_SCAN | Op.TILE_TAKE:
                return self.plan.coalesced(shape)
            case Op.TILE_TRANSPOSE if tile.args[0] in anchors:
                return anchors[tile.args[0]].transposed
            case Op.TILE_MAP:
                whole = [anchors[arg] for arg in tile.args if arg in anchors and arg.type.shape == shape]  # type: ignore[union-attr]
                of_sums = [layout for layout in whole if layout != self.plan.coalesced(shape)]
                return next(iter(of_sums or whole), None)
        return None

    def made_in(self, instruction: Instruction) -> list[Any]:
        """The layouts in which it is computed. One with no tile for a result is run once, with None."""
        if not isinstance(instruction.type, TileType):
            return [None]
        return [self.anchors[instruction]] if instruction in self.anchors else list(self.wanted[instruction])

    def operand_layouts(self, user: Instruction, layout: Any) -> list[Layout | None]:
        """None for a scalar, and for a slice that a product reads from shared memory."""
        args: Any = user.args
        if not any(isinstance(arg.type, TileType) for arg in args):
            return [None] * len(args)
        match user.op:
            case Op.TILE_MATMUL:
                return [self._factor(user, 0), self._factor(user, 1), None, layout][: len(args)]
            case Op.TILE_TRANSPOSE:
                layout = layout.transposed
            case Op.TILE_IS_LAST:
                return [self._own(args[0]), None, None]
            case Op.SET:
                layout = self.anchors[user.place]
            case Op.TILE_STORE:
                layout, suited = self._own(args[-1]), self.plan.coalesced(args[-1].type.shape, user.detail.axis)
                is_across = layout == self.plan.coalesced(args[-1].type.shape[::-1], user.detail.axis).transposed
                layout = suited if args[-1] not in self.anchors or is_across else layout
            case Op.TILE_SCATTER:
                layout = self._own(args[-1])
            case Op.TILE_REDUCE | Op.TILE_ITEM | Op.TILE_CHECK:
                layout = self._own(args[0])
        return [layout.projected(arg.type.shape) if isinstance(arg.type, TileType) else None for arg in args]

    def _factor(self, user: Instruction, k: int) -> Layout | None:
        product, operand = self.plan.products[user], user.args[k]
        if k in product.streamed or (k in product.residents and k not in product.computed):
            return None
        if k == 0 and product.left_layout:
            return product.left_layout
        if operand in self.anchors and self.anchors[operand].covers(product.shapes[k]):
            return self.anchors[operand]
        is_load = isinstance(operand, Instruction) and operand.op is Op.TILE_LOAD
        return self.plan.coalesced(product.shapes[k], operand.detail.axis if is_load else 1)  # type: ignore[union-attr]
