"""Matrix products of any shape, batched and transposed: on the matrix units where they apply."""

from __future__ import annotations

import math
from typing import Any

from cubepy.dsl.types import ScalarType
from cubepy.kernels.formula import Recipe, writing
from cubepy.kernels.heuristics.matmul import Choice, choices
from cubepy.kernels.layout import Layout, View, merge_axes
from cubepy.kernels.matmul import fused_gemv
from cubepy.kernels.matmul.operands import factor
from cubepy.kernels.matmul.packing import PackedRows
from cubepy.kernels.matmul.problem import Problem, Product, pose
from cubepy.runtime.arrays import Dense
from cubepy.runtime.queue import Queue
from cubepy.runtime.tuning import bucket, choose


def multiply(problem: Problem) -> None:
    if not problem.size:
        return
    product, a, b, dtype = problem[:4]
    queue = problem.after.outs[0].stream.queue
    kinds = [(type(operand).__name__, operand.inner.value, operand.run) for operand in (a, b)]
    result = problem.result_dtype
    key = dtype.name if result is dtype else f"{dtype} to {result}", *map(bucket, product[:4]), *kinds
    options = choices(problem, queue.driver.limits)
    choose(queue, "product", key, options, _trial, queue, product, a, b, dtype, result).launch(problem)


def _trial(
    choice: Choice, queue: Queue, product: Product, a: Any, b: Any, dtype: ScalarType, result: ScalarType
) -> Dense:
    out = Dense.empty(queue, result, (math.prod(product[:3]),))
    choice.launch(Problem(product, a, b, dtype, writing(out)))
    return out


def matmul(a: View | fused_gemv.MadeRow, b: View | PackedRows, after: Recipe) -> None:
    """`(..., M, K) @ (..., K, N)`, for one batch shape. `after` is given the result, in `a`'s dtype or f32."""
    if isinstance(a, fused_gemv.MadeRow):
        fused_gemv.multiply(a, b, after)
        return
    *batch, _, depth = a.layout.shape
    views = [a] if isinstance(b, PackedRows) else [a, View(b.data, b.layout.permuted((*range(len(batch)), -1, -2)))]
    batches = merge_axes([Layout(tuple(batch), view.layout.strides[:-2], view.layout.offset) for view in views])
    left, *others = (
        factor(View(data, Layout(merged.shape + shape[-2:], merged.strides + strides[-2:], offset)))
        for (data, (shape, strides, offset)), merged in zip(views, batches, strict=True)
    )
    right = b.operand(groups=1) if isinstance(b, PackedRows) else others[0]
    first, second = (right, left) if right.outer == 1 else (left, right)  # one column lies as one row does
    multiply(pose((math.prod(batch), first.outer, second.outer, depth), first, second, a.data.dtype, after, False))


def weight_rows(layout: Layout) -> Layout | None:
    """The second operand as a row for each column of the result."""
    return layout.permuted((1, 0)) if len(layout.shape) == 2 else None
