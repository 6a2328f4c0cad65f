"""Scatters that combine by something other than a sum."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from cubepy.dsl.mathematics import where
from cubepy.tensors import Tensor
from cubepy.tensors.ops import gathering, joining, sorting


def combined(
    x: Tensor, positions: Tensor, rows: Tensor, combine: Callable[[Tensor, Tensor], Any], includes_own: bool = True
) -> Any:
    """Sorted by position, each row takes in those before it with the same one. The last has them all, and wins."""
    order = sorting.argsort(positions.flatten())
    positions, rows = gathering.rows_at(positions, order, 1), gathering.rows_at(rows, order, 1)
    reach = 1
    while reach < rows.shape[1]:
        later = rows[:, reach:]
        merged = where(positions[:, reach:] == positions[:, :-reach], combine(later, rows[:, :-reach]), later)
        rows, reach = joining.concat([rows[:, :reach], merged], 1), 2 * reach
    if includes_own:
        rows = combine(gathering.rows_at(x, positions.flatten(), 1), rows)
    return gathering.written_at(x, positions, rows)
