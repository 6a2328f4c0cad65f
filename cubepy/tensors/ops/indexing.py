"""`x[index]` and `x[index] = value`, with NumPy's integer arrays and masks. `views` does the rest."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from cubepy.dsl.foreign import HOST_ARRAYS
from cubepy.dsl.mathematics import where
from cubepy.dsl.types import BOOL, I64
from cubepy.errors import BoundsError, DTypeError, ShapeError
from cubepy.kernels.layout import Layout, Shape
from cubepy.runtime.queue import Queue
from cubepy.runtime.sizes.symbols import always_equal, highest, proving
from cubepy.tensors.ops import arithmetic, creation, gathering, sets, views
from cubepy.tensors.tensor import Tensor

_ARRAYS = (Tensor, list, tuple, range, bool, np.bool_, *HOST_ARRAYS)


class _Selection(NamedTuple):
    """An index in two steps: `basic` gives a region, and then `arrays` pick from some of its axes."""

    basic: tuple[Any, ...]
    arrays: list[tuple[Any, int]]  # each with the number of elements that it picks from
    region: Tensor  # with the picked axes side by side, after those of `before`
    order: list[int]  # the region's axes, as they were permuted
    before: Shape
    after: Shape

    def folded(self) -> Tensor:
        length = math.prod(length for _, length in self.arrays)
        return self.region.reshape(math.prod(self.before), length, math.prod(self.after))


def _is_mask(item: Any) -> bool:
    return item.dtype is BOOL if isinstance(item, Tensor) else isinstance(item, np.ndarray) and item.dtype == bool


def _as_item(queue: Queue, item: Any) -> Any:
    if not isinstance(item, _ARRAYS):
        return item
    item = creation.as_operand(queue, item) if creation.holds_symbols(item) else item
    array = item if isinstance(item, Tensor) else creation.as_numbers(item, I64)
    if _is_mask(array):
        return array
    try:
        return gathering.as_integers("indices", array if highest(array.size) else item)
    except DTypeError:
        raise DTypeError(f"an index array holds integers or bools, not {array.dtype}") from None


def _axes_used(item: Any) -> int:
    return 0 if item is None or item is ... else item.ndim if _is_mask(item) else 1


def _has_arrays(index: Any) -> bool:
    return any(isinstance(item, _ARRAYS) for item in (index if isinstance(index, tuple) else (index,)))


def _select(x: Tensor, index: Any) -> _Selection:
    items = [_as_item(x._node.queue, item) for item in (index if isinstance(index, tuple) else (index,))]
    spare = x.ndim - sum(map(_axes_used, items))
    if spare < 0 or sum(item is ... for item in items) > 1:
        raise BoundsError(f"too many indices for shape {x.shape}")
    basic: list[Any] = []
    picked: list[int] = []
    arrays, starts = [], {}
    axis = rank = 0  # how far the items so far reach, in `x` and in the region
    for k, item in enumerate(items):
        used = spare if item is ... else _axes_used(item)
        if isinstance(item, Tensor | np.ndarray):
            covered = x.shape[axis : axis + used]
            if _is_mask(item) and item.shape != covered:
                raise BoundsError(f"a mask of shape {item.shape} does not fit shape {x.shape} from axis {axis} on")
            arrays.append((item, math.prod(covered)))
            basic += [slice(None)] * used or [None]  # a mask with no axes picks from a new one
            picked += range(rank, rank + max(used, 1))
            starts[k], rank = rank, rank + max(used, 1)
        elif item is None or item is ... or isinstance(item, slice):
            basic.append(item)
            rank += 1 if item is None else used
        else:
            basic.append(item)
            starts[k] = rank
        axis += used
    # As in NumPy, the picked elements go where the arrays and integers were, or first if those are apart.
    place = starts[min(starts)] if max(starts) - min(starts) < len(starts) else 0
    region = views.take(x, tuple(basic))
    others = [k for k in range(region.ndim) if k not in picked]
    order, sizes = [*others[:place], *picked, *others[place:]], tuple(region.shape[k] for k in others)
    return _Selection(tuple(basic), arrays, region.transpose(order), order, sizes[:place], sizes[place:])


def _positions_of(queue: Queue, array: Any, length: int) -> Tensor:
    if not _is_mask(array):
        return gathering.as_positions(queue, array, length)
    if isinstance(array, Tensor):
        return sets.flat_nonzero(array)
    return Tensor._of(creation.from_host(queue, np.flatnonzero(array)))


def _positions(queue: Queue, selection: _Selection) -> Tensor:
    """Along the picked axes taken as one."""
    each = [_positions_of(queue, array, length) for array, length in selection.arrays]
    try:
        arithmetic.common_shape("indexing", [positions.shape for positions in each])
    except ShapeError:
        shapes = " and ".join(str(positions.shape) for positions in each)
        raise BoundsError(f"index arrays of shapes {shapes} cannot be broadcast together") from None
    flat = each[0]
    for positions, (_, length) in zip(each[1:], selection.arrays[1:], strict=True):
        flat = where((flat < 0) | (positions < 0), -1, flat * length + positions)
    return flat


def read(x: Tensor, index: Any) -> Tensor:
    if isinstance(index, Tensor) and index.dtype.is_integer and x.ndim:  # `_select` would take longer than the kernel
        return gathering.rows_at(x, gathering.as_positions(x._node.queue, index, x.shape[0]), 0)
    if not _has_arrays(index):
        return views.take(x, index)
    selection = _select(x, index)
    positions = _positions(x._node.queue, selection)
    rows = gathering.rows_at(selection.folded(), positions, 1)
    return views.with_shape(rows, selection.before + positions.shape + selection.after)  # a copy, as in NumPy


def is_written_back(x: Tensor, index: Any, value: Any) -> bool:
    """Whether `x[index] = value` has happened already, as it has at the end of `x[index] += 1`."""
    return isinstance(value, Tensor) and not _has_arrays(index) and views.is_part(x, index, value)


def replaced(x: Tensor, index: Any, value: Any) -> Tensor:
    """What `x` would be after `x[index] = value`."""
    if not _has_arrays(index):
        return views.replaced(x, index, value)
    selection = _select(x, index)
    rows, before, after = selection.folded(), selection.before, selection.after
    (blocks, length, columns), queue, first = rows.shape, rows._node.queue, selection.arrays[0][0]
    value = creation.as_operand(queue, value, rows.dtype) if creation.holds_symbols(value) else value
    shape = value.shape if isinstance(value, Tensor) else creation.as_numbers(value, rows.dtype).shape
    is_same_for_all = len(shape) <= len(after) or always_equal(shape[-len(after) - 1], 1)
    if len(selection.arrays) == 1 and _is_mask(first) and is_same_for_all:  # so the count need not be read back
        values = views.as_assigned(rows, value, (*before, 1, *after))
        return _put_back(x, selection, where(first.reshape(length, 1), values.reshape(blocks, 1, columns), rows))
    positions = _positions(queue, selection)
    values = views.as_assigned(rows, value, before + positions.shape + after).reshape(blocks, positions.size, columns)
    positions = gathering.without_repeats(positions.reshape(1, positions.size, 1), length)
    layout = views.layout_of(x.shape, selection.basic).permuted(selection.order)
    with proving():
        is_all = layout.is_dense and rows.size in (x.size, 0)
    if is_all:
        return _put_back(x, selection, gathering.placed_at(rows, positions, values))
    # The region is no dense view, so each element is given its own position in the whole.
    places = _flat_positions(layout, len(before), len(after), positions).reshape(1, values.size, 1)
    flat = gathering.placed_at(x.reshape(1, x.size, 1), places, values.reshape(1, values.size, 1))
    return views.with_shape(flat, x.shape)


def _put_back(x: Tensor, selection: _Selection, rows: Any) -> Tensor:
    written = rows.reshape(selection.region.shape)
    region = written.transpose([selection.order.index(axis) for axis in range(written.ndim)])
    if all(item is None or item is ... or item == slice(None) for item in selection.basic):
        return views.with_shape(region, x.shape)
    return views.replaced(x, selection.basic, region)


def _flat_positions(layout: Layout, before: int, after: int, positions: Tensor) -> Any:
    """In the layout's buffer, for positions along the axes between so many `before` and `after`."""
    (shape, strides, total), queue, end = layout, positions._node.queue, len(layout.shape) - after
    blocks = creation.flat_index(queue, (math.prod(shape[:before]), 1, 1))
    columns = creation.flat_index(queue, (math.prod(shape[end:]),))
    for rest, axes in ((blocks, slice(before)), (positions, slice(before, end)), (columns, slice(end, None))):
        for size, stride in zip(shape[axes][::-1], strides[axes][::-1], strict=True):
            total, rest = rest % size * stride + total, rest // size  # type: ignore[assignment]
    return where(positions < 0, -1, total)
