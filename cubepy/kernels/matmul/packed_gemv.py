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
from cubepy.dsl.types import F32
from cubepy.kernels.formula import Fused, summing
from cubepy.kernels.group_reduction import fold
from cubepy.kernels.layout import QUAD
from cubepy.kernels.matmul.integer_row import first_row, integer_row
from cubepy.kernels.matmul.operands import A, Axis, load_lanes, with_runs
from cubepy.kernels.matmul.packing import Packed
from cubepy.kernels.matmul.problem import Problem, Sizes, store
from cubepy.kernels.matmul.weight_formats import BLOCK, affine_run, code_fields, has_runs_of, scaled
from cubepy.runtime.launch.kernel import kernel
from cubepy.runtime.sizes.symbols import minimum, varies

# Neighbouring units that take neighbouring blocks: 128 bytes, at 4 bits. The next ones take the same blocks of other
# columns, so that a plane's loads of inputs touch few cache lines.
NEIGHBOURS = 8
_SUM = summing(F32)


def has_whole_blocks(b: Packed, depth: int) -> bool:
    return not varies(depth) and depth > 0 == depth % BLOCK and has_runs_of(b.format, BLOCK)


@dataclass(frozen=True)
class PackedGemv:
    """A group walks along the depth of `unit_columns` columns, for every row at once."""

    rows: int  # the most
    units: int
    group_size: int
    unit_columns: int
    integer_blocks: int = 0  # the room for its one row as integers, if it makes those

    def __str__(self) -> str:
        kind = "integer" if self.integer_blocks else "packed"
        return f"{kind} GEMV of {self.unit_columns} columns by groups of {self.group_size}"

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
def own_lines(b: Packed, method: PackedGemv) -> Any:
    first = CUBE_POS * method.columns + own_place(method)[0] * method.unit_columns
    return tuple(b.line(0, first + n) for n in range(method.unit_columns))


@func
def first_blocks(matrices: Any, depth: int, method: PackedGemv) -> Any:
    return tuple(b.prefetch(own_lines(b, method), own_place(method)[1] * BLOCK, BLOCK, depth) for b in matrices)


@func
def add_affine_runs(totals: Array[Any], b: Packed, blocks: Any, first: int, products: Any, inputs: float) -> None:
    """A run's slope multiplies only the sum of its codes' products, and its offset the sum of the inputs."""
    far, count = 1 << b.format.fields[0].bits, len(code_fields(b.format))
    for column, block in enumerate(blocks):
        others = (f32(0),) * (count - 1) + b.numbers(block, first)[count:]
        if b.format.unpack is scaled:
            totals[0, column] = fma(products[column], others[0], totals[0, column])
        else:
            offset = f32(b.format.unpack(f32(0), *others))
            slope = fma(offset, -1, f32(b.format.unpack(f32(far), *others))) / far
            totals[0, column] = fma(products[column], slope, fma(inputs, offset, totals[0, column]))


@func
def add_blocks(totals: Array[Any], a: Any, b: Packed, k: int, fetched: Any, method: PackedGemv) -> None:
    blocks, run = tuple(b.aligned(block, k, BLOCK) for block in fetched), affine_run(b.format)
    if method.integer_blocks:
        row = a.block(k)
        for first in unroll(range(0, BLOCK, run)):
            products = tuple(row.product(block, code_fields(b.format), first, run) for block in blocks)
            add_affine_runs(totals, b, blocks, first, products, f32(row.total(first, run)) * row.scale)
        return
    if method.rows == 1 and run:
        values = first_row(a, k)
        for first in unroll(range(0, BLOCK, run)):
            sums = local(f32, len(blocks))
            for n in unroll(range(first, first + run)):
                for column, block in enumerate(blocks):
                    sums[column] = fma(values[n], b.code(block, n), sums[column])
            add_affine_runs(totals, b, blocks, first, sums, fold(values[first : first + run], _SUM))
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
def store_totals(epilogue: Fused, sizes: Sizes, totals: Any, method: PackedGemv) -> None:
    """The groups' sums meet in shared memory, with a padded line for each result of each matrix."""
    (group, member), lines, quads = own_place(method), method.rows * method.columns, method.group_size // QUAD
    partial = shared(f32, (len(totals) * lines, method.group_size + QUAD))
    for n, own in enumerate(totals):
        for row in unroll(range(method.rows)):
            first = n * lines + row * method.columns + group * method.unit_columns
            for column in unroll(range(method.unit_columns)):
                partial[first + column, member] = own[row, column]
    sync_cube()
    for line in range(UNIT_POS, lines, CUBE_DIM):
        starts = tuple((n * lines + line) * (quads + 1) for n in range(len(totals)))
        parts = tuple(tuple(x for n in range(quads) for x in partial.vectors(QUAD)[start + n]) for start in starts)
        row, column = divmod(line, method.columns)
        sums = tuple((fold(each, _SUM),) for each in parts)
        store(epilogue, sizes, 0, 0, row, CUBE_POS * method.columns + column, *sums)


@func
def multiply(epilogue: Fused, sizes: Sizes, a: Any, matrices: Any, blocks: Any, method: PackedGemv) -> None:
    """From the `first_blocks`. A turn ends by fetching the next one's, so that they are all on their way at once."""
    bits = matrices[0].format.fields[0].bits
    row = integer_row(a, sizes.depth, method.integer_blocks, bits) if method.integer_blocks else a
    totals = tuple(local(f32, (method.rows, method.unit_columns)) for _ in matrices)
    step, lines = method.group_size * BLOCK, tuple(own_lines(b, method) for b in matrices)
    for k in range(own_place(method)[1] * BLOCK, sizes.depth, step):
        for b, own, fetched in zip(matrices, totals, blocks, strict=True):
            add_blocks(own, row, b, k, fetched, method)
        if k + step < sizes.depth:
            blocks = tuple(tuple(b.fetch(at, k + step, BLOCK) for at in lines[n]) for n, b in enumerate(matrices))
    store_totals(epilogue, sizes, totals, method)


@kernel(checked=False)
def packed_gemv(epilogue: Fused, sizes: Sizes, a: A, b: Packed, method: Const[PackedGemv]) -> None:
    multiply(epilogue, sizes, a, (b,), first_blocks((b,), sizes.depth, method), method)
