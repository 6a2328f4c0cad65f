"""Finds the shapes of each request's answer in a padded batch, and checks that the padding has not changed it.

A shape is never inferred from the sizes of the batch's result, where a length may equal a count of features. It comes
from the model's plan, or else from running a request of that length alone.
"""

from __future__ import annotations

import itertools
import math
import operator
import warnings

import numpy as np

from cubepy.dsl.types import HostArray
from cubepy.errors import ServingError
from cubepy.nn.serving.arrays import BatchKey, Outputs, Shapes, read_outputs
from cubepy.nn.serving.axes import Axes
from cubepy.nn.serving.batches import PaddedBatch, Piece
from cubepy.nn.serving.runners import Runner

_TOLERANCE = 0.05  # of the values' spread. It is far above the rounding of halves, which differs between sizes.
_LEAST_SPREAD = 0.2  # of their magnitude, since rounding grows with an offset
_SHAPES_KEPT = 1 << 14


class PaddingError(ServingError):
    """The batch must be run in parts. No caller gets this, since a request that is alone has no padding."""


class Trimmer:
    def __init__(self, runner: Runner, axes: Axes, fewest_rows: int) -> None:
        self._runner, self._axes, self._rows = runner, axes, fewest_rows
        self._forget()

    def _forget(self) -> None:
        self._edited_at = self._runner.edited_at
        self._shapes: dict[tuple[BatchKey, Shapes], Shapes] = {}  # of answers, by those of requests
        self._varying: set[tuple[BatchKey, int, int]] = set()  # outputs' axes that padding was seen to lengthen
        # By the bit lengths of a request's and a batch's sizes, the least share of its row that a checked one filled.
        self._checked: dict[tuple[BatchKey, int, int], float] = {}

    def answer_shapes(self, batch: PaddedBatch, outputs: Outputs) -> tuple[Outputs, dict[Shapes, Shapes]]:
        """The outputs, and for the shapes of each request whose answer must be trimmed, those of that answer."""
        if self._edited_at is not self._runner.edited_at or len(self._shapes) > _SHAPES_KEPT:
            self._forget()
        key, found, is_copied = batch.key, {}, False
        firsts = {piece.extent.shapes: (piece, batch.segments[k][1]) for k, piece in enumerate(batch.pieces)}
        firsts.pop(batch.shapes, None)
        if not self._runner.branches_alike(key, batch.shapes, firsts):
            raise PaddingError
        whole, largest = outputs.shapes, batch.pieces[0].extent.elements
        for own, (piece, row) in sorted(firsts.items()):  # the most padded first, where a check sees the most
            octave = key, piece.extent.elements.bit_length(), largest.bit_length()
            share, least = piece.extent.elements / largest, self._checked.get(octave, math.inf)
            shapes = self._known(key, own, whole) if share > least - _TOLERANCE else None
            if shapes is None:
                if not is_copied:  # a function may use its arrays again
                    outputs, is_copied = outputs.rows(0, batch.rows), True
                shapes = self._measure(key, piece, outputs, row)
                self._checked[octave] = min(share, least)
            if shapes != whole:
                found[own] = shapes
        return outputs, found

    def _known(self, key: BatchKey, own: Shapes, whole: Shapes) -> Shapes | None:
        if (shapes := self._shapes.get((key, own))) == whole:
            return shapes
        # A function may have been given other weights since, with more features.
        if shapes is not None and _lie_within(shapes, whole) and _lengthened(key, shapes, whole) <= self._varying:
            return shapes
        if (shapes := self._runner.output_shapes(key, own)) is None or not _lie_within(shapes, whole):
            return None
        return self._keep(key, own, shapes, whole)

    def _keep(self, key: BatchKey, own: Shapes, shapes: Shapes, whole: Shapes) -> Shapes:
        self._shapes[key, own] = shapes
        self._varying |= _lengthened(key, shapes, whole)
        return shapes

    def _measure(self, key: BatchKey, piece: Piece, outputs: Outputs, row: int) -> Shapes:
        inputs = [np.repeat(array[:1], self._rows, axis=0) for array in piece.inputs]
        alone = read_outputs(self._runner.start(key, inputs), self._rows)
        shapes = alone.shapes
        if alone.tree != outputs.tree or not _lie_within(shapes, outputs.shapes):
            raise self._stop_padding(piece, "the answer is not the start of the padded one")
        pairs = zip(alone.arrays, outputs.rows(0, len(outputs.arrays[0]), shapes).arrays, strict=True)
        for k, (own, batched) in enumerate(pairs):
            if not _agree(own[:1], batched[row : row + 1], batched):
                raise self._stop_padding(piece, f"output {k} has other values")
        return self._keep(key, piece.extent.shapes, shapes, outputs.shapes)

    def _stop_padding(self, piece: Piece, difference: str) -> PaddingError:
        message = (
            f"padding changes this model's answers, so only requests of equal shapes will share a batch from now on. "
            f"For rows of shape {', '.join(map(str, piece.extent.shapes))}, {difference}. "
            "Check the padding values, and that the model masks what is padded."
        )
        had_padded, self._axes.may_pad = self._axes.may_pad, False
        if had_padded:
            warnings.warn(message, stacklevel=1)
        return PaddingError(message)


def _lie_within(shapes: Shapes, whole: Shapes) -> bool:
    return list(map(len, shapes)) == list(map(len, whole)) and all(
        map(operator.le, itertools.chain(*shapes), itertools.chain(*whole))
    )


def _lengthened(key: BatchKey, shapes: Shapes, whole: Shapes) -> set[tuple[BatchKey, int, int]]:
    return {(key, k, axis) for k, own in enumerate(shapes) for axis, size in enumerate(own) if size != whole[k][axis]}


def _agree(alone: HostArray, padded: HostArray, all_rows: HostArray) -> bool:
    """The other rows give a scale to a lone number that happens to be near zero."""
    if not alone.size:
        return True
    if alone.dtype.kind not in "fc":
        return bool(np.mean(alone != padded) <= _TOLERANCE)
    is_finite = np.isfinite(alone)
    if not np.array_equal(alone[~is_finite], padded[~is_finite], equal_nan=True):
        return False
    if not is_finite.any():
        return True
    with np.errstate(all="ignore"):
        own, others = alone[is_finite].astype(np.complex128), np.abs(all_rows[np.isfinite(all_rows)])
        typical, variation = (np.median(others), others.std(dtype=np.float64)) if others.size else (0, 0)
        magnitude = max(_root_mean_square(own), float(typical))
        spread = max(float(own.std()), float(variation), _LEAST_SPREAD * magnitude)
        return _root_mean_square(own - padded[is_finite]) <= _TOLERANCE * min(spread, magnitude)


def _root_mean_square(values: HostArray) -> float:
    return float(np.linalg.norm(values) / values.size**0.5)
