"""Where the best kernel changes with a size, a plan has a launch for each range of it, of which one runs."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from cubepy.runtime.sizes.algebra import Evaluator
from cubepy.runtime.sizes.dims import Dim
from cubepy.runtime.sizes.symbols import Symbols, highest, lowest, maximum, minimum, planning, substituted, terms_of

C = TypeVar("C")

_STEPS = 48  # of sample sizes, from the dims' lowest to their highest


def by_range(size: int, first: int, choose: Callable[..., C], *problem: Any) -> Iterator[tuple[int, C]]:
    """Yields `size` and a choice for each range. What the loop launches runs only while the size is in that range.

    `choose(top, *problem)` must suit all sizes up to `top`. It sees the problem with plain numbers, at sizes that are
    typical of the range, and the highest range first. The lowest ends at `first`. Neighbours with equal choices merge.
    """
    if (symbols := planning.get()) is None:
        yield size, choose(size, *problem)
        return
    terms, outer = terms_of(size), symbols.condition
    ranges: list[tuple[int, int, C]] = []
    samples = [(evaluate(terms), evaluate) for evaluate in _samples(symbols)]
    for low, top in reversed(list(_ranges(size, first, symbols.range_growth))):
        _, evaluate = min(reversed(samples), key=lambda sample: (sample[0] < low, abs(sample[0] - top)))
        choice = choose(top, *substituted(problem, evaluate))
        ranges.append((low, ranges.pop()[1] if ranges and ranges[-1][2] == choice else top, choice))
    try:
        for low, top, choice in reversed(ranges):
            is_above, is_below = symbols.less(terms_of(low - 1), terms), symbols.less(terms, terms_of(top + 1))
            symbols.condition = outer * symbols.size(is_above) * symbols.size(is_below)
            yield minimum(maximum(size, low), top), choice  # the same where it counts, and with the range's bounds
    finally:
        symbols.condition = outer


def _ranges(size: int, top: int, growth: int) -> Iterator[tuple[int, int]]:
    low, high = lowest(size), highest(size)
    while low <= high:
        if top >= low:
            yield low, min(top, high)
            low = top + 1
        top *= 4 if top < 16 else growth


def spread_over(dim: Dim) -> list[int]:
    """Its sizes from the lowest to the highest, in equal ratios."""
    step = dim.multiple_of
    first, last = max(step, dim.sizes[0]), max(step, dim.sizes[-1])
    return [min(dim.sizes[-1], round(first * (last / first) ** (k / _STEPS) / step) * step) for k in range(_STEPS + 1)]


def _samples(symbols: Symbols) -> list[Evaluator]:
    """Sizes at which the plan holds, since tuning may run its kernels at them."""
    if not symbols.samples:
        points = dict.fromkeys([symbols.traced, *zip(*map(spread_over, symbols.dims), strict=True)])
        symbols.samples = list(map(symbols.evaluator, points))
    return [evaluate for evaluate in symbols.samples if all(map(evaluate, symbols.guards))]
