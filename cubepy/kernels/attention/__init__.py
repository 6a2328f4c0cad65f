"""`softmax(query @ key.mT * scale + mask) @ value` as in FlashAttention, without storing the scores.

Keys come a few at a time. Each query keeps a reference score, the total of its weights relative to that, and its
weighted sum of values; the last two are scaled down when the reference has to rise.
"""

from __future__ import annotations

import math
from typing import Any

from cubepy.backends.driver import Limits
from cubepy.kernels.attention import decode as decode
from cubepy.kernels.attention.problem import Method, Problem, describe, has_tokens_first
from cubepy.kernels.heuristics import attention as heuristics
from cubepy.kernels.heuristics.occupancy import limits_of, usual_cube_size
from cubepy.kernels.layout import Arrangement, View
from cubepy.runtime.arrays import Dense
from cubepy.runtime.sizes.ranges import by_range
from cubepy.runtime.sizes.symbols import lowest
from cubepy.runtime.tuning import bucket, choose

MAX_FEATURES = 128  # beyond which a query's sums do not fit in registers
_SHORT = 16  # tokens, below which variable lengths share a kernel
_TOKENS_FIRST = (0, 2, 1, 3)


def arrange(*given: Any) -> Arrangement:
    """Features must lie in whole, aligned vectors."""
    *layouts, _ = given
    aligned = [layout.longest_run(3) > 1 for layout in layouts[:3]]
    orders = [None if is_aligned else (0, 1, 2, 3) for is_aligned in aligned] + [None] * len(layouts[3:])
    # A query that is not aligned arrives as a dense copy.
    return Arrangement(tuple(orders), _TOKENS_FIRST if aligned[0] and has_tokens_first(layouts[0]) else None)


def attend(query: View, key: View, value: View, *rest: Any) -> Dense:
    """Each is `(batch, heads, length, features)`. Then come the others that `describe` takes, and the `Scoring`."""
    size = math.prod(query.layout.shape[:3]) * value.layout.shape[3]
    out = Dense.empty(query.data.stream, query.data.dtype, (size,))
    problem = describe(out, query, key, value, rest[:-1], rest[-1])
    features, extras = (problem.key.features, problem.value.features), (len(problem.masks), len(problem.lasts))

    def choose_at(_: int, is_decoding: bool, typical: Problem) -> Method | None:
        sizes = typical.batch * typical.heads, typical.query.length, typical.key.length
        if is_decoding and sizes[1] > decode.MAX_QUERIES:  # only the number of keys is typical
            return heuristics.decode_tiling(typical, usual_cube_size(out), limits_of(out))
        key_of_kind = out.dtype.name, *map(bucket, sizes), features, problem.is_causal, extras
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
