"""Checks a launch's arguments against the annotations, and sorts them into scalars and arrays."""

from __future__ import annotations

import enum
import functools
import inspect
import math
import typing
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import numpy as np

from cubepy.dsl import foreign
from cubepy.dsl.annotations import Array, ConstOf
from cubepy.dsl.captures import Captures
from cubepy.dsl.classes import field_names, is_struct_class
from cubepy.dsl.fields import field_annotations, options_of, unwrapped
from cubepy.dsl.function import Function
from cubepy.dsl.location import user_line
from cubepy.dsl.signature import Argument, ArrayArgument, ConstArgument, LoadedArgument, ScalarArgument, StructArgument
from cubepy.dsl.small_array import is_frozen
from cubepy.dsl.types import (
    BF16,
    BOOL,
    F32,
    F64,
    I32,
    HostArray,
    MatrixType,
    ScalarType,
    VectorType,
    convert,
    find_dtype,
)
from cubepy.errors import DTypeError, LaunchError, LaunchRangeError, RangeError, ShapeError, VariableSizeError
from cubepy.runtime.arrays import DeviceArray, default_dtype, require_fit, require_indexable
from cubepy.runtime.sizes.symbols import Real, current, planning, python_type, substituted, varies

# Takes a value and the launch's scalars and arrays so far, appends to those, and gives its type.
Binder: TypeAlias = Callable[[Any, list[Any], list[Any]], Argument]

NO_ANNOTATION = inspect.Parameter.empty
_ARRAYS = (DeviceArray, *foreign.HOST_ARRAYS)
_MUTABLE = (list, dict, set, *_ARRAYS)
_F32_MAX = float(np.finfo(np.float32).max)


class UnknownAnnotation(Exception):
    """Raised with the annotation; the kernel adds where it is."""


@dataclass(frozen=True)
class LateScalar:
    """Stands for number `index` of those that a plan is given each time it runs."""

    dtype: ScalarType
    index: int


@dataclass(eq=False)
class HostArgument:
    """A NumPy array or a PyTorch tensor, which the launch copies in, and back if the kernel writes it."""

    label: str
    array: HostArray  # of bf16, the bits
    dtype: ScalarType
    torch_tensor: Any = None  # whose memory `array` is


def dtype_of(value: Any) -> ScalarType | None:
    if isinstance(value, DeviceArray):
        return value.dtype
    if isinstance(value, foreign.TorchTensor):
        return BF16 if foreign.is_bf16(value) else default_dtype(foreign.stored(value).dtype)
    if isinstance(value, np.ndarray | np.generic):
        return default_dtype(value.dtype)
    return value.dtype if isinstance(value, LateScalar) else find_dtype(python_type(value))


def _describe(value: Any) -> str:
    if isinstance(value, DeviceArray):
        return f"a tensor of {value.dtype}"
    if isinstance(value, np.ndarray):
        return f"a NumPy array of {value.dtype}"
    if isinstance(value, foreign.TorchTensor):
        return f"a PyTorch tensor of {getattr(value, 'dtype', None)}"
    if type(value).__name__ in ("Tensor", "Array"):  # another library's, which would read as ours
        return f"a {type(value).__module__}.{type(value).__name__}"
    return (
        f"the {type(value).__name__} {value!r}"
        if isinstance(value, float | str | np.generic)
        else f"a {type(value).__name__}"
    )


def element_annotation(annotation: Any) -> Any:
    """`T` for `Array[T]`."""
    return typing.get_args(annotation)[0] if typing.get_origin(annotation) is Array else None


def make_binder(label: str, annotation: Any, generics: Mapping[Any, ScalarType]) -> Binder:
    """`label` names the argument in errors, and `generics` gives each `TypeVar` its dtype."""
    annotation = unwrapped(annotation)
    origin, parts = typing.get_origin(annotation), typing.get_args(annotation)
    if isinstance(annotation, ConstOf) or getattr(annotation, "__name__", None) == "Const":
        return _const_binder(label, getattr(annotation, "inner", None))
    if annotation is Array or origin is Array:
        return _elements_binder(label, parts[0] if parts else Any, generics)
    if (dtype := find_dtype(generics.get(annotation) if isinstance(annotation, TypeVar) else annotation)) is not None:
        return _scalar_binder(label, dtype)
    if isinstance(annotation, VectorType | MatrixType):
        return _small_binder(label, annotation)
    if len(options := options_of(annotation)) == 1:
        return _optional_binder(label, make_binder(label, options[0], generics))
    if origin is tuple or annotation is tuple:
        return _tuple_binder(label, parts or (Any, ...), generics)
    if is_struct_class(origin or annotation):
        return _struct_binder(label, annotation, generics)
    if annotation in (NO_ANNOTATION, Any) or isinstance(annotation, TypeVar):
        return _inferring_binder(label)
    if (
        annotation is np.ndarray
        or origin is np.ndarray
        or (isinstance(annotation, type) and issubclass(annotation, DeviceArray))
    ):
        return _array_binder(label, None)
    raise UnknownAnnotation(annotation)


def _item_binder(label: str, annotation: Any, generics: Mapping[Any, ScalarType]) -> Binder:
    """Within a struct or a tuple, an annotation that means nothing to a kernel only documents."""
    try:
        return make_binder(label, annotation, generics)
    except UnknownAnnotation:
        return _inferring_binder(label)


def _optional_binder(label: str, bind_value: Binder) -> Binder:
    bind_none = _const_binder(label, None)
    return lambda value, scalars, arrays: (bind_none if value is None else bind_value)(value, scalars, arrays)


def _elements_binder(label: str, element: Any, generics: Mapping[Any, ScalarType]) -> Binder:
    """For `Array[element]`."""
    element = unwrapped(element)
    if isinstance(element, VectorType | MatrixType):
        return _array_binder(label, element.element, element.shape)
    if is_struct_class(cls := typing.get_origin(element) or element) and field_names(cls):
        return _struct_array_binder(label, element, generics)
    if element is not Any and not isinstance(element, TypeVar) and find_dtype(element) is None:
        raise UnknownAnnotation(element)
    return _array_binder(label, find_dtype(generics.get(element, element)))


def _struct_array_binder(label: str, annotation: Any, generics: Mapping[Any, ScalarType]) -> Binder:
    """Each field is an array of its own, so a kernel reads only those that it uses, and each has its own gradient."""
    cls, annotations = typing.get_origin(annotation) or annotation, field_annotations(annotation)
    names, bind_class = field_names(cls), _const_binder(label, None)
    binders = [_elements_binder(f"field `{n}` of {label}", annotations.get(n, Any), generics) for n in names]

    def bind(value: Any, scalars: list[Any], arrays: list[Any]) -> Argument:
        if isinstance(value, np.ndarray) and (found := value.dtype.names):
            if missing := [name for name in names if name not in found]:
                raise LaunchError(f"{label} has no field `{missing[0]}`, which a {cls.__name__} needs: it has {found}")
            fields = [value[name] for name in names]
        elif type(value) is cls:
            fields = [getattr(value, name) for name in names]
        else:
            raise LaunchError(
                f"{label} must be a NumPy structured array or a {cls.__name__} of arrays, not {_describe(value)}"
            )
        items, shapes = [], []
        for binder, field in zip(binders, fields, strict=True):
            start = len(scalars)
            items.append(item := binder(field, scalars, arrays))
            shapes.append(tuple(scalars[start : start + _leading_axes(item)]))
            if shapes[-1] != shapes[0]:
                raise LaunchError(
                    f"the fields of {label} must have the same leading axes, but `{names[0]}` has {shapes[0]} "
                    f"and `{names[len(shapes) - 1]}` has {shapes[-1]}"
                )
        return StructArgument(cls, tuple(items), bind_class(cls, scalars, arrays), is_array=True)

    return bind


def _leading_axes(array: Any) -> int:
    return _leading_axes(array.items[0]) if type(array) is StructArgument else int(array.rank - len(array.item))


def _array_binder(label: str, wanted: ScalarType | None, item: tuple[int, ...] = ()) -> Binder:
    def bind(value: Any, scalars: list[Any], arrays: list[Any]) -> Argument:
        if isinstance(value, DeviceArray):
            dtype, shape = value.dtype, value.shape
            if dtype is not wanted and wanted is not None:
                raise LaunchError(
                    f"{label} must be an array of {wanted}, not {_describe(value)}. Convert it with .astype()."
                )
        else:
            value = _host_argument(label, value, wanted)
            dtype, shape = value.dtype, value.array.shape
        if item and shape[-len(item) :] != item:
            raise LaunchError(f"{label} must have shape (..., {', '.join(map(str, item))}), not {shape}")
        scalars += shape
        arrays.append(value)
        return _array_argument(dtype, len(shape), item)

    return bind


_array_argument = functools.cache(ArrayArgument)


def _host_argument(label: str, given: Any, wanted: ScalarType | None) -> HostArgument:
    is_torch = isinstance(given, foreign.TorchTensor)
    try:
        value = foreign.stored(given) if is_torch else given
    except DTypeError as error:
        raise LaunchError(f"{label}: {error}") from None
    if not isinstance(value, np.ndarray) or isinstance(value, np.ma.MaskedArray):
        raise LaunchError(
            f"{label} must be a tensor or a NumPy array, not {_describe(given)}. "
            "Copy it into one with cb.tensor(), and read any results from that copy."
        )
    is_exact = wanted is not None and find_dtype(value.dtype) is wanted
    dtype = BF16 if is_torch and foreign.is_bf16(given) else wanted if is_exact else default_dtype(value.dtype)
    if dtype is None or (wanted is not None and dtype is not wanted):
        expected, how = wanted or "a cubepy dtype", ".to()" if is_torch else ".astype()"
        raise LaunchError(f"{label} must be an array of {expected}, not {_describe(given)}. Convert it with {how}.")
    try:
        require_indexable(value.shape)
        require_fit(value, dtype)
    except (RangeError, ShapeError) as error:
        raise (LaunchRangeError if isinstance(error, RangeError) else LaunchError)(f"{label}: {error}") from None
    return HostArgument(label, value, dtype, given if is_torch else None)


def _scalar_binder(label: str, dtype: ScalarType) -> Binder:
    argument = ScalarArgument(dtype)
    # Values of this type and range need no conversion.
    plain = int if dtype.is_integer else {F32: float, F64: float, BOOL: bool}.get(dtype)
    low, high = (-_F32_MAX, _F32_MAX) if dtype.is_float else (dtype.lowest, dtype.highest)

    def bind(value: Any, scalars: list[Any], arrays: list[Any]) -> Argument:
        if type(value) is plain and low <= value <= high:
            scalars.append(value)
        elif varies(value := current(value)) and not dtype.is_bool:
            if not (dtype if dtype.is_integer and dtype.size <= 4 else I32).holds(value):
                raise LaunchRangeError(f"{label} is `{value}`, which does not fit in {dtype} or in 32 bits")
            scalars.append(value)
        elif isinstance(value, DeviceArray) and not value.shape:
            return _loaded(label, value, dtype, arrays)
        else:
            scalars.append(_convert_scalar(label, value, dtype))
        return argument

    return bind


def _loaded(
    label: str, value: DeviceArray, declared: ScalarType | VectorType | MatrixType, arrays: list[Any]
) -> Argument:
    """The kernel reads the tensor itself, so nothing waits, and a replay sees its latest value."""
    held, dtype = value.dtype, declared if isinstance(declared, ScalarType) else declared.element
    if not (held.is_bool or dtype.is_float or (held.is_integer and dtype.is_integer)):
        raise LaunchError(f"{label} must be of type {declared}, not {_describe(value)}. Convert it with .astype().")
    arrays.append(value)
    return LoadedArgument(held, declared)


def _small_binder(label: str, declared: VectorType | MatrixType) -> Binder:
    """It binds the lanes or the rows as a tuple, which the front end makes a vector or a matrix."""
    count = declared.shape[0]
    if isinstance(declared, MatrixType):
        binders = [_small_binder(f"row {k} of {label}", declared.row) for k in range(count)]
        wanted = f"a matrix of {count} rows of {declared.columns}"
    else:
        binders = [_scalar_binder(f"lane {k} of {label}", declared.element) for k in range(count)]
        wanted = f"a vector of {count} numbers"

    def bind(value: Any, scalars: list[Any], arrays: list[Any]) -> Argument:
        if isinstance(value, DeviceArray) and value.shape == declared.shape:
            return _loaded(label, value, declared, arrays)
        lanes = foreign.as_numpy(value)
        if isinstance(value, int | float | np.generic):
            lanes = np.full(declared.shape, value, object)
        is_array = isinstance(lanes, np.ndarray) and lanes.ndim == len(declared.shape)
        is_sequence = is_array or (isinstance(lanes, Sequence) and not isinstance(lanes, str | bytes))
        if not is_sequence or len(lanes) != count:
            shape = f" and shape {tuple(value.shape)}" if isinstance(value, _ARRAYS) else ""
            found = f"of {len(lanes)}" if is_sequence else _describe(value) + shape
            raise LaunchError(f"{label} must be {wanted}, not {found}")
        if len(declared.shape) == 2 and any(isinstance(row, int | float | np.generic) for row in lanes):
            raise LaunchError(f"{label} must be {wanted}, not {count} numbers")
        return StructArgument(tuple, tuple(each(x, scalars, arrays) for each, x in zip(binders, lanes, strict=True)))

    return bind


def _convert_scalar(label: str, value: Any, dtype: ScalarType) -> Any:
    if isinstance(value, LateScalar):
        return value
    if isinstance(value, foreign.HOST_ARRAYS) and value.ndim == 0:
        value = foreign.as_numpy(value)[()]
    if type(value := current(value)) is Real:
        raise VariableSizeError(
            f"{user_line()}: {label} is `{value}`, a float that varies from call to call. "
            f"Pass the sizes and work it out in the kernel, or pass `cb.tensor({value})`."
        )
    accepted = (bool, np.bool_) + (int, np.integer) * (not dtype.is_bool) + (float, np.floating) * dtype.is_float
    if not isinstance(value, accepted):
        advice = " Annotate it `Array`, or pass one element, with no axes." * isinstance(value, _ARRAYS)
        raise LaunchError(
            f"{label} must be {'a' if dtype.is_bool else 'a number of type'} {dtype}, not {_describe(value)}.{advice}"
        )
    if dtype.is_float and (not isinstance(value, int) or not abs(value) >> 1023):
        if math.isinf(converted := convert(np.asarray(float(value)), dtype).item()) and math.isfinite(value):
            raise LaunchRangeError(f"{label} is {float(value):g}, which does not fit in {dtype}")
        return converted
    if dtype.is_float or not dtype.holds(int(value)):
        shown = int(value) if not abs(int(value)) >> 128 else "too large"
        raise LaunchRangeError(f"{label} is {shown}, which does not fit in {dtype}")
    return int(value)


def _const_binder(label: str, declared: Any) -> Binder:
    # The last value, its captures and its argument: describing a value anew would slow every launch.
    last: list[tuple[Any, Captures, ConstArgument] | None] = [None]
    kinds = {int: (int, np.integer), float: (int, float, np.integer, np.floating), bool: (bool, np.bool_), str: (str,)}
    basic = {"i32": int, "f32": float}.get(getattr(declared, "name", ""), declared)
    accepted = kinds.get(basic) if isinstance(basic, type) else None

    def bind(value: Any, scalars: list[Any], arrays: list[Any]) -> Argument:
        seen = last[0]
        if seen is not None and seen[0] is value and seen[1].is_current():
            return seen[2]
        value, symbols = current(value), planning.get()
        if symbols is not None and substituted(value, symbols.as_traced) is not value:
            raise VariableSizeError(
                f"{user_line()}: {label} is a Const, so it cannot be `{value}`, which varies from call to call. "
                "Annotate it `cb.i32`, or leave that axis out of dynamic_shapes."
            )
        if (isinstance(value, _MUTABLE) and not is_frozen(value)) or (accepted and not isinstance(value, accepted)):
            wanted = f"a constant {basic.__name__}" if accepted else "immutable, such as a number or a tuple"
            raise LaunchError(f"{label} is `Const`, so it must be {wanted}, not {_describe(value)}")
        constant = basic(value) if accepted and not isinstance(value, enum.Enum) else value
        captures = Captures()
        argument = ConstArgument(captures.describe(constant), constant)
        last[0] = value, captures, argument
        return argument

    return bind


def _tuple_binder(label: str, parts: tuple[Any, ...], generics: Mapping[Any, ScalarType]) -> Binder:
    is_open = parts[-1] is ...
    binder_at = functools.cache(lambda k: _item_binder(f"item {k} of {label}", parts[0 if is_open else k], generics))

    def bind(value: Any, scalars: list[Any], arrays: list[Any]) -> Argument:
        if not isinstance(value, tuple) or not (is_open or len(value) == len(parts)):
            raise LaunchError(f"{label} must be a tuple{f' of {len(parts)}' * (not is_open)}, not {_describe(value)}")
        return StructArgument(tuple, tuple(binder_at(k)(item, scalars, arrays) for k, item in enumerate(value)))

    return bind


def _struct_binder(label: str, annotation: Any, generics: Mapping[Any, ScalarType]) -> Binder:
    declared = typing.get_origin(annotation) or annotation

    @functools.lru_cache(maxsize=16)
    def layout(cls: type) -> tuple[list[tuple[str, Binder]], Binder]:
        annotations = field_annotations(annotation if cls is declared else cls)
        binders = [
            (name, _item_binder(f"field `{name}` of {label}", annotations.get(name, Any), generics))
            for name in field_names(cls)
        ]
        return binders, _const_binder(label, None)

    def bind(value: Any, scalars: list[Any], arrays: list[Any]) -> Argument:
        if not isinstance(value, declared) or not is_struct_class(type(value)):
            raise LaunchError(f"{label} must be a {declared.__name__}, not {_describe(value)}")
        cls: Any = type(value)
        fields, bind_class = layout(cls)
        items = tuple(binder(getattr(value, name), scalars, arrays) for name, binder in fields)
        # The class goes in as a constant too, so that its methods are watched like helpers.
        return StructArgument(cls, items, bind_class(cls, scalars, arrays))

    return bind


def _inferring_binder(label: str) -> Binder:
    binder_for: Callable[[Any], Binder] = functools.lru_cache(maxsize=16)(
        lambda annotation: make_binder(label, annotation, {})
    )
    bind_const = _const_binder(label, None)

    def bind(value: Any, scalars: list[Any], arrays: list[Any]) -> Argument:
        if isinstance(value, _ARRAYS):
            array: Any = binder_for(Array)(value, scalars, arrays)
            return array if array.rank else LoadedArgument(array.dtype, None)
        if (dtype := dtype_of(value)) is not None:
            return binder_for(dtype)(value, scalars, arrays)
        if is_struct_class(type(value)) or isinstance(value, tuple):
            return binder_for(type(value) if is_struct_class(type(value)) else tuple)(value, scalars, arrays)
        if isinstance(value, str | ScalarType | Function | enum.Enum | None) or label.startswith("argument `self`"):
            return bind_const(value, scalars, arrays)
        raise LaunchError(
            f"{label} is {_describe(value)}; a kernel takes numbers, arrays, tuples and frozen dataclasses"
        )

    return bind
