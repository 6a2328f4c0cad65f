"""The details of tile instructions.

A tile's type has its greatest shape. Its clipped lengths are ordinary scalars, which only the instructions that need
them take. Elements beyond a length hold anything, with one exception: along an axis whose length is 1, every element
is a copy of the first. So an axis that was clipped to 1 broadcasts as NumPy's does, with no test.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from cubepy.dsl.ir.builder import Builder
from cubepy.dsl.ir.copier import Copier
from cubepy.dsl.ir.nodes import Block, Value, instructions
from cubepy.dsl.ir.opcodes import Op


@dataclass(frozen=True, eq=False)
class Formula:
    """Scalar IR that computes one element of a map. Its `PARAMETER`s are the map's operands."""

    body: Block
    result: Value

    def apply(self, build: Builder, operands: Sequence[Value]) -> Value:
        return Copier(build, self.body, operands).copy(self.result)

    def __repr__(self) -> str:
        return " ".join(i.detail if i.op is Op.MATH else i.op.value for i in instructions(self.body) if i.args)


class Access(NamedTuple):
    """How a window lies in its array."""

    axis: int  # the one with the smaller stride
    lanes: int  # along it, the elements are in whole, aligned vectors of this many
    atomic: str | None = None
    is_exact: bool = False  # whether the kernel promises to broadcast no axis of it that was clipped to 1
