"""Making vectors, matrices and their types, and taking them apart."""

from __future__ import annotations

import ast
from collections.abc import Callable
from typing import Any

from cubepy.dsl import intrinsics
from cubepy.dsl.frontend.context import Context, lowers
from cubepy.dsl.frontend.operators import lane_of, make_vector
from cubepy.dsl.frontend.promotion import coerce, common_typing, require_integer, require_scalar, typing_of
from cubepy.dsl.frontend.sequences import fixed_items
from cubepy.dsl.frontend.tables import look_up
from cubepy.dsl.frontend.values import (
    Diagnostic,
    Dynamic,
    Struct,
    constant_int,
    describe,
    is_matrix,
    is_number,
    is_scalar,
    is_vector,
    items_of,
    known,
    matrix_of,
    small_type,
)
from cubepy.dsl.types import BOOL, MatrixType, VectorType, find_dtype
from cubepy.errors import ArgumentError


def _made_type(make: Callable[..., Any], what: str, dtype: Any, *sizes: Any) -> Any:
    if find_dtype(dtype) is None:
        raise Diagnostic(f"a {what} cannot hold {describe(dtype)}", "Give a dtype, such as `f32`.")
    try:
        return make(dtype, *(constant_int(size, f"the size of a {what}") for size in sizes))
    except ArgumentError as error:
        raise Diagnostic(str(error), "Use a tuple for any other length.") from None


@lowers(intrinsics.vector_type)
def _vector_type(context: Context, dtype: Any, lanes: Any) -> Any:
    return _made_type(intrinsics.vector_type, "vector", dtype, lanes)


@lowers(intrinsics.matrix_type)
def matrix_type(context: Context, dtype: Any, rows: Any, columns: Any) -> Any:
    return _made_type(intrinsics.matrix_type, "matrix", dtype, rows, columns)


@lowers(intrinsics.vector)
def _vector(context: Context, *lanes: Any) -> Any:
    for lane in lanes:
        require_scalar(lane, "a lane")
    _vector_type(context, common_typing(lanes or (0,)).type, len(lanes))
    return make_vector(context, list(lanes))


def construct_vector(context: Context, type_: VectorType, *parts: Any) -> Dynamic:
    if len(parts) == 1 and items_of(parts[0]) is None:
        return Dynamic(coerce(context, parts[0], type_))
    nested = (fixed_items(context, p) if is_vector(p) or items_of(p) is not None else (p,) for p in parts)
    lanes = [lane for part in nested for lane in part]
    if len(lanes) != type_.lanes:
        raise Diagnostic(
            f"{type_} has {type_.lanes} lanes, but is given {len(lanes)}", "Give one value per lane, or one for all."
        )
    return Dynamic(context.build.construct([coerce(context, lane, type_.element) for lane in lanes]))


def construct_matrix(context: Context, type_: MatrixType, *parts: Any) -> Struct:
    rows, columns = type_.shape
    if len(parts) == 1:
        parts = parts * (rows * columns) if is_scalar(parts[0]) else fixed_items(context, parts[0])
    if len(parts) == rows * columns and all(map(is_scalar, parts)):
        parts = tuple(parts[k : k + columns] for k in range(0, len(parts), columns))
    if len(parts) != rows or any(is_scalar(part) or len(fixed_items(context, part)) != columns for part in parts):
        raise Diagnostic(
            f"these are not the entries of {type_}",
            f"Give {rows} rows of {columns}, {rows * columns} numbers row by row, or one number for all.",
        )
    return matrix_of([construct_vector(context, type_.row, part) for part in parts])


def entries(context: Context, value: Any) -> tuple[Any, ...]:
    """A vector as a tuple, and a matrix as a tuple of those."""
    items = fixed_items(context, value)
    return tuple(fixed_items(context, row) for row in items) if is_matrix(value) else items


def from_entries(context: Context, items: Any) -> Any:
    if type(items) is not tuple:
        return items
    if not items or type(items[0]) is not tuple:
        return _vector(context, *items)
    dtype = common_typing([entry for row in items for entry in row] or (0,)).type
    return construct_matrix(context, matrix_type(context, dtype, len(items), len(items[0])), *items)


def attribute(context: Context, value: Any, name: str) -> Any:
    type_ = small_type(value)
    lanes = list("xyzw"[: type_.shape[0]]) if is_vector(value) else []
    if name in lanes:
        return lane_of(context, value, lanes.index(name))
    match name:
        case "dtype":
            return type_
        case "shape":
            return type_.shape
        case "T" | "mT" if is_matrix(value):
            return from_entries(context, tuple(zip(*entries(context, value), strict=True)))
    names = ", ".join([*(lanes or ["T"]), "shape"])
    raise Diagnostic(f"{describe(value)} has no `{name}` in a kernel", f"It has {names} and dtype.")


def constant_slice(context: Context, node: ast.Slice) -> slice:
    bounds = [b and context.evaluate(b) for b in (node.lower, node.upper, node.step)]
    start, stop, step = (None if b is None else constant_int(b, "a slice's bound") for b in bounds)
    if step == 0:
        raise Diagnostic("the step of a slice is zero", "Leave it out.")
    return slice(start, stop, step)


def item(context: Context, items: tuple[Any, ...], index: Any) -> Any:
    """`items[index]`, for an index that may be a run-time value."""
    if type(index) is slice:
        return items[index]
    if is_scalar(index) and typing_of(index).type is BOOL:
        index = context.call(int, [index], {})
    require_integer(index, "an index")
    if is_number(known(index)) and not -len(items) <= known(index) < len(items):
        raise Diagnostic(
            f"{describe(known(index))} is out of range for {describe(items)}",
            "Indices start at 0. For a shape, check the number of axes of the argument.",
        )
    return look_up(context, items, index)


def part_of_matrix(context: Context, matrix: Struct, index: Any) -> Any:
    """An entry, a row, a column or a block, as in NumPy."""
    indices = items_of(index) or (index,)
    if len(indices) > 2:
        raise Diagnostic(f"a matrix has 2 axes, but is given {len(indices)} indices", "Write `m[row, column]`.")
    row, column = (*indices, slice(None))[:2]
    rows = item(context, entries(context, matrix), row)
    part = tuple(item(context, each, column) for each in rows) if type(row) is slice else item(context, rows, column)
    return from_entries(context, part)
