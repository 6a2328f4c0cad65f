"""Resize, one axis at a time. The taps and their weights follow from shapes alone, so they are found when planning."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from cubepy.dsl import mathematics as m
from cubepy.dsl.annotations import Const
from cubepy.dsl.types import F32, widened
from cubepy.errors import OnnxError, ShapeError
from cubepy.importers.onnx.registry import Call, one_of, op
from cubepy.nn.layers.resampling import resample_filtered, resample_nearest
from cubepy.runtime.arrays import require_indexable
from cubepy.tensors import Tensor
from cubepy.tensors.ops import checks, creation, views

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
    changes = _axes([x.shape[k] for k in chosen], roi if crops else None, scales, sizes, keep_aspect_ratio_policy)
    is_nearest = one_of("mode", mode, "nearest", "linear", "cubic") == "nearest"
    if not crops and all(change.places == change.length for change in changes):
        return x  # as in ONNX Runtime and PyTorch, even for a scale of 1.1
    y = x if is_nearest else x.astype(widened(x.dtype) if x.dtype.is_float else F32)
    for axis, change in zip(chosen, changes, strict=True):
        if change == (change.length, change.length, 1, (0, 1)):
            continue
        if not change.places:
            y = views.along(y, axis, slice(0))
            continue
        if not change.length:
            raise ShapeError(f"axis {axis} of shape {x.shape} has nothing to resize")
        # A source on the border between two pixels falls on the side to which ONNX Runtime rounds it, in f32.
        sources = change.sources(coordinate_transformation_mode, np.float32 if is_nearest or crops else np.float64)
        if is_nearest:
            rounded = _ROUNDINGS[one_of("nearest_mode", nearest_mode, *_ROUNDINGS)]
            if call.version < 11 and change.scale < 1:
                rounded = np.ceil
            y = resample_nearest(y, axis, rounded(sources).clip(0, change.length - 1))
        else:
            shrink = min(change.scale, 1) if antialias else 1
            slope = cubic_coeff_a if mode == "cubic" else None
            y = resample_filtered(y, axis, sources, slope, shrink, bool(exclude_outside))
        if crops:
            is_outside = ((sources < 0) | (sources > change.length - 1)).reshape(-1, *[1] * (x.ndim - 1 - axis))
            y = m.where(creation.tensor(is_outside), creation.full((), extrapolation_value, y.dtype), y)
    return (m.round(y) if y.dtype.is_float and not x.dtype.is_float else y).astype(x.dtype)


@op("Upsample")
def upsample(x: Tensor, scales: Const[Numbers], *, mode: str, call: Call) -> Tensor:
    return resize(x, None, scales, mode=mode, call=call)
