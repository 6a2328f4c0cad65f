"""Tile instructions run backward, as tile instructions.

A gradient has the tile's greatest shape. It is zero where an element lies beyond a length and so has no effect. Along
an axis of length 1 each copy of the element has a gradient of its own, and those are summed when they reach an array.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from cubepy.dsl.derivative.partials import partial_of
from cubepy.dsl.ir import Builder, Instruction, Memory, Op, Value
from cubepy.dsl.ir.tiles import Formula
from cubepy.dsl.types import I32, TileType, element_of, widened

Lookup = Callable[[Value], Value]  # from a value of the kernel to the same in the backward kernel


def mapped(build: Builder, function: Callable[..., Value], *operands: Value, shape: Any = None) -> Value:
    """A tile of `function(builder, *elements)`."""
    inner = Builder()
    inner.location = build.location
    result = function(inner, *(inner.emit(Op.PARAMETER, element_of(x.type), detail=k) for k, x in enumerate(operands)))
    shapes = [x.type.shape for x in operands if isinstance(x.type, TileType)]
    shape = shape or tuple(map(max, zip(*shapes, strict=True)))
    return build.emit(Op.TILE_MAP, TileType(result.type, shape), operands, Formula(inner.block, result))


def zeros(build: Builder, tile: TileType) -> Value:
    return mapped(build, lambda inner: inner.zero(tile.element), shape=tile.shape)


def _transposed(build: Builder, tile: Value) -> Value:
    type_: Any = tile.type
    return build.emit(Op.TILE_TRANSPOSE, TileType(type_.element, type_.shape[::-1]), [tile])


def _reduced(build: Builder, tile: Any, axis: int, length: Value | None = None, name: str = "sum") -> Value:
    rows, columns = tile.type.shape
    type_ = TileType(tile.type.element, (rows, 1) if axis else (1, columns))
    return build.emit(Op.TILE_REDUCE, type_, (tile, length or build.constant(I32, tile.type.shape[axis])), (name, axis))


def _numbers(build: Builder, shape: Any, axis: int) -> Value:
    """0, 1, 2, ... along an axis."""
    row = build.emit(Op.TILE_RANGE, TileType(I32, (1, shape[axis])))
    return row if axis else _transposed(build, row)


def _within(build: Builder, grad: Any, axis: int, length: Value, shape: Any = None) -> Value:
    """Broadcast to `shape`, and zero from `length` on."""
    shape = shape or grad.type.shape
    numbers = _numbers(build, shape, axis)
    return mapped(build, lambda b, g, k, n: b.select(b.apply(Op.LT, k, n), g, 0), grad, numbers, length, shape=shape)


def passed_back(build: Builder, old: Instruction, operand: int, grad: Any, value: Lookup) -> Value | None:
    """An operand's part of the gradient of an instruction that touches no array."""
    type_: Any = old.args[operand].type
    match old.op:
        case Op.TILE_MAP:
            return _of_map(build, old, operand, grad, value)
        case Op.TILE_TRANSPOSE:
            return _transposed(build, grad)
        case Op.TILE_ITEM:
            return mapped(build, lambda _, g: g, grad, shape=type_.shape)
        case Op.TILE_MATMUL:
            return grad if operand == 3 else _of_product(build, old, operand, grad, value)
    (name, axis), length = old.detail, value(old.args[1])
    if old.op is Op.TILE_SCAN:
        whole = build.constant(I32, type_.shape[axis])
        running = build.emit(Op.TILE_SCAN, grad.type, (grad, whole), old.detail)
        grad = mapped(build, lambda b, g, s, t: b.add(b.sub(t, s), g), grad, running, _reduced(build, grad, axis))
    elif name == "product":
        grad = _of_factors(build, value(old.args[0]), grad, axis, length)
    elif name != "sum":  # equal extremes share it, as they do in a tensor's
        dtype = grad.type.element
        wins = mapped(build, lambda b, x, y: b.convert(b.apply(Op.EQ, x, y), dtype), value(old.args[0]), value(old))
        shares = mapped(build, lambda b, g, n: b.apply(Op.DIV, g, n), grad, _reduced(build, wins, axis, length))
        grad = mapped(build, lambda b, win, g: b.select(b.apply(Op.NE, win, 0), g, 0), wins, shares)
    return _within(build, grad, axis, length, type_.shape)


def _of_map(build: Builder, old: Instruction, operand: int, grad: Value, value: Lookup) -> Value | None:
    if (partial := partial_of(old, operand)) is None:
        return None
    operands, type_ = map(value, partial.values(old)), old.args[operand].type
    part: Any = mapped(build, lambda inner, *elements: partial.formula.apply(inner, elements), *operands, grad)
    for axis in (1, 0):
        if part.type.shape[axis] > getattr(type_, "shape", (1, 1))[axis]:
            part = _reduced(build, part, axis)
    return part if isinstance(type_, TileType) else build.emit(Op.TILE_ITEM, part.type.element, [part])


def _of_factors(build: Builder, factors: Value, grad: Any, axis: int, length: Value) -> Value:
    """Each factor gets the product of the others, which is not a quotient if it is zero."""
    dtype = grad.type.element
    zero = mapped(build, lambda b, x: b.convert(b.apply(Op.EQ, x, 0), dtype), factors)
    others = mapped(build, Builder.add, factors, zero)

    def part(b: Builder, g: Value, x: Value, is_zero: Value, product: Value, count: Value) -> Value:
        counts = b.all_of([b.apply(Op.EQ, count, is_zero), b.apply(Op.NE, g, 0)])
        return b.select(counts, b.mul(g, b.apply(Op.DIV, product, x)), 0)

    totals = _reduced(build, others, axis, length, "product"), _reduced(build, zero, axis, length)
    return mapped(build, part, grad, others, zero, *totals)


def _of_product(build: Builder, old: Instruction, operand: int, grad: Any, value: Lookup) -> Value:
    """The other factor may hold anything beyond its length, so it counts only where some gradient meets it."""
    dtype, other, type_ = grad.type.element, value(old.args[1 - operand]), old.args[operand].type
    assert isinstance(type_, TileType)
    has_some = _reduced(build, mapped(build, lambda b, g: b.convert(b.apply(Op.NE, g, 0), dtype), grad), operand)
    other = mapped(build, lambda b, x, n: b.select(b.apply(Op.NE, n, 0), b.convert(x, dtype), 0), other, has_some)
    factors = (_transposed(build, other), grad) if operand else (grad, _transposed(build, other))
    depth = build.constant(I32, grad.type.shape[1 - operand])
    part = _within(
        build,
        build.emit(Op.TILE_MATMUL, TileType(dtype, type_.shape), (*factors, depth)),
        1 - operand,
        value(old.args[2]),
    )
    wide = widened(type_.element)
    return part if wide is dtype else mapped(build, lambda b, g: b.convert(g, wide), part)


def add_to_array(build: Builder, read: Instruction, gradient: Memory, grad: Value, value: Lookup) -> None:
    *where, rows, columns = map(value, read.args)
    are_copies = [build.apply(Op.EQ, length, 1) for length in (rows, columns)]
    lengths = [
        build.select(copies, build.constant(I32, greatest), length)
        for copies, greatest, length in zip(are_copies, read.type.shape, (rows, columns), strict=True)
    ]
    if read.op is Op.TILE_GATHER:
        build.emit(Op.TILE_SCATTER, None, (*where, *lengths, grad), "add", gradient)
        return
    strides = [build.select(copies, build.zero(I32), s) for copies, s in zip(are_copies, where[1:], strict=True)]
    access = read.detail._replace(lanes=1, atomic="add")
    build.emit(Op.TILE_STORE, None, (where[0], *strides, *lengths, grad), access, gradient)


def take_from_array(build: Builder, write: Instruction, gradient: Memory, clears: bool, value: Lookup) -> Value:
    where, stored = [value(arg) for arg in write.args[:-1]], write.args[-1].type
    assert isinstance(stored, TileType)
    type_ = TileType(element_of(gradient.element), stored.shape)
    if clears:  # where several tiles stored the same value, one of them gets its gradient
        positions = where[0]
        if write.op is Op.TILE_STORE:
            numbers = (_numbers(build, stored.shape, axis) for axis in (0, 1))
            positions = mapped(build, _position, *where[:3], *numbers)
        return build.emit(Op.TILE_TAKE, type_, (positions, *where[-2:]), None, gradient)
    if write.op is Op.TILE_STORE:
        grad = build.emit(Op.TILE_LOAD, type_, where, write.detail._replace(atomic=None), gradient)
    else:
        grad = build.emit(Op.TILE_GATHER, type_, where, None, gradient)
        grad = mapped(build, lambda b, g, position: b.select(b.apply(Op.GE, position, 0), g, 0), grad, where[0])
    return _within(build, _within(build, grad, 0, where[-2]), 1, where[-1])


def _position(build: Builder, offset: Value, down: Value, across: Value, row: Value, column: Value) -> Value:
    return build.add(offset, build.add(build.mul(row, down), build.mul(column, across)))
