"""The attention of encoders, and of decoders whose heads each have their own keys."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from cubepy.dsl.mathematics import where
from cubepy.errors import ShapeError, UnsupportedOnnxError
from cubepy.importers.onnx.contrib import contrib
from cubepy.importers.onnx.ops.attention import in_heads, joined_heads, with_past
from cubepy.importers.onnx.ops.contrib.quantization import integer_matmul_to_float
from cubepy.importers.onnx.ops.elementwise import wide
from cubepy.importers.onnx.ops.indexing import iota
from cubepy.importers.onnx.ops.linear import wide_matmul
from cubepy.nn.layers import attention as layers
from cubepy.runtime.sizes.symbols import always_equal
from cubepy.tensors import Tensor
from cubepy.tensors.ops import joining, views

_FILTER = -10000.0
_UNBUILT = {"do_rotary": (0,), "past_present_share_buffer": (0,)}


def _is_kept(mask: Tensor, batch: int, keys: int) -> Tensor:
    """From each sequence's end, or its end and then its start, or from a 1 for each key that is seen."""
    if mask.ndim in (2, 3):
        return (mask > 0)[:, None] if mask.ndim == 3 else (mask > 0)[:, None, None]
    if mask.ndim != 1 or mask.size not in (batch, 2 * batch):
        raise UnsupportedOnnxError(f"a mask of shape {mask.shape} is not supported for a batch of {batch}")
    ends, *starts = (mask[k * batch : (k + 1) * batch].reshape(batch, 1, 1, 1) for k in range(mask.size // batch))
    return (iota(keys) < ends) & (iota(keys) >= starts[0]) if starts else iota(keys) < ends


def _attended(
    heads: Sequence[Tensor],
    mask: Tensor | None,
    bias: Tensor | None,
    pasts: Sequence[Tensor | None],
    *,
    scale: float = 0.0,
    unidirectional: int = 0,
    mask_filter_value: float = _FILTER,
) -> tuple[Tensor, Tensor, Tensor]:
    """The result, and all the keys and values."""
    query, (key, value, first) = heads[0], with_past(heads[1], heads[2], pasts[0], pasts[1])
    (batch, count, queries, _), keys = query.shape, key.shape[2]
    masks = [] if bias is None else [wide(bias)]
    if mask is not None:
        masks.append(where(_is_kept(mask, batch, keys), 0.0, mask_filter_value))
    for each in masks:
        views.broadcast_to(each, (batch, count, queries, keys))  # which raises if it does not fit
    is_causal = bool(unidirectional) and (always_equal(heads[1].shape[2], queries) or queries > 1)
    if is_causal and heads[1].shape[2] != queries:  # ONNX Runtime lets only the last query see the further keys
        raise UnsupportedOnnxError("`unidirectional` is not supported between sequences of different lengths")
    if is_causal and pasts[0] is not None:
        masks, is_causal = [*masks, iota(keys) <= iota(queries, 1) + first], False
    y, _ = layers.attention(
        query, key.astype(query.dtype), value.astype(query.dtype), masks, is_causal, 0, scale=scale or None
    )
    return joined_heads(y), key, value


def _self_attention(
    projected: Tensor,
    mask: Tensor | None,
    past: Tensor | None,
    bias: Tensor | None,
    sizes: Sequence[int],
    num_heads: int,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    sizes = sizes or [projected.shape[-1] // 3] * 3
    if len(sizes) != 3 or sum(sizes) != projected.shape[-1] or sizes[0] != sizes[1]:
        raise ShapeError(f"{projected.shape[-1]} features are not queries, keys and values of the sizes {sizes}")
    heads = [in_heads(projected[..., sum(sizes[:k]) : sum(sizes[: k + 1])], num_heads) for k in range(3)]
    y, key, value = _attended(heads, mask, bias, (None, None) if past is None else (past[0], past[1]), **options)
    return y, joining.stack([key, value]) if key.shape == value.shape else None


@contrib("Attention", outputs=2, only={**_UNBUILT, "rotary_embedding_dim": (0,)}, unread=("past_sequence_length",))
def attention(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    past: Tensor | None = None,
    attention_bias: Tensor | None = None,
    past_sequence_length: None = None,
    *,
    num_heads: int,
    qkv_hidden_sizes: Sequence[int] = (),
    scale: float = 0.0,
    unidirectional: int = 0,
    mask_filter_value: float = _FILTER,
) -> Any:
    projected = (wide_matmul(x, weights) if bias is None else wide_matmul(x, weights) + bias).astype(x.dtype)
    options = {"scale": scale, "unidirectional": unidirectional, "mask_filter_value": mask_filter_value}
    return _self_attention(projected, mask, past, attention_bias, qkv_hidden_sizes, num_heads, **options)


@contrib("QAttention", typed_like=2, outputs=2, only=_UNBUILT)
def quantized_attention(
    x: Tensor,
    weights: Tensor,
    bias: Tensor,
    x_scale: Tensor,
    weight_scale: Tensor,
    mask: Tensor | None = None,
    x_zero: Tensor | None = None,
    weight_zero: Tensor | None = None,
    past: Tensor | None = None,
    *,
    num_heads: int,
    scale: float = 0.0,
    unidirectional: int = 0,
    mask_filter_value: float = _FILTER,
) -> Any:
    projected = integer_matmul_to_float(x, weights, x_scale, weight_scale, x_zero, weight_zero, bias)
    options = {"scale": scale, "unidirectional": unidirectional, "mask_filter_value": mask_filter_value}
    return _self_attention(projected, mask, past, None, (), num_heads, **options)


@contrib("MultiHeadAttention", outputs=3, unread=("past_sequence_length", "cache_indirection"))
def multi_head_attention(
    query: Tensor,
    key: Tensor | None = None,
    value: Tensor | None = None,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    attention_bias: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    past_sequence_length: None = None,
    cache_indirection: None = None,
    *,
    num_heads: int,
    scale: float = 0.0,
    unidirectional: int = 0,
    mask_filter_value: float = _FILTER,
) -> Any:
    parts = []
    for given in (each for each in (query, key, value) if each is not None):  # five axes hold several of the three
        width = math.prod(given.shape[2::2])
        parts += (
            [given]
            if given.ndim < 5
            else [given[:, :, :, k].reshape(*given.shape[:2], width) for k in range(given.shape[3])]
        )
    if len(parts) != 3:
        raise ShapeError("it needs a query, a key and a value, apart or packed along the fourth of five axes")
    width = parts[0].shape[-1]
    for k, part in enumerate(parts):
        if bias is not None and part.ndim == 3:  # keys and values that are already in heads have had theirs
            parts[k] = (part + bias[k * width : k * width + part.shape[-1]]).astype(part.dtype)
    heads = [in_heads(part, num_heads) for part in parts]
    options: Any = {"scale": scale, "unidirectional": unidirectional, "mask_filter_value": mask_filter_value}
    return _attended(heads, mask, attention_bias, (past_key, past_value), **options)
