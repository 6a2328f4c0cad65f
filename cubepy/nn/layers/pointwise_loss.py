"""Losses that compare each element with its own target. Shapes must be equal: broadcasting is nearly always a slip."""

from __future__ import annotations

import itertools
from typing import Any

from cubepy.dsl.foreign import HOST_ARRAYS
from cubepy.dsl.mathematics import exp, log, log1p, maximum, where
from cubepy.dsl.types import F32, ScalarType, widened
from cubepy.errors import ArgumentError, ShapeError
from cubepy.nn.arguments import in_range
from cubepy.nn.layers.loss import WeightedLoss, reduced, require_reduction
from cubepy.nn.module import Module
from cubepy.tensors import Tensor
from cubepy.tensors.autodiff.custom import custom_op
from cubepy.tensors.ops.arithmetic import common_dtype, common_shape
from cubepy.tensors.ops.checks import require_tensor


def alike(name: str, **tensors: Tensor) -> tuple[list[Any], ScalarType]:
    """The tensors in f32 at least, since a square soon wraps an integer or overflows a half; and the loss's dtype."""
    for given in tensors.values():
        require_tensor(name, given)
    if any(a.shape != b.shape for a, b in itertools.pairwise(tensors.values())):
        parts = (f"{'an' if key[0] in 'ai' else 'a'} {key} of shape {given.shape}" for key, given in tensors.items())
        raise ShapeError(f"{name} got {' and '.join(parts)}")
    floats = [given for given in tensors.values() if given.dtype.is_float]
    dtype = common_dtype(name, floats) if floats else F32
    return [given.astype(widened(dtype)) for given in tensors.values()], dtype


def _weighted(name: str, losses: Any, weight: Tensor | None) -> Any:
    if weight is None:
        return losses
    if not isinstance(weight, HOST_ARRAYS):
        require_tensor(name, weight)
    if common_shape(name, [losses.shape, weight.shape]) != losses.shape:
        raise ShapeError(f"{name} of shape {weight.shape} does not broadcast to the input's {losses.shape}")
    return losses * weight


def mse_loss(input: Tensor, target: Tensor, *, reduction: str = "mean") -> Tensor:
    """`(input - target)²`."""
    (x, y), dtype = alike("mse_loss", input=input, target=target)
    return reduced((x - y) ** 2, reduction).astype(dtype)


def l1_loss(input: Tensor, target: Tensor, *, reduction: str = "mean") -> Tensor:
    """`|input - target|`."""
    (x, y), dtype = alike("l1_loss", input=input, target=target)
    return reduced(abs(x - y), reduction).astype(dtype)


def _huber(error: Any, delta: float) -> Any:
    return where(abs(error) < delta, 0.5 * error * error, delta * (abs(error) - 0.5 * delta))


def huber_loss(input: Tensor, target: Tensor, reduction: str = "mean", delta: float = 1.0) -> Tensor:
    """Half the squared error up to `delta`, and from there a line of slope `delta`."""
    (x, y), dtype = alike("huber_loss", input=input, target=target)
    if not in_range("delta", delta):
        raise ArgumentError("delta must be above 0")
    return reduced(_huber(x - y, delta), reduction).astype(dtype)


def smooth_l1_loss(input: Tensor, target: Tensor, *, reduction: str = "mean", beta: float = 1.0) -> Tensor:
    """`huber_loss / beta` with `delta = beta`, which at 0 is `l1_loss`."""
    (x, y), dtype = alike("smooth_l1_loss", input=input, target=target)
    return reduced(_huber(x - y, beta) / beta if in_range("beta", beta) else abs(x - y), reduction).astype(dtype)


def _floored_logs(p: Any) -> tuple[Any, Any]:
    return maximum(log(p), -100), maximum(log1p(-p), -100)


@custom_op
def _binary_entropy(p: Any, y: Any) -> Any:
    yes, no = _floored_logs(p)
    return (y - 1) * no - y * yes


@_binary_entropy.backward
def _(grad: Any, result: Any, p: Any, y: Any) -> Any:
    """The floor would leave a wholly wrong answer with no gradient."""
    yes, no = _floored_logs(p)
    return grad * (p - y) / maximum(p * (1 - p), 1e-12), grad * (no - yes)


def binary_cross_entropy(
    input: Tensor, target: Tensor, weight: Tensor | None = None, *, reduction: str = "mean"
) -> Tensor:
    """`-(y log(p) + (1 - y) log(1 - p))`, with each log at least -100. An input outside 0 to 1 gives NaN."""
    (p, y), dtype = alike("binary_cross_entropy", input=input, target=target)
    return reduced(_weighted("weight", _binary_entropy(p, y), weight), reduction).astype(dtype)


def binary_cross_entropy_with_logits(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    reduction: str = "mean",
    pos_weight: Tensor | None = None,
) -> Tensor:
    """`binary_cross_entropy` of `sigmoid(input)`, without overflow. `pos_weight` scales the term of `y`."""
    (x, y), dtype = alike("binary_cross_entropy_with_logits", input=input, target=target)
    tail = log1p(exp(-abs(x)))
    losses = _weighted("pos_weight", y * (maximum(-x, 0) + tail), pos_weight) + (1 - y) * (maximum(x, 0) + tail)
    return reduced(_weighted("weight", losses, weight), reduction).astype(dtype)


def kl_div(input: Tensor, target: Tensor, *, reduction: str = "mean", log_target: bool = False) -> Tensor:
    """`target * (log(target) - input)`, for log-probabilities `input`. "batchmean" gives the divergence per row."""
    (x, y), dtype = alike("kl_div", input=input, target=target)
    losses = exp(y) * (y - x) if log_target else y * (log(where(y == 0, 1, y)) - x)
    if require_reduction(reduction, "batchmean") == "batchmean":
        losses, reduction = losses / (x.shape[0] if x.ndim else 1), "sum"
    return reduced(losses, reduction).astype(dtype)


class MSELoss(Module):
    """`mse_loss` with its options set."""

    def __init__(self, *, reduction: str = "mean") -> None:
        self.reduction = require_reduction(reduction)

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return mse_loss(input, target, reduction=self.reduction)


class L1Loss(Module):
    """`l1_loss` with its options set."""

    def __init__(self, *, reduction: str = "mean") -> None:
        self.reduction = require_reduction(reduction)

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return l1_loss(input, target, reduction=self.reduction)


class HuberLoss(Module):
    """`huber_loss` with its options set."""

    def __init__(self, reduction: str = "mean", delta: float = 1.0) -> None:
        self.reduction = require_reduction(reduction)
        self.delta = delta

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return huber_loss(input, target, reduction=self.reduction, delta=self.delta)


class SmoothL1Loss(Module):
    """`smooth_l1_loss` with its options set."""

    def __init__(self, *, reduction: str = "mean", beta: float = 1.0) -> None:
        self.reduction = require_reduction(reduction)
        self.beta = beta

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return smooth_l1_loss(input, target, reduction=self.reduction, beta=self.beta)


class BCELoss(WeightedLoss):
    """`binary_cross_entropy` with its options set."""

    def __init__(self, weight: Tensor | None = None, *, reduction: str = "mean") -> None:
        self._set_weight("weight", weight)
        self.reduction = require_reduction(reduction)

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return binary_cross_entropy(input, target, weight=self.weight, reduction=self.reduction)


class BCEWithLogitsLoss(WeightedLoss):
    """`binary_cross_entropy_with_logits` with its options set."""

    pos_weight: Tensor | None

    def __init__(
        self, weight: Tensor | None = None, *, reduction: str = "mean", pos_weight: Tensor | None = None
    ) -> None:
        self._set_weight("weight", weight)
        self._set_weight("pos_weight", pos_weight)
        self.reduction = require_reduction(reduction)

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return binary_cross_entropy_with_logits(
            input, target, weight=self.weight, reduction=self.reduction, pos_weight=self.pos_weight
        )


class KLDivLoss(Module):
    """`kl_div` with its options set."""

    def __init__(self, *, reduction: str = "mean", log_target: bool = False) -> None:
        self.reduction = require_reduction(reduction, "batchmean")
        self.log_target = log_target

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return kl_div(input, target, reduction=self.reduction, log_target=self.log_target)
