"""Attention, composed of other ops and as one primitive."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from cubepy.backends.driver import Limits
from cubepy.dsl.mathematics import exp, where
from cubepy.dsl.types import F16, F64, widened
from cubepy.kernels import attention as kernels
from cubepy.kernels.attention.problem import HALF_MASKED, WIDE_MASKED, Scoring
from cubepy.runtime.queue import Queue
from cubepy.runtime.sizes.symbols import highest
from cubepy.tensors.graph import Launching
from cubepy.tensors.ops import views
from cubepy.tensors.ops.arithmetic import common_shape
from cubepy.tensors.ops.creation import flat_index
from cubepy.tensors.ops.operators import PRIMITIVES
from cubepy.tensors.schedule.fusion import RESERVED_BUFFERS
from cubepy.tensors.schedule.lowering import Input
from cubepy.tensors.tensor import Tensor, apply

_WHERE, _ = PRIMITIVES["where"]
_BUFFERS_WITH_A_PATCH = 9 + RESERVED_BUFFERS  # seven operands, the result and partial sums


def causal_mask(queue: Queue, queries: int, keys: int) -> Tensor:
    """True where query `i` may see key `j`, which is for `j <= i`."""
    return flat_index(queue, (keys,)) <= flat_index(queue, (queries, 1))


def _softmax_or_zeros(scores: Tensor) -> Tensor:
    """A row that is all masked gives zeros. The NaN of a plain softmax would spread to every gradient."""
    if not scores.shape[-1]:
        return scores
    peak = scores.detach().max(-1, keepdims=True)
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
    scores = query.astype(wide) @ key.astype(wide).mT * scoring.scale
    for mask in masks:
        scores = _masked(scores, mask)
    if scoring.is_causal:
        scores = _masked(scores, causal_mask(query._node.queue, query.shape[-2], key.shape[-2]))
    return _softmax_or_zeros(scores)


def _gradient(grad: Tensor, result: Tensor, query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> tuple[Any, ...]:
    """The weights are computed again, so they take memory for one layer at a time."""
    *masks, scoring = rest
    weights = wide_weights(query, key, masks, scoring)
    of_weights = (grad @ value.mT).astype(weights.dtype)
    of_scores = weights * (of_weights - (weights * of_weights).sum(-1, keepdims=True))
    scaled = (of_scores * scoring.scale).astype(query.dtype)
    return (
        lambda: scaled @ key,
        lambda: scaled.mT @ query,
        lambda: weights.astype(value.dtype).mT @ grad,
        *(lambda mask=mask: views.sum_to(of_scores, mask.shape).astype(mask.dtype) for mask in masks),
    )


def _with_new_token(inputs: list[Input], limits: Limits) -> list[Input]:
    """A cache that takes a token gives `where(flags, new, old)`. Attention reads those, so as not to wait."""
    query, key, value, *masks = inputs
    if highest(query.layout.shape[2]) > kernels.decode.MAX_QUERIES or limits.max_buffers < _BUFFERS_WITH_A_PATCH:
        return inputs
    keys, values = (x.operands() if x.op.primitive is _WHERE else None for x in (key, value))
    if keys is None or values is None:
        return inputs
    (flags, new_key, old_keys), (value_flags, new_value, old_values) = keys, values
    is_one_flag = flags.op is value_flags.op and flags.layout[1:] == value_flags.layout[1:]
    is_one_token = all(x.layout.strides[2] == 0 and x.layout.longest_run(3) > 1 for x in (new_key, new_value))
    if is_one_flag and flags.layout.strides[3] == 0 and is_one_token:
        return [query, old_keys, old_values, *masks, flags, new_key, new_value]
    return inputs


ATTENTION = Launching(
    "attention",
    result=lambda query, key, value, *_: ((*query.shape[:3], value.shape[3]), query.dtype),
    numpy=None,
    gradient=_gradient,
    launch=kernels.attend,
    arrange=kernels.arrange,
    absorb=_with_new_token,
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
    """For floats of one dtype whose leading axes broadcast, and masks that broadcast to the scores."""
    leading = common_shape("attention", [x.shape[:-2] for x in (query, key, value)])
    is_narrow = all(0 < x.shape[-1] <= kernels.MAX_FEATURES and x.shape[-1] % 4 == 0 for x in (key, value))
    is_fused = is_narrow and query.size and key.size and value.size and query.dtype is not F64
    if not is_fused or query._node.queue.runs_numpy:
        return wide_weights(query, key, masks, scoring).astype(query.dtype) @ value
    batch_and_heads = math.prod(leading[:-1]), math.prod(leading[-1:])

    def as_heads(x: Tensor) -> Tensor:
        last = (1, 1, *x.shape)[-2:]
        return views.broadcast_to(x, (*leading, *last)).reshape(*batch_and_heads, *last)

    # A mask is not broadcast any further than it must be, since the scores may be more than a tensor can have.
    joined = [as_heads(mask) if len(leading) > 2 else mask for mask in _one_mask(masks)]
    result = apply(ATTENTION, [*map(as_heads, (query, key, value)), *joined], scoring)
    return result if len(leading) == 2 else result.reshape(*leading, *result.shape[2:]).copy()
