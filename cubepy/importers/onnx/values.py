"""What flows between nodes, and how ONNX's element types meet a device's.

A value is a tensor; or a NumPy array, if it is known when planning, or `Symbolic` if it is known but for variable
sizes; or `Wide`; or a list, for a sequence; or None.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from onnx import TensorProto, helper

from cubepy.dsl.mathematics import where
from cubepy.dsl.target import FEATURES
from cubepy.dsl.types import BF16, BOOL, F16, F32, F64, I8, I32, I64, U8, U32, U64, HostArray, ScalarType
from cubepy.errors import DeviceError, RangeError, TraceError, UnsupportedOnnxError
from cubepy.importers.narrowing import NARROWED
from cubepy.runtime.device import Device
from cubepy.runtime.replay.capture import capturing
from cubepy.runtime.sizes.symbols import SYMBOLIC
from cubepy.tensors import Tensor
from cubepy.tensors.ops import creation

Value: TypeAlias = Any

# Larger results are computed on the device even if they could be folded, unless a shape depends on them.
MAX_FOLDED = 1024

DTYPES: dict[int, ScalarType] = {
    TensorProto.BOOL: BOOL,
    TensorProto.INT8: I8,
    TensorProto.UINT8: U8,
    TensorProto.INT32: I32,
    TensorProto.UINT32: U32,
    TensorProto.INT64: I64,
    TensorProto.UINT64: U64,
    TensorProto.FLOAT16: F16,
    TensorProto.BFLOAT16: BF16,
    TensorProto.FLOAT: F32,
    TensorProto.DOUBLE: F64,
}
CODES = {dtype: code for code, dtype in DTYPES.items()}
HOST_DTYPES = {dtype: helper.tensor_dtype_to_np_dtype(code) for code, dtype in DTYPES.items()}
_OF_HOST = {host: dtype for dtype, host in HOST_DTYPES.items()}
_HALVES_OF_HOST = {HOST_DTYPES[half]: half for half in (F16, BF16)}
NARROWER = {I64: I32, U64: U32}


def type_name(code: int) -> str:
    known = code in TensorProto.DataType.values()
    return f"the element type {TensorProto.DataType.Name(code).lower() if known else code}"


class Wide:
    """A tensor of halves that is held in f32, until something needs it rounded."""

    def __init__(self, tensor: Tensor, half: ScalarType) -> None:
        self.tensor, self.dtype = tensor, half
        self.shape, self.size = tensor.shape, tensor.size

    @functools.cached_property
    def rounded(self) -> Tensor:
        return self.tensor.astype(self.dtype)


class Symbolic:
    """A few numbers, of which some are symbols. It belongs to one trace, so no cache may keep it."""

    def __init__(self, items: HostArray, dtype: ScalarType) -> None:
        self.items, self.dtype = items, dtype
        self.shape, self.size = items.shape, items.size


def host_value(items: Iterable[Any], shape: tuple[int, ...], dtype: ScalarType) -> Symbolic | HostArray:
    array = np.fromiter(items, object).reshape(shape)
    is_symbolic = any(isinstance(item, SYMBOLIC) for item in array.flat)
    return Symbolic(array, dtype) if is_symbolic else array.astype(HOST_DTYPES[dtype])


def half_of(value: Value) -> ScalarType | None:
    """Its dtype, if that is a half."""
    if isinstance(value, Tensor | Wide):
        return value.dtype if value.dtype.is_half else None
    return _HALVES_OF_HOST.get(value.dtype) if isinstance(value, np.ndarray) else None


def dtype_of(value: Tensor | Wide | Symbolic | HostArray) -> ScalarType:
    if isinstance(value, Tensor | Wide | Symbolic):
        return value.dtype
    if value.dtype not in _OF_HOST:
        raise UnsupportedOnnxError(f"{type_name(helper.np_dtype_to_tensor_dtype(value.dtype))} is not supported")
    return _OF_HOST[value.dtype]


def require_eager(what: str) -> None:
    if capturing.get() is not None:
        raise TraceError(
            f"{what} depends on the values in a tensor, which do not exist yet under cb.jit or export. Call the model "
            "eagerly, or, if that tensor is one of its inputs, pass a Python number or list."
        )


def read_back(value: Value, what: str) -> HostArray:
    value = value.rounded if isinstance(value, Wide) else value
    if isinstance(value, Tensor):
        require_eager(what)
    return value.items if isinstance(value, Symbolic) else np.asarray(value)


class Place(NamedTuple):
    """A device, and the dtypes that stand for ONNX's `float` there.

    That is f64 after `net.to(cb.f64)`. After `net.to(cb.f16)`, weights and inputs and what follows from them are
    `half`, while constants and the model's own casts stay f32.
    """

    device: Device
    float: ScalarType = F32
    half: ScalarType | None = None

    def held(self, dtype: ScalarType) -> ScalarType:
        """What holds values that the model gives this dtype."""
        if dtype is F64 and "f64" not in self.device.features:
            raise DeviceError(
                f"this model computes in doubles, and f64 needs {FEATURES['f64']}, which {self.device._queue.label} "
                "lacks. Convert the model to float, or run it on a device with f64, such as `cpu`."
            )
        if dtype in NARROWER and "i64" not in self.device.features:
            return NARROWER[dtype]
        return self.float if dtype is F32 else dtype

    @property
    def widest_float(self) -> ScalarType:
        return F64 if "f64" in self.device.features else F32

    def dtype(self, code: int) -> ScalarType:
        if code not in DTYPES:
            raise UnsupportedOnnxError(f"{type_name(code)} is not supported")
        return self.held(DTYPES[code])

    def tensor(self, value: Value) -> Value:
        """The value on the device. One number, however often it is repeated, becomes a part of the kernels."""
        if isinstance(value, Wide):
            return value.rounded
        if isinstance(value, Symbolic):
            return self._of_symbols(value)
        if not isinstance(value, np.ndarray):
            return [self.tensor(item) for item in value] if isinstance(value, list) else value
        own = dtype_of(value)
        dtype, numbers = self.held(own), np.asarray(value, own.dtype)
        if own in NARROWER and numbers.size and not dtype.holds(int(numbers.min()), int(numbers.max())):
            raise RangeError(
                f"the constant {max(numbers.ravel().tolist(), key=abs)} does not fit in {dtype}. {NARROWED}"
            )
        if numbers.size and numbers.tobytes() == numbers.flat[0].tobytes() * numbers.size:
            return creation.full(numbers.shape, numbers.flat[0], dtype, device=self.device)
        return creation.tensor(numbers, dtype, device=self.device)

    def _of_symbols(self, value: Symbolic) -> Tensor:
        """As a formula, which fuses with what reads it."""
        dtype, places = self.held(value.dtype), creation.flat_index(self.device._queue, value.shape)
        result, *others = (creation.full(value.shape, x, dtype, device=self.device) for x in value.items.flat)
        for k, other in enumerate(others, 1):
            result = where(places == k, other, result)
        return result
