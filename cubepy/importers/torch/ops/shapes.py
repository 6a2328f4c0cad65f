"""Ops that rearrange elements."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch

from cubepy.dsl.mathematics import where
from cubepy.errors import BoundsError, ShapeError
from cubepy.importers.torch.graph import Kind
from cubepy.importers.torch.ops.gradients import pulled_back
from cubepy.importers.torch.registry import Unsupported, op
from cubepy.kernels.layout import Layout
from cubepy.nn.layers import padding, resampling
from cubepy.runtime.sizes.symbols import always_equal, minimum, proving
from cubepy.tensors import Tensor
from cubepy.tensors.graph import FLAT_INDEX, Rearranging
from cubepy.tensors.ops import arithmetic, axes, creation, gathering, grids, joining, views

moves = functools.partial(op, kind=Kind.MOVES)
view = functools.partial(moves, is_view=True)


def iota(like: Tensor, length: int, trailing: int = 0) -> Tensor:
    """0, 1, ... along an axis that is followed by so many of length 1."""
    return creation.flat_index(like._node.queue, (length, *[1] * trailing))


def iota_axis(x: Any) -> int | None:
    """The axis, counted from the end, along which it is surely 0, 1, ... All others have length 1. If all do, 0."""
    if not isinstance(x, Tensor):
        return None
    node, axes = x._node, [k - x.ndim for k, size in enumerate(x.shape) if not always_equal(size, 1)]
    with node.queue.lock, proving():
        while isinstance(node.primitive, Rearranging) and math.prod(node.sources[0].shape) == x.size:
            layout = node.primitive.layout(Layout.dense(node.sources[0].shape), *node.settings)
            if layout is None or not layout.is_dense:
                return None
            node = node.sources[0]
        return None if node.primitive is not FLAT_INDEX or len(axes) > 1 else axes[0] if axes else 0


@view("view _unsafe_view view_copy _reshape_alias")
def reshape(x: Tensor, shape: list[int], strides: Any = None) -> Tensor:
    return x.reshape(shape)


@view("permute permute_copy prims::transpose")
def permute(x: Tensor, order: list[int]) -> Tensor:
    return views.permute_dims(x, order)


@view("unsqueeze")
def unsqueeze(x: Tensor, axis: int) -> Tensor:
    return axes.expand_dims(x, axis=axis)


def _squeezed_axes(node: Any) -> dict[str, Any]:
    """The steps after it were traced for one rank, so the example decides."""
    shape, given = node.args[0].meta["val"].shape, node.args[1] if len(node.args) > 1 else node.kwargs["dim"]
    asked = [axis % len(shape) for axis in (given if isinstance(given, list | tuple) else [given]) if shape]
    if len(shape) - node.meta["val"].ndim == len(asked):
        return {"dropped": asked, "kept": []}
    return {"dropped": [k for k in asked if str(shape[k]) == "1"], "kept": [k for k in asked if str(shape[k]) != "1"]}


@view("squeeze.dim squeeze.dims prims::squeeze", prepare=_squeezed_axes)
def squeeze(x: Tensor, asked: Any, *, dropped: list[int], kept: list[int]) -> Tensor:
    if any(x.shape[axis] == 1 for axis in kept):
        raise ShapeError(f"it was traced for sizes other than 1 along axes {kept}, and got shape {x.shape}")
    return axes.squeeze(x, dropped)


@view("expand expand_copy")
def expand(x: Tensor, shape: list[int], *, implicit: bool = False) -> Tensor:
    own = (1,) * (len(shape) - x.ndim) + x.shape
    return views.broadcast_to(x, [old if size == -1 else size for size, old in zip(shape, own, strict=True)])


@view("prims::broadcast_in_dim")
def broadcast_in_axes(x: Tensor, shape: list[int], places: list[int]) -> Tensor:
    return views.broadcast_to(axes.expand_dims(x, axis=[k for k in range(len(shape)) if k not in places]), shape)


def _range(x: Tensor, axis: int, start: int | None, stop: int | None, step: int) -> tuple[Any, ...]:
    is_open = isinstance(stop, int) and stop >= 2**31 - 1
    return (*[slice(None)] * (axis % x.ndim), slice(start, None if is_open else stop, step))


@moves("slice")
def take_range(x: Tensor, axis: int, start: int | None, stop: int | None, step: int) -> Tensor:
    return x[_range(x, axis, start, stop, step)]


@moves("select.int")
def select(x: Tensor, axis: int, index: int) -> Tensor:
    return x[(*[slice(None)] * (axis % x.ndim), index)]


@moves("slice_scatter")
def replace_range(x: Tensor, values: Tensor, axis: int, start: int | None, stop: int | None, step: int) -> Tensor:
    x, values = arithmetic.promoted("slice_scatter", (x, values))
    return views.replaced(x, _range(x, axis, start, stop, step), values)


@moves("select_scatter")
def replace_selected(x: Tensor, values: Tensor, axis: int, index: int) -> Tensor:
    x, values = arithmetic.promoted("select_scatter", (x, values))
    return views.replaced(x, (*[slice(None)] * (axis % x.ndim), index), values)


@view("split_with_sizes split_with_sizes_copy unsafe_split_with_sizes")
def split(x: Tensor, sizes: list[int], axis: int) -> list[Tensor]:
    return [take_range(x, axis, *ends, 1) for ends in itertools.pairwise([0, *itertools.accumulate(sizes)])]


@view("cat")
def concat(parts: Sequence[Tensor], axis: int) -> Tensor:
    """A tensor of shape (0,) may stand for any empty one."""
    rank = max(each.ndim for each in parts)
    kept = [each for each in parts if each.shape != (0,) and each.shape[axis] != 0] or [
        next(each for each in parts if each.ndim == rank)
    ]
    return kept[0] if len(kept) == 1 else joining.concat(kept, axis)


@view("repeat")
def repeat(x: Tensor, counts: list[int]) -> Tensor:
    return joining.tile(x, counts)


@view("flip prims::rev")
def flip(x: Tensor, flipped: list[int]) -> Tensor:
    return axes.flip(x, flipped) if x.ndim else x


@view("roll")
def roll(x: Tensor, shifts: list[int], rolled: list[int]) -> Tensor:
    return joining.roll(x, shifts, rolled) if rolled else joining.roll(x, shifts[0])


@moves("tril")
def lower_triangle(x: Tensor, diagonal: int) -> Tensor:
    return grids.tril(x, diagonal)


@moves("triu")
def upper_triangle(x: Tensor, diagonal: int) -> Tensor:
    return grids.triu(x, diagonal)


@moves("constant_pad_nd")
def pad_with(x: Tensor, widths: list[int], value: Any, *, dtype: Any) -> Tensor:
    is_lost = x.dtype is not dtype and not abs(value) <= 65504
    return padding.pad(x.astype(dtype) if is_lost else x, widths, value=value)


@moves("reflection_pad1d reflection_pad2d reflection_pad3d")
def pad_reflecting(x: Tensor, widths: list[int]) -> Tensor:
    return padding.pad(x, widths, "reflect")


@moves("replication_pad1d replication_pad2d replication_pad3d")
def pad_replicating(x: Tensor, widths: list[int]) -> Tensor:
    return padding.pad(x, widths, "replicate")


@op("replication_pad1d_backward replication_pad2d_backward replication_pad3d_backward")
def replicated_gradient(grad: Tensor, x: Tensor, widths: list[int]) -> Tensor:
    return pulled_back(lambda x: pad_replicating(x, widths), [x], grad)[0]


view("pixel_shuffle")(resampling.pixel_shuffle)
view("pixel_unshuffle")(resampling.pixel_unshuffle)


@moves("unfold unfold_copy")
def windows(x: Tensor, axis: int, size: int, step: int) -> Tensor:
    if not x.ndim:
        return x[None][:size]
    axis %= x.ndim
    positions = iota(x, (x.shape[axis] - size) // step + 1, 1) * step + iota(x, size)
    return axes.moveaxis(gathering.rows_at(x, positions, axis), axis + 1, -1)


def _square(x: Tensor, offset: int, first: int, second: int) -> Tensor:
    """The part whose main diagonal is the one asked for, on the last two axes."""
    part = axes.moveaxis(x, (first, second), (-2, -1))[..., max(-offset, 0) :, max(offset, 0) :]
    return part[..., : minimum(*part.shape[-2:]), : minimum(*part.shape[-2:])]


@moves("diagonal diagonal_copy")
def diagonal(x: Tensor, offset: int, first: int, second: int) -> Tensor:
    square = _square(x, offset, first, second)
    length = square.shape[-1]
    return square.reshape(*square.shape[:-2], length * length)[..., :: length + 1]


@moves("diagonal_scatter")
def replace_diagonal(x: Tensor, values: Tensor, offset: int, first: int, second: int) -> Tensor:
    if not values.size:
        return x
    moved = axes.moveaxis(x, (first, second), (-2, -1))
    rows, columns = iota(x, moved.shape[-2], 1), iota(x, moved.shape[-1])
    before = max(offset, 0)
    spread = padding.pad(values, [before, moved.shape[-1] - values.shape[-1] - before])[..., None, :]
    return axes.moveaxis(where(columns - rows == offset, spread, moved), (-2, -1), (first, second))


def _memory_order(node: Any) -> dict[str, Any]:
    """A tensor here has only its own elements, so they must be the whole of PyTorch's storage."""
    example = node.args[0].meta["val"]
    whole = example.untyped_storage().nbytes() == example.numel() * example.element_size()
    if not (whole and torch._prims_common.is_non_overlapping_and_dense_or_false(example)):
        raise Unsupported(" of a part of a tensor")
    strides, sizes = _as_traced(example.stride()), _as_traced(example.shape)
    return {"order": sorted(range(example.ndim), key=lambda axis: (-strides[axis], sizes[axis] == 1))}


def _as_traced(sizes: Sequence[Any]) -> list[int]:
    return [getattr(getattr(size, "node", None), "hint", size) for size in sizes]


@moves("sym_stride.int", prepare=_memory_order)
def stride(x: Tensor, axis: int, *, order: list[int]) -> int:
    return math.prod(x.shape[inner] for inner in order[order.index(axis % x.ndim) + 1 :])


def _addresses(x: Tensor, shape: list[int], strides: list[int], offset: int | None) -> Tensor:
    steps = list(zip(shape, strides, strict=True))
    if all(shape) and (offset or 0) + sum((size - 1) * stride for size, stride in steps) >= x.size:
        raise BoundsError(f"shape {shape} with strides {strides} reaches beyond {x.size} elements")
    terms = (iota(x, size, len(shape) - 1 - axis) * stride for axis, (size, stride) in enumerate(steps))
    return sum(terms, creation.full((), offset or 0))


@moves("as_strided as_strided_copy", prepare=_memory_order)
def strided(x: Tensor, shape: list[int], strides: list[int], offset: int | None, *, order: list[int]) -> Tensor:
    return gathering.rows_at(views.permute_dims(x, order).flatten(), _addresses(x, shape, strides, offset), 0)


@moves("as_strided_scatter", prepare=_memory_order)
def replace_strided(
    x: Tensor, values: Tensor, shape: list[int], strides: list[int], offset: int | None, *, order: list[int]
) -> Tensor:
    x, values = arithmetic.promoted("as_strided_scatter", (x, values))
    stored, positions = views.permute_dims(x, order), _addresses(x, shape, strides, offset)
    written = gathering.written_at(*(each.reshape(1, each.size, 1) for each in (stored, positions, values)))
    return views.permute_dims(written.reshape(stored.shape), [order.index(axis) for axis in range(x.ndim)])
