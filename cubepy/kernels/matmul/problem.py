"""What every matmul kernel shares: the shape of the work, which of it a cube does, and where results go."""

from __future__ import annotations

import math
from typing import Any, NamedTuple, Protocol

from cubepy.dsl.annotations import Const, i32, u32
from cubepy.dsl.function import func
from cubepy.dsl.intrinsics import CUBE_POS
from cubepy.dsl.types import ScalarType, widened
from cubepy.kernels.formula import Fused, Recipe, evaluate_and_store, reading, summing, writing
from cubepy.kernels.layout import Layout, View
from cubepy.kernels.matmul.operands import Operand
from cubepy.kernels.reduce import reduce
from cubepy.runtime.arrays import Dense
from cubepy.runtime.launch.kernel import Launcher
from cubepy.runtime.profiling.metadata import described
from cubepy.runtime.sizes.symbols import highest, maximum, minimum

# Neighbouring cubes take tiles from this many rows of tiles, so that they share operands in cache.
SWIZZLE = 8


class Sizes(NamedTuple):
    """Under split-K, ranges of the depth run side by side, and a second kernel adds their sums in a fixed order."""

    batches: i32
    rows: i32
    columns: i32
    depth: i32
    split_depth: i32
    is_interleaved: Const[bool]  # whether the result is `(rows, batches, columns)`, and not `(batches, rows, columns)`

    def described(self, launcher: Launcher, method: str) -> Launcher:
        shape = self[:4] if highest(self.batches) > 1 else self[1:4]
        detail = "{} of " * (len(shape) > 3) + "{}x{}x{}, " + method
        return described(launcher, 2 * math.prod(shape), detail, sizes=shape)


class Method(Protocol):
    """A kernel with its settings. Its `str` names it in profiles and in tuning files."""

    def launch(self, problem: Problem, splits: int) -> None: ...


class Tiling(Method, Protocol):
    """A method whose cubes each compute `rows` by `columns` results, in steps of `depth`."""

    @property
    def rows(self) -> int: ...

    @property
    def columns(self) -> int: ...

    @property
    def depth(self) -> int: ...

    @property
    def slices(self) -> int:
        """Of each step, under sliced-K."""

    @property
    def units(self) -> int: ...

    @property
    def registers(self) -> int:
        """About how many values a unit holds at once."""


class Problem(NamedTuple):
    sizes: Sizes
    a: Operand
    b: Operand
    dtype: ScalarType  # of the first operand, and as a rule of the result
    epilogue: Recipe
    method: str = ""  # for a profile
    splits: int = 1

    @property
    def size(self) -> int:
        return self.sizes.batches * self.sizes.rows * self.sizes.columns

    @property
    def result_dtype(self) -> ScalarType:
        """That in which the epilogue takes the sums, which is f32 for a matmul of halves that is not rounded."""
        formula, *operands = self.epilogue[:4]
        given = sum(map(len, operands))
        return next(step.dtype for step in formula.steps if given in step.operands)

    def split_k(self, splits: int, multiple: int) -> Problem:
        """Into at most that many splits, each a multiple of a kernel's step."""
        split_depth = maximum(1, -(-self.sizes.depth // (splits * multiple))) * multiple
        splits = maximum(1, minimum(splits, -(-self.sizes.depth // split_depth)))
        return self._replace(sizes=self.sizes._replace(split_depth=split_depth), splits=splits)

    def tiles(self, tiling: Tiling) -> int:
        batches, rows, columns = self.sizes[:3]
        return batches * -(-rows // tiling.rows) * -(-columns // tiling.columns)

    def partial_sums(self, size: int) -> Dense:
        return Dense.empty(self.epilogue.outs[0].stream, widened(self.dtype), (self.splits * size,))

    def reduce_splits(self, partial: Dense, layout: Layout) -> None:
        sums = reading(View(partial, layout))
        reduce(sums, 1, self.splits, self.size, summing(partial.dtype), self.epilogue)

    def launch(self, launcher: Launcher, lanes: int, *settings: Any) -> None:
        """For a kernel that hands `lanes` sums at a time to `store`."""
        launcher = self.sizes.described(launcher, self.method)
        if self.splits == 1:
            row_length = self.sizes.columns * (self.sizes.batches if self.sizes.is_interleaved else 1)
            launcher(self.epilogue.bind(lanes, row_length), self.sizes, self.a, self.b, *settings)
            return
        partial = self.partial_sums(self.size)
        launcher(writing(partial).bind(lanes), self.sizes, self.a, self.b, *settings)
        self.reduce_splits(partial, Layout.dense(partial.shape))


class Tile(NamedTuple):
    split: i32
    batch: i32
    top: i32
    left: i32


@func
def own_tile(sizes: Sizes, tiling: Tiling) -> Tile:
    down, across = u32(sizes.rows - 1) // tiling.rows + 1, u32(sizes.columns - 1) // tiling.columns + 1
    matrix, tile = divmod(u32(CUBE_POS), down * across)
    split, batch = divmod(matrix, u32(sizes.batches))
    band, within = divmod(tile, SWIZZLE * across)
    column, row = divmod(within, min(SWIZZLE, down - band * SWIZZLE))
    return Tile(i32(split), i32(batch), i32(band * SWIZZLE + row) * tiling.rows, i32(column) * tiling.columns)


@func
def own_depths(sizes: Sizes, split: int) -> tuple[int, int]:
    """Where a split starts and ends."""
    start = split * sizes.split_depth
    return start, start + min(sizes.split_depth, sizes.depth - start)


@func
def store(epilogue: Fused, sizes: Sizes, split: int, batch: int, row: int, column: int, *values: Any) -> None:
    """Pass neighbouring sums of each product through the epilogue, unless they are past the edge."""
    batches, rows, columns = sizes.batches, sizes.rows, sizes.columns
    if row < rows and column < columns:
        if sizes.is_interleaved:
            start, column = (split * rows + row) * batches * columns, batch * columns + column
        else:
            start = ((split * batches + batch) * rows + row) * columns
        evaluate_and_store(epilogue, (start + column) // epilogue.lanes, values, column // epilogue.lanes)
