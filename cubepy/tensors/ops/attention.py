"""Attention, composed of other ops and as one primitive."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from cubepy.dsl.mathematics import exp, where
from cubepy.dsl.types import F16, F64, HostArray, widened
from cubepy.kernels import attention as kernels
from cubepy.kernels.attention.problem import HALF_MASKED, WIDE_MASKED, Scoring
from cubepy.kernels.layout import Shape
from cubepy.runtime.queue import Queue
from cubepy.runtime.sizes.symbols import always_equal, highest, proving
from cubepy.tensors.graph import Launching
from cubepy.tensors.ops import filling, reductions, views
from cubepy.tensors.ops.arithmetic import common_shape
from cubepy.tensors.ops.creation import flat_index
from cubepy.tensors.ops.joining import repeat
from cubepy.tensors.tensor import Tensor, apply


def _group(x: Tensor, query: Tensor) -> int:
    """How many of the query's heads share each of a key's or a value's, unless broadcasting sees to that."""
    if min(x.ndim, query.ndim) < 3 or highest(x.shape[-3]) < 2 or always_equal(x.shape[-3], query.shape[-3]):
        return 1
    return query.shape[-3] // x.shape[-3] if 1 < x.shape[-3] < query.shape[-3] else 1


def leading_axes(x: Tensor, query: Tensor) -> Shape:
    """Those of a key or a value, as if its heads were repeated for their groups."""
    return x.shape[:-2] if _group(x, query) == 1 else (*x.shape[:-3], query.shape[-3])


def repeated(x: Tensor, query: Tensor) -> Tensor:
    return x if (group := _group(x, query)) == 1 else repeat(x, group, axis=-3)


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


def _wide_mask(mask: Tensor) -> Tensor:
    wide = mask.astype(widened(mask.dtype))
    return where(wide == HALF_MASKED, WIDE_MASKED, wide) if mask.dtype is F16 else wide


def _masked(scores: Tensor, mask: Tensor) -> Tensor:
    return where(mask, scores, -math.inf) if mask.dtype.is_bool else scores + _wide_mask(mask).astype(scores.dtype)


def wide_weights(query: Tensor, key: Tensor, masks: Sequence[Tensor], scoring: Scoring) -> Tensor:
    """How much each query takes from each key. Scores have at least 32 bits, since those of halves overflow."""
    wide = widened(query.dtype)
    scores = query.astype(wide) @ repeated(key, query).astype(wide).mT * scoring.scale
    for mask in masks:
        scores = _masked(scores, mask)
    if scoring.is_causal:
        scores = _masked(scores, causal_mask(query._node.queue, query.shape[-2], key.shape[-2]))
    return _softmax_or_zeros(scores)


def _gradient(grad: Tensor, result: Tensor, query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> tuple[Any, ...]:
    """The weights are computed again, so they take memory for one layer at a time."""
    *masks, scoring = rest
    if scoring.is_cached:
        lasts = masks.pop()
        key, value = filling.filled(key, lasts), filling.filled(value, lasts)
        visible = filling.visible(lasts, query.shape[2] if scoring.is_causal else 1, key.shape[2])
        weights = wide_weights(query, key, [*masks, visible], Scoring(scoring.scale, False))
    else:
        weights = wide_weights(query, key, masks, scoring)
    of_weights = (grad @ repeated(value, query).mT).astype(weights.dtype)
    of_scores = weights * (of_weights - (weights * of_weights).sum(-1, keepdims=True))
    scaled = (of_scores * scoring.scale).astype(query.dtype)
    return (
        lambda: scaled @ repeated(key, query),
        lambda: _by_group(scaled.mT @ query, key),
        lambda: _by_group(weights.astype(value.dtype).mT @ grad, value),
        *(lambda mask=mask: views.sum_to(of_scores, mask.shape).astype(mask.dtype) for mask in masks),
        *[None] * scoring.is_cached,
    )


def _by_group(grad: Tensor, x: Tensor) -> Tensor:
    return grad if grad.shape == x.shape else grad.reshape(*x.shape[:2], -1, *x.shape[2:]).sum(2)


def _attend_in_numpy(query: HostArray, key: HostArray, value: HostArray, *rest: Any) -> HostArray:
    """For a cache. Without one, `cpu` composes attention of other ops."""
    *masks, lasts, scoring = rest
    (batch, heads, queries, _), wide = query.shape, np.promote_types(query.dtype, np.float32)
    out = np.zeros((batch, heads, queries, value.shape[3]), wide)
    for row, last in enumerate(np.broadcast_to(lasts, batch).tolist()):
        own_query, keys, values = query[row], key[row, :, : max(last + 1, 0)], value[row, :, : max(last + 1, 0)]
        length = keys.shape[1]
        scores = own_query.astype(wide).reshape(len(keys), -1, keys.shape[2]) @ keys.astype(wide, copy=False).mT
        scores = scores.reshape(heads, queries, length) * scoring.scale
        for mask in masks:
            part = np.broadcast_to(mask, (batch, heads, queries, key.shape[2]))[row, ..., :length]
            if part.dtype == np.float16:
                part = np.where(part == HALF_MASKED, WIDE_MASKED, part.astype(wide))
            scores = np.where(part, scores, -np.inf) if part.dtype == bool else scores + part.astype(wide)
        if scoring.is_causal:
            scores = np.where(np.tri(queries, length, length - queries, bool), scores, -np.inf)
        peak = scores.max(-1, keepdims=True, initial=-np.inf)
        weights = np.exp(scores - np.where(peak == -np.inf, 0, peak))
        weights /= np.maximum(weights.sum(-1, keepdims=True), 1e-30)
        grouped = weights.reshape(len(values), heads // len(values) * queries, length)
        out[row] = (grouped @ values.astype(wide, copy=False)).reshape(out.shape[1:])
    return out


ATTENTION = Launching(
    "attention",
    result=lambda query, key, value, *_: ((*query.shape[:3], value.shape[3]), query.dtype),
    numpy=_attend_in_numpy,
    gradient=_gradient,
    launch=kernels.attend,
    arrange=kernels.arrange,
)


def _one_mask(masks: Sequence[Tensor]) -> list[Tensor]:
    """The same as all of them."""
    if not masks:
        return []
    added, *others = sorted(masks, key=lambda mask: mask.dtype.is_bool)
    for mask in others:
        added = added & mask if added.dtype.is_bool else _masked(_wide_mask(added), mask)
    return [added]


def attend(query: Tensor, key: Tensor, value: Tensor, masks: Sequence[Tensor], scoring: Scoring) -> Tensor:
    """For floats of one dtype whose leading axes broadcast, and masks that broadcast to the scores.

    A key or a value may have fewer heads than the query, on axis -3, each of which serves a group.
    """
    leading = common_shape("attention", [leading_axes(x, query) for x in (query, key, value)])
    queue, is_empty = query._node.queue, not all(highest(x.size) for x in (query, key, value))
    is_empty = is_empty or (query.dtype is F16 and not key.shape[-2])  # the matrix units' kernel fetches keys ahead
    is_narrow = all(0 < x.shape[-1] <= kernels.MAX_FEATURES and x.shape[-1] % 4 == 0 for x in (key, value))
    is_fused = not queue.runs_numpy and is_narrow and not is_empty and query.dtype is not F64
    if (
        (is_fused or queue.runs_numpy)
        and not (is_empty or scoring.is_causal)
        and always_equal(query.shape[:-2], leading)
    ):
        with queue.lock, proving():
            cached = filling.as_cached(key, value, masks, (*query.shape[:-1], key.shape[-2]))
        if cached is not None:
            inputs = [query, cached.key, cached.value, *_one_mask(cached.masks), cached.lasts]
            return apply(ATTENTION, inputs, Scoring(scoring.scale, cached.is_causal, is_cached=True))
    if not is_fused:
        return wide_weights(query, key, masks, scoring).astype(query.dtype) @ repeated(value, query)
    batch, heads = math.prod(leading[:-1]), math.prod(leading[-1:])

    def as_heads(x: Tensor, group: int = 1) -> Tensor:
        last, own = (1, 1, *x.shape)[-2:], heads // group
        return views.broadcast_to(x, (*leading[:-1], own, *last)).reshape(batch, own, *last)

    # A mask is not broadcast any further than it must be, since the scores may be more than a tensor can have.
    joined = [as_heads(mask) if len(leading) > 2 else mask for mask in _one_mask(masks)]
    result = apply(ATTENTION, [*(as_heads(x, _group(x, query)) for x in (query, key, value)), *joined], scoring)
    return result if len(leading) == 2 else result.reshape(*leading, *result.shape[2:]).copy()
