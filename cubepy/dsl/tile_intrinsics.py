"""What the library's tile kernels call. It cannot import `cb`, through which users reach `matmul` and `arange`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from cubepy.dsl.annotations import Array, DType
from cubepy.dsl.intrinsics import kernel_only


@kernel_only
def matmul(a: Any, b: Any, *, dtype: DType | None = None) -> Any:
    """`a @ b`, with a result of that dtype."""


@kernel_only
def arange(start: int, stop: int | None = None) -> Any:
    """A tile of the integers in that range."""


@kernel_only
def as_strided(array: Array[Any], offset: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> Any:
    """A view of an array's flat elements, which nothing checks. Each size is a constant, or `min(size, constant)`.

    Unlike a slice, it does not broadcast where that minimum comes to 1, and nor do its products.
    """


@kernel_only
def copyto(view: Any, value: Any) -> None:
    """Assigns to all of a view."""


@kernel_only
def vectorized(function: Callable[..., Any], *operands: Any) -> Any:
    """A helper of scalars, for each element of tiles and numbers that broadcast."""
