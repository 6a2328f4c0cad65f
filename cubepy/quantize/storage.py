"""One weight in fewer bits."""

from __future__ import annotations

from typing import Any

from cubepy.dsl.types import F16
from cubepy.kernels.layout import channels_last, inverse
from cubepy.nn.module import Module
from cubepy.nn.stored import StoredWeight
from cubepy.nn.weights.packed import PackedWeight
from cubepy.nn.weights.rounding import BLOCK
from cubepy.runtime.device import Device
from cubepy.tensors.ops import packing
from cubepy.tensors.ops.creation import tensor
from cubepy.tensors.tensor import Tensor

BITS = {"int4": 4 + 16 / BLOCK, "int8": 8, "f16": 16, "f32": 32}  # for each element, from the narrowest


class HalfWeight(Module, StoredWeight):
    codes: Tensor
    like: Tensor

    def __init__(self, weight: Tensor, is_transposed: bool) -> None:
        rows = weight.T if is_transposed else weight
        self._shape, self._is_transposed = rows.shape, is_transposed
        self.register_buffer("codes", tensor(packing.as_rows(rows), F16))
        self.register_buffer("like", tensor(0, weight.dtype, device=weight.device), persistent=False)

    def forward(self) -> Tensor:
        order = channels_last(len(self._shape))
        weight = self.codes.astype(self.like.dtype).reshape([self._shape[k] for k in order]).transpose(inverse(order))
        return weight.T if self._is_transposed else weight


class _PackedColumns(PackedWeight):
    def forward(self) -> Tensor:
        return super().forward().T


def quantized(weight: Tensor, width: str, is_transposed: bool, rounding_device: Device | None) -> Any:
    """A matrix that `is_transposed` is used as in `x @ weight`, and is kept with a row for each column."""
    if width == "f16":
        return HalfWeight(weight, is_transposed)
    kind, rows = (_PackedColumns, weight.T) if is_transposed else (PackedWeight, weight)
    packed = kind.quantize(rows, width, device=rounding_device)
    return packed if packed.like.device == weight.device else packed.to(weight.device)
