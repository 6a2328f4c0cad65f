"""The attention of language models: rotary positions, and groups of heads that share a cache."""

from __future__ import annotations

import math
from typing import Any

from cubepy.dsl.annotations import Const
from cubepy.dsl.mathematics import where
from cubepy.errors import OnnxError, ShapeError
from cubepy.importers.onnx.contrib import contrib
from cubepy.importers.onnx.ops.attention import attended, in_heads, joined_heads, merged
from cubepy.importers.onnx.ops.elementwise import wide
from cubepy.importers.onnx.ops.indexing import iota
from cubepy.importers.onnx.registry import scalar
from cubepy.nn.layers.positions import rotated
from cubepy.runtime.sizes.symbols import always_equal, maximum, minimum
from cubepy.tensors import Tensor
from cubepy.tensors.ops import composite, creation, gathering, joining, views


def _turns(positions: Tensor, cosines: Tensor, sines: Tensor) -> list[Tensor]:
    """For `(batch, length)`, as `(batch, 1, length, pairs)`."""
    rows = gathering.as_positions(cosines._node.queue, positions, cosines.shape[0], "position", lowest=0)
    return [wide(gathering.rows_at(table, rows, 0))[:, None] for table in (cosines, sines)]


def _counted_from(start: Tensor, length: int) -> Tensor:
    return gathering.saturated(start).reshape(start.size)[:1, None] + iota(length)


@contrib("RotaryEmbedding", like="RotaryEmbedding", only={"scale": (1.0,), "is_packed_batching": (0,)})
def rotary_embedding(
    x: Tensor,
    positions: Tensor,
    cosines: Tensor,
    sines: Tensor,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Tensor:
    heads = in_heads(x, num_heads or x.shape[-1] // (2 * cosines.shape[1]))
    pairs = (rotary_embedding_dim or heads.shape[3]) // 2
    if pairs > cosines.shape[1] or 2 * pairs > heads.shape[3]:
        raise ShapeError(f"it cannot turn {pairs} pairs of heads {heads.shape} by tables of shape {cosines.shape}")
    positions = positions if positions.ndim == 2 else _counted_from(positions.reshape(1), heads.shape[2])
    cosine, sine = (each[..., :pairs] for each in _turns(positions, cosines, sines))
    y = rotated(heads, cosine, sine, bool(interleaved))
    return y if x.ndim == 4 else joined_heads(y)


def _extended(past: Tensor, new: Tensor, first: Tensor, length: int) -> Any:
    """A cache of `length`: each sequence's `first` old tokens, then its new ones, then zeros."""
    old = joining.pad(past.astype(new.dtype), [(0, 0), (0, 0), (0, length - past.shape[2]), (0, 0)])
    place, count = iota(length, 1) - first, new.shape[2]
    moved = new if always_equal(count, 1) else gathering.take_along_axis(new, composite.clip(place, 0, count - 1), 2)
    return where(place < 0, old, where(place < count, moved, 0))


def _one_more(x: Tensor) -> Tensor:
    return joining.pad(x, [(0, 0), (0, 0), (0, 1), (0, 0)])


def _with_sink(mask: Tensor, sinks: Tensor, shape: tuple[int, ...]) -> Tensor:
    """The mask for one more key, whose value is zeros and whose score is its head's sink."""
    added = where(mask, 0.0, -math.inf) if mask.dtype.is_bool else mask
    last = views.broadcast_to(wide(sinks).reshape(sinks.size, 1, 1), (*shape[:3], 1))
    return joining.concat([views.broadcast_to(added, shape), last], 3)


@contrib(
    "GroupQueryAttention",
    outputs=3,
    only={
        **dict.fromkeys(("sliding_window_cache", "qk_output", "kv_cache_bit_width"), (0,)),
        **dict.fromkeys(("k_quant_type", "v_quant_type"), ("NONE",)),
    },
    unread=("k_scale", "v_scale", "q_norm_weight", "k_norm_weight", "query_seqlens"),
)
def grouped_attention(
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    past_key: Tensor | None,
    past_value: Tensor | None,
    seqlens_k: Tensor,
    total_sequence_length: Const[Any],
    cosines: Tensor | None = None,
    sines: Tensor | None = None,
    position_ids: Tensor | None = None,
    attention_bias: Tensor | None = None,
    head_sink: Tensor | None = None,
    k_scale: None = None,
    v_scale: None = None,
    q_norm_weight: None = None,
    k_norm_weight: None = None,
    query_seqlens: None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    causal: int = 1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    local_window_size: int = -1,
    scale: float = 0.0,
    softcap: float = 0.0,
    smooth_softmax: int = 0,
    qk_norm_epsilon: float = 0.0,
) -> tuple[Tensor, ...]:
    """`seqlens_k` has the place of each sequence's last token. A first prompt may be padded on the right."""
    if key is None or value is None:
        heads, ends = in_heads(query, num_heads + 2 * kv_num_heads), num_heads + kv_num_heads
        query, key, value = heads[:, :num_heads], heads[:, num_heads:ends], heads[:, ends:]
    query, key, value = in_heads(query, num_heads), in_heads(key, kv_num_heads), in_heads(value, kv_num_heads)
    (batch, _, count, _), total = query.shape, scalar(total_sequence_length)
    room = 0 if past_key is None else past_key.shape[2]
    if key.shape[2] != count or not count <= total:
        raise ShapeError(f"{count} queries need as many new keys, within the total of {total}, and got {key.shape[2]}")
    is_prompt, length = total == count, maximum(total, room)
    lowest, highest = (0, count) if is_prompt else (count - 1, minimum(total, room + count))
    last = gathering.as_positions(query._node.queue, seqlens_k, highest, "seqlens_k", lowest).reshape(batch, 1, 1, 1)
    first = creation.zeros_like(last) if is_prompt else last + 1 - count
    if do_rotary:
        if cosines is None or sines is None:
            raise OnnxError("`do_rotary` needs the inputs `cos_cache` and `sin_cache`")
        positions = first.reshape(batch, 1) + iota(count)
        if position_ids is not None:
            positions = _counted_from(position_ids, count) if is_prompt else position_ids[:, :count]
        cosine, sine = _turns(positions, cosines, sines)
        query, key = (rotated(each, cosine, sine, bool(rotary_interleaved)) for each in (query, key))
    caches = key, value
    if past_key is not None and past_value is not None and not always_equal(length, count):
        caches = _extended(past_key, key, first, length), _extended(past_value, value, first, length)
    elif not is_prompt:
        raise ShapeError(f"a total of {total} tokens, of which {count} are new, needs `past_key` and `past_value`")
    key, value = (key, value) if is_prompt else (each[:, :, :total] for each in caches)

    has_sink = head_sink is not None or smooth_softmax == 1
    is_causal = bool(causal) and is_prompt and not has_sink
    behind, limits = first + iota(count, 1) - iota(total), [iota(total) <= last]
    limits += [behind >= 0] * (bool(causal) and not is_causal) + [behind < local_window_size] * (local_window_size >= 0)
    mask: Any = merged(None if attention_bias is None else wide(attention_bias[..., :total]), limits, total)
    if has_sink:
        sinks = creation.zeros(1) if head_sink is None else head_sink
        mask, key, value = _with_sink(mask, sinks, (*query.shape[:3], total)), _one_more(key), _one_more(value)
    return joined_heads(attended(query, key, value, mask, is_causal, scale or None, softcap)), *caches
