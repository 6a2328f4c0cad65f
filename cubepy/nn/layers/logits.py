"""What a loss takes from each row of logits. These are often a step's largest array, so nothing as large is saved.

The gradients are elementwise in the logits, and so add up in the one kernel that writes them.
"""

from __future__ import annotations

from typing import Any

from cubepy.dsl.mathematics import exp, log, where
from cubepy.tensors import Tensor
from cubepy.tensors.autodiff.recomputing import before_widening, formula, widened_again, with_gradient
from cubepy.tensors.graph import blank
from cubepy.tensors.ops import views
from cubepy.tensors.ops.creation import flat_index
from cubepy.tensors.ops.gathering import GATHER
from cubepy.tensors.ops.statistics import peak_of
from cubepy.tensors.tensor import apply


def _log_total_gradient(grad: Tensor, log_total: Tensor, logits: Tensor, peak: Tensor) -> tuple[Any, None]:
    return grad * exp(widened_again(logits) - peak - log_total), None


def _picked_gradient(grad: Tensor, result: Tensor, scores: Tensor, positions: Tensor, axis: int) -> tuple[Any, None]:
    classes = flat_index(grad._node.queue, views.with_length((1,) * scores.ndim, axis, scores.shape[axis]))
    return where(positions.reshape(grad.shape) == classes, grad, 0), None


_LOG_TOTAL, _PICKED = formula("log_total", _log_total_gradient), formula("picked", _picked_gradient)


def peak_and_log_total(logits: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    """Each row's greatest, and `log(sum(exp(logits - peak)))`. Added together, a large peak would round the other."""
    peak = peak_of(widened_again(logits), (axis,), logits.shape[axis])
    total = exp(widened_again(logits.detach()) - peak).sum(axis, keepdims=True)
    return peak, with_gradient(_LOG_TOTAL, log(total), [logits, peak], keeps_result=True)


def picked(scores: Tensor, positions: Tensor, axis: int) -> Tensor:
    """Each row's score at its position, or 0 where that is -1. The axis is kept, with length 1."""
    shape = views.with_length(scores.shape, axis, 1)
    found = apply(GATHER, [views.folded(x, axis) for x in (before_widening(scores), positions.reshape(shape))])
    unsaved = Tensor._of(blank(scores._node), scores._vertex)
    return with_gradient(_PICKED, found.reshape(shape).astype(scores.dtype), [unsaved, positions], axis)
