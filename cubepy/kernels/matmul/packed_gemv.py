"""GEMV of packed weights. A unit takes a block of 32 weights from each of a few columns at a time.

So it loads each word once and in vectors, a scale once for a block, and each input once for all of those columns.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from cubepy.dsl.annotations import Array, Const, f32
from cubepy.dsl.function import func
from cubepy.dsl.intrinsics import CUBE_DIM, CUBE_POS, UNIT_POS, local, shared, sync_cube, unroll
from cubepy.dsl.mathematics import fma
from cubepy.kernels.formula import Fused
from cubepy.kernels.layout import QUAD
from cubepy.kernels.matmul.operands import A, Axis, load_lanes, with_runs
from cubepy.kernels.matmul.packing import Packed
from cubepy.kernels.matmul.problem import Problem, Sizes, store
from cubepy.kernels.matmul.weight_formats import has_runs_of, scaled
from cubepy.runtime.launch.kernel import kernel
from cubepy.runtime.sizes.symbols import minimum, varies

BLOCK = 32
# Neighbouring units that take neighbouring blocks: 128 bytes, at 4 bits. The next ones take the same blocks of other
# columns, so that a plane's loads of inputs touch few cache lines.
NEIGHBOURS = 8


def has_whole_blocks(b: Packed, depth: int) -> bool:
    return not varies(depth) and depth > 0 == depth % BLOCK and has_runs_of(b.format, BLOCK)


@dataclass(frozen=True)
class PackedGemv:
    """A group walks along the depth of `unit_columns` columns, for every row at once."""

    rows: int  # the most
    units: int
    group_size: int
    unit_columns: int

    def __str__(self) -> str:
        return f"packed GEMV of {self.unit_columns} columns by groups of {self.group_size}"

    @property
    def groups(self) -> int:
        return self.units // self.group_size

    @property
    def columns(self) -> int:
        """Of a cube."""
        return self.groups * self.unit_columns

    def launch(self, problem: Problem, splits: int) -> None:
        rows, columns = problem.sizes[1:3]
        launcher = packed_gemv[-(-columns // self.columns) * minimum(rows, 1), self.units]
        problem._replace(a=with_runs(problem.a, 8, Axis.DEPTH)).launch(launcher, 1, self)


@func
def own_place(method: PackedGemv) -> tuple[int, int]:
    """This unit's group, and its place in that."""
    team, neighbour = divmod(UNIT_POS, NEIGHBOURS)
    return team % method.groups, team // method.groups * NEIGHBOURS + neighbour


@func
def fetch_blocks(b: Packed, k: int, method: PackedGemv) -> Any:
    first = CUBE_POS * method.columns + own_place(method)[0] * method.unit_columns
    return tuple(b.fetch(b.line(0, first + n), k, BLOCK) for n in range(method.unit_columns))


@func
def add_scaled_blocks(totals: Array[Any], a: Any, b: Packed, k: int, blocks: Any) -> None:
    """For one row, and codes that share a factor: the factor multiplies only their sum."""
    (codes, scales), sums = b.sections, local(f32, len(blocks))
    values = load_lanes(a, (a.line(0, 0),), k, None, BLOCK, a.data.dtype)
    for n, value in enumerate(values):
        for column, block in enumerate(blocks):
            sums[column] = fma(f32(value), codes.number(b.arrays[codes.array].dtype, block[0], n), sums[column])
    for column, block in enumerate(blocks):
        scale = scales.number(b.arrays[scales.array].dtype, block[1], 0)
        totals[0, column] = fma(sums[column], scale, totals[0, column])


@func
def add_blocks(totals: Array[Any], a: Any, b: Packed, k: int, blocks: Any) -> None:
    if totals.shape[0] == 1 and b.format.unpack is scaled and b.format.fields[1].shared_by % BLOCK == 0:
        add_scaled_blocks(totals, a, b, k, blocks)
        return
    lanes = max(a.run, QUAD)
    for first in unroll(range(0, BLOCK, lanes)):
        columns = tuple(b.weights(block, first, lanes) for block in blocks)
        for row in unroll(range(len(totals))):
            values = load_lanes(a, (a.line(0, row),), k + first, None, lanes, a.data.dtype)
            for column, weights in enumerate(columns):
                for value, weight in zip(values, weights, strict=True):
                    totals[row, column] = fma(f32(value), weight, totals[row, column])


@func
def store_totals(epilogue: Fused, sizes: Sizes, totals: Array[Any], method: PackedGemv) -> None:
    """The groups' sums meet in shared memory, with a padded line for each result."""
    rows, (group, member) = len(totals), own_place(method)
    partial = shared(f32, (rows * method.columns, method.group_size + QUAD))
    for row in unroll(range(rows)):
        for column in unroll(range(method.unit_columns)):
            partial[row * method.columns + group * method.unit_columns + column, member] = totals[row, column]
    sync_cube()
    quads = method.group_size // QUAD
    for line in range(UNIT_POS, len(partial), CUBE_DIM):
        lanes: Any = sum(partial.vectors(QUAD)[line * (quads + 1) + n] for n in range(quads))
        row, column = divmod(line, method.columns)
        store(epilogue, sizes, 0, 0, row, CUBE_POS * method.columns + column, (sum(lanes),))


@kernel(checked=False)
def packed_gemv(epilogue: Fused, sizes: Sizes, a: A, b: Packed, method: Const[PackedGemv]) -> None:
    totals = local(f32, (method.rows, method.unit_columns))
    for k in range(own_place(method)[1] * BLOCK, sizes.depth, method.group_size * BLOCK):
        add_blocks(totals, a, b, k, fetch_blocks(b, k, method))
    store_totals(epilogue, sizes, totals, method)
