"""Attention for a few queries, as in decoding, whose time is that of one unit's instructions. So each has few.

A cube takes one query. Its units form *crews*, with a quad of features for each unit, and a few keys at a time for each
crew. Where that would leave the GPU idle, the keys are cut into *parts*, which a second kernel merges.
"""

from __future__ import annotations

from typing import Any

from cubepy.dsl.annotations import Array, Const, f32
from cubepy.dsl.function import func
from cubepy.dsl.intrinsics import CUBE_DIM, CUBE_POS, UNIT_POS, index, shared, sync_cube, vector, vector_type
from cubepy.dsl.mathematics import fma, where
from cubepy.dsl.types import F32
from cubepy.kernels.attention.problem import LOWEST, Heads, Problem, greater, share_of_total, weight
from cubepy.kernels.formula import Reduction
from cubepy.kernels.group_reduction import fold, power_of_two_from
from cubepy.kernels.layout import QUAD, unravel
from cubepy.kernels.matmul.problem import summing
from cubepy.runtime.arrays import Dense
from cubepy.runtime.launch.kernel import kernel

MAX_QUERIES = 4
GREATEST, SUM = Reduction(greater, LOWEST, F32), summing(F32)
_SMALLEST_CREW = 16
_FEWEST_PARTS, _MOST_PARTS = 8, 32
_ENOUGH_CUBES = 512


@func
def own_quad(heads: Heads, batch: int, head: int, token: int, quad: int) -> Any:
    """A unit past the last quad repeats it."""
    return heads.read(heads.row(batch, head, token), min(quad * QUAD, heads.features - QUAD), f32)


@func
def keys_and_values(problem: Problem, batch: int, head: int, tokens: Any, quad: int) -> Any:
    keys = tuple(own_quad(problem.key, batch, head, token, quad) for token in tokens)
    values = tuple(own_quad(problem.value, batch, head, token, quad) for token in tokens)
    for patch in problem.patches:
        key, value = own_quad(patch.key, batch, head, 0, quad), own_quad(patch.value, batch, head, 0, quad)
        flags = tuple(patch.flags.at(batch, head, min(token, problem.key.length - 1), 0) for token in tokens)
        keys = tuple(where(flag, key, old) for flag, old in zip(flags, keys, strict=True))
        values = tuple(where(flag, value, old) for flag, old in zip(flags, values, strict=True))
    return keys, values


@func
def numbers_at(array: Array[f32], first_quad: int, count: int) -> Any:
    return tuple(number for n in range(count // QUAD) for number in array.vectors(QUAD)[first_quad + n])


@func
def store_result(problem: Problem, task: int, quad: int, sums: Any, total: float) -> None:
    at = problem.result_row(*unravel(task, (0, problem.heads, problem.query.length))) // QUAD + quad
    problem.out.vectors(QUAD)[at] = vector_type(problem.out.dtype, QUAD)(sums * share_of_total(total))


@func
def crew_sums(problem: Problem, task: int, part: int, parts: int, width: int) -> Any:
    """This crew's reference and total, and this unit's quad of its weighted values."""
    batch, head, token = unravel(task, (0, problem.heads, problem.query.length))
    step, (crew, quad) = CUBE_DIM // width * QUAD, divmod(UNIT_POS, width)
    pitch = width + QUAD  # so that the units which add up neighbouring keys use different banks
    products, scores = shared(f32, step * pitch), shared(f32, step)
    asked = own_quad(problem.query, batch, head, token, quad)
    reference, total, sums = f32(LOWEST), f32(0), vector_type(f32, QUAD)(0)
    for first in range(part * step, problem.keys_seen(token), parts * step):
        tokens = tuple(first + crew * QUAD + turn for turn in range(QUAD))
        keys, values = keys_and_values(problem, batch, head, tokens, quad)
        for turn, key in enumerate(keys):
            products[(crew * QUAD + turn) * pitch + quad] = (
                sum(asked * key) if quad * QUAD < problem.key.features else 0
            )
        sync_cube()
        if step > UNIT_POS:
            product = fold(numbers_at(products, UNIT_POS * (pitch // QUAD), width), SUM)
            scores[UNIT_POS] = problem.score(product, batch, head, token, first + UNIT_POS)
        sync_cube()
        own = numbers_at(scores, crew, QUAD)
        peak = greater(fold(own, GREATEST), reference)
        shrink, reference = weight(reference, peak), peak
        total, sums = total * shrink, sums * shrink
        for key_token, score, value in zip(tokens, own, values, strict=True):
            if key_token < problem.key.length:
                total, sums = total + weight(score, peak), fma(value, weight(score, peak), sums)
    return reference, total, sums


@kernel(checked=False)
def few_query_attention(
    problem: Problem, partial: tuple[Array[f32], ...], parts: Const[int], width: Const[int]
) -> None:
    """If there are parts, each leaves in `partial` its quads of sums, and then one with its reference and total."""
    crews, quads = CUBE_DIM // width, problem.value.features // QUAD
    (task, part), (crew, quad) = divmod(CUBE_POS, parts), divmod(UNIT_POS, width)
    reference, total, sums = crew_sums(problem, task, part, parts, width)
    references, totals, passing = shared(f32, crews), shared(f32, crews), shared(f32, CUBE_DIM * QUAD).vectors(QUAD)
    if quad == 0:
        references[crew] = reference
    sync_cube()
    peak = fold(numbers_at(references, 0, crews), GREATEST)
    passing[UNIT_POS] = sums * weight(reference, peak)
    if quad == 0:
        totals[crew] = total * weight(reference, peak)
    sync_cube()
    if quads > UNIT_POS:
        total = fold(numbers_at(totals, 0, crews), SUM)
        sums = fold(tuple(passing[other * width + quad] for other in range(crews)), SUM)
        if parts == 1:
            store_result(problem, task, quad, sums, total)
        else:
            partial[0].vectors(QUAD)[CUBE_POS * (quads + 1) + quad] = sums
            if quad == 0:
                partial[0].vectors(QUAD)[CUBE_POS * (quads + 1) + quads] = vector(peak, total, f32(0), f32(0))


@kernel(checked=False)
def merge_attention(problem: Problem, partial: Array[f32], parts: Const[int]) -> None:
    quads = problem.value.features // QUAD
    task, quad = divmod(index(), quads)
    starts = tuple((task * parts + part) * (quads + 1) for part in range(parts))
    ends = tuple(partial.vectors(QUAD)[start + quads] for start in starts)
    peak = fold(tuple(end[0] for end in ends), GREATEST)
    total, sums = f32(0), vector_type(f32, QUAD)(0)
    for start, end in zip(starts, ends, strict=True):
        share = weight(end[0], peak)
        total, sums = fma(end[1], share, total), fma(partial.vectors(QUAD)[start + quad], share, sums)
    store_result(problem, task, quad, sums, total)


def _parts(problem: Problem, tasks: int, step: int) -> int:
    """A power of two. Causal queries see only the first few keys."""
    parts = power_of_two_from(min(-(-problem.key.length // step), _ENOUGH_CUBES // tasks, _MOST_PARTS))
    return 1 if problem.is_causal or parts < _FEWEST_PARTS else parts


def launch(problem: Problem) -> None:
    out: Any = problem.out
    problem, units = problem.in_quads(), out.stream.queue.driver.target.forall_units
    tasks, quads = problem.batch * problem.heads * problem.query.length, problem.value.features // QUAD
    width = power_of_two_from(max(_SMALLEST_CREW, quads, problem.key.features // QUAD))
    parts = _parts(problem, tasks, units // width * QUAD)
    partial = (Dense.empty(out.stream, F32, (tasks * parts * (quads + 1) * QUAD,)),) if parts > 1 else ()
    problem.described(few_query_attention[tasks * parts, units])(problem, partial, parts, width)
    if partial:
        merge_attention.forall(tasks * quads)(problem._replace(masks=(), patches=()), *partial, parts)
