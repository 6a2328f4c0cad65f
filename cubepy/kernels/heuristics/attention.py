"""Which kernel runs attention, and how it shares out the queries and the keys."""

from __future__ import annotations

from cubepy.backends.driver import Limits
from cubepy.dsl.types import F16
from cubepy.kernels.attention import decode, fragments, registers
from cubepy.kernels.attention.problem import Method, Problem
from cubepy.kernels.heuristics.occupancy import power_of_two_from, resident_units, rounded_cores
from cubepy.kernels.layout import QUAD
from cubepy.kernels.matmul.fragments import LANES, largest_fragment

FRAGMENT_SHAPES = ((4, 2), (2, 4))  # planes and fragments of keys, with the most queries first
_SMALLEST_DECODE_GROUP = 16
_FEWEST_SPLITS, _MOST_SPLITS = 8, 32


def choose(problem: Problem, cube_size: int, limits: Limits) -> Method:
    if problem.query.length <= decode.MAX_QUERIES:
        return decode_tiling(problem, cube_size, limits)
    return fragment_tiling(problem, limits) or register_tiling(problem, limits)


def decode_tiling(problem: Problem, cube_size: int, limits: Limits) -> decode.Tiling:
    """Keys are split until each core has four cubes. Causal queries see only the first few, and so are not."""
    features = max(problem.key.features, problem.value.features)
    group_size = power_of_two_from(max(_SMALLEST_DECODE_GROUP, features // QUAD))
    steps = -(-problem.key.length // (cube_size // group_size * QUAD))
    splits = power_of_two_from(min(steps, 4 * rounded_cores(limits) // problem.cubes(1), _MOST_SPLITS))
    return decode.Tiling(cube_size, group_size, 1 if problem.is_causal or splits < _FEWEST_SPLITS else splits)


def fragment_tiling(problem: Problem, limits: Limits) -> fragments.Tiling | None:
    """The largest that gives each core two cubes, or else the smallest."""
    fragment, operands = largest_fragment(limits), (problem.query, problem.key, problem.value)
    if fragment is None or limits.plane_size is None or len(set(fragment)) > 1 or problem.out.dtype is not F16:
        return None
    size, features = fragment[0], max(heads.features for heads in operands)
    if problem.query.length < size or any(heads.run != LANES or heads.features % size for heads in operands):
        return None
    options = [fragments.Tiling(size, limits.plane_size, *shape) for shape in FRAGMENT_SHAPES]
    options = [tiling for tiling in options if tiling.fits(limits, features)]
    busy = (tiling for tiling in options if problem.cubes(tiling.rows) >= 2 * rounded_cores(limits))
    return next(busy, options[-1] if options else None)


def register_tiling(problem: Problem, limits: Limits) -> registers.Tiling:
    """The smallest group that fills half a cube, and the GPU. Its units have so many registers that few run at once."""
    least = max(resident_units(limits) / 8 / problem.cubes(1), registers.UNITS / 2 / problem.query.length)
    return registers.Tiling(next((size for size in (1, 4) if size >= least), 16))
