"""The types that a run-time value can have: scalars, vectors, small matrices, matrix fragments and tiles."""

from __future__ import annotations

import enum
import math
from dataclasses import dataclass
from typing import Any, TypeAlias, Union

import numpy as np
from numpy.typing import NDArray

from cubepy.dsl.small_array import frozen
from cubepy.errors import DTypeError, GradientError, ShapeError

HostArray: TypeAlias = NDArray[Any]
Number: TypeAlias = bool | int | float


class Kind(enum.StrEnum):
    """NumPy's letters, which other libraries read from `dtype.kind`."""

    BOOL = "b"
    SIGNED = "i"
    UNSIGNED = "u"
    FLOAT = "f"


class ScalarType:
    """A dtype. There is one object per dtype, so they compare by identity."""

    def __init__(self, name: str, kind: Kind, size: int, host: type[np.generic]) -> None:
        self.name = name
        self.size = self.itemsize = size
        self.bits = 8 * size
        self.dtype: np.dtype[Any] = np.dtype(host)  # NumPy looks for this name
        self.kind = kind
        self.is_bool = kind is Kind.BOOL
        self.is_float = kind is Kind.FLOAT
        self.is_half = self.is_float and size == 2
        self.is_signed = kind is Kind.SIGNED
        self.is_integer = kind in (Kind.SIGNED, Kind.UNSIGNED)
        self.lowest = -(1 << self.bits - 1) if self.is_signed else 0
        self.highest = 1 if self.is_bool else (1 << self.bits - self.is_signed) - 1

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> str:
        return self.name.upper()

    def __call__(self, value: Any) -> Any:
        """Convert a number outside a kernel as a kernel would."""
        return convert(np.asarray(value), self)[()]

    def holds(self, value: int, *others: int) -> bool:
        return self.lowest <= value <= self.highest and (not others or self.holds(*others))


BOOL = ScalarType("bool", Kind.BOOL, 1, np.bool_)
I8 = ScalarType("i8", Kind.SIGNED, 1, np.int8)
U8 = ScalarType("u8", Kind.UNSIGNED, 1, np.uint8)
I32 = ScalarType("i32", Kind.SIGNED, 4, np.int32)
U32 = ScalarType("u32", Kind.UNSIGNED, 4, np.uint32)
I64 = ScalarType("i64", Kind.SIGNED, 8, np.int64)
U64 = ScalarType("u64", Kind.UNSIGNED, 8, np.uint64)
F16 = ScalarType("f16", Kind.FLOAT, 2, np.float16)
BF16 = ScalarType("bf16", Kind.FLOAT, 2, np.float32)  # NumPy has no bf16: the host holds it in f32
F32 = ScalarType("f32", Kind.FLOAT, 4, np.float32)
F64 = ScalarType("f64", Kind.FLOAT, 8, np.float64)

SCALAR_TYPES = {t.name: t for t in (BOOL, I8, U8, I32, U32, I64, U64, F16, BF16, F32, F64)}
FROM_NUMPY = {t.dtype: t for t in SCALAR_TYPES.values() if t is not BF16}
_LARGEST_F16 = 65504
_FROM_PYTHON: dict[type, ScalarType] = {bool: BOOL, int: I32, float: F32}


def _wants_gradient(value: Any) -> bool:
    return (
        any(map(_wants_gradient, value)) if isinstance(value, tuple | list) else getattr(value, "requires_grad", False)
    )


class _SmallType:
    element: ScalarType

    @property
    def shape(self) -> tuple[int, ...]:
        raise NotImplementedError

    def __call__(self, *parts: Any) -> Any:
        """Outside a kernel, a read-only NumPy array of what a kernel would make of these."""
        if _wants_gradient(parts):
            raise GradientError(
                f"{self} makes a NumPy array here, which would drop a tensor's gradient. "
                "Pass the tensor as it is, or join several with cb.stack. If this is a helper, call it in a kernel."
            )
        try:
            values = np.hstack(parts) if len(parts) > 1 == len(self.shape) else np.asarray(parts)
        except ValueError:
            raise ShapeError(f"{self} cannot be made of parts of different shapes") from None
        values = values[0, ...] if len(parts) == 1 else values
        if values.shape not in ((), self.shape, (math.prod(self.shape),)) or values.dtype.kind not in "biuf":
            raise ShapeError(f"{self} takes numbers of shape {self.shape}, not {values.dtype} of shape {values.shape}")
        values = convert(values, self.element)
        return frozen(values.reshape(self.shape) if values.ndim else np.full(self.shape, values))

    def __or__(self, other: Any) -> Any:
        """For an annotation such as `vec3 | None`."""
        return Union[self, other]  # noqa: UP007

    __ror__ = __or__


@dataclass(frozen=True)
class VectorType(_SmallType):
    """A few scalars that are loaded and stored as one."""

    element: ScalarType
    lanes: int

    @property
    def size(self) -> int:
        return self.element.size * self.lanes

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.lanes,)

    def __repr__(self) -> str:
        return f"{self.element}x{self.lanes}"


@dataclass(frozen=True)
class MatrixType(_SmallType):
    """A few rows, each a vector. Only the front end knows it: the IR has the rows."""

    element: ScalarType
    rows: int
    columns: int

    @property
    def shape(self) -> tuple[int, ...]:
        return self.rows, self.columns

    @property
    def row(self) -> VectorType:
        return VectorType(self.element, self.columns)

    def __repr__(self) -> str:
        return f"{self.element}x{self.rows}x{self.columns}"


FRAGMENT_ALIGNMENT = 16  # bytes, for a fragment's first element and its stride


@dataclass(frozen=True)
class FragmentType:
    """A small matrix spread over the units of a plane: an operand, "a" or "b", or a "sum"."""

    role: str
    element: ScalarType
    rows: int
    columns: int

    def __repr__(self) -> str:
        return f"fragment<{self.role},{self.element},{self.rows},{self.columns}>"


@dataclass(frozen=True)
class TileType:
    """A matrix that a whole cube holds. Its shape is the greatest that it may have."""

    element: ScalarType
    shape: tuple[int, int]

    def __repr__(self) -> str:
        return f"tile<{self.element},{self.shape[0]},{self.shape[1]}>"


Type: TypeAlias = ScalarType | VectorType | FragmentType | TileType


def element_of(type_: Type) -> ScalarType:
    return type_ if isinstance(type_, ScalarType) else type_.element


def lanes_of(type_: Type) -> int:
    return type_.lanes if isinstance(type_, VectorType) else 1


def with_lanes(element: ScalarType, lanes: int) -> ScalarType | VectorType:
    return element if lanes == 1 else VectorType(element, lanes)


def unsigned_like(type_: ScalarType) -> ScalarType:
    return {1: U8, 4: U32, 8: U64}[type_.size]


def widened(type_: ScalarType) -> ScalarType:
    """The type of at least 32 bits that holds every value of `type_`."""
    if type_.size >= 4:
        return type_
    return F32 if type_.is_float else I32 if type_.is_signed else U32


def find_dtype(spelling: object) -> ScalarType | None:
    """The dtype meant by a cubepy dtype, a NumPy one, or `bool`, `int` or `float`."""
    if isinstance(spelling, ScalarType):
        return spelling
    if isinstance(spelling, np.dtype):
        return FROM_NUMPY.get(spelling.newbyteorder("="))
    if isinstance(spelling, type):
        by_class = {t.dtype.type: t for t in FROM_NUMPY.values()}
        return _FROM_PYTHON.get(spelling) or by_class.get(spelling)
    return None


def as_dtype(spelling: object) -> ScalarType:
    """Like `find_dtype`, with names such as "f32" and "float32" too, and an error otherwise."""
    found = find_dtype(spelling)
    if isinstance(spelling, str):
        found = SCALAR_TYPES.get(spelling) or {d.name: t for d, t in FROM_NUMPY.items()}.get(spelling)
    if found is None:
        raise DTypeError(f"{spelling!r} is not a cubepy dtype. Use one of {', '.join(SCALAR_TYPES)}.")
    return found


def promote(left: ScalarType, right: ScalarType) -> ScalarType | None:
    """The type in which two dtypes meet, or None where a cast must say which sign is meant."""
    if left is right or right.is_bool:
        return left
    if left.is_bool:
        return right
    if left.is_float != right.is_float:
        return left if left.is_float else right
    narrow, wide = sorted((left, right), key=lambda t: t.size)
    if narrow.size == wide.size:
        return F32 if wide.is_float else I32 if wide.size == 1 else None
    return None if narrow.is_signed and not wide.is_signed else wide


def round_to_bf16(values: HostArray) -> HostArray:
    """The nearest bf16 of each f32, ties to even."""
    bits = np.asarray(values).view(np.uint32)
    with np.errstate(over="ignore"):
        rounded = (bits + (np.uint32(0x7FFF) + (bits >> 16 & 1))) & np.uint32(0xFFFF0000)
    return np.where(np.isnan(values), np.float32("nan"), np.asarray(rounded).view(np.float32))


def convert(values: HostArray, target: ScalarType) -> HostArray:
    """The language's conversion: integers wrap, and floats saturate to integers with NaN as 0."""
    if values.dtype is target.dtype and target is not BF16:
        return values
    with np.errstate(all="ignore"):
        if target.is_integer and values.dtype.kind == "f":
            exact = values.astype(np.float64)
            above, below = exact >= float(target.highest + 1), exact <= float(target.lowest)
            inside = np.where(above | below | np.isnan(exact), 0, exact).astype(target.dtype)
            highest, lowest = target.dtype.type(target.highest), target.dtype.type(target.lowest)
            return np.where(above, highest, np.where(below, lowest, inside))
        converted = values.astype(target.dtype, copy=False)
    return round_to_bf16(converted) if target is BF16 else converted


def largest_float(type_: ScalarType) -> float:
    return (2 - 2.0**-7) * 2.0**127 if type_ is BF16 else float(np.finfo(type_.dtype).max)


def overflows(number: Number, type_: ScalarType) -> bool:
    """Whether a finite number would become infinite in a float dtype."""
    if isinstance(number, int) and abs(number) >> 1023:
        return True
    return _LARGEST_F16 < abs(number) < math.inf and math.isinf(convert(np.asarray(float(number)), type_))


def storage_dtype(type_: ScalarType) -> np.dtype[Any]:
    """How NumPy sees the bytes of a device array."""
    return np.dtype(np.uint16) if type_ is BF16 else type_.dtype


def to_storage(values: HostArray, type_: ScalarType) -> HostArray:
    if type_ is BF16:
        return np.asarray(np.asarray(values).view(np.uint32) >> 16).astype(np.uint16)
    return values


def from_storage(stored: HostArray, type_: ScalarType) -> HostArray:
    if type_ is BF16:
        return np.asarray(stored.astype(np.uint32) << 16).view(np.float32)
    return stored
