"""Sorts a plan's dispatches into levels, within which none waits for another, so that they need fewer barriers."""

from __future__ import annotations

from collections import defaultdict

from cubepy.runtime.replay.plan import Dispatch, Plan, accesses

SMALL_BYTES = 4096  # of a value that may as well live longer


def in_levels(plan: Plan) -> list[list[Dispatch]]:
    """A dispatch with small results goes as early as it can. The others keep their order, which saves memory."""
    if plan.external or any(each.program.prints for each in plan.dispatches):  # whose order the buffers do not show
        return [[dispatch] for dispatch in plan.dispatches]
    levels: dict[int, list[Dispatch]] = defaultdict(list)
    after_write: dict[int, int] = defaultdict(int)  # by buffer, the first level that may read it
    after_use: dict[int, int] = defaultdict(int)  # and that may write it
    latest_large = 0
    for dispatch in plan.dispatches:
        read, written = accesses(dispatch)
        if plan.reports is not None and dispatch.program.reports:
            read.add(plan.reports)
        level = max([0, *(after_write[buffer] for buffer in read), *(after_use[buffer] for buffer in written)])
        if any(plan.sizes[buffer] > SMALL_BYTES for buffer in written):
            level = max(level, latest_large)
        levels[level].append(dispatch)
        after_write.update(dict.fromkeys(written, level + 1))
        # The next large value waits for this one's readers too, so that it can have its memory.
        if any(plan.sizes[buffer] > SMALL_BYTES and after_write[buffer] for buffer in dispatch.buffers):
            latest_large = max(level, latest_large)
        after_use.update({buffer: max(after_use[buffer], level + 1) for buffer in read | written})
    return [levels[level] for level in sorted(levels)]
