"""A tensor's elements from JSON or from bytes. What its datatype cannot hold is refused, never wrapped or truncated."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from cubepy.dsl.types import HostArray
from cubepy.serve.limits import HTTPError, NonFinite, quoted
from cubepy.serve.signature import DATATYPES

_ALLOWED: dict[str, set[type]] = {"b": {bool}, "i": {int, float}, "u": {int, float}, "f": {int, float, NonFinite}}


def from_bytes(data: memoryview, datatype: str, shape: Sequence[int]) -> HostArray:
    dtype = DATATYPES[datatype]
    if len(data) != (size := math.prod(shape) * dtype.itemsize):
        raise HTTPError(f"binary_data_size is {len(data)}, but {datatype} of shape {list(shape)} takes {size} bytes")
    if datatype == "BOOL" and np.frombuffer(data, np.uint8).max() > 1:
        raise HTTPError("each byte of BOOL data must be 0 or 1")
    return np.frombuffer(data, dtype).reshape(shape)


def _require_fit(datatype: str, *extremes: float) -> None:
    limits = np.iinfo(DATATYPES[datatype])
    for extreme in extremes:
        if not limits.min <= extreme <= limits.max:
            raise HTTPError(f"data holds {quoted(extreme)}, which does not fit in {datatype}")


def narrowed(integers: HostArray, datatype: str) -> HostArray:
    _require_fit(datatype, int(integers.min()), int(integers.max()))
    return integers.astype(DATATYPES[datatype])


def _flattened(data: list[Any], shape: Sequence[int]) -> list[Any]:
    if not (data and isinstance(data[0], list)):
        if len(data) != math.prod(shape):
            raise HTTPError(f"data has {len(data)} elements, but shape {list(shape)} takes {math.prod(shape)}")
        return data
    level = [data]
    for axis, size in enumerate(shape):
        if set(map(type, level)) != {list} or set(map(len, level)) != {size}:
            raise HTTPError(f"data is nested, but does not have shape {list(shape)} along axis {axis}")
        level = list(itertools.chain.from_iterable(level))
    return level


def from_json(data: list[Any], datatype: str, shape: Sequence[int]) -> HostArray:
    dtype, values = DATATYPES[datatype], _flattened(data, shape)
    found, allowed = set(map(type, values)), _ALLOWED[dtype.kind]
    if not found <= allowed:
        unfit = next(value for value in values if type(value) not in allowed)
        raise HTTPError(f"data holds {quoted(unfit)}, which is not {datatype}")
    if dtype.kind in "iu":
        if float in found:  # some encoders write every number with a point; beyond 2⁵³ that has lost digits
            for value in values:
                if type(value) is float and not (value.is_integer() and abs(value) < 2**53):
                    raise HTTPError(f"data holds {quoted(value)}, which is not {datatype}")
        _require_fit(datatype, min(values), max(values))
    try:
        with np.errstate(over="raise"):
            array = np.array(values, np.float64).astype(dtype) if dtype.kind == "f" else np.array(values, dtype)
        if any(type(values[k]) is float for k in np.flatnonzero(np.isinf(array))):
            raise OverflowError
    except (OverflowError, FloatingPointError):
        raise HTTPError(f"data holds a number that is too large for {datatype}") from None
    return array.reshape(shape)
