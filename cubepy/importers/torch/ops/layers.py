"""Products, norms and recurrent layers, which are `nn`'s."""

from __future__ import annotations

import functools
import string
from collections.abc import Callable
from typing import Any

from cubepy.dsl.mathematics import rsqrt
from cubepy.dsl.types import F32, I64, ScalarType
from cubepy.importers.torch.graph import Kind
from cubepy.importers.torch.ops.gradients import pulled_back
from cubepy.importers.torch.ops.shapes import iota
from cubepy.importers.torch.registry import Unsupported, op
from cubepy.nn import functional as F
from cubepy.nn.layers.normalization import moments
from cubepy.tensors import Tensor
from cubepy.tensors.ops import contractions, creation, gathering, joining, linalg, statistics

product = functools.partial(op, kind=Kind.PRODUCT)


@product("mm bmm matmul mv dot", operands=(0, 1))
def matmul(a: Tensor, b: Tensor, *, dtype: ScalarType) -> Tensor:
    """Halves give their f32 sums where the result is not to be rounded."""
    return linalg.matmul(a, b, dtype=dtype if dtype is I64 or linalg.is_unrounded((a, b), dtype) else None)


@product("linear", operands=(0, 1))
def linear(x: Tensor, weight: Tensor, bias: Tensor | None, *, dtype: ScalarType) -> Tensor:
    y = matmul(x, weight.T, dtype=dtype)
    return y if bias is None else y + bias


@product("addmm baddbmm addmv", operands=(1, 2))
def scaled_sum(base: Tensor, a: Tensor, b: Tensor, *, beta: Any, alpha: Any, dtype: ScalarType) -> Tensor:
    y = matmul(a, b, dtype=dtype)
    y = y if alpha == 1 else y * alpha
    return y if beta == 0 else y + (base if beta == 1 else base * beta)


@product("addbmm", operands=(1, 2))
def summed_products(base: Tensor, a: Tensor, b: Tensor, *, beta: Any, alpha: Any, dtype: ScalarType) -> Tensor:
    inner = a.shape[0] * a.shape[2]
    rows, columns = a.swapaxes(0, 1).reshape(a.shape[1], inner), b.reshape(inner, b.shape[2])
    return scaled_sum(base, rows, columns, beta=beta, alpha=alpha, dtype=dtype)


@product("bilinear", operands=(0, 1, 2))
def bilinear(a: Tensor, b: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    y = contractions.einsum("...i,oij,...j->...o", a, weight, b)
    return y if bias is None else y + bias


@product("_trilinear", operands=(0, 1, 2))
def trilinear(a: Tensor, b: Tensor, c: Tensor, *axes: Any) -> Tensor:
    """`bilinear` and its gradients under `torch.compile`. `axes` has those that each factor lacks, then the summed."""
    letters = string.ascii_lowercase[: a.ndim + len(axes[0])]
    *factors, result = ("".join(x for k, x in enumerate(letters) if k not in own) for own in axes[:4])
    return contractions.einsum(f"{','.join(factors)}->{result}", a, b, c)


def _require_rows_in_groups(node: Any) -> dict[str, Any]:
    if [each.meta["val"].ndim for each in node.args[:2]] != [2, 3] or any(node.args[3:4]) or node.kwargs.get("bias"):
        raise Unsupported(" other than of rows in groups, with no bias")
    return {}


@product("_grouped_mm transformers::grouped_mm_fallback", operands=(0, 1), prepare=_require_rows_in_groups)
def grouped_matmul(x: Tensor, weights: Tensor, ends: Tensor, *unused: Any) -> Any:
    """A mixture of experts. A plan cannot know the groups' sizes, so every expert multiplies every row."""
    experts = (iota(x, x.shape[0], 1) >= ends).sum(1, keepdims=True)
    return gathering.take_along_axis(joining.pad(x @ weights, [(0, 1), (0, 0), (0, 0)]), experts[None], 0)[0]


@op("layer_norm")
def layer_norm(x: Tensor, shape: list[int], weight: Any, bias: Any, eps: float, uses_cudnn: bool = False) -> Tensor:
    return F.layer_norm(x, shape, weight, bias, eps)


@op("native_layer_norm")
def layer_norm_and_moments(x: Tensor, shape: list[int], weight: Any, bias: Any, eps: float) -> Any:
    _, mean, variance = moments(x, tuple(range(-len(shape), 0)))
    return F.layer_norm(x, shape, weight, bias, eps), mean, rsqrt(variance + eps)


@op("group_norm")
def group_norm(x: Tensor, groups: int, weight: Any, bias: Any, eps: float, uses_cudnn: bool) -> Tensor:
    return F.group_norm(x, groups, weight, bias, eps)


op("rms_norm")(F.rms_norm)


@op("_native_batch_norm_legit_functional native_batch_norm")
def batch_norm(
    x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, training: bool, momentum: float, eps: float
) -> Any:
    """The result, the batch's mean and reciprocal deviation, and the new running statistics."""
    mean, variance = (None if each is None else each.detach() for each in (mean, variance))
    y = F.batch_norm(x, mean, variance, weight, bias, training, momentum, eps)
    if not training:
        return y, creation.zeros(0, F32), creation.zeros(0, F32), mean, variance
    measured = functools.cache(lambda: moments(x, (0, *range(2, x.ndim))))
    return y, lambda: measured()[1].flatten(), lambda: rsqrt(measured()[2].flatten() + eps), mean, variance


@op("_native_batch_norm_legit_no_training")
def frozen_batch_norm(x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, momentum: float, eps: float) -> Any:
    return batch_norm(x, weight, bias, mean, variance, False, momentum, eps)


@op("_native_batch_norm_legit.no_stats")
def untracked_batch_norm(x: Tensor, weight: Any, bias: Any, training: bool, momentum: float, eps: float) -> Any:
    return batch_norm(x, weight, bias, None, None, training, momentum, eps)


@op("_cdist_forward")
def distances(a: Tensor, b: Tensor, order: float, compute_mode: Any = None) -> Tensor:
    return statistics.vector_norm(a[..., :, None, :] - b[..., None, :, :], -1, ord=order)


@op("_cdist_backward")
def distances_gradient(grad: Tensor, a: Tensor, b: Tensor, order: float, result: Tensor) -> Tensor:
    return pulled_back(lambda a: distances(a, b, order), [a], grad)[0]


def _recurrent(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, state, *rest: function(x, tuple(state) if isinstance(state, list) else state, *rest)


for _name in ("lstm", "gru", "rnn_tanh", "rnn_relu"):
    product(f"{_name}.input", operands=(0, 1, 2))(_recurrent(getattr(F, _name)))
    product(f"{_name}_cell", operands=(0, 1, 2, 3, 4, 5))(_recurrent(getattr(F, f"{_name}_cell")))
