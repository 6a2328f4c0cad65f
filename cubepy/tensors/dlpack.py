"""DLPack in and out, by a copy on the host. NumPy speaks the protocol, and takes bf16 relabelled as uint16."""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np

from cubepy.dsl.types import BF16, find_dtype, from_storage, to_storage
from cubepy.errors import DeviceError, DTypeError, ExchangeError
from cubepy.runtime.arrays import missing_feature
from cubepy.runtime.device import queue_of
from cubepy.tensors.ops import creation
from cubepy.tensors.tensor import Tensor

HOST = (1, 0)  # kDLCPU
_UNSIGNED, _BFLOAT = 1, 4


class _Header(ctypes.Structure):
    """The start of a `DLTensor`."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
    )


class _VersionedHeader(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("context", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Header),
    )


def _relabel(capsule: Any, old: int, new: int) -> bool:
    """Change the type code of 16-bit elements, and say whether it was `old`."""
    name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
    address_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    name = name_of(capsule)
    address = address_of(capsule, name)
    if name == b"dltensor":
        header = _Header.from_address(address)
    elif name == b"dltensor_versioned" and _VersionedHeader.from_address(address).version[0] == 1:
        header = _VersionedHeader.from_address(address).tensor
    else:
        return False
    if (header.code, header.bits) != (old, 16):
        return False
    header.code = new
    return True


def to_capsule(x: Tensor, stream: Any, max_version: Any, dl_device: Any, copy: bool | None) -> Any:
    if copy is False:
        raise ExchangeError("a tensor cannot be exported without a copy")
    if stream is not None or (dl_device is not None and tuple(dl_device) != HOST):
        raise ExchangeError("a tensor is exported to the host's memory only, and with no stream")
    capsule = to_storage(x.numpy(), x.dtype).__dlpack__(max_version=max_version)
    if x.dtype is BF16:
        _relabel(capsule, _UNSIGNED, _BFLOAT)
    return capsule


class _ForNumPy:
    def __init__(self, source: Any) -> None:
        self.source, self.is_bf16 = source, False

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self.source.__dlpack__(**options)
        self.is_bf16 = _relabel(capsule, _BFLOAT, _UNSIGNED)
        return capsule


def from_dlpack(x: Any, *, device: creation.Where = None, copy: bool | None = None) -> Tensor:
    """A copy of another library's array, with its dtype. Integers of 16 bits widen to 32."""
    if not hasattr(x, "__dlpack__"):
        raise DTypeError(f"a {type(x).__name__} has no __dlpack__. Use cb.tensor(data).")
    if copy is False:
        raise ExchangeError("from_dlpack always copies")
    if isinstance(x, Tensor):
        return creation.tensor(x, device=device)
    source: Any = _ForNumPy(x)
    try:
        values = np.from_dlpack(source, device=None if x.__dlpack_device__()[0] == HOST[0] else "cpu")
    except (BufferError, RuntimeError) as error:
        raise ExchangeError(f"this {type(x).__name__} cannot be read through DLPack: {error}") from error
    if source.is_bf16:
        return creation.tensor(from_storage(values, BF16), BF16, device=device)
    dtype = find_dtype(values.dtype)
    try:
        return creation.tensor(values, dtype, device=device)
    except DeviceError as error:
        if dtype and missing_feature(dtype, queue_of(device).target.features):
            raise DeviceError(f"{error}. To narrow the array to 32 bits, use cb.tensor(array).") from None
        raise
