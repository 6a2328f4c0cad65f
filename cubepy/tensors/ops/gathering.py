"""Reading and writing at indices that are themselves a tensor.

An *index* comes from the user. Checked, it becomes a *position*: from 0 up, or -1 for none.
The primitives work along the middle one of three axes, as their kernels do.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from cubepy.dsl.annotations import DType
from cubepy.dsl.mathematics import maximum, minimum, where
from cubepy.dsl.types import F32, I32, I64, HostArray, widened
from cubepy.errors import BoundsError, DTypeError, ShapeError
from cubepy.kernels import indexing as kernels
from cubepy.kernels import updates
from cubepy.kernels.layout import Layout, Shape
from cubepy.runtime.queue import Queue
from cubepy.runtime.sizes.symbols import always_equal, highest, proving, varies
from cubepy.tensors.graph import Launching, Node, Rearranging, Unpacking, Updating
from cubepy.tensors.ops import arithmetic, checks, creation, integer_totals, overflow, splitting, views
from cubepy.tensors.tensor import Tensor, apply, apply_update


def _places(shape: Shape, positions: HostArray) -> tuple[Any, ...]:
    if positions.shape[0] == positions.shape[2] == 1:
        return np.s_[:, positions[0, :, 0]]
    return np.arange(shape[0])[:, None, None], positions, np.arange(shape[2])


def _gather_in_numpy(x: HostArray, positions: HostArray) -> Any:
    if not x.shape[1]:
        return np.zeros(views.with_length(x.shape, 1, positions.shape[1]), x.dtype)
    found = x[_places(x.shape, positions)]
    return found if positions.min(initial=0) >= 0 else np.where(positions < 0, x.dtype.type(0), found)


def _scatter_sum_in_numpy(values: HostArray, positions: HostArray, length: int) -> Any:
    out = np.zeros(views.with_length(values.shape, 1, length + 1), values.dtype)  # a spare row for -1
    np.add.at(out, _places(values.shape, positions), values)
    return out[:, :-1]


def _last_writers_in_numpy(positions: HostArray, length: int) -> Any:
    claims = np.zeros(views.with_length(positions.shape, 1, length + 1), np.int32)
    places = _places(positions.shape, positions)
    np.maximum.at(claims, places, np.arange(positions.shape[1], dtype=np.int32)[:, None])
    return np.where(positions < 0, -1, claims[places])


def _scatter_in_numpy(out: HostArray, positions: HostArray, values: HostArray, *_: Any) -> None:
    is_whole_rows = positions.size and positions.strides[-1] == 0
    positions = positions[..., 0] if is_whole_rows else positions
    chosen, axis = np.nonzero(positions >= 0), out.ndim - 2
    out[*chosen[:axis], positions[chosen], *chosen[axis + 1 :]] = values[chosen]


def _scatter_gradient(grad: Tensor, result: Tensor, base: Tensor, positions: Tensor, values: Tensor) -> tuple[Any, ...]:
    axis = grad.ndim - 2
    part = _gathered(views.folded(grad, axis), views.folded(positions, axis))  # first, so that the update knows of it
    return lambda: placed_at(grad, positions, creation.zeros_like(values)), None, views.with_shape(part, values.shape)


# With no NumPy form, so that a bad index is reported the same way on every device.
CHECK = Launching("an index", lambda indices, *_: (indices.shape, I32), None, None, kernels.checked_positions)
GATHER: Launching = Launching(
    "gather",
    result=lambda x, positions: (views.with_length(x.shape, 1, positions.shape[1]), x.dtype),
    numpy=_gather_in_numpy,
    gradient=lambda grad, y, x, positions: (summed_at(grad, positions, x.shape[1]).astype(x.dtype), None),
    launch=kernels.gather,
)
SCATTER_SUM = Launching(
    "scatter_add",
    result=lambda values, positions, length: (views.with_length(values.shape, 1, length), values.dtype),
    numpy=_scatter_sum_in_numpy,
    gradient=lambda grad, y, values, positions, length: (apply(GATHER, [grad, positions]), None),
    launch=kernels.scatter_sum,
)
LAST_WRITERS = Launching(
    "scatter", lambda positions, length: (positions.shape, I32), _last_writers_in_numpy, None, kernels.last_writers
)
SCATTER = Updating(
    "scatter", lambda base, *_: (base.shape, base.dtype), _scatter_in_numpy, _scatter_gradient, updates.scatter
)
_SPARSE_SHARE = 8  # sums at fewer positions than one in so many are written in place


def _gathered(x: Tensor, positions: Tensor) -> Tensor:
    return views.as_part(x, apply(GATHER, [x, positions]))


def summed_at(values: Tensor, positions: Tensor, length: int) -> Tensor:
    """The sum of the values at each position, in at least 32 bits."""
    return apply(SCATTER_SUM, [values.astype(widened(values.dtype)), positions], length)


def placed_at(x: Tensor, positions: Tensor, values: Tensor) -> Tensor:
    """`x` with the values at their positions along the last axis but one. No two of those are alike."""
    spread = views.broadcast_to(positions, values.shape)
    return apply_update(SCATTER, (x, spread, values), values.shape, x.shape[-2])


def _of_last_writers(positions: Tensor, writers: Tensor) -> Any:
    return where(writers == creation.flat_index(positions._node.queue, (positions.shape[1], 1)), positions, -1)


def without_repeats(positions: Tensor, length: int) -> Any:
    """Of equal positions only the last is left, so that units never race."""
    if highest(positions.shape[1]) < 2:
        return positions
    return _of_last_writers(positions, apply(LAST_WRITERS, [positions], length))


def written_at(x: Tensor, positions: Tensor, values: Tensor) -> Tensor:
    """`x` with the values at their positions. Of equal positions, the last wins."""
    return placed_at(x, without_repeats(positions, x.shape[1]), values)


def _narrow_rows(table: Node, positions: Tensor) -> Tensor | None:
    """If the table awaits widening or unpacking, only the rows that are taken need that."""
    matrix = table
    with table.queue.lock, proving():
        while isinstance(matrix.primitive, Rearranging):
            (source,) = matrix.sources
            layout = matrix.primitive.layout(Layout.dense(source.shape), *matrix.settings)
            if layout is None or not layout.is_dense or math.prod(source.shape) != math.prod(matrix.shape):
                return None
            matrix = source
        primitive, sources, settings = matrix.primitive, matrix.sources, matrix.settings
    widens = primitive is arithmetic.CAST and sources[0].dtype.size < matrix.dtype.size
    is_narrow = widens or isinstance(primitive, Unpacking)
    if primitive is None or not is_narrow or not always_equal(table.shape, (1, *matrix.shape)):
        return None
    return apply(primitive, [rows_at(Tensor._of(each), positions.flatten(), 0) for each in sources], *settings)


def rows_at(x: Tensor, positions: Tensor, axis: int) -> Tensor:
    """`take`, for positions that need no check."""
    if (split := splitting.parts_of(x)) and split.axis == axis == 0:
        found: Any = None
        for part, (start, stop) in zip(split.parts, split.spans, strict=True):
            own = rows_at(part, where((start <= positions) & (positions < stop), positions - start, -1), 0)
            found = own if found is None else where(positions[..., None] >= start, own, found)
        return found  # type: ignore[no-any-return]
    table, listed = views.folded(x, axis), views.with_shape(positions, (1, positions.size, 1))
    rows = None if x._node.buffer is not None or x.requires_grad else _narrow_rows(table._node, listed)
    rows = _gathered(table, listed) if rows is None else rows
    return views.with_shape(rows, x.shape[:axis] + positions.shape + x.shape[axis + 1 :])


def flat_positions(coordinates: Sequence[Tensor], lengths: Sequence[int]) -> Tensor:
    """Row-major positions from those along each axis, or -1 where one of them is."""
    device = coordinates[0].device if coordinates else None
    flat, is_valid = creation.zeros((), I32, device=device), creation.ones((), bool, device=device)
    for coordinate, length in zip(coordinates, lengths, strict=True):
        flat, is_valid = flat * length + coordinate, is_valid & (coordinate >= 0)
    positions: Tensor = where(is_valid, flat, -1)
    return positions


def as_integers(what: str, given: Any) -> Tensor | HostArray:
    """A tensor as it is, and other data as a NumPy array."""
    values = given if isinstance(given, Tensor) else creation.as_numbers(given, I64)
    if isinstance(given, list | tuple | range) and not values.size:
        return np.zeros(values.shape, np.int32)
    if not (values.dtype.is_integer if isinstance(values, Tensor) else values.dtype.kind in "iu"):
        raise DTypeError(f"{what} must be integers, not {values.dtype}")
    return values


def saturated(indices: Tensor) -> Tensor:
    """As i32. One that wrapped could pass for a valid index."""
    if indices.dtype.highest > I32.highest:
        indices = minimum(indices, I32.highest)
    if indices.dtype.lowest < I32.lowest:
        indices = maximum(indices, I32.lowest)
    return indices.astype(I32)


def as_positions(queue: Queue, given: Any, length: int, what: str = "index", lowest: int | None = None) -> Tensor:
    """Indices on the host are checked now, and those in a tensor when it is computed."""
    given = creation.as_operand(queue, given) if creation.holds_symbols(given) else given
    indices, lowest = as_integers("indices", given), -length if lowest is None else lowest
    if isinstance(indices, Tensor):
        return apply(CHECK, [indices], length, lowest, what)
    for extreme in (int(indices.max()), int(indices.min())) if indices.size else ():
        if not lowest <= extreme < length:
            raise BoundsError(f"{what} {extreme} is out of range for length {length}")
    if varies(length):
        return Tensor._of(creation.from_host(queue, indices, I32)) % length
    return Tensor._of(creation.from_host(queue, indices.astype(np.int32) % max(length, 1)))


def take(x: Tensor, indices: Any, axis: int | None = None) -> Tensor:
    """`x[:, ..., indices]` along `axis`, or from the flattened elements if it is None."""
    checks.require_tensor("take", x)
    if axis is None:
        x, axis = x.reshape(x.size), 0
    axis = checks.as_axis(axis, x.shape)
    return rows_at(x, as_positions(x._node.queue, indices, x.shape[axis]), axis)


def _aligned(name: str, x: Tensor, indices: Any, axis: int) -> tuple[int, Tensor, Shape]:
    """The axis, the positions, and the shape that they select from `x`."""
    checks.require_tensor(name, x)
    axis = checks.as_axis(axis, x.shape)
    positions = as_positions(x._node.queue, indices, x.shape[axis])
    if positions.ndim != x.ndim:
        raise ShapeError(f"{name} needs indices with as many axes as shape {x.shape}, not shape {positions.shape}")
    try:
        shape = arithmetic.common_shape(name, [views.with_length(x.shape, axis, 1), positions.shape])
    except ShapeError:
        raise ShapeError(
            f"{name} cannot broadcast indices of shape {positions.shape} with shape {x.shape}, apart from axis {axis}"
        ) from None
    return axis, positions, shape


def _folded_positions(positions: Tensor, shape: Shape, axis: int) -> Tensor:
    """A side of `axis` along which all positions are shared stays unexpanded."""
    own = positions.shape
    sides = np.s_[:axis, axis + 1 :]
    before, after = (own[side] if always_equal(math.prod(own[side]), 1) else shape[side] for side in sides)
    return views.folded(views.broadcast_to(positions, (*before, own[axis], *after)), axis)


def take_along_axis(x: Tensor, indices: Any, axis: int = -1) -> Tensor:
    """Along the last of two axes, `result[i, j] = x[i, indices[i, j]]`. The other axes broadcast."""
    axis, positions, shape = _aligned("take_along_axis", x, indices, axis)
    source = views.broadcast_to(x, views.with_length(shape, axis, x.shape[axis]))
    found = apply(GATHER, [views.folded(source, axis), _folded_positions(positions, shape, axis)])
    return views.with_shape(found, shape)


def _scattered(name: str, x: Tensor, indices: Any, values: Any, axis: int) -> tuple[Tensor, Tensor, Tensor]:
    axis, positions, shape = _aligned(name, x, indices, axis)
    if views.with_length(shape, axis, x.shape[axis]) != x.shape:
        raise ShapeError(f"{name} got indices of shape {positions.shape}, which reach beyond shape {x.shape}")
    values = views.folded(views.as_assigned(x, values, shape), axis)
    return views.folded(x, axis), _folded_positions(positions, shape, axis), values


def scatter(x: Tensor, indices: Any, values: Any, axis: int = -1) -> Tensor:
    """A copy of `x` with `result[i, indices[i, j]] = values[i, j]`. Of equal indices, the last wins."""
    return views.with_shape(written_at(*_scattered("scatter", x, indices, values, axis)), x.shape)


def added_at(base: Tensor, positions: Tensor, values: Tensor, wraps: bool = False) -> Tensor:
    """`base` with the values, which have its dtype, added at their positions."""
    if _SPARSE_SHARE * highest(positions.shape[1]) >= highest(base.shape[1]):
        return _with_sums(base, positions, values, wraps)
    writers = apply(LAST_WRITERS, [positions], base.shape[1])
    totals = _with_sums(_gathered(base, positions), writers, values, wraps)
    return placed_at(base, _of_last_writers(positions, writers), totals)


def _with_sums(base: Tensor, positions: Tensor, values: Tensor, wraps: bool) -> Tensor:
    if wraps or not base.dtype.is_integer:
        sums = summed_at(values, positions, base.shape[1])
        return (base.astype(sums.dtype) + sums).astype(base.dtype)
    return integer_totals.checked_scatter(
        base, values, lambda terms, dtype: summed_at(terms.astype(dtype), positions, base.shape[1])
    )


def scatter_add(x: Tensor, indices: Any, values: Any, axis: int = -1, *, dtype: DType = None) -> Tensor:
    """A copy of `x` with `result[i, indices[i, j]] += values[i, j]`. A GPU adds floats in any order."""
    checks.require_tensor("scatter_add", x)
    x = x if dtype is None else x.astype(dtype)
    values = creation.as_operand(x._node.queue, values) if creation.holds_symbols(values) else values
    given = values if isinstance(values, Tensor) else creation.as_numbers(values, x.dtype)
    is_float = given.dtype.is_float if isinstance(given, Tensor) else given.dtype.kind == "f"
    if is_float and given.size and not x.dtype.is_float:
        raise DTypeError(f"scatter_add cannot add floats to a tensor of {x.dtype}. Convert one with .astype().")
    if isinstance(values, Tensor) and x.dtype.is_integer and dtype is None:
        values = overflow.narrowed(values, x.dtype, overflow.of_total("a value of scatter_add", x, x.dtype))
    base, positions, added = _scattered("scatter_add", x, indices, values, axis)
    return views.with_shape(added_at(base, positions, added, wraps=dtype is not None), x.shape)


def one_hot(labels: Tensor, classes: int, dtype: DType = F32) -> Tensor:
    """A new last axis of length `classes`, with 1 at each label and 0 elsewhere."""
    checks.require_tensor("one_hot", labels)
    queue, classes = labels._node.queue, checks.as_integer("the number of classes", classes, 0)
    positions = as_positions(queue, labels, classes, "class label", lowest=0)
    return (positions[..., None] == creation.flat_index(queue, (classes,))).astype(dtype)
