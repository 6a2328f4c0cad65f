"""Calls: helpers are inlined, types construct, and built-ins have their own lowerings.

Importing a module that has lowerings registers them.
"""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Callable, Hashable, Iterable
from typing import Any

from cubepy.dsl.classes import field_defaults, field_names, is_generated, is_named_tuple, is_struct_class
from cubepy.dsl.deferred import signature_of
from cubepy.dsl.frontend import (  # noqa: F401
    atomics,
    fragments,
    matrices,
    names,
    numerics,
    planes,
    standard_math,
    tile_functions,
    vectors,
)
from cubepy.dsl.frontend.context import LOWERINGS, MAX_CALL_DEPTH, Context, Frame, lowers
from cubepy.dsl.frontend.declared import conform, make_struct, with_vectors
from cubepy.dsl.frontend.flow import fetch, region
from cubepy.dsl.frontend.operators import special_method
from cubepy.dsl.frontend.promotion import plain_floats
from cubepy.dsl.frontend.splicing import splice
from cubepy.dsl.frontend.suggestions import uncallable
from cubepy.dsl.frontend.values import (
    Diagnostic,
    Method,
    Struct,
    Unusable,
    checked_tuple,
    describe,
    is_matrix,
)
from cubepy.dsl.function import Function
from cubepy.dsl.trace import Trace
from cubepy.dsl.types import F32, FragmentType, MatrixType, VectorType, find_dtype

RESULT = "result#"


def call(context: Context, callee: Any, args: list[Any], keywords: dict[str, Any]) -> Any:
    if isinstance(callee, Method):
        return call(context, callee.function, [callee.receiver, *args], keywords)
    if isinstance(callee, Function):
        return inline(context, callee, args, keywords)
    if isinstance(callee, Trace):
        return splice(context, callee, args)
    if is_struct_class(callee):
        return _construct_struct(context, callee, args, keywords)
    if (method := special_method(context, callee, "call")) is not None:
        return inline(context, method, [callee, *args], keywords)
    leading: list[Any] = []
    if (on_matrices := matrices.find(callee, args)) is not None:
        lowering = on_matrices
    elif context.has_tiles and (on_tiles := tile_functions.find(callee, args)) is not None:
        lowering, leading = on_tiles
    else:
        lowering, leading = _find_lowering(callee)
    try:
        _check_arguments(lowering, 1 + len(leading) + len(args), *keywords)
    except TypeError as error:
        name = getattr(callee, "__name__", callee)
        usage = _usage(name, list(inspect.signature(lowering).parameters.values())[1 + len(leading) :])
        raise Diagnostic(f"wrong arguments for `{name}`: {error}", f"In a kernel it is {usage}.") from None
    return lowering(context, *leading, *args, **keywords)


@functools.lru_cache(maxsize=1024)
def _check_arguments(lowering: Callable[..., Any], count: int, *keywords: str) -> None:
    inspect.signature(lowering).bind(*range(count), **dict.fromkeys(keywords))


def _find_lowering(callee: Any) -> tuple[Callable[..., Any], list[Any]]:
    """The lowering, and what it takes before the call's own arguments."""
    if isinstance(callee, VectorType):
        return vectors.construct_vector, [callee]
    if isinstance(callee, MatrixType):
        return vectors.construct_matrix, [callee]
    if isinstance(callee, FragmentType):
        return fragments.construct_fragment, [callee]
    if callable(callee) and isinstance(callee, Hashable) and callee in LOWERINGS:
        return LOWERINGS[callee], []
    if (dtype := find_dtype(callee)) is not None:
        return numerics.cast, [dtype]
    raise uncallable(callee)


def inline(context: Context, function: Function, args: list[Any], keywords: dict[str, Any]) -> Any:
    # A helper that takes helpers may be entered again with others, which is no recursion.
    helpers = [value for value in (*args, *keywords.values()) if callable(value)]
    if any(frame.function is function and frame.helpers == helpers for frame in context.frames):
        raise Diagnostic(
            f"`{function._name}` calls itself, and GPUs have no call stack", "Rewrite the recursion as a loop."
        )
    if len(context.frames) > MAX_CALL_DEPTH:
        raise Diagnostic(f"helpers are nested more than {MAX_CALL_DEPTH} deep", "Merge some of them.")
    given, arguments = _bind(function, args, keywords), {}
    for name, parameter in function._signature.parameters.items():
        if parameter.kind is parameter.VAR_KEYWORD:
            raise Diagnostic(f"`{function._name}` takes `**{name}`", "Name each of its parameters.")
        if parameter.kind is parameter.VAR_POSITIONAL:
            annotation, what = function._annotations.get(name), f"`{name}` of `{function._name}`"
            arguments[name] = checked_tuple(
                tuple(with_vectors(context, x, annotation, what) for x in given.get(name, ()))
            )
        else:
            value = given[name] if name in given else names.capture(context, parameter.default, name)
            arguments[name] = conform(
                context, value, function._annotations.get(name), f"`{name}` of `{function._name}`"
            )
    location, path = context.build.location, context.path
    context.path = (*path, location and (location.line, location.start, location.end))
    context.frames.append(Frame(function, context.captures.names(function), location, helpers))
    # The library names its widths, and must give the same bits in every kernel.
    with plain_floats(F32 if context.frame.in_library else context.plain_float):
        result = _run_body(context, arguments)
    context.frames.pop()
    context.build.location, context.path = location, path
    if type(result) is Unusable:
        raise Diagnostic(
            f"the result of `{function._name}` {result.problem}", "Return the same kind of value on every path."
        )
    return conform(context, result, function._annotations.get("return"), f"the result of `{function._name}`")


def _bind(function: Function, args: list[Any], keywords: dict[str, Any]) -> dict[str, Any]:
    if not keywords and function._positional is not None and len(args) == len(function._positional):
        return dict(zip(function._positional, args, strict=True))
    try:
        return function._signature.bind(*args, **keywords).arguments
    except TypeError as error:
        raise Diagnostic(
            f"wrong arguments for `{function._name}`: {error}",
            f"It is {_usage(function._name, function._signature.parameters.values())}.",
        ) from None


def _usage(name: object, parameters: Iterable[inspect.Parameter]) -> str:
    spelt = ("*" * (p.kind is p.VAR_POSITIONAL) + p.name + "=..." * (p.default is not p.empty) for p in parameters)
    return f"`{name}({', '.join(spelt)})`"


def _run_body(context: Context, arguments: dict[str, Any]) -> Any:
    frame = context.frame
    context.point_at(frame.function._tree)
    names.bind_generics(context, arguments)
    for name, value in arguments.items():
        names.assign(context, name, value)
    with region(context) as frame.returns:
        context.execute(frame.function._tree.body)
        if context.reachable:
            frame.returns.take({RESULT: None})
    return fetch(context, frame.binding(RESULT))


def _construct_struct(context: Context, cls: Any, args: list[Any], keywords: dict[str, Any]) -> Struct:
    fields, defaults = field_names(cls), field_defaults(cls)
    members = context.captures.members(cls)
    maker, other = ("__new__", "__init__") if is_named_tuple(cls) else ("__init__", "__new__")
    if "__post_init__" in members or other in members or not is_generated(members.get(maker)):
        raise Diagnostic(
            f"`{cls.__name__}` runs its own code when it is created", "Build it outside, or in a @cb.func helper."
        )
    try:
        given = signature_of(cls).bind(*args, **keywords).arguments
    except TypeError as error:
        raise Diagnostic(
            f"wrong arguments for `{cls.__name__}`: {error}", f"Its fields are {', '.join(fields)}."
        ) from None
    values = []
    for name in fields:
        if name not in given and name not in defaults:
            raise Diagnostic(f"the field `{name}` has no constant default", "Give it a value here.")
        values.append(given[name] if name in given else names.capture(context, defaults[name], name))
    return make_struct(context, cls, checked_tuple(tuple(values)))


@lowers(dataclasses.replace)
def _replace(context: Context, struct: Any, /, **changes: Any) -> Struct:
    if not isinstance(struct, Struct) or is_matrix(struct):
        raise Diagnostic(
            f"`replace` takes a struct, not {describe(struct)}", "Pass a frozen dataclass or a named tuple."
        )
    fields = dict(zip(field_names(struct.cls), struct.fields, strict=True))
    settable = signature_of(struct.cls).parameters
    return _construct_struct(context, struct.cls, [], {n: v for n, v in fields.items() if n in settable} | changes)
