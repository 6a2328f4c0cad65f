"""Attention of f16 on the matrix units.

Each plane takes a few queries. Which unit holds which element of a fragment is the driver's secret, so scores pass
through shared memory to the units that own their rows, and come back as weights. Scaling the sums takes the same
detour, so it is rare: a reference rises only when weights come out large enough to be at risk in f16.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from cubepy.backends.driver import Limits
from cubepy.dsl.annotations import Array, Const, f16, f32, i32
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
from cubepy.kernels.matmul.fragments import LANES, PADDING, stage_tile
from cubepy.kernels.matmul.shared_tiles import vector_positions
from cubepy.runtime.launch.kernel import kernel

HEAVIEST = 1024.0  # the most that a unit's weights may add up to in a step


@dataclass(frozen=True)
class Tiling:
    fragment: int  # rows, columns and depth
    plane_size: int
    planes: int  # each takes one fragment of queries
    across: int  # fragments of keys in each step, at least

    @property
    def keys(self) -> int:
        return max(self.across * self.fragment, self.group_size * LANES)

    @property
    def rows(self) -> int:
        return self.planes * self.fragment

    @property
    def group_size(self) -> int:
        """The units that share a row."""
        return self.plane_size // self.fragment

    def fits(self, limits: Limits, features: int) -> bool:
        halves = max(2 * self.keys, self.rows) * (features + PADDING)
        size = 2 * halves + 2 * self.rows * (self.keys + PADDING) + 4 * self.rows * (self.keys + QUAD) + 4
        is_shared_out = self.group_size > 0 and self.keys % (self.group_size * LANES) == 0
        return is_shared_out and size <= limits.max_shared_bytes and self.planes * self.plane_size <= limits.max_units

    def launch(self, problem: Problem) -> None:
        launcher = fragment_attention[problem.cubes(self.rows), self.planes * self.plane_size]
        problem.described(launcher, f"{self.rows} queries by {self.planes} planes")(problem, self)


@func
def fetch_tokens(heads: Heads, batch: int, head: int, first: int, count: int) -> Any:
    places = vector_positions(count, heads.features, LANES)
    return tuple(heads.read(heads.row(batch, head, first + line), along, f16) for line, along in places)


@func
def own_row(tiling: Tiling) -> tuple[int, int]:
    """This unit's query within the cube, and its place in that query's group."""
    member, row = divmod(UNIT_POS_PLANE, tiling.fragment)
    return PLANE_POS * tiling.fragment + row, member


@func
def over_group(value: float, combine: Any, tiling: Tiling) -> Any:
    for level in unroll(range(4)):
        if 1 << level < tiling.group_size:
            value = combine(value, plane_shuffle_xor(value, tiling.fragment << level))
    return value


@func
def place_of(array: Array[Any], j: int, tiling: Tiling) -> tuple[int, int]:
    """The offset and stride of a plane's fragment."""
    pitch = array.shape[1]
    return (PLANE_POS * pitch + j) * tiling.fragment, pitch


@func
def pass_sums(sums: Array[Any], scores: Array[Any], use: Any, details: Any, comes_back: bool, tiling: Tiling) -> None:
    """`use(place, feature, *details)` for each quad of this unit's sums, which is at that place among the scores."""
    size, (row, member) = tiling.fragment, own_row(tiling)
    for start in unroll(range(0, len(sums), tiling.keys // size)):
        count = min(tiling.keys // size, len(sums) - start)
        for j in unroll(range(count)):
            store_fragment(sums[start + j], scores, *place_of(scores, j, tiling))
        sync_cube()
        for quad in range(member, count * size // QUAD, tiling.group_size):
            use(scores.vectors(QUAD), row * (scores.shape[1] // QUAD) + quad, start * size + quad * QUAD, *details)
        sync_cube()
        if comes_back:
            for j in unroll(range(count)):
                kind = fragment_type("sum", f32, size, size)
                sums[start + j] = load_fragment(kind, scores, *place_of(scores, j, tiling))
            sync_cube()


@func
def _scale(quads: Array[Any], place: int, feature: int, factor: float) -> None:
    quads[place] *= factor


@func
def _store(
    quads: Array[Any], place: int, feature: int, factor: float, out: Array[Any], first: int, is_real: bool
) -> None:
    if is_real:
        out.vectors(QUAD)[(first + feature) // QUAD] = vector_type(f16, QUAD)(quads[place] * factor)


@func
def add_values(sums: Array[Any], weights: Array[Any], staged: Array[Any], start: int, tiling: Tiling) -> None:
    size, pitch = tiling.fragment, len(sums) * tiling.fragment + PADDING
    a_type, b_type = fragment_type("a", f16, size, size), fragment_type("b", f16, size, size)
    for k in unroll(range(tiling.keys // size)):
        shares = load_fragment(a_type, weights, *place_of(weights, k, tiling))
        for j in unroll(range(len(sums))):
            sums[j] = mma(shares, load_fragment(b_type, staged, start + (k * pitch + j) * size, pitch), sums[j])


@kernel(checked=False)
def fragment_attention(problem: Problem, tiling: Const[Tiling]) -> None:
    query, key, value = problem.query, problem.key, problem.value
    size, keys, blocks = tiling.fragment, tiling.keys, (query.length - 1) // tiling.rows + 1
    a_type, b_type = fragment_type("a", f16, size, size), fragment_type("b", f16, size, size)
    sum_type = fragment_type("sum", f32, size, size)
    batch, head, block = unravel(CUBE_POS, (0, problem.heads, blocks))
    top, (row, member) = (blocks - 1 - block) * tiling.rows, own_row(tiling)  # the longest causal rows start first
    key_pitch, values_start = key.features + PADDING, keys * (key.features + PADDING)
    staged = shared(f16, max(values_start + keys * (value.features + PADDING), tiling.rows * key_pitch))
    scores, weights = shared(f32, (tiling.rows, keys + QUAD)), shared(f16, (tiling.rows, keys + PADDING))
    last_rise = shared(i32, 1)
    if UNIT_POS == 0:
        last_rise[0] = -1

    queries = fetch_tokens(query, batch, head, top, tiling.rows)
    next_keys = fetch_tokens(key, batch, head, 0, keys)
    stage_tile(staged, 0, (tiling.rows, query.features), queries)
    sync_cube()
    own_query = tuple(
        load_fragment(a_type, staged, PLANE_POS * size * key_pitch + k, key_pitch) for k in range(0, key.features, size)
    )
    sync_cube()

    sums, reference, total = local(sum_type, value.features // size), f32(LOWEST), f32(0)
    own = keys // tiling.group_size  # of the keys in a step
    own_weights = row * ((keys + PADDING) // LANES) + member * (own // LANES)
    stage_tile(staged, 0, (keys, key.features), next_keys)
    zeros, turns = vector_type(f16, LANES)(0), len(vector_positions(keys, value.features, LANES))
    stage_tile(staged, values_start, (keys, value.features), (zeros,) * turns)
    for n in unroll(range(own // LANES)):
        weights.vectors(LANES)[own_weights + n] = zeros
    sync_cube()
    # A step adds the values of the step before, so that there is work to do while its own are fetched.
    for first in range(0, problem.keys_seen(top + tiling.rows - 1), keys):
        next_keys = fetch_tokens(key, batch, head, first + keys, keys)
        values = fetch_tokens(value, batch, head, first, keys)
        add_values(sums, weights, staged, values_start, tiling)
        for j in unroll(range(keys // size)):
            products = local(sum_type, 1)
            for k in unroll(range(len(own_query))):
                key_fragment = load_fragment(b_type, staged, j * size * key_pitch + k * size, key_pitch, True)
                products[0] = mma(own_query[k], key_fragment, products[0])
            store_fragment(products[0], scores, *place_of(scores, j, tiling))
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
            weights.vectors(LANES)[own_weights + n] = vector_type(f16, LANES)(*shares[n * LANES : (n + 1) * LANES])
        sync_cube()
        if last_rise[0] == first:
            pass_sums(sums, scores, _scale, (shrink,), True, tiling)

    add_values(sums, weights, staged, values_start, tiling)
    factor, first_result = share_of_total(over_group(total, add, tiling)), problem.result_row(batch, head, top + row)
    pass_sums(sums, scores, _store, (factor, problem.out, first_result, top + row < query.length), False, tiling)
