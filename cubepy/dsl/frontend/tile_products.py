"""`@` and `cb.matmul` on tiles."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from cubepy.dsl.frontend import tiles
from cubepy.dsl.frontend.context import Context
from cubepy.dsl.frontend.promotion import Typing, meet
from cubepy.dsl.frontend.values import Diagnostic, Dynamic, Strength, Tile, describe
from cubepy.dsl.ir import Op
from cubepy.dsl.types import ScalarType, TileType, find_dtype, promote, widened


def require_dtype(dtype: Any) -> ScalarType:
    if (found := find_dtype(dtype)) is None:
        raise Diagnostic(f"expected a dtype, not {describe(dtype)}", "Give one such as `f32`.")
    return found


def matmul(context: Context, a: Any, b: Any, *, dtype: Any = None) -> Any:
    """Sums are made in at least 32 bits, and rounded once."""
    left, right = (tiles.require_tile(operand, "a matrix product") for operand in (a, b))
    common = meet(*(Typing(tile.type.element, Strength.STRONG) for tile in (left, right))).type
    result = common if dtype is None else require_dtype(dtype)
    if result.is_bool:
        raise Diagnostic("a matrix product takes numbers, not bool", "Convert a tile with `.astype(i32)`.")
    operand_type = common if common.is_half and promote(common, result) is result else result
    left, right = (t if t.type.element is operand_type else tiles.converted(context, t, operand_type) for t in (a, b))
    right = right if b.rank == 2 else tiles.transposed(context, right)
    if left.type.shape[1] != right.type.shape[0]:
        raise Diagnostic(
            f"{describe(a)} cannot be multiplied by {describe(b)}",
            "The first must have as many columns as the second has rows. Is a `.T` missing?",
        )
    depths = left.lengths[1], right.lengths[0]
    problem = "a tile with {} columns cannot be multiplied by one with {} rows"
    tiles.require_at_run_time(context, tiles.are_equal(context, *depths), problem, *depths)
    product = _product(context, left, replace(right, lengths=(depths[0], right.lengths[1])), widened(result))
    product = product if product.type.element is result else tiles.converted(context, product, result)
    if b.rank == 2:
        return replace(product, rank=a.rank)
    return tiles.transposed(context, product, rank=1) if a.rank == 2 else tiles.item(context, product)


def _product(context: Context, left: Tile, right: Tile, dtype: ScalarType) -> Tile:
    (rows, depth), columns = left.type.shape, right.type.shape[1]
    lengths = left.lengths[0], right.lengths[1]
    if 1 not in (rows, depth, columns):
        operands = tiles.current(context, left), tiles.current(context, right), left.lengths[1]
        return tiles.made(
            context, context.build.emit(Op.TILE_MATMUL, TileType(dtype, (rows, columns)), operands), lengths, 2
        )

    # With a vector, no element is used twice, so there is nothing to gain from blocks.
    def times(x: Dynamic, y: Dynamic, length: Dynamic) -> Dynamic:
        build = context.build
        term = build.mul(build.convert(x.value, dtype), build.convert(y.value, dtype))
        return Dynamic(term if depth > 1 else build.select(build.apply(Op.GT, length.value, 0), term, 0))

    length = Dynamic(left.lengths[1])
    if depth == 1:
        return tiles.made(context, tiles.mapped(context, times, (left, right, length), (rows, columns)), lengths, 2)
    if columns == 1:
        factors, shape, summed = (left, tiles.transposed(context, right)), left.type.shape, left.lengths
    else:
        factors, shape, summed = (tiles.transposed(context, left), right), right.type.shape, right.lengths
    terms = tiles.made(context, tiles.mapped(context, times, (*factors, length), shape), summed, 2)
    return replace(tiles.reduced(context, "sum", terms, int(columns == 1)), lengths=lengths)
