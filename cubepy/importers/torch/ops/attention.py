"""Attention, which stays whole so that it reaches the fused kernels."""

from __future__ import annotations

import math
from typing import Any

from cubepy.dsl.mathematics import where
from cubepy.dsl.types import widened
from cubepy.importers.torch.graph import Kind
from cubepy.importers.torch.ops.gradients import pulled_back
from cubepy.importers.torch.registry import op
from cubepy.nn.layers.attention import for_each_head, scaled_dot_product_attention
from cubepy.tensors import Tensor
from cubepy.tensors.ops import statistics
from cubepy.tensors.ops.composed_attention import causal_mask

op("scaled_dot_product_attention", Kind.PRODUCT, operands=(0, 1, 2))(scaled_dot_product_attention)


@op("_scaled_dot_product_flash_attention_for_cpu", Kind.PRODUCT, operands=(0, 1, 2))
def flash_attention(
    query: Tensor, key: Tensor, value: Tensor, dropout_p: float, is_causal: bool, *, attn_mask: Any, scale: Any
) -> tuple[Tensor, Any]:
    """What PyTorch makes of attention in a graph that it differentiates."""

    def log_totals() -> Tensor:
        q, k = (each.astype(widened(each.dtype)) for each in (query, for_each_head("key", key, query)))
        scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale) + (0 if attn_mask is None else attn_mask)
        if is_causal:
            scores = where(causal_mask(q._node.queue, *scores.shape[-2:]), scores, -math.inf)
        return statistics.logsumexp(scores, -1)

    settings = {"scale": scale, "enable_gqa": True}
    return scaled_dot_product_attention(query, key, value, attn_mask, dropout_p, is_causal, **settings), log_totals


@op("_scaled_dot_product_flash_attention_for_cpu_backward", Kind.MOVES)
def flash_attention_gradients(grad: Tensor, *args: Any, attn_mask: Any, scale: Any) -> list[Tensor]:
    def attend(*inputs: Any) -> Tensor:
        return flash_attention(*inputs, *args[5:], attn_mask=attn_mask, scale=scale)[0]

    return pulled_back(attend, args[:3], grad)
