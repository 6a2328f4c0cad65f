"""What every product kernel shares: the shape of the work, which of it a cube does, and where results go."""

from __future__ import annotations

from typing import Any, NamedTuple

from cubepy.dsl.annotations import Const, i32, u32
from cubepy.dsl.function import func
from cubepy.dsl.intrinsics import CUBE_POS
from cubepy.dsl.types import ScalarType, widened
from cubepy.kernels.formula import Fused, Recipe, Reduction, add, finish, reading, writing
from cubepy.kernels.layout import Layout, View
from cubepy.kernels.reduce import reduce
from cubepy.runtime.arrays import Dense
from cubepy.runtime.profiling.metadata import described

# Neighbouring cubes take tiles from this many rows of tiles, so that they share operands in cache.
BAND = 8


class Product(NamedTuple):
    """The depth is cut into *parts*, which run side by side and are then added in a fixed order."""

    batches: i32
    rows: i32
    columns: i32
    depth: i32
    part_depth: i32
    is_interleaved: Const[bool]  # whether the result is `(rows, batches, columns)`, and not `(batches, rows, columns)`


class Rates(NamedTuple):
    """What a tiling achieves on one core of a GPU."""

    products: float  # multiply-adds in a microsecond
    step: float  # the microseconds that a slab takes at least, since it waits for memory
    results: float  # stored in a microsecond


class Problem(NamedTuple):
    product: Product
    a: Any  # operands
    b: Any
    dtype: ScalarType  # of the first operand, and as a rule of the result
    after: Recipe  # what becomes of it
    method: str = ""  # for a profile

    @property
    def size(self) -> int:
        return self.product.batches * self.product.rows * self.product.columns

    @property
    def result_dtype(self) -> ScalarType:
        """That in which the formula takes the sums, which is f32 for a product of halves that is not rounded."""
        formula, *operands = self.after[:4]
        given = sum(map(len, operands))
        return next(step.dtype for step in formula.steps if given in step.operands)

    @property
    def row_length(self) -> int:
        return self.product.columns * (self.product.batches if self.product.is_interleaved else 1)

    @property
    def parts(self) -> int:
        return max(1, -(-self.product.depth // self.product.part_depth))

    def cut(self, parts: int, multiple: int) -> Problem:
        """Into at most that many parts, each a multiple of a kernel's step."""
        part_depth = max(1, -(-self.product.depth // (parts * multiple))) * multiple
        return self._replace(product=self.product._replace(part_depth=part_depth))

    def tiles(self, tile_rows: int, tile_columns: int) -> int:
        batches, rows, columns = self.product[:3]
        return batches * -(-rows // tile_rows) * -(-columns // tile_columns)

    def partial_sums(self, size: int) -> Dense:
        return Dense.empty(self.after.outs[0].stream, widened(self.dtype), (self.parts * size,))

    def add_parts(self, partial: Dense, layout: Layout) -> None:
        sums = reading(View(partial, layout))
        reduce(sums, 1, self.parts, self.size, summing(partial.dtype), self.after)

    def described(self, launcher: Any) -> Any:
        batches, rows, columns, depth = self.product[:4]
        detail = f"{batches} of " * (batches > 1) + f"{rows}x{columns}x{depth}, {self.method}"
        return described(launcher, 2 * self.size * depth, detail)

    def launch(self, launcher: Any, lanes: int, *settings: Any) -> None:
        """For a kernel that hands `lanes` sums at a time to `store`."""
        launcher = self.described(launcher)
        if self.parts == 1:
            launcher(self.after.bind(lanes, self.row_length), self.product, self.a, self.b, *settings)
            return
        partial = self.partial_sums(self.size)
        launcher(writing(partial).bind(lanes), self.product, self.a, self.b, *settings)
        self.add_parts(partial, Layout.dense(partial.shape))


def pose(shape: tuple[int, ...], a: Any, b: Any, dtype: ScalarType, after: Recipe, is_interleaved: bool) -> Problem:
    batches, rows, columns, depth = shape
    product = Product(batches, rows, columns, depth, max(1, depth), is_interleaved and batches > 1)
    return Problem(product, a, b, dtype, after)


def summing(dtype: ScalarType) -> Reduction:
    return Reduction(add, 0, dtype)


class Tile(NamedTuple):
    part: i32
    batch: i32
    top: i32
    left: i32


@func
def own_tile(product: Product, tile_rows: int, tile_columns: int) -> Tile:
    down, across = u32(product.rows - 1) // tile_rows + 1, u32(product.columns - 1) // tile_columns + 1
    matrix, tile = divmod(u32(CUBE_POS), down * across)
    part, batch = divmod(matrix, u32(product.batches))
    band, within = divmod(tile, BAND * across)
    column, row = divmod(within, min(BAND, down - band * BAND))
    return Tile(i32(part), i32(batch), i32(band * BAND + row) * tile_rows, i32(column) * tile_columns)


@func
def own_depths(product: Product, part: int) -> tuple[int, int]:
    """Where a part starts and ends."""
    start = part * product.part_depth
    return start, start + min(product.part_depth, product.depth - start)


@func
def store(after: Fused, product: Product, part: int, batch: int, row: int, column: int, values: Any) -> None:
    """Pass neighbouring sums through the formula, unless they are past the edge."""
    batches, rows, columns = product.batches, product.rows, product.columns
    if row < rows and column < columns:
        if product.is_interleaved:
            start, column = (part * rows + row) * batches * columns, batch * columns + column
        else:
            start = ((part * batches + batch) * rows + row) * columns
        finish(after, (start + column) // after.lanes, (values,), column // after.lanes)
