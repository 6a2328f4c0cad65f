"""Cooperative-matrix fragments: small matrices that a plane multiplies on the matrix units."""

from __future__ import annotations

from typing import Any

from cubepy.dsl import intrinsics
from cubepy.dsl.frontend import arrays
from cubepy.dsl.frontend.context import Context, lowers
from cubepy.dsl.frontend.messages import fail, located
from cubepy.dsl.frontend.positions import require_cubes
from cubepy.dsl.frontend.promotion import coerce, require_integer
from cubepy.dsl.frontend.values import ArrayView, Diagnostic, Dynamic, constant_int, describe, known
from cubepy.dsl.ir import Op, Space, Value, Variable
from cubepy.dsl.types import BF16, FRAGMENT_ALIGNMENT, I32, FragmentType, find_dtype
from cubepy.errors import ArgumentError


@lowers(intrinsics.fragment_type)
def _fragment_type(context: Context, role: Any, dtype: Any, rows: Any, columns: Any) -> Any:
    if find_dtype(dtype) is None or not isinstance(role, str):
        raise Diagnostic(
            "a fragment type starts with a role and a dtype", 'Write `cb.fragment_type("a", f16, 16, 16)`.'
        )
    try:
        return intrinsics.fragment_type(role, dtype, *(constant_int(n, "a fragment's size") for n in (rows, columns)))
    except ArgumentError as error:
        raise Diagnostic(str(error), "`device.limits.fragments` lists the products that a device has.") from None


def _fragment(value: Any) -> Any:
    if type(value) is not Dynamic or not isinstance(value.type, FragmentType):
        raise Diagnostic(f"expected a fragment, not {describe(value)}", "Get one from `cb.load_fragment`.")
    return value.value


def construct_fragment(context: Context, kind: FragmentType, source: Any) -> Dynamic:
    build = context.build
    require_cubes(context, "a fragment")
    if type(source) is not Dynamic or not isinstance(source.type, FragmentType):
        return Dynamic(build.emit(Op.FRAGMENT_FILL, kind, [coerce(context, source, kind.element)]))
    if source.type != FragmentType(kind.role, source.type.element, kind.rows, kind.columns):
        raise Diagnostic(f"{source.type} cannot become {kind}", "A conversion changes only the dtype.")
    if source.type == kind:
        return source
    if BF16 in (source.type.element, kind.element):  # no mode says how a driver rounds it
        raise Diagnostic(
            f"{source.type} cannot become {kind}",
            f"Convert the elements into a shared array of {kind.element}, and load the fragment from that.",
        )
    return Dynamic(build.emit(Op.FRAGMENT_CONVERT, kind, [source.value]))


def _placement(
    context: Context, kind: FragmentType, array: Any, offset: Any, stride: Any, transposed: Any
) -> tuple[ArrayView, list[Value], bool]:
    view = arrays.require_numbers(arrays.require_array(array, "a fragment access"), "a fragment access")
    if view.memory.space is Space.LOCAL or view.element is not kind.element:
        raise Diagnostic(
            f"{kind} does not fit {describe(view)}", f"Use a shared array or an argument of {kind.element}."
        )
    for number in (offset, stride):
        require_integer(number, "a fragment's offset and stride")
        if type(known(number)) is int and known(number) * kind.element.size % FRAGMENT_ALIGNMENT:
            multiple = FRAGMENT_ALIGNMENT // kind.element.size
            raise Diagnostic(
                f"a fragment's offset and stride must be multiples of {multiple} elements",
                "Pad the rows, or copy the tile to shared memory first.",
            )
    numbers = [coerce(context, number, I32) for number in (offset, stride)]
    return view, numbers, bool(constant_int(transposed, "`transposed`"))


def _fits(context: Context, kind: FragmentType, view: ArrayView, numbers: list[Value], transposed: bool) -> Value:
    """Whether the whole tile is inside the array and aligned. Reports it if not."""
    build, (offset, stride) = context.build, numbers
    lines, width = (kind.columns, kind.rows) if transposed else (kind.rows, kind.columns)
    size = coerce(context, arrays.element_count(context, view), I32)
    room = build.sub(build.sub(size, offset), width)  # divided below, where multiplying could overflow
    misaligned = build.apply(Op.AND, build.apply(Op.OR, offset, stride), FRAGMENT_ALIGNMENT // kind.element.size - 1)
    fits = build.all_of(
        [
            build.apply(Op.EQ, misaligned, 0),
            build.apply(Op.GE, build.apply(Op.OR, offset, stride), 0),
            build.apply(Op.LE, offset, size),
            build.apply(Op.LE, stride, build.apply(Op.FLOOR_DIV, room, max(lines - 1, 1))),
        ]
    )
    with build.when(build.invert(fits)):
        shown = [(Dynamic(value), None) for value in (offset, stride, size)]
        problem = f" is misaligned, or out of range for `{view.memory.name}` of length "
        message = ["a fragment at offset ", shown[0], " with stride ", shown[1], problem, shown[2]]
        fail(context, "bounds", located(context, message))
    return fits


@lowers(intrinsics.load_fragment)
def _load(context: Context, kind: Any, array: Any, offset: Any, stride: Any, transposed: Any = False) -> Dynamic:
    build = context.build
    if not isinstance(kind, FragmentType):
        raise Diagnostic(f"expected a fragment type, not {describe(kind)}", "Make one with `cb.fragment_type`.")
    require_cubes(context, "a fragment")
    view, numbers, by_columns = _placement(context, kind, array, offset, stride, transposed)
    if not context.checked:
        return Dynamic(build.emit(Op.FRAGMENT_LOAD, kind, numbers, by_columns, view.memory))
    loaded = Variable("fragment", kind)
    build.set(loaded, build.zero(kind))
    with build.when(_fits(context, kind, view, numbers, by_columns)):
        build.set(loaded, build.emit(Op.FRAGMENT_LOAD, kind, numbers, by_columns, view.memory))
    return Dynamic(build.get(loaded))


@lowers(intrinsics.store_fragment)
def _store(context: Context, fragment: Any, array: Any, offset: Any, stride: Any, transposed: Any = False) -> None:
    build, value = context.build, _fragment(fragment)
    view, numbers, by_columns = _placement(context, value.type, array, offset, stride, transposed)
    with build.when(_fits(context, value.type, view, numbers, by_columns) if context.checked else build.all_of([])):
        build.emit(Op.FRAGMENT_STORE, None, [*numbers, value], by_columns, view.memory)


@lowers(intrinsics.mma)
def _mma(context: Context, a: Any, b: Any, total: Any) -> Dynamic:
    operands = [_fragment(operand) for operand in (a, b, total)]
    left, right, result = (operand.type for operand in operands)
    roles = (left.role, right.role, result.role)
    if roles != ("a", "b", "sum") or (left.rows, left.columns, right.columns) != (
        result.rows,
        right.rows,
        result.columns,
    ):
        raise Diagnostic(
            f"{left} times {right} cannot be added to {result}",
            'Give an "a" of M by K, a "b" of K by N and a "sum" of M by N.',
        )
    if left.element is not right.element:
        raise Diagnostic(f"{left} cannot be multiplied by {right}", "Give both the same dtype.")
    return Dynamic(context.build.emit(Op.FRAGMENT_MMA, result, operands))
