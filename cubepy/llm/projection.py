"""Products of f32 activations with narrower weights, in which nothing overflows f16."""

from __future__ import annotations

import math
from collections.abc import Callable

import cubepy as cb
from cubepy import nn

SAFE_IN_F16 = 2.0**15
_FEW_ROWS = 4


def _has_few_rows(x: cb.Tensor) -> bool:
    """Their product uses no matrix units, and so loses no time in f32. A variable count is no int."""
    rows = math.prod(x.shape[:-1])
    return type(rows) is int and rows <= _FEW_ROWS


def _rescaled_product(x: cb.Tensor, matrix: cb.Tensor, least_scale: float) -> cb.Tensor:
    x = x.astype(cb.f32)
    scale = cb.maximum(cb.abs(x.detach()).max(axis=-1, keepdims=True) / SAFE_IN_F16, least_scale)
    return cb.matmul((x * (1 / scale)).astype(cb.f16), matrix, dtype=cb.f32) * scale


@cb.custom_op
def _frozen_product(x: cb.Tensor, weight: Callable[[], cb.Tensor]) -> cb.Tensor:
    return _rescaled_product(x, weight().T, 1)


@_frozen_product.backward
def _(grad: cb.Tensor, result: cb.Tensor, x: cb.Tensor, weight: Callable[[], cb.Tensor]) -> cb.Tensor:
    """Each row is scaled up as well as down, so that adapters train with no loss scaling."""
    return _rescaled_product(grad, weight(), 1e-30)


class Projection(nn.Linear):
    """A linear layer with an f32 result. Its input is rounded to the weight's dtype, which matrix units need."""

    def forward(self, input: cb.Tensor, is_bounded: bool = False) -> cb.Tensor:
        """Unless the input `is_bounded` to fit f16, a row that would not is scaled down."""
        weight = self.weight
        if weight.dtype is cb.f16 and input.requires_grad and not weight.requires_grad:
            product = _frozen_product(input, lambda: self.weight)
        elif weight.dtype is cb.f16 and not is_bounded and _has_few_rows(input):
            product = input.astype(cb.f32) @ weight.T.astype(cb.f32)
        elif weight.dtype is cb.f16 and not is_bounded:
            product = _rescaled_product(input, weight.T, 1)
        else:
            product = cb.matmul(input.astype(weight.dtype), weight.T, dtype=cb.f32)
        return product if self.bias is None else product + self.bias


def largest_normed(norm: nn.RMSNorm) -> cb.Tensor:
    """The most that an element of its result can be."""
    assert norm.weight is not None
    return cb.abs(norm.weight).max() * float(norm.weight.size**0.5)


def largest_projected(projection: Projection, norm: nn.RMSNorm) -> cb.Tensor:
    """The same after a projection, by the Cauchy-Schwarz inequality."""
    rows = projection.weight.astype(cb.f32) * norm.weight
    reach = cb.sqrt((rows * rows).sum(axis=1) * rows.shape[1])
    return (reach if projection.bias is None else reach + cb.abs(projection.bias)).max()
