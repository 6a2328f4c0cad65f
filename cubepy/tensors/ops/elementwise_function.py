"""`@cb.elementwise`: a scalar function becomes a tensor op, traced once for each combination of argument types."""

from __future__ import annotations

import enum
import functools
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

import numpy as np

from cubepy.dsl.annotations import Const, ConstOf
from cubepy.dsl.captures import Captures
from cubepy.dsl.classes import field_names, is_struct_class
from cubepy.dsl.foreign import HOST_ARRAYS, as_numpy
from cubepy.dsl.frontend.tracing import Operand, Results, trace_function
from cubepy.dsl.function import Function
from cubepy.dsl.ir import Instruction, Op, instructions
from cubepy.dsl.ir.opcodes import COMPARISONS
from cubepy.dsl.signature import StructArgument
from cubepy.dsl.trace import Trace
from cubepy.dsl.types import BOOL, F32, F64, I32, I64, U32, U64, ScalarType, largest_float
from cubepy.errors import DTypeError, RangeError
from cubepy.runtime.launch.arguments import Binder, make_binder
from cubepy.runtime.sizes.symbols import SYMBOLIC, python_type, varies
from cubepy.tensors.ops import arithmetic, creation
from cubepy.tensors.ops.traced import TracedOp
from cubepy.tensors.tensor import Tensor

_MAX_VERSIONS = 256  # of one function
_OPERANDS = (Tensor, int, float, np.generic, list, *HOST_ARRAYS, *SYMBOLIC)
_CONSTANTS = (str, type(None), range, enum.Enum, ScalarType, np.dtype, type)
_CODE = (Function, FunctionType, BuiltinFunctionType, MethodType)


def elementwise(function: Callable[..., Any]) -> Callable[..., Any]:
    """Make a function of numbers a tensor op, which broadcasts, fuses with its neighbours and has gradients.

    The body is in the kernel language. Kernels call it as a helper, and on plain numbers it runs as Python.
    """
    python = function._python if isinstance(function, Function) else function
    return ElementwiseFunction(python, sys._getframe(1).f_locals)


class ElementwiseFunction(Function):
    def __init__(self, python: Any, scope: Mapping[str, Any]) -> None:
        super().__init__(python, scope)
        self._versions: dict[tuple[Any, ...], _Version] = {}
        self._outside: tuple[Captures, str] | None = None
        self._const_binders: dict[tuple[Any, ...], Binder] = {}

    def __call__(self, /, *args: Any, **keywords: Any) -> Any:
        leaves = list(_leaves((*args, *keywords.values())))
        if not any(isinstance(leaf, Tensor) for leaf in leaves):
            if any(isinstance(leaf, np.ndarray | list) and np.ndim(leaf) for leaf in map(as_numpy, leaves)):
                raise DTypeError(f"{self._name} needs a tensor, or only numbers. Wrap the array in cb.tensor().")
            return self._python(*args, **keywords)
        given: list[tuple[Any, Any]] = []
        values = self._bind(args, keywords)
        layout = tuple([self._sort(path, value, given) for path, value in zip(self._paths, values, strict=True)])
        queue, operands = arithmetic.as_operands(self._name, tuple([value for value, _ in given]))
        tensors = [operand for operand in operands if isinstance(operand, Tensor)]
        shape = arithmetic.common_shape(self._name, [tensor.shape for tensor in tensors])
        kinds = tuple([_kind(o, annotation, tensors) for o, (_, annotation) in zip(operands, given, strict=True)])
        version = self._version(layout, kinds)
        version.fit(operands)
        inputs = [arithmetic.conformed(queue, o, shape, kind.dtype) for o, kind in zip(operands, kinds, strict=True)]
        return _applied(version.ops, inputs)

    @functools.cached_property
    def _paths(self) -> list[tuple[str]]:
        for name, parameter in self._signature.parameters.items():
            if parameter.kind is parameter.VAR_KEYWORD:
                raise self._locate_parameter(name).error(f"`{self._name}` takes `**{name}`", "Name each parameter.")
        return [(name,) for name in self._signature.parameters]

    def _bind(self, args: Sequence[Any], keywords: Mapping[str, Any]) -> Sequence[Any]:
        if not keywords and self._positional is not None and len(args) == len(self._positional):
            return args
        try:
            bound = self._signature.bind(*args, **keywords)
        except TypeError as error:
            raise DTypeError(f"{self._name} takes ({', '.join(self._signature.parameters)}): {error}") from None
        bound.apply_defaults()
        return list(bound.arguments.values())

    def _sort(self, path: tuple[Any, ...], value: Any, operands: list[tuple[Any, Any]]) -> Any:
        """What the compiler is told of an argument. A run-time value joins `operands`, and leaves its place there."""
        annotation = self._annotations.get(path[0])
        if isinstance(annotation, ConstOf) or annotation is Const:
            return self._constant(path, value, annotation)
        if isinstance(value, _OPERANDS) and not isinstance(value, _CONSTANTS):
            operands.append((value, annotation))
            return len(operands) - 1
        if (items := _items(value)) is not None:
            # The class is a constant too, so that its methods are watched like helpers.
            version = self._constant(path, type(value), Const) if is_struct_class(type(value)) else None
            parts = tuple(self._sort((*path, k), item, operands) for k, item in enumerate(items))
            return StructArgument(type(value), parts, version)
        if isinstance(value, _CONSTANTS + _CODE) or path == ("self",):
            return self._constant(path, value, Const)
        raise DTypeError(
            f"argument `{path[0]}` of {self._name} cannot be a {type(value).__module__}.{type(value).__name__}. "
            "Pass a tensor, a number, a constant, or a tuple or frozen dataclass of those."
        )

    def _constant(self, path: tuple[Any, ...], value: Any, annotation: Any) -> Any:
        if path not in self._const_binders:
            self._const_binders[path] = make_binder(f"argument `{path[0]}` of {self._name}", annotation, {})
        return self._const_binders[path](value, [], [])

    def _version(self, layout: tuple[Any, ...], kinds: tuple[Operand, ...]) -> _Version:
        outside = self._outside
        if outside is None or not outside[0].is_current():
            captures = Captures()
            outside = self._outside = captures, sys.intern(captures.describe(self))
        key = (outside[1], layout, kinds)
        version = self._versions.get(key)
        if version is None:
            version = _Version(self._name, trace_function(self, [_with_kinds(item, kinds) for item in layout]))
            for stale in list(self._versions)[: 1 - _MAX_VERSIONS]:
                self._versions.pop(stale, None)
            self._versions[key] = version
        return version


class _Version:
    """The function for one combination of dtypes, constants and captured values."""

    def __init__(self, name: str, traces: Trace | Results) -> None:
        self.name = name
        self.narrowings: dict[tuple[int, ScalarType], None] = {}
        self.computed_with: set[int] = set()  # the operands that are more than a choice for the result
        self.ops = self._as_ops(traces)

    def _as_ops(self, traced: Trace | Results) -> TracedOp | Results:
        if isinstance(traced, Results):
            return Results(traced.cls, tuple(map(self._as_ops, traced.items)))
        # A comparison converts too, but it is right for any value.
        used = ((i.op, arg) for i in instructions(traced.body) if i.op not in COMPARISONS for arg in i.args)
        for user, value in (*used, (Op.SELECT, traced.result)):
            source = value.args[0] if isinstance(value, Instruction) and value.op is Op.CONVERT else value
            if not isinstance(source, Instruction) or source.op is not Op.PARAMETER:
                continue
            if user not in (Op.SELECT, Op.SET, Op.CONVERT):
                self.computed_with.add(source.detail)
            if source is not value and (value.type.size == 2 or (value.type.is_integer and source.type.is_integer)):
                self.narrowings[source.detail, value.type] = None
        return TracedOp(traced, self.name)

    def fit(self, operands: list[Any]) -> None:
        """A Python number must fit the types that it takes, or be a mask, as in any other op."""
        for k, dtype in self.narrowings:
            if isinstance(operands[k], Tensor):
                continue
            if dtype.is_float and isinstance(operands[k], SYMBOLIC):
                if varies(operands[k]) and abs(operands[k]) > largest_float(dtype):
                    raise RangeError(f"{self.name} uses {operands[k]} as {dtype}, for which it is too large")
            elif dtype.is_float:
                operands[k] = operands[k] if k in self.computed_with else creation.as_fill(operands[k], dtype)
                creation.rounded(operands[k], dtype)
            elif not dtype.holds(operands[k]):
                raise RangeError(
                    f"{self.name} uses {operands[k]} as {dtype}, which holds {dtype.lowest} to {dtype.highest}"
                )


def _items(value: Any) -> Sequence[Any] | None:
    if is_struct_class(type(value)):
        return [getattr(value, name) for name in field_names(type(value))]
    return value if isinstance(value, tuple) else None


def _leaves(values: Sequence[Any]) -> Iterator[Any]:
    for value in values:
        items = None if isinstance(value, _OPERANDS) else _items(value)
        yield from (value,) if items is None else _leaves(items)


def _kind(operand: Any, annotation: Any, tensors: list[Tensor]) -> Operand:
    """A Python number is held in 32 bits, unless its annotation or a 64-bit tensor asks for another width."""
    if isinstance(operand, Tensor):
        return Operand(operand.dtype, False)
    if isinstance(operand, bool):
        return Operand(BOOL, False)
    kind = python_type(operand)
    if isinstance(annotation, ScalarType) and (annotation.is_float or (annotation.is_integer and kind is int)):
        return Operand(annotation, False)
    dtypes = [tensor.dtype for tensor in tensors]
    if issubclass(kind, int) and annotation is not float:
        signed, unsigned = (I64, U64) if I64 in dtypes or U64 in dtypes else (I32, U32)
        if signed.lowest <= operand <= unsigned.highest or not any(dtype.is_float for dtype in dtypes):
            return Operand(signed if operand <= signed.highest else unsigned, True)
    return Operand(F64 if F64 in dtypes else F32, True)


def _with_kinds(item: Any, kinds: tuple[Operand, ...]) -> Any:
    if isinstance(item, StructArgument):
        return item._replace(items=tuple(_with_kinds(part, kinds) for part in item.items))
    return kinds[item] if isinstance(item, int) else item


def _applied(ops: TracedOp | Results, inputs: list[Tensor]) -> Any:
    if isinstance(ops, TracedOp):
        return ops(inputs)
    return tuple.__new__(ops.cls, [_applied(item, inputs) for item in ops.items])
