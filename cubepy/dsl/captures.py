"""Everything outside its arguments that a kernel's code depends on.

The front end reads globals, closures and class members only through a `Captures`, which also
describes them. So the cache key cannot miss something that changed the code.
"""

from __future__ import annotations

import ast
import builtins
import enum
import typing
from collections.abc import Mapping
from types import BuiltinFunctionType, CellType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from cubepy.dsl.annotations import ConstOf
from cubepy.dsl.classes import (
    field_defaults,
    field_names,
    is_struct_class,
    redefined_operator,
)
from cubepy.dsl.fields import field_annotations, unwrapped
from cubepy.dsl.function import Function
from cubepy.dsl.intrinsics import Position
from cubepy.dsl.small_array import is_frozen
from cubepy.dsl.trace import Trace
from cubepy.dsl.types import FragmentType, MatrixType, ScalarType, VectorType

MISSING: Any = object()

_PLAIN = (
    bool,
    int,
    float,
    str,
    type(None),
    range,
    ScalarType,
    VectorType,
    MatrixType,
    FragmentType,
    np.dtype,
    Position,
)
_EXACTLY_PLAIN = frozenset(_PLAIN) - {int}
# Packages whose names nobody rebinds, so launches need not watch them.
_FIXED_PACKAGES = ("cubepy", "math", "numpy", "builtins", "typing")
_MAX_ANNOTATION_DEPTH = 8  # an alias may name itself

_library_names: dict[Function, dict[str, Any]] = {}


def dotted_name(node: ast.AST) -> list[str] | None:
    """["a", "b", "c"] for `a.b.c`."""
    path = []
    while isinstance(node, ast.Attribute):
        path.append(node.attr)
        node = node.value
    return [node.id, *reversed(path)] if isinstance(node, ast.Name) else None


def _is_fixed(module_name: object) -> bool:
    return isinstance(module_name, str) and module_name.partition(".")[0] in _FIXED_PACKAGES


def _read_cell(cell: CellType, name: str, default: Any) -> Any:
    """As `dict.get`, so that a closure cell is watched like a namespace."""
    try:
        return cell.cell_contents
    except ValueError:
        return default


class Captures:
    def __init__(self) -> None:
        # (namespace.get, name, value): all that a launch must check to see a rebinding.
        self.watched: list[tuple[Any, str, Any]] = []
        self._names: dict[Function, dict[str, Any]] = {}
        self._members: dict[type, dict[str, Any]] = {}
        self._described: dict[Any, str] = {}

    def is_current(self) -> bool:
        for get, name, value in self.watched:  # noqa: SIM110 - a generator would slow every launch
            if get(name, MISSING) is not value:
                return False
        return True

    def names(self, function: Function) -> dict[str, Any]:
        """The value of each outer name in the function, and of dotted names in modules and classes.

        An enclosing function's local that only a variable's annotation names is there as `name:`.
        """
        known = _library_names if function._is_library else self._names
        if function not in known:
            found: dict[str, Any] = {}
            for statement in function._tree.body:
                for node in ast.walk(statement):
                    path = dotted_name(node)
                    if path and path[0] not in function._locals:
                        self._resolve(function, path, found)
                    elif isinstance(node, ast.AnnAssign):
                        for name in (part.id for part in ast.walk(node.annotation) if isinstance(part, ast.Name)):
                            if name in function._uncaptured:
                                found[f"{name}:"] = function._outer_dtypes.get(name, MISSING)
            known[function] = found
        return known[function]

    def members(self, cls: type) -> dict[str, Any]:
        """What instances of a struct class have besides their fields."""
        if cls not in self._members:
            found: dict[str, Any] = {}
            for base in reversed(cls.__mro__):
                if base.__module__ in ("builtins", "typing"):
                    continue
                for name, member in vars(base).items():
                    if name.startswith("__") and not callable(member):
                        continue
                    found[name] = member
                    if not _is_fixed(base.__module__):
                        self._watch(vars(base).get, name)
            self._members[cls] = {n: m for n, m in found.items() if n not in field_names(cls)}
        return self._members[cls]

    def getter(self, member: property) -> Function:
        """A property's code, which is compiled like a helper."""
        if isinstance(member.fget, Function):
            return member.fget
        attributes = vars(member.fget)  # kept there, it lives as long as the property
        if "_cubepy_function" not in attributes:
            attributes["_cubepy_function"] = Function(member.fget)
        return typing.cast(Function, attributes["_cubepy_function"])

    def describe(self, value: Any) -> str:
        """Text that differs whenever two values could compile differently, in any process."""
        if type(value) in _EXACTLY_PLAIN or (type(value) is int and not abs(value) >> 64):
            return repr(value)  # the commonest, ahead of all the questions below
        if isinstance(value, enum.Enum):
            cls = type(value)
            return f"{cls.__module__}.{cls.__qualname__}.{value.name}={self.describe(value.value)}"
        if redefined_operator(value):
            return f"<{type(value).__qualname__}>"
        if isinstance(value, int) and abs(value) >> 64:
            return hex(value)  # repr refuses very long integers
        if isinstance(value, (*_PLAIN, np.generic, typing.TypeVar)):
            return repr(value)
        if is_frozen(value):
            return f"{value.dtype}{value.tolist()}"
        if is_struct_class(type(value)):
            fields = (self.describe(getattr(value, name, MISSING)) for name in field_names(type(value)))
            return f"{self.describe(type(value))}({','.join(fields)})"
        if isinstance(value, tuple):
            return f"({','.join(map(self.describe, value))},)"
        if isinstance(value, slice):
            return f"slice{self.describe((value.start, value.stop, value.step))}"
        if isinstance(value, MethodType):
            return f"{self.describe(value.__self__)}.{self.describe(value.__func__)}"
        if isinstance(value, staticmethod | classmethod):
            return f"{type(value).__name__} {self.describe(value.__func__)}"
        if isinstance(value, property) and isinstance(value.fget, FunctionType | Function):
            return f"property {self.describe(self.getter(value))}"
        if isinstance(value, Trace):
            return value.digest
        if isinstance(value, Function) or is_struct_class(value):
            return self._describe_once(value)
        if isinstance(value, type | FunctionType | BuiltinFunctionType):
            return f"{value.__module__}.{value.__qualname__}"
        if typing.get_args(value) or unwrapped(value) is not value:  # an alias, for a variable's annotation
            return self._describe_annotation(value)
        return f"<{type(value).__qualname__}>"  # the front end refuses to look inside these

    def _describe_once(self, value: Any) -> str:
        """In full the first time and by number afterwards, which also ends cycles."""
        if value in self._described:
            return self._described[value]
        self._described[value] = f"#{len(self._described)}"
        if not isinstance(value, Function):
            parts = {**self.members(value), **field_defaults(value)}
            options = getattr(value, "__dataclass_params__", None)
            declared = {} if _is_fixed(value.__module__) else field_annotations(value)
            fields = {name: self._describe_annotation(declared.get(name)) for name in field_names(value)}
            return f"{value.__qualname__}{fields}{options}{self._describe_all(parts)}"
        if value._is_library:
            return f"{value._python.__module__}.{value._python.__qualname__}"
        defaults = {n: p.default for n, p in value._signature.parameters.items() if p.default is not p.empty}
        annotations = {name: self._describe_annotation(a) for name, a in value._annotations.items()}
        captured = self._describe_all(self.names(value)) + self._describe_all(defaults)
        return f"{value._name}@{value._path}:{value._tree.lineno}{value._text!r}{annotations}{captured}"

    def _describe_annotation(self, annotation: Any, depth: int = 0) -> str:
        if annotation is None or depth > _MAX_ANNOTATION_DEPTH:
            return ""
        if isinstance(annotation := unwrapped(annotation), ConstOf):
            return f"Const[{self._describe_annotation(annotation.inner)}]"
        arguments = ",".join(self._describe_annotation(part, depth + 1) for part in typing.get_args(annotation))
        return f"{self.describe(typing.get_origin(annotation) or annotation)}[{arguments}]"

    def _describe_all(self, values: Mapping[str, Any]) -> str:
        return "{" + ",".join(f"{name}={self.describe(v)}" for name, v in values.items()) + "}"

    def _resolve(self, function: Function, path: list[str], found: dict[str, Any]) -> None:
        value = MISSING
        for depth, name in enumerate(path):
            dotted = ".".join(path[: depth + 1])
            if dotted in found:
                value = found[dotted]
            elif depth == 0:
                value = found[dotted] = self._outer_name(function, name)
            elif isinstance(value, ModuleType | type):
                value = found[dotted] = self._attribute(value, name)
            elif isinstance(value, enum.Enum) and name in ("name", "value"):
                value = found[dotted] = getattr(value, name)
            else:
                return

    def _outer_name(self, function: Function, name: str) -> Any:
        if name in function._code.co_freevars:
            cells = function._python.__closure__ or ()
            return self._watch(MethodType(_read_cell, cells[function._code.co_freevars.index(name)]), name)
        space = function._python.__globals__
        value = space.get(name, MISSING) if function._is_library else self._watch(space.get, name)
        return getattr(builtins, name, MISSING) if value is MISSING else value

    def _attribute(self, owner: ModuleType | type, name: str) -> Any:
        try:
            value = getattr(owner, name)
        except Exception:  # a module's __getattr__ may raise anything
            value = MISSING
        if not _is_fixed(owner.__module__ if isinstance(owner, type) else owner.__name__):
            for holder in owner.__mro__[:-1] if isinstance(owner, type) else (owner,):
                self._watch(vars(holder).get, name)
        return value

    def _watch(self, get: Any, name: str) -> Any:
        value = get(name, MISSING)
        self.watched.append((get, name, value))
        return value
