"""Attention on the ordinary arithmetic units. A group of units shares out one query's keys, and then merges."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from cubepy.dsl.annotations import Const, f32
from cubepy.dsl.function import func
from cubepy.dsl.intrinsics import CUBE_DIM, CUBE_POS, UNIT_POS, local, shared, sync_cube, unroll, vector_type
from cubepy.dsl.mathematics import fma
from cubepy.kernels.attention.problem import LOWEST, Heads, Problem, greater, share_of_total, weight
from cubepy.kernels.layout import QUAD, unravel
from cubepy.runtime.launch.kernel import kernel

UNITS = 128
AT_ONCE = 2  # keys
MERGED = 4  # quads of features that pass through shared memory at a time


@dataclass(frozen=True)
class Tiling:
    group_size: int

    def launch(self, problem: Problem) -> None:
        launcher = register_attention[problem.cubes(UNITS // self.group_size), UNITS]
        problem.described(launcher, f"groups of {self.group_size}")(problem.in_quads(), self.group_size)


@func
def features_of(heads: Heads, row: int) -> Any:
    return tuple(heads.read(row, feature, f32) for feature in range(0, heads.features, QUAD))


@func
def dot(left: Any, right: Any) -> Any:
    total = vector_type(f32, QUAD)(0)
    for a, b in zip(left, right, strict=True):
        total = fma(a, b, total)
    return sum(total)


@kernel(checked=False)
def register_attention(whole: Problem, group_size: Const[int]) -> None:
    """Neighbouring units take neighbouring queries, so they read the same key."""
    query, across = whole.query, CUBE_DIM // group_size
    batch, head, block = unravel(CUBE_POS, (0, whole.heads, (query.length - 1) // across + 1))
    problem = whole.for_row(batch)
    key, value = problem.key, problem.value
    member, own = divmod(UNIT_POS, across)
    token, quads = block * across + own, value.features // QUAD
    own_query, sums = features_of(query, query.row(batch, head, token)), local(vector_type(f32, QUAD), quads)
    reference, total = f32(LOWEST), f32(0)
    for first in range(member * AT_ONCE, problem.keys_seen(token), group_size * AT_ONCE):
        keys = tuple(first + n for n in range(AT_ONCE))
        products = tuple(dot(own_query, features_of(key, key.row(batch, head, k))) for k in keys)
        scores = tuple(problem.score(p, batch, head, token, k) for p, k in zip(products, keys, strict=True))
        peak = reference
        for score in scores:
            peak = greater(score, peak)
        if peak > reference:
            shrink, reference = weight(reference, peak), peak
            total *= shrink
            for n in unroll(range(quads)):
                sums[n] *= shrink
        for k, score in zip(keys, scores, strict=True):
            share = weight(score, reference)
            total += share
            for n, quad in enumerate(features_of(value, value.row(batch, head, k))):
                sums[n] = fma(quad, share, sums[n])
    merge(problem, sums, reference, total, batch, head, block * across, group_size)


@func
def merge(
    problem: Problem, sums: Any, reference: float, total: float, batch: int, head: int, first: int, group_size: int
) -> None:
    across, own = CUBE_DIM // group_size, UNIT_POS % (CUBE_DIM // group_size)
    statistics, exchanged = shared(f32, (2, CUBE_DIM)), shared(f32, (CUBE_DIM, (MERGED + 1) * QUAD)).vectors(QUAD)
    statistics[0, UNIT_POS], statistics[1, UNIT_POS] = reference, total
    sync_cube()
    peak, total = reference, f32(0)
    for member in range(group_size):
        peak = greater(statistics[0, member * across + own], peak)
    for member in range(group_size):
        total += statistics[1, member * across + own] * weight(statistics[0, member * across + own], peak)
    if across > UNIT_POS:
        problem.keep(batch, head, first + own, peak, total)
    factor = weight(reference, peak) * share_of_total(total)
    for start in unroll(range(0, len(sums), MERGED)):
        count = min(MERGED, len(sums) - start)
        for n in unroll(range(count)):
            exchanged[UNIT_POS * (MERGED + 1) + n] = sums[start + n] * factor
        sync_cube()
        for task in range(UNIT_POS, across * count, CUBE_DIM):
            (token, quad), result = divmod(task, count), vector_type(f32, QUAD)(0)
            for member in range(group_size):
                result += exchanged[(member * across + token) * (MERGED + 1) + quad]
            if first + token < problem.query.length:
                at = problem.result_row(batch, head, first + token) // QUAD + start + quad
                problem.out.vectors(QUAD)[at] = vector_type(problem.out.dtype, QUAD)(result)
        sync_cube()
