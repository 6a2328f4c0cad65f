"""Arithmetic, comparisons, logic and casts."""

from __future__ import annotations

import functools
import operator
from typing import Any

import numpy as np

from cubepy.dsl import mathematics as m
from cubepy.dsl.types import F32, I64, U64, convert, widened
from cubepy.importers.onnx import integers
from cubepy.importers.onnx.registry import Call, one_of, op
from cubepy.importers.onnx.values import DTYPES, HOST_DTYPES, Value, Wide, dtype_of
from cubepy.tensors import Tensor
from cubepy.tensors.ops import arithmetic, composite, overflow
from cubepy.tensors.ops.bounds import bounds
from cubepy.tensors.ops.creation import zeros_like

_MATH = "Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Exp Expm1 Floor IsNaN Log Log1p Round Sin Sinh Sqrt Tan Tanh"
for _name in _MATH.split():
    op(_name)(getattr(m, _name.lower()))
op("Equal")(operator.eq)
op("Less")(operator.lt)
op("LessOrEqual")(operator.le)
op("Greater")(operator.gt)
op("GreaterOrEqual")(operator.ge)
op("And", "BitwiseAnd")(operator.and_)
op("Or", "BitwiseOr")(operator.or_)
op("Xor", "BitwiseXor")(operator.xor)
op("Not")(operator.invert)
op("Where")(m.where)
op("Sign")(composite.sign)
op("Reciprocal")(composite.reciprocal)


def _arithmetic(name: str, function: Any, in_floats: Any = None) -> None:
    @op(name)
    def compute(*operands: Tensor, call: Call) -> Tensor:
        return integers.exactly(call, function, *operands, in_floats=in_floats)


_arithmetic("Add", operator.add)
_arithmetic("Sub", operator.sub)
_arithmetic("Mul", operator.mul)
_arithmetic("Neg", operator.neg)
_arithmetic("Abs", m.abs)
_arithmetic("BitwiseNot", operator.invert, lambda x: -1 - x)  # whose upper bits no u32 holds


def wide(x: Tensor) -> Tensor:
    """A half in f32, so that a formula of several steps is rounded once."""
    return x.astype(widened(x.dtype))


@op("Erf")
def erf(x: Tensor) -> Tensor:
    return m.erf(x).astype(x.dtype)


@op("Div")
def quotient(a: Tensor, b: Tensor, *, call: Call) -> Tensor:
    result = divide(a, b)
    if a.dtype.is_signed and integers.is_narrowed(a.dtype, call) and bounds(b)[0] < 0:
        return overflow.checked(result, (a != a.dtype.lowest) | (b != -1), integers.message(a.dtype, call))
    return result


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


def _truncated_power(base: Tensor, exponent: Tensor, call: Call) -> Tensor:
    """A negative power is a fraction, unless the base is ±1."""
    exponent = exponent.astype(base.dtype)
    natural = m.maximum(m.where(exponent < 0, exponent % 2, exponent), 0)
    powers = integers.exactly(call, operator.pow, base, natural)
    return m.where((exponent < 0) & (abs(base) != 1), 0, powers)


@op("Pow")
def power(base: Tensor, exponent: Value, *, call: Call) -> Tensor:
    if isinstance(exponent, np.ndarray) and exponent.ndim <= base.ndim and exponent.ravel().tolist() in ([2], [3]):
        return integers.exactly(call, lambda x: x ** int(exponent.item()), base)  # as products
    if isinstance(exponent, np.ndarray) and exponent.dtype == np.float64 and base.dtype is F32:
        exponent = convert(exponent, F32)  # which needs no f64
    exponent = call.place.tensor(exponent)
    if base.dtype.is_float:
        return (wide(base) ** exponent.astype(widened(base.dtype))).astype(base.dtype)
    if exponent.dtype.is_integer:
        return _truncated_power(base, exponent, call)
    is_whole = (exponent == m.floor(exponent)) & (exponent >= 0)
    whole = _truncated_power(base, m.where(is_whole, exponent, 0), call)
    floats = base.astype(call.place.widest_float)
    others = floats ** m.where(is_whole, 0, exponent).astype(floats.dtype)
    return m.where(is_whole, whole, integers.truncated(others, base.dtype, call))


@op("BitShift")
def shift(x: Tensor, counts: Tensor, *, direction: str, call: Call) -> Tensor:
    if one_of("direction", direction, "LEFT", "RIGHT") == "RIGHT":
        return x >> counts
    return integers.exactly(call, operator.lshift, x, counts, in_floats=lambda x, counts: x * m.exp2(counts))


def _combined(combine: Any, *xs: Tensor) -> Tensor:
    return functools.reduce(combine, xs)


op("Max")(functools.partial(_combined, m.maximum))
op("Min")(functools.partial(_combined, m.minimum))
op("Sum")(functools.partial(_combined, operator.add))


@op("Mean")
def mean(*xs: Tensor) -> Tensor:
    return (_combined(operator.add, *map(wide, xs)) / len(xs)).astype(xs[0].dtype)


@op("Clip")
def clip(x: Tensor, min: Tensor | float | None = None, max: Tensor | float | None = None) -> Tensor:
    return composite.clip(x, *(bound.reshape(()) if isinstance(bound, Tensor) else bound for bound in (min, max)))


@op("IsInf")
def is_infinite(x: Tensor, *, detect_negative: int, detect_positive: int) -> Tensor:
    found = zeros_like(x, bool)
    found = found | (x == -np.inf) if detect_negative else found
    return found | (x == np.inf) if detect_positive else found


@op("Cast")
def cast(x: Tensor, *, to: int, call: Call, **of_8_bit_floats: Any) -> Tensor:
    return integers.converted(x, call.place.dtype(to), call)


@op("CastLike", folds=False, inspects=(1,))
def cast_like(x: Value, like: Value, *, call: Call, **of_8_bit_floats: Any) -> Value:
    x, dtype = x.tensor if isinstance(x, Wide) else x, dtype_of(like)
    if dtype is call.place.half:  # the model casts to float
        if isinstance(x, Tensor):
            return Wide(x.astype(F32), dtype)
        dtype = F32
    if isinstance(x, Tensor):
        return integers.converted(x, call.place.held(dtype) if isinstance(like, np.ndarray) else dtype, call)
    if isinstance(like, Tensor) and integers.is_narrowed(dtype, call):
        dtype = I64 if dtype.is_signed else U64  # whether it fits is seen where it meets a tensor
    elif isinstance(like, Tensor) and dtype_of(x) is F32 and call.place.float is dtype:
        return x
    return np.asarray(convert(np.asarray(x, dtype_of(x).dtype), dtype), HOST_DTYPES[dtype])


@op("BitCast")
def bitcast(x: Tensor, *, to: int, call: Call) -> Tensor:
    dtype = call.place.dtype(to)
    if dtype.is_bool or x.dtype.is_bool:
        return x.astype(dtype)
    if DTYPES[to].size > dtype.size:  # between int64 and uint64, which is also what a cast does
        return integers.converted(x, dtype, call)
    return arithmetic.bitcast(x, dtype)
