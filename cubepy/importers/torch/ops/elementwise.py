"""Elementwise ops. Their tensors arrive in one dtype, which is never a half unless they compare."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

from cubepy.dsl import mathematics as m
from cubepy.dsl.types import ScalarType
from cubepy.importers.torch.graph import Kind
from cubepy.importers.torch.ops.shapes import iota_axis
from cubepy.importers.torch.registry import op
from cubepy.nn.layers import activation
from cubepy.tensors import Tensor
from cubepy.tensors.graph import CONSTANT
from cubepy.tensors.ops import composite, creation, views
from cubepy.tensors.ops.arithmetic import common_shape

elementwise = functools.partial(op, kind=Kind.ELEMENTWISE)


def _plain(names: str, function: Callable[..., Any], **traits: Any) -> None:
    elementwise(names, **traits)(lambda *operands: function(*operands))


for _name in (
    *("sqrt", "rsqrt", "exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "erf", "erfc", "hypot", "nextafter"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "atan2", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
    *("copysign", "minimum", "maximum"),
):
    _plain(f"{_name} prims::{_name}", getattr(m, _name))
for _name in ("eq", "ne", "lt", "le", "gt"):
    _plain(f"{_name} prims::{_name}", getattr(operator, _name))
for _name in ("or", "xor"):
    _plain(f"bitwise_{_name} __{_name}__", getattr(composite, f"bitwise_{_name}"))
for _name in ("relu", "sigmoid", "silu", "mish", "hardswish", "hardsigmoid", "leaky_relu", "softplus"):
    _plain(_name, getattr(activation, _name))

_plain("mul prims::mul", operator.mul, wraps=True)
_plain("pow prims::pow", operator.pow, wraps=True)
_plain("neg prims::neg", operator.neg, wraps=True)
_plain("abs prims::abs", abs, wraps=True)
_plain("bitwise_left_shift __lshift__", operator.lshift, wraps=True)
_plain("bitwise_right_shift __rshift__", operator.rshift)
_plain("bitwise_not", operator.invert)
_plain("remainder", operator.mod)
_plain("floor_divide", operator.floordiv)
_plain("reciprocal", composite.reciprocal)
_plain("logaddexp", composite.logaddexp)
_plain("logical_and", lambda a, b: (a != 0) & (b != 0))
_plain("logical_or", lambda a, b: (a != 0) | (b != 0))
_plain("logical_xor", lambda a, b: (a != 0) ^ (b != 0))
_plain("logical_not", lambda x: ~x if x.dtype.is_bool else x == 0)
_plain("isnan", lambda x: x != x)
_plain("isinf", lambda x: abs(x) == math.inf if x.dtype.is_float else x != x)
_plain("signbit", lambda x: m.signbit(x) if x.dtype.is_float else x < 0)
_plain("angle", lambda x: m.where(x != x, x, m.where(x < 0, math.pi, 0.0)))
_plain("where.self", m.where, conditions=1)


def _whole(function: Callable[[Tensor], Any]) -> Callable[[Tensor], Any]:
    return lambda x: function(x) if x.dtype.is_float else x


for _name in ("floor", "ceil", "trunc", "round"):
    _plain(f"{_name} prims::{_name}", _whole(getattr(m, _name)))


@elementwise("add prims::add", wraps=True)
def add(a: Any, b: Any, factor: Any = 1, *, alpha: Any = 1) -> Any:
    """The factor is positional in some overloads."""
    if type(b) is int and b == 0 and a.dtype.is_integer:
        return a
    return a + b if factor * alpha == 1 else a + b * (factor * alpha)


@elementwise("ge prims::ge")
def at_least(a: Any, b: Any) -> Any:
    """`transformers` says that every query may attend by `arange(n) >= 0`."""
    return creation.ones(a.shape, bool) if type(b) is int and b <= 0 and iota_axis(a) is not None else a >= b


@elementwise("bitwise_and __and__")
def both(a: Any, b: Any) -> Any:
    """What is true throughout only broadcasts the other, so a mask of keys is not stored for each query."""
    for one, other in ((a, b), (b, a)):
        if isinstance(one, Tensor) and isinstance(other, Tensor) and one.dtype.is_bool:
            node = one._node
            if node.primitive is CONSTANT and node.number:
                return views.broadcast_to(other, common_shape("and", [one.shape, other.shape]))
    return a & b


@elementwise("sub prims::sub", wraps=True)
def subtract(a: Any, b: Any, factor: Any = 1, *, alpha: Any = 1) -> Any:
    return a - b if factor * alpha == 1 else a - b * (factor * alpha)


@elementwise("div true_divide div.Tensor_mode div.Scalar_mode")
def divide(a: Any, b: Any, *, rounding_mode: str | None = None, dtype: ScalarType) -> Any:
    if rounding_mode != "trunc":
        return a / b if rounding_mode is None else a // b
    return m.trunc(a / b) if dtype.is_float else (a - truncated_remainder(a, b)) // b


@elementwise("fmod prims::fmod")
def truncated_remainder(a: Any, b: Any) -> Any:
    rest = abs(a) % abs(b)
    return m.where(a < 0, -rest, rest)


@elementwise("sign")
def sign(x: Tensor) -> Any:
    return x if x.dtype.is_bool else m.where(x != x, 0, composite.sign(x))


@elementwise("clamp")
def clamp(x: Tensor, low: Any, high: Any) -> Tensor:
    return composite.clip(x, low, high)


@elementwise("hardtanh")
def hardtanh(x: Tensor, low: float, high: float) -> Tensor:
    return activation.hardtanh(x, low, high) if x.dtype.is_float else composite.clip(x, int(low), int(high))


@elementwise("fmax")
def greater_number(a: Tensor, b: Tensor) -> Any:
    return m.where((a >= b) | (b != b), a, b)


@elementwise("fmin")
def lesser_number(a: Tensor, b: Tensor) -> Any:
    return m.where((a <= b) | (b != b), a, b)


@elementwise("gelu")
def gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    return activation.gelu(x, approximate)


@elementwise("elu")
def elu(x: Tensor, alpha: float, scale: float, input_scale: float) -> Any:
    return m.where(x > 0, x, alpha * m.expm1(m.minimum(x, 0) * input_scale)) * scale


@op("masked_fill", Kind.MOVES)
def masked_fill(x: Tensor, mask: Tensor, value: Any, *, dtype: ScalarType) -> Any:
    if isinstance(value, Tensor):
        return m.where(mask, value, x)
    is_lost = x.dtype is not dtype and not (abs(value) <= 65504 or abs(value) == math.inf)
    x = x.astype(dtype) if is_lost else x
    return m.where(mask, creation.full((), value, x.dtype), x)
