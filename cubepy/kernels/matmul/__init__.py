"""Matmuls of any shape, batched and transposed: on the matrix units where they apply."""

from __future__ import annotations

import math
from typing import Any

from cubepy.backends.driver import Limits
from cubepy.dsl.types import ScalarType
from cubepy.kernels.formula import Recipe, writing
from cubepy.kernels.heuristics import matmul as heuristics
from cubepy.kernels.layout import Layout, Shape, View, merge_axes
from cubepy.kernels.matmul import fused_gemv
from cubepy.kernels.matmul.operands import Operand, as_operand
from cubepy.kernels.matmul.packing import PackedRows
from cubepy.kernels.matmul.problem import Problem, Sizes
from cubepy.runtime.arrays import Dense
from cubepy.runtime.sizes.ranges import by_range
from cubepy.runtime.sizes.symbols import highest, maximum, varies
from cubepy.runtime.tuning import bucket, choose, dtype_key


def multiply(shape: Shape, a: Operand, b: Operand, dtype: ScalarType, epilogue: Recipe, is_interleaved: bool) -> None:
    """The shape is the batches, rows, columns and depth."""
    batches, rows, columns, depth = shape
    sizes = Sizes(batches, rows, columns, depth, maximum(1, depth), is_interleaved and highest(batches) > 1)
    problem, queue = Problem(sizes, a, b, dtype, epilogue), epilogue.outs[0].stream.queue
    if not problem.size:
        return
    kinds, result = (
        [(type(operand).__name__, operand.inner.value, operand.run) for operand in (a, b)],
        problem.result_dtype,
    )
    is_by_rows = varies(rows)
    larger: list[heuristics.Choice] = []

    def choose_at(top: int, sizes: Sizes, a: Operand, b: Operand) -> heuristics.Choice | None:
        typical, shape = problem._replace(sizes=sizes, a=a, b=b), sizes[:4]
        key = dtype_key(dtype, queue.limits) + f" to {result}" * (result is not dtype), *map(bucket, shape), *kinds
        most = top if is_by_rows else rows
        within = heuristics.Range(most, most * highest(batches * columns), larger[-1].method if larger else None)

        def ranked(limits: Limits) -> list[heuristics.Choice]:
            return heuristics.choices(typical, limits, within)

        out = Dense(queue, None, result, (typical.size,))
        found = choose(queue, "matmul", key, 2 * math.prod(shape), ranked, _trial, sizes, a, b, dtype, out)
        larger.extend([found] if found else [])
        return found

    for size, choice in by_range(rows if is_by_rows else batches * columns * depth, 1, choose_at, sizes, a, b):
        if choice:
            choice.launch(problem._replace(sizes=sizes._replace(rows=size)) if is_by_rows else problem)


def _trial(choice: heuristics.Choice, sizes: Sizes, a: Operand, b: Operand, dtype: ScalarType, out: Dense) -> None:
    choice.launch(Problem(sizes, a, b, dtype, writing(out)))


def matmul(a: View | fused_gemv.FusedRow, b: Any, epilogue: Recipe) -> None:
    """`(..., M, K) @ (..., K, N)`, for one batch shape. The epilogue is given the result, in `a`'s dtype or f32."""
    if isinstance(a, fused_gemv.FusedRow):
        fused_gemv.multiply(a, b, epilogue)
        return
    *batch, _, depth = a.layout.shape
    views = [a] if isinstance(b, PackedRows) else [a, View(b.data, b.layout.permuted((*range(len(batch)), -1, -2)))]
    batches = merge_axes([Layout(tuple(batch), view.layout.strides[:-2], view.layout.offset) for view in views])
    left, *others = (
        as_operand(View(data, Layout(merged.shape + shape[-2:], merged.strides + strides[-2:], offset)))
        for (data, (shape, strides, offset)), merged in zip(views, batches, strict=True)
    )
    right: Operand = b.second_operand() if isinstance(b, PackedRows) else others[0]
    first, second = (right, left) if right.outer == 1 else (left, right)  # one column lies as one row does
    multiply((math.prod(batch), first.outer, second.outer, depth), first, second, a.data.dtype, epilogue, False)


def weight_rows(layout: Layout) -> Layout | None:
    """The second operand as a row for each column of the result."""
    return layout.permuted((1, 0)) if len(layout.shape) == 2 else None
