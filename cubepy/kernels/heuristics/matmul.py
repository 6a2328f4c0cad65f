"""Which kernel runs a matmul or a convolution, in which tiles, and with how many splits of K.

The estimate's constants, and each tiling's rates, are a least-squares fit to the times of some 400 matmuls on an
H200, where the first choice takes 6% longer than the best on average. The rates of sliced-K tilings come from fewer,
on an H100.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from cubepy.backends.driver import Hardware, Limits, fragments_of, largest_fragment
from cubepy.dsl.types import F16, F32, ScalarType
from cubepy.kernels.heuristics import gemv
from cubepy.kernels.heuristics.occupancy import has_registers, is_timed
from cubepy.kernels.matmul import fragments, registers
from cubepy.kernels.matmul.gemv import DirectGemv, GroupGemv
from cubepy.kernels.matmul.operands import Axis, Matrices
from cubepy.kernels.matmul.packed_gemv import has_whole_blocks
from cubepy.kernels.matmul.packing import Packed
from cubepy.kernels.matmul.problem import Method, Problem, Tiling


class Rates(NamedTuple):
    """What a tiling achieves on one core."""

    multiply_adds: float  # in a microsecond
    step: float  # the microseconds that one step along K takes at least, since it waits for memory
    results: float  # stored in a microsecond


REGISTER_TILINGS = {
    registers.Tiling(16, 32, 64, unit_rows=4, unit_columns=4, slices=4): Rates(7.8e4, 0.35, 1100),
    registers.Tiling(32, 32, 32, unit_rows=4, unit_columns=4, slices=2): Rates(1.1e5, 0.3, 2000),
    registers.Tiling(128, 128, 16, unit_rows=8, unit_columns=8): Rates(1.7e5, 0.65, 7700),
    registers.Tiling(128, 64, 16, unit_rows=8, unit_columns=8): Rates(1.9e5, 0.65, 6900),
    registers.Tiling(64, 64, 16, unit_rows=8, unit_columns=8): Rates(1.68e5, 0.89, 7800),
    registers.Tiling(128, 32, 16, unit_rows=8, unit_columns=4): Rates(1.46e5, 0.42, 6600),
    registers.Tiling(32, 32, 16, unit_rows=4, unit_columns=4): Rates(1.03e5, 0.31, 7400),
}
# The planes, block and slices of a `fragments.Tiling`.
FRAGMENT_SHAPES = {
    ((1, 2), (1, 1, 4), 4): Rates(2.6e5, 0.25, 850),
    ((2, 2), (1, 2, 4), 2): Rates(5.2e5, 0.2, 2400),
    ((2, 4), (4, 4, 2), 1): Rates(1.2e6, 0.46, 7000),
    ((2, 2), (4, 4, 4), 1): Rates(1.13e6, 0.3, 5400),
    ((2, 2), (4, 4, 2), 1): Rates(1.27e6, 0.34, 6800),
    ((2, 2), (4, 2, 2), 1): Rates(8.0e5, 0.35, 8400),
    ((2, 2), (2, 2, 2), 1): Rates(6.3e5, 0.29, 8700),
    ((2, 2), (1, 2, 4), 1): Rates(5.1e5, 0.26, 4900),
    ((2, 2), (1, 1, 8), 1): Rates(3.2e5, 0.21, 2000),
}
# More of each, for GPUs with fewer registers. Their rates are guessed from the nearest above.
LEAN_TILINGS = {
    registers.Tiling(128, 64, 16, unit_rows=8, unit_columns=4): Rates(1.46e5, 0.5, 6600),
    registers.Tiling(64, 64, 8, unit_rows=8, unit_columns=4): Rates(1.3e5, 0.35, 6600),
    registers.Tiling(64, 64, 16, unit_rows=4, unit_columns=4): Rates(1.1e5, 0.35, 7400),
    registers.Tiling(32, 32, 8, unit_rows=4, unit_columns=4): Rates(0.95e5, 0.28, 7400),
}
LEAN_FRAGMENT_SHAPES = {
    ((8, 4), (2, 2, 2), 1): Rates(7.0e5, 0.46, 7000),
    ((4, 4), (4, 1, 2), 1): Rates(6.3e5, 0.35, 7000),
    ((2, 2), (2, 1, 2), 1): Rates(4.0e5, 0.26, 4900),
}

_SPLITS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512)
_SPLITS_TO_TRY = 3  # of each tiling, when tuning
_PACKED_TO_TRY = 6
_MANY_WEIGHTS = 1 << 23  # from which matrix units beat a packed GEMV of more than a few rows
# Two large cubes of packed weights share a core. One alone takes this much longer, since nothing hides its unpacking.
_LONE_CUBE = 0.55
_MOST_PARTIAL_SUMS = 1 << 23
# Planes wider than those that were timed thin out a tiling. Of this many multiply-adds, each unit keeps this many sums.
_LARGE_PRODUCT, _FEWEST_SUMS = 1 << 28, 16
# The microseconds to start split-K's second kernel. The GPU takes 3.5; the rest is for the host's launch, and for a
# barrier that keeps other work from overlapping.
_REDUCTION_START = 6
_NEW_KERNEL = 1.12  # how much quicker another tiling must be, for a range to be worth its compilation
_REDUCTION_BANDWIDTH = 2800  # GB/s: the most that it reaches, however fast memory is


class Choice(NamedTuple):
    method: Method
    splits: int

    def __repr__(self) -> str:
        """As a profile shows it, and as tuning stores it."""
        return f"{self.method}" + f", split-K {self.splits}" * (self.splits > 1)

    def launch(self, problem: Problem) -> None:
        self.method.launch(problem._replace(method=str(self)), self.splits)


class Range(NamedTuple):
    """Where sizes vary, one choice serves a range of them."""

    rows: int  # the most in it
    size: int  # of the largest result
    above: Method | None  # that of the next range


def choices(problem: Problem, limits: Limits, within: Range | None = None) -> list[Choice]:
    """The likeliest to be the fastest first."""
    _, rows, columns, depth = problem.sizes[:4]
    within = within or Range(rows, problem.size, None)
    rows = within.rows
    is_plain = problem.sizes.batches == 1 and isinstance(problem.a, Matrices) and problem.dtype.size <= F32.size
    if is_plain and rows <= gemv.MAX_PACKED_ROWS and isinstance(b := problem.b, Packed) and has_whole_blocks(b, depth):
        methods = gemv.packed_methods(rows, columns, depth, b, limits)[:_PACKED_TO_TRY]
        tiled = _tiled(problem, limits, within)[:1] if rows > gemv.MAX_ROWS else []
        is_large = columns * depth >= _MANY_WEIGHTS and limits.hardware.vendor == "NVIDIA" and problem.dtype.is_half
        gemvs = [Choice(each, 1) for each in methods]
        return tiled + gemvs if is_large else gemvs + tiled
    is_direct = problem.a.inner is Axis.BATCH or (columns <= gemv.MAX_ROWS < rows and problem.sizes.is_interleaved)
    if not is_direct and rows > gemv.MAX_ROWS:
        return _tiled(problem, limits, within)
    method: Method = DirectGemv()
    rows, units, loads = max(1, problem.sizes.rows), problem.size // 4, depth
    if not is_direct and problem.b.inner is Axis.DEPTH and depth >= 32:
        size = gemv.group_size(problem.size // rows, depth // problem.b.run, limits)
        method, units, loads = GroupGemv(size), problem.size // rows * size, depth // (size * problem.b.run)
    most = max(1, _MOST_PARTIAL_SUMS // within.size) if within.size > problem.size else depth + 1
    return [Choice(method, min(splits, most)) for splits in gemv.split_counts(units, loads, limits)]


def register_tilings(limits: Limits, dtype: ScalarType) -> dict[Tiling, Rates]:
    rated = REGISTER_TILINGS if is_timed(limits) else REGISTER_TILINGS | LEAN_TILINGS
    return {tiling: rates for tiling, rates in rated.items() if tiling.fits(limits, dtype)}


def fragment_tilings(limits: Limits, dtype: ScalarType = F16, result: ScalarType = F16) -> dict[Tiling, Rates]:
    fragment = largest_fragment(limits, dtype)
    if fragment is None or limits.plane_size is None:
        return {}
    size, has_f16_sums = limits.plane_size, (*fragment, "f16") in fragments_of(limits, dtype)
    shapes = FRAGMENT_SHAPES if is_timed(limits) else FRAGMENT_SHAPES | LEAN_FRAGMENT_SHAPES
    rated = {fragments.Tiling(fragment, size, *shape, has_f16_sums): rates for shape, rates in shapes.items()}
    return {tiling: rates for tiling, rates in rated.items() if tiling.fits(limits, result)}


def _tiled(problem: Problem, limits: Limits, within: Range) -> list[Choice]:
    plain = _ranked(problem, register_tilings(limits, problem.dtype), limits, within)
    matrix = _ranked(problem, fragment_tilings(limits, problem.dtype, problem.result_dtype), limits, within)
    likely, others = (matrix, plain) if matrix and limits.hardware.has_matrix_units else (plain, matrix)
    # The record may be wrong about matrix units, so tuning soon tries the best of the other kind.
    place = len(likely) if is_timed(limits) else 1
    return likely[:place] + others[:1] + likely[place:]


def _ranked(problem: Problem, tilings: dict[Tiling, Rates], limits: Limits, within: Range) -> list[Choice]:
    times: dict[Choice, float] = {}
    for tiling, rates in tilings.items():
        most = max(1, min((problem.sizes.depth - 1) // tiling.depth, _MOST_PARTIAL_SUMS // within.size))
        timed = sorted((estimate(problem, tiling, rates, n, limits.hardware), n) for n in _SPLITS if n <= most)
        times |= {Choice(tiling, splits): time for time, splits in timed[:_SPLITS_TO_TRY]}
    ranked = sorted(times, key=lambda choice: times[choice] / (_NEW_KERNEL if choice.method == within.above else 1))
    # Registers are an estimate, so a tiling that may spill is left for tuning to try.
    fewest = min((tiling.registers for tiling in tilings), default=0)
    safe = {tiling for tiling in tilings if has_registers(limits, tiling.registers) or tiling.registers == fewest}
    if not is_timed(limits) and problem.size * problem.sizes.depth >= _LARGE_PRODUCT:
        safe = {t for t in safe if t.slices * t.rows * t.columns >= _FEWEST_SUMS * t.units} or safe
    return list(dict.fromkeys([choice for choice in ranked if choice.method in safe][:1] + ranked))


def estimate(problem: Problem, tiling: Tiling, rates: Rates, splits: int, hardware: Hardware) -> float:
    """Microseconds."""
    area = tiling.rows * tiling.columns
    cubes = math.ceil(splits * problem.tiles(tiling) / hardware.cores)  # on the busiest core
    steps = math.ceil(problem.sizes.depth / (splits * tiling.depth))
    lone = _LONE_CUBE * (cubes % 2) if isinstance(problem.b, Packed) and tiling.registers > 128 else 0
    work = (cubes + lone) * area * tiling.depth / rates.multiply_adds
    sums_per_microsecond = min(hardware.bandwidth, _REDUCTION_BANDWIDTH) * 1e3 / F32.size
    reduction = _REDUCTION_START + splits * problem.size / sums_per_microsecond if splits > 1 else 0
    return steps * math.hypot(work, rates.step) + cubes * area / rates.results + reduction
