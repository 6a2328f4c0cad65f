"""Derives the language's positions from the few that hardware gives.

Every launch is one dispatch of one-dimensional cubes, folded into rows where there are more than
an axis allows. That lifts the grid's limits, and keeps planes contiguous in `UNIT_POS`.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from cubepy.dsl.ir import Instruction, Memory, Module, Op, Return, Rewriter, Space, Value, instructions
from cubepy.dsl.ir.nodes import SHAPE_PARAMETER, SIZES_ARGUMENT, SPILL_ARGUMENT, TOTAL_PARAMETER, parameters
from cubepy.dsl.types import I32, U32, U64

# After this pass a `POSITION` is a u32: "unit", "cube_column", "cube_row", "cube_columns", or one of `_PLANE_NAMES`.

MAX_COLUMNS = 65_535

_PLANE_NAMES = {"PLANE_DIM": "plane_size", "PLANE_POS": "plane", "UNIT_POS_PLANE": "lane"}


def fold_cubes(cubes: int) -> tuple[int, int]:
    """The columns and rows of a dispatch with at least `cubes` cubes."""
    rows = -(-cubes // MAX_COLUMNS)
    return -(-cubes // rows), rows


def lower_positions(module: Module) -> Module:
    return _Positions(module).run()


class _Positions(Rewriter):
    def run(self) -> Module:
        build, geometry = self.build, self.module.geometry
        self.unit = self.hardware("unit")
        row_start = build.mul(self.hardware("cube_row"), self.hardware("cube_columns"))
        self.cube = _named(build.add(row_start, self.hardware("cube_column")), "cube")
        self.absolute = _named(build.add(build.mul(self.cube, geometry.units), self.unit), "position")
        self.total = self.parameter(TOTAL_PARAMETER, "total")
        with build.when(build.apply(Op.GE, self.absolute if geometry.rank else self.cube, self.total)):
            build.block.append(Return())
        if geometry.is_part:
            self.cube = build.add(self.cube, self.parameter(geometry.scalars - 1, "first_cube"))
            self.absolute = build.add(build.mul(self.cube, geometry.units), self.unit)
            x, y, z = (self.parameter(SHAPE_PARAMETER + k, f"grid{k}") for k in range(3))
            self.total = build.mul(build.mul(x, y), z)
        # All are computed here, where every later block sees them; the unused ones are dead code.
        hints: dict[str, str] = {}
        for read in (i for i in instructions(self.module.body) if i.op is Op.POSITION):
            hints[read.detail] = hints.get(read.detail) or read.name
        self.positions = {
            name: _named(build.convert(self.position(name), I32), hint or name.lower()) for name, hint in hints.items()
        }
        return super().run()

    def instruction(self, old: Instruction, args: list[Value]) -> Value | None:
        return self.positions[old.detail] if old.op is Op.POSITION else super().instruction(old, args)

    def hardware(self, name: str) -> Value:
        return self.build.emit(Op.POSITION, U32, detail=name)

    def parameter(self, index: int, name: str) -> Value:
        return _named(self.build.emit(Op.PARAMETER, U32, detail=index), name)

    def position(self, name: str) -> Value:
        build, geometry = self.build, self.module.geometry
        if name in _PLANE_NAMES:
            return self.hardware(_PLANE_NAMES[name])
        linear = {"UNIT_POS": self.unit, "CUBE_POS": self.cube, "ABSOLUTE_POS": self.absolute, "CUBE_COUNT": self.total}
        if name in linear:
            return linear[name]
        family, _, axis = name.rpartition("_")
        grid = [self.parameter(SHAPE_PARAMETER + k, f"grid{k}") for k in range(geometry.rank or 3)]
        if family == "INDEX":
            return self.unravel(self.absolute, grid[::-1])[-1 - int(axis)]
        k = "XYZ".index(axis)
        if family == "CUBE_COUNT":
            return grid[k]
        is_last = math.prod(geometry.cube[k + 1 :]) == 1  # no remainder is needed for the slowest axis
        sizes = [build.constant(U32, size) for size in geometry.cube[: k + 1 if is_last else 3]]
        unit, cube = self.unravel(self.unit, sizes)[k], self.unravel(self.cube, grid)[k]
        return {"UNIT_POS": unit, "CUBE_POS": cube}.get(family) or build.add(build.mul(cube, sizes[k]), unit)

    def unravel(self, flat: Value, sizes: Sequence[Value]) -> list[Value]:
        """Coordinates, fastest axis first."""
        coordinates = []
        for size in sizes[:-1]:
            rest = self.build.apply(Op.QUOTIENT, flat, size)
            coordinates.append(self.build.sub(flat, self.build.mul(rest, size)))
            flat = rest
        return [*coordinates, flat]


def _named(value: Value, name: str) -> Value:
    if isinstance(value, Instruction):
        value.name = name
    return value


def read_variable_sizes(module: Module) -> Module:
    """So that a plan's recorded commands are the same whatever its sizes."""
    return _VariableSizes(module).run() if module.geometry.variable else module


class _VariableSizes(Rewriter):
    def run(self) -> Module:
        build, buffer = self.build, Memory("sizes", Space.BUFFER, U32, argument=SIZES_ARGUMENT)
        self.loaded: dict[int, Value] = {}
        for old in parameters(self.module.body):  # at the start, and so outside all loops
            if old.detail in self.module.geometry.variable:
                word = build.load(buffer, build.emit(Op.PARAMETER, I32, detail=old.detail))
                size = word if old.type is U32 else build.bitcast(word, I32)
                self.loaded[old.detail] = size if size.type is old.type else build.cast(size, old.type)
        return super().run()

    def instruction(self, old: Instruction, args: list[Value]) -> Value | None:
        if old.op is Op.PARAMETER and old.detail in self.loaded:
            return self.loaded[old.detail]
        return super().instruction(old, args)


def spill_parameters(module: Module) -> Module:
    """Read the scalars from a buffer, laid out as the parameter block would have been."""
    return _Spill(module).run()


class _Spill(Rewriter):
    def __init__(self, module: Module) -> None:
        super().__init__(module)
        self.buffer = Memory("scalars", Space.BUFFER, U32, argument=SPILL_ARGUMENT)
        self.words: dict[int, int] = {}
        word = 0
        for parameter in parameters(module.body):
            self.words[parameter.detail] = word
            word += parameter.type.size // 4

    def instruction(self, old: Instruction, args: list[Value]) -> Value | None:
        if old.op is not Op.PARAMETER:
            return super().instruction(old, args)
        build, first = self.build, self.words[old.detail]
        bits, *high = (build.load(self.buffer, build.constant(I32, first + k)) for k in range(old.type.size // 4))
        if high:
            bits = build.apply(Op.OR, build.cast(bits, U64), build.apply(Op.SHIFT_LEFT, build.cast(high[0], U64), 32))
        return build.bitcast(bits, old.type)
