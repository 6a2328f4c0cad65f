"""`softmax(query @ key.mT * scale + mask) @ value` in kernels that never store the scores.

Keys come a few at a time. Each query keeps a reference score, the total of its weights relative to that, and its
weighted sum of values; the last two are scaled down when the reference has to rise.
"""

from __future__ import annotations

from typing import Any

from cubepy.kernels.attention import decode, fragments, registers
from cubepy.kernels.attention.problem import Scoring, describe, has_tokens_first
from cubepy.kernels.layout import Arrangement, View
from cubepy.runtime.arrays import Dense

MAX_FEATURES = 128  # beyond which a query's sums do not fit in registers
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
    scoring: Scoring = rest[-1]
    problem = describe(query, key, value, rest[:-1], scoring)
    if problem.query.length <= decode.MAX_QUERIES:
        decode.launch(problem)
    elif (tiling := fragments.tiling_for(problem, query.data.stream.queue.driver.limits)) is None:
        registers.launch(problem)
    else:
        fragments.launch(problem, tiling)
    out: Any = problem.out
    return out  # type: ignore[no-any-return]
