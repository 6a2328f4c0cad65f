"""What a step's key-value cache holds, so that only new tokens are run."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np


class Step(Protocol):
    """A model with a cache, in Python or in a bundle. `DecoderStep.advance` says what a call means."""

    chunk: int  # the most tokens of a row in one call

    def __call__(self, tokens: Any, start: Any, count: Any, sampling: Any) -> Any: ...


class Conversation:
    def __init__(self, step: Step, batch: int) -> None:
        self.step, self.batch = step, batch
        self.forget()

    def forget(self) -> None:
        # The cache has the first so many tokens of each list. The lists only ever grow.
        self._rows: list[list[int]] = [[] for _ in range(self.batch)]
        self._held = [0] * self.batch

    def reusable(self, rows: Sequence[list[int]]) -> list[int]:
        """How many tokens of each row need not be run. The last always must, for its logits."""
        counts = []
        for row, old, held in zip(rows, self._rows, self._held, strict=True):
            count = min(held, len(row) - 1)
            counts.append(count if row is old else next((n for n in range(count) if row[n] != old[n]), count))
        return counts if counts == [len(row) - 1 for row in rows] else [min(counts)] * self.batch

    def next_tokens(self, rows: Sequence[list[int]], sampling: Any) -> list[int]:
        """The token that follows each row."""
        starts = self.reusable(rows)
        self._held = starts  # in case this is interrupted
        self._rows = list(rows)
        found: dict[int, Any] = {}  # for each row, the result of the call that held its last token
        # Rows advance together, so that a short one's padding never passes the end of the longest.
        longest = max(len(row) - start for row, start in zip(rows, starts, strict=True))
        for done in range(0, longest, self.step.chunk):
            length = min(self.step.chunk, longest - done)
            parts = [row[start + done : start + done + length] for row, start in zip(rows, starts, strict=True)]
            tokens = np.array([part + [0] * (length - len(part)) for part in parts], np.int32)
            counts = np.array([max(len(part), 1) for part in parts], np.int32)
            result = self.step(tokens, np.array(starts, np.int32) + done, counts, sampling).tolist()
            found |= {n: result[n] for n, part in enumerate(parts) if part}
        self._held = [len(row) for row in rows]
        return [found[n] for n in range(self.batch)]
