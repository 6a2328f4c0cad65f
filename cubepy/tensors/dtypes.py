"""What the array API standard asks about dtypes and devices."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from cubepy.dsl.annotations import DType
from cubepy.dsl.types import BF16, F32, I32, SCALAR_TYPES, Kind, ScalarType, as_dtype, largest_float, promote
from cubepy.errors import ArgumentError, DTypeError
from cubepy.runtime.arrays import missing_feature
from cubepy.runtime.device import Device, current_device, devices, queue_of
from cubepy.tensors.ops.arithmetic import common_dtype
from cubepy.tensors.ops.creation import Where
from cubepy.tensors.tensor import Tensor

_KINDS = {
    "bool": {Kind.BOOL},
    "signed integer": {Kind.SIGNED},
    "unsigned integer": {Kind.UNSIGNED},
    "integral": {Kind.SIGNED, Kind.UNSIGNED},
    "real floating": {Kind.FLOAT},
    "complex floating": set(),
    "numeric": {Kind.SIGNED, Kind.UNSIGNED, Kind.FLOAT},
}


class FloatInfo(NamedTuple):
    bits: int
    eps: float
    max: float
    min: float
    smallest_normal: float
    dtype: DType


class IntegerInfo(NamedTuple):
    bits: int
    max: int
    min: int
    dtype: DType


def _dtype_of(given: Any) -> ScalarType:
    return as_dtype(given.dtype if isinstance(given, Tensor) else given)


def finfo(type: Tensor | DType, /) -> FloatInfo:
    """The precision and range of a float dtype."""
    dtype = _dtype_of(type)
    if not dtype.is_float:
        raise DTypeError(f"finfo takes a float dtype, not {dtype}")
    limits = np.finfo(dtype.dtype)
    eps, highest = 2.0**-7 if dtype is BF16 else float(limits.eps), largest_float(dtype)
    return FloatInfo(dtype.bits, eps, highest, -highest, float(limits.smallest_normal), dtype)


def iinfo(type: Tensor | DType, /) -> IntegerInfo:
    """The range of an integer dtype."""
    dtype = _dtype_of(type)
    if not dtype.is_integer:
        raise DTypeError(f"iinfo takes an integer dtype, not {dtype}")
    return IntegerInfo(dtype.bits, dtype.highest, dtype.lowest, dtype)


def isdtype(dtype: DType, kind: Any) -> bool:
    """Whether `dtype` is this dtype, is of a kind such as "integral" or "real floating", or is any of a tuple."""
    if isinstance(kind, tuple):
        return any(isdtype(dtype, one) for one in kind)
    if not isinstance(kind, str):
        return as_dtype(dtype) is as_dtype(kind)
    if kind not in _KINDS:
        raise ArgumentError(f"a kind of dtype is one of {', '.join(map(repr, _KINDS))}, not {kind!r}")
    return as_dtype(dtype).kind in _KINDS[kind]


def result_type(*arrays_and_dtypes: Any) -> DType:
    """The dtype of a sum of these tensors, dtypes and Python numbers."""
    operands = [given if isinstance(given, int | float) else _dtype_of(given) for given in arrays_and_dtypes]
    if not any(isinstance(operand, ScalarType) for operand in operands):
        raise DTypeError("result_type needs a tensor or a dtype")
    return common_dtype("result_type", operands)


def can_cast(from_: Tensor | DType, to: DType, /) -> bool:
    """Whether ops promote the one to the other, and it holds every value exactly."""
    source, target = _dtype_of(from_), as_dtype(to)
    return promote(source, target) is target and (source is target or source.is_bool or source.size < target.size)


class NamespaceInfo:
    """What `cb.__array_namespace_info__()` gives."""

    def __init__(self, device: Device | None = None, default_float: ScalarType = F32) -> None:
        self._device, self._float = device, default_float

    def capabilities(self) -> dict[str, Any]:
        return {"boolean indexing": True, "data-dependent shapes": True, "max dimensions": 64}

    def default_device(self) -> Device:
        return self._device or current_device()

    def devices(self) -> tuple[Device, ...]:
        return tuple(devices())

    def default_dtypes(self, *, device: Where = None) -> dict[str, DType]:
        return {"real floating": self._float, "integral": I32, "indexing": I32}

    def dtypes(self, *, device: Where = None, kind: Any = None) -> dict[str, DType]:
        """The standard's own that the device has, so not the halves."""
        features = queue_of(device or self._device).target.features
        return {
            dtype.dtype.name: dtype
            for dtype in SCALAR_TYPES.values()
            if dtype.size != 2 and not missing_feature(dtype, features)
            if kind is None or isdtype(dtype, kind)
        }
