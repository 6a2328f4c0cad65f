"""Making vectors and their types."""

from __future__ import annotations

from typing import Any

from cubepy.dsl import intrinsics
from cubepy.dsl.frontend.context import Context, lowers
from cubepy.dsl.frontend.operators import make_vector
from cubepy.dsl.frontend.promotion import (
    coerce,
    common_typing,
    require_scalar,
)
from cubepy.dsl.frontend.values import Diagnostic, Dynamic, constant_int, describe
from cubepy.dsl.types import VectorType, find_dtype
from cubepy.errors import ArgumentError


@lowers(intrinsics.vector_type)
def _vector_type(context: Context, dtype: Any, lanes: Any) -> Any:
    if find_dtype(dtype) is None:
        raise Diagnostic(f"a vector cannot hold {describe(dtype)}", "Give a dtype, such as `f32`.")
    try:
        return intrinsics.vector_type(dtype, constant_int(lanes, "the number of lanes"))
    except ArgumentError as error:
        raise Diagnostic(str(error), "Use a tuple for any other length.") from None


@lowers(intrinsics.vector)
def _vector(context: Context, *lanes: Any) -> Any:
    for lane in lanes:
        require_scalar(lane, "a lane")
    _vector_type(context, common_typing(lanes or (0,)).type, len(lanes))
    return make_vector(context, list(lanes))


def construct_vector(context: Context, type_: VectorType, *lanes: Any) -> Dynamic:
    if len(lanes) == 1:
        return Dynamic(coerce(context, lanes[0], type_))
    if len(lanes) != type_.lanes:
        raise Diagnostic(
            f"{type_} has {type_.lanes} lanes, but is given {len(lanes)}", "Give one value per lane, or one for all."
        )
    return Dynamic(context.build.construct([coerce(context, lane, type_.element) for lane in lanes]))
