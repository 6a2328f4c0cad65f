"""Which kernel runs attention, and how it shares out the queries and the keys."""

from __future__ import annotations

from typing import cast

from cubepy.backends.driver import Limits, largest_fragment
from cubepy.kernels.attention import decode, fragments, registers, tiles
from cubepy.kernels.attention.blocks import Blocks
from cubepy.kernels.attention.problem import Method, Problem
from cubepy.kernels.heuristics.occupancy import (
    has_registers,
    is_timed,
    limits_of,
    power_of_two_from,
    resident_units,
    rounded_cores,
)
from cubepy.kernels.layout import QUAD
from cubepy.kernels.matmul.shared_tiles import LANES
from cubepy.runtime.arrays import Dense
from cubepy.runtime.launch.tiles import machine_of

FEW_QUERIES = 16  # which would leave most of a tile idle, and whose scores take about the memory of the keys
FRAGMENT_SHAPES = ((4, 2), (2, 4))  # planes and fragments of keys, with the most queries first
_LEAN_SHAPE, _MOST_PARTS = (8, 1), 4  # where registers are too few for those
_TILED_GROUPS = (8, 16, 32)
_SMALLEST_DECODE_GROUP = 16
_FEWEST_SPLITS, _MOST_SPLITS = 8, 32
_ROWS, _WIDEST, _FEWEST_SUMS = 64, 128, 2048  # of the results of a cube, in tiles
_MANY_KEYS = 256
_MOST_HELD = 128  # features, beyond which a query's sums do not fit in a unit's registers


def needs_tiles(problem: Problem, is_decoding: bool) -> bool:
    """The other kernels have no dropout, and hold a few whole quads of features."""
    sizes = problem.key.features, problem.value.features
    return bool(problem.dropouts) or any(size % QUAD or (size > _MOST_HELD and not is_decoding) for size in sizes)


def suits_tiles(problem: Problem) -> bool:
    """They keep scores in the matrix units' registers. Only NVIDIA's were timed, and short rows gain nothing."""
    is_long = problem.query.length >= _ROWS and problem.key.length >= _MANY_KEYS
    return is_long and limits_of(cast(Dense, problem.out)).hardware.vendor == "NVIDIA" and _on_matrix_units(problem)


def _most_sums(problem: Problem) -> int:
    """That a cube of a tile kernel holds beside its scores, with no spills in the vendor rig."""
    registers = machine_of(cast(Dense, problem.out).stream.queue).registers
    return _FEWEST_SUMS * (4 if registers > 128 else 2 if registers > 64 else 1)


def joins_gradients(problem: Problem) -> bool:
    """Whether one kernel gives those of the keys and the values, which saves one product in five."""
    return 2 * _ROWS * power_of_two_from(problem.key.features) <= _most_sums(problem)


def _on_matrix_units(problem: Problem) -> bool:
    return problem.out.dtype in machine_of(cast(Dense, problem.out).stream.queue).fragments


def blocks(problem: Problem, features: int, is_backward: bool = True) -> Blocks:
    """For a tile kernel with results of that many features."""
    most = _most_sums(problem)
    parts = -(-features // min(_WIDEST, 2 * most // _ROWS))
    width = features if parts == 1 else -(-features // (16 * parts)) * 16
    side = _ROWS if most > _FEWEST_SUMS else _ROWS // 2
    rows = min(side, most // power_of_two_from(width))
    depth = max(problem.key.features, problem.value.features)
    if not _on_matrix_units(problem):
        return Blocks(rows, side, width)
    if most == _FEWEST_SUMS:  # as for a software driver, which takes most of a minute to compile more fragments
        return Blocks(16, 16, width)
    # A short step lets twice as many cubes share a core, unless the sums alone take too many registers for that.
    return Blocks(rows, 64 if not is_backward and depth * _ROWS == most else 32, width)


def choose(problem: Problem, cube_size: int, limits: Limits) -> Method:
    if problem.query.length <= decode.MAX_QUERIES:
        return decode_tiling(problem, cube_size, limits)
    return fragment_tiling(problem, limits) or (register_tiling if is_timed(limits) else shared_tiling)(problem, limits)


def decode_tiling(problem: Problem, cube_size: int, limits: Limits) -> decode.Tiling:
    """Keys are split until each core has four cubes. Causal queries see only the first few, and so are not.

    A cache is split alike whatever its capacity, once that is worth splitting, since a split with no keys costs little.
    """
    features = max(problem.key.features, problem.value.features)
    group_size = power_of_two_from(max(_SMALLEST_DECODE_GROUP, features // QUAD))
    steps = -(-problem.key.length // (cube_size // group_size * QUAD))
    if problem.lasts and steps > _FEWEST_SPLITS // 2:
        steps = _MOST_SPLITS
    queries = max(1, problem.cubes(1))  # a range of variable sizes may be judged by an empty problem
    splits = power_of_two_from(min(steps, 4 * rounded_cores(limits) // queries, _MOST_SPLITS))
    sees_few = problem.is_causal and not problem.lasts
    return decode.Tiling(cube_size, group_size, 1 if sees_few or splits < _FEWEST_SPLITS else splits)


def fragment_tiling(problem: Problem, limits: Limits) -> fragments.Tiling | None:
    """The largest that gives each core two cubes, or else the smallest."""
    fragment, operands = largest_fragment(limits, problem.out.dtype), (problem.query, problem.key, problem.value)
    if fragment is None or limits.plane_size is None or not limits.hardware.has_matrix_units:
        return None
    size, features = max(fragment), max(heads.features for heads in operands)
    is_aligned = all(heads.run == LANES and heads.features % size == 0 for heads in operands)
    if problem.query.length < fragment[0] or not is_aligned:
        return None
    usual = [fragments.Tiling(fragment, limits.plane_size, *shape) for shape in FRAGMENT_SHAPES]
    lean = [
        fragments.Tiling(fragment, limits.plane_size, *_LEAN_SHAPE, holds_queries, parts)
        for parts in range(1, _MOST_PARTS + 1)
        for holds_queries in (True, False)
        if problem.value.features % (parts * size) == 0 and not is_timed(limits)
    ]
    fitting = [t for t in usual + lean if t.fits(limits, features) and has_registers(limits, t.registers(problem))]
    options = [tiling for tiling in fitting if tiling in usual] or fitting[:1]
    busy = (tiling for tiling in options if problem.cubes(tiling.rows) >= 2 * rounded_cores(limits))
    return next(busy, options[-1] if options else None)


def register_tiling(problem: Problem, limits: Limits) -> registers.Tiling:
    """The smallest group that fills half a cube, and the GPU. Its units have so many registers that few run at once."""
    least = max(resident_units(limits) / 8 / max(1, problem.cubes(1)), registers.UNITS / 2 / problem.query.length)
    return registers.Tiling(next((size for size in (1, 4) if size >= least), 16))


def shared_tiling(problem: Problem, limits: Limits) -> tiles.Tiling:
    """The one with the most queries that gives each core a cube, or else the one with the fewest."""
    features = max(problem.key.features, problem.value.features)
    options = [tiles.Tiling(size) for size in _TILED_GROUPS if size * QUAD >= features]
    return next((tiling for tiling in options if problem.cubes(tiling.rows) >= rounded_cores(limits)), options[-1])
