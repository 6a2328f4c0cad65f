"""Decompositions of the two ops that `torch.nn`'s transformer layers become for inference, under dynamo alone."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch.nn import functional as F


def _attention(
    query: Any,
    key: Any,
    value: Any,
    width: int,
    heads: int,
    weight: Any,
    bias: Any,
    out_weight: Any,
    out_bias: Any,
    mask: Any = None,
    need_weights: bool = True,
    average: bool = True,
    mask_type: int | None = None,
) -> tuple[Any, Any]:
    if query is key is value:
        parts = F.linear(query, weight, bias).chunk(3, -1)
    else:
        parts = map(F.linear, (query, key, value), weight.chunk(3), bias.chunk(3))
    q, k, v = (x.unflatten(-1, (heads, -1)).transpose(1, 2) for x in parts)
    if mask is not None:  # whatever is not zero is hidden. Type 1 is by batch and key.
        hidden = mask[:, None, None] != 0 if mask_type == 1 else mask != 0
        mask = q.new_zeros(hidden.shape).masked_fill(hidden, -math.inf)
    if need_weights:
        shares = (q @ k.mT * (width // heads) ** -0.5 + (0 if mask is None else mask)).softmax(-1)
        mixed, shares = shares @ v, shares.mean(1) if average else shares
    else:
        mixed, shares = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, attn_mask=mask)[0], None
    result = F.linear(mixed.transpose(1, 2).flatten(2), out_weight, out_bias)
    return result, query.new_empty(0) if shares is None else shares


def _encoder_layer(x: Any, width: int, heads: int, *rest: Any) -> Any:
    projections, (is_gelu, is_norm_first, eps), weights = rest[:4], rest[4:7], rest[7:15]
    mask, mask_type = (*rest[15:], None, None)[:2]

    def attend(x: Any) -> Any:
        return _attention(x, x, x, width, heads, *projections, mask, False, True, mask_type)[0]  # type: ignore[call-arg]

    def feed(x: Any) -> Any:
        return F.linear((F.gelu if is_gelu else F.relu)(F.linear(x, *weights[4:6])), *weights[6:])

    for block, norm in ((attend, weights[:2]), (feed, weights[2:4])):
        if is_norm_first:
            x = x + block(F.layer_norm(x, [width], *norm, eps))
        else:
            x = F.layer_norm(x + block(x), [width], *norm, eps)
    return x


DECOMPOSITIONS = {
    torch.ops.aten._native_multi_head_attention.default: _attention,
    torch.ops.aten._transformer_encoder_layer_fwd.default: _encoder_layer,
}
