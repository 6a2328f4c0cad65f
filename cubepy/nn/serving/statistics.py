"""What a `Serving` has done so far."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

LATENCY_WINDOW = 10_000
_PERCENTILES = (50, 90, 95, 99, 100)


@dataclass(frozen=True)
class Statistics:
    """Counts of requests. Each accepted one is in the end answered, failed, expired or cancelled."""

    accepted: int
    answered: int
    failed: int
    expired: int
    cancelled: int
    refused: int
    queue_depth: int
    batch_sizes: dict[int, int]  # how many batches had each number of rows, before padding
    latency_ms: dict[int, float]  # by percentile, of the latest answers


class Ledger:
    """The running counts. The queue's lock guards them."""

    def __init__(self) -> None:
        self.accepted = self.refused = 0
        self.outcomes = dict.fromkeys(("answered", "failed", "expired", "cancelled"), 0)
        self.batch_sizes = Counter[int]()
        self.latencies = deque[float](maxlen=LATENCY_WINDOW)

    def counts(self, queue_depth: int) -> Statistics:
        """Without latencies, which take too long to rank under a lock."""
        return Statistics(
            accepted=self.accepted,
            **self.outcomes,
            refused=self.refused,
            queue_depth=queue_depth,
            batch_sizes=dict(sorted(self.batch_sizes.items())),
            latency_ms={},
        )


def percentiles(seconds: Sequence[float]) -> dict[int, float]:
    if not seconds:
        return {}
    return dict(zip(_PERCENTILES, (1e3 * np.percentile(seconds, _PERCENTILES)).tolist(), strict=True))
