"""Divides requests of mixed lengths into batches that need little padding."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

from cubepy.nn.serving.batches import Piece, enclosing

# A further batch has a cost of its own, so lengths that are spread evenly, where half is padding, stay together.
MOST_PADDING = 0.6


def grouped(pieces: Sequence[Piece], batch_size: int) -> list[list[Piece]]:
    """Each group has similar lengths. The one with the oldest request is first."""
    runs, rows = [list[Piece]()], 0
    for piece in sorted(pieces, key=lambda piece: -piece.extent.elements):
        if rows + piece.rows > batch_size:
            runs.append([])
            rows = 0
        runs[-1].append(piece)
        rows += piece.rows
    groups = [group for run in runs for group in _divided(run)]
    return sorted(groups, key=lambda group: min(piece.request.arrived for piece in group))


def _divided(pieces: list[Piece]) -> Iterator[list[Piece]]:
    """They are in order, longest first. Each cut is where it saves the most."""
    rows, longest = [piece.rows for piece in pieces], pieces[0].extent
    shapes = zip(enclosing(pieces), longest.padding, strict=True)
    total = sum(rows) * sum(math.prod(shape) for shape, padding in shapes if padding is not None)
    if sum(piece.rows * piece.extent.elements for piece in pieces) >= (1 - MOST_PADDING) * total:
        yield pieces
        return
    from_here = list(itertools.accumulate(reversed(rows)))[::-1]
    cut = max(range(1, len(pieces)), key=lambda k: from_here[k] * (longest.elements - pieces[k].extent.elements))
    yield from _divided(pieces[:cut])
    yield from _divided(pieces[cut:])
