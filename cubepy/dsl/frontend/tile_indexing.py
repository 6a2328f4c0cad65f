"""Reading and writing the part of an array that slices and integer tiles select, by NumPy's rules."""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import Any, NamedTuple

from cubepy.dsl.frontend import arrays, slices, tiles
from cubepy.dsl.frontend.context import Context
from cubepy.dsl.frontend.messages import fail_unless, located
from cubepy.dsl.frontend.promotion import coerce, require_integer, typing_of
from cubepy.dsl.frontend.values import (
    ArrayView,
    Diagnostic,
    Dynamic,
    Slice,
    Tile,
    Window,
    describe,
    is_scalar,
    items_of,
)
from cubepy.dsl.ir import Op, Space, Value
from cubepy.dsl.ir.nodes import Field, Site
from cubepy.dsl.ir.tiles import Access
from cubepy.dsl.types import BOOL, F32, I32, U32, TileType


class _Axis(NamedTuple):
    """One axis of the result, from a slice or from `None`."""

    stride: Value
    length: Value
    greatest: int
    is_contiguous: bool = False


class _Positions(NamedTuple):
    """What integer tiles select."""

    flat: Tile
    lengths: tuple[Value, Value]  # zero if an index was out of range


def _entries(index: Any) -> tuple[Any, ...]:
    return (index,) if (items := items_of(index)) is None else items


def selects_tile(index: Any) -> bool:
    return any(type(entry) in (Slice, Tile) for entry in _entries(index))


def _wrapped(context: Context, index: Value, length: Value) -> Value:
    build = context.build
    return build.select(build.apply(Op.LT, index, 0), build.add(index, length), index)


def _number(context: Context, index: Any, length: Value, what: str) -> tuple[Value, Value]:
    """An index from the start, and whether it is in range."""
    require_integer(index, "an index")
    given = slices.saturated(context, index)
    position = _wrapped(context, given, length)
    fits = context.build.is_below(position, length)
    if context.checked:
        pieces = ["index ", (Dynamic(given), None), f" is out of range for {what} of length ", (Dynamic(length), None)]
        fail_unless(context, fits, "bounds", located(context, pieces))
    return position, fits


def _offsets(context: Context, indices: Tile, length: Value, stride: Value, what: str) -> Tile:
    """An index that is out of range is reported, and gives the lowest i32."""
    if not indices.type.element.is_integer:
        advice = "Use `cb.where`." if indices.type.element is BOOL else "Convert it with `.astype(i32)`."
        raise Diagnostic(f"an array cannot be indexed by {describe(indices)}", advice)
    indices = tiles.elementwise(context, lambda k: Dynamic(slices.saturated(context, k)), indices)
    if context.checked:
        pieces = located(context, ["index ", Field("i32"), f" is out of range for {what} of length ", Field("i32")])
        context.build.emit(
            Op.TILE_CHECK, None, (indices.value, *indices.lengths, length), Site("bounds", tuple(pieces))
        )

    def offset(index: Dynamic, length: Dynamic, stride: Dynamic) -> Dynamic:
        build, position = context.build, _wrapped(context, index.value, length.value)
        return Dynamic(
            build.select(build.is_below(position, length.value), build.mul(position, stride.value), I32.lowest)
        )

    return tiles.elementwise(context, offset, indices, Dynamic(length), Dynamic(stride))


def _sum(context: Context, left: Any, right: Any) -> Tile:
    """Of offsets, of which a negative one stands for none."""

    def add(a: Dynamic, b: Dynamic) -> Dynamic:
        build = context.build
        are_real = build.apply(Op.GE, build.apply(Op.OR, a.value, b.value), 0)
        return Dynamic(build.select(are_real, build.add(a.value, b.value), -1))

    return tiles.elementwise(context, add, left, right)


def _select(context: Context, array: ArrayView, index: Any, keeps_last: bool = False) -> Tile | _Positions:
    """A view, or positions. With `keeps_last`, those that a later one repeats are left out."""
    build, entries, name = context.build, _entries(index), arrays.require_numbers(array, "a slice").memory.name
    if array.memory.space is not Space.BUFFER or array.lanes > 1:
        raise Diagnostic("only an argument can be sliced, and not its vectors", "Index one element at a time.")
    if (count := sum(entry is not None for entry in entries)) != array.rank:
        raise Diagnostic(
            f"`{name}` has {array.rank} {'axis' if array.rank == 1 else 'axes'}, but is given {count} to index",
            "Give an index or a slice for each axis, as in `x[i, :size]`.",
        )
    lengths = [coerce(context, length, I32) for length in arrays.shape_of(context, array)]
    strides = [functools.reduce(build.mul, lengths[k + 1 :], tiles.one(context)) for k in range(array.rank)]
    offset: Value = build.constant(I32, 0)
    axes: list[_Axis] = []
    fitting, chosen, k = [], [], 0
    for entry in entries:
        if entry is None:
            axes.append(_Axis(build.constant(I32, 0), tiles.one(context), 1))
            continue
        length, stride, what = lengths[k], strides[k], f"axis {k} of " * (array.rank > 1) + f"`{name}`"
        k += 1
        if type(entry) is Tile:
            chosen.append(_offsets(context, entry, length, stride, what))
            continue
        if type(entry) is Slice:
            start, clipped, step, greatest = slices.clip(context, entry, length)
            axes.append(_Axis(build.mul(stride, step), clipped, greatest, k == array.rank and step == 1))
        else:
            start, fits = _number(context, entry, length, what)
            fitting.append(fits)
        offset = build.add(offset, build.mul(start, stride))
    if (rank := len(axes) + max((tile.rank for tile in chosen), default=0)) > 2:
        raise Diagnostic(f"this would have {rank} axes, and a tile has one or two", "Loop over the others.")
    is_valid = build.all_of(fitting)
    if not chosen:
        return _view(context, array, offset, axes, is_valid)
    flat = functools.reduce(functools.partial(_sum, context), chosen[1:], _sum(context, chosen[0], Dynamic(offset)))
    if keeps_last:
        is_last = build.emit(Op.TILE_IS_LAST, TileType(BOOL, flat.type.shape), (flat.value, *flat.lengths))
        marks = replace(flat, value=is_last)
        flat = tiles.elementwise(context, lambda p, m: Dynamic(context.build.select(m.value, p.value, -1)), flat, marks)
    if axes:
        numbers = tiles.counting(context, axes[0].length, axes[0].greatest)
        along = tiles.elementwise(
            context, lambda n, s: Dynamic(context.build.mul(n.value, s.value)), numbers, Dynamic(axes[0].stride)
        )
        # To NumPy, numbers are then tiles too, and their axis comes first unless they all follow the slice.
        if entries[0] is None or type(entries[0]) is Slice:
            along = tiles.transposed(context, along)
        else:
            flat = tiles.transposed(context, flat)
        flat = _sum(context, flat, along)
    return _Positions(flat, (build.select(is_valid, flat.lengths[0], 0), flat.lengths[1]))


def _view(
    context: Context, array: ArrayView, offset: Value, axes: list[_Axis], is_valid: Value, is_exact: bool = False
) -> Tile:
    build = context.build
    rows, columns = [_Axis(build.constant(I32, 0), tiles.one(context), 1), *axes][-2:]
    axis = int(not rows.is_contiguous)
    inner, outer = (columns, rows) if axis else (rows, columns)
    lanes = min(slices.alignment(context, each, {}) for each in (offset, outer.stride, inner.length))
    lengths = build.select(is_valid, rows.length, 0), columns.length
    access = Access(axis, lanes if inner.is_contiguous else 1, is_exact=is_exact)
    window = Window(array.memory, offset, (rows.stride, columns.stride), lengths, access)
    value = tiles.read_window(context, window, (rows.greatest, columns.greatest))
    return Tile(value, (rows.length, columns.length), len(axes), frozenset([array.memory]), window)


def strided(context: Context, array: ArrayView, offset: Any, sizes: list[tuple[Value, int]], strides: Any) -> Tile:
    """A view with these lengths and greatest lengths."""
    steps = [coerce(context, stride, I32) for stride in items_of(strides) or ()]
    axes = [_Axis(step, *size, getattr(step, "value", 0) == 1) for step, size in zip(steps, sizes, strict=True)]
    return _view(context, array, coerce(context, offset, I32), axes, context.build.all_of([]), is_exact=True)


def load(context: Context, array: ArrayView, index: Any) -> Tile:
    selected = _select(context, array, index)
    if isinstance(selected, Tile):
        return selected
    flat, element = selected.flat, array.memory.element
    type_ = replace(flat.type, element=element)
    gathered = context.build.emit(Op.TILE_GATHER, type_, (flat.value, *selected.lengths), place=array.memory)
    return tiles.made(context, gathered, flat.lengths, flat.rank)


def _write(context: Context, memory: Any, selected: Tile | _Positions, value: Any, atomic: str | None) -> None:
    build, target = context.build, selected if isinstance(selected, Tile) else selected.flat
    if type(value) is Tile:
        if tiles.common_shape([target.type.shape, value.type.shape]) != target.type.shape:
            wanted = " by ".join(map(str, target.type.shape[-target.rank :]))
            raise Diagnostic(
                f"{describe(value)} does not fit a slice of {wanted}", "Give both the same greatest shape."
            )
        for given, room in zip(value.lengths, target.lengths, strict=True):
            fits = build.apply(Op.OR, tiles.are_equal(context, given, room), build.apply(Op.EQ, given, 1))
            tiles.require_at_run_time(context, fits, "an axis of length {} does not fit a slice of {}", given, room)
    elif not is_scalar(value):
        raise Diagnostic(f"{describe(value)} cannot be written to a slice", "Give a tile or a number.")
    elements = tiles.filled(context, value, TileType(memory.element, target.type.shape))
    if isinstance(selected, Tile):
        window: Any = selected.window
        build.emit(Op.TILE_STORE, None, (*window.operands, elements), window.access._replace(atomic=atomic), memory)
    else:
        build.emit(Op.TILE_SCATTER, None, (target.value, *selected.lengths, elements), atomic, memory)


def store(context: Context, array: ArrayView, index: Any, value: Any) -> None:
    _write(context, array.memory, _select(context, array, index, keeps_last=True), value, None)


def overwrite(context: Context, view: Any, value: Any) -> None:
    _write(context, view.window.memory, view, value, None)


def update(context: Context, name: str, array: Any, *rest: Any) -> None:
    """An atomic on each element: of `array[index]` given an index and a value, or of a slice given a value."""
    if type(array) is Tile and array.window is not None and len(rest) == 1:
        memory, selected = array.window.memory, array
    elif isinstance(array, ArrayView) and len(rest) == 2:
        memory, selected = array.memory, _select(context, array, rest[0])  # type: ignore[assignment]
    else:
        raise Diagnostic(
            f"wrong arguments for `atomic_{name}`", "Give a slice and a value, or an array, an index and a value."
        )
    value, allowed = rest[-1], (I32, U32) if name in ("and", "or", "xor") else (I32, U32, F32)
    if memory.element not in allowed:
        raise Diagnostic(
            f"`atomic_{name}` does not work on {memory.element}", f"Use an array of {' or '.join(map(str, allowed))}."
        )
    given = value.type.element if type(value) is Tile else typing_of(value).type if is_scalar(value) else I32
    if given.is_float and memory.element is not F32:
        raise Diagnostic(
            f"`{memory.name}` holds {memory.element}, but the operand is {describe(value)}",
            "Convert it with `.astype(...)`, or use an f32 array.",
        )
    _write(context, memory, selected, value, name)


def of_tile(context: Context, tile: Tile, index: Any) -> Tile:
    """A tile can gain an axis."""
    entries = _entries(index)
    kinds = "".join(
        "n" if e is None else ":" if type(e) is Slice and e.start is e.stop is e.step is None else "?" for e in entries
    )
    if kinds in (":", ":" * tile.rank):
        return tile
    if tile.rank == 1 and kinds in (":n", "n:", "n"):
        return tiles.transposed(context, tile) if kinds == ":n" else replace(tile, rank=2)
    raise Diagnostic(
        "a tile can be indexed only to add an axis, as in `t[:, None]`",
        "Index the array itself, or pick elements with `cb.where` and a sum.",
    )
