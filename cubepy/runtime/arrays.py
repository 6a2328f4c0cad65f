"""What a kernel takes as an array, and the two simplest such things."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from cubepy.dsl.types import BF16, F32, FROM_NUMPY, I32, HostArray, ScalarType, convert
from cubepy.errors import RangeError, ShapeError
from cubepy.runtime.sizes.symbols import highest
from cubepy.runtime.stream import Stream

MAX_ELEMENTS = I32.highest


class DeviceArray:
    """The protocol of an array argument: contiguous, in row-major order, at the start of a buffer.

    A launch asks for all that it only reads, and holds those buffers while it asks for the rest.
    """

    __slots__ = ()

    if TYPE_CHECKING:

        @property
        def dtype(self) -> ScalarType: ...
        @property
        def shape(self) -> tuple[int, ...]: ...
        @property
        def _stream(self) -> Stream: ...

    def _buffer_to_read(self) -> Any:
        raise NotImplementedError

    def _buffer_to_write(self, kernel: str, arguments: Sequence[Any], written: Sequence[Any]) -> Any:
        """A buffer with the present contents, which `kernel` may change. It writes those `written` of its arguments."""
        return self._buffer_to_read()

    def _wants_gradient(self) -> bool:
        """If so, it has `_record_launch`."""
        return False

    def _end_launch(self) -> None:
        """Called once the launch that writes it has been queued."""

    def _require_whole_vectors(self, kernel: str, size: int) -> None:
        """Refuse if a last vector of `size` bytes may not reach past the end. In the pool's buffers it may."""


@dataclass(slots=True, eq=False)
class Dense(DeviceArray):
    """A buffer with a dtype and a shape. Kernels write it in place."""

    _stream: Stream
    buffer: Any
    dtype: ScalarType
    shape: tuple[int, ...]

    @classmethod
    def empty(cls, stream: Stream, dtype: ScalarType, shape: tuple[int, ...]) -> Dense:
        return cls(stream, stream.allocate(math.prod(shape) * dtype.size), dtype, shape)

    @property
    def stream(self) -> Stream:
        return self._stream

    def reshaped(self, *shape: int) -> Dense:
        return Dense(self._stream, self.buffer, self.dtype, shape)

    def _buffer_to_read(self) -> Any:
        return self.buffer


def require_indexable(shape: Sequence[int]) -> None:
    if (size := math.prod(shape)) > MAX_ELEMENTS or (not highest(size) and max(map(highest, shape)) > MAX_ELEMENTS):
        raise ShapeError(f"shape {tuple(shape)} is too large: an array holds at most {MAX_ELEMENTS:,} elements")


@functools.lru_cache(maxsize=64)
def default_dtype(dtype: np.dtype[Any]) -> ScalarType | None:
    """What data of a NumPy dtype becomes when no dtype is asked for."""
    native = dtype.newbyteorder("=")
    return {"float64": F32, "int64": I32}.get(native.name) or FROM_NUMPY.get(native)


def missing_feature(dtype: ScalarType, features: Container[str]) -> str | None:
    """What a device with these features lacks to hold `dtype`."""
    needed = "f64" if dtype.is_float else "i64"
    return needed if dtype.size == 8 and needed not in features else None


def require_fit(values: HostArray, dtype: ScalarType) -> None:
    """That an integer dtype holds the values, once their fractions are cut off."""
    if values.size and dtype.is_integer and not np.can_cast(values.dtype, dtype.dtype):
        for extreme in (values.min().item(), values.max().item()):
            if not (math.isfinite(extreme) and dtype.holds(int(extreme))):
                raise RangeError(f"{extreme} does not fit in {dtype}, which holds {dtype.lowest} to {dtype.highest}")


def convert_in_range(values: HostArray, dtype: ScalarType, what: str) -> HostArray:
    """As `convert`, but no integer wraps and no finite number becomes infinite. `what` names the values."""
    try:
        require_fit(values, dtype)
    except RangeError as error:
        raise RangeError(f"{what}: {error}") from None
    return convert_finite(values, dtype, what)


def convert_finite(values: HostArray, dtype: ScalarType, what: str) -> HostArray:
    """As `convert`, but no finite number becomes infinite."""
    if dtype.is_float and dtype is not BF16:
        # NumPy notices an overflow as it converts, which spares each batch a second pass.
        with contextlib.suppress(FloatingPointError), np.errstate(all="ignore", over="raise"):
            return values.astype(dtype.dtype, copy=False)
    converted = convert(values, dtype)
    if dtype.is_float and converted is not values and (lost := values[np.isinf(converted) & np.isfinite(values)]).size:
        raise RangeError(f"{what} holds {lost[0]:g}, which is too large for {dtype}")
    return converted
