"""`softmax(query @ key.mT * scale + mask) @ value` as in FlashAttention, without storing the scores.

Keys come a few at a time. Each query keeps a reference score, the total of its weights relative to that, and its
weighted sum of values; the last two are scaled down when the reference has to rise.
"""

from __future__ import annotations

import math
from typing import Any

from cubepy.backends.driver import Limits
from cubepy.dsl.types import F32
from cubepy.kernels.attention import decode, forward
from cubepy.kernels.attention.gradients import operand_orders
from cubepy.kernels.attention.problem import Method, Problem, describe, order_like
from cubepy.kernels.heuristics import attention as heuristics
from cubepy.kernels.heuristics.occupancy import limits_of, usual_cube_size
from cubepy.kernels.layout import Arrangement, View
from cubepy.runtime.arrays import Dense
from cubepy.runtime.sizes.ranges import by_range
from cubepy.runtime.sizes.symbols import lowest
from cubepy.runtime.tuning import bucket, choose, dtype_key

MAX_FEATURES = 256
_SHORT = 16  # tokens, below which variable lengths share a kernel


def arrange(*given: Any) -> Arrangement:
    return Arrangement((*operand_orders(given[:3]), *[None] * len(given[3:-1])), order_like(given[0]))


def arrange_with_statistics(*given: Any) -> Arrangement:
    inputs, result, _ = arrange(*given)
    return Arrangement(inputs, None, (result, None))


def attend(query: View, key: View, value: View, *rest: Any) -> Dense:
    """Each is `(batch, heads, length, features)`. Then come the others that `describe` takes, and the `Scoring`."""
    return _attend((), query, key, value, *rest)


def attend_with_statistics(query: View, *rest: Any) -> tuple[Dense, Dense]:
    statistics = Dense.empty(query.data.stream, F32, (2 * math.prod(query.layout.shape[:3]),))
    return _attend((statistics,), query, *rest), statistics


def _attend(statistics: tuple[Any, ...], query: View, key: View, value: View, *rest: Any) -> Dense:
    size = math.prod(query.layout.shape[:3]) * value.layout.shape[3]
    out = Dense.empty(query.data.stream, query.data.dtype, (size,))
    problem = describe(out, query, key, value, rest[:-1], rest[-1])._replace(statistics=statistics)
    features, extras = (problem.key.features, problem.value.features), (len(problem.masks), len(problem.lasts))

    def choose_at(_: int, is_decoding: bool, typical: Problem) -> Method | None:
        sizes = typical.batch * typical.heads, typical.query.length, typical.key.length
        if heuristics.needs_tiles(typical, is_decoding) or (not is_decoding and heuristics.suits_tiles(typical)):
            return forward.Tiling(heuristics.blocks(typical, features[1], is_backward=False))
        if is_decoding and sizes[1] > decode.MAX_QUERIES:  # only the number of keys is typical
            return heuristics.decode_tiling(typical, usual_cube_size(out), limits_of(out))
        key_of_kind = dtype_key(out.dtype, limits_of(out)), *map(bucket, sizes), features, problem.is_causal, extras
        flops, units = 2 * math.prod(sizes) * sum(features), usual_cube_size(out)

        def ranked(limits: Limits) -> list[Method]:
            return [heuristics.choose(typical, units, limits)]

        return choose(out.stream.queue, "attention", key_of_kind, flops, ranked, _trial, typical)

    heads, few = problem.batch * problem.heads, decode.MAX_QUERIES
    for _, is_decoding in by_range(problem.query.length, few, lambda top: top <= few):
        rows = heads * (problem.key.length if is_decoding else problem.query.length)
        for _, method in by_range(rows, _SHORT * max(1, lowest(heads)), choose_at, is_decoding, problem):
            if method:
                method.launch(problem)
    return out


def _trial(method: Method, problem: Problem) -> None:
    method.launch(problem)
