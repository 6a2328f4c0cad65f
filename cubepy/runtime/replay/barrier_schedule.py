"""Puts a capture's steps in *waves*, within which none waits for another, so that they need fewer barriers."""

from __future__ import annotations

from collections import defaultdict

from cubepy.runtime.replay.capture import Capture, Captured

SMALL_BYTES = 4096  # of a value that may as well live longer


def in_waves(capture: Capture) -> list[list[Captured]]:
    """A step with small results goes as early as it can. The others keep their order, which was chosen for memory."""
    assert capture.queue is not None
    if capture.prints or capture.foreign or capture.queue.runs_numpy:  # their order shows in ways that slots do not
        return [[step] for step in capture.steps]
    waves: dict[int, list[Captured]] = defaultdict(list)
    after_write: dict[int, int] = defaultdict(int)  # by slot, the first wave that may read it
    after_use: dict[int, int] = defaultdict(int)  # and that may write it
    latest_large = 0
    for step in capture.steps:
        read, written = step.accesses()
        if capture.reports is not None and step.program is not None and step.program.reports:
            read.add(capture.reports.number)
        wave = max([0, *(after_write[slot] for slot in read), *(after_use[slot] for slot in written)])
        if any(capture.sizes[slot] > SMALL_BYTES for slot in written):
            wave = max(wave, latest_large)
        waves[wave].append(step)
        after_write.update(dict.fromkeys(written, wave + 1))
        # The next large value waits for this one's readers too, so that it can have its memory.
        if any(capture.sizes[slot] > SMALL_BYTES and after_write[slot] for slot in step.slots):
            latest_large = max(wave, latest_large)
        after_use.update({slot: max(after_use[slot], wave + 1) for slot in read | written})
    return [waves[wave] for wave in sorted(waves)]
