"""Ops that read shapes, rearrange elements, or make a tensor from a shape."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from cubepy.dsl.annotations import Const
from cubepy.dsl.types import I64, HostArray
from cubepy.errors import ShapeError
from cubepy.importers.onnx.registry import Call, one_of, op, scalar
from cubepy.importers.onnx.size_arithmetic import in_floats, whole
from cubepy.importers.onnx.values import Symbolic, Value, dtype_of, host_value, read_back
from cubepy.nn.layers.resampling import pixel_shuffle, pixel_unshuffle
from cubepy.runtime.sizes.symbols import SYMBOLIC, always_equal, highest, maximum, minimum
from cubepy.tensors import Tensor
from cubepy.tensors.ops import arithmetic, checks, creation, grids, joining, views
from cubepy.tensors.ops import axes as moving

Integers = Sequence[int]


@op("Identity", folds=False)
def identity(x: Value) -> Value:
    return x


@op("Shape", folds=False, inspects=(0,))
def shape_of(x: Value, *, start: int = 0, end: int | None = None) -> Value:
    sizes = x.shape[start:end]
    return host_value(sizes, (len(sizes),), I64)


@op("Size", folds=False, inspects=(0,))
def size_of(x: Value) -> Value:
    return host_value([x.size], (), I64)


@op("Reshape")
def reshape(x: Tensor, shape: Const[Integers], *, allowzero: int = 0) -> Tensor:
    def is_copied(k: int) -> bool:
        return not allowzero and not always_equal(x.shape[k : k + 1], (shape[k],)) and shape[k] == 0

    return x.reshape([x.shape[k] if is_copied(k) else size for k, size in enumerate(shape)])


@op("Flatten")
def flatten(x: Tensor, *, axis: int) -> Tensor:
    axis = axis if axis == x.ndim else checks.as_axis(axis, x.shape)
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@op("Squeeze")
def squeeze(x: Tensor, axes: Const[Any] = None) -> Tensor:
    return moving.squeeze(x, tuple(axes) if isinstance(axes, list) else axes)


@op("Unsqueeze")
def unsqueeze(x: Tensor, axes: Const[Integers]) -> Tensor:
    return moving.expand_dims(x, axes)


@op("Transpose")
def transpose(x: Tensor, *, perm: Integers | None = None) -> Tensor:
    return views.permute_dims(x, tuple(range(x.ndim)[::-1] if perm is None else perm))


@op("Expand")
def expand(x: Tensor, shape: Const[Integers]) -> Tensor:
    return views.broadcast_to(x, arithmetic.common_shape("Expand", [x.shape, creation.as_shape(shape)]))


@op("Tile")
def tile(x: Tensor, repeats: Const[Integers]) -> Tensor:
    return joining.tile(x, tuple(repeats))


@op("Concat")
def concat(*xs: Tensor, axis: int) -> Tensor:
    return joining.concat(xs, axis)


def pieces(x: Tensor, lengths: Integers, axis: int) -> list[Tensor]:
    axis = checks.as_axis(axis, x.shape)
    if sum(lengths) != x.shape[axis] or any(length < 0 for length in lengths):
        raise ShapeError(f"axis {axis} of shape {x.shape} cannot be split into lengths {list(lengths)}")
    return [views.along(x, axis, slice(*ends)) for ends in itertools.pairwise((0, *itertools.accumulate(lengths)))]


@op("Split")
def split(
    x: Tensor, split: Const[Integers | None] = None, *, axis: int, num_outputs: int = 0, call: Call
) -> tuple[Tensor, ...]:
    if not split:
        length, count = x.shape[checks.as_axis(axis, x.shape)], num_outputs or len(call.node.outputs)
        each = -(-length // count)
        split = [minimum((k + 1) * each, length) - minimum(k * each, length) for k in range(count)]
    return tuple(pieces(x, split, axis))


def _clamped(start: int, end: int, step: int, length: int) -> slice:
    """Unlike in Python, a backward slice that starts before the first element still takes it."""
    reach = max(highest(length), 1)
    return slice(maximum(start, -length) if step < 0 else start, end, max(-reach, min(step, reach)))


@op("Slice")
def sliced(
    x: Tensor,
    starts: Const[Integers],
    ends: Const[Integers],
    axes: Const[Integers | None] = None,
    steps: Const[Integers | None] = None,
) -> Tensor:
    index, chosen = [slice(None)] * x.ndim, checks.as_axes(tuple(axes or range(len(starts))), x.shape)
    for axis, start, end, step in zip(chosen, starts, ends, steps or [1] * len(starts), strict=True):
        index[axis] = _clamped(start, end, step, x.shape[axis])
    return x[tuple(index)]


@op("Pad")
def pad(
    x: Tensor,
    pads: Const[Integers],
    constant_value: Value = None,
    axes: Const[Integers | None] = None,
    *,
    mode: str,
    value: float = 0.0,
    call: Call,
) -> Tensor:
    chosen = range(x.ndim) if axes is None else checks.as_axes(tuple(axes), x.shape)
    if len(pads) != 2 * len(chosen):
        raise ShapeError(f"{len(chosen)} axes need {2 * len(chosen)} pads, not {pads}")
    widths = [(0, 0)] * x.ndim
    for k, axis in enumerate(chosen):
        widths[axis] = pads[k], pads[k + len(chosen)]
    kept = x[
        tuple(slice(maximum(-a, 0), maximum(n + minimum(b, 0), 0)) for n, (a, b) in zip(x.shape, widths, strict=True))
    ]
    if one_of("mode", mode, "constant", "reflect", "edge", "wrap") != "constant":
        return joining.pad(kept, [(maximum(a, 0), maximum(b, 0)) for a, b in widths], mode)
    shape = creation.as_shape([a + n + b for n, (a, b) in zip(x.shape, widths, strict=True)])
    if constant_value is None or not constant_value.size:
        filled = creation.full(shape, value, x.dtype)
    else:
        filled = views.broadcast_to(call.place.tensor(constant_value).reshape(()), shape)
    inside = tuple(slice(maximum(a, 0), maximum(a, 0) + n) for n, (a, _) in zip(kept.shape, widths, strict=True))
    return views.replaced(filled, inside, kept) if highest(kept.size) else filled


@op("DepthToSpace")
def depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    if one_of("mode", mode, "DCR", "CRD") == "CRD":
        return pixel_shuffle(x, blocksize)
    (count, channels, height, width), side = x.shape, blocksize
    blocks = x.reshape(count, side, side, channels // side**2, height, width).transpose(0, 3, 4, 1, 5, 2)
    return blocks.reshape(count, channels // side**2, height * side, width * side)


@op("SpaceToDepth")
def space_to_depth(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    if one_of("mode", mode, "DCR", "CRD") == "CRD":
        return pixel_unshuffle(x, blocksize)
    (count, channels, height, width), side = x.shape, blocksize
    blocks = x.reshape(count, channels, height // side, side, width // side, side).transpose(0, 3, 5, 1, 2, 4)
    return blocks.reshape(count, channels * side**2, height // side, width // side)


@op("Trilu")
def triangle(x: Tensor, k: Const[Any] = None, *, upper: int) -> Tensor:
    reach = max(map(highest, x.shape[-2:]))
    return (grids.triu if upper else grids.tril)(x, 0 if k is None else maximum(-reach, minimum(scalar(k), reach)))


@op("ConstantOfShape")
def constant_of_shape(shape: Const[Integers], *, value: HostArray | None = None, call: Call) -> Tensor:
    number = np.zeros((), np.float32) if value is None else value.reshape(())
    return views.broadcast_to(call.place.tensor(number), creation.as_shape(shape))


@op("EyeLike", inspects=(0,))
def eye_like(x: Tensor, *, k: int, dtype: int = 0, call: Call) -> Tensor:
    rows, columns = x.shape
    return grids.eye(rows, columns, k=k, dtype=call.place.dtype(dtype) if dtype else x.dtype)


@op("Range")
def count(start: Value | Symbolic, limit: Const[Any], delta: Const[Any], *, stash_type: int = 1, call: Call) -> Tensor:
    dtype, first = dtype_of(start), read_back(start, "its `start`").item()
    last, step = scalar(limit), scalar(delta)
    if dtype.is_float and any(isinstance(each, SYMBOLIC) for each in (first, last, step)):
        steps = whole(
            in_floats(operator.truediv, dtype, in_floats(operator.sub, dtype, last, first), step), np.ceil, dtype
        )
        return grids.arange(maximum(steps, 0), dtype=call.place.held(dtype)) * step + first
    if dtype.is_float:  # the count is rounded as in the model's own dtype
        rounded = np.promote_types(dtype.dtype, np.float32).type
        last = first + (math.ceil(rounded(last - first) / rounded(step)) - 0.5) * step
    return grids.arange(first, last, step, dtype=call.place.held(dtype))
