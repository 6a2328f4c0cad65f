"""The fully connected layer."""

from __future__ import annotations

import numbers
from typing import Any, Self

from cubepy.dsl.annotations import DType
from cubepy.dsl.types import F32, as_dtype
from cubepy.errors import ArgumentError, ShapeError
from cubepy.nn.module import Module, Parameter
from cubepy.nn.weights.split import binding_limit, in_parts, is_as_asked, pretrained
from cubepy.runtime.device import Device, queue_of
from cubepy.tensors import Tensor
from cubepy.tensors.ops.checks import require_tensor
from cubepy.tensors.ops.creation import tensor
from cubepy.tensors.ops.randomness import uniform

_SHAPE = "a linear layer's weight has shape (out_features, in_features)"


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`input @ weight.T + bias`, for `input` of shape `(..., in)` and `weight` of `(out, in)`."""
    require_tensor("a linear layer", input)
    require_tensor("a linear layer's weight", weight)
    if weight.ndim not in (1, 2):
        raise ShapeError(f"{_SHAPE}, not {weight.shape}")
    if input.shape[-1:] != weight.shape[-1:]:
        raise ShapeError(f"a linear layer with {weight.shape[-1]} input features got an input of shape {input.shape}")
    product = input @ weight.T
    return product if bias is None else product + bias


class Linear(Module):
    """`x @ weight.T + bias`. Both start uniform within `±1 / sqrt(in_features)`."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Device | str | None = None,
        dtype: DType = None,
    ) -> None:
        if not all(isinstance(size, numbers.Integral) and size >= 0 for size in (in_features, out_features)):
            raise ArgumentError(f"Linear takes two counts of features, not {in_features!r} and {out_features!r}")
        self.in_features, self.out_features = int(in_features), int(out_features)
        bound = self.in_features**-0.5 if in_features else 0.0

        def initial(*shape: int) -> Parameter:
            values = (uniform(queue_of(device), shape) * 2 - 1) * bound
            return Parameter(values if dtype is None else values.astype(dtype))

        row_bytes = self.in_features * max(F32.size, as_dtype(F32 if dtype is None else dtype).size)
        self.weight: Parameter = in_parts(
            self.out_features,
            row_bytes,
            binding_limit(device),
            lambda start, stop: initial(stop - start, self.in_features),
        )
        self.bias = initial(self.out_features) if bias else None

    @classmethod
    def from_pretrained(
        cls,
        weight: Any,
        bias: Any = None,
        freeze: bool = True,
        *,
        device: Device | str | None = None,
        dtype: DType = None,
    ) -> Self:
        """With a given matrix or `PackedWeight`, and no random numbers. It is not trained unless `freeze` is false.

        Another layer's weight is shared as it is, which ties the two.
        """
        layer = cls.__new__(cls)
        is_shared = isinstance(weight, Parameter) and weight.ndim == 2 and is_as_asked(weight, device, dtype)
        layer.weight = weight if is_shared else pretrained(_SHAPE, weight, freeze, device, dtype)
        own = layer.weight
        layer.out_features, layer.in_features = own.shape
        layer.bias = None if bias is None else Parameter(tensor(bias, own.dtype, device=own.device), not freeze)
        if layer.bias is not None and layer.bias.shape != own.shape[:1]:
            raise ShapeError(f"a linear layer with {len(own)} output features got a bias of shape {layer.bias.shape}")
        return layer

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}"
