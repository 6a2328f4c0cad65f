"""Normalization. Statistics are taken in f32 at least, whatever `stash_type` allows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from cubepy.dsl.mathematics import isfinite, rsqrt, where
from cubepy.errors import UnsupportedOnnxError
from cubepy.importers.onnx.ops.convolution import sliding
from cubepy.importers.onnx.ops.elementwise import wide
from cubepy.importers.onnx.registry import Call, op
from cubepy.nn.layers import channel_norms, normalization
from cubepy.nn.layers.pooling import sliding_sums
from cubepy.nn.layers.similarity import normalize
from cubepy.tensors import Tensor
from cubepy.tensors.ops import checks, joining, statistics, views


@op("BatchNormalization")
def batch_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float,
    momentum: float,
    training_mode: int = 0,
    spatial: int = 1,
    call: Call,
) -> Any:
    if not spatial or (call.version < 14 and len(call.node.outputs) > 1):
        raise UnsupportedOnnxError("neither `spatial=0` nor training before opset 14 is supported")
    images = x.reshape(x.size, 1) if x.ndim == 1 else x
    if not training_mode:
        return channel_norms.batch_norm(images, mean, variance, scale, bias, eps=epsilon).reshape(x.shape)
    centred, batch_mean, batch_variance = normalization.moments(wide(images), (0, *range(2, images.ndim)))
    y = channel_norms.standardized(centred, batch_variance, scale, bias, epsilon)
    pairs = (mean, batch_mean.flatten()), (variance, batch_variance.flatten())
    running = (old * momentum + new * (1 - momentum) for old, new in pairs)
    return y.astype(x.dtype).reshape(x.shape), *(each.astype(mean.dtype) for each in running)


@op("InstanceNormalization")
def instance_norm(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float) -> Tensor:
    return channel_norms.group_norm(x, x.shape[1], scale, bias, epsilon)


@op("GroupNormalization")
def group_norm(
    x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float, num_groups: int, stash_type: int = 1, call: Call
) -> Tensor:
    if call.version < 21 and scale.size == num_groups:  # one for each group
        scale, bias = (joining.repeat(each, x.shape[1] // num_groups) for each in (scale, bias))
    return channel_norms.group_norm(x, num_groups, scale, bias, epsilon)


@op("LayerNormalization")
def layer_norm(
    x: Tensor, scale: Tensor, bias: Tensor | None = None, *, axis: int, epsilon: float, stash_type: int, call: Call
) -> Any:
    axis = checks.as_axis(axis, x.shape)
    shape = x.shape[axis:]
    if scale.shape == shape and (bias is None or bias.shape == shape):
        y = normalization.layer_norm(x, shape, scale, bias, epsilon)
    else:
        y = normalization.layer_norm(wide(x), shape, eps=epsilon) * views.broadcast_to(scale, x.shape)
        y = (y if bias is None else y + views.broadcast_to(bias, x.shape)).astype(x.dtype)
    if not call.wants(1) and not call.wants(2):
        return y
    _, mean, variance = normalization.moments(wide(x), tuple(range(axis, x.ndim)))
    dtype = call.place.dtype(stash_type)
    return y, mean.astype(dtype), rsqrt(variance + epsilon).astype(dtype)


@op("RMSNormalization")
def rms_norm(x: Tensor, scale: Tensor, *, axis: int, epsilon: float, stash_type: int) -> Tensor:
    shape = x.shape[checks.as_axis(axis, x.shape) :]
    return (normalization.rms_norm(wide(x), shape, eps=epsilon) * views.broadcast_to(scale, x.shape)).astype(
        scale.dtype
    )


@op("MeanVarianceNormalization")
def standardized(x: Tensor, *, axes: Sequence[int], epsilon: float = 1e-9) -> Tensor:
    """Before opset 29 its function body is `mean(x²) - mean(x)²`, in which the digits of a small spread cancel."""
    over, values = tuple(axes) or None, wide(x)
    deviations = values - values.mean(over, keepdims=True)
    return (deviations / (statistics.std(values, over, keepdims=True) + epsilon)).astype(x.dtype)


@op("LpNormalization")
def unit_vectors(x: Tensor, *, axis: int, p: int) -> Tensor:
    if not x.size:
        return x
    peak = abs(wide(x).detach()).max(axis, keepdims=True)
    scaled = wide(x) / where((peak > 0) & isfinite(peak), peak, 1)  # so that no power overflows
    return normalize(scaled, p, axis, eps=0.5).astype(x.dtype)  # a norm is now 0, or at least 1


@op("LRN")
def local_response_norm(x: Tensor, *, alpha: float, beta: float, bias: float, size: int) -> Tensor:
    squares = views.folded(wide(x) ** 2, 1)[:, None]
    window, _, grid = sliding(squares.shape[2:], (size, 1), pads=((size - 1) // 2, 0, size // 2, 0))
    return (x / (bias + alpha / size * sliding_sums(squares, window, grid).reshape(x.shape)) ** beta).astype(x.dtype)
