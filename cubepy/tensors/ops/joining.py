"""Ops that lay copies side by side: joining, rolling, tiling, repeating and padding."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from cubepy.dsl.mathematics import minimum, where
from cubepy.dsl.types import F32, I32, HostArray
from cubepy.errors import ArgumentError, DTypeError, ShapeError
from cubepy.kernels import joining as kernels
from cubepy.runtime.arrays import MAX_ELEMENTS
from cubepy.runtime.sizes.symbols import INTEGERS, as_size, highest, maximum
from cubepy.tensors.graph import Launching
from cubepy.tensors.ops import arithmetic, checks, creation, cumulative, gathering, sorting, views
from cubepy.tensors.tensor import Axes, Tensor, apply

_PAD_MODES = ("constant", "edge", "reflect", "symmetric", "wrap")


def _concat_gradient(grad: Tensor, result: Tensor, *parts: Tensor) -> tuple[Tensor, ...]:
    ends = itertools.accumulate((part.shape[1] for part in parts), initial=0)
    return tuple(grad[:, start:end] for start, end in itertools.pairwise(ends))


# Along the middle one of three axes.
CONCAT = Launching(
    "concat",
    result=lambda *parts: (views.with_length(parts[0].shape, 1, sum(p.shape[1] for p in parts)), parts[0].dtype),
    numpy=lambda *parts: np.concatenate(parts, 1),
    gradient=_concat_gradient,
    launch=lambda *parts: kernels.concat(parts),
)


def _parts(name: str, arrays: Sequence[Any]) -> list[Tensor]:
    if not isinstance(arrays, Sequence):
        raise DTypeError(f"{name} takes a list or tuple of tensors, not a {type(arrays).__name__}")
    if not arrays:
        raise ArgumentError(f"{name} needs at least one tensor")
    return arithmetic.promoted(name, tuple(arrays))


def concat(arrays: Sequence[Any], axis: int | None = 0) -> Tensor:
    """Join along an axis, or end to end in row-major order if it is None."""
    parts = _parts("concat", arrays)
    if axis is None:
        parts, axis = [part.reshape(part.size) for part in parts], 0
    shape = parts[0].shape
    axis = checks.as_axis(axis, shape)
    for part in parts:
        if part.ndim != len(shape) or views.with_length(part.shape, axis, shape[axis]) != shape:
            raise ShapeError(f"concat cannot join shapes {shape} and {part.shape} along axis {axis}")
    joined = apply(CONCAT, [views.folded(part, axis) for part in parts])
    return views.with_shape(joined, views.with_length(shape, axis, joined.shape[1]))


def stack(arrays: Sequence[Any], axis: int = 0) -> Tensor:
    """Join tensors of one shape along a new axis."""
    parts = _parts("stack", arrays)
    shape = parts[0].shape
    for part in parts:
        if part.shape != shape:
            raise ShapeError(f"stack needs tensors of one shape, not {shape} and {part.shape}")
    (axis,) = checks.as_new_axes((checks.as_integer("the axis", axis),), shape)
    return concat([part.reshape(*shape[:axis], 1, *shape[axis:]) for part in parts], axis)


def roll(x: Tensor, shift: int | Sequence[int], axis: Axes = None) -> Tensor:
    """Move elements `shift` places on, and those that pass the end to the start. With no axis, as if flat."""
    checks.require_tensor("roll", x)
    if axis is None:
        return views.with_shape(roll(x.reshape(x.size), shift, 0), x.shape)
    shifts, axes = (list(given) if isinstance(given, Sequence) else [given] for given in (shift, axis))
    shifts, axes = shifts * len(axes) if len(shifts) == 1 else shifts, axes * len(shifts) if len(axes) == 1 else axes
    if len(shifts) != len(axes):
        raise ShapeError(f"roll got {len(shifts)} shifts for {len(axes)} axes")
    for distance, given in zip(shifts, axes, strict=True):
        k = checks.as_axis(given, x.shape)
        if highest(cut := -checks.as_integer("a shift", distance) % maximum(x.shape[k], 1)):
            x = concat([views.along(x, k, slice(cut, None)), views.along(x, k, slice(cut))], k)
    return x.copy()


def tile(x: Tensor, repetitions: int | Sequence[int]) -> Tensor:
    """The whole of `x`, so many times along each of the last axes."""
    checks.require_tensor("tile", x)
    counts = creation.as_shape(repetitions)
    rank = max(x.ndim, len(counts))
    axes = list(zip((1,) * (rank - len(counts)) + counts, (1,) * (rank - x.ndim) + x.shape, strict=True))
    spread = x.reshape([size for _, length in axes for size in (1, length)])
    copies = views.broadcast_to(spread, [size for axis in axes for size in axis])
    return views.with_shape(copies, tuple(map(math.prod, axes)))


def repeat(x: Tensor, repeats: Any, axis: int | None = None) -> Tensor:
    """Each element `repeats` times in a row. Counts in a tensor have their total read back."""
    checks.require_tensor("repeat", x)
    if axis is None:
        x, axis = x.reshape(x.size), 0
    axis = checks.as_axis(axis, x.shape)
    if isinstance(repeats, INTEGERS) and not isinstance(repeats, bool):
        return _repeated(x, as_size(repeats), axis)
    counts, length = gathering.as_integers("repeat's counts", repeats), x.shape[axis]
    if len(counts.shape) > 1 or not views.broadcasts(counts.size, length):
        raise ShapeError(f"repeat needs one count or {length}, not shape {counts.shape}")
    if isinstance(counts, Tensor):
        sources = _repeated_rows(views.broadcast_to(gathering.saturated(counts), (length,)))
    elif (counts < 0).any():
        raise ArgumentError(f"repeat's counts cannot be negative, as {counts.min()} is")
    elif counts.size == 1:
        return _repeated(x, counts.item(), axis)
    else:
        sources = _rows_for(Tensor._of(creation.from_host(x._node.queue, counts, I32)), sum(counts.tolist()))
    return gathering.rows_at(x, sources, axis)


def _repeated(x: Tensor, count: int, axis: int) -> Tensor:
    if count < 0:
        raise ArgumentError(f"repeat's counts cannot be negative, as {count} is")
    before, after = x.shape[: axis + 1], x.shape[axis + 1 :]
    copies = views.broadcast_to(x.reshape(*before, 1, *after), (*before, count, *after))
    return views.with_shape(copies, views.with_length(x.shape, axis, x.shape[axis] * count))


def _repeated_rows(counts: Tensor) -> Tensor:
    # In f32 the total cannot wrap, and one that has is far from it.
    total = counts.sum(dtype=I32)
    is_valid = (counts >= 0).all() & (abs(counts.sum(dtype=F32) - total) < 2.0**30)
    count = where(is_valid, total, -1).item()
    if count < 0:
        raise ArgumentError(f"repeat's counts cannot be negative, or add up to more than {MAX_ELEMENTS:,}")
    return _rows_for(counts, count)


def _rows_for(counts: Tensor, total: int) -> Tensor:
    places = creation.flat_index(counts._node.queue, (total,))
    return sorting.searchsorted(cumulative.cumulative_sum(counts, dtype=I32), places, side="right")


def pad(x: Tensor, pad_width: Any, mode: str = "constant", *, constant_values: Any = 0) -> Tensor:
    """Add elements around `x`. `pad_width` is a number, a `(before, after)` pair, or a pair for each axis."""
    checks.require_tensor("pad", x)
    if mode not in _PAD_MODES:
        raise ArgumentError(f"pad's mode is one of {', '.join(map(repr, _PAD_MODES))}, not {mode!r}")
    is_variable = creation.holds_symbols(pad_width)
    widths = _pairs("pad_width", pad_width if is_variable else gathering.as_integers("pad_width", pad_width), x)
    widths = [[checks.as_integer("each width", width) for width in pair] for pair in widths] if is_variable else widths
    fills = _pairs("constant_values", constant_values, x)
    if any(width < 0 for pair in widths for width in pair):
        raise ArgumentError(f"pad_width cannot be negative, as in {pad_width!r}. To crop, take a slice.")
    if mode == "constant" and _as_array(constant_values, x).ndim == 0 and x.ndim:  # all axes at once
        inside = tuple(slice(before, before + size) for (before, _), size in zip(widths, x.shape, strict=True))
        shape = tuple(part.stop + after for part, (_, after) in zip(inside, widths, strict=True))
        return views.replaced(creation.full(shape, fills[0][0], x.dtype, device=x.device), inside, x)
    for axis, ((before, after), fill) in enumerate(zip(widths, fills, strict=True)):
        if not highest(before + after):
            continue
        if mode == "constant":
            shapes = (views.with_length(x.shape, axis, width) for width in (before, after))
            first, last = (creation.full(s, v, x.dtype, device=x.device) for s, v in zip(shapes, fill, strict=True))
            x = concat([part for part in (first, x, last) if part is x or highest(part.shape[axis])], axis)
        elif not x.shape[axis] and before + after:
            raise ShapeError(f"pad's mode {mode!r} has nothing to copy along axis {axis} of shape {x.shape}")
        else:
            places = creation.flat_index(x._node.queue, (before + x.shape[axis] + after,)) - before
            x = gathering.rows_at(x, _copied_rows(places, x.shape[axis], mode), axis)
    return x.copy()


def _as_array(given: Any, x: Tensor) -> HostArray:
    if not creation.holds_symbols(given):
        return creation.as_numbers(given, x.dtype)
    if isinstance(given, list | tuple):
        return np.stack([_as_array(item, x).astype(object) for item in given])
    held = np.empty((), object)
    held.fill(given)
    return held


def _pairs(what: str, given: Any, x: Tensor) -> Any:
    if isinstance(given, Tensor):
        raise DTypeError(f"{what} takes numbers, not a tensor")
    values = _as_array(given, x)
    try:
        return np.broadcast_to(values, (x.ndim, 2)).tolist()
    except ValueError:
        raise ShapeError(
            f"{what} is a number, a (before, after) pair or {x.ndim} such pairs, not of shape {values.shape}"
        ) from None


def _copied_rows(places: Tensor, length: int, mode: str) -> Any:
    if mode == "wrap":
        return places % length
    if mode == "edge":
        return where(places < 0, 0, minimum(places, length - 1))
    period, mirror = (maximum(2 * length - 2, 1),) * 2 if mode == "reflect" else (2 * length, 2 * length - 1)
    return minimum(places % period, mirror - places % period)
