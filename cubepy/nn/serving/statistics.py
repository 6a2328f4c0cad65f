"""What a `Serving` has done so far."""

from __future__ import annotations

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


def percentiles(seconds: Sequence[float]) -> dict[int, float]:
    if not seconds:
        return {}
    return dict(zip(_PERCENTILES, (1e3 * np.percentile(seconds, _PERCENTILES)).tolist(), strict=True))
