"""Attention and its gradient, composed of other ops. These store the scores."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from cubepy.dsl.mathematics import exp, where
from cubepy.dsl.types import F16, widened
from cubepy.kernels.attention.problem import HALF_MASKED, WIDE_MASKED, Scoring
from cubepy.kernels.layout import Shape
from cubepy.runtime.queue import Queue
from cubepy.runtime.sizes.symbols import always_equal, highest
from cubepy.tensors.ops import filling, randomness, reductions, views
from cubepy.tensors.ops.creation import flat_index
from cubepy.tensors.ops.joining import repeat
from cubepy.tensors.tensor import Tensor, apply


def group_of(x: Tensor, query: Tensor) -> int:
    """How many of the query's heads share each of a key's or a value's, unless broadcasting sees to that."""
    if min(x.ndim, query.ndim) < 3 or highest(x.shape[-3]) < 2 or always_equal(x.shape[-3], query.shape[-3]):
        return 1
    return query.shape[-3] // x.shape[-3] if 1 < x.shape[-3] < query.shape[-3] else 1


def leading_axes(x: Tensor, query: Tensor) -> Shape:
    """Those of a key or a value, as if its heads were repeated for their groups."""
    return x.shape[:-2] if group_of(x, query) == 1 else (*x.shape[:-3], query.shape[-3])


def repeated(x: Tensor, query: Tensor) -> Tensor:
    return x if (group := group_of(x, query)) == 1 else repeat(x, group, axis=-3)


def causal_mask(queue: Queue, queries: int, keys: int) -> Tensor:
    """True where query `i` may see key `j`, which is for `j <= i`."""
    return flat_index(queue, (keys,)) <= flat_index(queue, (queries, 1))


def _softmax_or_zeros(scores: Tensor) -> Tensor:
    """A row that is all masked gives zeros. The NaN of a plain softmax would spread to every gradient."""
    if not highest(scores.shape[-1]):
        return scores
    peak = reductions.extreme_or_neutral(reductions.MAX, scores.detach(), (scores.ndim - 1,), True)
    weights: Tensor = exp(scores - where(peak == -math.inf, 0, peak))
    total = weights.sum(-1, keepdims=True)
    return weights / (total + (total == 0).astype(total.dtype))


def wide_mask(mask: Tensor) -> Tensor:
    wide = mask.astype(widened(mask.dtype))
    return where(wide == HALF_MASKED, WIDE_MASKED, wide) if mask.dtype is F16 else wide


def masked(scores: Tensor, mask: Tensor) -> Tensor:
    return where(mask, scores, -math.inf) if mask.dtype.is_bool else scores + wide_mask(mask).astype(scores.dtype)


def wide_weights(query: Tensor, key: Tensor, masks: Sequence[Tensor], scoring: Scoring) -> Tensor:
    """How much each query takes from each key. Scores have at least 32 bits, since those of halves overflow."""
    wide = widened(query.dtype)
    scores = query.astype(wide) @ repeated(key, query).astype(wide).mT * scoring.scale
    for mask in masks:
        scores = masked(scores, mask)
    if scoring.is_causal:
        scores = masked(scores, causal_mask(query._node.queue, query.shape[-2], key.shape[-2]))
    return _softmax_or_zeros(scores)


def dropped(weights: Tensor, seeds: Sequence[Tensor], scoring: Scoring) -> Tensor:
    """As `dropout` leaves them with that draw, if there is one."""
    for draw in seeds:
        words = (views.broadcast_to(draw[n], weights.shape) for n in range(3))
        bits = apply(randomness.FIRST_WORD, [flat_index(weights._node.queue, weights.shape), *words])
        weights = where(randomness.unit_interval(bits) >= scoring.dropout, weights * scoring.scale_of_kept, 0)
    return weights


def gradient(grad: Tensor, result: Tensor, query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> tuple[Any, ...]:
    """The weights are computed again, so they take memory for one layer at a time."""
    *masks, scoring = rest
    seeds = [masks.pop()] if scoring.dropout else []
    if scoring.is_cached:
        lasts = masks.pop()
        key, value = filling.filled(key, lasts), filling.filled(value, lasts)
        visible = filling.visible(lasts, query.shape[2] if scoring.is_causal else 1, key.shape[2])
        weights = wide_weights(query, key, [*masks, visible], Scoring(scoring.scale, False))
    else:
        weights = wide_weights(query, key, masks, scoring)
    of_weights = dropped((grad @ repeated(value, query).mT).astype(weights.dtype), seeds, scoring)
    of_scores = weights * (of_weights - (weights * of_weights).sum(-1, keepdims=True))
    scaled = (of_scores * scoring.scale).astype(query.dtype)
    return (
        lambda: scaled @ repeated(key, query),
        lambda: _by_group(scaled.mT @ query, key),
        lambda: _by_group(dropped(weights, seeds, scoring).astype(value.dtype).mT @ grad, value),
        *(lambda mask=mask: views.sum_to(of_scores, mask.shape).astype(mask.dtype) for mask in masks),
        *[None] * (scoring.is_cached + len(seeds)),
    )


def _by_group(grad: Tensor, x: Tensor) -> Tensor:
    return grad if grad.shape == x.shape else grad.reshape(*x.shape[:2], -1, *x.shape[2:]).sum(2)
