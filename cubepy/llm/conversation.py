"""What a step's key-value cache holds, so that only new tokens are run."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

import cubepy as cb


class Step(Protocol):
    """A model with a cache, in Python or in a bundle.

    `DecoderStep.advance` says what a call means. One token for each row comes as a vector, as the result is.
    """

    chunk: int  # the most tokens of a row in one call

    @property
    def is_queued(self) -> bool:
        """Whether a call returns before the device has run it."""

    def __call__(self, tokens: Any, start: Any, count: Any, sampling: Any) -> Any: ...


class Conversation:
    def __init__(self, step: Step, batch: int) -> None:
        self.step, self.batch = step, batch
        self.forget()

    def forget(self) -> None:
        # The cache has the first so many tokens of each list. A list only ever grows, by the tokens drawn for it.
        self._rows: list[list[int]] = [[] for _ in range(self.batch)]
        self._held = [0] * self.batch

    def reusable(self, rows: Sequence[list[int]]) -> list[int]:
        """How many tokens of each row need not be run. The last always must, for its logits."""
        counts = []
        for row, old, held in zip(rows, self._rows, self._held, strict=True):
            count = min(held, len(old), len(row) - 1)
            counts.append(count if row is old else next((n for n in range(count) if row[n] != old[n]), count))
        return counts if counts == [len(row) - 1 for row in rows] else [min(counts)] * self.batch

    def next_tokens(self, rows: Sequence[list[int]], sampling: Any, meanwhile: Callable[[], object]) -> list[list[int]]:
        """The tokens that follow the rows, for as many steps as `sampling` has settings.

        They are read back once, after the host has done `meanwhile`.
        """
        starts = self.reusable(rows)
        self._held = starts  # in case this is interrupted
        self._rows = list(rows)
        drawn = [self._first_tokens(rows, starts, sampling[0])]
        lengths = np.array([len(row) for row in rows], np.int32)
        for done, settings in enumerate(sampling[1:]):
            drawn.append(self.step(drawn[-1], lengths + done, 1, settings))
        meanwhile()
        found = (cb.concat(drawn) if len(drawn) > 1 else drawn[0]).tolist()
        self._held = [len(row) + len(drawn) - 1 for row in rows]
        return [found[n : n + self.batch] for n in range(0, len(found), self.batch)]

    def _first_tokens(self, rows: Sequence[list[int]], starts: list[int], settings: Any) -> Any:
        found = None
        # Rows advance together, so that a short one's padding never passes the end of the longest.
        longest = max(len(row) - start for row, start in zip(rows, starts, strict=True))
        for done in range(0, longest, self.step.chunk):
            length = min(self.step.chunk, longest - done)
            parts = [row[start + done : start + done + length] for row, start in zip(rows, starts, strict=True)]
            tokens = np.array([part + [0] * (length - len(part)) for part in parts], np.int32)
            counts = np.array([max(len(part), 1) for part in parts], np.int32)
            result = self.step(
                tokens if length > 1 else tokens[:, 0], np.array(starts, np.int32) + done, counts, settings
            )
            # Each row keeps the result of the call that held its last token.
            found = result if all(parts) else cb.where(np.array([*map(bool, parts)]), result, found)
        return found
