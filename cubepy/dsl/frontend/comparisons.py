"""`==`, `<`, `is` and `in`. Integers compare by value, whatever their types."""

from __future__ import annotations

import ast
import enum
import functools
import math
import operator
from collections.abc import Callable
from typing import Any

from cubepy.dsl.classes import compares_fields
from cubepy.dsl.frontend import tiles
from cubepy.dsl.frontend.context import Context
from cubepy.dsl.frontend.operators import binary, combine, lanewise, negate, special_method, unfit
from cubepy.dsl.frontend.promotion import (
    as_number,
    coerce,
    common_typing,
    materialise,
    typing_of,
)
from cubepy.dsl.frontend.values import (
    Diagnostic,
    Dynamic,
    Struct,
    describe,
    has_lanes,
    is_matrix,
    is_number,
    is_scalar,
    is_vector,
    items_of,
)
from cubepy.dsl.function import Function
from cubepy.dsl.ir import Op
from cubepy.dsl.types import (
    BOOL,
    FragmentType,
    MatrixType,
    ScalarType,
    VectorType,
    find_dtype,
    promote,
    unsigned_like,
)

_COMPARISONS: dict[type, tuple[str, Op, Callable[[Any, Any], Any]]] = {
    ast.Eq: ("==", Op.EQ, operator.eq),
    ast.NotEq: ("!=", Op.NE, operator.ne),
    ast.Lt: ("<", Op.LT, operator.lt),
    ast.LtE: ("<=", Op.LE, operator.le),
    ast.Gt: (">", Op.GT, operator.gt),
    ast.GtE: (">=", Op.GE, operator.ge),
}
_REFLECTED = {Op.LT: Op.GT, Op.GT: Op.LT, Op.LE: Op.GE, Op.GE: Op.LE}


def compare(context: Context, kind: type, left: Any, right: Any) -> Any:
    if kind in (ast.Is, ast.IsNot):
        return _is_same(left, right) == (kind is ast.Is)
    if kind in (ast.In, ast.NotIn):
        found = _contains(context, right, left)
        return found if kind is ast.In else negate(context, found)
    symbol, op, on_host = _COMPARISONS[kind]
    if is_number(left) and is_number(right):
        return on_host(left, right)
    if has_lanes(left) and has_lanes(right):
        return lanewise(context, lambda a, b: _scalar_compare(context, op, on_host, a, b), left, right)
    if tiles.are_operands(left, right):
        return tiles.elementwise(context, functools.partial(compare, context, kind), left, right)
    for receiver, name, other in ((left, op.value, right), (right, _REFLECTED.get(op, op).value, left)):
        if (method := special_method(context, receiver, name)) is not None:
            return context.call(method, [receiver, other], {})
    if op is Op.NE and any(_inverts_own_eq(context, side) for side in (left, right)):
        return negate(context, compare(context, ast.Eq, left, right))
    if op not in (Op.EQ, Op.NE):
        raise unfit(symbol, left, right)
    equal = _equal(context, symbol, left, right)
    return equal if op is Op.EQ else negate(context, equal)


def _inverts_own_eq(context: Context, value: Any) -> bool:
    """A named tuple has a `!=` of its own, whatever its `==` is."""
    return special_method(context, value, "eq") is not None and value.cls.__ne__ is object.__ne__


def _is_same(left: Any, right: Any) -> bool:
    singletons = (type(None), ScalarType, enum.Enum, Function, type)
    if isinstance(left, singletons) or isinstance(right, singletons) or type(left) is type(right) is bool:
        return left is right
    raise Diagnostic("`is` compares only with None, dtypes and helpers", "Use `==`.")


def _equal(context: Context, symbol: str, left: Any, right: Any) -> Any:
    first, second = items_of(left), items_of(right)
    if type(left) is type(right) is Struct and left.cls is right.cls and compares_fields(left.cls):
        first, second = left.fields, right.fields
    if first is not None and second is not None:
        pairs = zip(first, second, strict=False)
        return len(first) == len(second) and combine(context, Op.AND, [_all_equal(context, a, b) for a, b in pairs])
    plain = (str, type(None), ScalarType, VectorType, MatrixType, FragmentType, enum.Enum, Function, type, range)
    if not all(isinstance(side, plain) or is_scalar(side) or type(side) is tuple for side in (left, right)):
        if left is None or right is None:
            return False
        raise unfit(symbol, left, right)
    if isinstance(left, ScalarType) or isinstance(right, ScalarType):
        return find_dtype(left) is find_dtype(right)
    return bool(left == right)


def _all_equal(context: Context, left: Any, right: Any) -> Any:
    """As an item of a tuple or struct, a vector is equal if all its lanes are."""
    equal = compare(context, ast.Eq, left, right)
    if is_matrix(equal):
        return combine(context, Op.AND, [context.call(all, [row], {}) for row in equal.fields])
    return context.call(all, [equal], {}) if is_vector(equal) else equal


def _contains(context: Context, container: Any, item: Any) -> Any:
    if (method := special_method(context, container, "contains")) is not None:
        return context.call(bool, [context.call(method, [container, item], {})], {})
    if isinstance(container, str) and isinstance(item, str):
        return item in container
    if isinstance(container, range) and is_scalar(item) and not typing_of(item).type.is_float:
        if not container:
            return False
        low, high = sorted((container[0], container[-1]))
        on_step = compare(
            context, ast.Eq, binary(context, ast.Mod, item, abs(container.step)), low % abs(container.step)
        )
        return combine(
            context, Op.AND, [compare(context, ast.GtE, item, low), compare(context, ast.LtE, item, high), on_step]
        )
    items = items_of(container)
    if items is None:
        raise Diagnostic(
            f"`in` cannot search {describe(container)}", "It searches tuples and constant ranges. Write a loop."
        )
    return combine(context, Op.OR, [compare(context, ast.Eq, item, candidate) for candidate in items])


def _scalar_compare(context: Context, op: Op, on_host: Callable[[Any, Any], Any], left: Any, right: Any) -> Any:
    build = context.build
    if float in (type(left), type(right)) and not all(typing_of(side).type.is_float for side in (left, right)):
        # A float may not hold the integer, so the constant becomes the whole number that gives the same answers.
        bound, is_left = (left, True) if type(left) is float else (right, False)
        if not math.isfinite(bound) or (op in (Op.EQ, Op.NE) and not bound.is_integer()):
            return Dynamic(build.constant(BOOL, on_host(bound, 0) if is_left else on_host(0, bound)))
        whole = math.ceil(bound) if (op in (Op.LT, Op.GE)) != is_left else math.floor(bound)
        left, right = (whole, right) if is_left else (left, whole)
    if any(typing_of(side).type.is_float for side in (left, right)):
        dtype = common_typing((left, right)).type
        return Dynamic(build.apply(op, coerce(context, left, dtype), coerce(context, right, dtype)))
    if is_number(left) or is_number(right):
        dtype = as_number(typing_of(right if is_number(left) else left)).type
        if not dtype.holds(left if is_number(left) else right):
            return on_host(*(side if is_number(side) else 0 for side in (left, right)))
    else:
        dtype = promote(as_number(typing_of(left)).type, as_number(typing_of(right)).type)
    if dtype is not None:
        return Dynamic(build.apply(op, coerce(context, left, dtype), coerce(context, right, dtype)))
    first, second = materialise(context, left), materialise(context, right)
    unsigned = unsigned_like(max(first.type, second.type, key=lambda t: t.size))
    negative = build.apply(Op.LT, first if first.type.is_signed else second, 0)
    if_negative = build.constant(BOOL, on_host(-1, 0) if first.type.is_signed else on_host(0, -1))
    otherwise = build.apply(op, build.convert(first, unsigned), build.convert(second, unsigned))
    return Dynamic(build.select(negative, if_negative, otherwise))
