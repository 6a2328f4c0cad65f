"""The methods of tiles, and the functions that take or make them. Each means what NumPy's does."""

from __future__ import annotations

import ast
import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from cubepy.dsl import intrinsics, mathematics, tile_intrinsics
from cubepy.dsl.frontend import arrays, numerics, slices, tile_indexing, tile_products, tiles
from cubepy.dsl.frontend.comparisons import compare
from cubepy.dsl.frontend.context import Context
from cubepy.dsl.frontend.operators import binary
from cubepy.dsl.frontend.promotion import require_integer, require_scalar, typing_of
from cubepy.dsl.frontend.tile_products import require_dtype
from cubepy.dsl.frontend.values import Diagnostic, Dynamic, Method, Strength, Tile, constant_int, items_of
from cubepy.dsl.ir import Op, Value
from cubepy.dsl.types import BOOL, F32, I32, TileType, find_dtype, widened

_TENSOR_OPS = "cubepy.tensors.ops."  # whose functions of the same names these stand for


def _axes(tile: Tile, axis: Any) -> list[int]:
    """Those of the IR's matrix, last first."""
    given = range(tile.rank) if axis is None else [constant_int(each, "an axis") for each in items_of(axis) or (axis,)]
    axes = {each % tile.rank + 2 - tile.rank for each in given if -tile.rank <= each < tile.rank}
    if len(axes) < len(given):
        raise Diagnostic(f"a tile of {tile.rank} axes has no axis {axis}", "Count axes from 0, or from -1 at the end.")
    return sorted(axes, reverse=True)


def _finished(context: Context, result: Tile, axes: list[int], keepdims: Any) -> Any:
    if constant_int(keepdims, "`keepdims`"):
        return result
    if len(axes) == result.rank:
        return tiles.item(context, result)
    return tiles.transposed(context, result, rank=1) if axes == [1] else replace(result, rank=1)


def _reduced(context: Context, name: str, tile: Tile, axes: list[int]) -> Tile:
    """In at least 32 bits."""
    if (dtype := I32 if tile.type.element is BOOL else widened(tile.type.element)) is not tile.type.element:
        tile = tiles.converted(context, tile, dtype)
    return functools.reduce(functools.partial(tiles.reduced, context, name), axes, tile)


def _summed_as(context: Context, x: Any, dtype: Any, what: str) -> tuple[Tile, Any]:
    """The operand, and the dtype of its total."""
    tile = tiles.require_tile(x, what)
    if dtype is not None:
        return tiles.converted(context, tile, require_dtype(dtype)), require_dtype(dtype)
    return tile, I32 if tile.type.element.size == 1 else tile.type.element


def _total(name: str, context: Context, x: Any, axis: Any = None, *, dtype: Any = None, keepdims: Any = False) -> Any:
    tile, result = _summed_as(context, x, dtype, f"a {name}")
    axes = _axes(tile, axis)
    return _finished(context, tiles.converted(context, _reduced(context, name, tile, axes), result), axes, keepdims)


def _mean(context: Context, x: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    tile = tiles.require_tile(x, "`mean`")
    axes, dtype = _axes(tile, axis), tile.type.element if tile.type.element.is_float else context.plain_float
    count = arrays.product(context, (Dynamic(tile.lengths[each], Strength.WEAK) for each in axes))
    mean = binary(context, ast.Div, _reduced(context, "sum", tiles.converted(context, tile, dtype), axes), count)
    return _finished(context, tiles.converted(context, mean, dtype), axes, keepdims)


def _extreme(name: str, context: Context, x: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    tile = tiles.require_tile(x, f"`{name}`")
    axes = _axes(tile, axis)
    has_some = context.build.all_of([context.build.apply(Op.GT, tile.lengths[each], 0) for each in axes])
    tiles.require_at_run_time(context, has_some, f"an empty axis has no {name}imum")
    result = tiles.converted(context, _reduced(context, name, tile, axes), tile.type.element)
    return _finished(context, result, axes, keepdims)


def _first_extreme(name: str, context: Context, x: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    tile = tiles.require_tile(x, f"`arg{name}`")
    axes, best = _axes(tile, axis), _extreme(name, context, tile, axis, keepdims=True)
    rows, columns = (tiles.counting(context, *pair) for pair in zip(tile.lengths, tile.type.shape, strict=True))
    places = columns if axes == [1] else tiles.transposed(context, rows)
    if len(axes) == 2:
        places = binary(context, ast.Add, binary(context, ast.Mult, places, Dynamic(tile.lengths[1])), columns)

    def place_if_best(element: Any, best: Any, place: Any) -> Any:
        is_nan = compare(context, ast.NotEq, element, element)
        is_best = binary(context, ast.BitOr, compare(context, ast.Eq, element, best), is_nan)
        return numerics.select(context, is_best, place, I32.highest)

    candidates = tiles.elementwise(context, place_if_best, tile, best, places)
    return _finished(context, _reduced(context, "min", candidates, axes), axes, keepdims)


def _truth(is_all: bool, context: Context, x: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    deciding = compare(context, ast.Eq if is_all else ast.NotEq, tiles.require_tile(x, "`any` or `all`"), 0)
    return compare(
        context, ast.Eq if is_all else ast.NotEq, _total("sum", context, deciding, axis, keepdims=keepdims), 0
    )


def _running(name: str, context: Context, x: Any, axis: Any = None, *, dtype: Any = None) -> Tile:
    tile, result = _summed_as(context, x, dtype, f"a cumulative {name}")
    if len(axes := _axes(tile, axis)) != 1:
        raise Diagnostic(f"a cumulative {name} of a tile runs along one axis", "Give it, as in `axis=1`.")
    wide = tiles.converted(context, tile, widened(result))
    scanned = context.build.emit(Op.TILE_SCAN, wide.type, (wide.value, tile.lengths[axes[0]]), (name, axes[0]))
    return tiles.converted(context, replace(wide, value=scanned), result)


def _astype(context: Context, x: Any, dtype: Any) -> Any:
    cast = functools.partial(numerics.cast, context, require_dtype(dtype))
    return tiles.elementwise(context, cast, x) if type(x) is Tile else cast(x)


def _copy(context: Context, x: Tile) -> Tile:
    return tiles.made(context, tiles.current(context, x), x.lengths, x.rank)


def _clip(context: Context, x: Any, min: Any = None, max: Any = None) -> Any:
    raised = x if min is None else context.call(mathematics.maximum, [x, min], {})
    return raised if max is None else context.call(mathematics.minimum, [raised, max], {})


def _length(context: Context, start: Any, stop: Any, step: int = 1) -> tuple[Value, int]:
    """How many numbers a range has, and the most that it may."""
    build = context.build
    for bound in (start, stop):
        require_integer(bound, "a bound or a size of a tile")
    low, high = (slices.saturated(context, bound) for bound in ((start, stop) if step > 0 else (stop, start)))
    if (found := slices.greatest_difference(context, high, low)) is None:
        raise Diagnostic(
            "the greatest length of this tile is not known at compile time",
            "Use a constant, such as a `Const` parameter, or a length from another tile's `shape`.",
        )
    span = build.constant(I32, found[0]) if found[1] else build.sub(high, low)
    span = span if span in context.greatest else build.apply(Op.MAX, span, 0)
    return build.apply(Op.FLOOR_DIV, build.add(span, abs(step) - 1), abs(step)), max(1, -(-found[0] // abs(step)))


def _arange(context: Context, start: Any, stop: Any = None, step: Any = 1, *, dtype: Any = None) -> Any:
    start, stop = (0, start) if stop is None else (start, stop)
    if not (stride := constant_int(step, "the step of `arange`")):
        raise Diagnostic("the step of `arange` is zero", "Leave it out.")
    numbers = binary(context, ast.Mult, tiles.counting(context, *_length(context, start, stop, stride)), stride)
    return _astype(context, binary(context, ast.Add, numbers, start), I32 if dtype is None else dtype)


def _full(context: Context, shape: Any, fill_value: Any, dtype: Any = None) -> Tile:
    require_scalar(fill_value, "the value of `full`")
    sizes = (shape,) if items_of(shape) is None else items_of(shape) or ()
    if len(sizes) not in (1, 2):
        raise Diagnostic(f"this would have {len(sizes)} axes, and a tile has one or two", "Loop over the others.")
    lengths, (rows, columns) = zip(*(_length(context, 0, size) for size in (1, *sizes)[-2:]), strict=True)
    type_ = TileType(typing_of(fill_value).type if dtype is None else require_dtype(dtype), (rows, columns))
    return tiles.made(context, tiles.filled(context, fill_value, type_), lengths, len(sizes))


def _full_like(context: Context, x: Any, fill_value: Any, dtype: Any = None) -> Tile:
    tile = tiles.require_tile(x, "`full_like`")
    return _full(context, tiles.shape_of(context, tile), fill_value, tile.type.element if dtype is None else dtype)


_METHODS: dict[str, Callable[..., Any]] = {
    "sum": functools.partial(_total, "sum"),
    "prod": functools.partial(_total, "product"),
    "mean": _mean,
    "max": functools.partial(_extreme, "max"),
    "min": functools.partial(_extreme, "min"),
    "argmax": functools.partial(_first_extreme, "max"),
    "argmin": functools.partial(_first_extreme, "min"),
    "any": functools.partial(_truth, False),
    "all": functools.partial(_truth, True),
    "cumsum": functools.partial(_running, "sum"),
    "cumulative_sum": functools.partial(_running, "sum"),
    "cumulative_prod": functools.partial(_running, "product"),
    "astype": _astype,
    "clip": _clip,
    "copy": _copy,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **_METHODS,
    "matmul": tile_products.matmul,
    "arange": _arange,
    "full": _full,
    "zeros": lambda context, shape, dtype=F32: _full(context, shape, 0, dtype),
    "ones": lambda context, shape, dtype=F32: _full(context, shape, 1, dtype),
    "full_like": _full_like,
    "zeros_like": lambda context, x, dtype=None: _full_like(context, x, 0, dtype),
    "ones_like": lambda context, x, dtype=None: _full_like(context, x, 1, dtype),
}
_ELEMENTWISE = frozenset({*mathematics.NAMES, mathematics.bitcast, abs, intrinsics.native})
_ATOMICS = {getattr(intrinsics, f"atomic_{name}"): name for name in ("add", "min", "max", "and", "or", "xor")}


def _elementwise(context: Context, callee: Any, *operands: Any) -> Tile:
    return tiles.elementwise(context, lambda *elements: context.call(callee, list(elements), {}), *operands)


def _as_strided(context: Context, array: Any, offset: Any, shape: Any, strides: Any) -> Tile:
    sizes = [_length(context, 0, size) for size in items_of(shape) or ()]
    return tile_indexing.strided(context, arrays.require_array(array, "`as_strided`"), offset, sizes, strides)


_INTRINSICS: dict[Any, Callable[..., Any]] = {
    tile_intrinsics.matmul: tile_products.matmul,
    tile_intrinsics.arange: _arange,
    tile_intrinsics.as_strided: _as_strided,
    tile_intrinsics.copyto: tile_indexing.overwrite,
    tile_intrinsics.vectorized: _elementwise,
}


def tensor_op_name(callee: Any) -> str:
    """Empty for anything else."""
    return getattr(callee, "__name__", "") if str(getattr(callee, "__module__", "")).startswith(_TENSOR_OPS) else ""


def find(callee: Any, args: list[Any]) -> tuple[Callable[..., Any], list[Any]] | None:
    """The lowering of a call in a `tiles` launch, and what it takes before the call's own arguments."""
    if not callable(callee) or type(callee).__hash__ is None:
        return None
    if callee in _METHODS.values():
        return callee, []
    if callee in _INTRINSICS:
        return _INTRINSICS[callee], []
    if (name := tensor_op_name(callee)) in _FUNCTIONS:
        return _FUNCTIONS[name], []
    if callee in _ATOMICS and (Tile in map(type, args[:1]) or any(map(tile_indexing.selects_tile, args[1:2]))):
        return tile_indexing.update, [_ATOMICS[callee]]
    is_cast = not isinstance(callee, type) and find_dtype(callee) is not None
    return (_elementwise, [callee]) if Tile in map(type, args) and (is_cast or callee in _ELEMENTWISE) else None


def attribute(context: Context, tile: Any, name: str) -> Any:
    match name:
        case "shape":
            return tiles.shape_of(context, tile)
        case "size":
            return arrays.product(context, tiles.shape_of(context, tile))
        case "ndim":
            return tile.rank
        case "dtype":
            return tile.type.element
        case "T" | "mT":
            return tile if tile.rank == 1 else tiles.transposed(context, tile)
    if name not in _METHODS:
        raise Diagnostic(f"a tile has no `{name}`", f"It has shape, size, ndim, dtype, T, {', '.join(_METHODS)}.")
    return Method(_METHODS[name], tile)
