"""Normalization over the last axes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from cubepy.dsl.annotations import DType
from cubepy.dsl.mathematics import rsqrt
from cubepy.dsl.types import widened
from cubepy.errors import ShapeError
from cubepy.nn.arguments import require_floats
from cubepy.nn.module import Module, Parameter
from cubepy.tensors import Tensor
from cubepy.tensors.autodiff.recomputing import formula, widened_again, with_gradient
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


class _Norm(NamedTuple):
    axes: tuple[int, ...]
    eps: float
    centres: bool
    has_weight: bool

    def statistics(self, x: Tensor) -> tuple[Tensor, list[Tensor]]:
        """`x` normalized; and each row's scale, then its mean if that is subtracted."""
        if self.centres:
            x, *means, square = moments(x, self.axes)
        else:
            means, square = [], (x * x).mean(self.axes, keepdims=True)
        scale = rsqrt(square + self.eps)
        return x * scale, [scale, *means]

    def __call__(self, x: Tensor, weight: Tensor | None) -> Tensor:
        """For its gradient it saves `x`, and a number or two for each row."""
        result, statistics = self.statistics(x.detach())
        weights = [] if weight is None else [weight.astype(x.dtype)]
        result = result * weights[0].detach() if weights else result
        return with_gradient(_NORMALIZE, result, [x, *weights, *statistics], self)


def _norm_gradient(grad: Tensor, result: Tensor, x: Tensor, *saved: Any) -> tuple[Any, ...]:
    """One kernel over rows gives the input's, and one over columns the weight's."""
    norm = saved[-1]
    weights, statistics = saved[: norm.has_weight], saved[norm.has_weight : -1]
    # The saved ones have no gradient of their own, which a second derivative needs.
    scale, *means = norm.statistics(x)[1] if x.requires_grad else statistics

    def normalized() -> Any:
        return (widened_again(x) - means[0] if means else widened_again(x)) * scale

    def of_input() -> Any:
        rows, slope = normalized(), widened_again(grad) * widened_again(weights[0]) if weights else widened_again(grad)
        across = slope - rows * (slope * rows).mean(norm.axes, keepdims=True)
        return (across - slope.mean(norm.axes, keepdims=True) if means else across) * scale

    def of_weight() -> Any:
        return (widened_again(grad) * normalized()).sum(tuple(range(x.ndim - len(norm.axes))))

    return of_input, *[of_weight] * len(weights), *[None] * len(statistics)


_NORMALIZE = formula("norm", _norm_gradient)


def layer_norm(
    input: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """`(x - mean) / sqrt(variance + eps) * weight + bias`, over the last axes, which have `normalized_shape`."""
    x, axes = _rows("layer_norm", input, normalized_shape, weight, bias)
    result = _Norm(axes, eps, True, weight is not None)(x, weight)
    return (result if bias is None else result + bias.astype(x.dtype)).astype(input.dtype)


def rms_norm(
    input: Tensor, normalized_shape: int | Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    """`x / sqrt(mean(x²) + eps) * weight`, over the last axes. `eps` defaults to that of f32, or of f64 for f64."""
    x, axes = _rows("rms_norm", input, normalized_shape, weight, None)
    eps = float(np.finfo(x.dtype.dtype).eps) if eps is None else eps
    return _Norm(axes, eps, False, weight is not None)(x, weight).astype(input.dtype)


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
