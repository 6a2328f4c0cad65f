"""Resize, one axis at a time. A source on the border between two pixels falls where ONNX Runtime rounds it, in f32."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from cubepy.dsl import mathematics as m
from cubepy.dsl.annotations import Const
from cubepy.dsl.types import F32, F64, widened
from cubepy.errors import OnnxError, ShapeError, VariableSizeError
from cubepy.importers.onnx.registry import Call, one_of, op
from cubepy.importers.onnx.size_arithmetic import in_floats, whole
from cubepy.nn.layers.resampling_axes import number, places_along, resample_filtered, resample_nearest
from cubepy.runtime.arrays import require_indexable
from cubepy.runtime.sizes.symbols import SYMBOLIC, Real, always_equal, highest, varies
from cubepy.tensors import Tensor
from cubepy.tensors.ops import checks, creation, joining, views
from cubepy.tensors.ops.quotients import nearest_quotient, quotient_error

Numbers = Sequence[float]

_TIE = 1e-6  # ONNX Runtime takes a source this near to halfway for halfway
_ROUNDINGS: dict[str, Any] = {
    "round_prefer_floor": lambda x: m.floor(x) + (x - m.floor(x) > 0.5 + _TIE),
    "round_prefer_ceil": lambda x: m.floor(x) + (x - m.floor(x) >= 0.5 - _TIE),
    "floor": m.floor,
    "ceil": m.ceil,
}
# With these, a whole scale repeats each pixel.
_REPEATING = {("asymmetric", "floor"), ("half_pixel", "round_prefer_floor"), ("half_pixel", "round_prefer_ceil")}


def _careful_sum(terms: Sequence[Any], error: Tensor) -> Tensor:
    """With what each addition rounds away, by Knuth's TwoSum."""
    total: Tensor = terms[0]
    for term in terms[1:]:
        before, total = total, total + term
        taken = total - before
        error = error + ((before - (total - taken)) + (term - taken))
    return total + error


class Axis(NamedTuple):
    length: int
    places: int
    scale: tuple[Any, Any]  # a numerator and a denominator, since they may be symbols
    crop: tuple[float, float]

    def sources(self, x: Tensor, transformation: str, real: Any) -> Tensor:
        """Where each place of the result lies in the input."""
        length, places, *ratio = (number(x, each, real) for each in (self.length, self.places, *self.scale))
        place, scale, (start, end) = places_along(x, self.places, real), nearest_quotient(*ratio), self.crop
        last, gaps, centre = length - 1, m.maximum(places - 1, 1), nearest_quotient(place + 0.5, scale)

        def symmetric() -> Tensor:  # which ONNX Runtime adds up in f64
            offset = length / 2 * (1 - nearest_quotient(places, scale * length))
            return _careful_sum([centre, offset, -0.5], quotient_error(place + 0.5, scale))

        def cropped() -> Tensor:
            spread = start * last + nearest_quotient(place * (number(x, end, real) - start) * last, gaps)
            return m.where(places > 1, spread, 0.5 * (start + end) * last)

        found = {
            "half_pixel": lambda: centre - 0.5,
            "half_pixel_symmetric": symmetric,
            "pytorch_half_pixel": lambda: m.where(places > 1, centre - 0.5, place),
            "tf_half_pixel_for_nn": lambda: centre,
            "asymmetric": lambda: nearest_quotient(place, scale),
            "align_corners": lambda: nearest_quotient(place * last, gaps),
            "tf_crop_and_resize": cropped,
        }
        return found[one_of("coordinate_transformation_mode", transformation, *found)]()

    @property
    def repeats(self) -> int:
        """The scale, if it is known to be whole, or else 0."""
        times, rest = divmod(self.scale[0], self.scale[1])
        return int(times) if always_equal(rest, 0) and not varies(times) else 0


def _difference(a: tuple[Any, Any], b: tuple[Any, Any]) -> Any:
    """It has the sign of that of two ratios."""
    return a[0] * b[1] - b[0] * a[1]


def _as_ratio(scale: Any) -> tuple[Any, Any]:
    if type(scale) is not Real:
        return scale, 1
    if scale.function is operator.truediv and all(
        varies(x) or (type(x) is not Real and x % 1 == 0) for x in scale.operands
    ):
        top, bottom = (x if varies(x) else int(x) for x in scale.operands)
        return top, bottom
    raise VariableSizeError(f"its scale, `{scale}`, is no ratio of sizes. Leave that axis out of dynamic_shapes.")


def _axes(lengths: Sequence[int], roi: Any, scales: Any, sizes: Any, policy: str) -> list[Axis]:
    if (
        bool(scales) == bool(sizes)
        or len(scales or sizes) != len(lengths)
        or any(type(n) is not Real and n < 0 for n in scales or sizes)
    ):
        raise OnnxError(f"it needs either scales or sizes for {len(lengths)} axes, and got {scales} and {sizes}")
    if scales:  # rounded to f32, so that 10 times 0.7 is 7
        ratios, pairs = list(map(_as_ratio, scales)), zip(lengths, scales, strict=True)
        sizes = [
            n if type(by) is float and by == 1 else whole(in_floats(operator.mul, F32, n, by), np.floor, F32)
            for n, by in pairs
        ]
    else:
        ratios = list(zip(sizes, lengths, strict=True))
        if one_of("keep_aspect_ratio_policy", policy, "stretch", "not_larger", "not_smaller") != "stretch":
            by_value: Any = functools.cmp_to_key(_difference)
            top, bottom = (min if policy == "not_larger" else max)(ratios, key=by_value)
            ratios, sizes = [(top, bottom)] * len(lengths), [(2 * n * top + bottom) // (2 * bottom) for n in lengths]
    require_indexable(sizes)
    crops = zip(roi[: len(lengths)], roi[len(lengths) :], strict=True) if roi else [(0.0, 1.0)] * len(lengths)
    return [Axis(*each) for each in zip(lengths, sizes, ratios, crops, strict=True)]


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
    # Variable sizes that happen to be equal need a plan of their own only if resampling would move pixels then.
    shifts = coordinate_transformation_mode == "tf_half_pixel_for_nn" or keep_aspect_ratio_policy != "stretch"
    is_slight = any(isinstance(by, SYMBOLIC) or 1 < by < 1.5 for by in scales or ())
    same = operator.eq if crops or shifts or is_slight else always_equal
    if not crops and all(same(change.places, change.length) for change in changes):
        return x  # as in ONNX Runtime and PyTorch, even for a scale of 1.1
    y = x if is_nearest else x.astype(widened(x.dtype) if x.dtype.is_float else F32)
    for axis, change in zip(chosen, changes, strict=True):
        if same(*change.scale) and change.crop == (0, 1):
            continue
        if not highest(change.places):
            y = views.along(y, axis, slice(0))
            continue
        if not change.length:
            raise ShapeError(f"axis {axis} of shape {x.shape} has nothing to resize")
        if is_nearest and (coordinate_transformation_mode, nearest_mode) in _REPEATING and change.repeats:
            y = joining.repeat(y, change.repeats, axis)
            continue
        sources = change.sources(x, coordinate_transformation_mode, F64 if y.dtype is F64 and not is_nearest else F32)
        if is_nearest:
            rounded = _ROUNDINGS[one_of("nearest_mode", nearest_mode, *_ROUNDINGS)]
            if call.version < 11 and change.scale[0] < change.scale[1]:
                rounded = m.ceil
            y = resample_nearest(y, axis, rounded(sources))
        else:
            widening, slope = change.scale[::-1] if antialias else None, cubic_coeff_a if mode == "cubic" else None
            y = resample_filtered(y, axis, sources, slope, widening, bool(exclude_outside))
        if crops:
            is_outside = (sources < 0) | (sources > change.length - 1)
            is_outside = is_outside.reshape(change.places, *[1] * (x.ndim - 1 - axis))
            y = m.where(is_outside, creation.full((), extrapolation_value, y.dtype), y)
    return (m.round(y) if y.dtype.is_float and not x.dtype.is_float else y).astype(x.dtype)


@op("Upsample")
def upsample(x: Tensor, scales: Const[Numbers], *, mode: str, call: Call) -> Tensor:
    return resize(x, None, scales, mode=mode, call=call)
