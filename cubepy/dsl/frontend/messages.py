"""`print`, `assert` and f-strings: the device sends the numbers, and the host formats them."""

from __future__ import annotations

import ast
import enum
from typing import Any

from cubepy.dsl import intrinsics
from cubepy.dsl.classes import field_names
from cubepy.dsl.frontend.context import Context, lowers
from cubepy.dsl.frontend.promotion import coerce, materialise
from cubepy.dsl.frontend.values import (
    Diagnostic,
    Dynamic,
    FormatString,
    Struct,
    describe,
    is_matrix,
    is_number,
    is_scalar,
)
from cubepy.dsl.ir import Op, Value
from cubepy.dsl.ir.nodes import Field, Site
from cubepy.dsl.types import I32, ScalarType, VectorType

MAX_FAULT_VALUES = 4
MAX_PRINT_VALUES = 64

Pieces = list[Any]


def pieces_of(context: Context, value: Any, quoted: bool = False) -> Pieces:
    """What `str(value)` would show, or `repr(value)` if `quoted`."""
    if isinstance(value, FormatString) and not quoted:
        return list(value.pieces)
    if type(value) is int and abs(value) >> 4096:
        raise Diagnostic(f"{describe(value)} is too long to print", "Print something shorter.")
    if is_number(value) or isinstance(value, str | range | ScalarType | enum.Enum | None):
        return [repr(value) if quoted else str(value)]
    if is_scalar(value):
        return [(value, None)]
    if type(value) is Dynamic and isinstance(value.type, VectorType):
        value = tuple(map(Dynamic, context.build.lanes(value.value)))
    value = value.fields if is_matrix(value) else value
    if isinstance(value, Struct):
        opening, labels, items, closing = (
            f"{value.cls.__name__}(",
            [f"{n}=" for n in field_names(value.cls)],
            value.fields,
            ")",
        )
    elif isinstance(value, tuple):
        opening, labels, items, closing = "(", [""] * len(value), value, ",)" if len(value) == 1 else ")"
    else:
        raise Diagnostic(
            f"{describe(value)} cannot be printed", "Print numbers, strings and tuples; index an array first."
        )
    pieces: Pieces = [opening]
    for k, (label, item) in enumerate(zip(labels, items, strict=True)):
        pieces += [", " * bool(k) + label, *pieces_of(context, item, quoted=True)]
    return [*pieces, closing]


def f_string(context: Context, node: ast.JoinedStr) -> str | FormatString:
    pieces: Pieces = []
    for part in node.values:
        if not isinstance(part, ast.FormattedValue):
            pieces.append(context.evaluate(part))
            continue
        value = context.evaluate(part.value)
        spec = context.evaluate(part.format_spec) if part.format_spec else ""
        if not isinstance(spec, str):
            raise Diagnostic("a format must be known at compile time", "Write the width and precision as constants.")
        if not spec:
            pieces += pieces_of(context, value, quoted=part.conversion in (ord("r"), ord("a")))
        elif part.conversion != -1 or not (is_scalar(value) or isinstance(value, str)):
            raise Diagnostic("only a plain number or string takes a format here", "Format each number by itself.")
        else:
            pieces.append(_formatted(value, spec))
    return "".join(pieces) if all(isinstance(piece, str) for piece in pieces) else FormatString(tuple(pieces))


def _formatted(value: Any, spec: str) -> Any:
    digits = "".join(c if c.isdigit() else " " for c in spec).split()
    try:
        if any(len(number) > 3 for number in digits):
            raise ValueError("it is too wide")
        sample = format(value.type(0).item() if type(value) is Dynamic else value, spec)
    except (ValueError, OverflowError) as error:
        raise Diagnostic(
            f"the format `{spec}` does not suit {describe(value)}: {error}", "Use one that Python takes."
        ) from None
    return (value, spec) if type(value) is Dynamic else sample


def _report(context: Context, kind: str, pieces: Pieces, limit: int) -> None:
    values = [piece[0].value for piece in pieces if not isinstance(piece, str)]
    if len(values) > limit:
        raise Diagnostic(f"this message has {len(values)} run-time values, and the limit is {limit}", "Show fewer.")
    template = tuple(p if isinstance(p, str) else Field(p[0].type.name, p[1]) for p in pieces)
    context.build.emit(Op.REPORT, None, values, Site(kind, template))


def located(context: Context, pieces: Pieces) -> Pieces:
    place = context.location.in_user_code()
    return [f"{place.short}: in kernel `{context.frames[0].function._name}`, ", *pieces, "\n" + place.excerpt()]


def fail(context: Context, kind: str, pieces: Pieces) -> None:
    _report(context, kind, located(context, pieces) if kind == "assert" else pieces, MAX_FAULT_VALUES)


def fail_unless(context: Context, condition: Value, kind: str, pieces: Pieces) -> None:
    with context.build.when(context.build.invert(condition)):
        fail(context, kind, pieces)


@lowers(intrinsics.check_index)
def _check_index(context: Context, value: Any, length: Any, what: str) -> None:
    index, limit = Dynamic(materialise(context, value)), Dynamic(coerce(context, length, I32))
    message = [f"{what} ", (index, None), " is out of range for length ", (limit, None)]
    fail_unless(context, context.build.is_below(index.value, limit.value), "bounds", message)


@lowers(intrinsics.check_range)
def _check_range(context: Context, fits: Any, message: str) -> None:
    fail_unless(context, materialise(context, fits), "range", [message])


@lowers(print)
def _print(context: Context, *values: Any, sep: Any = " ", end: Any = "\n", flush: Any = False) -> None:
    if not isinstance(sep, str | None) or not isinstance(end, str | None):
        raise Diagnostic("`sep` and `end` must be constant strings", "Put run-time values in an f-string.")
    pieces: Pieces = []
    for k, value in enumerate(values):
        pieces += [(" " if sep is None else sep) * bool(k), *pieces_of(context, value)]
    _report(context, "print", [*pieces, "\n" if end is None else end], MAX_PRINT_VALUES)
