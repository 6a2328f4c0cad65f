"""Layer norms, with the sums and the look-ups before them."""

from __future__ import annotations

from typing import Any

from cubepy.dsl.mathematics import rsqrt
from cubepy.dsl.types import I32
from cubepy.importers.onnx.contrib import contrib
from cubepy.importers.onnx.ops import normalization as standard
from cubepy.importers.onnx.ops.contrib.quantization import dequantized
from cubepy.importers.onnx.ops.indexing import iota
from cubepy.importers.onnx.registry import Call
from cubepy.nn.layers import normalization
from cubepy.tensors import Tensor
from cubepy.tensors.ops import checks, creation, gathering


def _inverse_root_mean_square(x: Tensor, axis: int, epsilon: float) -> Any:
    return rsqrt((x * x).mean(tuple(range(checks.as_axis(axis, x.shape), x.ndim)), keepdims=True) + epsilon)


@contrib("LayerNormalization", domain="", outputs=3)
def layer_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    call: Call,
) -> Any:
    """ONNX Runtime writes it under opsets that do not have it yet."""
    return standard.layer_norm(x, scale, bias, axis=axis, epsilon=epsilon, stash_type=stash_type, call=call)


@contrib("SimplifiedLayerNormalization", domain="", like="RMSNormalization", typed_like=1, outputs=2)
def rms_norm(x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1) -> Any:
    y = standard.rms_norm(x, scale, axis=axis, epsilon=epsilon, stash_type=stash_type)
    return y, _inverse_root_mean_square(x, axis, epsilon)


@contrib("SkipLayerNormalization", outputs=4)
def skip_layer_norm(
    x: Tensor,
    skip: Tensor,
    scale: Tensor,
    shift: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
    call: Call,
) -> Any:
    total = x + skip if bias is None else x + skip + bias
    y = normalization.layer_norm(total, x.shape[-1:], scale, shift, epsilon)
    if not call.wants(1) and not call.wants(2):
        return y, None, None, total
    _, mean, variance = normalization.moments(total, (-1,))
    return y, mean, rsqrt(variance + epsilon), total


@contrib("SkipSimplifiedLayerNormalization", outputs=4)
def skip_rms_norm(x: Tensor, skip: Tensor, scale: Tensor, bias: Tensor | None = None, *, epsilon: float = 1e-12) -> Any:
    total = x + skip if bias is None else x + skip + bias
    y, inverse = (
        normalization.rms_norm(total, x.shape[-1:], scale, epsilon),
        _inverse_root_mean_square(total, -1, epsilon),
    )
    return y, creation.zeros_like(inverse), inverse, total


def _rows(table: Tensor, ids: Tensor) -> Tensor:
    return gathering.rows_at(table, gathering.as_positions(table._node.queue, ids, table.shape[0], lowest=0), 0)


def _lengths(mask: Tensor | None, ids: Tensor) -> Tensor:
    return creation.zeros(ids.shape[:1], I32) if mask is None else (mask == 1).sum(1, dtype=I32)


@contrib("EmbedLayerNormalization", typed_like=2, outputs=3, only={"mask_index_type": (0, 1)})
def embed_layer_norm(
    ids: Tensor,
    segment_ids: Tensor | None,
    words: Tensor,
    places: Tensor,
    segments: Tensor | None,
    scale: Tensor,
    shift: Tensor,
    mask: Tensor | None = None,
    position_ids: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
) -> Any:
    total = _rows(words, ids) + _rows(places, iota(ids.shape[1]) if position_ids is None else position_ids)
    total = total if segments is None or segment_ids is None else total + _rows(segments, segment_ids)
    return normalization.layer_norm(total, total.shape[-1:], scale, shift, epsilon), _lengths(mask, ids), total


@contrib("QEmbedLayerNormalization", typed_like=8, outputs=2)
def quantized_embed_layer_norm(
    ids: Tensor,
    segment_ids: Tensor | None,
    words: Tensor,
    places: Tensor,
    segments: Tensor | None,
    scale: Tensor,
    shift: Tensor,
    mask: Tensor | None,
    *factors: Tensor,
    epsilon: float = 1e-12,
) -> Any:
    """`factors` has a scale for each of the five weights, and then a zero point for each."""

    def real(codes: Tensor, weight: int) -> Tensor:
        return dequantized(codes, factors[weight], factors[5 + weight])

    total = real(_rows(words, ids), 0) + real(_rows(places, iota(ids.shape[1])), 1)
    total = total if segments is None or segment_ids is None else total + real(_rows(segments, segment_ids), 2)
    y = normalization.layer_norm(total, total.shape[-1:], real(scale, 3), real(shift, 4), epsilon)
    return y, _lengths(mask, ids)
