"""Attention in the tile language. It is the general form: any number of features, and dropout."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from cubepy.dsl.annotations import Const, f32
from cubepy.dsl.mathematics import where
from cubepy.dsl.tile_intrinsics import arange, as_strided, copyto, matmul, vectorized
from cubepy.kernels.attention.blocks import Block, Blocks, own_block
from cubepy.kernels.attention.problem import LOWEST, Problem, greater, share_of_total, weight
from cubepy.runtime.launch.kernel import kernel


@dataclass(frozen=True)
class Tiling:
    blocks: Blocks

    def launch(self, problem: Problem) -> None:
        grid = self.blocks.grid(problem, problem.heads, problem.query.length, problem.value.features)
        problem.described(block_attention.tiles(*grid), str(self.blocks))(problem, self.blocks)


@kernel(checked=False)
def block_attention(whole: Problem, blocks: Const[Blocks]) -> None:
    batch, head, number, part = own_block(whole)
    problem, rows, step = whole.for_row(batch), blocks.rows, blocks.step
    query, key, value = problem.query, problem.key, problem.value
    top = ((query.length - 1) // rows - number) * rows  # the longest causal rows start first
    queries = query.tile(batch, head, top, rows)
    reference: Any = f32(LOWEST)
    total: Any = f32(0)
    sums: Any = f32(0)
    for first in range(0, problem.keys_seen(top + rows - 1), step):
        block = Block(batch, head, top, first)
        scores = block.scores(problem, matmul(queries, key.tile(batch, head, first, step).T, dtype=f32))
        peak = vectorized(greater, scores.max(axis=1, keepdims=True), reference)
        weights, shrink = weight(scores, peak), weight(reference, peak)
        reference, total = peak, total * shrink + weights.sum(axis=1, keepdims=True)
        (kept,) = block.dropped(problem, (weights,))
        values = value.part(batch, head, first, step, part, blocks.width)
        sums = sums * shrink + matmul(kept.astype(values.dtype), values, dtype=f32)
    share = share_of_total(total)
    copyto(problem.result().part(batch, head, top, rows, part, blocks.width), sums * problem.made_up(share))
    for statistics in problem.statistics:
        if part == 0:
            start, shape = (batch * problem.heads + head) * 2 * query.length + top, (queries.shape[0], 2)
            copyto(as_strided(statistics, start, shape, (1, query.length)), where(arange(2) == 0, reference, share))
