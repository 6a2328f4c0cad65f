"""Recognises an array that each unit reads at constant offsets from its own index."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from cubepy.dsl.derivative import addresses
from cubepy.dsl.ir import Instruction, Op

_MOST_OFFSETS = 32  # the kernel is copied for each
_FURTHEST = 1 << 24  # so that no index overflows

Numbers = tuple[int, ...]


class Stencil(NamedTuple):
    axes: Numbers  # for each axis of the launch, that of the array which it indexes
    lengths: tuple[Any, ...]  # of all the array's axes, each a `PARAMETER` or a constant
    wraps: bool
    # For each load, its offset along each axis of the launch, and its constant index along each other of the array.
    reads: dict[Instruction, tuple[Numbers, Numbers]]


def stencil_of(accesses: Sequence[Instruction], rank: int) -> Stencil | None:
    """None unless they are all such reads, and each axis of the launch indexes one axis of the array."""
    if any(each.op is not Op.LOAD or addresses.moved_lanes(each) > 1 for each in accesses):
        return None
    if (indices := addresses.indices(accesses)) is None:
        return None
    located: list[Any] = [each.args[0] for each in accesses]
    forms, lengths = [{index[:2] for index in axis} for axis in indices], located[0].args[1::2]
    moving = [{(f"INDEX_{k}", 1)} for k in range(rank)]
    others = [a for a, form in enumerate(forms) if form == {(None, 0)}]
    if rank + len(others) != len(forms) or any(form not in forms for form in moving):
        return None
    axes = [forms.index(form) for form in moving]
    reads = {
        load: (tuple(indices[a][n][2] for a in axes), tuple(indices[a][n][2] for a in others))
        for n, load in enumerate(accesses)
    }
    offsets, wraps = {offset for offset, _ in reads.values()}, {each.detail.wraps for each in located}
    is_simple = (
        len(offsets) <= _MOST_OFFSETS
        and len(wraps) == 1
        and all(abs(step) <= _FURTHEST for offset in offsets for step in offset)
        and all(index >= 0 for _, rest in reads.values() for index in rest)  # or two could name one element
        and all(n.op is Op.PARAMETER if isinstance(n, Instruction) else a in others for a, n in enumerate(lengths))
    )
    return Stencil(tuple(axes), lengths, wraps.pop(), reads) if is_simple else None
