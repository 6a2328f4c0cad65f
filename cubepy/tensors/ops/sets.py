"""Ops on which elements there are. Where the result's length depends on them, that one number is read back."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from cubepy.dsl.mathematics import where
from cubepy.dsl.types import BOOL, I32
from cubepy.errors import ShapeError
from cubepy.tensors.ops import arithmetic, checks, creation, cumulative, gathering, joining, sorting, views
from cubepy.tensors.tensor import Tensor


class UniqueAll(NamedTuple):
    values: Tensor
    indices: Tensor
    inverse_indices: Tensor
    counts: Tensor


class UniqueCounts(NamedTuple):
    values: Tensor
    counts: Tensor


class UniqueInverse(NamedTuple):
    values: Tensor
    inverse_indices: Tensor


def _inverted(positions: Tensor, length: int) -> Tensor:
    """Where each number below `length` is among the positions, which have it once."""
    queue, shape = positions._node.queue, (1, positions.size, 1)
    start, places = creation.constant(queue, (1, length, 1), I32, 0), creation.flat_index(queue, shape)
    return views.with_shape(gathering.placed_at(start, positions.reshape(shape), places), (length,))


def flat_nonzero(x: Tensor) -> Tensor:
    mask = x.astype(BOOL).reshape(x.size)
    counts = cumulative.cumulative_sum(mask)
    return _inverted(where(mask, counts - 1, -1), counts[-1].item() if x.size else 0)


def nonzero(x: Tensor) -> tuple[Tensor, ...]:
    """For each axis, the indices of the elements that are not zero, in row-major order."""
    checks.require_tensor("nonzero", x)
    if not x.ndim:
        raise ShapeError("nonzero needs a tensor with an axis, not shape ()")
    flat = flat_nonzero(x)
    return tuple(flat // math.prod(x.shape[axis + 1 :]) % size for axis, size in enumerate(x.shape))


def _unique(name: str, x: Tensor) -> UniqueAll:
    """What the caller drops is never computed."""
    checks.require_tensor(name, x)
    ordered, order = sorting.top_k(x.reshape(x.size), x.size, largest=False)
    first = creation.constant(x._node.queue, (min(x.size, 1),), BOOL, True)
    is_new = joining.concat([first, ordered[1:] != ordered[:-1]])
    starts = flat_nonzero(is_new)
    groups = cumulative.cumulative_sum(is_new) - 1
    return UniqueAll(
        values=gathering.rows_at(ordered, starts, 0),
        indices=gathering.rows_at(order, starts, 0),
        inverse_indices=gathering.rows_at(groups, _inverted(order, x.size).reshape(x.shape), 0),
        counts=cumulative.diff(starts, append=x.size),
    )


def unique_all(x: Tensor) -> UniqueAll:
    """The distinct `values` in order, the `indices` of their first places, `inverse_indices` and `counts`."""
    return _unique("unique_all", x)


def unique_values(x: Tensor) -> Tensor:
    """The distinct elements in order. Each NaN is distinct."""
    return _unique("unique_values", x).values


def unique_counts(x: Tensor) -> UniqueCounts:
    """The distinct `values` in order, and the `counts` of each."""
    found = _unique("unique_counts", x)
    return UniqueCounts(found.values, found.counts)


def unique_inverse(x: Tensor) -> UniqueInverse:
    """The distinct `values` in order, and `inverse_indices` such that `values[inverse_indices]` is `x`."""
    found = _unique("unique_inverse", x)
    return UniqueInverse(found.values, found.inverse_indices)


def isin(x1: Any, x2: Any, *, invert: bool = False) -> Tensor:
    """Whether each element of `x1` equals some element of `x2`."""
    values, members = arithmetic.promoted("isin", (x1, x2))
    ordered = sorting.sort(members.reshape(members.size))
    last = sorting.searchsorted(ordered, values, side="right") - 1
    found = (last >= 0) & (gathering.rows_at(ordered, last, 0) == values)
    return ~found if invert else found
