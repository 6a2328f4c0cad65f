"""How PyTorch's dtypes meet a device's.

An int64 is held in i32 until arithmetic may take it further. Then it becomes i64, or is checked on a device without.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import torch

from cubepy.dsl.foreign import as_numpy
from cubepy.dsl.target import FEATURES
from cubepy.dsl.types import BF16, BOOL, F16, F32, F64, I8, I32, I64, U8, U32, U64, ScalarType
from cubepy.errors import DeviceError
from cubepy.importers import narrowing
from cubepy.importers.torch.graph import Constant
from cubepy.runtime.device import Device
from cubepy.tensors import Tensor
from cubepy.tensors.ops import creation

DTYPES: dict[Any, ScalarType] = {
    torch.bool: BOOL,
    torch.int8: I8,
    torch.uint8: U8,
    torch.int32: I32,
    torch.uint32: U32,
    torch.int64: I64,
    torch.uint64: U64,
    torch.float16: F16,
    torch.bfloat16: BF16,
    torch.float32: F32,
    torch.float64: F64,
}
TORCH_DTYPES = {dtype: own for own, dtype in DTYPES.items()}


def as_constant(tensor: Any) -> Constant:
    """It may share the tensor's memory. Integers that fit are narrowed, so that they can move to any device."""
    values, dtype = as_numpy(tensor.detach().cpu()), DTYPES[tensor.dtype]
    if dtype is I64 and I32.holds(int(values.min(initial=0)), int(values.max(initial=0))):
        return Constant(values.astype(np.int32), I32)
    return Constant(values, dtype)


def memory_key(tensor: Any) -> tuple[Any, ...]:
    """Equal for tensors that are the same elements of the same memory."""
    return tensor.data_ptr() or id(tensor), tensor.shape, tensor.stride(), tensor.dtype


class Place(NamedTuple):
    """A device, and what has become of the model's floats there.

    After `net.to(dtype)`, `float` stands for `declared`. If that would make halves of f32, they are `half` instead:
    weights and what products read are rounded to it, and all else computes in f32.
    """

    device: Device
    declared: ScalarType = F32
    float: ScalarType = F32
    half: ScalarType | None = None

    @property
    def has_i64(self) -> bool:
        return "i64" in self.device.features

    def held(self, dtype: ScalarType) -> ScalarType:
        """What can hold any value that the model gives this dtype."""
        if dtype is self.declared:
            return self.float
        if dtype is F64 and "f64" not in self.device.features:
            raise DeviceError(
                f"this model computes in doubles, and f64 needs {FEATURES['f64']}, which {self.device._queue.label} "
                "lacks. Convert the model to float32, or run it on a device with f64, such as `cpu`."
            )
        return I32 if dtype is I64 and not self.has_i64 else dtype

    def tensor(self, constant: Constant) -> Tensor:
        """One number becomes a part of the kernels."""
        values, dtype = constant.values, self.held(constant.dtype)
        if values.size == 1:
            return creation.full(values.shape, values.item(), dtype, device=self.device)
        return creation.tensor(values, dtype, device=self.device)

    def converted(self, x: Tensor, dtype: ScalarType) -> Tensor:
        """As a value of PyTorch's `dtype`."""
        if dtype is not I64:
            held = self.held(dtype)
            return x if x.dtype is held else x.astype(held)
        if x.dtype in (I32, I64):
            return x
        if x.dtype.size == 1 or self.has_i64:
            return x.astype(I32 if x.dtype.size == 1 else I64)
        return narrowing.converted(x, I32, f"a number does not fit in i32. {narrowing.NARROWED}")


def is_wide(number: Any) -> bool:
    return type(number) is int and not I32.holds(number)
