"""Which kernel multiplies a problem, and in how many parts.

The estimate's constants, and each tiling's rates, are a least-squares fit to the times of some 400 products on an
H200, where the first choice takes 6% longer than the best on average. The rates of layered tilings come from fewer,
on an H100. The same choices keep a smaller GPU busy.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from cubepy.backends.driver import Limits
from cubepy.dsl.types import F16
from cubepy.kernels.matmul import fragments, registers
from cubepy.kernels.matmul.gemv import Direct, Dots
from cubepy.kernels.matmul.operands import Axis
from cubepy.kernels.matmul.problem import Problem
from cubepy.kernels.reduce import BUSY_UNITS

FEW = 4  # rows or columns, up to which a tile would be nearly empty
_CORES = 132
_SHORTEST_PART = 16  # loads for each unit of a thin product
_PARTS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512)
_MOST_PARTIAL_SUMS = 1 << 23
_CUTS = 3  # of each tiling, for tuning to try
# The time to start adding parts, and partial sums added in each microsecond. The GPU takes 3.5 to start; the rest is
# for the host's second launch, and for a barrier that keeps other work from overlapping.
_ADDING, _ADDED = 6, 7e5


class Choice(NamedTuple):
    method: Any
    parts: int

    def __repr__(self) -> str:
        """As a profile shows it, and as tuning stores it."""
        return f"{self.method}" + f" in {self.parts} parts" * (self.parts > 1)

    def launch(self, problem: Problem) -> None:
        self.method.launch(problem._replace(method=str(self)), self.parts)


def choices(problem: Problem, limits: Limits) -> list[Choice]:
    """The likeliest to be the fastest first."""
    _, rows, columns, depth = problem.product[:4]
    if problem.a.inner is Axis.BATCH or (columns <= FEW < rows and problem.product.is_interleaved):
        return _thin(Direct(), problem.size // 4, depth)
    if rows <= FEW and problem.b.inner is Axis.DEPTH and depth >= 32:
        team = _dot_team(problem.size // rows, depth // problem.b.run)
        return _thin(Dots(team), problem.size // rows * team, depth // (team * problem.b.run))
    if rows <= FEW:
        return _thin(Direct(), problem.size // 4, depth)
    tilings: list[Any] = list(fragments.tilings(limits, problem.result_dtype)) if problem.dtype is F16 else []
    options = [
        each for tiling in tilings or registers.tilings(limits, problem.dtype) for each in _cuts(problem, tiling)
    ]
    return [choice for _, choice in sorted(options, key=lambda option: option[0])]


def _cuts(problem: Problem, tiling: Any) -> list[tuple[float, Choice]]:
    """The likeliest numbers of parts for a tiling, with their estimates."""
    most = min((problem.product.depth - 1) // tiling.depth, _MOST_PARTIAL_SUMS // problem.size)
    timed = sorted((estimate(problem, tiling, parts), parts) for parts in _PARTS if parts <= max(1, most))
    return [(time, Choice(tiling, parts)) for time, parts in timed[:_CUTS]]


def _dot_team(columns: int, loads: int) -> int:
    """A small team wastes the least on adding up, and a large one keeps the GPU busy with few columns."""
    if loads <= 32:
        return 8
    if loads <= 128 and columns * 16 >= BUSY_UNITS:
        return 16
    return 128 if loads >= 512 and columns * 128 <= 2 * BUSY_UNITS else 32


def _thin(method: Any, units: int, loads: int) -> list[Choice]:
    """Parts cost a second kernel, so they are for long sums that leave the GPU idle."""
    wanted = min(BUSY_UNITS // max(1, units), loads // _SHORTEST_PART) if loads > 2 * _SHORTEST_PART else 1
    return [Choice(method, parts) for parts in dict.fromkeys(max(1, n) for n in (wanted, wanted // 4, wanted * 2, 1))]


def estimate(problem: Problem, tiling: Any, parts: int) -> float:
    """Microseconds."""
    rates, area = tiling.rates, tiling.rows * tiling.columns
    cubes = math.ceil(parts * problem.tiles(tiling.rows, tiling.columns) / _CORES)  # on the busiest core
    steps = math.ceil(problem.product.depth / (parts * tiling.depth))
    work = cubes * area * tiling.depth / rates.products
    adding = _ADDING + parts * problem.size / _ADDED if parts > 1 else 0
    return float(steps * math.hypot(work, rates.step) + cubes * area / rates.results + adding)
