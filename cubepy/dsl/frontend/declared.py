"""Holds values to their annotations. Above all, what is declared a vector becomes one, since `+` would join tuples."""

from __future__ import annotations

import itertools
import typing
from typing import Any

from cubepy.dsl.annotations import Array, ConstOf
from cubepy.dsl.classes import field_names, is_struct_class
from cubepy.dsl.fields import Unresolved, field_annotations, items_declared, options_of, unwrapped
from cubepy.dsl.frontend.arrays import element_name
from cubepy.dsl.frontend.context import Context
from cubepy.dsl.frontend.promotion import coerce, typing_of
from cubepy.dsl.frontend.values import (
    ArrayView,
    Diagnostic,
    Dynamic,
    Strength,
    Struct,
    Tile,
    Unusable,
    as_array,
    describe,
    is_matrix,
    is_number,
    is_scalar,
    is_vector,
    items_of,
    known,
    matrix_of,
)
from cubepy.dsl.ir import Constant
from cubepy.dsl.types import MatrixType, ScalarType, VectorType, find_dtype, promote

_LANE_COUNTS = (2, 3, 4, 8, 16)


def conform(context: Context, value: Any, annotation: Any, what: str) -> Any:
    """Hold a value to an annotation that names a cubepy type. Other annotations only document."""
    if annotation is None or annotation is Any:
        return value
    if isinstance(annotation, ScalarType):
        is_tile = type(value) is Tile and value.type.element is annotation
        return value if is_tile else _as_scalar(context, value, annotation, what)
    if annotation is Array or typing.get_origin(annotation) is Array:
        value, wanted = as_array(value), next(map(_element_declared, typing.get_args(annotation)), None)
        if not isinstance(value, ArrayView) or (wanted is not None and value.element != wanted):
            found = f"an array of {element_name(value.element)}" if isinstance(value, ArrayView) else describe(value)
            raise Diagnostic(
                f"{what} must be an array{f' of {element_name(wanted)}' * bool(wanted)}, not {found}",
                "Check the argument.",
            )
        return value
    if isinstance(annotation, ConstOf) and not _is_constant(context, value):
        raise Diagnostic(f"{what} is `Const`, but is given {describe(value)}", "Pass a compile-time value.")
    return with_vectors(context, value, annotation, what)


def _element_declared(annotation: Any) -> Any:
    is_compound = isinstance(declared := unwrapped(annotation), VectorType | MatrixType) or is_struct_class(declared)
    return declared if is_compound else find_dtype(annotation)


def _is_constant(context: Context, value: Any) -> bool:
    if is_matrix(value):
        return all(_is_constant(context, row) for row in value.fields)
    if is_vector(value):
        return all(isinstance(lane, Constant) for lane in context.build.lanes(value.value))
    return not isinstance(known(value), Dynamic | ArrayView)


def _as_scalar(context: Context, value: Any, wanted: ScalarType, what: str) -> Dynamic:
    if is_scalar(value):
        dtype, strength = typing_of(value)
        adapts = strength < Strength.STRONG and (wanted.is_float or not dtype.is_float)
        if (adapts and not wanted.is_bool) or promote(dtype, wanted) is wanted:
            return Dynamic(coerce(context, value, wanted))
    advice = f"Convert it with `cb.{wanted}(...)`, or drop the annotation to take any type."
    raise Diagnostic(f"{what} is annotated {wanted}, but is {describe(value)}", advice)


def make_struct(context: Context, declared: Any, fields: tuple[Any, ...]) -> Struct:
    """Every struct is made here. `declared` is its class, perhaps with generic arguments."""
    cls, annotations = typing.get_origin(declared) or declared, field_annotations(declared)
    named = zip(field_names(cls), fields, strict=True)
    return Struct(
        cls, tuple(with_vectors(context, x, annotations.get(n), f"field `{n}` of `{cls.__name__}`") for n, x in named)
    )


def with_vectors(context: Context, value: Any, annotation: Any, what: str) -> Any:
    """`value`, with a vector or a matrix wherever the annotation has one."""
    if isinstance(annotation, ConstOf):
        annotation = annotation.inner
    if isinstance(annotation, type | ScalarType | None) or value is None or type(value) is Unusable:
        return value
    annotation = unwrapped(annotation)
    if isinstance(annotation, VectorType):
        return _as_vector(context, value, annotation, what)
    if isinstance(annotation, MatrixType):
        return _as_matrix(context, value, annotation, what)
    if isinstance(annotation, Unresolved) and _may_hold_vector(value):
        raise Diagnostic(
            f"the annotation `{annotation.text}` of {what} cannot be evaluated, so its tuple may be meant as a vector",
            "Define or import what it names at the top of the file, and not only under TYPE_CHECKING.",
        )
    if len(options := options_of(annotation)) == 1:
        return with_vectors(context, value, options[0], what)
    if type(value) is Struct and value.cls is typing.get_origin(annotation):
        return make_struct(context, annotation, value.fields)
    if type(value) is not tuple:
        return value
    if options:
        return with_vectors(context, value, _option_for(value, options), what)
    if (parts := items_declared(annotation)) is None:
        return value
    each = itertools.repeat(parts[0]) if parts[-1] is ... else itertools.chain(parts, itertools.repeat(None))
    return tuple(with_vectors(context, item, next(each), f"item {k} of {what}") for k, item in enumerate(value))


def _option_for(items: tuple[Any, ...], options: tuple[Any, ...]) -> Any:
    """The first member of a union that takes this tuple."""
    for option in map(unwrapped, options):
        if isinstance(option, VectorType) and option.lanes == len(items) and all(map(is_scalar, items)):
            return option
        if isinstance(option, MatrixType) and option.rows == len(items) and not any(map(is_scalar, items)):
            return option
        if (parts := items_declared(option)) is not None and (parts[-1] is ... or len(parts) == len(items)):
            return option
    return None


def _may_hold_vector(value: Any) -> bool:
    if type(value) is not tuple:
        return False
    return (len(value) in _LANE_COUNTS and all(map(is_scalar, value))) or any(map(_may_hold_vector, value))


def _as_matrix(context: Context, value: Any, wanted: MatrixType, what: str) -> Struct:
    rows = value.fields if is_matrix(value) else (value,) * wanted.rows if is_number(value) else items_of(value)
    if rows is None or len(rows) != wanted.rows or (not is_number(value) and any(map(is_scalar, rows))):
        raise Diagnostic(
            f"{what} is annotated {wanted}, but is {describe(value)}",
            f"Give it a matrix, or a tuple of {wanted.rows} rows.",
        )
    return matrix_of([_as_vector(context, row, wanted.row, f"a row of {what}") for row in rows])


def _as_vector(context: Context, value: Any, wanted: VectorType, what: str) -> Dynamic:
    if is_vector(value) and value.type == wanted:
        return typing.cast(Dynamic, value)
    if is_vector(value):
        lanes: Any = [Dynamic(lane) for lane in context.build.lanes(value.value)]
    else:
        lanes = (value,) * wanted.lanes if is_number(value) else items_of(value)
    if lanes is None or len(lanes) != wanted.lanes:
        raise Diagnostic(
            f"{what} is annotated {wanted}, but is {describe(value)}",
            f"Give it a vector, or a tuple of {wanted.lanes} numbers.",
        )
    scalars = [_as_scalar(context, lane, wanted.element, f"a lane of {what}") for lane in lanes]
    return Dynamic(context.build.construct([scalar.value for scalar in scalars]))
