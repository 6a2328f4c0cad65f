"""Attention's gradients in the tile language. Each kernel computes the weights again, a block at a time.

With weights `P`, the scores' gradient is `P * (grad @ value.T - mean)`, where a query's `mean` is the sum of its
`grad * result`. A cube owns the rows that it adds up, so there are no atomics, and every run gives the same bits.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from cubepy.dsl.annotations import Array, Const, f32, i32
from cubepy.dsl.function import func
from cubepy.dsl.intrinsics import index
from cubepy.dsl.tile_intrinsics import as_strided, copyto, matmul
from cubepy.kernels.attention.blocks import Block, Blocks, own_block
from cubepy.kernels.attention.problem import Heads, Problem, weight
from cubepy.runtime.launch.kernel import kernel


class Upstream(NamedTuple):
    grad: Heads  # the result's
    rows: Array[f32]  # `(batch, heads, 3, queries)`: the forward pass's two statistics, and the mean

    @func
    def of_queries(self, problem: Problem, batch: int, head: int, top: int, count: int) -> Any:
        length = problem.query.length
        start, shape = (batch * problem.heads + head) * 3 * length + top, (min(length - top, count),)
        return tuple(as_strided(self.rows, start + n * length, shape, (1,)) for n in range(3))


@func
def through_softmax(problem: Problem, block: Block, products: Any, of_weights: Any, numbers: Any) -> Any:
    """The weights that dropout kept, and the scores' gradient."""
    reference, share, mean = numbers if block.is_transposed else tuple(each[:, None] for each in numbers)
    weights = weight(block.scores(problem, products), reference) * share
    kept, of_kept = block.dropped(problem, (weights, of_weights))
    return kept, weights * (problem.made_up(of_kept) - mean)


@func
def of_scores(problem: Problem, block: Block, queries: Any, grads: Any, numbers: Any, count: int) -> Any:
    place = block.batch, block.head, block.first, count
    products = matmul(queries, problem.key.tile(*place).T, dtype=f32)
    of_weights = matmul(grads, problem.value.tile(*place).T, dtype=f32)
    return through_softmax(problem, block, products, of_weights, numbers)[1]


@kernel(checked=False)
def query_gradient(problem: Problem, upstream: Upstream, out: Heads, blocks: Const[Blocks]) -> None:
    batch, head, number, part = own_block(problem)
    top = ((problem.query.length - 1) // blocks.rows - number) * blocks.rows  # the longest causal rows start first
    own = batch, head, top, blocks.rows
    queries, grads, numbers = problem.query.tile(*own), upstream.grad.tile(*own), upstream.of_queries(problem, *own)
    sums: Any = f32(0)
    for first in range(0, problem.keys_seen(top + blocks.rows - 1), blocks.step):
        found = of_scores(problem, Block(batch, head, top, first), queries, grads, numbers, blocks.step)
        keys = problem.key.part(batch, head, first, blocks.step, part, blocks.width)
        sums = sums + matmul(found.astype(keys.dtype), keys, dtype=f32)
    copyto(out.part(*own, part, blocks.width), sums * problem.scale)


@kernel(checked=False)
def key_value_gradients(
    problem: Problem, upstream: Upstream, key_out: Heads | None, value_out: Heads | None, blocks: Const[Blocks]
) -> None:
    """Either or both. A cube goes through the query's heads that share its own, from the first query that sees it."""
    batch, own_head, number, part = own_block(problem)
    group = value_out.group if key_out is None else key_out.group  # type: ignore[union-attr]
    first, step = number * blocks.rows, blocks.step
    own = batch, own_head * group, first, blocks.rows
    key_sums: Any = f32(0)
    value_sums: Any = f32(0)
    for head in range(own_head * group, own_head * group + group):
        shared = batch, head, first, blocks.rows
        keys, values = problem.key.tile(*shared), problem.value.tile(*shared)
        for top in range(first if problem.is_causal else 0, problem.query.length, step):
            place = batch, head, top, step
            products = matmul(keys, problem.query.tile(*place).T, dtype=f32)
            of_weights = matmul(values, upstream.grad.tile(*place).T, dtype=f32)
            block, numbers = Block(batch, head, top, first, True), upstream.of_queries(problem, *place)
            kept, found = through_softmax(problem, block, products, of_weights, numbers)
            if value_out is not None:
                grads = upstream.grad.part(*place, part, blocks.width)
                value_sums = value_sums + matmul(kept.astype(grads.dtype), grads, dtype=f32)
            if key_out is not None:
                queries = problem.query.part(*place, part, blocks.width)
                key_sums = key_sums + matmul(found.astype(queries.dtype), queries, dtype=f32)
    if value_out is not None:
        copyto(value_out.part(*own, part, blocks.width), problem.made_up(value_sums))
    if key_out is not None:
        copyto(key_out.part(*own, part, blocks.width), key_sums * problem.scale)


@kernel(checked=False)
def mask_gradient(
    problem: Problem, upstream: Upstream, repeats: tuple[i32, i32], is_one_row: Const[bool], blocks: Const[Blocks]
) -> None:
    """Into `problem.out`. A cube adds up its block over the batch, the heads and the queries that share it."""
    own_batch, own_head, down, across = index()
    queries, keys, rows = problem.query.length, problem.key.length, blocks.rows
    start, first = down * rows, across * blocks.step
    sums: Any = f32(0)
    for batch in range(own_batch, own_batch + repeats[0]):
        for head in range(own_head, own_head + repeats[1]):
            for top in range(start, queries if is_one_row else start + 1, rows):
                if first < problem.keys_seen(top + rows - 1):
                    own = batch, head, top, rows
                    given = problem.query.tile(*own), upstream.grad.tile(*own), upstream.of_queries(problem, *own)
                    found = of_scores(problem, Block(batch, head, top, first), *given, blocks.step)
                    sums = sums + (found.sum(axis=0, keepdims=True) if is_one_row else found)
    own_rows = 1 if is_one_row else queries
    corner = ((own_batch * (problem.heads // max(repeats[1], 1)) + own_head) * own_rows + start) * keys + first
    shape = 1 if is_one_row else min(queries - start, rows), min(keys - first, blocks.step)
    copyto(as_strided(problem.out, corner, shape, (keys, 1)), sums)
