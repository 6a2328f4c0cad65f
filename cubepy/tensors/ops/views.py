"""Ops that rearrange elements without computing: reshaping, permuting, broadcasting and indexing."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from cubepy.dsl.types import HostArray
from cubepy.errors import BoundsError, DTypeError, ShapeError
from cubepy.kernels.layout import Layout, Shape, Span, inverse
from cubepy.kernels.updates import overwrite
from cubepy.runtime.sizes.symbols import (
    INTEGERS,
    Size,
    always_equal,
    as_size,
    highest,
    maximum,
    minimum,
    proving,
    varies,
)
from cubepy.tensors.aliases import Alias, ViewStep
from cubepy.tensors.autodiff.backward import Sparse, recording
from cubepy.tensors.graph import Rearranging, Updating
from cubepy.tensors.ops import arithmetic, creation, joining
from cubepy.tensors.ops.checks import as_axes, as_axis, require_tensor
from cubepy.tensors.tensor import Tensor, apply, apply_update

Spans = tuple[Span, ...]

_LARGE_SHARE = 8  # a slice with one element in so many may be one of a few that make up the whole

_BROADCAST = "a broadcast tensor cannot be written, since its elements repeat. Write to a `.copy()` of it."
_ELEMENT = (
    "this is one element of another tensor, which a write to it would not change. "
    "Write `t[i] = value`, or take a view of the element with `t[i, ...]`."
)


def _slices(spans: Spans) -> tuple[slice, ...]:
    ends = (span.start + span.step * span.length for span in spans)
    return tuple(slice(s.start, None if end < 0 else end, s.step) for s, end in zip(spans, ends, strict=True))


def sum_to(grad: Tensor, shape: Shape) -> Tensor:
    added = grad.ndim - len(shape)
    axes = [axis for axis, size in enumerate(grad.shape) if axis < added or not always_equal(shape[axis - added], size)]
    axes = [axis for axis in axes if axis < added or highest(shape[axis - added]) == 1]
    return (grad.sum(axes) if axes else grad).reshape(shape)


def _overwrite_in_numpy(out: HostArray, values: HostArray, region: Layout, offset: int) -> None:
    if values.size:
        start, strides = (region.offset + offset) * out.itemsize, [stride * out.itemsize for stride in region.strides]
        np.ndarray(region.shape, out.dtype, out, start, strides)[...] = values.reshape(region.shape)


def _slice_gradient(grad: Tensor, result: Tensor, x: Tensor, spans: Spans) -> tuple[Sparse]:
    def added_to(total: Tensor | None) -> Tensor:
        if total is None:
            return _overwritten(creation.zeros_like(x), spans, grad)
        return _overwritten(total, spans, _part(SLICE, total, spans) + grad)

    piece = (spans, grad) if _LARGE_SHARE * highest(grad.size) >= highest(x.size) else None
    return (Sparse(added_to, piece, lambda pieces: _joined(x.shape, pieces)),)


def _joined(shape: Shape, pieces: list[tuple[Spans, Tensor]]) -> Tensor | None:
    """None unless the slices lie end to end along one axis, and fill the shape."""
    cut = {k for _, piece in pieces for k, size in enumerate(piece.shape) if not always_equal(size, shape[k])}
    if len(cut) != 1 or any(span.step != 1 for spans, _ in pieces for span in spans):
        return None
    axis, end = cut.pop(), 0
    pieces = sorted(pieces, key=lambda piece: highest(piece[0][axis].start))
    for spans, _ in pieces:
        if not always_equal(spans[axis].start, end):
            return None
        end += spans[axis].length
    return joining.concat([piece for _, piece in pieces], axis) if always_equal(end, shape[axis]) else None


def _overwrite_gradient(grad: Tensor, result: Tensor, base: Tensor, values: Tensor, spans: Spans) -> tuple[Any, ...]:
    part = with_shape(_part(SLICE, grad, spans), values.shape)  # first, so that the update knows of it
    return lambda: _overwritten(grad, spans, creation.zeros_like(values)), part


RESHAPE = Rearranging(
    "reshape",
    result=lambda x, shape: (shape, x.dtype),
    numpy=lambda x, shape: x.reshape(shape),
    gradient=lambda grad, y, x, shape: (grad.reshape(x.shape),),
    layout=Layout.reshaped,
)
PERMUTE = Rearranging(
    "permute_dims",
    result=lambda x, axes: (tuple(x.shape[axis] for axis in axes), x.dtype),
    numpy=lambda x, axes: x.transpose(axes),
    gradient=lambda grad, y, x, axes: (permute_dims(grad, [axes.index(axis) for axis in range(len(axes))]),),
    layout=Layout.permuted,
)
BROADCAST = Rearranging(
    "broadcast_to",
    result=lambda x, shape: (shape, x.dtype),
    numpy=np.broadcast_to,
    gradient=lambda grad, y, x, shape: (sum_to(grad, x.shape),),
    layout=Layout.broadcast,
)
SLICE: Rearranging = Rearranging(
    "slice",
    result=lambda x, spans: (tuple(span.length for span in spans), x.dtype),
    numpy=lambda x, spans: x[_slices(spans)],
    gradient=_slice_gradient,
    layout=Layout.sliced,
)
# Its setting is the region's layout, and its number adds to that offset, so that one schedule serves every row.
OVERWRITE = Updating(
    "item assignment", lambda base, *_: (base.shape, base.dtype), _overwrite_in_numpy, _overwrite_gradient, overwrite
)


def as_part(x: Tensor, part: Tensor) -> Tensor:
    """Notes that `part` reads a part of `x`, so that it can be stored before `x` is updated in place."""
    if (node := part._node).sources:
        x._node.owner.add_part(node)
    return part


def _part(primitive: Rearranging, x: Tensor, setting: Any) -> Tensor:
    result = apply(primitive, [x], setting)
    return as_part(x, result) if primitive is SLICE else result


def _view(primitive: Rearranging, x: Tensor, setting: Any, shape: Shape | None = None) -> Tensor:
    with x._stream.lock:  # so that the alias has the version of the value that is read
        step = primitive, setting, x.shape
        result = apply(primitive, [x], setting) if shape is None else taken(x, step, shape)
        result._set_alias(Alias(result, x._alias or x._set_alias(Alias(x)), step))
    return result


def read_only(x: Tensor, refusal: str) -> Tensor:
    """For a new tensor, a write to which could not reach what it came from."""
    x._set_alias(Alias(x, refusal=refusal))
    return x


def is_element(x: Tensor) -> bool:
    return (alias := x._alias) is not None and alias.refusal is _ELEMENT


def taken(base: Tensor, step: ViewStep, shape: Shape) -> Tensor:
    """What an alias's step gives."""
    return with_shape(_part(step[0], base, step[1]), shape)


def layout_of(shape: Shape, index: Any) -> Layout:
    """Where basic indexing finds its elements."""
    spans, taken = _resolve(index, shape)
    with proving():
        layout = Layout.dense(shape).sliced(spans).reshaped(taken)
    assert layout is not None  # only axes of length 1 come and go
    return layout


def put_back(base: Tensor, step: ViewStep, view: Tensor) -> Tensor:
    """What `base` would be with `view` in the place that the step takes."""
    primitive, setting, shape = step
    if primitive is SLICE:
        return _overwritten(base, setting, view)
    return apply(PERMUTE, [view], inverse(setting)) if primitive is PERMUTE else with_shape(view, shape)


def with_shape(x: Tensor, shape: Shape) -> Tensor:
    """A reshape within another op: unchecked, and its result is no view."""
    return apply(RESHAPE, [x], shape)


def with_length(shape: Shape, axis: int, length: int) -> Shape:
    return (*shape[:axis], length, *shape[axis + 1 :])


def folded(x: Tensor, axis: int) -> Tensor:
    """With three axes: all before `axis`, that one, and all after it."""
    return with_shape(x, (math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :])))


def along(x: Tensor, axis: int, index: slice | int) -> Tensor:
    return take(x, (*[slice(None)] * axis, index))


def resolved(own: Shape, shape: Any) -> Shape:
    """`shape` with its -1 worked out, if it has as many elements as `own`."""
    given, count = creation.as_shape(shape, lowest=-1), math.prod(own)
    rest = math.prod(size for size in given if size != -1)
    sizes = tuple(count // rest if size == -1 and rest else size for size in given)
    if given.count(-1) > 1 or -1 in sizes or math.prod(sizes) != count:
        raise ShapeError(f"shape {own}, with {count} elements, cannot be reshaped to {given}")
    return sizes


def reshape(x: Tensor, shape: Any, *, copy: bool | None = None) -> Tensor:
    """The same elements in another shape, of which one size may be -1. With `copy`, the result is no view."""
    require_tensor("reshape", x)
    sizes = resolved(x.shape, shape)
    return with_shape(x, sizes) if copy else _view(RESHAPE, x, sizes)


def permute_dims(x: Tensor, axes: Any) -> Tensor:
    require_tensor("permute_dims", x)
    order = as_axes(axes, x.shape)
    if len(order) != x.ndim:
        raise ShapeError(f"the order {order} does not list every axis of shape {x.shape}")
    return _view(PERMUTE, x, order)


def refuse_swap(x: Tensor, axes: tuple[Any, ...]) -> None:
    """Two axes are a swap to PyTorch and an order to NumPy. Those agree only if they reverse a matrix."""
    first, second = (as_axis(axis, x.shape) for axis in axes)
    if x.ndim == 2 and (first, second) == (1, 0):
        return
    order = tuple({first: second, second: first}.get(axis, axis) for axis in range(x.ndim))
    raise ShapeError(
        f"transpose{axes} swaps two axes in PyTorch, but lists the order of all the axes in NumPy and here. "
        f"To swap them, write x.swapaxes{axes} or x.transpose{order}. For any order, write cb.permute_dims(x, order)."
    )


def broadcasts(have: int, want: int) -> bool:
    """A variable size costs a guard only if the answer depends on it."""
    return always_equal(have, 1) or have == want or have == 1


@functools.lru_cache(maxsize=1024)
def broadcast_shape(own: Shape, sizes: Shape) -> Shape:
    """`sizes`, if `own` can be broadcast to them."""
    pairs = zip(own[::-1], sizes[::-1], strict=False)
    if len(sizes) < len(own) or not all(broadcasts(have, want) for have, want in pairs):
        raise ShapeError(f"shape {own} cannot be broadcast to {sizes}")
    return sizes


def broadcast_to(x: Tensor, shape: int | Sequence[int]) -> Tensor:
    require_tensor("broadcast_to", x)
    return read_only(apply(BROADCAST, [x], broadcast_shape(x.shape, creation.as_shape(shape))), _BROADCAST)


def _variable_span(item: slice, length: int) -> Span:
    """By Python's rules, with a guard only on the sign of an end."""
    step = item.step if varies(item.step) and item.step else range(0)[:: item.step].step
    sign = 1 if step > 0 else -1
    first, last = (0, length) if sign > 0 else (-1, length - 1)

    def clipped(end: Any, default: int) -> int:
        if end is None:
            return default
        end = as_size(end)
        return maximum(end + length, first) if end < 0 else minimum(end, last)

    start, stop = (clipped(*each) for each in zip((item.start, item.stop), (first, last)[::sign], strict=True))
    return Span(maximum(0, start), step, maximum(0, -((start - stop) // step)))


def _span(item: Any, axis: int, length: int) -> Span:
    if isinstance(item, slice):
        try:
            if Size in map(type, (length, item.start, item.stop, item.step)):
                return _variable_span(item, length)
            indices = range(length)[item]
        except (TypeError, ValueError) as error:
            raise (DTypeError if isinstance(error, TypeError) else ShapeError)(
                f"bad slice for axis {axis}: {error}"
            ) from None
        return Span(indices.start if indices else 0, indices.step if len(indices) > 1 else 1, len(indices))
    if isinstance(item, bool) or not isinstance(item, INTEGERS):
        raise DTypeError(
            f"a tensor is indexed with integers, slices, arrays, None and ..., not a {type(item).__name__}"
        )
    if not -length <= item < length:
        raise BoundsError(f"index {item} is out of range for axis {axis} of length {length}")
    return Span(as_size(item) + (length if item < 0 else 0), 1, 1)


def _resolve(index: Any, shape: Shape) -> tuple[Spans, Shape]:
    """What NumPy's basic indexing takes along each axis, and the shape that it gives."""
    items = list(index) if isinstance(index, tuple) else [index]
    used = sum(item is not None and item is not ... for item in items)
    ellipses = [k for k, item in enumerate(items) if item is ...]
    if used > len(shape) or len(ellipses) > 1:
        raise BoundsError(f"too many indices for shape {shape}")
    at = ellipses[0] if ellipses else len(items)
    items[at : at + 1] = [slice(None)] * (len(shape) - used)
    spans: list[Span] = []
    result = []
    for item in items:
        if item is not None:
            spans.append(_span(item, len(spans), shape[len(spans)]))
        if item is None or isinstance(item, slice):
            result.append(1 if item is None else spans[-1].length)
    return tuple(spans), tuple(result)


def take(x: Tensor, index: Any) -> Tensor:
    spans, shape = _resolve(index, x.shape)
    if shape or any(item is ... for item in (index if isinstance(index, tuple) else (index,))):
        return _view(SLICE, x, spans, shape)
    return read_only(taken(x, (SLICE, spans, x.shape), shape), _ELEMENT)


def is_part(x: Tensor, index: Any, view: Tensor) -> bool:
    """Whether `view` is `x[index]`, and was the last to write `x`."""
    alias = view._alias
    if alias is None or not alias.version or alias.base is None or alias.base is not x._alias:
        return False
    return not alias.is_stale and _resolve(index, x.shape) == (alias.step[1], view.shape)


def as_assigned(x: Tensor, value: Any, shape: Shape) -> Tensor:
    """`value` as it is stored in a part of `x` that has this shape."""
    if isinstance(value, int | float | np.floating):
        value = creation.as_fill(value if isinstance(value, int) else float(value), x.dtype)
    elif not isinstance(value, Tensor):
        value = creation.as_operand(x._node.queue, value, x.dtype)
    if isinstance(value, Tensor) and (extra := value.ndim - len(shape)) > 0 and math.prod(value.shape[:extra]) == 1:
        value = value.reshape(value.shape[extra:])
    return arithmetic.conformed(x._node.queue, value, shape, x.dtype)


def replaced(x: Tensor, index: Any, value: Any) -> Tensor:
    """What `x` would be after `x[index] = value`."""
    spans, shape = _resolve(index, x.shape)
    return _overwritten(x, spans, as_assigned(x, value, shape))


def _overwritten(x: Tensor, spans: Spans, values: Tensor) -> Tensor:
    """The values are those of the region, in any shape."""
    if (node := x._node).primitive is PERMUTE and (settings := node.settings):
        back, lengths = inverse(settings[0]), tuple(span.length for span in spans)  # so as to write where the data lies
        moved = apply(PERMUTE, [with_shape(values, lengths)], back)
        return apply(PERMUTE, [_in_region(apply(PERMUTE, [x], back), tuple(spans[k] for k in back), moved)], *settings)
    return _in_region(x, spans, values)


def _in_region(x: Tensor, spans: Spans, values: Tensor) -> Tensor:
    shape, strides, offset = region = Layout.dense(x.shape).sliced(spans)
    is_whole = always_equal(shape, x.shape) and all(span.step > 0 for span in spans)
    if is_whole and not (x.requires_grad and recording.get()):
        return with_shape(values, shape)  # nothing of the old value is left, not even its faults
    region, number = (region, 0) if varies(offset) else (Layout(shape, strides), offset)
    return apply_update(OVERWRITE, (x, values), region, number=number, for_gradient=(spans,))
