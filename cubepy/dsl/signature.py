"""What the compiler knows of a launch's arguments: their types, and the values of constants."""

from __future__ import annotations

import enum
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from cubepy.dsl.types import MatrixType, ScalarType, VectorType


class Checks(enum.Enum):
    NONE = "none"
    AUDIT = "audit"  # an unchecked kernel's meaning, with every access out of bounds reported
    PYTHON = "python"  # negative indices count from the end, and those out of bounds are reported


class ScalarArgument(NamedTuple):
    """Takes one of the launch's scalars."""

    dtype: ScalarType


class ArrayArgument(NamedTuple):
    """Takes one of the launch's arrays, and one scalar per axis for its shape."""

    dtype: ScalarType
    rank: int
    item: tuple[int, ...] = ()  # the lengths of its last axes, if they make each element a vector or a matrix


@dataclass(frozen=True)
class LoadedArgument:
    """Takes one of the launch's arrays, of `held`, which holds a number, a vector or a matrix."""

    held: ScalarType
    declared: ScalarType | VectorType | MatrixType | None  # None if it has no annotation, and so may be an array too


@dataclass(frozen=True)
class ConstArgument:
    """Equal to another that `Captures` describes in the same words."""

    description: str
    value: Any = field(compare=False)


class StructArgument(NamedTuple):
    """A tuple, named tuple or frozen dataclass, whose items are laid out in order."""

    cls: type
    items: tuple[Argument, ...]
    version: Argument | None = None  # differs when what the class's methods capture does
    is_array: bool = False  # an array of structs, whose items are the arrays of its fields


Argument: TypeAlias = ScalarArgument | ArrayArgument | LoadedArgument | ConstArgument | StructArgument
