"""Matrix products."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np

from cubepy.dsl.annotations import DType
from cubepy.dsl.types import F32, HostArray, ScalarType, as_dtype
from cubepy.errors import DTypeError, ShapeError
from cubepy.kernels import matmul as kernels
from cubepy.tensors.graph import WithEpilogue
from cubepy.tensors.ops import arithmetic, integer_totals, views
from cubepy.tensors.tensor import Tensor, apply


def _in_numpy(a: HostArray, b: HostArray) -> Any:
    # BLAS has no halves, and takes only plain strides.
    dtype = np.float32 if a.dtype == np.float16 else a.dtype
    a, b = (x.astype(dtype, copy=False) if x.flags.forc else np.ascontiguousarray(x, dtype) for x in (a, b))
    return a @ b


MATMUL: WithEpilogue = WithEpilogue(
    "matmul",
    result=lambda a, b: ((*a.shape[:-1], b.shape[-1]), a.dtype),
    numpy=_in_numpy,
    gradient=lambda grad, y, a, b: (lambda: grad @ b.mT, lambda: a.mT @ grad),
    launch=kernels.matmul,
    weight_rows=kernels.weight_rows,
    takes_row=kernels.fused_gemv.takes_row,
)


def unrounded(product: WithEpilogue) -> WithEpilogue:
    """The same product of halves, whose result is the f32 sums that its kernels make in any case."""
    of_halves: Any = product.gradient

    def result(*sources: Any) -> tuple[tuple[int, ...], ScalarType]:
        return product.result(*sources)[0], F32

    def gradient(grad: Tensor, y: Tensor, a: Tensor, *rest: Any) -> Any:
        return of_halves(grad.astype(a.dtype), y, a, *rest)

    return replace(product, result=result, gradient=gradient)


WIDE_MATMUL = unrounded(MATMUL)


def is_unrounded(operands: Any, dtype: DType) -> bool:
    """Whether f32 is asked of halves, which need no conversion for that."""
    own = {x.dtype if isinstance(x, Tensor) else F32 for x in operands}
    return dtype is not None and as_dtype(dtype) is F32 and len(own) == 1 and own.pop().is_half


def matmul(a: Any, b: Any, *, dtype: DType = None) -> Tensor:
    """`a @ b`: leading axes broadcast, and a vector counts as a row or a column. Integers wrap only with a `dtype`."""
    queue, (a, b) = arithmetic.as_operands("matmul", (a, b))
    shapes = getattr(a, "shape", ()), getattr(b, "shape", ())
    if not all(shapes):
        raise ShapeError(
            f"matmul needs an axis on both sides, not shapes {shapes[0]} and {shapes[1]}. Use `*` to scale."
        )
    left, right = a.reshape(1, a.size) if a.ndim == 1 else a, b.reshape(b.size, 1) if b.ndim == 1 else b
    if left.shape[-1] != right.shape[-2]:
        mismatch = f"{left.shape[-1]} columns against {right.shape[-2]} rows"
        raise ShapeError(f"matmul cannot multiply shapes {a.shape} and {b.shape}: {mismatch}")
    wraps = dtype is not None
    primitive = WIDE_MATMUL if wraps and is_unrounded((left, right), dtype) else MATMUL
    if wraps and primitive is MATMUL:
        left, right = left.astype(dtype), right.astype(dtype)
    dtype = arithmetic.common_dtype("matmul", [left, right])
    if dtype.is_bool:
        raise DTypeError("matmul takes numbers, not bool. Convert with .astype().")
    try:
        batch = arithmetic.common_shape("matmul", [left.shape[:-2], right.shape[:-2]])
    except ShapeError:
        raise ShapeError(f"matmul cannot broadcast the leading axes of shapes {a.shape} and {b.shape}") from None
    shape = (*batch, *a.shape[-2:-1], *(b.shape[-1:] if b.ndim > 1 else ()))
    if right.ndim == 2 and left.ndim > 2:  # one tall product, which also spares the gradient a sum over the batch
        left, batch = left.reshape(math.prod(left.shape[:-1]), left.shape[-1]), ()
    left, right = (arithmetic.conformed(queue, x, (*batch, *x.shape[-2:]), dtype) for x in (left, right))
    is_checked = dtype.is_integer and not wraps
    product = integer_totals.checked_matmul(left, right) if is_checked else apply(primitive, [left, right])
    return product if product.shape == shape else apply(views.RESHAPE, [product], shape)
