"""Compiles a scalar function by itself, outside any kernel, into one trace for each of its results."""

from __future__ import annotations

import ast
import inspect
from collections.abc import Sequence
from typing import Any, NamedTuple

from cubepy.dsl.captures import Captures
from cubepy.dsl.classes import is_named_tuple, is_struct_class
from cubepy.dsl.frontend import calls, names
from cubepy.dsl.frontend.declared import conform, make_struct
from cubepy.dsl.frontend.entry import Compiler, located_diagnostics, with_fitting_floats
from cubepy.dsl.frontend.promotion import coerce, materialise
from cubepy.dsl.frontend.splicing import NOT_INLINED
from cubepy.dsl.frontend.values import Diagnostic, Dynamic, Strength, Struct, Unusable, describe, is_scalar
from cubepy.dsl.function import Function
from cubepy.dsl.gc_pause import gc_paused
from cubepy.dsl.ir import Builder, Constant, Module, Op, Value
from cubepy.dsl.ir.nodes import ONE_UNIT
from cubepy.dsl.passes.scopes import dissolve_scopes
from cubepy.dsl.signature import Checks, ConstArgument, StructArgument
from cubepy.dsl.trace import Trace
from cubepy.dsl.types import I32, ScalarType


class Operand(NamedTuple):
    """A run-time number. One that `adapts` takes the type of what it meets, as a literal does."""

    dtype: ScalarType
    adapts: bool


class Results(NamedTuple):
    """A tuple or named tuple, whose items are each a result or more `Results`."""

    cls: type
    items: tuple[Any, ...]


class _Tracer(Compiler):
    has_position = False

    def __init__(self, build: Builder) -> None:
        super().__init__(build, Captures(), ONE_UNIT, Checks.PYTHON)
        self.operands: list[ScalarType] = []

    def call(self, callee: Any, args: list[Any], keywords: dict[str, Any]) -> Any:
        kept = NOT_INLINED.get(callee) if isinstance(callee, Function) else None
        if kept is None or all(isinstance(arg.value, Constant) for arg in args):
            return super().call(callee, args, keywords)
        values = [arg.value for arg in args]
        results = tuple(
            Dynamic(self.build.emit(Op.MATH, I32 if name == "frexp_exponent" else values[0].type, values, name))
            for name in kept
        )
        return results if len(results) > 1 else results[0]

    def argument(self, name: str, argument: Any) -> Any:
        if isinstance(argument, ConstArgument):
            return names.capture_lazily(self, argument.value, name)
        if isinstance(argument, StructArgument):
            items = tuple(self.argument(name, item) for item in argument.items)
            whole = make_struct(self, argument.cls, items) if is_struct_class(argument.cls) else items
            return next((item for item in items if type(item) is Unusable), whole)
        value = self.build.emit(Op.PARAMETER, argument.dtype, detail=len(self.operands))
        self.operands.append(argument.dtype)
        return Dynamic(value, Strength.LITERAL, frozenset()) if argument.adapts else Dynamic(value)

    def result(self, function: Function, value: Any) -> Value | Results:
        if is_scalar(value):
            return materialise(self, value)
        if type(value) is Struct and is_named_tuple(value.cls):
            return Results(value.cls, tuple(self.result(function, item) for item in value.fields))
        if type(value) is tuple and value:
            return Results(tuple, tuple(self.result(function, item) for item in value))
        raise Diagnostic(
            f"`{function._name}` returns {describe(value)}, which a tensor cannot hold",
            "Return a number, or a tuple of numbers, on every path.",
        )


@gc_paused()
def trace_function(function: Function, arguments: Sequence[Any]) -> Trace | Results:
    """`arguments` has an `Operand`, a `ConstArgument` or a `StructArgument` of those for each parameter."""
    return with_fitting_floats(lambda plain_float: _trace(function, arguments, plain_float))


def _trace(function: Function, arguments: Sequence[Any], plain_float: ScalarType) -> Trace | Results:
    tracer, given = _Tracer(Builder()), {}
    tracer.plain_float = plain_float
    returns = [node for node in ast.walk(function._tree) if isinstance(node, ast.Return)]
    ending = function._locate(max(returns, key=lambda node: node.lineno) if returns else function._tree)
    with located_diagnostics(tracer, ending):
        for (name, parameter), argument in zip(function._signature.parameters.items(), arguments, strict=True):
            tracer.build.location = function._locate_parameter(name)
            given[name] = tracer.argument(name, argument)
            if parameter.kind is not parameter.VAR_POSITIONAL:  # here, so that the carets are under the parameter
                conform(tracer, given[name], function._annotations.get(name), f"`{name}` of `{function._name}`")
        tracer.build.location = None
        bound = inspect.BoundArguments(function._signature, given)
        results = tracer.result(function, calls.inline(tracer, function, list(bound.args), bound.kwargs))
    body = dissolve_scopes(Module(function._name, ONE_UNIT, tracer.build.block)).body

    def traced(result: Value | Results) -> Trace | Results:
        if isinstance(result, Results):
            return Results(result.cls, tuple(map(traced, result.items)))
        return Trace(function._name, tuple(tracer.operands), body, result)

    return traced(results)


def inline_into_trace(build: Builder, helper: Function, result: ScalarType, *args: Value) -> Value:
    """Append a library helper, applied to IR values, to the trace that is being built."""
    tracer = _Tracer(build)
    return coerce(tracer, calls.inline(tracer, helper, [Dynamic(arg) for arg in args], {}), result)
