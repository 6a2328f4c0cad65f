"""Tiles in the front end: their shapes, broadcasting, and the instructions that all operations on them are made of."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from cubepy.dsl.frontend.context import Context
from cubepy.dsl.frontend.messages import fail_unless
from cubepy.dsl.frontend.promotion import coerce, materialise
from cubepy.dsl.frontend.values import Diagnostic, Dynamic, Strength, Tile, Window, describe, is_scalar, known
from cubepy.dsl.ir import Builder, Constant, Op, Value
from cubepy.dsl.ir.tiles import Formula
from cubepy.dsl.types import I32, ScalarType, TileType

Shape = tuple[int, int]


def one(context: Context) -> Value:
    return context.build.constant(I32, 1)


def are_operands(*values: Any) -> bool:
    """Whether they are tiles and numbers, with a tile among them."""
    return Tile in map(type, values) and all(type(value) is Tile or is_scalar(value) for value in values)


def require_tile(value: Any, what: str) -> Tile:
    if type(value) is not Tile:
        raise Diagnostic(
            f"{what} takes a tile, not {describe(value)}", "Slice an array, as in `x[start : start + 64]`."
        )
    return value


def made(context: Context, value: Value, lengths: Sequence[Value], rank: int) -> Tile:
    """The result of the expression that is being compiled."""
    place = context.location
    return Tile(value, (lengths[0], lengths[1]), rank, frozenset([(context.path, place.line, place.start, place.end)]))


def read_window(context: Context, window: Window, shape: Shape) -> Value:
    element: Any = window.memory.element
    return context.build.emit(Op.TILE_LOAD, TileType(element, shape), window.operands, window.access, window.memory)


def current(context: Context, tile: Tile) -> Value:
    """What it holds now: the array behind a slice may have been written since."""
    return tile.value if tile.window is None else read_window(context, tile.window, tile.type.shape)


def shape_of(context: Context, tile: Tile) -> tuple[Any, ...]:
    context.greatest.update(zip(tile.lengths, tile.type.shape, strict=True))
    return tuple(known(Dynamic(length, Strength.WEAK)) for length in tile.lengths[-tile.rank :])


def transposed(context: Context, tile: Tile, rank: int = 2) -> Tile:
    """Of the matrix that the IR has, so a tile of one axis becomes a column."""
    shape, window = tile.type.shape[::-1], tile.window
    if window is None:
        value = context.build.emit(Op.TILE_TRANSPOSE, TileType(tile.type.element, shape), [tile.value])
    else:
        access = window.access._replace(axis=1 - window.access.axis)
        window = replace(window, strides=window.strides[::-1], lengths=window.lengths[::-1], access=access)
        value = read_window(context, window, shape)
    return Tile(value, tile.lengths[::-1], rank, tile.owners, window)


def require_at_run_time(context: Context, holds: Value, problem: str, *lengths: Value) -> None:
    """`problem` has a pair of braces for each of the lengths."""
    if isinstance(holds, Constant) and not holds.value and all(isinstance(each, Constant) for each in lengths):
        raise Diagnostic(problem.format(*(known(Dynamic(each)) for each in lengths)), "Check the shapes.")
    if context.checked:
        first, *rest = problem.split("{}")
        shown = (piece for length, text in zip(lengths, rest, strict=True) for piece in ((Dynamic(length), None), text))
        fail_unless(context, holds, "assert", [first, *shown])


def are_equal(context: Context, left: Value, right: Value) -> Value:
    return context.build.all_of([] if left is right else [context.build.apply(Op.EQ, left, right)])


def common_shape(shapes: Sequence[Shape]) -> Shape | None:
    rows, columns = ({shape[axis] for shape in shapes} - {1} or {1} for axis in (0, 1))
    return (rows.pop(), columns.pop()) if len(rows) == len(columns) == 1 else None


def _common_length(context: Context, left: Value, right: Value) -> Value:
    build = context.build
    left_is_one, right_is_one = (build.apply(Op.EQ, length, 1) for length in (left, right))
    of_left, of_right = (context.broadcast.get(length, frozenset([length])) for length in (left, right))
    if of_right <= of_left or (isinstance(right_is_one, Constant) and right_is_one.value):
        return left
    if of_left <= of_right:  # which was checked then
        return right
    fits = build.apply(Op.OR, build.apply(Op.OR, left_is_one, right_is_one), are_equal(context, left, right))
    require_at_run_time(context, fits, "tiles with axes of length {} and {} do not broadcast", left, right)
    common = build.select(left_is_one, right, left)
    if common is not left and common is not right:
        context.broadcast[common] = of_left | of_right
    return common


def mapped(context: Context, function: Callable[..., Any], operands: Sequence[Any], shape: Shape) -> Value:
    """A tile of `function` of the operands' elements, which the scalar front end compiles once."""
    outer, inner = context.build, Builder()
    inner.location = outer.location
    args: list[Value] = []

    def element(operand: Any) -> Any:
        if type(operand) not in (Tile, Dynamic):
            return operand
        is_tile = type(operand) is Tile
        args.append(current(context, operand) if is_tile else operand.value)
        parameter = inner.emit(Op.PARAMETER, operand.type.element if is_tile else operand.type, detail=len(args) - 1)
        return Dynamic(parameter) if is_tile else Dynamic(parameter, operand.strength, operand.choices)

    elements = [element(operand) for operand in operands]
    context.build = inner
    try:
        result = materialise(context, function(*elements))
    finally:
        context.build = outer
    return outer.emit(Op.TILE_MAP, TileType(result.type, shape), args, Formula(inner.block, result))


def elementwise(context: Context, function: Callable[..., Any], *operands: Any) -> Tile:
    tiles = [operand for operand in operands if type(operand) is Tile]
    if (shape := common_shape([tile.type.shape for tile in tiles])) is None:
        raise Diagnostic(
            f"{' and '.join(map(describe, tiles))} do not broadcast",
            "Give their slices the same greatest length, or add an axis with `[:, None]` or `keepdims=True`.",
        )
    lengths = list(tiles[0].lengths)
    for tile in tiles[1:]:
        lengths = [_common_length(context, *pair) for pair in zip(lengths, tile.lengths, strict=True)]
    return made(context, mapped(context, function, operands, shape), lengths, max(tile.rank for tile in tiles))


def filled(context: Context, value: Any, type_: TileType) -> Value:
    """A number or a tile, converted and broadcast."""
    if type(value) is Tile and value.type == type_:
        return current(context, value)
    return mapped(context, lambda x: Dynamic(coerce(context, x, type_.element)), [value], type_.shape)


def converted(context: Context, tile: Tile, dtype: ScalarType) -> Tile:
    return made(context, filled(context, tile, TileType(dtype, tile.type.shape)), tile.lengths, tile.rank)


def counting(context: Context, length: Value, greatest: int) -> Tile:
    """0, 1, 2 and so on."""
    numbers = made(context, context.build.emit(Op.TILE_RANGE, TileType(I32, (1, greatest))), (one(context), length), 1)
    last = Dynamic(context.build.apply(Op.MAX, context.build.sub(length, 1), 0))
    return elementwise(
        context, lambda k, most: Dynamic(context.build.apply(Op.MIN, k.value, most.value)), numbers, last
    )


def reduced(context: Context, name: str, tile: Tile, axis: int) -> Tile:
    """Along an axis of the IR's matrix, which is kept."""
    shape, lengths = list(tile.type.shape), list(tile.lengths)
    shape[axis], lengths[axis] = 1, one(context)
    operands, type_ = (current(context, tile), tile.lengths[axis]), TileType(tile.type.element, (shape[0], shape[1]))
    return made(context, context.build.emit(Op.TILE_REDUCE, type_, operands, (name, axis)), lengths, tile.rank)


def item(context: Context, tile: Tile) -> Dynamic:
    return Dynamic(context.build.emit(Op.TILE_ITEM, tile.type.element, [current(context, tile)]))
