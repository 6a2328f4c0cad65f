"""What the lowering of tiles knows of a device."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from cubepy.dsl.tiles.layouts import Layout, Spread
from cubepy.dsl.types import FragmentType, ScalarType


class FragmentLayout(NamedTuple):
    """Which elements of a fragment each lane holds."""

    type: FragmentType
    layout: Layout
    order: tuple[tuple[int, int], ...]  # the offsets of a lane's elements, as the driver numbers them

    @classmethod
    def inferred(cls, type_: FragmentType, held: Sequence[Sequence[int]]) -> FragmentLayout | None:
        """From the row-major position of each element of each lane. None unless a `Layout` can describe them."""
        if sorted(position for lane in held for position in lane) != list(range(type_.rows * type_.columns)):
            return None
        places = [[divmod(position, type_.columns) for position in lane] for lane in held]
        steps = [(bit, places[1 << bit][0]) for bit in range(len(held).bit_length() - 1)]
        rows, columns = (
            Spread(
                tuple((bit, step[axis]) for bit, step in steps if step[axis]),
                tuple(sorted({p[axis] for p in places[0]})),
            )
            for axis in (0, 1)
        )
        for lane, own in enumerate(places):
            top, left = (sum(weight for bit, weight in spread.bits if lane >> bit & 1) for spread in (rows, columns))
            if own != [(top + row, left + column) for row, column in places[0]]:
                return None
        layout = Layout(rows, columns)
        is_grid = layout.size == len(places[0]) and len(rows.bits + columns.bits) == len(steps)
        return cls(type_, layout, tuple(places[0])) if is_grid else None


class MatrixUnits(NamedTuple):
    depth: int
    sums: FragmentLayout
    left: FragmentLayout | None  # without it, a left operand must pass through shared memory


@dataclass(frozen=True)
class Machine:
    label: str = field(repr=False)
    max_units: int
    shared_bytes: int
    registers: int
    plane_size: int | None  # None without plane operations, or where the driver chooses it
    fragments: dict[ScalarType, tuple[int, int, int]] = field(default_factory=dict)  # rows, columns and depth
    # Asks the driver, which takes a launch. Its answer follows from the driver's identity, so no cache key needs it.
    find_matrix_units: Callable[[ScalarType], MatrixUnits | None] = field(default=lambda _: None, repr=False)
