"""Kernels that write a part of a flat array in place, and touch nothing else of it."""

from __future__ import annotations

import math
from typing import Any

from cubepy.dsl.annotations import Array, i32
from cubepy.dsl.intrinsics import index
from cubepy.kernels.formula import Fused, Recipe, evaluate
from cubepy.kernels.layout import Layout, Shape, locate, merge_axes, unravel
from cubepy.runtime.arrays import Dense
from cubepy.runtime.launch.kernel import Kernel, Launcher, kernel
from cubepy.runtime.profiling.metadata import described


def _for_each(function: Kernel, count: int, out: Dense) -> Launcher:
    return described(function.forall(count), bytes=2 * count * out.dtype.size)


@kernel(checked=False)
def place(
    out: Array[Any], values: Fused, shape: tuple[i32, ...], strides: tuple[i32, ...], offsets: tuple[i32, i32]
) -> None:
    ((value,),) = evaluate(values, index(), ())
    out[locate(index(), shape, strides, sum(offsets))] = out.dtype(value)


def overwrite(out: Dense, values: Recipe, region: Layout, offset: Any) -> None:
    (merged,) = merge_axes([region])
    _for_each(place, math.prod(region.shape), out)(
        out, values.bind(1), merged.shape, merged.strides, (merged.offset, offset)
    )


@kernel(checked=False)
def scatter_rows(out: Array[Any], operands: Fused, count: i32, length: i32, columns: i32) -> None:
    (position,), (value,) = evaluate(operands, index(), ())
    block, _, column = unravel(index(), (0, count, columns))
    if position >= 0:
        out[(block * length + position) * columns + column] = out.dtype(value)


def scatter(out: Dense, operands: Recipe, shape: Shape, length: int, _: Any) -> None:
    """Along the last axis but one. The operands have that shape: positions, no two alike, and values."""
    _for_each(scatter_rows, math.prod(shape), out)(out, operands.bind(1), shape[-2], length, shape[-1])
