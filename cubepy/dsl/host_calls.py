"""Gives a helper that Python calls what it would have in a kernel: a vector or a matrix wherever one is declared."""

from __future__ import annotations

import copy
import itertools
import typing
from typing import Any

import numpy as np

from cubepy.dsl.annotations import ConstOf
from cubepy.dsl.classes import field_names, is_named_tuple, is_struct_class
from cubepy.dsl.fields import field_annotations, items_declared, options_of, unwrapped
from cubepy.dsl.types import MatrixType, VectorType
from cubepy.errors import ShapeError


def with_small_arrays(value: Any, annotation: Any, what: str) -> Any:
    """Tensors, and NumPy arrays with leading axes, stay as they are."""
    annotation = unwrapped(annotation.inner if isinstance(annotation, ConstOf) else annotation)
    if isinstance(annotation, VectorType | MatrixType):
        is_single = isinstance(value, np.ndarray) and value.ndim <= len(annotation.shape)
        if not (is_single or isinstance(value, tuple | list | int | float)):
            return value
        try:
            return annotation(value)
        except ShapeError as error:
            raise ShapeError(f"{what}: {error}") from None
    if len(options := options_of(annotation)) == 1:
        return with_small_arrays(value, options[0], what)
    if is_struct_class(type(value)):
        return _struct(value, annotation if typing.get_origin(annotation) is type(value) else type(value))
    if type(value) is tuple and (parts := items_declared(annotation)) is not None:
        each = itertools.repeat(parts[0]) if parts[-1] is ... else itertools.chain(parts, itertools.repeat(None))
        return tuple(with_small_arrays(item, next(each), f"item {k} of {what}") for k, item in enumerate(value))
    return value


def _struct(value: Any, declared: Any) -> Any:
    cls, annotations = type(value), field_annotations(declared)
    old = {name: getattr(value, name, None) for name in field_names(cls)}
    new = {n: with_small_arrays(x, annotations.get(n), f"field `{n}` of `{cls.__name__}`") for n, x in old.items()}
    if all(new[name] is old[name] for name in old):
        return value
    if is_named_tuple(cls):
        return tuple.__new__(cls, new.values())
    changed = copy.copy(value)
    for name, field in new.items():
        object.__setattr__(changed, name, field)
    return changed
