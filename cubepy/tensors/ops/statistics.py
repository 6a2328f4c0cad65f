"""Formulas over reductions: spread, norms and softmax. Halves are computed in f32, and integers give f32."""

from __future__ import annotations

import math
import numbers
from typing import Any, cast

import numpy as np

from cubepy.dsl.mathematics import exp, isinf, log, sqrt, where
from cubepy.dsl.types import F16, F32, F64, U8, U32, U64, widened
from cubepy.errors import ArgumentError, ShapeError
from cubepy.runtime.sizes.symbols import highest, lowest, maximum, minimum
from cubepy.tensors.ops import creation, reductions, views
from cubepy.tensors.tensor import Axes, Tensor


def _prepared(name: str, x: Tensor, axis: Axes) -> tuple[Tensor, tuple[int, ...], int]:
    """`x` as a float of at least 32 bits, the axes, and the number of elements along them."""
    axes = reductions.reduced_axes(name, x, axis)
    return x.astype(widened(x.dtype) if x.dtype.is_float else F32), axes, math.prod(x.shape[k] for k in axes)


def _like(x: Tensor, result: Tensor) -> Tensor:
    return result.astype(x.dtype if x.dtype.is_float else F32)


def _power(x: Tensor, exponent: float) -> Any:
    """Of a value that is not negative. The slope at 0 is taken as 0, as in PyTorch, where it would be infinite."""
    base = where(x == 0, 1, x)
    return where(x == 0, 0 if exponent > 0 else math.inf, sqrt(base) if exponent == 0.5 else base**exponent)


def _variance(name: str, x: Tensor, axis: Axes, correction: float, keepdims: bool) -> Tensor:
    values, axes, count = _prepared(name, x, axis)
    if x.dtype.is_integer and highest(x.size):  # f32 could round large neighbours to one number
        least = reductions.extreme_or_neutral(reductions.MIN, x, axes, True)
        values = (x - least).astype({1: U8, 4: U32, 8: U64}[x.dtype.size]).astype(F32)
    if not isinstance(correction, numbers.Real) or not correction >= 0:
        raise ArgumentError(f"{name}'s correction must be a number from 0 up, not {correction!r}")
    deviations = values - values.mean(axes, keepdims=True)
    return (deviations * deviations).sum(axes, keepdims=keepdims) / _freedom(count, float(correction))


def _freedom(count: int, correction: float) -> Any:
    """`max(count - correction, 0)`, with no comparison of a variable count."""
    whole, part = divmod(min(correction, 2.0**31), 1)
    left = maximum(count - int(whole), 0)
    return left - part * minimum(left, 1) if part else left


def var(x: Tensor, axis: Axes = None, *, correction: float = 0, keepdims: bool = False) -> Tensor:
    """`sum((x - mean)²) / (n - correction)`. PyTorch's default is a correction of 1."""
    return _like(x, _variance("var", x, axis, correction, keepdims))


def std(x: Tensor, axis: Axes = None, *, correction: float = 0, keepdims: bool = False) -> Tensor:
    """The square root of `var`."""
    return _like(x, _power(_variance("std", x, axis, correction, keepdims), 0.5))


def _range_factor(values: Tensor, axes: tuple[int, ...], order: float) -> Any:
    """After it, the largest power neither overflows nor underflows. It cancels out, and so needs no gradient."""
    extreme = reductions.MAX if order > 0 else reductions.MIN
    size = reductions.extreme_or_neutral(extreme, abs(values.detach()), axes, True)
    limit = 2.0 ** ((720 if values.dtype is F64 else 88) / max(2, abs(order)))
    return where(
        (size <= 0) | isinf(size), 1, where(size > limit, limit, where(size < 1 / limit, 1 / limit, size)) / size
    )


def _norm_on_host(given: Any, axis: Any, order: float, keepdims: bool) -> Any:
    sizes = abs(np.asarray(given, np.float64))
    peak = sizes.max(axis, keepdims=True, initial=0) if order > 0 else sizes.min(axis, keepdims=True, initial=np.inf)
    scale = np.ldexp(1.0, np.frexp(peak)[1] - 1) if order else np.ones_like(peak)
    with np.errstate(over="ignore"):
        norm = np.linalg.vector_norm(sizes / scale, axis=axis, ord=order, keepdims=True) * scale
        return (norm if keepdims else norm.squeeze(axis))[()].astype(given.dtype if given.dtype.kind == "f" else float)


def vector_norm(x: Tensor, axis: Axes = None, *, ord: float = 2, keepdims: bool = False) -> Tensor:
    """`sum(abs(x) ** ord) ** (1 / ord)`. Order 0 counts what is not zero, and ±inf takes the extreme size."""
    if isinstance(given := cast(Any, x), np.ndarray):  # as a helper has it, when it runs on the host
        return cast(Tensor, _norm_on_host(given, axis, ord, keepdims))
    values, axes, count = _prepared("vector_norm", x, axis)
    if not isinstance(ord, numbers.Real) or math.isnan(ord):
        raise ArgumentError(f"vector_norm's ord must be a number, not {ord!r}")
    if ord == 0:
        norm = reductions.count_nonzero(values, axes, keepdims=keepdims)
    elif ord == 1 or (ord == math.inf and not highest(count)):
        norm = abs(values).sum(axes, keepdims=keepdims)
    elif ord == math.inf and not lowest(count):
        norm = reductions.extreme_or_neutral(reductions.MAX, abs(values), axes, keepdims)
        norm = where(norm < 0, 0, norm)
    elif math.isinf(ord):
        norm = (reductions.max if ord > 0 else reductions.min)(abs(values), axes, keepdims=keepdims)
    else:
        always_fits = (x.dtype is F16 and ord == 2) or not highest(count)
        factor = 1 if always_fits else _range_factor(values, axes, ord)
        values = values * factor
        powers = values * values if ord == 2 else _power(abs(values), float(ord))
        norm = _power(powers.sum(axes, keepdims=True), 1 / float(ord)) / factor
        norm = norm if keepdims else views.with_shape(norm, tuple(n for k, n in enumerate(x.shape) if k not in axes))
    return _like(x, norm)


def matrix_norm(x: Tensor, *, ord: float | str = "fro", keepdims: bool = False) -> Tensor:
    """Over the last two axes: "fro", or the extreme sum of sizes in a column (±1) or a row (±inf)."""
    values, _, _ = _prepared("matrix_norm", x, None)
    if x.ndim < 2:
        raise ShapeError(f"matrix_norm needs two axes or more, not shape {x.shape}")
    if ord == "fro":
        return vector_norm(x, (-2, -1), keepdims=keepdims)
    if isinstance(ord, str) or ord not in (1, -1, math.inf, -math.inf):
        raise ArgumentError(f'matrix_norm\'s ord is "fro", 1, -1, inf or -inf, not {ord!r}')
    sums = abs(values).sum(-1 if math.isinf(ord) else -2, keepdims=True)
    return _like(x, vector_norm(sums, (-2, -1), ord=math.copysign(math.inf, ord), keepdims=keepdims))


def peak_of(values: Tensor, axes: tuple[int, ...], count: int) -> Tensor:
    """What to subtract so that `exp` cannot overflow. It cancels out, and so needs no gradient."""
    if not highest(count):
        return creation.constant(values._node.queue, (), values.dtype, 0)
    return reductions.extreme_or_neutral(reductions.MAX, values.detach(), axes, True)


def softmax(x: Tensor, axis: Axes = -1) -> Tensor:
    """`exp(x) / sum(exp(x))`."""
    values, axes, count = _prepared("softmax", x, axis)
    weights = exp(values - peak_of(values, axes, count))
    return _like(x, weights / weights.sum(axes, keepdims=True))


def log_softmax(x: Tensor, axis: Axes = -1) -> Tensor:
    """`x - log(sum(exp(x)))`."""
    values, axes, count = _prepared("log_softmax", x, axis)
    shifted = values - peak_of(values, axes, count)
    return _like(x, shifted - log(exp(shifted).sum(axes, keepdims=True)))


def logsumexp(x: Tensor, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """`log(sum(exp(x)))`, without overflow."""
    values, axes, count = _prepared("logsumexp", x, axis)
    peak = peak_of(values, axes, count)
    shift = where(isinf(peak), 0, peak)
    result = _like(x, log(exp(values - shift).sum(axes, keepdims=True)) + shift)
    return result if keepdims else views.with_shape(result, tuple(n for k, n in enumerate(x.shape) if k not in axes))
