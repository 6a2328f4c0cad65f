"""Attention of f16 or bf16 on the matrix units.

Each plane takes a few queries. Which unit holds which element of a fragment is the driver's secret, so scores pass
through shared memory to the units that own their rows, and come back as weights. Scaling the sums takes the same
detour, so it is rare: a reference rises only when weights come out large enough to be at risk in f16.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from cubepy.backends.driver import Limits
from cubepy.dsl.annotations import Array, Const, f32, i32
from cubepy.dsl.function import func
from cubepy.dsl.intrinsics import (
    CUBE_POS,
    PLANE_POS,
    UNIT_POS,
    UNIT_POS_PLANE,
    atomic_max,
    fragment_type,
    load_fragment,
    local,
    mma,
    plane_any,
    plane_shuffle_xor,
    shared,
    store_fragment,
    sync_cube,
    unroll,
    vector_type,
)
from cubepy.kernels.attention.problem import LOWEST, Heads, Problem, greater, share_of_total, weight
from cubepy.kernels.formula import add
from cubepy.kernels.layout import QUAD, unravel
from cubepy.kernels.matmul.fragments import PADDING, stage_tile
from cubepy.kernels.matmul.shared_tiles import LANES, vector_positions
from cubepy.runtime.launch.kernel import kernel

HEAVIEST = 1024.0  # the most that a unit's weights may add up to in a step


@dataclass(frozen=True)
class Tiling:
    fragment: tuple[int, int, int]  # rows, columns and depth
    plane_size: int
    planes: int  # each takes one fragment of queries
    across: int  # fragments of keys in each step, at least
    holds_queries: bool = True  # in registers, and not in shared memory
    parts: int = 1  # of the values' features. Each has its own cubes, which compute the scores again.

    @property
    def keys(self) -> int:
        return max(self.across * self.fragment[1], self.fragment[2], self.group_size * LANES)

    @property
    def rows(self) -> int:
        return self.planes * self.fragment[0]

    @property
    def group_size(self) -> int:
        """The units that share a row."""
        return self.plane_size // self.fragment[0]

    def registers(self, problem: Problem) -> int:
        """The sums and scores, which Intel's compiler holds twice, the queries, and the next keys and values."""
        key, value = problem.key.features, problem.value.features // self.parts
        held = (2 * (value + self.keys) + self.holds_queries * key // 2) // self.group_size
        return held + self.keys * (key + value) // (2 * self.planes * self.plane_size)

    def fits(self, limits: Limits, features: int) -> bool:
        lines = max(2 * self.keys, self.rows) if self.holds_queries else 2 * self.keys + self.rows
        halves = lines * (features + PADDING)
        size = 2 * halves + 2 * self.rows * (self.keys + PADDING) + 4 * self.rows * (self.keys + QUAD) + 4
        is_shared_out = self.group_size > 0 and self.keys % (self.group_size * LANES) == 0
        return is_shared_out and size <= limits.max_shared_bytes and self.planes * self.plane_size <= limits.max_units

    def launch(self, problem: Problem) -> None:
        launcher = fragment_attention[problem.cubes(self.rows) * self.parts, self.planes * self.plane_size]
        detail = f"{self.rows} queries by {self.planes} planes" + f", {self.parts} parts" * (self.parts > 1)
        part = problem.value._replace(features=problem.value.features // self.parts)
        problem.described(launcher, detail)(problem._replace(value=part), self)


@func
def fetch_tokens(heads: Heads, batch: int, head: int, first: int, count: int, start: int = 0) -> Any:
    places, half = vector_positions(count, heads.features, LANES), heads.data.dtype
    return tuple(heads.read(heads.row(batch, head, first + line), start + along, half) for line, along in places)


@func
def own_row(tiling: Tiling) -> tuple[int, int]:
    """This unit's query within the cube, and its place in that query's group."""
    member, row = divmod(UNIT_POS_PLANE, tiling.fragment[0])
    return PLANE_POS * tiling.fragment[0] + row, member


@func
def over_group(value: float, combine: Any, tiling: Tiling) -> Any:
    for level in unroll(range(4)):
        if 1 << level < tiling.group_size:
            value = combine(value, plane_shuffle_xor(value, tiling.fragment[0] << level))
    return value


@func
def place_of(array: Array[Any], column: int, tiling: Tiling) -> tuple[int, int]:
    """The offset and stride of a plane's fragment."""
    pitch = array.shape[1]
    return PLANE_POS * pitch * tiling.fragment[0] + column, pitch


@func
def pass_sums(sums: Array[Any], scores: Array[Any], use: Any, details: Any, comes_back: bool, tiling: Tiling) -> None:
    """`use(place, feature, *details)` for each quad of this unit's sums, which is at that place among the scores."""
    (m, size, _), (row, member) = tiling.fragment, own_row(tiling)
    for start in unroll(range(0, len(sums), tiling.keys // size)):
        count = min(tiling.keys // size, len(sums) - start)
        for j in unroll(range(count)):
            store_fragment(sums[start + j], scores, *place_of(scores, j * size, tiling))
        sync_cube()
        for quad in range(member, count * size // QUAD, tiling.group_size):
            use(scores.vectors(QUAD), row * (scores.shape[1] // QUAD) + quad, start * size + quad * QUAD, *details)
        sync_cube()
        if comes_back:
            for j in unroll(range(count)):
                kind = fragment_type("sum", f32, m, size)
                sums[start + j] = load_fragment(kind, scores, *place_of(scores, j * size, tiling))
            sync_cube()


@func
def _scale(quads: Array[Any], place: int, feature: int, factor: float) -> None:
    quads[place] *= factor


@func
def _store(
    quads: Array[Any], place: int, feature: int, factor: float, out: Array[Any], first: int, is_real: bool
) -> None:
    if is_real:
        out.vectors(QUAD)[(first + feature) // QUAD] = vector_type(out.dtype, QUAD)(quads[place] * factor)


@func
def add_values(sums: Array[Any], weights: Array[Any], staged: Array[Any], start: int, tiling: Tiling) -> None:
    (m, n, depth), pitch = tiling.fragment, len(sums) * tiling.fragment[1] + PADDING
    a_type, b_type = fragment_type("a", staged.dtype, m, depth), fragment_type("b", staged.dtype, depth, n)
    for k in unroll(range(0, tiling.keys, depth)):
        shares = load_fragment(a_type, weights, *place_of(weights, k, tiling))
        for j in unroll(range(len(sums))):
            sums[j] = mma(shares, load_fragment(b_type, staged, start + k * pitch + j * n, pitch), sums[j])


@kernel(checked=False)
def fragment_attention(whole: Problem, tiling: Const[Tiling]) -> None:
    query, key = whole.query, whole.key  # keys are fetched ahead, even from an empty cache, and hidden by their scores
    (m, size, depth), keys, blocks = tiling.fragment, tiling.keys, (query.length - 1) // tiling.rows + 1
    half = whole.out.dtype
    a_type, b_type = fragment_type("a", half, m, depth), fragment_type("b", half, depth, size)
    sum_type = fragment_type("sum", f32, m, size)
    cube, part = divmod(CUBE_POS, tiling.parts) if tiling.parts > 1 else (CUBE_POS, 0)
    batch, head, block = unravel(cube, (0, whole.heads, blocks))
    problem = whole.for_row(batch)
    value = problem.value
    top, (row, member) = (blocks - 1 - block) * tiling.rows, own_row(tiling)  # the longest causal rows start first
    key_pitch, values_start = key.features + PADDING, keys * (key.features + PADDING)
    values_end = values_start + keys * (value.features + PADDING)
    queries_start = 0 if tiling.holds_queries else values_end
    staged = shared(half, max(values_end, queries_start + tiling.rows * key_pitch))
    scores, weights = shared(f32, (tiling.rows, keys + QUAD)), shared(half, (tiling.rows, keys + PADDING))
    last_rise = shared(i32, 1)
    if UNIT_POS == 0:
        last_rise[0] = -1

    queries = fetch_tokens(query, batch, head, top, tiling.rows)
    next_keys = fetch_tokens(key, batch, head, 0, keys)
    stage_tile(staged, queries_start, (tiling.rows, query.features), queries)
    sync_cube()
    own_start, held_features = queries_start + PLANE_POS * m * key_pitch, key.features * tiling.holds_queries
    held = tuple(load_fragment(a_type, staged, own_start + k, key_pitch) for k in range(0, held_features, depth))
    sync_cube()

    sums, reference, total = local(sum_type, value.features // size), f32(LOWEST), f32(0)
    own = keys // tiling.group_size  # of the keys in a step
    own_weights = row * ((keys + PADDING) // LANES) + member * (own // LANES)
    stage_tile(staged, 0, (keys, key.features), next_keys)
    zeros, turns = vector_type(half, LANES)(0), len(vector_positions(keys, value.features, LANES))
    stage_tile(staged, values_start, (keys, value.features), (zeros,) * turns)
    for n in unroll(range(own // LANES)):
        weights.vectors(LANES)[own_weights + n] = zeros
    sync_cube()
    # A step adds the values of the step before, so that there is work to do while its own are fetched.
    for first in range(0, problem.keys_seen(top + tiling.rows - 1), keys):
        next_keys = fetch_tokens(key, batch, head, first + keys, keys)
        values = fetch_tokens(value, batch, head, first, keys, part * value.features)
        add_values(sums, weights, staged, values_start, tiling)
        for j in unroll(range(keys // size)):
            products = local(sum_type, 1)
            for k, own_query in enumerate(held):
                key_fragment = load_fragment(b_type, staged, j * size * key_pitch + k * depth, key_pitch, True)
                products[0] = mma(own_query, key_fragment, products[0])
            if not tiling.holds_queries:
                for at in range(0, key.features, depth):
                    key_fragment = load_fragment(b_type, staged, j * size * key_pitch + at, key_pitch, True)
                    products[0] = mma(
                        load_fragment(a_type, staged, own_start + at, key_pitch), key_fragment, products[0]
                    )
            store_fragment(products[0], scores, *place_of(scores, j * size, tiling))
        sync_cube()

        stage_tile(staged, 0, (keys, key.features), next_keys)
        stage_tile(staged, values_start, (keys, value.features), values)
        start = row * ((keys + QUAD) // QUAD) + member * (own // QUAD)
        raw = tuple(product for n in range(own // QUAD) for product in scores.vectors(QUAD)[start + n])
        if len(problem.masks) > 0 or first + keys > problem.keys_seen(top):
            found = tuple(problem.score(p, batch, head, top + row, first + member * own + n) for n, p in enumerate(raw))
        else:
            found = tuple(product * problem.scale for product in raw)
        shares, shrink = tuple(weight(score, reference) for score in found), f32(1)
        if plane_any(sum(shares) > HEAVIEST):
            peak = reference
            for score in found:
                peak = greater(score, peak)
            peak = over_group(peak, greater, tiling)
            if first > 0:
                atomic_max(last_rise, 0, first)
            shrink, reference = weight(reference, peak), peak
            shares = tuple(weight(score, reference) for score in found)
        total = total * shrink + sum(shares)
        for n in unroll(range(own // LANES)):
            weights.vectors(LANES)[own_weights + n] = vector_type(half, LANES)(*shares[n * LANES : (n + 1) * LANES])
        sync_cube()
        if last_rise[0] == first:
            pass_sums(sums, scores, _scale, (shrink,), True, tiling)

    add_values(sums, weights, staged, values_start, tiling)
    total = over_group(total, add, tiling)
    if member == 0 and part == 0:
        problem.keep(batch, head, top + row, reference, total)
    factor = share_of_total(total)
    first_result = problem.result_row(batch, head, top + row) * tiling.parts + part * value.features
    pass_sums(sums, scores, _store, (factor, problem.out, first_result, top + row < query.length), False, tiling)
