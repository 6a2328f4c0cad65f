"""Linear algebra."""

from __future__ import annotations

import operator

from cubepy.dsl.mathematics import where
from cubepy.dsl.types import F32, ScalarType
from cubepy.errors import ShapeError
from cubepy.importers.onnx import integers
from cubepy.importers.onnx.ops.elementwise import wide
from cubepy.importers.onnx.ops.indexing import iota
from cubepy.importers.onnx.registry import Call, op
from cubepy.tensors import Tensor
from cubepy.tensors.ops import contractions, creation, gathering, linalg, views


def _sum_dtype(*operands: Tensor) -> ScalarType | None:
    """Sums of halves stay f32, since they may not fit."""
    return F32 if all(each.dtype.is_half for each in operands) else None


def wide_matmul(a: Tensor, b: Tensor) -> Tensor:
    return linalg.matmul(a, b, dtype=_sum_dtype(a, b))


@op("MatMul")
def matmul(a: Tensor, b: Tensor, *, call: Call) -> Tensor:
    return a @ b if call.rounds else wide_matmul(a, b)


def _scaled(x: Tensor, factor: float, call: Call) -> Tensor:
    if factor == 1 or x.dtype.is_float:
        return x if factor == 1 else x * factor
    if factor.is_integer():
        return integers.exactly(call, lambda x: x * int(factor), x)
    return x.astype(call.place.widest_float) * factor


@op("Gemm")
def gemm(
    a: Tensor, b: Tensor, c: Tensor | None = None, *, alpha: float, beta: float, transA: int, transB: int, call: Call
) -> Tensor:
    sums = wide_matmul(a.mT if transA and a.ndim > 1 else a, b.mT if transB else b)
    product = _scaled(sums, alpha, call)
    if c is not None and beta:
        bias = views.broadcast_to(_scaled(c.astype(sums.dtype), beta, call), product.shape)
        product = integers.exactly(call, operator.add, product, bias)
    return product if product.dtype is sums.dtype else integers.truncated(product, sums.dtype, call)


@op("Einsum")
def einsum(*operands: Tensor, equation: str) -> Tensor:
    result = contractions.einsum(equation.replace(" ", ""), *operands, dtype=_sum_dtype(*operands))
    return result if result.dtype.is_float else result.astype(operands[0].dtype)


@op("Det")
def determinant(x: Tensor) -> Tensor:
    """By Gaussian elimination, with the largest of each column as its pivot."""
    if x.ndim < 2 or x.shape[-1] != x.shape[-2]:
        raise ShapeError(f"a determinant needs square matrices, not shape {x.shape}")
    rest = wide(x)
    result = creation.ones((*x.shape[:-2], 1, 1), rest.dtype)
    for size in range(x.shape[-1], 0, -1):
        chosen = abs(rest[..., :1]).argmax(-2, keepdims=True)
        row = gathering.take_along_axis(rest, chosen, -2)
        pivot, others = row[..., :1], where(iota(size, 1) == chosen, rest[..., :1, :], rest)[..., 1:, :]
        result = result * where(chosen == 0, pivot, -pivot)
        rest = others[..., 1:] - others[..., :1] / where(pivot == 0, 1, pivot) * row[..., 1:]
    return result.reshape(x.shape[:-2]).astype(x.dtype)
