"""Matrix products."""

from __future__ import annotations

import functools
import math
from dataclasses import replace
from typing import Any

import numpy as np

from cubepy.dsl.annotations import DType
from cubepy.dsl.types import F32, HostArray, ScalarType, as_dtype
from cubepy.errors import DTypeError, ShapeError
from cubepy.kernels import matmul as kernels
from cubepy.kernels.layout import Shape
from cubepy.runtime.sizes.symbols import always_equal
from cubepy.tensors.graph import Saves, WithEpilogue
from cubepy.tensors.ops import arithmetic, integer_totals, joining, splitting, views
from cubepy.tensors.tensor import Tensor, apply


def _in_numpy(a: HostArray, b: HostArray) -> Any:
    # BLAS has no halves, and takes only plain strides.
    dtype = np.float32 if a.dtype == np.float16 else a.dtype
    a, b = (x.astype(dtype, copy=False) if x.flags.forc else np.ascontiguousarray(x, dtype) for x in (a, b))
    return a @ b


def _right_gradient(grad: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """That of `weight.T` is laid out like `weight`, so that an optimizer reads both in vectors."""
    with b._node.queue.lock:
        is_transposed = b.ndim == 2 and b._node.primitive is views.PERMUTE
    return (grad.mT @ a).mT if is_transposed else a.mT @ grad


MATMUL: WithEpilogue = WithEpilogue(
    "matmul",
    result=lambda a, b: ((*a.shape[:-1], b.shape[-1]), a.dtype),
    numpy=_in_numpy,
    gradient=lambda grad, y, a, b: (lambda: grad @ b.mT, lambda: _right_gradient(grad, a, b)),
    saves=Saves.FACTORS,
    launch=kernels.matmul,
    weight_rows=kernels.weight_rows,
    fuses_row=kernels.fused_gemv.fuses_row,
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


@functools.lru_cache(maxsize=1024)
def _shapes(a: Shape, b: Shape) -> tuple[Shape, Shape, Shape, Shape, Shape]:
    """Of each operand as matrices, of each of those once broadcast, and of the result."""
    if not (a and b):
        raise ShapeError(f"matmul needs an axis on both sides, not shapes {a} and {b}. Use `*` to scale.")
    left, right = (1, *a) if len(a) == 1 else a, (*b, 1) if len(b) == 1 else b
    if left[-1] != right[-2]:
        raise ShapeError(f"matmul cannot multiply shapes {a} and {b}: {left[-1]} columns against {right[-2]} rows")
    try:
        batch = arithmetic.common_shape("matmul", [left[:-2], right[:-2]])
    except ShapeError:
        raise ShapeError(f"matmul cannot broadcast the leading axes of shapes {a} and {b}") from None
    result = (*batch, *a[-2:-1], *(b[-1:] if len(b) > 1 else ()))
    if len(right) == 2:  # one tall matmul, which also spares the gradient a sum over the batch
        left, batch = (math.prod(left[:-1]), left[-1]), ()
    return left, right, (*batch, *left[-2:]), (*batch, *right[-2:]), result


def _by_parts(a: Tensor, b: splitting.Split, dtype: DType) -> Tensor:
    if b.axis == 1:
        return joining.concat([matmul(a, part, dtype=dtype) for part in b.parts], axis=-1)
    result = arithmetic.common_dtype("matmul", [a, b.parts[0]]) if dtype is None else as_dtype(dtype)
    sums = F32 if result.is_half else dtype  # so that halves are rounded once
    terms = (matmul(a[..., slice(*span)], part, dtype=sums) for part, span in zip(b.parts, b.spans, strict=True))
    return functools.reduce(Tensor.__add__, terms).astype(result)


def matmul(a: Any, b: Any, *, dtype: DType = None) -> Tensor:
    """`a @ b`: leading axes broadcast, and a vector counts as a row or a column. Integers wrap only with a `dtype`."""
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray):  # as a helper has them, when it runs on the host
        return np.matmul(a, b, dtype=dtype and as_dtype(dtype).dtype)  # type: ignore[no-any-return]
    queue, (a, b) = arithmetic.as_operands("matmul", (a, b))
    own = getattr(a, "shape", ()), getattr(b, "shape", ())
    left, right, whole_left, whole_right, shape = _shapes(*own)
    if split := splitting.parts_of(b):
        return _by_parts(a, split, dtype)
    a = a if always_equal(left, own[0]) else views.with_shape(a, left)
    b = b if always_equal(right, own[1]) else views.with_shape(b, right)
    wraps = dtype is not None
    primitive = WIDE_MATMUL if wraps and is_unrounded((a, b), dtype) else MATMUL
    if wraps and primitive is MATMUL:
        a, b = a.astype(dtype), b.astype(dtype)
    dtype = arithmetic.common_dtype("matmul", [a, b])
    if dtype.is_bool:
        raise DTypeError("matmul takes numbers, not bool. Convert with .astype().")
    a, b = arithmetic.conformed(queue, a, whole_left, dtype), arithmetic.conformed(queue, b, whole_right, dtype)
    product = integer_totals.checked_matmul(a, b) if dtype.is_integer and not wraps else apply(primitive, (a, b))
    return product if always_equal(product.shape, shape) else views.with_shape(product, shape)
