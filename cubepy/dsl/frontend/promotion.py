"""Which type numbers take when they meet, and how a value is brought to a type."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import BuiltinFunctionType, FunctionType
from typing import Any, NamedTuple

from cubepy.dsl.frontend.context import Context
from cubepy.dsl.frontend.values import Choices, Diagnostic, Dynamic, Method, Strength, describe, is_number, is_scalar
from cubepy.dsl.function import Function
from cubepy.dsl.ir import Op, Value
from cubepy.dsl.types import (
    BOOL,
    F32,
    F64,
    I32,
    I64,
    U32,
    U64,
    FragmentType,
    ScalarType,
    Type,
    VectorType,
    element_of,
    lanes_of,
    promote,
    widened,
    with_lanes,
)

_MAX_COMBINATIONS = 256  # of the choices of an operator's operands

_plain_float = ContextVar("plain_float", default=F32)


@contextmanager
def plain_floats(dtype: ScalarType) -> Iterator[None]:
    """Set the type of the floats that nothing gives a width: literals, and those made from integers."""
    token = _plain_float.set(dtype)
    try:
        yield
    finally:
        _plain_float.reset(token)


class Typing(NamedTuple):
    type: Any
    strength: Strength


_SMALL_LITERAL = Typing(I32, Strength.LITERAL)


def typing_of(value: Any) -> Typing:
    if type(value) is int:
        if I32.holds(value):
            return _SMALL_LITERAL
        return Typing(next((t for t in (U32, I64) if t.holds(value)), U64), Strength.LITERAL)
    if type(value) is bool:
        return Typing(BOOL, Strength.STRONG)
    if type(value) is float:
        return Typing(_plain_float.get(), Strength.LITERAL)
    # Only the default types can still give way once they are in a register.
    return Typing(value.type, value.strength if value.type in (I32, F32, F64) else Strength.STRONG)


def meet(left: Typing, right: Typing) -> Typing:
    if left.type == right.type:
        return max(left, right, key=lambda typing: typing.strength)
    if isinstance(left.type, ScalarType) and isinstance(right.type, ScalarType):
        return _meet_scalars(left, right)
    lanes = {lanes_of(left.type), lanes_of(right.type)} - {1}
    if len(lanes) != 1 or FragmentType in (type(left.type), type(right.type)):
        raise Diagnostic(f"{left.type} and {right.type} do not combine", "Give both the same type.")
    element = meet(*(Typing(element_of(side.type), side.strength) for side in (left, right))).type
    return Typing(with_lanes(element, lanes.pop()), Strength.STRONG)


def _meet_scalars(left: Typing, right: Typing) -> Typing:
    if BOOL in (left.type, right.type):
        return right if left.type is BOOL else left
    weaker, firmer = sorted((left, right), key=lambda typing: typing.strength)
    if left.type.is_float == right.type.is_float and weaker.strength is not Strength.STRONG:
        if weaker.strength is firmer.strength:
            return max(left, right, key=lambda typing: typing.type.highest)
        if weaker.strength is Strength.DERIVED:
            return Typing(widened(firmer.type), firmer.strength)
        if weaker.strength is Strength.LITERAL or left.type.is_float or firmer.type.size >= 4:
            return firmer
    promoted = promote(left.type, right.type)
    if promoted is None:
        raise Diagnostic(
            f"{left.type} and {right.type} have no common type",
            f"Say which is meant: convert one side with `cb.{left.type}(...)` or `cb.{right.type}(...)`.",
        )
    if weaker.type is F64 and weaker.strength < Strength.STRONG:
        return Typing(F64, min(firmer.strength, Strength.DERIVED))
    return Typing(promoted, firmer.strength)


def common_typing(values: Any) -> Typing:
    first, *rest = (typing_of(value) for value in values)
    for typing in rest:
        first = meet(first, typing)
    return Typing(I32, Strength.STRONG) if any(may_outgrow(value, first.type) for value in values) else first


def choices_of(value: Any) -> Choices:
    if type(value) in (bool, int):
        return frozenset([int(value)])
    if type(value) is not float and value.type is BOOL:
        return frozenset([0, 1])
    return value.choices if typing_of(value) == _SMALL_LITERAL else None


def any_of(values: Iterable[Any]) -> Choices:
    """The choices of a value that is one of these."""
    each = [choices_of(value) for value in values]
    return frozenset().union(*filter(None, each)) if all(each) else None


def outcomes(function: Callable[..., Any], *operands: Any) -> Choices:
    """The choices of a value that `function` computes from these."""
    each = [choices_of(operand) or () for operand in operands]
    if not 0 < math.prod(map(len, each)) <= _MAX_COMBINATIONS:
        return None
    results = frozenset(itertools.starmap(function, itertools.product(*each)))
    return results if all(type(result) is int and I32.holds(result) for result in results) else None


def may_outgrow(value: Any, type_: Any) -> bool:
    """Whether an integer made of literals, such as a count, must not take this narrow type, as an index would not."""
    is_narrow = isinstance(type_, ScalarType) and type_.is_integer and type_.size < 4
    return is_narrow and typing_of(value) == _SMALL_LITERAL and choices_of(value) is None


def as_float(typing: Typing) -> Typing:
    if typing.type.is_float:
        return typing
    dtype = _plain_float.get()
    return Typing(dtype, min(typing.strength, Strength.DERIVED) if dtype is F64 else typing.strength)


def as_number(typing: Typing) -> Typing:
    """Bools count as 0 and 1 in arithmetic."""
    return Typing(I32, Strength.WEAK) if typing.type is BOOL else typing


def coerce(context: Context, value: Any, type_: Type) -> Value:
    """`value` as IR of type `type_`. An integer literal must fit; all else converts as a cast does."""
    build = context.build
    if type(value) is Dynamic and value.type == type_:
        return value.value
    if isinstance(type_, ScalarType) and is_number(value):
        if type(value) is int and type_.is_integer and not type_.holds(value):
            raise _too_large(describe(value), type_)
        if type(value) is int and abs(value) >> 1023:
            raise Diagnostic(f"{describe(value)} is too large for a float", "Use `math.inf`.")
        return build.constant(type_, value)
    if isinstance(type_, ScalarType) and is_scalar(value):
        if type_.is_integer and (
            too_large := [choice for choice in choices_of(value) or () if not type_.holds(choice)]
        ):
            raise _too_large(f"this may be {min(too_large, key=abs)}, which", type_)
        return build.convert(value.value, type_)
    if isinstance(type_, VectorType) and is_scalar(value):
        return build.construct([coerce(context, value, type_.element)] * type_.lanes)
    if isinstance(type_, VectorType) and type(value) is Dynamic and lanes_of(value.type) == type_.lanes:
        return build.construct([build.convert(lane, type_.element) for lane in build.lanes(value.value)])
    raise Diagnostic(f"expected a value of type {type_}, not {describe(value)}", _advice_for(value))


def _too_large(what: str, dtype: ScalarType) -> Diagnostic:
    return Diagnostic(
        f"{what} does not fit in {dtype}",
        f"{dtype} holds {dtype.lowest} to {dtype.highest}. Convert the other operand to a type "
        f"that holds it, or wrap the number on purpose with `cb.{dtype}(...)`.",
    )


def wrapping(value: Any) -> Any:
    """`value`, which `coerce` then wraps into any type."""
    return Dynamic(value.value) if type(value) is Dynamic else value


def _advice_for(value: Any) -> str:
    if type(value) is Dynamic and isinstance(value.type, VectorType):
        return "Take one lane with `v[k]`, or use vectors of the same length."
    if isinstance(value, FunctionType | BuiltinFunctionType | Function | Method):
        return "Add `()` to call it."
    if value is None:
        return "Does a helper lack its `return`?"
    return "Index an array or tuple to get one of its elements."


def materialise(context: Context, value: Any) -> Value:
    """A number as IR of its own default type."""
    return coerce(context, value, typing_of(value).type)


def require_scalar(value: Any, what: str) -> None:
    if not is_scalar(value):
        raise Diagnostic(f"{what} must be a number, not {describe(value)}", _advice_for(value))


def require_integer(value: Any, what: str) -> None:
    require_scalar(value, what)
    dtype = typing_of(value).type
    if not dtype.is_integer:
        advice = "Convert it with `int(...)`." + (" Note that `/` gives a float; `//` does not." * dtype.is_float)
        raise Diagnostic(f"{what} must be an integer, not {describe(value)}", advice)


def nonzero(context: Context, value: Value) -> Value:
    return value if value.type is BOOL else context.build.apply(Op.NE, value, 0)
