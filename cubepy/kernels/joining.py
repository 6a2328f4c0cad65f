"""Joins arrays along an axis, with one strided copy for each."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from cubepy.dsl.annotations import Array, Const, i32
from cubepy.dsl.intrinsics import index
from cubepy.kernels.layout import Layout, View, locate, merge_axes
from cubepy.runtime.arrays import Dense
from cubepy.runtime.launch.kernel import kernel

Placement = tuple[tuple[i32, ...], i32]  # strides and an offset


@kernel(checked=False)
def copy_part(
    out: Array[Any], part: Array[Any], shape: tuple[i32, ...], to: Placement, at: Placement, lanes: Const[int]
) -> None:
    target, source = locate(index() * lanes, shape, *to), locate(index() * lanes, shape, *at)
    out.vectors(lanes)[target // lanes] = part.vectors(lanes)[source // lanes]


def concat(parts: Sequence[View]) -> Dense:
    """Along the middle one of three axes."""
    blocks, _, columns = parts[0].layout.shape
    length = sum(part.layout.shape[1] for part in parts)
    out, start = Dense.empty(parts[0].data.stream, parts[0].data.dtype, (blocks * length * columns,)), 0
    for data, layout in parts:
        to, at = merge_axes([Layout(layout.shape, (length * columns, columns, 1), start * columns), layout])
        lanes = min(to.longest_run(-1), at.longest_run(-1))
        if size := math.prod(layout.shape):
            copy_part.forall(size // lanes)(
                out, data, at.shape, (to.strides, to.offset), (at.strides, at.offset), lanes
            )
        start += layout.shape[1]
    return out
