"""What the dynamic and static quantizers write. Products are exact, in i32, and other ops compute in floats."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from cubepy.dsl.mathematics import where
from cubepy.dsl.types import I32
from cubepy.importers.onnx.contrib import contrib
from cubepy.importers.onnx.ops import pooling, recurrent
from cubepy.importers.onnx.ops import quantization as standard
from cubepy.importers.onnx.ops.contrib.linear import WINDOW
from cubepy.importers.onnx.ops.elementwise import wide
from cubepy.importers.onnx.registry import Call
from cubepy.nn.layers import activation
from cubepy.nn.layers.recurrent_steps import State
from cubepy.tensors import Tensor
from cubepy.tensors.ops import checks, joining, statistics
from cubepy.tensors.ops.axes import moveaxis

_POOLING = (*WINDOW, "ceil_mode", "count_include_pad", "channels_last")

contrib("QuantizeLinear", like="QuantizeLinear")(standard.quantize)
contrib("DequantizeLinear", like="DequantizeLinear", typed_like=1)(standard.dequantize)


def dequantized(x: Tensor, scale: Tensor, zero: Tensor | None) -> Tensor:
    """With one scale for all of it."""
    return standard.centred(x, zero, 0) * wide(scale).reshape(())


def _quantized(y: Tensor, scale: Tensor, zero: Tensor | None, like: Tensor) -> Tensor:
    steps = y / scale.reshape(())
    return (
        standard.rounded(steps, 0, like.dtype)
        if zero is None
        else standard.rounded(steps, zero.reshape(()), zero.dtype)
    )


@contrib("MatMulIntegerToFloat", typed_like=2)
def integer_matmul_to_float(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    a_zero: Tensor | None = None,
    b_zero: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    factor = a_scale * b_scale
    y = standard.integer_matmul(a, b, a_zero, b_zero) * (factor.reshape(()) if factor.size == 1 else factor)
    return y if bias is None else y + bias


@contrib("DynamicQuantizeMatMul")
def dynamic_matmul(
    a: Tensor, b: Tensor, b_scale: Tensor, b_zero: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    codes, scale, zero = standard.quantize_dynamically(a)
    return integer_matmul_to_float(codes, b, scale, b_scale, zero, b_zero, bias)


@contrib("QGemm", typed_like=1)
def gemm(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    c: Tensor | None = None,
    scale: Tensor | None = None,
    zero: Tensor | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    sums = standard.integer_matmul(a.mT if transA else a, b.mT if transB else b, a_zero, b_zero)
    sums, factor = sums if c is None else sums + c.astype(I32), alpha * a_scale * b_scale
    return (
        sums * factor if scale is None or zero is None else standard.rounded(sums * (factor / scale), zero, zero.dtype)
    )


@contrib(
    "DynamicQuantizeLSTM",
    outputs=3,
    passes=("hidden_size", "clip", "activations", "activation_alpha", "activation_beta"),
)
def dynamic_lstm(
    x: Tensor,
    weights: Tensor,
    recurrences: Tensor,
    biases: Tensor | None,
    lengths: Tensor | None,
    hidden: Tensor | None,
    cell: Tensor | None,
    peepholes: Tensor | None,
    weight_scale: Tensor,
    weight_zero: Tensor,
    recurrence_scale: Tensor,
    recurrence_zero: Tensor,
    *,
    direction: str = "forward",
    input_forget: int = 0,
    **attributes: Any,
) -> State:
    """The input is quantized once, and the hidden state at each step."""

    def real(codes: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
        shape = (*scale.shape, 1, 1)[:3]  # one for each direction, or for each of its outputs
        return (codes.mT.astype(I32) - zero.reshape(shape)) * scale.reshape(shape)

    def coarse(values: Tensor) -> Tensor:
        return dequantized(*standard.quantize_dynamically(values))

    def step(from_input: Tensor, state: State, *rest: Any, **options: Any) -> State:
        return recurrent.lstm_cell(input_forget)(from_input, (coarse(state[0]), state[1]), *rest, **options)

    matrices = real(weights, weight_scale, weight_zero), real(recurrences, recurrence_scale, recurrence_zero)
    inputs = coarse(x), *matrices, biases, lengths, hidden, cell, peepholes
    return recurrent.layer(step, recurrent.LSTM_ACTIVATIONS, *inputs, direction=direction, **attributes)


def _of_two(name: str, function: Callable[[Tensor, Tensor], Tensor]) -> None:
    @contrib(name)
    def compute(
        a: Tensor,
        a_scale: Tensor,
        a_zero: Tensor | None,
        b: Tensor,
        b_scale: Tensor,
        b_zero: Tensor | None,
        scale: Tensor,
        zero: Tensor | None = None,
    ) -> Tensor:
        return _quantized(function(dequantized(a, a_scale, a_zero), dequantized(b, b_scale, b_zero)), scale, zero, a)


def _of_one(name: str, function: Callable[..., Tensor], *passes: str) -> None:
    @contrib(name, passes=passes)
    def compute(
        x: Tensor, x_scale: Tensor, x_zero: Tensor | None, scale: Tensor, zero: Tensor | None = None, **attributes: Any
    ) -> Tensor:
        return _quantized(function(dequantized(x, x_scale, x_zero), **attributes), scale, zero, x)


def _in_either_layout(function: Callable[..., Tensor], **defaults: Any) -> Callable[..., Tensor]:
    def compute(x: Tensor, *rest: Any, channels_last: int = 0, **attributes: Any) -> Tensor:
        y = function(moveaxis(x, -1, 1) if channels_last else x, *rest, **{**defaults, **attributes})
        return moveaxis(y, 1, -1) if channels_last else y

    return compute


def _softmax(x: Tensor, *, opset: int, axis: int = -1) -> Tensor:
    axis = checks.as_axis(axis, x.shape)
    if opset >= 13:
        return statistics.softmax(x, axis)
    return statistics.softmax(x.reshape(*x.shape[:axis], math.prod(x.shape[axis:]))).reshape(x.shape)


_of_two("QLinearAdd", operator.add)
_of_two("QLinearMul", operator.mul)
_of_one("QLinearSigmoid", activation.sigmoid)
_of_one("QLinearLeakyRelu", lambda x, alpha=0.01: activation.leaky_relu(x, alpha), "alpha")
_of_one("QLinearSoftmax", _softmax, "axis", "opset")
_of_one("QLinearAveragePool", _in_either_layout(pooling.average_pool, count_include_pad=0), *_POOLING)
_of_one("QLinearGlobalAveragePool", _in_either_layout(pooling.global_average_pool), "channels_last")


@contrib("QLinearConv", like="QLinearConv", passes=(*WINDOW, "group", "channels_last"))
def convolution(*inputs: Tensor, **attributes: Any) -> Tensor:
    return _in_either_layout(standard.quantized_convolution, group=1)(*inputs, **attributes)


@contrib("NhwcMaxPool", passes=(*WINDOW, "ceil_mode"))
def max_pool(x: Tensor, *, call: Call, **attributes: Any) -> Tensor:
    return _in_either_layout(pooling.max_pool)(x, channels_last=1, call=call, **attributes)


def _in_threes(inputs: Sequence[Tensor]) -> list[Tensor]:
    return [dequantized(*each) for each in zip(inputs[::3], inputs[1::3], inputs[2::3], strict=True)]


@contrib("QLinearConcat")
def concat(scale: Tensor, zero: Tensor, *inputs: Tensor, axis: int) -> Tensor:
    return _quantized(joining.concat(_in_threes(inputs), axis), scale, zero, zero)


@contrib("QLinearWhere")
def select(condition: Tensor, *inputs: Tensor) -> Tensor:
    *choices, scale, zero = inputs
    chosen, other = _in_threes(choices)
    return _quantized(where(condition, chosen, other), scale, zero, zero)
