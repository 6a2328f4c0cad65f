"""Rows of several requests in one set of arrays."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from cubepy.dsl.types import HostArray
from cubepy.nn.serving.arrays import BatchKey
from cubepy.nn.serving.requests import Request

# A request, its rows' start and stop in the batch, and the first one's place in the request.
Segment = tuple[Request, int, int, int]

_NUMPY_KEEPS_GIL = 500  # elements in a copy
_BRIEF_BYTES = 1 << 17


def _copy(source: HostArray, target: HostArray) -> None:
    """A brief copy keeps the GIL. Losing it under the queue's lock makes every other caller sleep on that lock."""
    if source.size > _NUMPY_KEEPS_GIL and source.nbytes <= _BRIEF_BYTES and source.dtype.kind in "biuf":
        target.reshape(-1).view(np.uint8).data[:] = source.tobytes()
    else:
        target[...] = source


def powers_of_two(batch_size: int) -> tuple[int, ...]:
    return (*(1 << k for k in range((batch_size - 1).bit_length())), batch_size)


class Batch:
    """Each caller copies its own rows in, so the next batch is gathered while the worker is busy with this one."""

    def __init__(self, key: BatchKey, capacity: int, due: float = 0.0) -> None:
        self.key = key
        self.arrays = [np.empty((capacity, *shape), dtype) for shape, dtype in key[1]]
        self.due = due  # when it stops waiting for more rows
        self.segments: list[Segment] = []
        self.rows = 0
        self.withdrawn = 0  # segments that nobody waits for any more

    def add(self, request: Request, inputs: Sequence[HostArray], first: int = 0) -> None:
        start = self.rows
        stop = start + len(inputs[0])
        for k, array in enumerate(self.arrays):
            _copy(inputs[k], array[start:stop])
        self.segments.append((request, start, stop, first))
        self.rows = stop

    def of(self, segments: Sequence[Segment]) -> Batch:
        """A batch of only these."""
        batch = Batch(self.key, len(self.arrays[0]))
        for request, start, stop, first in segments:
            batch.add(request, [array[start:stop] for array in self.arrays], first)
        return batch

    def padded(self, size: int) -> list[HostArray]:
        """With copies of the last row, since a model may refuse zeros."""
        if size > self.rows:
            for array in self.arrays:
                array[self.rows : size] = array[self.rows - 1 : self.rows]
        return [array[:size] for array in self.arrays]
