"""What kernel parameters are annotated with. To a type checker they are plain Python types."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, Generic, TypeAlias, TypeVar, overload

from cubepy.dsl import types

T = TypeVar("T")

# What a `dtype=` argument takes. Checkers see `f32` as the class `float`.
DType: TypeAlias = Any


@dataclass(frozen=True)
class ConstOf:
    """What `Const[T]` is at run time."""

    inner: object


if TYPE_CHECKING:
    f16: TypeAlias = float
    bf16: TypeAlias = float
    f32: TypeAlias = float
    f64: TypeAlias = float
    i8: TypeAlias = int
    u8: TypeAlias = int
    i32: TypeAlias = int
    u32: TypeAlias = int
    i64: TypeAlias = int
    u64: TypeAlias = int
    boolean: TypeAlias = bool
    Const: TypeAlias = Annotated[T, "const"]
    TileIndex: TypeAlias = slice | tuple[int | slice | None, ...]

    class _Small:
        def __init__(self, *parts: Any) -> None: ...
        def __getattr__(self, name: str) -> Any: ...
        def __len__(self) -> int: ...
        def __iter__(self) -> Iterator[Any]: ...
        def _unary(self) -> Any: ...
        def _binary(self, other: Any, /) -> Any: ...

        __neg__ = __pos__ = __abs__ = _unary
        __add__ = __sub__ = __mul__ = __truediv__ = __floordiv__ = __mod__ = __pow__ = __matmul__ = _binary
        __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rfloordiv__ = __rmod__ = __rpow__ = __rmatmul__ = _binary
        __getitem__ = __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = _binary

    vec2: TypeAlias = _Small
    vec3: TypeAlias = _Small
    vec4: TypeAlias = _Small
    mat2: TypeAlias = _Small
    mat3: TypeAlias = _Small
    mat4: TypeAlias = _Small
else:
    f16, bf16, f32, f64 = types.F16, types.BF16, types.F32, types.F64
    i8, u8, i32, u32, i64, u64 = types.I8, types.U8, types.I32, types.U32, types.I64, types.U64
    boolean = types.BOOL
    vec2, vec3, vec4 = (types.VectorType(types.F32, n) for n in (2, 3, 4))
    mat2, mat3, mat4 = (types.MatrixType(types.F32, n, n) for n in (2, 3, 4))

    class Const:
        """`Const[T]` marks a compile-time parameter: each value compiles its own kernel."""

        def __class_getitem__(cls, inner: object) -> ConstOf:
            return ConstOf(inner)


class Array(Generic[T]):
    """An array inside a kernel: a parameter, or the result of `shared` or `local`.

    `Array[f32]` demands a dtype, and a bare `Array` or a `TypeVar` takes any. The rank comes from
    the argument. `Array[vec3]` takes a shape of `(..., 3)`, and `Array[Particle]` an array of structs.
    """

    if TYPE_CHECKING:
        shape: tuple[int, ...]
        size: int
        ndim: int
        dtype: DType

        @property
        def flat(self) -> Array[T]:
            """The same elements along one axis."""

        def vectors(self, lanes: int) -> Array[Any]:
            """The flat elements in groups of `lanes`, each read or written in one access."""

        @overload
        def __getitem__(self, index: int | tuple[int, ...]) -> T: ...
        @overload
        def __getitem__(self, index: TileIndex) -> Any: ...
        def __getitem__(self, index: Any) -> Any: ...
        @overload
        def __setitem__(self, index: int | tuple[int, ...], value: T) -> None: ...
        @overload
        def __setitem__(self, index: TileIndex, value: Any) -> None: ...
        def __setitem__(self, index: Any, value: Any) -> None: ...
        def __len__(self) -> int: ...
        def __iter__(self) -> Iterator[T]: ...
