"""Atomic operations on one element of a buffer or of shared memory."""

from __future__ import annotations

import functools
from typing import Any

from cubepy.dsl import intrinsics
from cubepy.dsl.frontend import arrays
from cubepy.dsl.frontend.context import LOWERINGS, Context, lowers
from cubepy.dsl.frontend.promotion import coerce, require_scalar, typing_of
from cubepy.dsl.frontend.values import Diagnostic, Dynamic, describe
from cubepy.dsl.ir import Op, Space
from cubepy.dsl.types import F32, I32, U32


def _atomic(context: Context, name: str, array: Any, index: Any, *operands: Any) -> Dynamic:
    view = arrays.require_array(array, f"`atomic_{name}`")
    dtype: Any = view.element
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


def _update(name: str, context: Context, /, array: Any, index: Any, value: Any) -> Dynamic:
    return _atomic(context, name, array, index, value)


for _name in ("add", "sub", "min", "max", "and", "or", "xor", "exchange"):
    LOWERINGS[getattr(intrinsics, f"atomic_{_name}")] = functools.partial(_update, _name)


@lowers(intrinsics.atomic_compare_exchange)
def _compare_exchange(context: Context, array: Any, index: Any, expected: Any, value: Any) -> Dynamic:
    return _atomic(context, "compare_exchange", array, index, expected, value)


@lowers(intrinsics.atomic_load)
def _load(context: Context, array: Any, index: Any) -> Dynamic:
    return _atomic(context, "load", array, index)


@lowers(intrinsics.atomic_store)
def _store(context: Context, array: Any, index: Any, value: Any) -> None:
    _atomic(context, "store", array, index, value)
