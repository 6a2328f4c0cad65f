"""Attention, over `(batch, heads, length, features)`."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

from cubepy.dsl.mathematics import tanh, where
from cubepy.dsl.types import F32
from cubepy.errors import OnnxError, ShapeError
from cubepy.importers.onnx.ops.elementwise import wide
from cubepy.importers.onnx.ops.indexing import iota
from cubepy.importers.onnx.registry import Call, op
from cubepy.nn.layers.attention import for_each_head, scaled_dot_product_attention
from cubepy.runtime.sizes.symbols import highest, maximum
from cubepy.tensors import Tensor
from cubepy.tensors.ops import gathering, joining, statistics
from cubepy.tensors.ops.arithmetic import promoted


def in_heads(x: Tensor, heads: int) -> Tensor:
    if x.ndim == 4:
        return x
    if x.ndim != 3 or heads < 1 or x.shape[2] % heads:
        raise ShapeError(f"shape {x.shape} cannot be split into {heads} heads")
    return x.reshape(*x.shape[:2], heads, x.shape[2] // heads).swapaxes(1, 2)


def joined_heads(y: Tensor) -> Tensor:
    batch, heads, length, features = y.shape
    return y.swapaxes(1, 2).reshape(batch, length, heads * features)


def with_past(
    key: Tensor, value: Tensor, past_key: Tensor | None, past_value: Tensor | None
) -> tuple[Tensor, Tensor, int]:
    """All the keys and values, and the first query's place among them."""
    if (past_key is None) != (past_value is None):
        raise OnnxError("it needs both `past_key` and `past_value`, or neither")
    if past_key is None or past_value is None:
        return key, value, 0
    return joining.concat([past_key, key], 2), joining.concat([past_value, value], 2), past_key.shape[2]


def _scores(query: Tensor, key: Tensor, scale: float | None) -> Tensor:
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    return wide(query) @ wide(for_each_head("key", key, query)).mT * scale


def merged(mask: Tensor | None, limits: list[Tensor], keys: int) -> Tensor | None:
    """One mask: bools that are true where a query may see a key, or floats to add to the scores."""
    if mask is not None:
        mask = mask.astype(F32) if mask.dtype.is_integer else mask
        if highest(missing := maximum(keys - mask.shape[-1], 0)):
            widths = [(0, 0)] * (mask.ndim - 1) + [(0, missing)]
            mask = joining.pad(mask, widths, constant_values=False if mask.dtype.is_bool else -math.inf)
    if not limits:
        return mask
    allowed = functools.reduce(operator.and_, limits)
    return allowed if mask is None else mask & allowed if mask.dtype.is_bool else where(allowed, mask, -math.inf)


def _stages(query: Tensor, key: Tensor, mask: Tensor | None, scale: float | None, softcap: float) -> list[Tensor]:
    """The scores as they are, capped and masked, and the weights."""
    raw = _scores(query, key, scale)
    masked = capped = tanh(raw / softcap) * softcap if softcap > 0 else raw
    if mask is not None:
        masked = where(mask, capped, -math.inf) if mask.dtype.is_bool else capped + mask
    is_all_masked = (masked == -math.inf).all(-1, keepdims=True)
    return [raw, capped, masked, where(is_all_masked, 0, statistics.softmax(where(is_all_masked, 0, masked)))]


def attended(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, is_causal: bool, scale: float | None, softcap: float
) -> Tensor:
    """In the fused kernels, unless the scores are capped."""
    key, value = key.astype(query.dtype), value.astype(query.dtype)
    if softcap <= 0:
        is_grouped = key.shape[1] != query.shape[1]
        return scaled_dot_product_attention(query, key, value, mask, 0, is_causal, scale=scale, enable_gqa=is_grouped)
    mask = merged(mask, [iota(key.shape[2]) <= iota(query.shape[2], 1)] * is_causal, key.shape[2])
    weights = _stages(query, key, mask, scale, softcap)[-1]
    return (weights @ wide(for_each_head("value", value, query))).astype(query.dtype)


@op("Attention")
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    key_counts: Tensor | None = None,
    *,
    is_causal: int,
    softcap: float,
    qk_matmul_output_mode: int,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    scale: float | None = None,
    softmax_precision: int = 0,
    left_window_size: int = -1,
    right_window_size: int = -1,
    call: Call,
) -> tuple[Tensor | None, ...]:
    is_packed, query = query.ndim == 3, in_heads(query, q_num_heads)
    first: Any
    key, value, first = with_past(in_heads(key, kv_num_heads), in_heads(value, kv_num_heads), past_key, past_value)
    query, key = promoted("Attention", (query, key))  # where the model casts one of its halves to float
    queries, keys, limits = query.shape[2], key.shape[2], []
    if key_counts is not None:
        counts = gathering.saturated(key_counts).reshape(-1, 1, 1, 1)
        first, limits = counts - queries, [iota(keys) < counts]
    behind = iota(queries, 1) + first - iota(keys)
    limits += [behind <= left_window_size] * (left_window_size >= 0)
    limits += [-behind <= right_window_size] * (right_window_size >= 0)
    only_causal = bool(is_causal) and not call.wants(3) and mask is None and not limits and not highest(first)
    mask = merged(mask, limits + [behind >= 0] * (is_causal and not only_causal), keys)
    y = attended(query, key, value, mask, only_causal, scale, softcap)
    stage = _stages(query, key, mask, scale, softcap)[qk_matmul_output_mode].astype(y.dtype) if call.wants(3) else None
    return joined_heads(y) if is_packed else y, key, value, stage


@op("ai.onnx.preview.FlexAttention", folds=False)
def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    scale: float | None = None,
    softmax_precision: int = 0,
    score_mod: Callable[[Tensor], list[Any]] | None = None,
    prob_mod: Callable[[Tensor], list[Any]] | None = None,
    call: Call,
) -> Tensor:
    scores = _scores(query, key, scale)
    scores = scores.astype(call.place.dtype(softmax_precision)) if softmax_precision else scores
    weights = statistics.softmax(call.place.tensor(score_mod(scores)[0]) if score_mod else scores)
    weights = call.place.tensor(prob_mod(weights)[0]) if prob_mod else weights
    return (weights @ for_each_head("value", value, query).astype(weights.dtype)).astype(query.dtype)
