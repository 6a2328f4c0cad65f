"""Rewrites a kernel of tiles as what each unit of its cube does. Every unit runs the scalar code alike."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, cast

from cubepy.dsl.ir import (
    Constant,
    If,
    Instruction,
    Loop,
    Memory,
    Module,
    Op,
    Rewriter,
    Scope,
    Space,
    Statement,
    Value,
    Variable,
    instructions,
)
from cubepy.dsl.ir.nodes import SHAPE_PARAMETER, Geometry, ends_in_jump
from cubepy.dsl.ir.opcodes import TILE_OPS, WRITES
from cubepy.dsl.tiles import global_memory, products, reductions, shared_memory
from cubepy.dsl.tiles.assignment import Assignment
from cubepy.dsl.tiles.cube import Cube, Elements
from cubepy.dsl.tiles.layouts import Layout
from cubepy.dsl.tiles.machine import Machine
from cubepy.dsl.tiles.planning import Plan
from cubepy.dsl.tiles.prefetching import Lookahead
from cubepy.dsl.tiles.simplifying import simplify
from cubepy.dsl.types import I32, U32, TileType


def lower_tiles(module: Module, machine: Machine) -> Module:
    module = simplify(module)
    plan = Plan(module, machine)
    lowered = _Lowering(module, plan, Assignment(module, plan)).run()
    return replace(lowered, geometry=Geometry((plan.units, 1, 1), variable=module.geometry.variable))


class _Lowering(Rewriter):
    """A tile becomes a dict, with a unit's elements for each of its layouts."""

    def __init__(self, module: Module, plan: Plan, assignment: Assignment) -> None:
        super().__init__(module)
        self.plan, self.assignment, self.cube = plan, assignment, Cube(self.build, plan)
        self.variables: dict[Variable, dict[Any, Variable]] = {}
        self.left_fragments: dict[Instruction, Elements] = {}  # by product, if they could be made ahead of it
        self.prefetched: dict[Instruction, tuple[Lookahead, list[Any]]] = {}

    def rewrite(self, old: Instruction) -> None:
        if old.op not in TILE_OPS and not isinstance(getattr(old.place, "type", None), TileType):
            super().rewrite(old)
            return
        self.build.location = old.location
        if old in self.prefetched:
            lookahead, fetched = self.prefetched[old]
            fetched += self.fetch(old, lookahead.operands(self, old, is_next=True))
        elif old in self.plan.stagings:
            self.stage(self.fetch(old, [self.value(arg) for arg in old.args]))
        made = {layout: self.compute(old, layout) for layout in self.assignment.made_in(old)}
        if (own := self.assignment.anchors.get(old)) is not None:
            for layout in self.assignment.wanted[old]:
                made[layout] = made.get(layout) or shared_memory.exchange(
                    self.cube, old.type.shape, own, made[own], layout
                )
        for user, product in self.plan.products.items() if old.op is Op.TILE_LOAD else ():
            if user.args[0] is old and product.left_layout:  # here, which may be outside the product's loop
                elements, depth = made[product.left_layout], self.value(old.args[4])
                self.left_fragments[user] = products.left_fragments(self.cube, product, elements, depth)
        self.values[old] = made if isinstance(old.type, TileType) else made[None]

    def compute(self, old: Instruction, layout: Any) -> Any:
        build, cube, needed = self.build, self.cube, self.assignment.operand_layouts(old, layout)
        args: list[Any] = [
            self.values[arg].get(each) if isinstance(arg.type, TileType) else self.value(arg)
            for arg, each in zip(old.args, needed, strict=True)
        ]
        first: Any = needed[0] if needed else None
        match old.op:
            case Op.GET:
                return {place: build.get(variable) for place, variable in self.held(old.place).items()}
            case Op.SET:
                for place, variable in self.held(old.place).items():
                    build.set(variable, args[0][place])
            case Op.TILE_MAP:
                return self.map(old, args, layout)
            case Op.TILE_RANGE:
                return {place: cube.coordinate(layout.columns, place[1]) for place in layout.places}
            case Op.TILE_TRANSPOSE:
                return shared_memory.transposed(args[0])
            case Op.TILE_REDUCE | Op.TILE_SCAN:
                method = reductions.reduce if old.op is Op.TILE_REDUCE else reductions.scan
                return method(cube, old.detail[0], old.detail[1], first, args[0], args[1])
            case Op.TILE_MATMUL:
                sums = args[3] if len(args) > 3 else dict.fromkeys(layout.places, build.zero(old.type.element))
                factors = [self.factor(old, k, needed[k], args[k]) for k in (0, 1)]
                return products.multiply(cube, old, factors, args[2], sums)
            case Op.TILE_ITEM:
                return cube.broadcast(args[0][0, 0])
            case Op.TILE_IS_LAST:
                return shared_memory.are_last(cube, old, first, args[0], args[1:], layout)
            case Op.TILE_LOAD:
                return global_memory.load(cube, old, args, layout)
            case Op.TILE_STORE:
                global_memory.store(cube, old, args[:5], needed[5], args[5])  # type: ignore[arg-type]
            case Op.TILE_GATHER:
                return global_memory.gather(cube, old, args[0], args[1:], layout)
            case Op.TILE_SCATTER:
                global_memory.scatter(cube, old, args[0], args[1:3], first, args[3])
            case Op.TILE_TAKE:
                taken = global_memory.take(cube, old, args[0], args[1:], layout)
                if isinstance(cube.is_owner(layout), Constant):
                    return taken
                return shared_memory.exchange(cube, old.type.shape, layout, taken, layout)  # from each one's owner
            case Op.TILE_CHECK:
                global_memory.check(cube, old.detail, args[0], args[1:3], first, args[3])
        return None

    def factor(self, user: Instruction, k: int, layout: Any, elements: Elements) -> Any:
        product, operand = self.plan.products[user], cast(Instruction, user.args[k])
        if k in product.streamed:
            return products.Streamed(operand, [self.value(arg) for arg in operand.args])
        if k == 0 and product.left_layout:
            depth = self.value(user.args[2])
            return self.left_fragments.get(user) or products.left_fragments(self.cube, product, elements, depth)
        return products.Held(layout, elements)

    def held(self, tile: Any) -> dict[Any, Variable]:
        if tile not in self.variables:
            places = self.assignment.anchors[tile].places
            self.variables[tile] = {place: Variable(tile.name, tile.type.element) for place in places}
        return self.variables[tile]

    def map(self, old: Instruction, args: list[Any], layout: Layout) -> Elements:
        shapes = [arg.type.shape if isinstance(arg.type, TileType) else None for arg in old.args]
        self.cube.uniform.update(arg for arg, shape in zip(args, shapes, strict=True) if not shape)

        def operands(row: int, column: int) -> list[Value]:
            pairs = zip(args, shapes, strict=True)
            return [arg[row * (shape[0] > 1), column * (shape[1] > 1)] if shape else arg for arg, shape in pairs]

        return {place: old.detail.apply(self.build, operands(*place)) for place in layout.places}

    def fetch(self, load: Instruction, window: list[Value]) -> list[Any]:
        """Reads a slice that products will use. Returns the arguments with which to stage it."""
        stagings = self.plan.stagings[load].items()
        return [(staged, *products.fetch(self.cube, staged, load, window, sorted(axes))) for staged, axes in stagings]

    def stage(self, fetched: list[Any]) -> None:
        self.cube.touch(*(staged.memory for staged, *_ in fetched), writes=True)
        for each in fetched:
            shared_memory.stage(self.cube, *each)

    def instruction(self, old: Instruction, args: list[Value]) -> Value | None:
        build = self.build
        if old.op is Op.POSITION:
            return self.index(int(old.detail.removeprefix("INDEX_")))
        is_buffer = isinstance(old.place, Memory) and old.place.space is Space.BUFFER
        if is_buffer:
            self.cube.touch(old.place, writes=old.op in WRITES)
        if not (is_buffer and old.op in WRITES) and not (old.op is Op.REPORT and old.detail.kind == "print"):
            return super().instruction(old, args)
        result = None if old.type is None else Variable("earlier", old.type)
        if result:
            build.set(result, build.zero(old.type))
        with build.when(build.apply(Op.EQ, self.cube.unit, 0)):  # an effect happens once for the cube
            value = super().instruction(old, args)
            if result and value:
                build.set(result, value)
        return self.cube.broadcast(build.get(result)) if result else None

    def index(self, axis: int) -> Value:
        """The last axis of the grid varies fastest."""
        build, geometry = self.build, self.module.geometry
        rest = build.convert(self.cube.position("CUBE_POS"), U32)
        if geometry.is_part:
            rest = build.add(rest, build.emit(Op.PARAMETER, U32, detail=geometry.scalars - 1))
        sizes = [build.emit(Op.PARAMETER, U32, detail=SHAPE_PARAMETER + k) for k in range(geometry.rank)]
        for size in reversed(sizes[axis + 1 :]):
            rest = build.apply(Op.QUOTIENT, rest, size)
        if axis:
            rest = build.sub(rest, build.mul(build.apply(Op.QUOTIENT, rest, sizes[axis]), sizes[axis]))
        return build.convert(rest, I32)

    def control(self, statement: Statement) -> None:
        cube = self.cube
        if isinstance(statement, If) and not isinstance(condition := self.value(statement.condition), Constant):
            before, then = cube.pending, self.nested(statement.then)
            after, cube.pending = cube.pending, before
            self.build.block.append(If(condition, then, self.nested(statement.otherwise), statement.location))
            cube.pending = None if after is None or cube.pending is None else after | cube.pending
        elif isinstance(statement, Loop | Scope) and self.may_share(statement):
            if isinstance(statement, Loop):
                self.loop(statement)
            else:
                super().control(statement)
            cube.pending = None  # a jump may have come from anywhere within it
        else:
            super().control(statement)

    def may_share(self, statement: Loop | Scope) -> bool:
        inner = instructions(statement.body)
        return any(i.op in TILE_OPS or isinstance(i.type, TileType) or i.place in self.plan.written for i in inner)

    def loop(self, loop: Loop) -> None:
        """A turn fetches the next one's operands, and stages them as it ends. Were the staging in the next turn,
        NVIDIA's compiler would put the loads off until then."""
        lookahead, fetched = Lookahead(loop), list[Any]()
        # With few registers, those that hold the next operands would make others spill.
        loads = [load for load in self.plan.stagings if load in lookahead.known and self.plan.is_roomy]
        self.stage([each for load in loads for each in self.fetch(load, lookahead.operands(self, load, is_next=False))])
        self.prefetched.update(dict.fromkeys(loads, (lookahead, fetched)))
        self.cube.pending = None
        with self.build.inside([]) as body:
            self.block(loop.body)
            if not ends_in_jump(body):
                self.stage(fetched)
        self.build.block.append(Loop(loop.label, body))
