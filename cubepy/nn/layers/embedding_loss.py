"""Losses that draw some vectors together and push others apart."""

from __future__ import annotations

import numbers
from typing import Any

from cubepy.dsl.mathematics import minimum, sqrt, where
from cubepy.errors import ArgumentError, ShapeError
from cubepy.nn.arguments import in_range
from cubepy.nn.layers.loss import reduced, require_reduction
from cubepy.nn.layers.pointwise_loss import alike
from cubepy.nn.module import Module
from cubepy.tensors import Tensor
from cubepy.tensors.ops.checks import require_tensor
from cubepy.tensors.ops.statistics import vector_norm


def _hinge(x: Any) -> Any:
    return where(x < 0, 0, x)


def cosine_embedding_loss(
    input1: Tensor, input2: Tensor, target: Tensor, margin: float = 0.0, *, reduction: str = "mean"
) -> Tensor:
    """`1 - cos` for a pair of rows whose target is 1, and `max(0, cos - margin)` for one whose target is -1."""
    (a, b), dtype = alike("cosine_embedding_loss", input1=input1, input2=input2)
    require_tensor("cosine_embedding_loss", target)
    if not isinstance(margin, numbers.Real):
        raise ArgumentError(f"margin must be a number, not {margin!r}")
    if a.ndim not in (1, 2) or target.shape not in (a.shape[:-1], (1,) * (a.ndim - 1)):
        raise ShapeError(
            f"cosine_embedding_loss takes shapes (N, D), (N, D) and (N,), not {a.shape} and {target.shape}"
        )
    cosine = (a * b).sum(-1) / sqrt(((a * a).sum(-1) + 1e-12) * ((b * b).sum(-1) + 1e-12))
    sign = target.astype(a.dtype)
    return reduced(where(sign == 1, 1 - cosine, where(sign == -1, _hinge(cosine - margin), 0)), reduction).astype(dtype)


def triplet_margin_loss(
    anchor: Tensor,
    positive: Tensor,
    negative: Tensor,
    margin: float = 1.0,
    p: float = 2.0,
    eps: float = 1e-6,
    swap: bool = False,
    *,
    reduction: str = "mean",
) -> Tensor:
    """`max(0, d(anchor, positive) - d(anchor, negative) + margin)`, where `d` is the `p`-norm along the last axis.

    With `swap`, the negative's distance is from the nearer of the other two.
    """
    (own, near, far), dtype = alike("triplet_margin_loss", anchor=anchor, positive=positive, negative=negative)
    margin, eps = in_range("margin", margin), in_range("eps", eps)

    def distance(a: Any, b: Any) -> Any:
        return vector_norm(a - b + eps, -1, ord=p)

    apart = minimum(distance(own, far), distance(near, far)) if swap else distance(own, far)
    return reduced(_hinge(margin + distance(own, near) - apart), reduction).astype(dtype)


class CosineEmbeddingLoss(Module):
    """`cosine_embedding_loss` with its options set."""

    def __init__(self, margin: float = 0.0, *, reduction: str = "mean") -> None:
        self.margin = margin
        self.reduction = require_reduction(reduction)

    def forward(self, input1: Tensor, input2: Tensor, target: Tensor) -> Tensor:
        return cosine_embedding_loss(input1, input2, target, margin=self.margin, reduction=self.reduction)


class TripletMarginLoss(Module):
    """`triplet_margin_loss` with its options set."""

    def __init__(
        self, margin: float = 1.0, p: float = 2.0, eps: float = 1e-6, swap: bool = False, *, reduction: str = "mean"
    ) -> None:
        self.margin = margin
        self.p = p
        self.eps = eps
        self.swap = swap
        self.reduction = require_reduction(reduction)

    def forward(self, anchor: Tensor, positive: Tensor, negative: Tensor) -> Tensor:
        return triplet_margin_loss(
            anchor,
            positive,
            negative,
            margin=self.margin,
            p=self.p,
            eps=self.eps,
            swap=self.swap,
            reduction=self.reduction,
        )
