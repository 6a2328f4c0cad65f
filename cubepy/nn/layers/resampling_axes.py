"""Resampling along one axis. Its tables are made of tensor ops, since the lengths may be symbols."""

from __future__ import annotations

from fractions import Fraction
from typing import Any

import numpy as np

from cubepy.dsl import mathematics as m
from cubepy.dsl.location import user_line
from cubepy.dsl.types import F32, F64, I32, U32, ScalarType
from cubepy.errors import VariableSizeError
from cubepy.runtime.sizes.symbols import highest, maximum, varies
from cubepy.tensors import Tensor
from cubepy.tensors.ops import composite, creation
from cubepy.tensors.ops.gathering import rows_at

CUBIC_SLOPE = -0.75  # that of PyTorch's cubic filter at a distance of 1


def number(like: Tensor, value: Any, real: ScalarType = F32) -> Tensor:
    """A length or a factor, as a tensor beside another."""
    zero = creation.constant(like._node.queue, (), real if isinstance(value, float) else I32, 0)
    held: Tensor = zero + value
    return held.astype(real)


def places_along(like: Tensor, count: int, real: ScalarType = F32) -> Tensor:
    return creation.flat_index(like._node.queue, (count,)).astype(real)


def as_ratio(factor: float, real: ScalarType, most: int) -> Fraction | None:
    """One that gives the same whole part as `factor` does, rounded to `real`, when it multiplies up to `most`."""
    exact, eps = Fraction(float(real.dtype.type(factor))), Fraction(float(np.finfo(real.dtype).eps))
    ratio = exact.limit_denominator(1 << 10)
    is_near = ratio and -eps / 4 <= exact / ratio - 1 <= eps / 2
    return ratio if is_near and highest(most) * ratio.numerator < int(1 / eps) else None


def scaled_length(length: int, factor: float) -> int:
    """The whole part of their product."""
    if not varies(length):
        return int(length * factor)
    if (ratio := as_ratio(factor, F64, length)) is None:
        raise VariableSizeError(
            f"{user_line()}: a variable size times {factor:g} depends on how floats round, which a plan cannot follow. "
            "Give the result's size, as in `length * 7 // 10`."
        )
    return length * ratio.numerator // ratio.denominator


def _weighted_sum(x: Tensor, axis: int, taps: Tensor, weights: Tensor) -> Tensor:
    """`taps` has a column of positions for each result, in which -1 is none."""
    factors = weights.astype(x.dtype).reshape(*weights.shape, *[1] * (x.ndim - axis - 1))
    return (rows_at(x, taps, axis) * factors).sum(axis)


def resample_nearest(x: Tensor, axis: int, sources: Tensor) -> Tensor:
    """The elements at the whole parts of coordinates, or at the nearer end."""
    return rows_at(x, m.minimum(m.maximum(sources, 0).astype(I32), x.shape[axis] - 1), axis)


def cubic_weight(distance: Tensor, slope: float) -> Any:
    """Keys' filter, for distances from 0 to 2."""
    near = ((slope + 2) * distance - (slope + 3)) * distance * distance + 1
    far = slope * (((distance - 5) * distance + 8) * distance - 4)
    return m.where(distance <= 1, near, far)


def resample_filtered(
    x: Tensor,
    axis: int,
    sources: Tensor,
    slope: float | None,
    widening: tuple[Any, Any] | None = None,
    exclude_outside: bool = False,
) -> Tensor:
    """At coordinates: a linear filter, or a cubic with `slope`. A ratio above 1, `widening`, stretches it."""
    reach = radius = 1 if slope is None else 2
    length, below = x.shape[axis], m.floor(sources)
    if widening:
        wide, narrow = widening
        needed = -(-radius * wide // narrow)
        reach = maximum(needed if varies(needed) else int(needed), radius)
    offsets = places_along(x, 2 * reach, I32).reshape(2 * reach, 1) + (1 - reach)
    taps, distance = below.astype(I32) + offsets, abs(offsets.astype(sources.dtype) - (sources - below))
    positions = m.minimum(m.maximum(taps, 0), length - 1)
    if widening:
        distance = distance / m.maximum(number(x, wide, sources.dtype) / number(x, narrow, sources.dtype), 1)
        positions, distance = m.where(distance < radius, positions, -1), composite.clip(distance, 0, radius)
    weights = 1 - distance if slope is None else cubic_weight(distance, slope)
    if exclude_outside:
        weights = m.where((taps >= 0) & (taps < length), weights, 0)
    if widening or exclude_outside:
        totals = weights.sum(0)
        weights = weights / m.where(totals == 0, 1, totals)
    return _weighted_sum(x, axis, positions, weights)


def _shares(place: Tensor, length: int, places: int) -> tuple[Tensor, Tensor]:
    """`divmod(place * length, places)`, whose product may not fit. What a guess leaves over does, even if it wraps."""
    guess = (place.astype(F32) * (number(place, length) / number(place, places))).astype(I32)
    rest = (place.astype(U32) * length - guess.astype(U32) * places).astype(I32)
    return guess + rest // places, rest % places


def resample_means(x: Tensor, axis: int, places: int) -> Tensor:
    """The means of the windows that share out the axis."""
    length, place = x.shape[axis], places_along(x, places, I32)
    (starts, _), (ends, rest) = _shares(place, length, places), _shares(place + 1, length, places)
    ends, longest = ends + (rest > 0).astype(I32), (length - 2) // places + 2
    taps = starts + places_along(x, longest, I32).reshape(longest, 1)
    return _weighted_sum(x, axis, m.where(taps < ends, taps, -1), 1 / (ends - starts).astype(x.dtype)[None])
