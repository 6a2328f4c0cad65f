"""GELU in its several forms, and the activations that are fused into other ops."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from cubepy.importers.onnx.contrib import contrib
from cubepy.importers.onnx.ops import activations
from cubepy.importers.onnx.ops.recurrent import ACTIVATIONS
from cubepy.nn.layers import activation
from cubepy.tensors import Tensor
from cubepy.tensors.ops import composite

FUSED: dict[str, Callable[..., Any]] = {
    **{name: ACTIVATIONS[name.lower()][0] for name in ("Relu", "Tanh", "Sigmoid", "Softsign", "Softplus", "Elu")},
    **{name: ACTIVATIONS[name.lower()][0] for name in ("LeakyRelu", "ThresholdedRelu", "HardSigmoid", "ScaledTanh")},
    "Clip": composite.clip,
    "HardSwish": activation.hardswish,
    "Selu": lambda x, alpha=1.67326319, gamma=1.05070102: activations.selu(x, alpha=alpha, gamma=gamma),
    "": lambda x: x,
}


@contrib("Gelu", "BiasGelu")
def gelu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    return activation.gelu(x if bias is None else x + bias)


@contrib("FastGelu")
def tanh_gelu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    return activation.gelu(x if bias is None else x + bias, approximate="tanh")


@contrib("QuickGelu")
def sigmoid_gelu(x: Tensor, *, alpha: float = 1.702) -> Tensor:
    return activation.silu(x) if alpha == 1 else x * activation.sigmoid(alpha * x)
