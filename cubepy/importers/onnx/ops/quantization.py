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
from cubepy.tensors.ops import checks, joining, views


def _spread(values: Tensor, x: Tensor, axis: int, block_size: int = 0) -> Tensor:
    """A scale or zero point, for the whole of `x`, for each index along an axis, or for each block along it."""
    if values.size == 1:
        return values.reshape(())
    axis = checks.as_axis(axis, x.shape)
    if block_size:
        return views.along(joining.repeat(values, block_size, axis=axis), axis, slice(x.shape[axis]))
    return values.reshape(x.shape[axis], *[1] * (x.ndim - 1 - axis)) if values.ndim == 1 else values


def _centred(x: Tensor, zero_point: Tensor | None, axis: int, block_size: int = 0) -> Tensor:
    return x.astype(I32) if zero_point is None else x.astype(I32) - _spread(zero_point, x, axis, block_size).astype(I32)


def _quantized(steps: Tensor, zero_point: Tensor | int, dtype: ScalarType) -> Tensor:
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
    steps = x.astype(divided_in) / _spread(scale, x, axis, block_size).astype(divided_in)
    if zero_point is None:
        return _quantized(steps, 0, call.place.dtype(output_dtype) if output_dtype else U8)
    return _quantized(steps, _spread(zero_point, x, axis, block_size), zero_point.dtype)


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
    values = _centred(x, zero_point, axis, block_size) * wide(_spread(scale, x, axis, block_size))
    return values.astype(call.place.dtype(output_dtype) if output_dtype else scale.dtype)


@op("MatMulInteger")
def integer_matmul(a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None) -> Tensor:
    return _centred(a, a_zero, -2) @ _centred(b, b_zero, -1)


@op("ConvInteger")
def integer_convolution(
    x: Tensor, weight: Tensor, x_zero: Tensor | None = None, weight_zero: Tensor | None = None, **attributes: Any
) -> Tensor:
    return convolution(_centred(x, x_zero, 1), _centred(weight, weight_zero, 0), **attributes)


@op("QLinearMatMul")
def quantized_matmul(
    a: Tensor, a_scale: Tensor, a_zero: Tensor, b: Tensor, b_scale: Tensor, b_zero: Tensor, scale: Tensor, zero: Tensor
) -> Tensor:
    sums = integer_matmul(a, b, a_zero, b_zero)
    factor = _spread(a_scale, a, -2) * _spread(b_scale, b, -1) / _spread(scale, sums, -2)
    return _quantized(sums * wide(factor), _spread(zero, sums, -2), zero.dtype)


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
    factor = x_scale.reshape(()) * _spread(weight_scale, sums, 1) / scale.reshape(())
    return _quantized(sums * wide(factor), zero.reshape(()), zero.dtype)
