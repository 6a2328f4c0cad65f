"""Turns indices into flat positions, and guards the accesses of checked kernels.

A guard around each load would make it wait for the one before. So neighbouring loads share one
test, under which they run unguarded; only if it fails is each looked at by itself.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from cubepy.dsl.ir import Block, Constant, If, Instruction, Module, Op, Rewriter, Value, Variable
from cubepy.dsl.ir.nodes import Field, Site, ends_in_jump
from cubepy.dsl.ir.opcodes import PURE
from cubepy.dsl.passes.signs import is_nonnegative
from cubepy.dsl.types import I32, widened

_MAX_GROUP = 32
_MAY_PASS_LOADS = PURE | {Op.GET, Op.LOCATE}


def check_bounds(module: Module) -> Module:
    return _Bounds(module).run()


@dataclass
class _Guard:
    locate: Instruction
    axes: list[tuple[Value, Value]]  # index and length
    position: Value  # right only if `plain`
    plain: Value  # every index is in range as it stands


class _Bounds(Rewriter):
    def __init__(self, module: Module) -> None:
        super().__init__(module)
        self.guards: dict[Value, _Guard] = {}
        self.latest: tuple[Any, If] | None = None  # the last guarded access: what it was in the source, and its branch

    def block(self, statements: Block) -> None:
        loads: list[Instruction] = []
        waiting: dict[Value, None] = {}  # the loads, and the arithmetic that needs them

        def flush() -> None:
            self.load_together(loads)
            for old in list(waiting):
                if isinstance(old, Instruction) and old.op is not Op.LOAD:
                    self.rewrite(old)
            loads.clear()
            waiting.clear()

        for old in statements:
            if not isinstance(old, Instruction):
                flush()
                self.control(old)
                if ends_in_jump(self.build.block):
                    return
            elif old.op is Op.LOAD and old.args[0] in self.guards and len(loads) < _MAX_GROUP:
                loads.append(old)
                waiting[old] = None
            elif waiting and old.op in PURE and any(arg in waiting for arg in old.args):
                waiting[old] = None
            else:
                if waiting and (old.op not in _MAY_PASS_LOADS or any(arg in waiting for arg in old.args)):
                    flush()
                self.rewrite(old)
        flush()

    def instruction(self, old: Instruction, args: list[Value]) -> Value | None:
        if old.op is Op.LOCATE:
            return self.locate(old, list(zip(args[::2], args[1::2], strict=True)))
        if old.place is None or not old.args or old.args[0] not in self.guards:
            return super().instruction(old, args)
        result = None if old.type is None else Variable(old.name or "element", old.type)
        self.guarded(old, result)
        return self.build.get(result) if result else None

    def locate(self, old: Instruction, axes: list[tuple[Value, Value]]) -> Value:
        build = self.build
        axes = [(build.convert(index, widened(index.type)), length) for index, length in axes]
        position = self.flatten(axes)
        if old.detail.checked:
            plain = build.all_of([build.is_below(*axis) for axis in axes])
            if not (isinstance(plain, Constant) and plain.value):
                self.guards[old] = _Guard(old, axes, position, plain)
        elif any(isinstance(i, Constant) and isinstance(n, Constant) and not 0 <= i.value < n.value for i, n in axes):
            return build.constant(I32, 0)  # undefined anyway, and shader compilers reject it even if unreached
        return position

    def flatten(self, axes: list[tuple[Value, Value]]) -> Value:
        position: Value = self.build.constant(I32, 0)
        for index, length in axes:
            position = self.build.add(self.build.mul(position, length), self.build.convert(index, I32))
        return position

    def load_together(self, loads: list[Instruction]) -> None:
        build = self.build
        plain = build.all_of([self.guards[load.args[0]].plain for load in loads])
        if len(loads) < 2 or isinstance(plain, Constant):
            for load in loads:
                self.rewrite(load)
            return
        results = [Variable(load.name or "element", load.type) for load in loads]
        with build.inside([]) as fast:
            for load, result in zip(loads, results, strict=True):
                build.location = load.location
                build.set(result, build.load(load.place, self.guards[load.args[0]].position, load.type))
        with build.inside([]) as careful:
            for load, result in zip(loads, results, strict=True):
                self.guarded(load, result)
        build.branch(plain, fast, careful)
        self.values.update({load: build.get(result) for load, result in zip(loads, results, strict=True)})

    def guarded(self, old: Instruction, result: Variable | None) -> None:
        """Out of range, an access reads zero, writes nothing, and reports itself."""
        build, guard = self.build, self.guards[old.args[0]]
        build.location = old.location
        axes = [
            (self.from_end(index, length) if guard.locate.detail.wraps else index, length)
            for index, length in guard.axes
        ]
        in_range = [build.is_below(*axis) for axis in axes]
        with build.inside([]) as access:
            operands = [self.flatten(axes), *map(self.value, old.args[1:])]
            value = build.emit(old.op, old.type, operands, old.detail, old.place)
            if result:
                build.set(result, value)
        condition, source = build.all_of(in_range), (old.op, old.place, old.location)
        earlier = self.reopened(source, condition)
        with build.inside([]) as outside:
            if result:
                build.set(result, build.zero(result.type))
            for axis, (index, length) in enumerate(() if earlier else guard.axes):
                with build.when(build.invert(in_range[axis]) if len(axes) > 1 else build.all_of([])):
                    build.emit(Op.REPORT, None, (index, length), self.site(guard, axis))
        if earlier:
            access, outside = earlier.then + access, earlier.otherwise + outside
        build.branch(condition, access, outside)
        last = build.block[-1] if build.block else None
        self.latest = (source, last) if type(last) is If and last.then is access else None

    def reopened(self, source: Any, condition: Value) -> If | None:
        """The numbers of one vector or matrix share a guard. Takes that of the one before out of the block."""
        if self.latest is None or self.latest[0] != source or (branch := self.latest[1]).condition is not condition:
            return None
        for back, statement in enumerate(reversed(block := self.build.block), 1):
            if statement is branch:
                del block[-back]
                return branch
            if type(statement) is not Instruction or statement.op not in PURE:
                break
        return None

    def from_end(self, index: Value, length: Value) -> Value:
        if is_nonnegative(index):
            return index
        build = self.build
        return build.select(build.apply(Op.LT, index, 0), build.add(index, build.convert(length, index.type)), index)

    def site(self, guard: _Guard, axis: int) -> Site:
        assert guard.locate.location is not None
        place = guard.locate.location.in_user_code()
        array = f"axis {axis} of " * (len(guard.axes) > 1) + f"`{guard.locate.detail.array}`"
        opening = f"{place.short}: in kernel `{self.module.name}`, index "
        index = Field(guard.axes[axis][0].type.name)
        return Site(
            "bounds", (opening, index, f" is out of range for {array} of length ", Field("i32"), "\n" + place.excerpt())
        )
