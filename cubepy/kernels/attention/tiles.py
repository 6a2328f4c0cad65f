"""Attention with few registers, for GPUs on which a whole query and its sums would spill.

A group of units takes four queries, and each number that it keeps for them is a quad. In a step, each member scores
a few keys. The weights pass through shared memory, and each member adds up one quad of the values' features.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from cubepy.dsl.annotations import Array, Const, f32
from cubepy.dsl.function import func
from cubepy.dsl.intrinsics import CUBE_POS, UNIT_POS, local, shared, sync_cube, unroll, vector, vector_type
from cubepy.dsl.mathematics import fma, where
from cubepy.kernels.attention.problem import LOWEST, Problem, share_of_total, weight
from cubepy.kernels.layout import QUAD, unravel
from cubepy.runtime.launch.kernel import kernel

UNITS = 128
AT_ONCE = 2  # keys


@dataclass(frozen=True)
class Tiling:
    members: int  # of a group: at least the quads in a key, and those in a value

    @property
    def rows(self) -> int:
        return UNITS // self.members * QUAD

    def launch(self, problem: Problem) -> None:
        launcher = tiled_attention[problem.cubes(self.rows), UNITS]
        problem.described(launcher, f"{self.rows} queries by {UNITS} units")(problem.in_quads(), self)


@func
def scores_of(problem: Problem, queries: Array[f32], batch: int, head: int, top: int, group: int, keys: Any) -> Any:
    """For each key, those of the group's queries."""
    rows, products = tuple(problem.key.row(batch, head, k) for k in keys), local(vector_type(f32, QUAD), len(keys))
    for n in unroll(range(len(keys))):
        products[n] = vector_type(f32, QUAD)(0)
    for quad in range(problem.key.features // QUAD):
        read = tuple(tuple(problem.key.read(row + quad, 0, f32)) for row in rows)
        for lane in unroll(range(QUAD)):
            own = queries.vectors(QUAD)[(quad * QUAD + lane) * (queries.shape[1] // QUAD) + group]
            for n in unroll(range(len(keys))):
                products[n] = fma(own, read[n][lane], products[n])
    first = top + group * QUAD
    return tuple(
        vector(*tuple(problem.score(p, batch, head, first + i, k) for i, p in enumerate(tuple(products[n]))))
        for n, k in enumerate(keys)
    )


@func
def weights_of(scores: Any, references: Any) -> Any:
    return vector(*tuple(weight(*pair) for pair in zip(tuple(scores), tuple(references), strict=True)))


@func
def add_value(sums: Array[Any], value: Any, shares: Any) -> None:
    for i, share in enumerate(tuple(shares)):
        sums[i] = fma(value, share, sums[i])


@kernel(checked=False)
def tiled_attention(whole: Problem, tiling: Const[Tiling]) -> None:
    batch, head, block = unravel(CUBE_POS, (0, whole.heads, (whole.query.length - 1) // tiling.rows + 1))
    problem = whole.for_row(batch)
    query, value, size, quad_type = problem.query, problem.value, tiling.members, vector_type(f32, QUAD)
    top, step, (group, member) = block * tiling.rows, size * AT_ONCE, divmod(UNIT_POS, size)
    queries = shared(f32, (query.features, tiling.rows))
    exchanged, weights = shared(f32, UNITS * QUAD).vectors(QUAD), shared(f32, UNITS * AT_ONCE * QUAD).vectors(QUAD)
    for task in range(UNIT_POS, tiling.rows * query.features // QUAD, UNITS):
        quad, row = divmod(task, tiling.rows)
        for lane, number in enumerate(tuple(query.read(query.row(batch, head, top + row) + quad, 0, f32))):
            queries[quad * QUAD + lane, row] = number
    sync_cube()

    own_quad = min(member, value.features // QUAD - 1)
    sums, reference, total = local(quad_type, QUAD), quad_type(LOWEST), quad_type(0)
    end = problem.keys_seen(top + tiling.rows - 1)
    for first in range(0, end, step):
        keys = tuple(first + n * size + member for n in range(AT_ONCE))
        scores, peak = scores_of(problem, queries, batch, head, top, group, keys), reference
        for score in scores:
            peak = where(score > peak, score, peak)
        exchanged[UNIT_POS] = peak
        sync_cube()
        for other in range(size):
            theirs = exchanged[group * size + other]
            peak = where(theirs > peak, theirs, peak)
        shrink, reference = weights_of(reference, peak), peak
        total *= shrink
        for i, factor in enumerate(tuple(shrink)):
            sums[i] *= factor
        for n, score in enumerate(scores):
            shares = weights_of(score, peak)
            weights[group * step + n * size + member] = shares
            total += shares
        sync_cube()
        count = min(step, end - first)
        for pair in range(count // 2):
            for k in (2 * pair, 2 * pair + 1):
                read = value.read(value.row(batch, head, first + k) + own_quad, 0, f32)
                add_value(sums, read, weights[group * step + k])
        if count % 2 == 1:
            read = value.read(value.row(batch, head, end - 1) + own_quad, 0, f32)
            add_value(sums, read, weights[group * step + count - 1])

    exchanged[UNIT_POS], total = total, quad_type(0)
    sync_cube()
    for other in range(size):
        total += exchanged[group * size + other]
    for i, own_total in enumerate(tuple(total)):
        if member == 0:
            problem.keep(batch, head, top + group * QUAD + i, reference[i], own_total)
        if member == own_quad and top + group * QUAD + i < query.length:
            at = problem.result_row(batch, head, top + group * QUAD + i) // QUAD + member
            problem.out.vectors(QUAD)[at] = vector_type(problem.out.dtype, QUAD)(sums[i] * share_of_total(own_total))
