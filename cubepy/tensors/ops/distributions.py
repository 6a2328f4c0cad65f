"""Random tensors. A parameter is a number, or for floats and `bernoulli` a tensor that broadcasts to the shape."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from cubepy.dsl.annotations import DType
from cubepy.dsl.function import func
from cubepy.dsl.mathematics import cos, log, sqrt, where
from cubepy.dsl.polyfills.integers import high_product
from cubepy.dsl.types import F16, F32, F64, I32, U32, U64, ScalarType, largest_float, widened
from cubepy.errors import ArgumentError, DTypeError
from cubepy.kernels.layout import Shape
from cubepy.runtime.device import queue_of
from cubepy.runtime.queue import Queue
from cubepy.runtime.sizes.symbols import SYMBOLIC, current, varies
from cubepy.tensors.graph import Elementwise
from cubepy.tensors.ops import arithmetic, checks, creation, overflow
from cubepy.tensors.ops.creation import Where
from cubepy.tensors.ops.randomness import random_words, unit_interval
from cubepy.tensors.tensor import Tensor, apply

Sizes = int | Sequence[int]

_FARTHEST = 6  # standard deviations, beyond which no normal f32 is drawn


def _place(shape: Sizes, device: Where, *parameters: Any) -> tuple[Queue, Shape]:
    own = next((parameter.device for parameter in parameters if isinstance(parameter, Tensor)), None)
    return queue_of(own if device is None else device), creation.as_shape(shape)


def _float_dtype(name: str, queue: Queue, dtype: DType) -> ScalarType:
    wanted = creation.supported_dtype(queue, F32 if dtype is None else dtype)
    if not wanted.is_float:
        raise DTypeError(f"{name} gives floats, not {wanted}")
    return wanted


def _as_tensors(queue: Queue, *parameters: Any) -> list[Any]:
    """Of variable sizes, whose values are as unknown as a tensor's."""
    return [creation.as_operand(queue, x) if isinstance(x, SYMBOLIC) else x for x in map(current, parameters)]


def _parameter(what: str, value: Any, queue: Queue, shape: Shape, dtype: ScalarType) -> Tensor:
    if not isinstance(value, Tensor | int | float | np.integer | np.floating):
        raise DTypeError(f"{what} must be a number or a tensor, not a {type(value).__name__}")
    if not isinstance(value, Tensor) and not math.isfinite(value):
        raise ArgumentError(f"{what} must be finite, not {value}")
    return arithmetic.conformed(queue, value, shape, dtype)


def _fractions(queue: Queue, shape: Shape, dtype: ScalarType) -> tuple[Tensor, Tensor]:
    """Two independent floats in [0, 1), with every bit of an f32 or f64 random."""
    if dtype is not F64:
        first, second = map(unit_interval, random_words(queue, shape))
    else:
        draws = (random_words(queue, shape) for _ in range(2))
        first, second = ((high.astype(F64) * 2.0**21 + (low >> 11).astype(F64)) * 2.0**-53 for high, low in draws)
    return first, second


def uniform(
    shape: Sizes,
    *,
    low: Any = 0.0,
    high: Any = 1.0,
    dtype: DType = None,
    device: Where = None,
    requires_grad: bool = False,
) -> Tensor:
    """Floats from `low` up to but not including `high`."""
    queue, sizes = _place(shape, device, low, high)
    wanted, (low, high) = _float_dtype("uniform", queue, dtype), _as_tensors(queue, low, high)
    wide = widened(wanted)
    start, end = (_parameter("uniform's bounds", bound, queue, sizes, wide) for bound in (low, high))
    if not isinstance(low, Tensor) and not isinstance(high, Tensor) and low > high:
        raise ArgumentError(f"uniform's low, {low}, is above its high, {high}")
    fraction = _fractions(queue, sizes, wide)[0]
    values = (start * (1 - fraction) + end * fraction).astype(wanted)  # `end - start` could overflow
    start, end = (arithmetic.conformed(queue, bound, sizes, wanted) for bound in (low, high))
    return creation.tracked(where((values < start) | (values >= end), start, values), requires_grad)  # by rounding


def normal(
    shape: Sizes,
    *,
    mean: Any = 0.0,
    std: Any = 1.0,
    dtype: DType = None,
    device: Where = None,
    requires_grad: bool = False,
) -> Tensor:
    """Normally distributed floats, by the Box-Muller transform."""
    queue, sizes = _place(shape, device, mean, std)
    wanted, (mean, std) = _float_dtype("normal", queue, dtype), _as_tensors(queue, mean, std)
    wide = widened(wanted)
    centre, scale = (_parameter("normal's mean and std", value, queue, sizes, wide) for value in (mean, std))
    if not isinstance(std, Tensor) and std < 0:
        raise ArgumentError(f"normal's std cannot be negative, as {std} is")
    radius, angle = _fractions(queue, sizes, wide)
    standard = sqrt(-2 * log(1 - radius)) * cos(math.tau * angle)
    values = centre + scale * standard
    is_small = not any(isinstance(each, Tensor) for each in (mean, std)) and abs(
        mean
    ) + _FARTHEST * std < largest_float(F16)
    return creation.tracked(values.astype(wanted) if is_small else overflow.converted(values, wanted), requires_grad)


def bernoulli(shape: Sizes, *, p: Any = 0.5, dtype: DType = bool, device: Where = None) -> Tensor:
    """True with probability `p`."""
    queue, sizes = _place(shape, device, p)
    (p,) = _as_tensors(queue, p)
    chance = _parameter("bernoulli's p", p, queue, sizes, F32)
    if not isinstance(p, Tensor) and not 0 <= p <= 1:
        raise ArgumentError(f"bernoulli's p must be from 0 to 1, not {p}")
    return (_fractions(queue, sizes, F32)[0] < chance).astype(dtype)


@func
def _below(high: Any, low: Any, count: Any, half: Any) -> Any:
    """`count` times the fraction that two words spell, rounded down. With one word, some results would be likelier."""
    middle = high * count
    return high_product(high, count, half) + (middle + high_product(low, count, half) < middle)


BELOW = Elementwise("randint", lambda high, *_: (high.shape, high.dtype), _below, None, _below)


def randint(shape: Sizes, *, low: int = 0, high: int, dtype: DType = I32, device: Where = None) -> Tensor:
    """Integers from `low` up to but not including `high`."""
    queue, sizes = _place(shape, device)
    wanted = creation.supported_dtype(queue, dtype)
    if not wanted.is_integer:
        raise DTypeError(f"randint gives integers, not {wanted}")
    low, high = checks.as_integer("randint's low", low), checks.as_integer("randint's high", high)
    if low >= high:
        raise ArgumentError(f"there is no integer from {low} up to {high}")
    creation.require_holds(wanted, low)
    creation.require_holds(wanted, high - 1)
    words, unsigned = random_words(queue, sizes), U64 if wanted.size == 8 else U32
    if unsigned is U64:
        first, second = (a.astype(U64) << 32 | b.astype(U64) for a, b in (words, random_words(queue, sizes)))
        words = first, second
    offsets = words[0]
    if unsigned.holds(high - low):
        numbers = (creation.constant(queue, sizes, unsigned, n) for n in (high - low, unsigned.bits // 2))
        offsets = apply(BELOW, [*words, *numbers])
    start = creation.as_operand(queue, low).astype(unsigned) if varies(low) else low & unsigned.highest
    return (offsets + start).astype(wanted)
