"""Resize, one axis at a time. The taps and their weights follow from shapes alone, so they are found when planning."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from cubepy.dsl import mathematics as m
from cubepy.dsl.annotations import Const
from cubepy.dsl.types import F32, I32, widened
from cubepy.errors import OnnxError, ShapeError
from cubepy.importers.onnx.registry import Call, one_of, op
from cubepy.runtime.arrays import require_indexable
from cubepy.tensors import Tensor
from cubepy.tensors.ops import checks, creation, gathering, joining, views

Numbers = Sequence[float]

_TIE = 1e-6  # ONNX Runtime takes a source this near to halfway for halfway
_ROUNDINGS: dict[str, Any] = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5 - _TIE),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5 + _TIE),
    "floor": np.floor,
    "ceil": np.ceil,
}


class Axis(NamedTuple):
    length: int
    places: int
    scale: float
    crop: tuple[float, float]

    def sources(self, transformation: str, real: Any) -> Any:
        """Where each place of the result lies in the input, computed in the dtype `real`."""
        length, places, scale, start, end = map(real, (self.length, self.places, self.scale, *self.crop))
        place, last = np.arange(self.places, dtype=real), length - 1
        centred = (place + 0.5) / scale - 0.5
        gaps, offset = max(places - 1, 1), length / 2 * (1 - places / (scale * length))
        cropped = start * last + place * (end - start) * last / gaps
        found = {
            "half_pixel": centred,
            "half_pixel_symmetric": offset + (place.astype(np.float64) + 0.5) / scale - 0.5,
            "pytorch_half_pixel": centred if places > 1 else place,
            "tf_half_pixel_for_nn": (place + 0.5) / scale,
            "asymmetric": place / scale,
            "align_corners": place * last / gaps,
            "tf_crop_and_resize": cropped if places > 1 else place + 0.5 * (start + end) * last,
        }
        return found[one_of("coordinate_transformation_mode", transformation, *found)].astype(real).astype(np.float64)


def cubic_weight(distance: Any, slope: float) -> Any:
    """Keys' filter, for arrays or tensors of distances from 0 to 2."""
    near = ((slope + 2) * distance - (slope + 3)) * distance * distance + 1
    far = slope * (((distance - 5) * distance + 8) * distance - 4)
    return (m.where if isinstance(distance, Tensor) else np.where)(distance <= 1, near, far)


def _nearest(x: Tensor, axis: int, positions: Any) -> Tensor:
    repeats, rest = divmod(len(positions), x.shape[axis])
    if not rest and np.array_equal(positions, np.arange(len(positions)) // repeats):
        return joining.repeat(x, repeats, axis=axis)
    return gathering.rows_at(x, creation.tensor(positions, I32), axis)


def _blended(x: Tensor, axis: int, sources: Any, slope: float | None, shrink: float, exclude_outside: int) -> Tensor:
    """A linear filter, or a cubic one with `slope`, widened by `1 / shrink`."""
    radius, length = 1 if slope is None else 2, x.shape[axis]
    reach = math.ceil(radius / shrink)
    taps = np.floor(sources) + np.arange(1 - reach, reach + 1)[:, None]
    distance = np.minimum(np.abs(taps - sources) * shrink, radius)
    weights = 1 - distance if slope is None else cubic_weight(distance, slope)
    if exclude_outside:
        weights = weights * ((taps >= 0) & (taps < length))
    totals = weights.sum(0)
    weights = (weights / np.where(totals == 0, 1, totals)).reshape(*taps.shape, *[1] * (x.ndim - 1 - axis))
    taken = gathering.rows_at(x, creation.tensor(taps.clip(0, length - 1), I32), axis)
    return (taken * creation.tensor(weights, x.dtype)).sum(axis)


def _axes(lengths: Sequence[int], roi: Any, scales: Any, sizes: Any, policy: str) -> list[Axis]:
    if bool(scales) == bool(sizes) or len(scales or sizes) != len(lengths) or min(scales or sizes) < 0:
        raise OnnxError(f"it needs either scales or sizes for {len(lengths)} axes, and got {scales} and {sizes}")
    if scales:  # rounded to f32, so that 10 times 0.7 is 7
        sizes = [math.floor(np.float32(n) * np.float32(scale)) for n, scale in zip(lengths, scales, strict=True)]
    elif one_of("keep_aspect_ratio_policy", policy, "stretch", "not_larger", "not_smaller") == "stretch":
        scales = [size / max(length, 1) for size, length in zip(sizes, lengths, strict=True)]
    else:
        scale = (min if policy == "not_larger" else max)(
            size / length for size, length in zip(sizes, lengths, strict=True)
        )
        scales, sizes = [scale] * len(lengths), [math.floor(length * scale + 0.5) for length in lengths]
    require_indexable(sizes)
    crops = zip(roi[: len(lengths)], roi[len(lengths) :], strict=True) if roi else [(0.0, 1.0)] * len(lengths)
    return [Axis(*each) for each in zip(lengths, sizes, scales, crops, strict=True)]


@op("Resize")
def resize(
    x: Tensor,
    roi: Const[Numbers | None] = None,
    scales: Const[Numbers | None] = None,
    sizes: Const[Sequence[int] | None] = None,
    *,
    mode: str,
    coordinate_transformation_mode: str = "asymmetric",
    nearest_mode: str = "floor",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    antialias: int = 0,
    axes: Sequence[int] | None = None,
    keep_aspect_ratio_policy: str = "stretch",
    call: Call,
) -> Tensor:
    if call.version < 11 and not scales:  # which had no roi
        roi, scales = None, roi
    crops = coordinate_transformation_mode == "tf_crop_and_resize"
    chosen = checks.as_axes(tuple(axes or range(x.ndim)), x.shape)
    plans = _axes([x.shape[k] for k in chosen], roi if crops else None, scales, sizes, keep_aspect_ratio_policy)
    is_nearest = one_of("mode", mode, "nearest", "linear", "cubic") == "nearest"
    if not crops and all(plan.places == plan.length for plan in plans):
        return x  # as in ONNX Runtime and PyTorch, even for a scale of 1.1
    y = x if is_nearest else x.astype(widened(x.dtype) if x.dtype.is_float else F32)
    for axis, plan in zip(chosen, plans, strict=True):
        if plan == (plan.length, plan.length, 1, (0, 1)):
            continue
        if not plan.places:
            y = views.along(y, axis, slice(0))
            continue
        if not plan.length:
            raise ShapeError(f"axis {axis} of shape {x.shape} has nothing to resize")
        # A source on the border between two pixels falls on the side to which ONNX Runtime rounds it, in f32.
        sources = plan.sources(coordinate_transformation_mode, np.float32 if is_nearest or crops else np.float64)
        if is_nearest:
            rounded = _ROUNDINGS[one_of("nearest_mode", nearest_mode, *_ROUNDINGS)]
            if call.version < 11 and plan.scale < 1:
                rounded = np.ceil
            y = _nearest(y, axis, rounded(sources).clip(0, plan.length - 1))
        else:
            shrink = min(plan.scale, 1) if antialias else 1
            y = _blended(y, axis, sources, cubic_coeff_a if mode == "cubic" else None, shrink, exclude_outside)
        if crops:
            is_outside = ((sources < 0) | (sources > plan.length - 1)).reshape(-1, *[1] * (x.ndim - 1 - axis))
            y = m.where(creation.tensor(is_outside), creation.full((), extrapolation_value, y.dtype), y)
    return (m.round(y) if y.dtype.is_float and not x.dtype.is_float else y).astype(x.dtype)


@op("Upsample")
def upsample(x: Tensor, scales: Const[Numbers], *, mode: str, call: Call) -> Tensor:
    return resize(x, None, scales, mode=mode, call=call)
