"""Arithmetic, comparisons, logic and casts."""

from __future__ import annotations

import functools
import operator
from typing import Any

import numpy as np

from cubepy.deploy.onnx.ops.registry import Call, one_of, op
from cubepy.deploy.onnx.values import HOST_DTYPES, Value, Wide, dtype_of
from cubepy.dsl import mathematics as m
from cubepy.dsl.types import F32, F64, convert, widened
from cubepy.tensors import Tensor, arithmetic, formulas
from cubepy.tensors.creation import zeros_like

_MATH = (
    "Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Exp Expm1 Floor IsNaN Log Log1p Round Sin Sinh Sqrt Tan Tanh"
)
_OTHERS: dict[tuple[str, ...], Any] = {
    ("Add",): operator.add,
    ("Sub",): operator.sub,
    ("Mul",): operator.mul,
    ("Neg",): operator.neg,
    ("Equal",): operator.eq,
    ("Less",): operator.lt,
    ("LessOrEqual",): operator.le,
    ("Greater",): operator.gt,
    ("GreaterOrEqual",): operator.ge,
    ("And", "BitwiseAnd"): operator.and_,
    ("Or", "BitwiseOr"): operator.or_,
    ("Xor", "BitwiseXor"): operator.xor,
    ("Not", "BitwiseNot"): operator.invert,
}
for _name in _MATH.split():
    op(_name)(getattr(m, _name.lower()))
for _names, _function in _OTHERS.items():
    op(*_names)(_function)
op("Where")(m.where)
op("Sign")(formulas.sign)
op("Reciprocal")(formulas.reciprocal)


def wide(x: Tensor) -> Tensor:
    """A half in f32, so that a formula of several steps is rounded once."""
    return x.astype(widened(x.dtype))


@op("Erf")
def erf(x: Tensor) -> Tensor:
    return m.erf(x).astype(x.dtype)


@op("Div")
def divide(a: Tensor, b: Tensor) -> Tensor:
    """Integers are rounded toward zero."""
    if a.dtype.is_float:
        return a / b
    return a // b + _rounds_down(a, b).astype(a.dtype) if a.dtype.is_signed else a // b


def _rounds_down(a: Tensor, b: Tensor) -> Tensor:
    """Where the floor of a quotient is not its truncation."""
    return (a % b != 0) & ((a < 0) != (b < 0))


@op("Mod")
def remainder(a: Tensor, b: Tensor, *, fmod: int) -> Tensor:
    if not fmod:
        return a % b
    if a.dtype.is_float:
        return m.copysign(abs(a) % abs(b), a)
    return m.where(_rounds_down(a, b), a % b - b, a % b)


@op("Pow")
def power(base: Tensor, exponent: Value, *, call: Call) -> Tensor:
    if isinstance(exponent, np.ndarray) and exponent.ndim <= base.ndim and exponent.ravel().tolist() in ([2], [3]):
        return base ** int(exponent.item())  # as products
    exponent = call.place.tensor(exponent)
    if base.dtype.is_float:
        return (wide(base) ** exponent.astype(widened(base.dtype))).astype(base.dtype)
    if exponent.dtype.is_integer:
        return base ** exponent.astype(base.dtype)
    dtype = widened(call.place.held(F64))
    result = base.astype(dtype) ** exponent.astype(dtype)
    # A whole power that came out just too low must not be truncated.
    return m.where((exponent == m.floor(exponent)) & (exponent >= 0), m.round(result), result).astype(base.dtype)


@op("BitShift")
def shift(x: Tensor, counts: Tensor, *, direction: str) -> Tensor:
    return x << counts if one_of("direction", direction, "LEFT", "RIGHT") == "LEFT" else x >> counts


@op("Max")
def greatest(*xs: Tensor) -> Tensor:
    return functools.reduce(m.maximum, xs)


@op("Min")
def least(*xs: Tensor) -> Tensor:
    return functools.reduce(m.minimum, xs)


@op("Sum")
def total(*xs: Tensor) -> Tensor:
    return functools.reduce(operator.add, xs)


@op("Mean")
def mean(*xs: Tensor) -> Tensor:
    return (total(*map(wide, xs)) / len(xs)).astype(xs[0].dtype)


@op("Clip")
def clip(x: Tensor, min: Tensor | float | None = None, max: Tensor | float | None = None) -> Tensor:
    return formulas.clip(x, *(bound.reshape(()) if isinstance(bound, Tensor) else bound for bound in (min, max)))


@op("IsInf")
def is_infinite(x: Tensor, *, detect_negative: int, detect_positive: int) -> Tensor:
    found = zeros_like(x, bool)
    found = found | (x == -np.inf) if detect_negative else found
    return found | (x == np.inf) if detect_positive else found


@op("Cast")
def cast(x: Tensor, *, to: int, call: Call, **of_8_bit_floats: Any) -> Tensor:
    return x.astype(call.place.dtype(to))


@op("CastLike", folds=False, inspects=(1,))
def cast_like(x: Value, like: Value, *, call: Call, **of_8_bit_floats: Any) -> Value:
    x, dtype = x.tensor if isinstance(x, Wide) else x, dtype_of(like)
    if dtype is call.place.half:  # the model casts to float
        if isinstance(x, Tensor):
            return Wide(x.astype(F32), dtype)
        dtype = F32
    if isinstance(x, Tensor):
        return x.astype(call.place.held(dtype) if isinstance(like, np.ndarray) else dtype)
    if isinstance(like, Tensor) and call.place.held(dtype_of(x)) is dtype:
        return x
    return np.asarray(convert(np.asarray(x, dtype_of(x).dtype), dtype), HOST_DTYPES[dtype])


@op("BitCast")
def bitcast(x: Tensor, *, to: int, call: Call) -> Tensor:
    dtype = call.place.dtype(to)
    if dtype.is_bool or x.dtype.is_bool:
        return x.astype(dtype)
    return arithmetic.bitcast(x, dtype)
