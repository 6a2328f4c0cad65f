"""Python's arithmetic and truth on numbers and vectors, at compile time where both sides are known."""

from __future__ import annotations

import ast
import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from cubepy.dsl.frontend import tile_products, tiles
from cubepy.dsl.frontend.context import LOWERINGS, MAX_UNROLL, Context
from cubepy.dsl.frontend.promotion import (
    as_float,
    as_number,
    coerce,
    common_typing,
    nonzero,
    outcomes,
    typing_of,
    wrapping,
)
from cubepy.dsl.frontend.values import (
    ArrayView,
    Diagnostic,
    Dynamic,
    Strength,
    Struct,
    Tile,
    checked_tuple,
    describe,
    has_lanes,
    is_matrix,
    is_number,
    is_scalar,
    is_vector,
    items_of,
    known,
    matrix_of,
)
from cubepy.dsl.function import Function
from cubepy.dsl.ir import Constant, Op, Value
from cubepy.dsl.types import (
    BOOL,
    I32,
    FragmentType,
    ScalarType,
    VectorType,
    lanes_of,
)

_MAX_CONSTANT_BITS = 4096

# Symbol, method name, instruction, and the Python function.
_BINARY: dict[type, tuple[str, str, Op, Callable[[Any, Any], Any]]] = {
    ast.Add: ("+", "add", Op.ADD, operator.add),
    ast.Sub: ("-", "sub", Op.SUB, operator.sub),
    ast.Mult: ("*", "mul", Op.MUL, operator.mul),
    ast.Div: ("/", "truediv", Op.DIV, operator.truediv),
    ast.FloorDiv: ("//", "floordiv", Op.FLOOR_DIV, operator.floordiv),
    ast.Mod: ("%", "mod", Op.MOD, operator.mod),
    ast.Pow: ("**", "pow", Op.POW, operator.pow),
    ast.LShift: ("<<", "lshift", Op.SHL, operator.lshift),
    ast.RShift: (">>", "rshift", Op.SHR, operator.rshift),
    ast.BitAnd: ("&", "and", Op.AND, operator.and_),
    ast.BitOr: ("|", "or", Op.OR, operator.or_),
    ast.BitXor: ("^", "xor", Op.XOR, operator.xor),
}
_BITWISE = (Op.AND, Op.OR, Op.XOR)
_SHIFTS = (Op.SHL, Op.SHR)


def lanewise(context: Context, function: Callable[..., Any], *operands: Any) -> Any:
    """`function` of scalars, applied to each lane if any operand is a vector. With a matrix, a vector is every row."""
    if heights := {len(operand.fields) for operand in operands if is_matrix(operand)}:
        if len(heights) > 1:
            raise Diagnostic(
                f"matrices of {' and '.join(map(str, sorted(heights)))} rows do not combine", "Give them one shape."
            )
        rows = ([o.fields[k] if is_matrix(o) else o for o in operands] for k in range(heights.pop()))
        return matrix_of([lanewise(context, function, *row) for row in rows])
    for operand in operands:
        if type(operand) is Dynamic and isinstance(operand.type, FragmentType):
            raise Diagnostic(
                "fragments have no arithmetic", "Use `cb.mma`, or store the fragment and work on its elements."
            )
    widths = {lanes_of(operand.type) for operand in operands if type(operand) is Dynamic} - {1}
    if not widths:
        return function(*operands)
    if len(widths) > 1:
        raise Diagnostic(
            f"vectors of {' and '.join(map(str, sorted(widths)))} lanes do not combine", "Give them one length."
        )
    results = [function(*(lane_of(context, operand, k) for operand in operands)) for k in range(widths.pop())]
    return make_vector(context, results)


def lane_of(context: Context, value: Any, lane: int) -> Any:
    return Dynamic(context.build.extract(value.value, lane)) if is_vector(value) else value


def make_vector(context: Context, lanes: list[Any]) -> Dynamic:
    dtype = common_typing(lanes).type
    if len(lanes) > 4 and len(lanes) * dtype.size > 16:
        raise Diagnostic(
            f"a vector of {len(lanes)} {dtype} is too wide", "Work on its lanes one by one, or use 4 lanes."
        )
    return Dynamic(context.build.construct([coerce(context, lane, dtype) for lane in lanes]))


def unfit(symbol: str, *operands: Any) -> Diagnostic:
    advice = "Operators work on numbers and vectors."
    if any(isinstance(operand, ArrayView) for operand in operands):
        advice = "A kernel works on one element at a time: index the array, as in `x[i]`."
    elif any(isinstance(operand, str) for operand in operands):
        advice = "To put a number in a string, write an f-string."
    return Diagnostic(f"`{symbol}` cannot take {' and '.join(map(describe, operands))}", advice)


def _overload(context: Context, value: Any, method: str) -> Any:
    return context.captures.members(value.cls).get(f"__{method}__") if isinstance(value, Struct) else None


def special_method(context: Context, value: Any, method: str) -> Function | None:
    """A struct's `__method__`, if it is a helper."""
    return found if isinstance(found := _overload(context, value, method), Function) else None


def _overloaded(context: Context, method: str, left: Any, right: Any, in_place: bool) -> Callable[[], Any] | None:
    choices = [(left, method, right), (right, "r" + method, left)]
    is_subclass = type(left) is type(right) is Struct and issubclass(right.cls, left.cls)
    if is_subclass and _overload(context, right, "r" + method) is not _overload(context, left, "r" + method):
        choices.reverse()  # Python asks the subclass first
    for receiver, name, other in [(left, "i" + method, right)] * in_place + choices:
        if (overload := _overload(context, receiver, name)) is not None:
            return functools.partial(context.call, overload, [receiver, other], {})
    return None


def binary(context: Context, kind: type, left: Any, right: Any, in_place: bool = False) -> Any:
    if kind is ast.MatMult:
        if (overloaded := _overloaded(context, "matmul", left, right, in_place)) is not None:
            return overloaded()
        is_of_tiles = context.has_tiles and not any(is_vector(side) or is_matrix(side) for side in (left, right))
        return (tile_products.matmul if is_of_tiles else LOWERINGS[ast.MatMult])(context, left, right)
    symbol, method, op, on_host = _BINARY[kind]
    if has_lanes(left) and has_lanes(right):
        if is_number(left) and is_number(right):
            return _constant_binary(symbol, op, on_host, left, right)
        result = lanewise(context, lambda a, b: _scalar_binary(context, symbol, op, a, b), left, right)
        if type(result) is Dynamic and result.strength is Strength.LITERAL and result.type is I32:
            result.choices = outcomes(functools.partial(_on_i32, op, on_host), left, right)
        return result
    if tiles.are_operands(left, right):
        return tiles.elementwise(context, functools.partial(_on_elements, context, kind), left, right)
    if (overloaded := _overloaded(context, method, left, right, in_place)) is not None:
        return overloaded()
    first, second = map(_as_sequence_or_count, (left, right))
    if op is Op.MUL and type(first) is int:
        first, second = second, first
    if isinstance(first, tuple | str):
        joined = op is Op.ADD and type(first) is type(second)
        if joined or (op is Op.MUL and type(second) is int):
            if (len(first) + len(second) if joined else len(first) * second) > MAX_UNROLL:
                raise Diagnostic(f"the result has more than {MAX_UNROLL:,} items", "Use `cb.local` for a large array.")
            result = on_host(first, second if joined else min(max(second, 0), MAX_UNROLL))
            return checked_tuple(result) if type(result) is tuple else result
    raise unfit(symbol, left, right)


def _on_elements(context: Context, kind: type, left: Any, right: Any) -> Any:
    """NumPy's bools stay bools, where Python's count as numbers."""
    if typing_of(left).type is typing_of(right).type is BOOL:
        if kind is ast.Sub:
            raise Diagnostic("tiles of bool cannot be subtracted", "Use `^`, or convert one with `.astype(i32)`.")
        kind = ast.BitOr if kind is ast.Add else ast.BitAnd if kind is ast.Mult else kind
    return binary(context, kind, left, right)


def _on_i32(op: Op, on_host: Callable[[Any, Any], Any], left: int, right: int) -> Any:
    """None where a kernel departs from Python."""
    departs = not 0 <= right < 32 if op in (*_SHIFTS, Op.POW) else right == 0 and op in (Op.FLOOR_DIV, Op.MOD)
    return None if departs else on_host(left, right)


def _as_sequence_or_count(value: Any) -> Any:
    items = items_of(value)
    return known(value) if items is None else items


def _constant_binary(symbol: str, op: Op, on_host: Callable[[Any, Any], Any], left: Any, right: Any) -> Any:
    integers = type(left) is not float and type(right) is not float
    if not integers and op in _BITWISE + _SHIFTS:
        raise Diagnostic(f"`{symbol}` takes integers, not floats", _bitwise_advice(op))
    if op in _SHIFTS and right < 0:
        raise Diagnostic("the shift count is negative", "Shift the other way.")
    if integers:
        bits = left.bit_length()
        grown = {Op.POW: bits * right if abs(left) > 1 else 0, Op.SHL: bits + right, Op.MUL: bits + right.bit_length()}
        if grown.get(op, 0) > _MAX_CONSTANT_BITS:
            raise Diagnostic(f"this constant has more than {_MAX_CONSTANT_BITS} bits", "Use a float.")
        if right == 0 and op in (Op.FLOOR_DIV, Op.MOD):
            return 0
    try:
        result = on_host(left, right)
    except (ZeroDivisionError, OverflowError):
        result = None
    if is_number(result):
        return result
    if any(type(side) is int and abs(side) >> 1023 for side in (left, right)):
        raise Diagnostic("this constant is too large for a float", "Use `math.inf`.")
    with np.errstate(all="ignore"):  # where Python raises or turns complex, floats follow NumPy
        return float(on_host(np.float64(left), np.float64(right)))


def _bitwise_advice(op: Op) -> str:
    if op in (Op.AND, Op.OR):
        return f"To join comparisons, write `{op.name.lower()}`. For the bits of a float, use `cb.bitcast`."
    if op is Op.XOR:
        return "For a power, write `**`."
    return "Convert with `int(...)`, or take the bits with `cb.bitcast`."


def _scalar_binary(context: Context, symbol: str, op: Op, left: Any, right: Any) -> Any:
    build = context.build
    if op in _BITWISE + _SHIFTS and any(typing_of(side).type.is_float for side in (left, right)):
        raise Diagnostic(f"`{symbol}` takes integers, not floats", _bitwise_advice(op))
    if op in _SHIFTS:
        # The count has no say in the type, except that a literal being shifted takes it.
        typing = as_number(
            common_typing((left, right)) if typing_of(left).strength < Strength.STRONG else typing_of(left)
        )
        count = (
            build.constant(typing.type, right) if is_number(right) else coerce(context, wrapping(right), typing.type)
        )
        return Dynamic(build.apply(op, coerce(context, left, typing.type), count), typing.strength)
    if op is Op.DIV and not any(typing_of(side).type.is_float for side in (left, right)):
        typing = as_float(max(typing_of(left), typing_of(right), key=lambda t: t.strength))
    else:
        typing = common_typing((left, right))
    if op not in _BITWISE:
        typing = as_number(typing)
    if op is Op.POW:
        exponent = known(right)
        if is_number(exponent) and exponent < 0:
            typing = as_float(typing)
        if exponent in (0, 1, 2, 3, 4) and is_number(exponent):
            return Dynamic(_small_power(context, coerce(context, left, typing.type), int(exponent)), typing.strength)
    first, second = (coerce(context, side, typing.type) for side in (left, right))
    return Dynamic(build.apply(op, first, second), typing.strength)


def _small_power(context: Context, base: Value, exponent: int) -> Value:
    if exponent < 2:
        return base if exponent else context.build.constant(base.type, 1)
    return context.build.mul(
        _small_power(context, base, exponent // 2), _small_power(context, base, (exponent + 1) // 2)
    )


def unary(context: Context, kind: type[ast.unaryop], operand: Any) -> Any:
    symbol, method = {ast.USub: ("-", "neg"), ast.UAdd: ("+", "pos"), ast.Invert: ("~", "invert")}[kind]
    if (overload := _overload(context, operand, method)) is not None:
        return context.call(overload, [operand], {})
    if type(operand) is Tile and operand.type.element is BOOL:
        if kind is not ast.Invert:
            raise Diagnostic(f"`{symbol}` cannot take a tile of bool", "Use `~`, or convert it with `.astype(i32)`.")
        return tiles.elementwise(context, functools.partial(negate, context), operand)
    if type(operand) is Tile:
        return tiles.elementwise(context, functools.partial(unary, context, kind), operand)
    if not has_lanes(operand):
        raise unfit(symbol, operand)

    def scalar(value: Any) -> Any:
        typing = typing_of(value)
        if kind is ast.Invert and typing.type is BOOL:
            raise Diagnostic(
                "`~` on a bool means one thing in Python and another in NumPy", "Write `not`, or `^ True`."
            )
        if kind is ast.Invert and typing.type.is_float:
            raise Diagnostic("`~` takes an integer, not a float", _bitwise_advice(Op.NOT))
        if is_number(value):
            return getattr(operator, method)(value)
        dtype, strength = as_number(typing)
        number = coerce(context, value, dtype)
        op = {ast.USub: Op.NEG, ast.Invert: Op.NOT}.get(kind)
        choices = outcomes(getattr(operator, method), value) if strength is Strength.LITERAL else None
        return Dynamic(number if op is None else context.build.apply(op, number), strength, choices)

    return lanewise(context, scalar, operand)


def truth(context: Context, value: Any) -> bool | Value:
    """Python's `bool(value)`: a bool if it is known now, else IR."""
    if is_scalar(value) and not is_number(known(value)):
        condition = nonzero(context, value.value)
        return bool(condition.value) if isinstance(condition, Constant) else condition
    if isinstance(known(value), bool | int | float | str | tuple | range | ScalarType | Function | None):
        return bool(known(value))
    if (method := special_method(context, value, "bool")) is not None:
        return truth(context, context.call(method, [value], {}))
    if isinstance(value, Dynamic) and isinstance(value.type, VectorType):
        raise Diagnostic("a vector is neither true nor false", "Use `any(...)`, `all(...)` or `cb.where`.")
    if type(value) is Tile:
        raise Diagnostic("a tile is neither true nor false", "Use `.any()`, `.all()` or `cb.where`; and `&` or `|`.")
    advice = "Test one of its elements, or its `len`." if isinstance(value, ArrayView) else "Compare it with something."
    raise Diagnostic(f"{describe(value)} is neither true nor false", advice)


def as_bool(condition: bool | Value) -> Any:
    """A condition as a value of the language."""
    return condition if isinstance(condition, bool) else Dynamic(condition)


def negate(context: Context, value: Any) -> Any:
    condition = truth(context, value)
    return not condition if isinstance(condition, bool) else Dynamic(context.build.invert(condition))


def combine(context: Context, op: Op, values: list[Any]) -> Any:
    """The `AND` or `OR` of the truth of values that are already computed."""
    result: Value = context.build.constant(BOOL, op is Op.AND)
    for value in values:
        result = context.build.apply(op, result, truth(context, value))
    return known(Dynamic(result))
