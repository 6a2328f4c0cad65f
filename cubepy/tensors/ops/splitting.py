"""Weights larger than a binding. They are kept as parts, which matmuls and look-ups read one by one."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from cubepy.kernels import joining
from cubepy.kernels.layout import Layout, View
from cubepy.runtime.arrays import Dense
from cubepy.tensors.autodiff.backward import Vertex
from cubepy.tensors.graph import Node, Stacking
from cubepy.tensors.ops import arithmetic, views
from cubepy.tensors.tensor import Tensor, apply


class Split(NamedTuple):
    parts: list[Tensor]
    axis: int

    @property
    def spans(self) -> list[tuple[int, int]]:
        return list(itertools.pairwise(itertools.accumulate((x.shape[self.axis] for x in self.parts), initial=0)))


def _launch(*parts: View) -> Dense:
    return joining.concat([View(data, Layout.broadcast(layout, (1, *layout.shape))) for data, layout in parts])


STACK = Stacking(
    "stack_rows",
    result=lambda *parts: ((sum(part.shape[0] for part in parts), parts[0].shape[1]), parts[0].dtype),
    numpy=lambda *parts: np.concatenate(parts),
    gradient=lambda grad, y, *parts: tuple(grad[start:stop] for start, stop in Split(list(parts), 0).spans),
    launch=_launch,
)


def stacked(parts: Sequence[Tensor]) -> Tensor:
    """The matrix with the rows of all of them. Other ops than matmuls and look-ups have to store it."""
    return apply(STACK, [each for part in parts for each in _row_parts(part)])


def _row_parts(x: Tensor) -> list[Tensor]:
    split = parts_of(x)
    return split.parts if split and split.axis == 0 else [x]


def parts_of(x: Tensor) -> Split | None:
    """If it is a stacked matrix, which may have been transposed or converted."""
    return _split(x._node, x._vertex) if x._node.primitive is not None else None


def _split(node: Node, vertex: Vertex | None) -> Split | None:
    primitive, sources, settings = node.primitive, node.sources, node.settings
    if len(node.shape) != 2 or not sources or (vertex is not None and vertex.primitive is not primitive):
        return None
    parents = (None,) * len(sources) if vertex is None else vertex.parents
    if primitive is STACK:
        return Split(list(map(Tensor._of, sources, parents)), 0)
    if primitive not in (views.PERMUTE, views.RESHAPE, arithmetic.CAST) or not (
        split := _split(sources[0], parents[0])
    ):
        return None
    if primitive is views.RESHAPE:
        return split if node.shape == sources[0].shape else None
    axis = settings[0].index(split.axis) if primitive is views.PERMUTE else split.axis
    return Split([apply(primitive, [part], *settings) for part in split.parts], axis)


def row_cuts(matrices: Sequence[Tensor]) -> list[int]:
    """The rows at which a part of any of them starts or ends."""
    return sorted({cut for x in matrices for span in Split(_row_parts(x), 0).spans for cut in span})


def rows_of(x: Tensor, start: int, stop: int) -> Tensor:
    """`x[start:stop]`, which reads only the parts that hold those rows."""
    split = Split(_row_parts(x), 0)
    within = zip(split.parts, split.spans, strict=True)
    taken = [
        part[max(0, start - first) : stop - first] for part, (first, end) in within if start < end and first < stop
    ]
    return stacked(taken) if len(taken) > 1 else taken[0] if taken else x[start:stop]
