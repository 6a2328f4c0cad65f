"""What a struct's fields are declared to be, however their annotations are spelt."""

from __future__ import annotations

import collections.abc
import contextlib
import inspect
import re
import sys
import types
import typing
import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from cubepy.dsl.classes import is_struct_class
from cubepy.dsl.deferred import annotations_of
from cubepy.dsl.types import SCALAR_TYPES

_scopes: weakref.WeakKeyDictionary[type, dict[str, Any]] = weakref.WeakKeyDictionary()
_annotations: weakref.WeakKeyDictionary[type, dict[str, Any]] = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class Unresolved:
    """A postponed annotation that cannot be evaluated. The field goes by its value, where that is beyond doubt."""

    text: str


def unwrapped(annotation: Any) -> Any:
    """Without `Annotated`, `Final`, `NewType` and the aliases of a `type` statement."""
    while True:
        if (origin := typing.get_origin(annotation)) in (typing.Annotated, typing.Final):
            annotation = typing.get_args(annotation)[0]
        elif isinstance(annotation, typing.NewType):
            annotation = annotation.__supertype__
        elif type(alias := origin or annotation).__name__ == "TypeAliasType":
            arguments = dict(zip(alias.__type_params__, typing.get_args(annotation), strict=False))
            annotation = _substituted(alias.__value__, arguments)
        else:
            return annotation


def options_of(annotation: Any) -> tuple[Any, ...]:
    """A union's members besides None, and nothing for any other annotation."""
    is_union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    return tuple(option for option in typing.get_args(annotation) if option is not type(None)) if is_union else ()


def items_declared(annotation: Any) -> tuple[Any, ...] | None:
    """What it says of a tuple's items, as `tuple[...]` spells that."""
    origin, parts = typing.get_origin(annotation) or annotation, typing.get_args(annotation)
    if origin is collections.abc.Sequence:
        return (*(parts or (Any,)), ...)
    return (parts or (Any, ...)) if origin is tuple else None


def field_annotations(declared: Any) -> dict[str, Any]:
    """Of a class, or of a generic one with its arguments, such as `Pair[vec3]`."""
    if (origin := typing.get_origin(declared)) not in (None, declared):
        arguments = dict(zip(getattr(origin, "__parameters__", ()), typing.get_args(declared), strict=False))
        return {name: _substituted(annotation, arguments) for name, annotation in field_annotations(origin).items()}
    if declared not in _annotations:
        found: dict[str, Any] = {}
        generic = {typing.get_origin(base): base for base in vars(declared).get("__orig_bases__", ())}
        for base in reversed(declared.__bases__):
            found |= field_annotations(generic.get(base, base))
        own = annotations_of(declared)
        _annotations[declared] = found | {name: _evaluated(declared, each) for name, each in own.items()}
    return _annotations[declared]


def _substituted(annotation: Any, arguments: Mapping[Any, Any]) -> Any:
    if isinstance(annotation, TypeVar):
        return arguments.get(annotation, annotation)
    free = getattr(annotation, "__parameters__", ()) if typing.get_origin(annotation) else ()
    return annotation[tuple(arguments.get(each, each) for each in free)] if free else annotation


def _evaluated(cls: type, annotation: Any) -> Any:
    fields = annotations_of(cls)
    inner = {name: value for name, value in vars(cls).items() if name not in fields}
    outer = {**SCALAR_TYPES, "bool": bool, **inner, **getattr(sys.modules.get(cls.__module__), "__dict__", {})}
    holder = type("Holder", (), {"__annotations__": {"field": annotation}})
    with contextlib.suppress(Exception):  # evaluating it may raise anything
        return typing.get_type_hints(holder, outer, note_scope(cls))["field"]
    return Unresolved(str(getattr(annotation, "__forward_arg__", annotation)))


def note_scope(cls: type) -> dict[str, Any]:
    """What a class's postponed annotations name in the functions around it, which must still be running."""
    if cls not in _scopes:
        named = set(re.findall(r"\w+", repr(list(annotations_of(cls).values()))))
        found: dict[str, Any] = {}
        frame = inspect.currentframe() if "<locals>" in cls.__qualname__ else None
        while frame is not None:
            is_around = cls.__qualname__.startswith(f"{frame.f_code.co_qualname}.<locals>.")
            if is_around and frame.f_globals.get("__name__") == cls.__module__:
                found = {name: value for name, value in frame.f_locals.items() if name in named} | found
            frame = frame.f_back
        found.pop(cls.__name__, None)  # which would keep the class alive
        _scopes[cls] = found | {generic.__name__: generic for generic in getattr(cls, "__type_params__", ())}
    return _scopes[cls]


def note_scopes(values: collections.abc.Iterable[Any]) -> None:
    """For the structs among a function's variables, since that function may have returned when they are first used."""
    for value in values:
        if is_struct_class(cls := value if isinstance(value, type) else type(value)):
            note_scope(cls)
