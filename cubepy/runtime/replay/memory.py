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
    taken: list[int] = []
    # The largest first, or a small value that lives long could keep a large block from all others.
    for buffer in sorted(lives, key=sizes.__getitem__, reverse=True):
        life = lives[buffer]
        home = homes[buffer] = next((k for k in reversed(range(len(taken))) if not taken[k] & life), len(taken))
        if home == len(taken):
            capacities.append(sizes[buffer])
            taken.append(0)
        taken[home] |= life
    return homes, capacities
