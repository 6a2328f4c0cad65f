"""Mixed precision: weights that are kept in f32, and used as halves."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from cubepy.dsl.annotations import DType
from cubepy.dsl.types import BF16, F16, F32, ScalarType, find_dtype
from cubepy.errors import DTypeError
from cubepy.nn.conversion import fitted
from cubepy.nn.module import Module, Parameter
from cubepy.runtime.replay.capture import untraced


def require_half(dtype: DType) -> ScalarType:
    half = find_dtype(dtype)
    if half is None or half not in (F16, BF16):
        raise DTypeError(f"mixed precision takes cb.f16 or cb.bf16, not {dtype!r}")
    return half


def _is_rounded(name: str, parameter: Parameter, half: ScalarType) -> bool:
    """False for a mask. One that does not fit raises, and is looked at only once, so that later steps need not wait."""
    if half not in parameter._half_checks:
        # Outside any trace, where it has a value.
        parameter._half_checks[half] = untraced(fitted, parameter, half, name) is parameter
    return parameter._half_checks[half]


@contextlib.contextmanager
def mixed_precision(module: Module, dtype: DType = F16) -> Iterator[None]:
    """Within this block the module's f32 parameters are rounded copies, whose gradients reach the originals."""
    half = require_half(dtype)
    halved = ((name, item) for name, item, after in module._with_dtypes(half) if after is half)
    floats = [(name, item) for name, item in halved if isinstance(item, Parameter) and item.dtype is F32]
    originals = [(p, p._node, p._vertex) for name, p in floats if _is_rounded(name, p, half)]
    try:
        for parameter, _, _ in originals:
            rounded = parameter.astype(half)
            parameter._set_vertex(rounded._vertex)
            parameter._bind(rounded._node)
        yield
    finally:
        for parameter, node, vertex in originals:
            parameter._set_vertex(vertex)
            parameter._bind(node)
