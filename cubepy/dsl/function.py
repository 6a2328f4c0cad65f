"""A decorated Python function: its source, its syntax tree and its annotations."""

from __future__ import annotations

import ast
import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Mapping
from itertools import pairwise
from types import CodeType, FunctionType, GenericAlias, MethodType
from typing import Any, TypeVar, cast

import numpy as np

from cubepy.dsl.deferred import annotation_closure, annotations_of, signature_of
from cubepy.dsl.fields import note_scopes
from cubepy.dsl.host_calls import with_small_arrays
from cubepy.dsl.location import Location, is_library_file
from cubepy.dsl.source import Source, enclosing_variables, find_definition, find_source
from cubepy.dsl.types import MatrixType, ScalarType, VectorType
from cubepy.errors import CompileError

F = TypeVar("F", bound=Callable[..., Any])

_DTYPE_LIKE = (ScalarType, VectorType, MatrixType, TypeVar, np.dtype, type, GenericAlias)
_HOW_TO_SUPPLY_SOURCE = (
    "cubepy compiles source text. Define the function in a .py file, a notebook or IPython "
    "cell, or the prompt of Python 3.13 or later. Write generated code to a file and import it."
)


class Function:
    """Kernel-language code. Called from Python, it runs as Python, with NumPy arrays for vectors and matrices."""

    def __init__(self, python: Any, scope: Mapping[str, Any] | None = None) -> None:
        if not isinstance(python, FunctionType):
            raise CompileError(
                f"only a function written with `def` or `lambda` can be compiled, not {python!r}.\n"
                "Put @cb.kernel or @cb.func directly above a `def`."
            )
        functools.update_wrapper(self, python, updated=())
        self._python = python
        self._name = python.__name__
        self._code = python.__code__
        self._path = self._code.co_filename
        self._is_library = is_library_file(self._path) and python.__closure__ is None
        # Read now: by the first launch the file may have been edited.
        self._early_source = None if self._is_library else find_source(python)
        # Read now too: a loop may give the names in them other values.
        self._written_annotations = annotations_of(python)
        # Postponed annotations may name locals of the function around this one.
        text = " ".join(a for a in self._written_annotations.values() if isinstance(a, str))
        self._scope = {name: value for name, value in (scope or {}).items() if name in text}
        # Those of its own variables leave no trace in the code, so keep whatever could be a dtype.
        enclosing = (scope or {}) if "<locals>" in self._code.co_qualname else {}
        self._outer_dtypes = {name: value for name, value in enclosing.items() if isinstance(value, _DTYPE_LIKE)}
        note_scopes(enclosing.values())
        generics = {generic.__name__: generic for generic in getattr(python, "__type_params__", ())}
        self._scope |= generics
        self._outer_dtypes |= generics

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._is_library:
            return self._python(*args, **kwargs)
        declared = self._evaluable_annotations
        bound = self._signature.bind(*args, **kwargs)
        bound.apply_defaults()
        for name, value in bound.arguments.items():
            is_starred = self._signature.parameters[name].kind is inspect.Parameter.VAR_POSITIONAL
            annotation = GenericAlias(tuple, (declared.get(name), ...)) if is_starred else declared.get(name)
            bound.arguments[name] = with_small_arrays(value, annotation, f"`{name}` of `{self._name}`")
        result = self._python(*bound.args, **bound.kwargs)
        return with_small_arrays(result, declared.get("return"), f"the result of `{self._name}`")

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __repr__(self) -> str:
        return f"<cubepy function {self._python.__qualname__}>"

    @functools.cached_property
    def _source(self) -> Source:
        source = find_source(self._python) if self._is_library else self._early_source
        if source is None and self._path.startswith(("<timed ", "<magic-timeit")):
            raise self._no_source("is not kept by `%%time` or `%%timeit`", "Define it in a cell of its own.")
        if source is None:
            raise self._no_source("cannot be found")
        return source

    @functools.cached_property
    def _tree(self) -> ast.FunctionDef:
        try:
            node = find_definition(self._source, self._code)
        except (RecursionError, MemoryError):
            raise self._no_source("is nested too deeply to be parsed", "Split its longest expression.") from None
        if node is None and self._path.startswith("<"):
            raise self._no_source("cannot be found")
        if node is None:
            raise self._no_source("has changed on disk since it was imported", "Reload the module, or restart Python.")
        if isinstance(node, ast.AsyncFunctionDef):
            raise self._locate(node).error("a kernel cannot be `async`", "Remove `async`: launches never block.")
        if self._code.co_flags & inspect.CO_GENERATOR:  # even a `yield` that never runs changes the function
            keyword = next(part for part in ast.walk(node) if isinstance(part, ast.Yield | ast.YieldFrom))
            raise self._locate(keyword).error("a kernel cannot use `yield`", "Write results to an array.")
        return _mangled(_as_def(node) if isinstance(node, ast.Lambda) else node, self._code)

    @functools.cached_property
    def _text(self) -> str:
        """What identifies the code. The column tells apart the lambdas of one line."""
        return f"{self._tree.col_offset}:" + "".join(self._source.lines[self._tree.lineno - 1 : self._tree.end_lineno])

    @functools.cached_property
    def _signature(self) -> inspect.Signature:
        return signature_of(self._python, follow_wrapped=False)

    @functools.cached_property
    def _positional(self) -> tuple[str, ...] | None:
        """The parameters' names, if each takes one argument by position."""
        plain = self._code.co_varnames[: self._code.co_argcount]
        return plain if plain == tuple(self._signature.parameters) else None

    @functools.cached_property
    def _locals(self) -> frozenset[str]:
        return frozenset(self._signature.parameters) | assigned_names(self._tree.body)

    @functools.cached_property
    def _annotations(self) -> dict[str, Any]:
        return {name: self._resolve(name, a) for name, a in self._written_annotations.items()}

    @functools.cached_property
    def _evaluable_annotations(self) -> dict[str, Any]:
        """Python calls a function whatever its annotations name."""
        found = {}
        for name, annotation in self._written_annotations.items():
            with contextlib.suppress(CompileError):
                found[name] = self._resolve(name, annotation)
        return found

    @functools.cached_property
    def _uncaptured(self) -> set[str]:
        """The enclosing functions' names that the code has no cell for. They hide the globals of those names."""
        is_users_closure = "<locals>" in self._code.co_qualname and not is_library_file(self._path)
        around = enclosing_variables(self._source, self._code) if is_users_closure else set()
        return (around | self._outer_dtypes.keys()) - set(self._code.co_freevars)

    def _locate(self, node: Any, caller: Location | None = None) -> Location:
        line = node.lineno
        text = self._source.lines[line - 1]
        end = node.end_col_offset if node.end_lineno == line else len(text.rstrip().encode())
        return Location(self._path, line, node.col_offset, end, text, caller)

    def _locate_parameter(self, name: str) -> Location:
        found = [n for n in ast.walk(self._tree.args) if isinstance(n, ast.arg) and n.arg == name]
        return self._locate(found[0] if found else self._tree)

    def _resolve(self, name: str, annotation: Any) -> Any:
        try:
            while isinstance(annotation, str):  # twice for a quoted one that is also postponed
                annotation = eval(annotation, self._python.__globals__, annotation_closure(self._python) | self._scope)
        except Exception as error:
            raise self._locate_parameter(name).error(
                f"the annotation `{annotation}` cannot be evaluated: {error}",
                "Import what it names at run time, not only under TYPE_CHECKING.",
            ) from None
        return annotation

    def _no_source(self, reason: str, advice: str = _HOW_TO_SUPPLY_SOURCE) -> CompileError:
        return CompileError(
            f"{self._path}:{self._code.co_firstlineno}: the source of `{self._name}` {reason}\n{advice}"
        )


def _as_def(node: ast.Lambda) -> ast.FunctionDef:
    definition = cast(ast.FunctionDef, ast.parse("def _(): pass").body[0])
    definition.args = node.args
    definition.body = [ast.copy_location(ast.Return(node.body), node.body)]
    return ast.copy_location(definition, node)


def _mangled(definition: ast.FunctionDef, code: CodeType) -> ast.FunctionDef:
    """Within a class, Python reads `__name` as `_Class__name`."""
    *outer, _ = code.co_qualname.split(".")
    classes = [name for name, after in pairwise([*outer, ""]) if not name.startswith("<") and after != "<locals>"]
    prefix = classes[-1].lstrip("_") if classes else ""
    fields = {ast.Name: "id", ast.Attribute: "attr", ast.arg: "arg", ast.MatchAs: "name"}
    for node in ast.walk(definition) if prefix else ():
        name = getattr(node, fields.get(type(node), ""), None) or ""
        if name.startswith("__") and not name.endswith("__"):
            setattr(node, fields[type(node)], f"_{prefix}{name}")
    return definition


def func(function: F) -> F:
    """Make a function callable from kernels. It is inlined, so it takes arguments of any type."""
    if isinstance(function, Function):
        return function
    return cast(F, Function(function, sys._getframe(1).f_locals))


def assigned_names(statements: list[Any]) -> frozenset[str]:
    """The names that the statements bind in their function's own scope."""
    names: set[str] = set()
    pending = list(statements)
    while pending:
        node = pending.pop()
        if isinstance(node, ast.Name):
            if not isinstance(node.ctx, ast.Load):
                names.add(node.id)
        elif isinstance(node, ast.comprehension):
            pending += [node.iter, *node.ifs]
        else:
            if isinstance(node, ast.MatchAs) and node.name:
                names.add(node.name)
            pending += ast.iter_child_nodes(node)
    return frozenset(names)
