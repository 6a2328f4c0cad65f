"""Attention as one primitive, and its gradients as three. None of them stores the scores."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from cubepy.backends.driver import fragments_of
from cubepy.dsl.mathematics import where
from cubepy.dsl.types import F16, F32, F64, U32, HostArray
from cubepy.kernels import attention as kernels
from cubepy.kernels.attention import gradients
from cubepy.kernels.attention.problem import HALF_MASKED, WIDE_MASKED, Scoring
from cubepy.kernels.heuristics.attention import FEW_QUERIES
from cubepy.kernels.layout import QUAD
from cubepy.runtime.queue import Queue
from cubepy.runtime.sizes.symbols import always_equal, highest, proving
from cubepy.tensors.autodiff.backward import recording
from cubepy.tensors.graph import Launching, MultiResult
from cubepy.tensors.jit.functionalization import live
from cubepy.tensors.ops import composed_attention as composed
from cubepy.tensors.ops import filling, randomness, views
from cubepy.tensors.ops.arithmetic import common_shape
from cubepy.tensors.ops.composed_attention import group_of, leading_axes
from cubepy.tensors.ops.creation import flat_index, zeros_like
from cubepy.tensors.ops.joining import concat
from cubepy.tensors.tensor import Tensor, apply, apply_multiple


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
    gradient=composed.gradient,
    launch=kernels.attend,
    arrange=kernels.arrange,
)


def _gradients(grads: dict[int, Tensor], results: list[Tensor], *inputs: Any) -> tuple[Any, ...]:
    (result, statistics), (*operands, scoring), grad = results, inputs, grads[0]
    if recording.get():  # the kernels' results have no gradients of their own
        return composed.gradient(grad, result, *inputs)
    # With tokens before heads, as the result is stored, this is one kernel.
    means = (grad.swapaxes(1, 2).astype(F32) * result.swapaxes(1, 2).astype(F32)).sum(-1).swapaxes(1, 2)
    given = [grad, concat([statistics, means[:, :, None]], 2), *operands]
    pair = functools.cache(lambda: apply_multiple(_OF_KEYS_AND_VALUES, given, scoring))

    def of_mask() -> Tensor:
        """What is added to all of a query's scores changes none of its weights."""
        is_flat = always_equal((1, *operands[3].shape)[-1], 1)
        return zeros_like(operands[3]) if is_flat else apply(_OF_MASK, given, scoring)

    parts = lambda: apply(_OF_QUERY, given, scoring), lambda: pair()[0], lambda: pair()[1], of_mask, None
    return parts[: len(operands)]


def _with_statistics(query: Any, *rest: Any) -> list[Any]:
    return [ATTENTION.result(query, *rest), ((*query.shape[:2], 2, query.shape[2]), F32)]


def _like(x: Any) -> tuple[Any, ...]:
    return x.shape, x.dtype


def _unrecorded(*_: Any) -> Any:
    raise AssertionError("a gradient that is recorded is composed of other ops")


_NAME = "attention_gradient"
_FOR_TRAINING = MultiResult(
    "attention", _with_statistics, None, _gradients, kernels.attend_with_statistics, kernels.arrange_with_statistics
)
# Their inputs are the result's gradient, three numbers for each query, and then attention's own.
_OF_QUERY = Launching(_NAME, lambda *x: _like(x[2]), None, _unrecorded, gradients.of_query, gradients.arrange_query)
_OF_MASK = Launching(_NAME, lambda *x: _like(x[5]), None, _unrecorded, gradients.of_mask, gradients.arrange_mask)
_OF_KEYS_AND_VALUES = MultiResult(
    _NAME,
    lambda *x: [_like(x[3]), _like(x[4])],
    None,
    _unrecorded,
    gradients.of_keys_and_values,
    gradients.arrange_keys,
)


def _seeds(queue: Queue) -> Tensor:
    """The draw that `dropout` would take, in one buffer."""
    place, (low, high, draw) = flat_index(queue, (3,)), live(queue, U32, 3, randomness.generator.draw, (3,))
    seeds: Tensor = where(place == 0, low, where(place == 1, high, draw))
    return seeds


def _one_mask(masks: Sequence[Tensor]) -> list[Tensor]:
    """The same as all of them."""
    if not masks:
        return []
    added, *others = sorted(masks, key=lambda mask: mask.dtype.is_bool)
    for mask in others:
        added = added & mask if added.dtype.is_bool else composed.masked(composed.wide_mask(added), mask)
    return [added]


def attend(query: Tensor, key: Tensor, value: Tensor, masks: Sequence[Tensor], scoring: Scoring) -> Tensor:
    """For floats of one dtype whose leading axes broadcast, and masks that broadcast to the scores.

    A key or a value may have fewer heads than the query, on axis -3, each of which serves a group.
    """
    leading = common_shape("attention", [leading_axes(x, query) for x in (query, key, value)])
    queue, is_empty = query._node.queue, not all(highest(x.size) for x in (query, key, value))
    may_use_fragments = query.dtype is F16 or bool(fragments_of(queue.limits, query.dtype))
    is_empty = is_empty or (may_use_fragments and not key.shape[-2])  # their kernel fetches keys ahead
    is_few = highest(query.shape[-2]) <= FEW_QUERIES
    is_narrow = all(0 < x.shape[-1] <= kernels.MAX_FEATURES for x in (key, value))
    is_narrow = is_narrow and not (is_few and (scoring.dropout or any(x.shape[-1] % QUAD for x in (key, value))))
    is_fused = not queue.runs_numpy and is_narrow and not is_empty and query.dtype is not F64
    seeds = [_seeds(queue)] if scoring.dropout else []
    if (
        (is_fused or queue.runs_numpy)
        and not (is_empty or scoring.is_causal or seeds)
        and always_equal(query.shape[:-2], leading)
    ):
        with queue.lock, proving():
            cached = filling.as_cached(key, value, masks, (*query.shape[:-1], key.shape[-2]))
        if cached is not None:
            inputs = [query, cached.key, cached.value, *_one_mask(cached.masks), cached.lasts]
            return apply(ATTENTION, inputs, Scoring(scoring.scale, cached.is_causal, is_cached=True))
    if not is_fused:
        spread = views.broadcast_to(query, (*leading, *query.shape[-2:])) if seeds else query  # as the kernels draw
        weights = composed.dropped(composed.wide_weights(spread, key, masks, scoring), seeds, scoring)
        return weights.astype(query.dtype) @ composed.repeated(value, query)
    batch, heads = math.prod(leading[:-1]), math.prod(leading[-1:])

    def as_heads(x: Tensor, group: int = 1) -> Tensor:
        last, own = (1, 1, *x.shape)[-2:], heads // group
        return views.broadcast_to(x, (*leading[:-1], own, *last)).reshape(batch, own, *last)

    # A mask is not broadcast any further than it must be, since the scores may be more than a tensor can have.
    joined = [as_heads(mask) if len(leading) > 2 else mask for mask in _one_mask(masks)]
    inputs = [*(as_heads(x, group_of(x, query)) for x in (query, key, value)), *joined, *seeds]
    is_tracked = recording.get() and any(x.requires_grad for x in inputs)
    if is_tracked and not is_few and gradients.have_buffers(queue.limits, len(inputs)):
        result = apply_multiple(_FOR_TRAINING, inputs, scoring)[0]
    else:
        result = apply(ATTENTION, inputs, scoring)
    return result if len(leading) == 2 else result.reshape(*leading, *result.shape[2:]).copy()
