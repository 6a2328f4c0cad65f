"""Linear quantization. Matmuls and convolutions of quantized values are exact, in i32."""

from __future__ import annotations

from typing import Any

from cubepy.dsl import mathematics as m
from cubepy.dsl.types import F32, I32, U8, ScalarType
from cubepy.importers.onnx.ops.convolution import convolution
from cubepy.importers.onnx.ops.elementwise import wide
from cubepy.importers.onnx.registry import Call, op
from cubepy.nn.layers.spatial import biased
from cubepy.tensors import Tensor
from cubepy.tensors.ops import checks, creation, joining, views
from cubepy.tensors.ops.quotients import nearest_quotient


def spread(values: Tensor, x: Tensor, axis: int, block_size: int = 0) -> Tensor:
    """A scale or zero point, for the whole of `x`, for each index along an axis, or for each block along it."""
    if values.size == 1:
        return values.reshape(())
    axis = checks.as_axis(axis, x.shape)
    if block_size:
        return views.along(joining.repeat(values, block_size, axis=axis), axis, slice(x.shape[axis]))
    return values.reshape(x.shape[axis], *[1] * (x.ndim - 1 - axis)) if values.ndim == 1 else values


def centred(x: Tensor, zero_point: Tensor | None, axis: int, block_size: int = 0) -> Tensor:
    return x.astype(I32) if zero_point is None else x.astype(I32) - spread(zero_point, x, axis, block_size).astype(I32)


def rounded(steps: Tensor, zero_point: Tensor | int, dtype: ScalarType) -> Tensor:
    return (m.round(wide(steps)) + zero_point).astype(dtype)  # which saturates


@op("QuantizeLinear")
def quantize(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
    call: Call,
) -> Tensor:
    divided_in = call.place.dtype(precision) if precision else scale.dtype if scale.dtype.is_float else F32
    steps = x.astype(divided_in) / spread(scale, x, axis, block_size).astype(divided_in)
    if zero_point is None:
        return rounded(steps, 0, call.place.dtype(output_dtype) if output_dtype else U8)
    codes = rounded(steps, spread(zero_point, x, axis, block_size), zero_point.dtype)
    limits = call.node.limits
    return codes if limits is None else m.minimum(m.maximum(codes, limits[0]), limits[1])


@op("DynamicQuantizeLinear")
def quantize_dynamically(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Its function body divides by zero if all of `x` is zero."""
    values = wide(x).detach() if x.size else creation.zeros(1)
    low, high = m.minimum(values.min(), 0), m.maximum(values.max(), 0)
    scale = m.where(high == low, 1, nearest_quotient(high - low, creation.full_like(high, 255)))
    zero_point = rounded(nearest_quotient(-low, scale), 0, U8)
    return rounded(x / scale, zero_point, U8), scale, zero_point


@op("DequantizeLinear")
def dequantize(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    call: Call,
) -> Tensor:
    values = centred(x, zero_point, axis, block_size) * wide(spread(scale, x, axis, block_size))
    return values.astype(call.place.dtype(output_dtype) if output_dtype else scale.dtype)


@op("MatMulInteger")
def integer_matmul(a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None) -> Tensor:
    return centred(a, a_zero, -2) @ centred(b, b_zero, -1)


@op("ConvInteger")
def integer_convolution(
    x: Tensor, weight: Tensor, x_zero: Tensor | None = None, weight_zero: Tensor | None = None, **attributes: Any
) -> Tensor:
    return convolution(centred(x, x_zero, 1), centred(weight, weight_zero, 0), **attributes)


@op("QLinearMatMul")
def quantized_matmul(
    a: Tensor, a_scale: Tensor, a_zero: Tensor, b: Tensor, b_scale: Tensor, b_zero: Tensor, scale: Tensor, zero: Tensor
) -> Tensor:
    sums = integer_matmul(a, b, a_zero, b_zero)
    factor = spread(a_scale, a, -2) * spread(b_scale, b, -1) / spread(scale, sums, -2)
    return rounded(sums * wide(factor), spread(zero, sums, -2), zero.dtype)


@op("QLinearConv")
def quantized_convolution(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    weight_zero: Tensor,
    scale: Tensor,
    zero: Tensor,
    bias: Tensor | None = None,
    **attributes: Any,
) -> Tensor:
    sums = biased(integer_convolution(x, weight, x_zero, weight_zero, **attributes), bias)
    factor = x_scale.reshape(()) * spread(weight_scale, sums, 1) / scale.reshape(())
    return rounded(sums * wide(factor), zero.reshape(()), zero.dtype)
