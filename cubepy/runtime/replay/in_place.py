"""Lets a plan update an input in its own buffer, where it was captured as updating a copy."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from cubepy.runtime.program import COPY
from cubepy.runtime.replay.plan import Plan


def elide_copies(plan: Plan, finals: Mapping[int, int], wanted: Collection[int]) -> dict[int, int]:
    """Drops each chain of copies from an input to its final value, if nothing needs a buffer once it is copied.

    `finals` has the buffer of each input's final value, and `wanted` all that are read after a run. The inputs become
    the plan's `overwritten`. Returns the input that takes the place of each buffer that is gone.
    """
    first: dict[int, int] = {}
    last: dict[int, int] = {}
    for k, dispatch in enumerate(plan.dispatches):
        for buffer in dispatch.buffers:
            first.setdefault(buffer, k)
            last[buffer] = k
    renamed: dict[int, int] = {}
    dropped: set[int] = set()
    for origin, buffer in finals.items():
        chain = {}
        while buffer != origin and buffer in first and (copy := plan.dispatches[k := first[buffer]]).program is COPY:
            source, destination = copy.buffers
            if destination != buffer or last[source] != k or source in wanted:
                break
            chain[buffer], buffer = k, source
        if chain and buffer == origin:
            renamed |= dict.fromkeys(chain, origin)
            dropped.update(chain.values())
    if renamed:
        kept = (dispatch for k, dispatch in enumerate(plan.dispatches) if k not in dropped)
        plan.dispatches[:] = [each._replace(buffers=tuple(renamed.get(b, b) for b in each.buffers)) for each in kept]
        plan.overwritten = tuple(dict.fromkeys(renamed.values()))
    return renamed
