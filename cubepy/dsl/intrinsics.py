"""The names that only mean something inside a kernel. `frontend` holds what each compiles to."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, cast

import numpy as np

from cubepy.dsl.annotations import Array, DType
from cubepy.dsl.types import BF16, F16, F32, FragmentType, MatrixType, VectorType, as_dtype
from cubepy.errors import ArgumentError, CompileError

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])
Index = int | tuple[int, ...]


def kernel_only(declaration: F) -> F:
    @functools.wraps(declaration)
    def refuse(*args: Any, **kwargs: Any) -> Any:
        raise CompileError(
            f"cb.{declaration.__name__}() works only inside a kernel.\n"
            "Decorate the function with @cb.kernel, and launch it: kernel.forall(n)(...)."
        )

    return cast(F, refuse)


class Position:
    """One of the constants that tell a unit where it is."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __repr__(self) -> str:
        return f"cb.{self.name}"


def _positions(name: str) -> tuple[int, int, int, int]:
    linear, x, y, z = (cast(int, Position(name + axis)) for axis in ("", "_X", "_Y", "_Z"))
    return linear, x, y, z


UNIT_POS, UNIT_POS_X, UNIT_POS_Y, UNIT_POS_Z = _positions("UNIT_POS")
CUBE_POS, CUBE_POS_X, CUBE_POS_Y, CUBE_POS_Z = _positions("CUBE_POS")
CUBE_DIM, CUBE_DIM_X, CUBE_DIM_Y, CUBE_DIM_Z = _positions("CUBE_DIM")
CUBE_COUNT, CUBE_COUNT_X, CUBE_COUNT_Y, CUBE_COUNT_Z = _positions("CUBE_COUNT")
ABSOLUTE_POS, ABSOLUTE_POS_X, ABSOLUTE_POS_Y, ABSOLUTE_POS_Z = _positions("ABSOLUTE_POS")
PLANE_DIM = cast(int, Position("PLANE_DIM"))
PLANE_POS = cast(int, Position("PLANE_POS"))
UNIT_POS_PLANE = cast(int, Position("UNIT_POS_PLANE"))


@kernel_only
def index() -> Any:
    """This unit's index in a `forall` launch: an int for one axis, a tuple for more."""


def unroll(items: Iterable[T]) -> Iterable[T]:
    """Repeat a `for` loop's body at compile time, so that its variable is a constant."""
    return items


@kernel_only
def shared(dtype: DType, shape: Index) -> Array[Any]:
    """An array that all units of a cube see. It starts undefined."""


@kernel_only
def local(dtype: DType, shape: Index) -> Array[Any]:
    """An array of zeros, private to the unit. It can hold scalars, vectors, matrices, structs or fragments."""


@kernel_only
def sync_cube() -> None:
    """Wait for every unit of the cube, and see all that they wrote before."""


@kernel_only
def check_index(value: int, length: int, what: str) -> None:
    """Report a `BoundsError` unless `0 <= value < length`. For indices that the library is given."""


@kernel_only
def check_range(fits: bool, message: str) -> None:
    """Report a `RangeError` unless `fits`. For results that the library's dtype may not hold."""


@kernel_only
def native(name: str, *values: T) -> T:
    """A driver's own function, from `semantics.NATIVE`. The polyfills are built on these."""


def vector_type(dtype: DType, lanes: int) -> Any:
    """The type of `lanes` scalars held together: 2, 3 or 4, or 8 or 16 within 16 bytes.

    Call it with one value per lane, or with one for all.
    """
    element = as_dtype(dtype)
    if type(lanes) is not int or not (lanes in (2, 3, 4) or (lanes in (8, 16) and lanes * element.size <= 16)):
        raise ArgumentError(f"a vector has 2, 3 or 4 lanes, or 8 or 16 within 16 bytes, not {lanes} of {element}")
    return VectorType(element, lanes)


def matrix_type(dtype: DType, rows: int, columns: int) -> Any:
    """The type of a matrix of 2 to 4 rows and columns. Call it with its rows, all its entries, or one for all."""
    if not all(type(size) is int and 2 <= size <= 4 for size in (rows, columns)):
        raise ArgumentError(f"a matrix has 2 to 4 rows and columns, not {rows!r} by {columns!r}")
    return MatrixType(as_dtype(dtype), rows, columns)


def vector(*lanes: Any) -> Any:
    """A vector of the given scalars. Arithmetic, comparisons and math work lane by lane."""
    own = np.result_type(False, *(lane for lane in lanes if isinstance(lane, np.generic)))
    dtype = np.result_type(own, *lanes)
    return vector_type(dtype if dtype == own else float if dtype.kind == "f" else int, len(lanes))(*lanes)


@kernel_only
def atomic_add(array: Array[T], index: Index, value: T) -> T:
    """Add to an i32, u32 or f32 element in one step, and return what it held."""


@kernel_only
def atomic_sub(array: Array[T], index: Index, value: T) -> T:
    """Subtract from an element in one step, and return what it held."""


@kernel_only
def atomic_min(array: Array[T], index: Index, value: T) -> T:
    """Lower an element to `value` in one step, and return what it held. NaN changes nothing."""


@kernel_only
def atomic_max(array: Array[T], index: Index, value: T) -> T:
    """Raise an element to `value` in one step, and return what it held. NaN changes nothing."""


@kernel_only
def atomic_and(array: Array[int], index: Index, value: int) -> int:
    """`&=` on an integer element in one step; returns what it held."""


@kernel_only
def atomic_or(array: Array[int], index: Index, value: int) -> int:
    """`|=` on an integer element in one step; returns what it held."""


@kernel_only
def atomic_xor(array: Array[int], index: Index, value: int) -> int:
    """`^=` on an integer element in one step; returns what it held."""


@kernel_only
def atomic_exchange(array: Array[T], index: Index, value: T) -> T:
    """Replace an element in one step, and return what it held."""


@kernel_only
def atomic_compare_exchange(array: Array[T], index: Index, expected: T, value: T) -> T:
    """Replace an element only if it has the bits of `expected`, and return what it held."""


@kernel_only
def atomic_load(array: Array[T], index: Index) -> T:
    """Read an element that other units change atomically."""


@kernel_only
def atomic_store(array: Array[T], index: Index, value: T) -> None:
    """Write an element that other units read or change atomically."""


@kernel_only
def plane_sum(value: T) -> T:
    """The sum of `value` over the plane."""


@kernel_only
def plane_prod(value: T) -> T:
    """The product of `value` over the plane."""


@kernel_only
def plane_min(value: T) -> T:
    """The least `value` in the plane, or NaN if any is."""


@kernel_only
def plane_max(value: T) -> T:
    """The greatest `value` in the plane, or NaN if any is."""


@kernel_only
def plane_inclusive_sum(value: T) -> T:
    """The sum of `value` over this lane and those before it."""


@kernel_only
def plane_exclusive_sum(value: T) -> T:
    """The sum of `value` over the lanes before this one."""


@kernel_only
def plane_inclusive_prod(value: T) -> T:
    """The product of `value` over this lane and those before it."""


@kernel_only
def plane_exclusive_prod(value: T) -> T:
    """The product of `value` over the lanes before this one."""


@kernel_only
def plane_broadcast(value: T, lane: int) -> T:
    """The `value` of one lane, for all."""


@kernel_only
def plane_shuffle(value: T, lane: int) -> T:
    """The `value` of lane `lane % PLANE_DIM`. Each unit may name another.

    In every shuffle, what comes from a lane that does not reach the call is undefined.
    """


@kernel_only
def plane_shuffle_xor(value: T, mask: int) -> T:
    """The `value` of lane `(UNIT_POS_PLANE ^ mask) % PLANE_DIM`."""


@kernel_only
def plane_shuffle_up(value: T, distance: int) -> T:
    """The `value` of the lane `distance` before this one, or this unit's own if there is none."""


@kernel_only
def plane_shuffle_down(value: T, distance: int) -> T:
    """The `value` of the lane `distance` after this one, or this unit's own if there is none."""


@kernel_only
def plane_all(condition: bool) -> bool:
    """Whether `condition` holds in every lane."""


@kernel_only
def plane_any(condition: bool) -> bool:
    """Whether `condition` holds in some lane."""


@kernel_only
def plane_ballot(condition: bool) -> Any:
    """A vector of four u32, whose bit `k` says whether `condition` holds in lane `k`."""


@kernel_only
def plane_elect() -> bool:
    """True in the lowest lane that reaches this call."""


def fragment_type(role: str, dtype: DType, rows: int, columns: int) -> Any:
    """The type of a matrix that a plane holds jointly. `role` is "a", "b" or "sum".

    `device.limits.fragments` lists the sizes that a device multiplies in f16, and `bf16_fragments` those in bf16. In a
    kernel, call the type with a number to fill a fragment, or with a fragment to convert it.
    """
    if role not in ("a", "b", "sum"):
        raise ArgumentError(f'a fragment\'s role is "a", "b" or "sum", not {role!r}')
    if not all(type(size) is int and 0 < size <= 256 for size in (rows, columns)):
        raise ArgumentError(f"a fragment has 1 to 256 rows and columns, not {rows!r} by {columns!r}")
    element = as_dtype(dtype)
    if element not in (F16, F32 if role == "sum" else BF16):
        raise ArgumentError(f'an "a" or "b" fragment holds f16 or bf16, and a "sum" f32 or f16, not {element}')
    return FragmentType(role, element, rows, columns)


@kernel_only
def load_fragment(kind: Any, array: Array[Any], offset: int, stride: int, transposed: bool = False) -> Any:
    """Read a fragment whose rows start at `array.flat[offset]`, `stride` elements apart.

    With `transposed`, it is its columns that do. Both numbers must be multiples of 16 bytes.
    """


@kernel_only
def store_fragment(fragment: Any, array: Array[Any], offset: int, stride: int, transposed: bool = False) -> None:
    """Write a fragment, laid out as for `load_fragment`."""


@kernel_only
def mma(a: Any, b: Any, total: Any) -> Any:
    """`a @ b + total` on the matrix units. Every unit of the plane must call it."""
