"""Tensors that are computed from their elements' places: ranges, grids and triangles."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from cubepy.dsl.annotations import DType
from cubepy.dsl.mathematics import where
from cubepy.dsl.types import F32, I32, U32, U64, widened
from cubepy.errors import ArgumentError, DTypeError, ShapeError
from cubepy.runtime.device import queue_of
from cubepy.runtime.queue import Queue
from cubepy.runtime.sizes.symbols import SYMBOLIC, Size, current, highest, maximum
from cubepy.tensors.ops import checks, creation, views
from cubepy.tensors.ops.creation import Where
from cubepy.tensors.tensor import Tensor


def _finite(name: str, *given: Any) -> list[Any]:
    numbers = [number.item() if isinstance(number, np.generic) else current(number) for number in given]
    for number in numbers:
        if not isinstance(number, (int, float, *SYMBOLIC)):
            raise DTypeError(f"{name} takes numbers, not a {type(number).__name__}")
        if isinstance(number, float) and not math.isfinite(number):
            raise ArgumentError(f"{name} takes finite numbers, not {number}")
    return numbers


def _count(first: Any, end: Any, stride: Any) -> Any:
    """Of floats. Whole ones count as integers do, which lets the end be a variable size."""
    if type(end) is Size and all(isinstance(x, int | float) and x % 1 == 0 for x in (first, stride)):
        return -((int(first) - end) // int(stride))
    steps = (end - first) / stride
    return math.ceil(steps if isinstance(steps, SYMBOLIC) else min(steps, 2.0**63))


def arange(
    start: float, stop: float | None = None, step: float = 1, *, dtype: DType = None, device: Where = None
) -> Tensor:
    """From `start` up to but not including `stop`, or from 0 up to `start`. i32 if all three are integers."""
    first, end, stride = _finite("arange", *((0, start) if stop is None else (start, stop)), step)
    if stride == 0:
        raise ArgumentError("arange's step cannot be 0")
    queue, is_whole = queue_of(device), all(isinstance(number, int | Size) for number in (first, end, stride))
    wanted = creation.supported_dtype(queue, dtype if dtype is not None else I32 if is_whole else F32)
    if wanted.is_bool or (wanted.is_integer and not is_whole):
        raise DTypeError(f"arange cannot count in {wanted} from {first} to {end} by {stride}")
    count = maximum(0, -((first - end) // stride) if is_whole else _count(first, end, stride))
    places = creation.flat_index(queue, (count,))
    for extreme in (first, first + maximum(0, count - 1) * stride) if highest(count) else ():
        creation.constant(queue, (), wanted, extreme)  # which raises if it does not fit
    if wanted.is_float:
        counted: Tensor = places.astype(widened(wanted)) * (stride * 1.0) + first * 1.0
    elif Size in (type(first), type(stride)):
        counted = places * stride + first
    else:
        words = U64 if wanted.size == 8 else U32  # wrapping is exact, even where the step does not fit
        counted = places.astype(words) * (stride & words.highest) + (first & words.highest)
    return counted.astype(wanted)


def linspace(
    start: float, stop: float, num: int, *, endpoint: bool = True, dtype: DType = None, device: Where = None
) -> Tensor:
    """`num` evenly spaced floats from `start` to `stop`."""
    first, last = (end * 1.0 for end in _finite("linspace", start, stop))
    queue, num = queue_of(device), checks.as_integer("linspace's num", num, 0)
    wanted = creation.supported_dtype(queue, F32 if dtype is None else dtype)
    if not wanted.is_float:
        raise DTypeError(f"linspace gives floats, not {wanted}. Use arange, or convert with .astype().")
    for extreme in (first, last):
        creation.constant(queue, (), wanted, extreme)  # which raises if it does not fit
    gaps, places, wide = maximum(num - bool(endpoint), 1), creation.flat_index(queue, (num,)), widened(wanted)
    step = last / gaps - first / gaps
    # From the nearer end, so that both ends are exact.
    rising, falling = first + places.astype(wide) * step, last - (gaps - places).astype(wide) * step
    result: Tensor = where(places <= gaps // 2, rising, falling).astype(wanted)
    return result


def _diagonals(queue: Queue, rows: int, columns: int) -> Tensor:
    """Each element's column less its row."""
    places = creation.flat_index(queue, (rows, columns))
    return places % columns - places // columns


def eye(n_rows: int, n_cols: int | None = None, *, k: int = 0, dtype: DType = None, device: Where = None) -> Tensor:
    """Ones on the diagonal `k` above the main one, and zeros elsewhere."""
    rows, columns = creation.as_shape((n_rows, n_rows if n_cols is None else n_cols))
    ones = _diagonals(queue_of(device), rows, columns) == checks.as_integer("eye's k", k)
    return ones.astype(F32 if dtype is None else dtype)


def _triangle(name: str, x: Tensor, k: int, keeps: Any) -> Tensor:
    checks.require_tensor(name, x)
    if x.ndim < 2:
        raise ShapeError(f"{name} needs two axes or more, not shape {x.shape}")
    kept = keeps(_diagonals(x._node.queue, *x.shape[-2:]), checks.as_integer(f"{name}'s k", k))
    result: Tensor = where(kept, x, False)
    return result


def tril(x: Tensor, k: int = 0) -> Tensor:
    """Zeros above the diagonal `k` of the last two axes."""
    return _triangle("tril", x, k, Tensor.__le__)


def triu(x: Tensor, k: int = 0) -> Tensor:
    """Zeros below the diagonal `k` of the last two axes."""
    return _triangle("triu", x, k, Tensor.__ge__)


def meshgrid(*arrays: Tensor, indexing: str = "xy") -> tuple[Tensor, ...]:
    """Each vector broadcast along the others' axes. "xy" swaps the first two axes of "ij"."""
    if indexing not in ("xy", "ij"):
        raise ArgumentError(f'meshgrid\'s indexing is "xy" or "ij", not {indexing!r}')
    for x in arrays:
        checks.require_tensor("meshgrid", x)
        if x.ndim != 1:
            raise ShapeError(f"meshgrid takes tensors of one axis, not of shape {x.shape}")
    rank = len(arrays)
    places = [1, 0, *range(2, rank)] if indexing == "xy" and rank > 1 else range(rank)
    shape = [arrays[place].size for place in places]
    return tuple(
        views.broadcast_to(x.reshape(x.size, *[1] * (rank - 1 - place)), shape)
        for x, place in zip(arrays, places, strict=True)
    )
