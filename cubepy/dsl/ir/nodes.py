"""The IR's data: values assigned once, variables and memory, in nested blocks.

A value is visible from its instruction to the end of the block that holds it.
"""

from __future__ import annotations

import enum
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from cubepy.dsl.ir.opcodes import Op
from cubepy.dsl.location import Location
from cubepy.dsl.types import Number, ScalarType, Type


class Space(enum.Enum):
    BUFFER = "buffer"
    SHARED = "shared"
    LOCAL = "local"


@dataclass(slots=True, eq=False)
class Variable:
    name: str
    type: Type


@dataclass(slots=True, eq=False)
class Memory:
    """A flat array. A buffer has no length; `argument` says which array of the launch it is."""

    name: str
    space: Space
    element: Type
    length: int = 0
    argument: int = 0


# Buffers that the runtime adds to a launch's own arrays.
REPORT_ARGUMENT = -1
SPILL_ARGUMENT = -2
SIZES_ARGUMENT = -3  # a plan's own, so it is bound before those two


@dataclass(slots=True, eq=False)
class Constant:
    type: ScalarType
    value: Number


@dataclass(slots=True, eq=False)
class Instruction:
    op: Op
    type: Any  # a `Type`, or None where there is no result
    args: tuple[Value, ...]
    detail: Any = None
    place: Any = None  # the `Variable` or `Memory` that it touches
    location: Location | None = None
    name: str = ""


Value: TypeAlias = Constant | Instruction


@dataclass(frozen=True)
class Check:
    """How a `LOCATE` treats its indices."""

    array: str
    checked: bool
    wraps: bool  # whether a negative index counts from the end


class Label:
    """Names a loop or a scope, so that jumps can refer to it."""

    __slots__ = ()


@dataclass(slots=True, eq=False)
class If:
    condition: Value
    then: Block
    otherwise: Block
    location: Location | None = None


@dataclass(slots=True, eq=False)
class Loop:
    """Repeats its body until a jump leaves it."""

    label: Label
    body: Block


@dataclass(slots=True, eq=False)
class Scope:
    """Runs its body once. A `Break` skips the rest of it."""

    label: Label
    body: Block


@dataclass(slots=True, eq=False)
class Break:
    label: Label
    location: Location | None = None


@dataclass(slots=True, eq=False)
class Continue:
    label: Label
    location: Location | None = None


@dataclass(slots=True, eq=False)
class Return:
    location: Location | None = None


Jump: TypeAlias = Break | Continue | Return
Statement: TypeAlias = Instruction | If | Loop | Scope | Jump
Block: TypeAlias = list[Statement]


# A launch's scalars start with its report token, its count of indices or cubes, and their shape.
TOKEN_PARAMETER, TOTAL_PARAMETER, SHAPE_PARAMETER = range(3)


@dataclass(frozen=True)
class Geometry:
    """The compile-time part of a launch: the cube's size, and the rank of a `forall` (else 0)."""

    cube: tuple[int, int, int]
    rank: int = 0
    is_part: bool = False  # of a launch that was cut. The position of its first cube then follows the shape.
    variable: tuple[int, ...] = ()  # the scalars that only say where their values are, in the plan's buffer of sizes

    @property
    def units(self) -> int:
        return self.cube[0] * self.cube[1] * self.cube[2]

    @property
    def scalars(self) -> int:
        """How many scalars come before those of the kernel's own arguments."""
        return SHAPE_PARAMETER + (self.rank or 3) + self.is_part


@dataclass(frozen=True)
class TileGeometry(Geometry):
    """Of a `tiles` launch, whose cube is chosen when its tiles are lowered. Each index of its grid gets one."""

    alignments: tuple[int, ...] = ()  # for each array, a power of two that divides the length of its last axis


ONE_UNIT = Geometry((1, 1, 1))  # of a piece of IR that is no kernel yet


@dataclass(frozen=True)
class Field:
    """A run-time value within a message."""

    dtype: str
    spec: str | None = None  # a format specification; None is `str`


@dataclass(frozen=True)
class Site:
    """A message that a kernel can send: a "print", or a fault of kind "assert", "bounds", "range" or "driver"."""

    kind: str
    pieces: tuple[str | Field, ...]


@dataclass(eq=False)
class Module:
    """One kernel, specialised to its argument types, constants and cube size."""

    name: str
    geometry: Geometry
    body: Block
    sites: list[Site] = field(default_factory=list)


_WITH_BODY = (Loop, Scope)


def blocks_of(statement: Statement) -> tuple[Block, ...]:
    if isinstance(statement, If):
        return statement.then, statement.otherwise
    if isinstance(statement, _WITH_BODY):
        return (statement.body,)
    return ()


def walk(block: Block) -> Iterator[Statement]:
    """Every statement at any depth, in source order."""
    pending = block[::-1]
    while pending:
        statement = pending.pop()
        yield statement
        if type(statement) is not Instruction:
            for inner in reversed(blocks_of(statement)):
                pending += reversed(inner)


def instructions(block: Block) -> list[Instruction]:
    """Those at any depth, in source order. Most passes start with this, so it does without `walk`."""
    found: list[Instruction] = []
    for statement in block:
        if type(statement) is Instruction:
            found.append(statement)
        else:
            for inner in blocks_of(statement):
                found += instructions(inner)
    return found


def types_in(used: list[Instruction]) -> set[Type]:
    """Of results and operands."""
    return ({i.type for i in used} | {arg.type for i in used for arg in i.args}) - {None}


def ends_in_jump(block: Block) -> bool:
    return bool(block) and isinstance(block[-1], Jump)


def places(block: Block) -> list[Any]:
    """The variables and memories that a block touches, in order of first use."""
    return list({i.place: None for i in instructions(block) if i.place is not None})


def parameters(block: Block) -> list[Instruction]:
    """One `PARAMETER` per scalar that is read, widest first so that they pack without gaps."""
    read = {i.detail: i for i in instructions(block) if i.op is Op.PARAMETER}
    return sorted(read.values(), key=lambda i: (-i.type.size, i.detail))


def buffers(block: Block) -> list[Memory]:
    """The buffers in the order of their bindings: the launch's arrays, then the runtime's."""
    used = [p for p in places(block) if isinstance(p, Memory) and p.space is Space.BUFFER]
    return sorted(
        used, key=lambda memory: (memory.argument < 0, memory.argument != SIZES_ARGUMENT, abs(memory.argument))
    )
