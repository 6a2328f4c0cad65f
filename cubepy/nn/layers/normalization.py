"""Normalization over the last axes."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from cubepy.dsl.annotations import DType
from cubepy.dsl.mathematics import rsqrt
from cubepy.dsl.types import widened
from cubepy.errors import ShapeError
from cubepy.nn.arguments import require_floats
from cubepy.nn.module import Module, Parameter
from cubepy.tensors import Tensor
from cubepy.tensors.ops.creation import Where, as_shape, ones, zeros


def _rows(
    name: str, input: Tensor, normalized_shape: int | Sequence[int], weight: Tensor | None, bias: Tensor | None
) -> tuple[Tensor, tuple[int, ...]]:
    """The input in f32 at least, and the axes to normalize."""
    require_floats(name, input)
    shape = as_shape(normalized_shape)
    if not shape or input.shape[-len(shape) :] != shape:
        raise ShapeError(f"{name} over {shape} needs an input whose shape ends so, not {input.shape}")
    for what, given in (("weight", weight), ("bias", bias)):
        if given is not None and given.shape != shape:
            raise ShapeError(f"the {what} of {name} must have shape {shape}, not {given.shape}")
    return input.astype(widened(input.dtype)), tuple(range(-len(shape), 0))


def moments(x: Tensor, axes: tuple[int, ...]) -> tuple[Tensor, Tensor, Tensor]:
    """`x` centred, its mean, and its variance, which is taken after centring so that a large mean cannot cancel it."""
    mean = x.mean(axes, keepdims=True)
    centred = x - mean
    return centred, mean, (centred * centred).mean(axes, keepdims=True)


def layer_norm(
    input: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """`(x - mean) / sqrt(variance + eps) * weight + bias`, over the last axes, which have `normalized_shape`."""
    x, axes = _rows("layer_norm", input, normalized_shape, weight, bias)
    centred, _, variance = moments(x, axes)
    result: Tensor = centred * rsqrt(variance + eps)
    result = result if weight is None else result * weight.astype(x.dtype)
    return (result if bias is None else result + bias.astype(x.dtype)).astype(input.dtype)


def rms_norm(
    input: Tensor, normalized_shape: int | Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    """`x / sqrt(mean(x²) + eps) * weight`, over the last axes. `eps` defaults to that of f32, or of f64 for f64."""
    x, axes = _rows("rms_norm", input, normalized_shape, weight, None)
    eps = float(np.finfo(x.dtype.dtype).eps) if eps is None else eps
    result: Tensor = x * rsqrt((x * x).mean(axes, keepdims=True) + eps)
    return (result if weight is None else result * weight.astype(x.dtype)).astype(input.dtype)


class LayerNorm(Module):
    """`layer_norm`, with a weight that starts at 1 and a bias at 0."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: Where = None,
        dtype: DType = None,
    ) -> None:
        shape = self.normalized_shape = as_shape(normalized_shape)
        self.eps, self.elementwise_affine = eps, elementwise_affine
        self.weight = Parameter(ones(shape, dtype, device=device)) if elementwise_affine else None
        self.bias = Parameter(zeros(shape, dtype, device=device)) if elementwise_affine and bias else None

    def forward(self, input: Tensor) -> Tensor:
        return layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)

    def extra_repr(self) -> str:
        return f"{self.normalized_shape}, eps={self.eps}"


class RMSNorm(Module):
    """`rms_norm`, with a weight that starts at 1."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float | None = None,
        elementwise_affine: bool = True,
        device: Where = None,
        dtype: DType = None,
    ) -> None:
        shape = self.normalized_shape = as_shape(normalized_shape)
        self.eps, self.elementwise_affine = eps, elementwise_affine
        self.weight = Parameter(ones(shape, dtype, device=device)) if elementwise_affine else None

    def forward(self, input: Tensor) -> Tensor:
        return rms_norm(input, self.normalized_shape, self.weight, self.eps)

    def extra_repr(self) -> str:
        return f"{self.normalized_shape}, eps={self.eps}"
