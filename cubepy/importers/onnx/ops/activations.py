"""Activations. Their attributes repeat ONNX's defaults, which recurrent layers use."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

from cubepy.dsl.mathematics import exp, expm1, log, log1p, minimum, where
from cubepy.importers.onnx import integers
from cubepy.importers.onnx.graph import Op
from cubepy.importers.onnx.ops.elementwise import wide
from cubepy.importers.onnx.ops.indexing import iota
from cubepy.importers.onnx.registry import Call, op
from cubepy.nn.layers import activation
from cubepy.tensors import Tensor
from cubepy.tensors.ops import checks, composite, reductions, statistics

op("Relu")(activation.relu)
op("Sigmoid")(activation.sigmoid)
op("Softplus")(activation.softplus)
op("Softsign")(activation.softsign)
op("HardSwish")(activation.hardswish)
op("Mish")(activation.mish)
op("Gelu")(activation.gelu)
op("Elu")(activation.elu)
op("Celu")(activation.celu)


@op("LeakyRelu")
def leaky_relu(x: Tensor, alpha: float = 0.01) -> Tensor:
    return activation.leaky_relu(x, alpha)


@op("PRelu")
def prelu(x: Tensor, slope: Tensor, *, call: Call) -> Tensor:
    scaled = x * slope if x.dtype.is_float else integers.exactly(call, operator.mul, minimum(x, 0), slope)
    return where(x > 0, x, scaled)


@op("Selu")
def selu(x: Tensor, *, alpha: float, gamma: float) -> Tensor:
    return (gamma * activation.elu(wide(x), alpha)).astype(x.dtype)


@op("HardSigmoid")
def hard_sigmoid(x: Tensor, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return composite.clip(wide(x) * alpha + beta, 0, 1).astype(x.dtype)


@op("ThresholdedRelu")
def thresholded_relu(x: Tensor, alpha: float = 1.0) -> Tensor:
    return where(x > alpha, x, 0)


def _hardmax(x: Tensor, axis: int) -> Tensor:
    return (reductions.argmax(x, axis, keepdims=True) == iota(x.shape[axis], x.ndim - 1 - axis)).astype(x.dtype)


def _log_softmax(x: Tensor, axes: Any) -> Tensor:
    """Where one class is nearly certain, 1 plus the others' weights would round to 1, so the 1 is left out."""
    if not x.size:
        return x
    shifted = wide(x) - wide(x).detach().max(axes, keepdims=True)
    total = exp(shifted).sum(axes, keepdims=True)
    others = where(shifted > -1, expm1(shifted), exp(shifted)).sum(axes, keepdims=True)
    is_certain = total < 1.25
    return (shifted - where(is_certain, log1p(where(is_certain, others, 0)), log(total))).astype(x.dtype)


LOG_SOFTMAX_OVER = Op.of(_log_softmax)


def _along_axis(name: str, function: Callable[[Tensor, int], Tensor]) -> None:
    @op(name)
    def apply(x: Tensor, *, axis: int, call: Call) -> Tensor:
        axis = checks.as_axis(axis, x.shape)
        if call.version >= 13 or axis == x.ndim - 1:
            return function(x, axis)
        # Before opset 13, it spans all the axes from that one on.
        return function(x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:])), 1).reshape(x.shape)


_along_axis("Softmax", statistics.softmax)
_along_axis("LogSoftmax", _log_softmax)
_along_axis("Hardmax", _hardmax)
