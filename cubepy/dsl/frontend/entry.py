"""The front end's two entry points: a whole kernel, and a helper inlined by a pass."""

from __future__ import annotations

import ast
import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

from cubepy.dsl.captures import Captures
from cubepy.dsl.classes import field_names, is_struct_class
from cubepy.dsl.frontend import arrays, calls, expressions, names, statements, tile_variables
from cubepy.dsl.frontend.comparisons import compare
from cubepy.dsl.frontend.context import Context, Frame
from cubepy.dsl.frontend.declared import make_struct, with_vectors
from cubepy.dsl.frontend.messages import Pieces, fail_unless
from cubepy.dsl.frontend.promotion import coerce, plain_floats
from cubepy.dsl.frontend.values import ArrayView, Diagnostic, Dynamic, Extent, Tile, Unusable, is_matrix, struct_array
from cubepy.dsl.function import Function
from cubepy.dsl.gc_pause import gc_paused
from cubepy.dsl.ir import Builder, Memory, Module, Op, Space, Value
from cubepy.dsl.ir.nodes import ONE_UNIT, Geometry, TileGeometry
from cubepy.dsl.location import Location
from cubepy.dsl.signature import Argument, ArrayArgument, Checks, ConstArgument, LoadedArgument, ScalarArgument
from cubepy.dsl.types import BOOL, F16, F32, F64, MatrixType, ScalarType, Type, VectorType, element_of, promote, widened

T = TypeVar("T")

# `singledispatch` would spend longer on finding one of these than most take to run.
_EVALUATORS, _EXECUTORS = dict(expressions.evaluate.registry), dict(statements.execute.registry)


class _FoundDouble(Exception):
    """The user's code has an f64, so its plain floats must be f64 too."""


def with_fitting_floats(attempt: Callable[[ScalarType], T]) -> T:
    """Compile with f32 as the plain float, and start again with f64 if the user's code turns out to have one."""
    try:
        with plain_floats(F32):
            return attempt(F32)
    except _FoundDouble:
        pass
    with plain_floats(F64):
        return attempt(F64)


def _is_double(value: Any) -> bool:
    if type(value) in (Dynamic, Tile):
        return element_of(value.type) is F64
    if is_matrix(value):
        return _is_double(value.fields[0])
    return type(value) is ArrayView and element_of(value.memory.element) is F64


class Compiler(Context):
    """A diagnostic unwinds without restoring `build.location`, which so names the innermost node."""

    def evaluate(self, node: ast.expr) -> Any:
        frame, outer = self.frames[-1], self.build.location
        self.build.location = frame.function._locate(node, frame.caller)
        if self.path:
            self.charge_budget(0, expressions=1)
        value = _EVALUATORS.get(type(node), expressions.evaluate)(node, self)
        if not frame.in_library and self.plain_float is F32 and _is_double(value):
            raise _FoundDouble
        self.build.location = outer
        return value

    def execute(self, body: list[ast.stmt]) -> None:
        frame, outer = self.frames[-1], self.build.location
        for node in body:
            if not self.reachable:
                break
            self.build.location = frame.function._locate(node, frame.caller)
            if self.path:
                self.charge_budget()
            _EXECUTORS.get(type(node), statements.execute)(node, self)
        self.build.location = outer

    def call(self, callee: Any, args: list[Any], keywords: dict[str, Any]) -> Any:
        return calls.call(self, callee, args, keywords)


class _Inputs:
    """Numbers a kernel's scalars and arrays in the order in which a launch lists them."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self.scalars = context.geometry.scalars
        self.arrays = 0

    def value(self, name: str, argument: Argument) -> Any:
        build = self.context.build
        if isinstance(argument, ConstArgument):
            return names.capture_lazily(self.context, argument.value, name)
        if isinstance(argument, ScalarArgument):
            parameter: Any = build.emit(Op.PARAMETER, widened(argument.dtype), detail=self.scalars)
            parameter.name = name
            self.scalars += 1
            return Dynamic(build.convert(parameter, argument.dtype))
        if isinstance(argument, ArrayArgument):
            suffixes = ["length"] if argument.rank == 1 else [f"shape{k}" for k in range(argument.rank)]
            extents = tuple(Extent(self.scalars + k, f"{name}_{suffix}") for k, suffix in enumerate(suffixes))
            self.scalars += argument.rank
            if extents and isinstance(geometry := self.context.geometry, TileGeometry):
                self.context.multiples[self.scalars - 1] = geometry.alignments[self.arrays]
            leading = extents[: argument.rank - len(argument.item)]
            return dataclasses.replace(self._array(name, argument.dtype, leading), item=argument.item)
        if isinstance(argument, LoadedArgument):
            return self._loaded(name, argument)
        is_struct = is_struct_class(argument.cls)
        labels = field_names(argument.cls) if is_struct else range(len(argument.items))
        items = tuple(self.value(f"{name}_{label}", item) for label, item in zip(labels, argument.items, strict=True))
        if argument.is_array:
            return struct_array(argument.cls, items)
        for item in items:
            if type(item) is Unusable:
                return item
        return make_struct(self.context, argument.cls, items) if is_struct else items

    def _array(self, name: str, dtype: ScalarType, extents: tuple[int | Extent, ...]) -> ArrayView:
        self.arrays += 1
        return ArrayView(Memory(name, Space.BUFFER, dtype, argument=self.arrays - 1), extents)

    def _loaded(self, name: str, argument: LoadedArgument) -> Any:
        context, declared = self.context, argument.declared
        if isinstance(declared, VectorType | MatrixType):
            array = self._array(name, argument.held, declared.shape)

            def part(*index: int) -> Any:
                if len(index) < array.rank:
                    return tuple(part(*index, k) for k in range(declared.shape[len(index)]))
                return _converted_in_range(context, name, arrays.load(context, array, index), declared.element)

            return part()
        array = self._array(name, argument.held, ())
        if declared is None:
            return array if context.frame.in_library else arrays.as_number(context, array)
        return _converted_in_range(context, name, arrays.load(context, array, ()), declared)


def _converted_in_range(context: Context, name: str, given: Dynamic, dtype: ScalarType) -> Dynamic:
    """A launch checks that a number fits its parameter. Only the kernel can do so for a tensor."""
    build, held = context.build, given.type
    converted = Dynamic(build.convert(given.value, dtype))
    if held is dtype or (promote(held, dtype) is dtype and dtype is not F16):
        return converted
    if dtype.is_float:
        was_infinite, is_infinite = (context.call(math.isinf, [each], {}) for each in (given, converted))
        fits = compare(context, ast.Eq, was_infinite, is_infinite)
    else:
        fits = compare(context, ast.Eq, given, converted)
    shown = Dynamic(build.convert(given.value, widened(held)))
    problem: Pieces = [f"`{name}` is ", (shown, None), f", which does not fit in {dtype}"]
    fail_unless(context, coerce(context, fits, BOOL), "assert", problem)
    return converted


@contextmanager
def located_diagnostics(context: Context, fallback: Location | None = None) -> Iterator[None]:
    try:
        yield
    except Diagnostic as diagnostic:
        raise (context.build.location or fallback or context.location).error(
            diagnostic.problem, diagnostic.advice
        ) from None
    except RecursionError:
        raise context.location.error(
            "this is nested too deeply to compile", "Split it into several statements."
        ) from None


@gc_paused()
def compile_kernel(
    function: Function, arguments: Sequence[Argument], geometry: Geometry, checks: Checks, captures: Captures
) -> Module:
    def attempt(plain_float: ScalarType) -> Module:
        context = Compiler(Builder(), captures, geometry, checks)
        context.plain_float = plain_float
        context.frames.append(Frame(function, captures.names(function), None, []))
        inputs = _Inputs(context)
        with located_diagnostics(context):
            for name, argument in zip(function._signature.parameters, arguments, strict=True):
                context.build.location = function._locate_parameter(name)
                value = inputs.value(name, argument)
                names.assign(context, name, with_vectors(context, value, function._annotations.get(name), f"`{name}`"))
            names.bind_generics(context, context.frame.bindings)
            context.execute(function._tree.body)
        tile_variables.require_unchanged(context)
        return Module(function._name, geometry, context.build.block)

    return with_fitting_floats(attempt)


def inline_helper(build: Builder, helper: Any, result: Type, *args: Any) -> Value:
    """Append a library helper, applied to IR values or constants, to the builder's block."""
    context = Compiler(build, Captures(), ONE_UNIT, Checks.NONE)
    operands = [Dynamic(arg) if isinstance(arg, Value) else arg for arg in args]
    try:
        return coerce(context, calls.inline(context, helper, operands, {}), result)
    except Diagnostic as diagnostic:
        raise context.location.error(diagnostic.problem, diagnostic.advice) from None
