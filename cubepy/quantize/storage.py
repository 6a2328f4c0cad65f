"""One weight in fewer bits."""

from __future__ import annotations

import math
from typing import Any

from cubepy.dsl.types import BF16, F16, F32
from cubepy.kernels.layout import channels_last, inverse
from cubepy.kernels.matmul.weight_formats import symmetric
from cubepy.nn.module import Module
from cubepy.quantize.rounding import BLOCK, CODE_BITS, packed
from cubepy.tensors.ops import packing
from cubepy.tensors.ops.creation import tensor
from cubepy.tensors.tensor import Tensor

BITS = {"int4": 4 + 16 / BLOCK, "int8": 8, "f16": 16, "f32": 32}  # for each element, from the narrowest


class QuantizedWeight(Module):
    """Called, it gives the weight: a pending tensor, which matmuls, convolutions and look-ups never have to store."""

    codes: Tensor
    scales: Tensor
    like: Tensor

    def __init__(self, weight: Tensor, width: str, is_transposed: bool) -> None:
        """A matrix that `is_transposed` is used as in `x @ weight`, and is kept with a row for each column."""
        values = weight.numpy().T if is_transposed else weight.numpy()
        self.width, self._shape, self._is_transposed = width, values.shape, is_transposed
        rows, device = packing.as_rows(values), weight.device
        if width == "f16":
            self.register_buffer("codes", tensor(rows, F16, device=device))
        else:
            codes, scales = packed(rows, values.shape[2:], width)
            self.register_buffer("codes", tensor(codes, device=device))
            # Not f16: a channel of tiny weights still counts if a norm follows it.
            self.register_buffer("scales", tensor(scales, BF16 if width == "int4" else F32, device=device))
        self.register_buffer("like", tensor(0, weight.dtype, device=device), persistent=False)  # which `to` converts

    def forward(self) -> Any:
        shape, dtype = self._shape, self.like.dtype
        if self.width == "f16":
            order = channels_last(len(shape))
            weight = self.codes.astype(dtype).reshape(tuple(shape[axis] for axis in order)).transpose(inverse(order))
        else:
            block = min(math.prod(shape[1:]), BLOCK if self.width == "int4" else math.prod(shape))
            weight = packing.unpacked(self.codes, [self.scales], shape, symmetric(CODE_BITS[self.width]), block, dtype)
        return weight.T if self._is_transposed else weight

    def extra_repr(self) -> str:
        return self.width
