"""Memory planning: temporaries that are never alive together share a buffer."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from cubepy.runtime.replay.barrier_schedule import SMALL_BYTES
from cubepy.runtime.replay.plan import Dispatch


def share_buffers(
    levels: Sequence[Sequence[Dispatch]], sizes: Sequence[int], apart: Collection[int]
) -> tuple[dict[int, int], list[int]]:
    """For each of a plan's buffers that is not set apart, a block that no live one has; and those blocks' sizes."""
    lives: dict[int, int] = {}  # a bit for each dispatch from a buffer's first use to its last
    start = 0
    for level in levels:
        for k, dispatch in enumerate(level, start):
            for buffer in dispatch.buffers:
                if buffer not in apart:
                    # To share within a level would cost a barrier, which is worth it only for a large value.
                    first, last = (start, start + len(level) - 1) if sizes[buffer] <= SMALL_BYTES else (k, k)
                    lives[buffer] = (2 << last) - (lives[buffer] & -lives[buffer] if buffer in lives else 1 << first)
        start += len(level)
    homes: dict[int, int] = {}
    capacities: list[int] = []
    blocks = _Blocks(len(lives))
    # The largest first, or a small value that lives long could keep a large block from all others.
    for buffer in sorted(lives, key=sizes.__getitem__, reverse=True):
        if (home := blocks.last_free(lives[buffer])) is None:
            home = len(capacities)
            capacities.append(sizes[buffer])
        blocks.take(home, lives[buffer])
        homes[buffer] = home
    return homes, capacities


class _Blocks:
    """A binary tree. A leaf has the times when its block is taken, and any other node those when all below it are.

    A backward pass keeps a value of every step alive at once, so a search of each block would be quadratic.
    """

    _UNOPENED = -1

    def __init__(self, most: int) -> None:
        self.leaves = 1 << most.bit_length()
        self.taken = [self._UNOPENED] * (2 * self.leaves)

    def last_free(self, life: int) -> int | None:
        pending = [1]
        while pending:
            if not self.taken[node := pending.pop()] & life:
                if node >= self.leaves:
                    return node - self.leaves
                pending += 2 * node, 2 * node + 1
        return None

    def take(self, block: int, life: int) -> None:
        taken, node = self.taken, self.leaves + block
        taken[node] = life if taken[node] == self._UNOPENED else taken[node] | life
        while node := node // 2:
            taken[node] = taken[2 * node] & taken[2 * node + 1]
