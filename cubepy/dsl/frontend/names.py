"""Reading and assigning names: locals keep one type, and outer names are constants."""

from __future__ import annotations

import dataclasses
import enum
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any, TypeVar, get_args, get_origin

import numpy as np

from cubepy.dsl.annotations import Array
from cubepy.dsl.captures import MISSING
from cubepy.dsl.classes import field_names, is_struct_class, redefined_operator
from cubepy.dsl.frontend import arrays, vectors
from cubepy.dsl.frontend.context import Context, LocalType
from cubepy.dsl.frontend.declared import make_struct
from cubepy.dsl.frontend.flow import fetch
from cubepy.dsl.frontend.positions import position
from cubepy.dsl.frontend.promotion import Typing, coerce, may_outgrow, meet, typing_of
from cubepy.dsl.frontend.suggestions import undefined
from cubepy.dsl.frontend.values import (
    ArrayView,
    Diagnostic,
    Dynamic,
    IteratorValue,
    Method,
    Slice,
    Strength,
    Tile,
    Unusable,
    describe,
    is_numeric,
)
from cubepy.dsl.function import Function
from cubepy.dsl.intrinsics import Position
from cubepy.dsl.ir import Instruction
from cubepy.dsl.small_array import is_frozen
from cubepy.dsl.trace import Trace
from cubepy.dsl.types import BOOL, FROM_NUMPY, FragmentType, MatrixType, ScalarType, VectorType, element_of, find_dtype

# The commonest, and three frozen dataclasses that are no structs.
_CAPTURED_UNCHANGED = frozenset(
    {bool, int, float, type, FunctionType, Function, ScalarType, VectorType, MatrixType, FragmentType}
)
_IMMUTABLE = (str, type(None), range, ScalarType, enum.Enum, Function, Trace)
_CODE = (FunctionType, BuiltinFunctionType, ModuleType, type, np.ufunc)


def capture(context: Context, value: Any, name: str) -> Any:
    """A Python object from outside the kernel as a compile-time value."""
    if type(value) in _CAPTURED_UNCHANGED:
        return value
    if value is MISSING:
        function = context.frame.function
        raise undefined(name, [*function._locals, *function._python.__globals__])
    if isinstance(value, TypeVar):
        if value not in context.frame.generics:
            raise Diagnostic(
                f"`{name}` stands for no dtype here",
                f"Annotate a parameter of this function `Array[{name}]`, or use the `.dtype` of a value.",
            )
        return context.frame.generics[value]
    if isinstance(value, Position):
        return position(context, value.name)
    if isinstance(value, np.float64 | np.int64):  # NumPy's defaults say nothing of a wanted width
        return value.item()
    if isinstance(value, np.generic) and value.dtype in FROM_NUMPY:
        return Dynamic(context.build.constant(FROM_NUMPY[value.dtype], value.item()))
    if is_frozen(value) and value.dtype in FROM_NUMPY and value.ndim in (1, 2):
        return vectors.from_entries(context, _entries(context, value))
    if operator := redefined_operator(value):
        advice = "Use its `.value`." if isinstance(value, enum.Enum) else "Use a plain value, or a frozen dataclass."
        raise Diagnostic(f"`{name}` is of the class {type(value).__name__}, which has its own `{operator}`", advice)
    if isinstance(value, int | float):
        return int(value) if isinstance(value, int) else float(value)
    if isinstance(value, np.dtype) and (dtype := find_dtype(value)):
        return dtype
    if is_struct_class(type(value)):
        fields = (capture(context, getattr(value, f, MISSING), f"{name}.{f}") for f in field_names(type(value)))
        return make_struct(context, type(value), tuple(fields))
    if isinstance(value, tuple):
        return tuple(capture(context, item, f"{name}[{k}]") for k, item in enumerate(value))
    if isinstance(value, slice) and context.has_tiles:
        return Slice(*(capture(context, bound, name) for bound in (value.start, value.stop, value.step)))
    if isinstance(value, MethodType) and isinstance(value.__func__, Function):
        return Method(value.__func__, capture_lazily(context, value.__self__, "self"))
    if isinstance(value, _IMMUTABLE + _CODE + (MethodType,)) or (
        type(value).__module__.startswith("numpy") and callable(value)
    ):
        return value
    if hasattr(value, "forall"):
        raise Diagnostic(f"`{name}` is a kernel, which another kernel cannot use", "Decorate helpers with @cb.func.")
    if hasattr(value, "shape"):
        advice = "Pass it to the kernel as an argument annotated `Array`."
    elif isinstance(value, list | set):
        advice = "Make it a tuple, or pass it to the kernel as an array."
    elif dataclasses.is_dataclass(value):
        advice = "Declare its class with `@dataclass(frozen=True)`."
    else:
        advice = "Constants are numbers, strings, dtypes, tuples, frozen dataclasses and @cb.func helpers."
    raise Diagnostic(f"`{name}` is {describe(value)}, which could change after the kernel is compiled", advice)


def _entries(context: Context, value: Any) -> Any:
    if value.ndim:
        return tuple(_entries(context, part) for part in value)
    return Dynamic(context.build.constant(FROM_NUMPY[value.dtype], value.item()))


def capture_lazily(context: Context, value: Any, name: str) -> Any:
    """Like `capture`, but an unfit value is an error only if it is used."""
    try:
        return capture(context, value, name)
    except Diagnostic as diagnostic:
        return Unusable(diagnostic.problem.removeprefix(f"`{name}` "), diagnostic.advice)


def is_local(context: Context, name: str) -> bool:
    return name in context.frame.comprehension or name in context.frame.function._locals


def read(context: Context, name: str) -> Any:
    frame = context.frame
    if name in frame.comprehension:
        return frame.comprehension[name]
    if name in frame.function._locals:
        value = frame.binding(name)
        if type(value) is Unusable:
            raise Diagnostic(f"`{name}` {value.problem}", value.advice)
        if type(value) is Dynamic and value.array is not None:  # which may have been written since
            return arrays.as_number(context, value.array)
        return fetch(context, value)
    return capture(context, frame.names[name], name)


def bind_generics(context: Context, arguments: dict[str, Any]) -> None:
    """Each `TypeVar` names the dtype of the first array annotated with it, or else of the first number."""
    frame = context.frame
    annotated = [(frame.function._annotations.get(name), value) for name, value in arguments.items()]
    for annotation, value in annotated:
        if get_origin(annotation) is Array and isinstance(value, ArrayView):
            frame.generics.setdefault(get_args(annotation)[0], value.element)
    for annotation, value in annotated:
        if isinstance(annotation, TypeVar) and is_numeric(value):
            frame.generics.setdefault(annotation, typing_of(value).type)


def declare(context: Context, name: str, dtype: ScalarType | VectorType) -> None:
    """`name: dtype`, which fixes the type of what is assigned later."""
    context.frame.local_types.setdefault(name, LocalType(dtype, Strength.STRONG, False, context.location.line))


def assign(context: Context, name: str, value: Any, afresh: bool = False) -> None:
    """Bind a local. A loop's own variable starts `afresh`, whatever type the name had before."""
    frame = context.frame
    if isinstance(value, IteratorValue):
        raise Diagnostic(
            "an iterator cannot be kept in a variable", "Loop over it directly, or make it a `tuple(...)`."
        )
    earlier = None if afresh else frame.local_types.get(name)
    if is_numeric(value):
        if earlier is None:
            typing = typing_of(value)
            frame.local_types[name] = LocalType(*typing, typing.strength is Strength.LITERAL, context.location.line)
        else:
            value = _with_local_type(context, name, earlier, value)
        if type(value) is Dynamic and isinstance(value.value, Instruction) and not value.value.name:
            value.value.name = name
    elif earlier is None or earlier.strength is Strength.LITERAL or type(value) is Tile:
        frame.local_types.pop(name, None)
    elif name != "_":
        raise _changed_type(name, earlier, describe(value))
    frame.bind(name, value)


def _with_local_type(context: Context, name: str, earlier: LocalType, value: Any) -> Any:
    typing = typing_of(value)
    same = typing.type == earlier.type
    adapts = same or (
        _adapts_to(typing, Typing(earlier.type, earlier.strength)) and not may_outgrow(value, earlier.type)
    )
    if typing.strength < earlier.strength and adapts:
        return Dynamic(coerce(context, value, earlier.type), earlier.strength)
    becomes_float = earlier.from_literal and element_of(earlier.type).is_integer and element_of(typing.type).is_float
    free = earlier.strength is Strength.LITERAL or name == "_" or becomes_float
    if not (same or free or _adapts_to(Typing(earlier.type, earlier.strength), typing)):
        raise _changed_type(name, earlier, str(typing.type))
    if not same or typing.strength > earlier.strength:
        context.frame.local_types[name] = dataclasses.replace(
            earlier, type=typing.type, strength=typing.strength, line=context.location.line
        )
    return value


def _adapts_to(weaker: Typing, firmer: Typing) -> bool:
    """Whether a literal or plain Python number takes the other type without changing its kind."""
    if weaker.strength >= firmer.strength or isinstance(firmer.type, FragmentType) or firmer.type is BOOL:
        return False
    same_kind = weaker.type.is_float == element_of(firmer.type).is_float
    return (same_kind or weaker.strength is Strength.LITERAL) and meet(weaker, firmer).type == firmer.type


def _changed_type(name: str, earlier: LocalType, new: str) -> Diagnostic:
    cast = f", or convert the value with `cb.{earlier.type}(...)`" if isinstance(earlier.type, ScalarType) else ""
    became_float = element_of(earlier.type).is_integer and new in ("f32", "f64")
    division = " Note that `/` gives a float; `//` does not." * became_float
    return Diagnostic(
        f"`{name}` has been {earlier.type} since line {earlier.line}, and cannot become {new}",
        f"A variable keeps one type. Use a new name{cast}.{division}",
    )
