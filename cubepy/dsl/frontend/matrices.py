"""`@` and the functions of linear algebra on vectors and matrices. Their formulas are in `dsl.linalg`."""

from __future__ import annotations

import ast
import functools
import math
from collections.abc import Callable
from typing import Any

from cubepy.dsl import linalg
from cubepy.dsl.frontend import numerics, tile_functions, vectors
from cubepy.dsl.frontend.context import Context, lowers
from cubepy.dsl.frontend.operators import binary
from cubepy.dsl.frontend.promotion import Typing, as_float, coerce
from cubepy.dsl.frontend.values import (
    Diagnostic,
    Dynamic,
    Strength,
    Struct,
    Tile,
    constant_int,
    describe,
    is_matrix,
    is_vector,
    known,
    small_type,
)
from cubepy.dsl.frontend.vectors import entries, from_entries
from cubepy.dsl.ir import Op
from cubepy.dsl.polyfills import layout
from cubepy.dsl.types import F32, F64, I32, VectorType, widened


@lowers(linalg.anywhere)
def _anywhere(context: Context, condition: Any) -> Any:
    return condition


@lowers(linalg.frexp)
def _frexp(context: Context, x: Any) -> Any:
    return context.call(math.frexp, [x], {})


@lowers(linalg.power_of_two)
def _power_of_two(context: Context, like: Dynamic, exponent: Any) -> Any:
    build, most = context.build, 1022 if like.type is F64 else 126
    clamped = build.apply(Op.MIN, build.apply(Op.MAX, coerce(context, exponent, I32), -most), most)
    return context.call(layout.power_of_two, [Dynamic(build.zero(like.type)), Dynamic(clamped)], {})


@lowers(linalg.straight_through)
def _straight_through(context: Context, value: Dynamic, surrogate: Any) -> Dynamic:
    operands = value.value, coerce(context, surrogate, value.type)
    return Dynamic(context.build.emit(Op.STRAIGHT_THROUGH, value.type, operands))


@lowers(linalg.as_factors_of)
def _as_factors_of(context: Context, a: Any, factors: Struct) -> Struct:
    (u, s, vh), size = factors.fields, len(a)
    operands = [entry.value for row in (*a, *u, s, *vh) for entry in row]
    whole = context.build.emit(Op.FACTORS, VectorType(s[0].type, size * (2 * size + 1)), operands, size)
    return Struct(linalg.SVD, linalg.split_factors([*map(Dynamic, context.build.lanes(whole))], size))


def _vector(context: Context, name: str, value: Any, lanes: int | None = None) -> tuple[Any, ...]:
    if not is_vector(value) or lanes not in (None, value.type.lanes):
        wanted = "a vector" if lanes is None else f"vectors of {lanes} lanes"
        raise Diagnostic(f"`{name}` takes {wanted}, not {describe(value)}", "Make one, as in `cb.vec3(x, y, z)`.")
    return entries(context, value)


def _in_floats(context: Context, helper: Any, value: Any) -> Any:
    """Halves are computed in f32, and integers give floats."""
    dtype = as_float(Typing(small_type(value).element, Strength.STRONG)).type
    wide = widened(dtype)
    precision = Struct(linalg.Precision, (Dynamic(context.build.constant(wide, 1)), wide is F64))
    result = context.call(helper, [precision, entries(context, numerics.cast(context, wide, value))], {})
    parts = result.fields if type(result) is Struct else (result,)
    parts = tuple(numerics.cast(context, dtype, from_entries(context, part)) for part in parts)
    return Struct(result.cls, parts) if type(result) is Struct else parts[0]


def _of_square(helper: Any, context: Context, x: Any) -> Any:
    sizes = linalg.SIZES[helper]
    if not is_matrix(x) or small_type(x).shape not in [(size, size) for size in sizes]:
        raise Diagnostic(
            f"`{helper.__name__}` takes a square matrix of {sizes[0]} to {sizes[-1]} rows, not {describe(x)}",
            "Make one with `cb.mat3(...)`, or take a block, as in `m[:3, :3]`.",
        )
    return _in_floats(context, helper, x)


def _of_vector(helper: Any, context: Context, x: Any, axis: Any = -1) -> Any:
    _vector(context, helper.__name__, x)
    if known(axis) not in (None, 0, -1):
        raise Diagnostic("a vector has only one axis", "Leave `axis` out.")
    return _in_floats(context, helper, x)


@lowers(ast.MatMult)
def _matmul(context: Context, a: Any, b: Any) -> Any:
    if not all(is_vector(side) or is_matrix(side) for side in (a, b)):
        raise Diagnostic(
            f"`@` cannot take {describe(a)} and {describe(b)}",
            "It multiplies vectors and matrices, or the slices of a `kernel.tiles(...)` launch.",
        )
    if (columns := small_type(a).shape[-1]) != (rows := small_type(b).shape[0]):
        raise Diagnostic(
            f"`@` cannot multiply {small_type(a)} by {small_type(b)}: {columns} columns against {rows} rows",
            "Is a `.T` missing?",
        )
    if small_type(a).element.is_bool and small_type(b).element.is_bool:
        raise Diagnostic("`@` takes numbers, not bool", "Convert one side with `cb.i32(...)`.")
    left = entries(context, a) if is_matrix(a) else (entries(context, a),)
    right = entries(context, b) if is_matrix(b) else tuple((lane,) for lane in entries(context, b))
    result = context.call(linalg.product, [left, right], {})
    result = result if is_matrix(b) else tuple(row[0] for row in result)
    return from_entries(context, result if is_matrix(a) else result[0])


def _cross(context: Context, a: Any, b: Any) -> Any:
    return from_entries(context, context.call(linalg.cross, [_vector(context, "cross", v, 3) for v in (a, b)], {}))


def _outer(context: Context, a: Any, b: Any) -> Any:
    left, right = (_vector(context, "outer", v) for v in (a, b))
    return from_entries(context, tuple(tuple(binary(context, ast.Mult, x, y) for y in right) for x in left))


def _trace(context: Context, x: Any) -> Any:
    if not is_matrix(x):
        raise Diagnostic(f"`trace` takes a matrix, not {describe(x)}", "To add up a vector, write `sum(v)`.")
    return context.call(sum, [tuple(row[k] for k, row in enumerate(entries(context, x)) if k < len(row))], {})


def _eye(context: Context, n_rows: Any, n_cols: Any = None, *, k: Any = 0, dtype: Any = None) -> Any:
    type_ = vectors.matrix_type(context, F32 if dtype is None else dtype, n_rows, n_rows if n_cols is None else n_cols)
    above = constant_int(k, "the diagonal of `eye`")
    ones = (int(j - i == above) for i in range(type_.rows) for j in range(type_.columns))
    return vectors.construct_matrix(context, type_, *ones)


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{helper.__name__: functools.partial(_of_square, helper) for helper in linalg.SIZES},
    **{helper.__name__: functools.partial(_of_vector, helper) for helper in (linalg.vector_norm, linalg.normalize)},
    "cross": _cross,
    "eye": _eye,
    "matmul": _matmul,
    "outer": _outer,
    "trace": _trace,
}


def find(callee: Any, args: list[Any]) -> Callable[..., Any] | None:
    """The lowering of a tensor function that also takes vectors or matrices."""
    return None if Tile in map(type, args) else _FUNCTIONS.get(tile_functions.tensor_op_name(callee))
