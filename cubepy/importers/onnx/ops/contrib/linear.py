"""Matmuls and convolutions with the ops around them. cubepy fuses those by itself, so here they are taken apart."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from cubepy.importers.onnx.contrib import contrib
from cubepy.importers.onnx.ops import convolution, linear
from cubepy.importers.onnx.ops.contrib.activations import FUSED
from cubepy.importers.onnx.registry import Call
from cubepy.tensors import Tensor
from cubepy.tensors.ops.axes import moveaxis

WINDOW = ("auto_pad", "dilations", "kernel_shape", "pads", "strides")


def _transposed(x: Tensor, swaps: int, moves_first: int) -> Tensor:
    x = moveaxis(x, 0, -2) if moves_first else x
    return x.mT if swaps and x.ndim > 1 else x


def factors_of(a: Tensor, b: Tensor, attributes: Mapping[str, Any]) -> tuple[Tensor, Tensor, float]:
    """The two matrices and the number whose product a FusedMatMul is."""
    a, b = (
        _transposed(x, attributes.get(f"trans{side}", 0), attributes.get(f"transBatch{side}", 0))
        for x, side in ((a, "A"), (b, "B"))
    )
    return a, b, attributes.get("alpha", 1.0)


@contrib("FusedMatMul", "TransposeMatMul", passes=("alpha", "transA", "transB", "transBatchA", "transBatchB"))
def fused_matmul(a: Tensor, b: Tensor, **attributes: Any) -> Tensor:
    a, b, alpha = factors_of(a, b, attributes)
    return linear.wide_matmul(a, b) if alpha == 1 else linear.wide_matmul(a, b) * alpha


@contrib("FusedGemm", like="Gemm", only={"activation": tuple(FUSED)})
def fused_gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    call: Call,
) -> Any:
    y = linear.gemm(a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB, call=call)
    given = {"alpha": activation_alpha, "beta": activation_beta, "gamma": activation_gamma}
    return FUSED[activation](y, **{name: value for name, value in given.items() if value is not None})


@contrib("FusedConv", like="Conv", passes=WINDOW, only={"activation": tuple(FUSED)})
def fused_convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    *,
    group: int = 1,
    activation: str = "",
    activation_params: Sequence[float] = (),
    call: Call,
    **attributes: Any,
) -> Any:
    y = convolution.convolution(x, weight, bias, group=group, call=call, **attributes)
    return FUSED[activation](y if residual is None else y + residual, *activation_params)
