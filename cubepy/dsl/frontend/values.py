"""What a Python expression can evaluate to while a kernel is compiled.

Compile-time values (numbers, strings, dtypes, helpers) stand for themselves, and a tuple is a
tuple of anything. The classes here cover the rest.
"""

from __future__ import annotations

import enum
from collections.abc import Callable
from dataclasses import dataclass
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from cubepy.dsl.classes import is_named_tuple
from cubepy.dsl.function import Function
from cubepy.dsl.ir import Constant, Memory, Value
from cubepy.dsl.ir.tiles import Access
from cubepy.dsl.types import FragmentType, MatrixType, ScalarType, VectorType

MAX_TUPLE_VALUES = 16_384

Choices = frozenset[int] | None


class Diagnostic(Exception):
    """A construct outside the language. The nearest statement or expression adds its location."""

    def __init__(self, problem: str, advice: str) -> None:
        self.problem, self.advice = problem, advice


class Strength(enum.IntEnum):
    """How firmly a number holds its type when it meets another, after NumPy's weak scalars."""

    LITERAL = 0  # made of literals alone: takes any type
    WEAK = 1  # a plain Python number, such as an index or a length
    DERIVED = 2  # a float made from typed integers, in a kernel with f64: gives way to f32, but no further
    STRONG = 3  # an element, a typed argument or a cast


@dataclass(slots=True, eq=False)
class Dynamic:
    """A scalar, vector or fragment that the IR computes.

    An integer made of literals has `choices`, the numbers that it may be, if those are known. They are empty for an
    argument that the caller checks.

    An argument with no axes and no annotation is a number, and is its `array` wherever only an array will do.
    """

    value: Value
    strength: Strength = Strength.STRONG
    choices: Choices = None
    array: ArrayView | None = None

    @property
    def type(self) -> Any:
        return self.value.type


@dataclass(frozen=True)
class Extent:
    """An axis length that arrives as the launch's scalar number `parameter`."""

    parameter: int
    name: str


@dataclass(frozen=True)
class ArrayView:
    """A memory seen with its shape, or flat in groups of `lanes`.

    Where an element is a vector or a matrix, its `item` axes follow the `extents` in memory. An array of structs is a
    struct of arrays: it has `fields`, and shares the rest with the first of them.
    """

    memory: Memory
    extents: tuple[int | Extent, ...]
    flat: bool = False
    lanes: int = 1
    item: tuple[int, ...] = ()
    fields: Struct | None = None

    @property
    def rank(self) -> int:
        return 1 if self.flat else len(self.extents)

    @property
    def is_compound(self) -> bool:
        return bool(self.item) or self.fields is not None

    @property
    def element(self) -> Any:
        element: Any = self.memory.element
        if self.fields is not None:
            return self.fields.cls
        if self.item:
            return VectorType(element, *self.item) if len(self.item) == 1 else MatrixType(element, *self.item)
        return element if self.lanes == 1 else VectorType(element, self.lanes)


@dataclass(frozen=True, eq=False)
class Slice:
    """Python's `slice`, whose bounds may be run-time values."""

    start: Any
    stop: Any
    step: Any


@dataclass(frozen=True, eq=False)
class Window:
    """The elements of an array that slices select, as a matrix. It is empty if an index was out of range."""

    memory: Memory
    offset: Value
    strides: tuple[Value, Value]
    lengths: tuple[Value, Value]
    access: Access

    @property
    def operands(self) -> tuple[Value, ...]:
        return self.offset, *self.strides, *self.lengths


@dataclass(frozen=True, eq=False)
class Tile:
    """A NumPy array of one or two axes. In the IR it always has two, and one axis is a row.

    A slice is a view, so it keeps its `window`, and each use reads it again.
    """

    value: Value
    lengths: tuple[Value, Value]
    rank: int
    owners: frozenset[Any]  # the expressions and the arrays whose elements it may share
    window: Window | None = None

    @property
    def type(self) -> Any:
        return self.value.type


@dataclass(frozen=True)
class Struct:
    """An instance of a frozen dataclass or named tuple, or a `Matrix`."""

    cls: type
    fields: tuple[Any, ...]


@dataclass(frozen=True)
class Matrix:
    """The class of a struct whose fields are a matrix's rows. So branches and loops carry it as they do any other."""


@dataclass(frozen=True, eq=False)
class Method:
    """A function with its first argument bound."""

    function: Any
    receiver: Any


@dataclass(frozen=True, eq=False)
class CountedItems:
    """A run-time iterable: `item(k)` for `k` from 0 up to `count`."""

    count: Any
    item: Callable[[Any], Any]
    reads_memory: bool = False  # so an item must not be fetched before its turn


@dataclass(frozen=True, eq=False)
class IteratorValue:
    """What `zip`, `enumerate`, `reversed` or a generator give: items to be consumed at once."""

    items: tuple[Any, ...] | CountedItems


@dataclass(frozen=True, eq=False)
class FormatString:
    """An f-string with run-time parts: strings, and pairs of a value and its format."""

    pieces: tuple[str | tuple[Dynamic, str | None], ...]


@dataclass(frozen=True)
class Unusable:
    """Stands for a value that is an error to read, and harmless otherwise."""

    problem: str
    advice: str


_NUMBERS = frozenset({bool, int, float})
_NUMERIC = _NUMBERS | {Dynamic}


def is_number(value: Any) -> bool:
    return type(value) in _NUMBERS


def is_numeric(value: Any) -> bool:
    return type(value) in _NUMERIC


def is_scalar(value: Any) -> bool:
    return is_number(value) or (type(value) is Dynamic and isinstance(value.type, ScalarType))


def is_vector(value: Any) -> bool:
    return type(value) is Dynamic and isinstance(value.type, VectorType)


def is_matrix(value: Any) -> bool:
    return type(value) is Struct and value.cls is Matrix


def has_lanes(value: Any) -> bool:
    """Whether operators and math functions take it, lane by lane. A number has one."""
    return type(value) in _NUMERIC or is_matrix(value)


def matrix_of(rows: list[Dynamic]) -> Struct:
    return Struct(Matrix, tuple(rows))


def small_type(value: Any) -> Any:
    """Of a vector or a matrix."""
    if not is_matrix(value):
        return value.type
    return MatrixType(value.fields[0].type.element, len(value.fields), value.fields[0].type.lanes)


def struct_array(cls: type, fields: tuple[Any, ...]) -> ArrayView:
    return ArrayView(fields[0].memory, fields[0].extents, fields=Struct(cls, fields))


def as_array(value: Any) -> Any:
    return (value.array or value) if type(value) is Dynamic else value


def known(value: Any) -> Any:
    """The Python number behind a typed constant; anything else unchanged."""
    return value.value.value if type(value) is Dynamic and isinstance(value.value, Constant) else value


def constant_int(value: Any, what: str) -> int:
    number = known(value)
    if type(number) not in (int, bool):
        raise Diagnostic(
            f"{what} must be an integer known at compile time, not {describe(value)}",
            "Use a literal, a global, a `Const` parameter or the variable of a `cb.unroll` loop.",
        )
    return int(number)


def items_of(value: Any) -> tuple[Any, ...] | None:
    """The items of a tuple or named tuple."""
    if isinstance(value, Struct) and is_named_tuple(value.cls):
        inherited = ("__getitem__", "__iter__", "__len__", "__contains__", "__eq__", "__ne__")
        if all(getattr(value.cls, name) is getattr(tuple, name) for name in inherited):
            return value.fields
    return value if isinstance(value, tuple) else None


def checked_tuple(items: tuple[Any, ...]) -> tuple[Any, ...]:
    """`items`, if a tuple or struct may hold them. Nesting could double their number at each step."""
    pending, count = list(items), 0
    while pending:
        item, count = pending.pop(), count + 1
        if type(item) is IteratorValue:
            raise Diagnostic(
                "an iterator cannot be kept in a tuple", "Loop over it directly, or make it a `tuple(...)`."
            )
        if count > MAX_TUPLE_VALUES:
            raise Diagnostic(f"this holds more than {MAX_TUPLE_VALUES:,} values", "Use `cb.local` for a large array.")
        pending += item if type(item) is tuple else item.fields if type(item) is Struct else ()
    return items


def describe(value: Any) -> str:
    """A value in an error message: "a run-time f32", "a tuple of 2"."""
    match value:
        case Dynamic():
            return f"a run-time {value.type}"
        case ArrayView(fields=Struct(cls=cls)):
            return f"an array of `{cls.__name__}`"
        case ArrayView():
            return f"the array `{value.memory.name}`"
        case Slice():
            return "a slice"
        case Tile():
            return describe_tile(value.type, value.rank)
        case Struct() if is_matrix(value):
            return f"a run-time {small_type(value)}"
        case Struct():
            return _with_article(value.cls.__name__)
        case tuple():
            return f"a tuple of {len(value)}"
        case CountedItems() | range():
            return "a range"
        case IteratorValue():
            return "an iterator"
        case FormatString() | str():
            return "a string"
        case None:
            return "None"
        case int() if abs(value) >> 128:
            return f"an integer of {value.bit_length()} bits"
        case bool() | int() | float():
            return f"the {type(value).__name__} {value}"
        case ScalarType() | VectorType() | MatrixType() | FragmentType():
            return f"the type {value}"
        case Function() | Method() | FunctionType() | BuiltinFunctionType() | MethodType():
            return "a function"
        case ModuleType() | type():
            return f"the {'class' if isinstance(value, type) else 'module'} {value.__name__}"
        case np.ndarray():
            return "a NumPy array"
    return _with_article(type(value).__name__)


def describe_tile(type_: Any, rank: int) -> str:
    return f"a tile of {' by '.join(map(str, type_.shape[-rank:]))} {type_.element}"


def _with_article(name: str) -> str:
    return f"{'an' if name[0].lower() in 'aeiou' else 'a'} {name}"
