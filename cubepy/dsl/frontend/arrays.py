"""Arrays in a kernel: their shapes, their elements, and declaring shared and local ones."""

from __future__ import annotations

import ast
import math
from dataclasses import replace
from typing import Any

from cubepy.dsl import intrinsics
from cubepy.dsl.classes import field_names, is_struct_class
from cubepy.dsl.fields import field_annotations, unwrapped
from cubepy.dsl.frontend import elements
from cubepy.dsl.frontend.context import Context, lowers
from cubepy.dsl.frontend.operators import binary
from cubepy.dsl.frontend.positions import require_cubes
from cubepy.dsl.frontend.promotion import coerce, materialise, require_integer, typing_of
from cubepy.dsl.frontend.values import (
    ArrayView,
    Diagnostic,
    Dynamic,
    Extent,
    Method,
    Strength,
    Struct,
    as_array,
    constant_int,
    describe,
    is_number,
    is_scalar,
    items_of,
    struct_array,
)
from cubepy.dsl.ir import Memory, Op, Space, Value
from cubepy.dsl.ir.nodes import Check
from cubepy.dsl.types import I32, FragmentType, MatrixType, ScalarType, VectorType, find_dtype

MAX_LOCAL_ELEMENTS = 4096
MAX_SHARED_ELEMENTS = 1 << 20
# Up to here a local array is cleared element by element, which lets drivers keep it in registers.
_CLEARED_UNROLLED = 256


def require_array(value: Any, what: str) -> ArrayView:
    if not isinstance(array := as_array(value), ArrayView):
        raise Diagnostic(f"{what} takes an array, not {describe(value)}", "Pass the array and the index separately.")
    return array


def require_numbers(array: ArrayView, what: str) -> ArrayView:
    if array.is_compound:
        raise Diagnostic(
            f"{what} needs an array of numbers, and this one holds {element_name(array.element)}",
            "Annotate the parameter with a dtype, as in `Array[f32]`, or index one element at a time.",
        )
    return array


def element_name(element: Any) -> str:
    return f"`{element.__name__}`" if isinstance(element, type) else str(element)


def _extent(context: Context, extent: int | Extent) -> Any:
    if isinstance(extent, int):
        return extent
    value: Any = context.build.emit(Op.PARAMETER, I32, detail=extent.parameter)
    value.name = extent.name
    return Dynamic(value, Strength.WEAK)


def product(context: Context, factors: Any) -> Any:
    result: Any = 1
    for factor in factors:
        result = binary(context, ast.Mult, result, factor)
    return result


def element_count(context: Context, array: ArrayView) -> Any:
    return product(context, (_extent(context, extent) for extent in array.extents))


def shape_of(context: Context, array: ArrayView) -> tuple[Any, ...]:
    if not array.flat:
        return tuple(_extent(context, extent) for extent in array.extents)
    # Rounded up, in a form that cannot overflow.
    last = binary(context, ast.Sub, element_count(context, array), int(array.lanes > 1))
    return (binary(context, ast.Add, binary(context, ast.FloorDiv, last, array.lanes), int(array.lanes > 1)),)


def attribute(context: Context, array: ArrayView, name: str) -> Any:
    if (field := elements.fields(array).get(name)) is not None:
        return field
    match name:
        case "shape":
            return shape_of(context, array)
        case "size":
            return product(context, shape_of(context, array))
        case "ndim":
            return array.rank
        case "dtype":
            return array.element
        case "flat":
            return replace(array, flat=True)
        case "vectors":
            return Method(_vectors, array)
    raise Diagnostic(
        f"an array in a kernel has no `{name}`",
        "It has shape, size, ndim, dtype, flat and vectors(). Write other operations as loops.",
    )


def _vectors(context: Context, array: ArrayView, lanes: Any) -> ArrayView:
    count = constant_int(lanes, "the number of lanes")
    element = require_numbers(array, "`vectors`").memory.element
    if array.memory.space is Space.LOCAL or not isinstance(element, ScalarType):
        raise Diagnostic(
            "a local array has no `vectors`", "Declare it with vector elements: `cb.local(cb.vector_type(...), n)`."
        )
    allowed = [n for n in (1, 2, 4, 8, 16) if n == 1 or 4 <= n * element.size <= max(16, 4 * element.size)]
    if count not in allowed:
        raise Diagnostic(f"an array of {element} has no vectors of {count} lanes", f"Use one of {allowed}.")
    return replace(array, flat=True, lanes=count)


lowers(_vectors)(_vectors)


def locate(context: Context, array: ArrayView, index: Any) -> Value:
    """The flat position of `array[index]`, to be checked by the bounds pass."""
    indices, name = elements.indices_of(index), array.memory.name
    if len(indices) != array.rank + len(array.item):
        example = f"{name}[{', '.join('ijklmnop'[: array.rank]) or '()'}]"
        raise Diagnostic(
            f"`{name}` has {array.rank} {'axis' if array.rank == 1 else 'axes'}, but is given {len(indices)} "
            f"{'index' if len(indices) == 1 else 'indices'}",
            f"Give one index per axis, as in `{example}`, or use `{name}.flat[i]`.",
        )
    operands: list[Value] = []
    for position, length in zip(indices, (*shape_of(context, array), *array.item), strict=True):
        if is_scalar(position) and typing_of(position).type.is_bool:
            raise Diagnostic(
                "an array cannot be indexed by a mask", "Test each element with `if`. For 0 or 1, use `int(...)`."
            )
        require_integer(position, "an index")
        if is_number(position) and position < 0 and not context.wraps:
            position = binary(context, ast.Add, position, length)
        operands += [materialise(context, position), coerce(context, length, I32)]
    return context.build.emit(Op.LOCATE, I32, operands, Check(name, context.checked, context.wraps))


def load(context: Context, array: ArrayView, index: Any) -> Any:
    if array.fields is not None:
        return Struct(array.fields.cls, tuple(load(context, field, index) for field in _fields_at(array, index)))
    build = context.build
    if array.item:
        shape, positions = elements.positions(array, index)
        numbers = [Dynamic(build.load(array.memory, locate(context, array, each))) for each in positions]
        return elements.assembled(context, shape, numbers)
    value = build.load(array.memory, locate(context, array, index), array.element)
    if array.lanes > 1 and context.wraps:
        # The last vector may reach into the padding, which holds anything.
        size, first = coerce(context, element_count(context, array), I32), _first_element(context, array, index)
        lanes = build.lanes(value)
        inside = [build.apply(Op.LT, build.constant(I32, k), build.sub(size, first)) for k in range(1, array.lanes)]
        value = build.construct(
            [lanes[0], *(build.select(c, lane, 0) for c, lane in zip(inside, lanes[1:], strict=True))]
        )
    return Dynamic(value)


def _fields_at(array: ArrayView, index: Any) -> list[ArrayView]:
    """An index too many would reach into each field."""
    if len(elements.indices_of(index)) != array.rank or isinstance(index, str):
        raise Diagnostic(
            f"{describe(array)} takes one integer for each axis, and has {array.rank}",
            "Name a field after the index, as in `x[i].mass`.",
        )
    return list(elements.fields(array).values())


def as_number(context: Context, array: ArrayView) -> Dynamic:
    """The one element of an array with no axes, which can still be indexed."""
    return Dynamic(load(context, array, ()).value, array=array)


def _first_element(context: Context, array: ArrayView, index: Any) -> Value:
    build = context.build
    (single,) = items_of(index) or (index,)
    position = build.convert(materialise(context, single), I32)
    wrapped = build.add(position, coerce(context, shape_of(context, array)[0], I32))
    return build.mul(build.select(build.apply(Op.LT, position, 0), wrapped, position), array.lanes)


def store(context: Context, array: ArrayView, index: Any, value: Any) -> None:
    if array.fields is not None:
        for field, part in zip(_fields_at(array, index), elements.field_values(array, value), strict=True):
            store(context, field, index, part)
        return
    shape, positions = elements.positions(array, index)
    for position, number in zip(positions, elements.numbers_of(context, array, shape, value), strict=True):
        converted = coerce(context, number, array.memory.element if array.item else array.element)
        context.build.store(array.memory, locate(context, array, position), converted)


def _declare(context: Context, space: Space, dtype: Any, shape: Any, name: str) -> ArrayView:
    if is_struct_class(dtype) and (names := field_names(dtype)):
        declared = field_annotations(dtype)
        fields = (_declare(context, space, unwrapped(declared.get(n)), shape, f"{name}_{n}") for n in names)
        return struct_array(dtype, tuple(fields))
    element: Any = find_dtype(dtype)
    item: tuple[int, ...] = ()
    if space is Space.LOCAL and isinstance(dtype, VectorType | FragmentType):
        element = dtype
    elif isinstance(dtype, VectorType | MatrixType):
        element, item = dtype.element, dtype.shape
    if element is None:
        raise Diagnostic(
            f"a {space.value} array cannot hold {describe(dtype)}",
            f"Write the dtype and then the shape, as in `cb.{space.value}(f32, 64)`.",
        )
    sizes = items_of(shape)
    extents = tuple(constant_int(size, f"the size of a {space.value} array") for size in sizes or (shape,))
    limit = (MAX_LOCAL_ELEMENTS if space is Space.LOCAL else MAX_SHARED_ELEMENTS) // math.prod(item)
    if min(extents) < 1 or math.prod(extents) > limit:
        raise Diagnostic(
            f"a {space.value} array holds 1 to {limit:,} elements",
            "Use a smaller one, or pass a scratch array as an argument.",
        )
    memory = Memory(name, space, element, math.prod((*extents, *item)))
    if space is Space.LOCAL:
        _clear(context, memory)
    return ArrayView(memory, extents, item=item)


@lowers(intrinsics.shared)
def _shared(context: Context, dtype: Any, shape: Any) -> ArrayView:
    require_cubes(context, "shared memory")
    return _declare(context, Space.SHARED, dtype, shape, context.assigned_name or "shared")


@lowers(intrinsics.local)
def _local(context: Context, dtype: Any, shape: Any) -> ArrayView:
    if isinstance(dtype, FragmentType):
        require_cubes(context, "a fragment")
    return _declare(context, Space.LOCAL, dtype, shape, context.assigned_name or "local")


def _clear(context: Context, memory: Memory) -> None:
    build = context.build
    zero = build.zero(memory.element)
    if memory.length <= _CLEARED_UNROLLED:
        context.charge_budget(memory.length // 8)
    for position in build.each_index(memory.length, _CLEARED_UNROLLED, "cleared"):
        build.store(memory, position, zero)


@lowers(intrinsics.sync_cube)
def _sync_cube(context: Context) -> None:
    require_cubes(context, "a barrier")
    context.build.emit(Op.BARRIER, None, detail=True)
