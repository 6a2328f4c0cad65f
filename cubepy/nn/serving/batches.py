"""Rows of several requests in one set of arrays."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from cubepy.dsl.types import HostArray
from cubepy.nn.serving.arrays import BatchKey, Shapes
from cubepy.nn.serving.axes import Extent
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


class Batch(ABC):
    def __init__(self, key: BatchKey, due: float) -> None:
        self.key = key
        self.due = due  # when it stops waiting for more rows
        self.segments: list[Segment] = []
        self.rows = 0
        self.withdrawn = 0  # segments that nobody waits for any more

    @abstractmethod
    def add(self, request: Request, inputs: Sequence[HostArray], first: int = 0) -> None: ...

    @abstractmethod
    def of(self, segments: Sequence[Segment]) -> Batch:
        """A batch of only these."""

    @abstractmethod
    def _arrays(self, size: int) -> list[HostArray]:
        """With room for that many rows."""

    def inputs(self, size: int) -> list[HostArray]:
        """Filled up to `size` with copies of the last row, since a model may refuse zeros."""
        arrays = self._arrays(size)
        if size > self.rows:
            for array in arrays:
                array[self.rows :] = array[self.rows - 1 : self.rows]
        return arrays


class UniformBatch(Batch):
    """Each caller copies its own rows in, so the next batch is gathered while the worker is busy with this one."""

    def __init__(self, key: BatchKey, capacity: int, due: float = 0.0) -> None:
        super().__init__(key, due)
        self.arrays = [np.empty((capacity, *shape), dtype) for shape, dtype in key[1]]

    def add(self, request: Request, inputs: Sequence[HostArray], first: int = 0) -> None:
        start = self.rows
        stop = start + len(inputs[0])
        for k, array in enumerate(self.arrays):
            _copy(inputs[k], array[start:stop])
        self.segments.append((request, start, stop, first))
        self.rows = stop

    def of(self, segments: Sequence[Segment]) -> Batch:
        batch = UniformBatch(self.key, len(self.arrays[0]))
        for request, start, stop, first in segments:
            batch.add(request, [array[start:stop] for array in self.arrays], first)
        return batch

    def _arrays(self, size: int) -> list[HostArray]:
        return [array[:size] for array in self.arrays]


class Piece(NamedTuple):
    """A segment with its rows, before it has a place in a batch."""

    request: Request
    inputs: Sequence[HostArray]
    first: int
    rows: int
    extent: Extent


def enclosing(pieces: Iterable[Piece]) -> Shapes:
    """The smallest shapes to which all of these can be padded."""
    by_input = zip(*{piece.extent.shapes for piece in pieces}, strict=True)
    return tuple(tuple(map(max, zip(*shapes, strict=True))) for shapes in by_input)


class PaddedBatch(Batch):
    """Its shapes are not known until it runs, so it holds each request's own arrays, which nobody else may write."""

    def __init__(self, key: BatchKey, pieces: Iterable[Piece] = (), due: float = 0.0) -> None:
        super().__init__(key, due)
        self.pieces: list[Piece] = []
        self.is_grouped = False
        for piece in pieces:
            self._place(piece)

    @functools.cached_property
    def shapes(self) -> Shapes:
        return enclosing(self.pieces)

    @property
    def is_mixed(self) -> bool:
        return any(piece.extent.shapes != self.shapes for piece in self.pieces)

    def add(self, request: Request, inputs: Sequence[HostArray], first: int = 0) -> None:
        assert request.extent is not None
        self._place(Piece(request, inputs, first, len(inputs[0]), request.extent))

    def _place(self, piece: Piece) -> None:
        self.pieces.append(piece)
        self.segments.append((piece.request, self.rows, self.rows + piece.rows, piece.first))
        self.rows += piece.rows

    def of(self, segments: Sequence[Segment]) -> Batch:
        starts = {start for _, start, _, _ in segments}
        return PaddedBatch(self.key, [piece for k, piece in enumerate(self.pieces) if self.segments[k][1] in starts])

    def _arrays(self, size: int) -> list[HostArray]:
        arrays = []
        for k, (shape, padding) in enumerate(zip(self.shapes, self.pieces[0].extent.padding, strict=True)):
            arrays.append(array := np.empty((size, *shape), self.key[1][k][1]))
            if padding is not None:
                array[...] = padding
            for piece, (_, start, stop, _) in zip(self.pieces, self.segments, strict=True):
                array[start:stop, *map(slice, piece.extent.shapes[k])] = piece.inputs[k]
        return arrays
