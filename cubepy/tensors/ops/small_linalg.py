"""Functions of small vectors and matrices, batched over leading axes. Kernels can call them too.

Given no tensor, they compute on the host in float64, and return NumPy arrays.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from cubepy.dsl import linalg
from cubepy.dsl.annotations import Array, Const
from cubepy.dsl.foreign import as_numpy
from cubepy.dsl.intrinsics import index
from cubepy.dsl.small_array import frozen
from cubepy.dsl.types import F32, F64, widened
from cubepy.errors import DTypeError, ShapeError
from cubepy.runtime.launch.kernel import kernel
from cubepy.tensors.autodiff.custom import custom_op
from cubepy.tensors.ops import arithmetic, checks, contractions, creation, joining, statistics
from cubepy.tensors.tensor import Tensor


def _operands(name: str, axes: int, *given: Any) -> list[Any]:
    """All tensors, or all NumPy arrays, with at least so many axes."""
    if any(isinstance(x, Tensor) for x in given):
        operands: list[Any] = arithmetic.promoted(name, given)
    else:
        operands = [np.asarray(as_numpy(x)) for x in given]
    for x in operands:
        if x.dtype.kind not in "iuf":
            raise DTypeError(f"{name} takes numbers, not {x.dtype}. Convert with .astype().")
        if x.ndim < axes:
            raise ShapeError(f"{name} needs {'an axis' if axes == 1 else 'two axes'} or more, not shape {x.shape}")
    return operands


def _result(values: Any, axes: int) -> Any:
    """On the host, a single vector or matrix is what `cb.vec3` and its kin make."""
    is_single = isinstance(values, np.ndarray) and 0 < values.ndim == axes and max(values.shape) <= 4
    return frozen(values) if is_single else values


def _rounded(values: Any, like: Any, axes: int) -> Any:
    """In the dtype of the operand, or the usual float if that held integers."""
    if isinstance(like, Tensor):
        return values.astype(like.dtype if like.dtype.is_float else F32)
    with np.errstate(over="ignore"):
        return _result(values.astype(like.dtype if like.dtype.kind == "f" else np.float64)[()], axes)


def _widened(x: Any) -> Any:
    if isinstance(x, Tensor):
        return x.astype(widened(x.dtype) if x.dtype.is_float else F32)
    return x.astype(np.float64)


def cross(a: Any, b: Any) -> Any:
    """The cross product along the last axis, which has length 3. The other axes broadcast."""
    a, b = _operands("cross", 1, a, b)
    if a.shape[-1] != 3 or b.shape[-1] != 3:
        raise ShapeError(f"cross needs a last axis of length 3, not shapes {a.shape} and {b.shape}")
    arithmetic.common_shape("cross", [a.shape, b.shape])
    lanes = linalg.cross(*([x[..., k] for k in range(3)] for x in (a, b)))
    return joining.stack(lanes, -1) if isinstance(a, Tensor) else _result(np.stack(lanes, -1), 1)


def outer(a: Any, b: Any) -> Any:
    """`a[..., :, None] * b[..., None, :]`. Unlike NumPy's, it keeps leading axes."""
    a, b = _operands("outer", 1, a, b)
    arithmetic.common_shape("outer", [a.shape[:-1], b.shape[:-1]])
    return _result(a[..., :, None] * b[..., None, :], 2)


def trace(x: Any) -> Any:
    """The sum of the diagonal of the last two axes."""
    (x,) = _operands("trace", 2, x)
    return contractions.diagonal(x).sum(-1) if isinstance(x, Tensor) else np.trace(x, axis1=-2, axis2=-1)


def normalize(x: Any, axis: int = -1) -> Any:
    """`x` over its length along an axis. A zero vector stays zero."""
    (x,) = _operands("normalize", 1, x)
    values, axis = _widened(x), checks.as_axis(axis, x.shape)
    if isinstance(x, Tensor):
        peak = statistics.vector_norm(values.detach(), axis, ord=math.inf, keepdims=True)
        precision = linalg.Precision(creation.ones_like(peak), values.dtype is F64)
    else:
        peak, precision = abs(values).max(axis, keepdims=True, initial=0), linalg.Precision(np.float64(1), True)
    with np.errstate(all="ignore"):
        scaled = values * linalg.range_factor(precision, peak)
        return _rounded(scaled * linalg.inverse_length((scaled * scaled).sum(axis, keepdims=True)), x, 1)


@kernel(checked=False)
def each_matrix(formula: Const[Any], size: Const[int], x: Array[Any], results: tuple[Array[Any], ...]) -> None:
    i = index()
    rows = tuple(tuple(x[i, row, column] for column in range(size)) for row in range(size))
    answer = formula(linalg.Precision(x.dtype(1), x.dtype is F64), rows)
    for out, part in zip(results, answer if len(results) > 1 else (answer,), strict=True):
        if out.ndim == 1:
            out[i] = part
        elif out.ndim == 2:
            for k, entry in enumerate(part):
                out[i, k] = entry
        else:
            for row, entries in enumerate(part):
                for column, entry in enumerate(entries):
                    out[i, row, column] = entry


def _square(formula: Any, x: Any) -> Any:
    name, sizes = formula.__name__, linalg.SIZES[formula]
    (x,) = _operands(name, 2, x)
    if x.shape[-2:] not in [(size, size) for size in sizes]:
        raise ShapeError(f"{name} takes square matrices of {sizes[0]} to {sizes[-1]} rows, not shape {x.shape}")
    return x


def _of_square(formula: Any, x: Any, ranks: Sequence[int]) -> list[Any]:
    """Each result has so many axes of its own."""
    x = _square(formula, x)
    values, batch, size = _widened(x), x.shape[:-2], int(x.shape[-1])
    count = math.prod(batch)
    values = values.reshape(count, size, size)
    if isinstance(x, Tensor):
        results: Any = tuple(creation.empty((count, *[size] * rank), values.dtype, device=x.device) for rank in ranks)
        each_matrix.forall(count)(formula, size, values, results)
    else:
        with np.errstate(all="ignore"):
            answer = formula(linalg.Precision(np.ones(count), True), tuple(map(tuple, np.moveaxis(values, 0, -1))))
        results = [np.moveaxis(np.array(part), -1, 0) for part in (answer if len(ranks) > 1 else [answer])]
    return [_rounded(part.reshape((*batch, *part.shape[1:])), x, part.ndim - 1) for part in results]


@custom_op
def _det(x: Any) -> Any:
    return _of_square(linalg.det, x, [0])[0]


@_det.backward
def _(grad: Tensor, result: Tensor, x: Tensor) -> Any:
    """The cofactors, which are right at singular matrices and at any scale, and have gradients in turn."""
    size = int(x.shape[-1])
    others = np.array([np.delete(np.arange(size), k) for k in range(size)])
    minors = x[..., others, :][..., others].swapaxes(-3, -2)
    signs = creation.tensor((-1.0) ** np.indices((size, size)).sum(0), x.dtype, device=x.device)
    return grad[..., None, None] * signs * (minors[..., 0, 0] if size == 2 else _det(minors))


def det(x: Any) -> Any:
    """The determinant of each matrix of 2 to 4 rows in the last two axes."""
    x = _square(linalg.det, x)
    return _rounded(_det(_widened(x)), x, 0) if isinstance(x, Tensor) else _of_square(linalg.det, x, [0])[0]


def inv(x: Any) -> Any:
    """The inverse of each matrix of 2 to 4 rows. That of a singular one is huge, infinite or NaN."""
    return _of_square(linalg.inv, x, [2])[0]


def svd(x: Any) -> linalg.SVD:
    """`U`, `S` and `Vh` of each 2x2 or 3x3 matrix, as in NumPy."""
    return linalg.SVD(*_of_square(linalg.svd, x, [2, 1, 2]))
