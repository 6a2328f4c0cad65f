"""Layouts: which elements of a tile each unit holds.

A unit holds every combination of some rows and some columns. Along each axis, it starts at a coordinate that bits of
its number give, and goes on by offsets that all units share. Units that differ only in other bits hold copies.
"""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple

Shape = tuple[int, int]

_COALESCED = 32  # units that read one row together
_PATCH_WIDTH = 8


class Spread(NamedTuple):
    """How one axis is shared out."""

    bits: tuple[tuple[int, int], ...] = ()  # a bit of the unit's number, and what it adds to the coordinate
    offsets: tuple[int, ...] = (0,)

    @property
    def reach(self) -> int:
        """The last unit's first coordinate."""
        return sum(weight for _, weight in self.bits)

    @property
    def extent(self) -> int:
        return self.reach + self.offsets[-1] + 1

    @property
    def run(self) -> int:
        """A unit's coordinates come in aligned runs of this many."""
        run = 1
        while all(weight % (2 * run) == 0 for _, weight in self.bits) and all(
            o ^ run in self.offsets for o in self.offsets
        ):
            run *= 2
        return run

    def widened(self, first_bit: int, count: int, extent: int) -> Spread:
        """Side by side for `count` groups of units, and then repeated until it covers `extent`."""
        bits = tuple((first_bit + k, self.extent << k) for k in range(count.bit_length() - 1))
        starts = range(0, extent, self.extent * count)
        return Spread(self.bits + bits, tuple(start + offset for start in starts for offset in self.offsets))


class Layout(NamedTuple):
    rows: Spread
    columns: Spread

    @property
    def transposed(self) -> Layout:
        return Layout(self.columns, self.rows)

    @property
    def places(self) -> list[tuple[int, int]]:
        """The offsets of each of a unit's elements."""
        return list(itertools.product(self.rows.offsets, self.columns.offsets))

    @property
    def size(self) -> int:
        return len(self.rows.offsets) * len(self.columns.offsets)

    def covers(self, shape: Shape) -> bool:
        return self.rows.extent >= shape[0] and self.columns.extent >= shape[1]

    def projected(self, shape: Shape) -> Layout:
        """For a tile of that shape which is broadcast to this layout's."""
        return Layout(*(spread if size > 1 else Spread() for spread, size in zip(self, shape, strict=True)))

    def runs(self, axis: int, lanes: int) -> list[list[tuple[int, int]]]:
        """The places in aligned groups of `lanes` along an axis."""
        starts = [place for place in self.places if place[axis] % lanes == 0]
        return [[(row + k * (1 - axis), column + k * axis) for k in range(lanes)] for row, column in starts]


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def grid(shape: Shape, cell: Layout, first_bit: int, groups: Shape) -> Layout:
    """Groups of units in a grid, each with a `cell` and its repeats."""
    columns = cell.columns.widened(first_bit, groups[1], shape[1])
    return Layout(cell.rows.widened(first_bit + groups[1].bit_length() - 1, groups[0], shape[0]), columns)


def _block(rows: int, columns: int) -> Layout:
    return Layout(Spread((), tuple(range(rows))), Spread((), tuple(range(columns))))


def coalesced(shape: Shape, units: int, lanes: int, axis: int = 1) -> Layout:
    """Neighbouring units hold neighbouring vectors along `axis`, as suits memory."""
    if shape[axis] == 1 < shape[1 - axis]:
        axis = 1 - axis
    if axis == 0:
        return coalesced(shape[::-1], units, lanes).transposed
    rows, columns = map(power_of_two, shape)
    run = min(lanes, columns, max(1, rows * columns // units))
    across = min(units, columns // run, max(_COALESCED, units // rows))
    while across > 4 and rows * across > units and shape[1] % (across * run):  # or a part of the units would idle
        across //= 2
    return grid(shape, _block(1, run), 0, (min(rows, units // across), across))


def transposing(shape: Shape, units: int, lanes: int, axis: int) -> Layout:
    """Coalesced along `axis`, with a unit's vectors side by side, so that it holds vectors along the other axis too."""
    if axis == 0:
        return transposing(shape[::-1], units, lanes, 1).transposed
    plain = coalesced(shape, units, lanes)
    cell = _block(math.gcd(4, len(plain.rows.offsets)), min(lanes, plain.columns.run))
    return grid(shape, cell, 0, (1 << len(plain.rows.bits), 1 << len(plain.columns.bits)))


def balanced(cells: Shape, count: int) -> Shape:
    """A grid of at most `count` groups, each with as square a share of the cells as may be."""
    down = across = 1
    while down * across < count and (down < cells[0] or across < cells[1]):
        if across < cells[1] and (down >= cells[0] or cells[1] * down >= cells[0] * across):
            across *= 2
        else:
            down *= 2
    return down, across


def blocked(shape: Shape, units: int, row_units: int | None = None) -> Layout:
    """Each unit holds blocks of up to 4 by 4 sums, so that it uses each operand that it reads several times.

    With `row_units`, a row is shared by that many neighbouring units, unless there are too few rows for the rest.
    """
    down, across = balanced(shape, units)
    if row_units and units // row_units <= power_of_two(shape[0]) and row_units <= power_of_two(shape[1]):
        down, across = units // row_units, row_units
    width = min(across, row_units or _PATCH_WIDTH)
    rows, columns = (min(4, power_of_two(-(-size // count))) for size, count in zip(shape, (down, across), strict=True))
    # A plane gets a compact patch, and so reads fewer operands.
    patch = min(down, _COALESCED // width), width
    cell = grid((1, 1), _block(rows, columns), 0, patch)
    return grid(shape, cell, math.prod(patch).bit_length() - 1, (down // patch[0], across // patch[1]))
