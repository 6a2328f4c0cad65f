"""The numbers within an array's element. A vector, a matrix or a struct is read and written one number at a time."""

from __future__ import annotations

import itertools
from dataclasses import replace
from typing import Any

from cubepy.dsl.classes import field_names
from cubepy.dsl.frontend.context import Context
from cubepy.dsl.frontend.values import (
    ArrayView,
    Diagnostic,
    Dynamic,
    Struct,
    describe,
    is_matrix,
    is_scalar,
    is_vector,
    items_of,
    matrix_of,
)


def indices_of(index: Any) -> tuple[Any, ...]:
    return (index,) if (items := items_of(index)) is None else items


def fields(array: ArrayView) -> dict[str, ArrayView]:
    """The array of each field, if it holds structs."""
    if array.fields is None:
        return {}
    named = zip(field_names(array.fields.cls), array.fields.fields, strict=True)
    return {name: replace(field, flat=array.flat) for name, field in named}


def positions(array: ArrayView, index: Any) -> tuple[tuple[int, ...], list[tuple[Any, ...]]]:
    """The shape that an index leaves of an element, and the full index of each number in it."""
    indices = indices_of(index)
    shape = array.item[len(indices) - array.rank :] if len(indices) >= array.rank else ()
    return shape, [(*indices, *inner) for inner in itertools.product(*map(range, shape))]


def assembled(context: Context, shape: tuple[int, ...], numbers: list[Dynamic]) -> Any:
    if not shape:
        return numbers[0]
    values, width = [number.value for number in numbers], shape[-1]
    rows = [Dynamic(context.build.construct(values[k : k + width])) for k in range(0, len(values), width)]
    return rows[0] if len(shape) == 1 else matrix_of(rows)


def numbers_of(context: Context, array: ArrayView, shape: tuple[int, ...], value: Any) -> list[Any]:
    """What to write to each of `positions`. A number stands for all of them, and a tuple for a vector."""
    if not shape:
        return [value]
    if is_scalar(value):
        parts: Any = (value,) * shape[0]
    elif is_vector(value) and len(shape) == 1:
        parts = [Dynamic(lane) for lane in context.build.lanes(value.value)]
    else:
        parts = value.fields if is_matrix(value) and len(shape) == 2 else items_of(value)
        parts = None if len(shape) == 2 and any(map(is_scalar, parts or ())) else parts
    if parts is None or len(parts) != shape[0]:
        raise Diagnostic(
            f"`{array.memory.name}` holds {array.element}, but is given {describe(value)}",
            "Give a value of that shape, or one number for all of it.",
        )
    return [number for part in parts for number in numbers_of(context, array, shape[1:], part)]


def field_values(array: ArrayView, value: Any) -> tuple[Any, ...]:
    cls = array.element
    if type(value) is not Struct or value.cls is not cls:
        raise Diagnostic(
            f"this array holds `{cls.__name__}`, but is given {describe(value)}",
            f"Give a `{cls.__name__}`, or assign to one field, as in `x[i].{field_names(cls)[0]} = ...`.",
        )
    return value.fields
