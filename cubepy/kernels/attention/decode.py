"""Decode attention, for a few queries. Its time is that of one unit's instructions, so each unit is given few.

A cube takes one query. Its units form groups, with a quad of features for each unit, and a few keys at a time for each
group. Where that would leave the GPU idle, the keys are split among cubes, and a second kernel merges their sums.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, cast

from cubepy.dsl.annotations import Array, Const, f32
from cubepy.dsl.function import func
from cubepy.dsl.intrinsics import CUBE_DIM, CUBE_POS, UNIT_POS, index, shared, sync_cube, vector, vector_type
from cubepy.dsl.mathematics import fma
from cubepy.dsl.types import F32
from cubepy.kernels.attention.problem import LOWEST, Heads, Problem, greater, share_of_total, weight
from cubepy.kernels.formula import Reduction, summing
from cubepy.kernels.group_reduction import fold
from cubepy.kernels.layout import QUAD, unravel
from cubepy.runtime.arrays import Dense
from cubepy.runtime.launch.kernel import kernel

MAX_QUERIES = 4
GREATEST, SUM = Reduction(greater, LOWEST, F32), summing(F32)


@dataclass(frozen=True)
class Tiling:
    units: int
    group_size: int
    splits: int

    def launch(self, problem: Problem) -> None:
        problem, splits, stream = problem.in_quads(), self.splits, cast(Dense, problem.out).stream
        tasks, quads = problem.cubes(1), problem.value.features // QUAD
        partial = (Dense.empty(stream, F32, (tasks * splits * (quads + 1) * QUAD,)),) if splits > 1 else ()
        launcher = problem.described(decode_attention[tasks * splits, self.units], f"{splits} splits")
        launcher(problem, partial, splits, self.group_size)
        if partial:
            merge_attention.forall(tasks * quads)(problem._replace(masks=(), lasts=()), *partial, splits)


@func
def own_quad(heads: Heads, batch: int, head: int, token: int, quad: int) -> Any:
    """A unit past the last quad repeats it."""
    return heads.read(heads.row(batch, head, token), min(quad * QUAD, heads.features - QUAD), heads.data.dtype)


@func
def numbers_at(array: Array[f32], first_quad: int, count: int) -> Any:
    if count < QUAD:
        return tuple(array[first_quad * QUAD + n] for n in range(count))
    return tuple(number for n in range(count // QUAD) for number in array.vectors(QUAD)[first_quad + n])


@func
def store_result(problem: Problem, task: int, quad: int, sums: Any, reference: float, total: float) -> None:
    batch, head, token = unravel(task, (0, problem.heads, problem.query.length))
    at = problem.result_row(batch, head, token) // QUAD + quad
    problem.out.vectors(QUAD)[at] = vector_type(problem.out.dtype, QUAD)(sums * share_of_total(total))
    if quad == 0:
        problem.keep(batch, head, token, reference, total)


@func
def group_sums(whole: Problem, task: int, split: int, splits: int, group_size: int) -> Any:
    """This group's reference and total, and this unit's quad of its weighted values."""
    batch, head, token = unravel(task, (0, whole.heads, whole.query.length))
    problem = whole.for_row(batch)
    step, (group, quad) = CUBE_DIM // group_size * QUAD, divmod(UNIT_POS, group_size)
    quad_type = vector_type(f32, QUAD)
    pitch = group_size + QUAD  # so that the units which add up neighbouring keys use different banks
    products, scores = shared(f32, step * pitch), shared(f32, step)
    own_query = quad_type(own_quad(problem.query, batch, head, token, quad))
    reference, total, sums = f32(LOWEST), f32(0), quad_type(0)
    for first in range(split * step, problem.keys_seen(token), splits * step):
        tokens = tuple(first + group * QUAD + turn for turn in range(QUAD))
        keys = tuple(own_quad(problem.key, batch, head, each, quad) for each in tokens)
        # With a condition, these loads are not put off until after the barriers.
        end, nothing = problem.value.length, vector_type(problem.value.data.dtype, QUAD)(0)
        values = tuple(own_quad(problem.value, batch, head, k, quad) if k < end else nothing for k in tokens)
        for turn, key in enumerate(keys):
            own_product = fold(tuple(own_query * quad_type(key)), SUM) if quad * QUAD < problem.key.features else f32(0)
            products[(group * QUAD + turn) * pitch + quad] = own_product
        sync_cube()
        if step > UNIT_POS:
            product = fold(numbers_at(products, UNIT_POS * (pitch // QUAD), group_size), SUM)
            scores[UNIT_POS] = problem.score(product, batch, head, token, first + UNIT_POS)
        sync_cube()
        own = numbers_at(scores, group, QUAD)
        peak = greater(fold(own, GREATEST), reference)
        shrink, reference = weight(reference, peak), peak
        total, sums = total * shrink, sums * shrink
        for score, value in zip(own, values, strict=True):
            total, sums = total + weight(score, peak), fma(quad_type(value), weight(score, peak), sums)
    return reference, total, sums


@kernel(checked=False)
def decode_attention(
    problem: Problem, partial: tuple[Array[f32], ...], splits: Const[int], group_size: Const[int]
) -> None:
    """Each of several splits leaves in `partial` its quads of sums, and then one with its reference and total."""
    groups, quads = CUBE_DIM // group_size, problem.value.features // QUAD
    (task, split), (group, quad) = divmod(CUBE_POS, splits), divmod(UNIT_POS, group_size)
    reference, total, sums = group_sums(problem, task, split, splits, group_size)
    references, totals, exchanged = shared(f32, groups), shared(f32, groups), shared(f32, CUBE_DIM * QUAD).vectors(QUAD)
    if quad == 0:
        references[group] = reference
    sync_cube()
    peak = fold(numbers_at(references, 0, groups), GREATEST)
    exchanged[UNIT_POS] = sums * weight(reference, peak)
    if quad == 0:
        totals[group] = total * weight(reference, peak)
    sync_cube()
    if quads > UNIT_POS:
        total = fold(numbers_at(totals, 0, groups), SUM)
        parts = tuple(exchanged[other * group_size + quad] for other in range(groups))
        sums = vector(*tuple(fold(tuple(part[lane] for part in parts), SUM) for lane in range(QUAD)))
        if splits == 1:
            store_result(problem, task, quad, sums, peak, total)
        else:
            partial[0].vectors(QUAD)[CUBE_POS * (quads + 1) + quad] = sums
            if quad == 0:
                partial[0].vectors(QUAD)[CUBE_POS * (quads + 1) + quads] = vector(peak, total, f32(0), f32(0))


@kernel(checked=False)
def merge_attention(problem: Problem, partial: Array[f32], splits: Const[int]) -> None:
    quads = problem.value.features // QUAD
    task, quad = divmod(index(), quads)
    starts = tuple((task * splits + split) * (quads + 1) for split in range(splits))
    ends = tuple(partial.vectors(QUAD)[start + quads] for start in starts)
    peak = fold(tuple(end[0] for end in ends), GREATEST)
    total, sums = f32(0), vector_type(f32, QUAD)(0)
    for start, end in zip(starts, ends, strict=True):
        share = weight(end[0], peak)
        total, sums = fma(end[1], share, total), fma(partial.vectors(QUAD)[start + quad], share, sums)
    store_result(problem, task, quad, sums, peak, total)
