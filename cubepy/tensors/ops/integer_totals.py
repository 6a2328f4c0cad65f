"""Integer sums and products that are right or raise.

Arithmetic that wraps gives the right total whenever that fits, in any order and whatever the partial results do. So
each function here computes the wrapped total, and beside it whether the true one fits.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from cubepy.dsl.mathematics import isnan, sqrt
from cubepy.dsl.types import BOOL, F32, I32, ScalarType, widened
from cubepy.kernels.matmul.exact import sums_fit
from cubepy.runtime.sizes.symbols import highest
from cubepy.tensors.graph import Launching
from cubepy.tensors.ops import bounds, creation, linalg, overflow
from cubepy.tensors.tensor import Tensor, apply

# Sums or multiplies elements in a dtype, and may wrap.
Combine = Callable[[Tensor, ScalarType], Tensor]

SUMS_FIT = Launching("matmul_fits", lambda a, b, is_sure: (is_sure.shape, BOOL), None, None, sums_fit)


def _field(x: Tensor, start: int, width: int) -> Any:
    return (x >> start) & (2**width - 1)


def _sum_by_digits(x: Tensor, count: int, dtype: ScalarType, add_up: Combine) -> tuple[Tensor, Tensor]:
    """The wrapped sum, and how many times `2 ** dtype.bits` it lacks. Digits are so short that theirs cannot wrap."""
    (low, high), count = bounds.bounds(x), highest(count)
    if dtype.holds(count * low, count * high):
        total = add_up(x, dtype)
        return total, creation.zeros_like(total, I32)
    x, spare = x.astype(dtype), (count - 1).bit_length()
    width, shift = dtype.bits - spare, 0
    total = carried = creation.constant(x._node.queue, (), dtype, 0)
    while not dtype.holds(count * (low >> shift), count * (high >> shift) + count - 1):
        digits = add_up(_field(x, shift, width), dtype)
        total = total + (digits << shift)
        carried = _field(digits + carried, width, spare)
        shift += width
    digits = add_up(x >> shift, dtype)
    total = total + (digits << shift)
    upper_word = (digits + carried) >> (dtype.bits - shift)
    return total, upper_word.astype(I32) + (total < 0)


def checked_sum(x: Tensor, count: int, dtype: ScalarType, add_up: Combine) -> Tensor:
    """`add_up` takes `count` elements for each total."""
    if dtype.holds(*bounds.of_sum(bounds.bounds(x), count)):
        return add_up(x, dtype)
    message = overflow.of_total("the result of sum", x, dtype, is_sum=True)
    if (wide := overflow.widest(x)).size > dtype.size:
        return overflow.narrowed(add_up(x, wide), dtype, message)
    total, lacking = _sum_by_digits(x, count, dtype, add_up)
    return overflow.checked(total, lacking == 0, message)


def rounded_sum(x: Tensor, count: int, add_up: Combine) -> Tensor:
    """The true sum in f32. Adding floats would lose what is left where large terms cancel."""
    dtype = I32 if I32.holds(*bounds.of_sum(bounds.bounds(x), count)) else overflow.widest(x)
    total, lacking = _sum_by_digits(x, count, dtype, add_up)
    return total.astype(F32) + lacking.astype(F32) * 2.0**dtype.bits


def checked_scatter(base: Tensor, values: Tensor, add_up: Combine) -> Tensor:
    """`base` plus sums along the middle axis of `values`. It keeps to 32 bits if it can, since atomics have no more."""
    dtype, count = I32 if base.dtype.size == 1 else base.dtype, values.shape[1]
    message = overflow.of_total("the result of scatter_add", base, base.dtype)
    if base.dtype.holds(*bounds.RULES["add"](bounds.bounds(base), bounds.of_sum(bounds.bounds(values), count))):
        return (base + add_up(values, dtype)).astype(base.dtype)
    sums, lacking = _sum_by_digits(values, count, dtype, add_up)
    total = base + sums
    carry = (total < base).astype(I32) - (sums < 0)  # 1 where that wrapped upward, and -1 downward
    fits = lacking + carry == 0
    return overflow.narrowed(overflow.checked(total, fits, message), base.dtype, message)


def checked_running_sum(name: str, x: Tensor, count: int, dtype: ScalarType, add_up: Combine) -> Tensor:
    """The first total that does not fit is one step from a total that does."""
    totals = add_up(x, dtype)
    if dtype.holds(*bounds.of_sum(bounds.bounds(x), count)):
        return totals
    message = overflow.of_total(f"the result of {name}", x, dtype, is_sum=True)
    has_fallen = totals < totals - x
    return overflow.checked(totals, has_fallen == (x < 0), message)


def is_near(wrapped: Tensor, estimate: Tensor) -> Any:
    """Whether an integer product did not wrap, from the same product in f32. That is NaN only for infinity times 0."""
    is_close = abs(estimate - wrapped.astype(F32)) < 2.0 ** (wrapped.dtype.bits - 1)
    return is_close | isnan(estimate)


def checked_product(name: str, x: Tensor, count: int, dtype: ScalarType, multiply: Combine) -> Tensor:
    """Few factors of a product that fits are other than ±1, so its estimate is rounded only a few times."""
    product = multiply(x, dtype)
    if dtype.holds(max(map(abs, bounds.bounds(x))) ** min(highest(count), dtype.bits)):
        return product
    message = overflow.of_total(f"the result of {name}", x, dtype)
    return overflow.checked(product, is_near(product, multiply(x.astype(F32), F32)), message)


def _lengths(x: Tensor, axis: int) -> Any:
    floats = x.astype(F32)
    return sqrt((floats * floats).sum(axis, keepdims=True))


def checked_matmul(a: Tensor, b: Tensor) -> Tensor:
    """They have one dtype and one batch shape. Only the elements that are in doubt are worked out exactly."""
    dtype, message = a.dtype, overflow.of_total("the result of matmul", a, a.dtype)
    if dtype.holds(*bounds.of_sum(bounds.of_product(bounds.bounds(a), bounds.bounds(b)), a.shape[-1])):
        return apply(linalg.MATMUL, [a, b])
    if dtype is not widened(dtype):
        return overflow.narrowed(checked_matmul(a.astype(I32), b.astype(I32)), dtype, message)
    product, batches = apply(linalg.MATMUL, [a, b]), math.prod(a.shape[:-2])
    is_sure = _lengths(a, -1) * _lengths(b, -2) < 0.99 * dtype.highest  # by the Cauchy-Schwarz inequality
    fits = apply(SUMS_FIT, [x.reshape(batches, *x.shape[-2:]) for x in (a, b, is_sure)])
    return overflow.checked(product, fits.reshape(product.shape), message)
