"""Atomic operations on one element of a buffer or of shared memory."""

from __future__ import annotations

import functools
from typing import Any

from cubepy.dsl import intrinsics
from cubepy.dsl.frontend import arrays, elements
from cubepy.dsl.frontend.context import LOWERINGS, Context, lowers
from cubepy.dsl.frontend.promotion import coerce, require_scalar, typing_of
from cubepy.dsl.frontend.values import ArrayView, Diagnostic, Dynamic, describe
from cubepy.dsl.ir import Op, Space
from cubepy.dsl.types import F32, I32, U32


def _atomic(context: Context, name: str, array: Any, index: Any, *operands: Any) -> Any:
    """On a vector or a matrix, each number is updated by itself."""
    view = arrays.require_array(array, f"`atomic_{name}`")
    if view.fields is not None:
        raise Diagnostic(f"`atomic_{name}` cannot take {describe(view)}", "Name one field, as in `particles.force`.")
    shape, positions = elements.positions(view, index)
    if shape and name in ("exchange", "compare_exchange", "load", "store"):
        raise Diagnostic(
            f"`atomic_{name}` cannot take a whole {view.element} in one step", "Index one number, as in `(i, 0)`."
        )
    columns = [elements.numbers_of(context, view, shape, operand) for operand in operands]
    old = [_on_number(context, name, view, *each) for each in zip(positions, *columns, strict=True)]
    return elements.assembled(context, shape, old)


def _on_number(context: Context, name: str, view: ArrayView, index: Any, *operands: Any) -> Dynamic:
    dtype: Any = view.memory.element if view.item else view.element
    if view.memory.space is Space.LOCAL:
        raise Diagnostic("no other unit sees a local array, so it has no atomics", "Assign to the element.")
    allowed = (I32, U32) if name in ("and", "or", "xor") else (I32, U32, F32)
    if dtype not in allowed:
        raise Diagnostic(
            f"`atomic_{name}` does not work on {dtype}", f"Use an array of {' or '.join(map(str, allowed))}."
        )
    for operand in operands:
        require_scalar(operand, "the operand of an atomic")
        if typing_of(operand).type.is_float and not dtype.is_float:
            raise Diagnostic(
                f"`{view.memory.name}` holds {dtype}, but the operand is {describe(operand)}",
                "Convert it with `int(...)`, or use an f32 array.",
            )
    values = [coerce(context, operand, dtype) for operand in operands]
    if name == "sub":
        name, values = "add", [context.build.apply(Op.NEG, values[0])]
    elif name == "store":
        name = "exchange"
    return Dynamic(context.build.atomic(name, view.memory, arrays.locate(context, view, index), *values))


def _update(name: str, context: Context, /, array: Any, index: Any, value: Any) -> Any:
    return _atomic(context, name, array, index, value)


for _name in ("add", "sub", "min", "max", "and", "or", "xor", "exchange"):
    LOWERINGS[getattr(intrinsics, f"atomic_{_name}")] = functools.partial(_update, _name)


@lowers(intrinsics.atomic_compare_exchange)
def _compare_exchange(context: Context, array: Any, index: Any, expected: Any, value: Any) -> Any:
    return _atomic(context, "compare_exchange", array, index, expected, value)


@lowers(intrinsics.atomic_load)
def _load(context: Context, array: Any, index: Any) -> Any:
    return _atomic(context, "load", array, index)


@lowers(intrinsics.atomic_store)
def _store(context: Context, array: Any, index: Any, value: Any) -> None:
    _atomic(context, "store", array, index, value)
