"""The elementwise primitives, each with its kernel function, its NumPy form and its gradient."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from cubepy.dsl import mathematics as m
from cubepy.dsl.derivative.rules import OF_ONE_VALUE, OF_TWO_VALUES
from cubepy.dsl.function import func
from cubepy.dsl.ir import Op, semantics
from cubepy.dsl.polyfills.special import rough_erfc
from cubepy.dsl.types import (
    BF16,
    BOOL,
    F32,
    ScalarType,
    widened,
)
from cubepy.kernels.formula import Reduction, add, add_in_any_order
from cubepy.tensors.graph import Elementwise, Saves
from cubepy.tensors.ops import composite, creation

# Which dtypes an op works in. FLOATS converts the others, and the rest refuse them.
ANY, NUMBERS, FLOATS, BITS, INTEGERS = "any", "numbers", "floats", "bools and integers", "integers"

PRIMITIVES: dict[str, tuple[Elementwise, str]] = {}  # each with the dtypes that it takes

_SAVES = {"multiply": Saves.FACTORS, **dict.fromkeys(("add", "subtract", "negative"), Saves.NOTHING)}
_MANY_CHOICES = 2048  # from which `where` is worth a second look


def _declare(
    name: str, takes: str, function: Any, numpy: Any, gradient: Any = None, gives: ScalarType | None = None
) -> None:
    def result(*sources: Any) -> Any:
        return sources[0].shape, gives or sources[-1].dtype

    PRIMITIVES[name] = Elementwise(name, result, numpy, gradient, function, saves=_SAVES.get(name, Saves.ALL)), takes


def _math(name: str, gradient: Any = None, takes: str = FLOATS, gives: ScalarType | None = None) -> None:
    _declare(name, takes, getattr(m, name), m.ON_HOST[name], gradient, gives)


def _with_derivative(name: str, derivative: Callable[[Any, Any], Any], takes: str = FLOATS) -> None:
    """A function of one value `x`, whose derivative is given from `x` and the result `y`."""
    _math(name, lambda grad, y, x: (grad * derivative(x, y),), takes)


@func
def _invert(a: Any) -> Any:
    return not a if a.dtype is BOOL else ~a


# A kernel masks a shift's count. Tensors follow NumPy, where a count out of range shifts every bit out.
@func
def _left_shift(a: Any, b: Any) -> Any:
    return a << b if 0 <= b < a.dtype.bits else a.dtype(0)


@func
def _right_shift(a: Any, b: Any) -> Any:
    return a >> b if 0 <= b < a.dtype.bits else a >> a.dtype.bits - 1 >> 1


def _pow_gradient(grad: Any, result: Any, a: Any, b: Any) -> Any:
    return (
        lambda: m.where(b == 0, 0, grad * b * a ** (b - 1)),
        lambda: m.where((a == 0) & (b >= 0), 0, grad * result * m.log(a)),
    )


def _extreme_gradient(beats: Any, grad: Any, result: Any, a: Any, b: Any) -> Any:
    # Not by `result == a`: a fused `a` is computed again here, and may be rounded differently.
    share = m.where(a == b, grad / 2, grad)
    return lambda: m.where(beats(b, a), 0, share), lambda: m.where(beats(a, b), 0, share)


def _where_in_numpy(condition: Any, a: Any, b: Any) -> Any:
    """Beside a constant zero, as in ReLU, it multiplies bits. NumPy's own branches, and takes ten times as long."""
    if condition.size >= _MANY_CHOICES and a.dtype == b.dtype and condition.shape == a.shape == b.shape:
        for zero, kept in ((a, b), (b, a)):
            if not any(zero.strides) and not any(zero.flat[0].tobytes()):
                return (kept.view(f"u{kept.itemsize}") * (condition if zero is b else ~condition)).view(kept.dtype)
    return np.where(condition, a, b)


def _where_gradient(grad: Any, result: Any, condition: Any, a: Any, b: Any) -> Any:
    return None, lambda: m.where(condition, grad, 0), lambda: m.where(condition, 0, grad)


def _gradient_of_two(rules: tuple[Any, ...], grad: Any, result: Any, a: Any, b: Any) -> Any:
    return lambda: grad * rules[0](a, b, result), lambda: grad * rules[1](a, b, result)


def _sign(x: Any) -> Any:
    return (x > 0).astype(x.dtype) - (x < 0).astype(x.dtype)


_declare("add", ANY, add, np.add, lambda grad, y, a, b: (grad, grad))
_declare("subtract", NUMBERS, composite.subtract, np.subtract, lambda grad, y, a, b: (grad, lambda: -grad))
_declare("multiply", ANY, composite.multiply, np.multiply, lambda grad, y, a, b: (lambda: grad * b, lambda: grad * a))
_declare("divide", FLOATS, composite.divide, np.divide, lambda grad, y, a, b: (lambda: grad / b, lambda: -grad * y / b))
_declare(
    "floor_divide",
    NUMBERS,
    composite.floor_divide,
    np.floor_divide,
    lambda grad, y, a, b: (creation.zeros_like(y),) * 2,
)
_declare("remainder", NUMBERS, composite.remainder, np.mod, lambda grad, y, a, b: (grad, lambda: -grad * (a // b)))
_declare("pow", NUMBERS, pow, semantics.meaning(Op.POW, None, F32, F32), _pow_gradient)
_declare("negative", NUMBERS, composite.negative, np.negative, lambda grad, y, x: (-grad,))
_declare("and", BITS, composite.bitwise_and, np.bitwise_and)
_declare("or", BITS, composite.bitwise_or, np.bitwise_or)
_declare("xor", BITS, composite.bitwise_xor, np.bitwise_xor)
_declare("invert", BITS, _invert, np.invert)
_declare("left_shift", INTEGERS, _left_shift, np.left_shift)
_declare("right_shift", INTEGERS, _right_shift, np.right_shift)
_declare("equal", ANY, composite.equal, np.equal, gives=BOOL)
_declare("not_equal", ANY, composite.not_equal, np.not_equal, gives=BOOL)
_declare("less", ANY, composite.less, np.less, gives=BOOL)
_declare("less_equal", ANY, composite.less_equal, np.less_equal, gives=BOOL)

_declare("where", ANY, m.where, _where_in_numpy, _where_gradient)
_math("minimum", functools.partial(_extreme_gradient, operator.lt), ANY)
_math("maximum", functools.partial(_extreme_gradient, operator.gt), ANY)
_math("fma", lambda grad, y, a, b, c: (lambda: grad * b, lambda: grad * a, grad), NUMBERS)
_math("copysign", lambda grad, y, a, b: (lambda: grad * _sign(a) * _sign(y), creation.zeros_like(y)))
_math("nextafter", lambda grad, y, a, b: (grad, lambda: creation.zeros_like(y)))
_with_derivative("abs", lambda x, y: _sign(x), NUMBERS)
for _name, _derivative in OF_ONE_VALUE.items():
    _with_derivative(_name, _derivative)
for _name, _rules in OF_TWO_VALUES.items():
    _math(_name, functools.partial(_gradient_of_two, _rules))
for _name in ("floor", "ceil", "trunc", "round"):
    _math(_name, lambda grad, y, x: (creation.zeros_like(y),), NUMBERS)
for _name in semantics.FLOAT_TESTS:
    _math(_name, gives=BOOL)
for _name in semantics.INTEGER_MATH:
    _math(_name, takes=INTEGERS)

# The host holds bf16 in f32, whose steps are smaller.
NEXT_BF16 = replace(PRIMITIVES["nextafter"][0], numpy=semantics.meaning(Op.MATH, "nextafter", BF16, BF16))
# For a result that will be rounded to 16 bits.
ROUGH_ERFC = replace(PRIMITIVES["erfc"][0], function=rough_erfc)


def combination(name: str, dtype: ScalarType) -> Reduction:
    """How a sum, prod, max or min of `dtype` takes in each element, whether or not it is a running one."""
    low, high = (-math.inf, math.inf) if dtype.is_float else (dtype.lowest, dtype.highest)
    combine = {"sum": add_in_any_order, "prod": composite.multiply, "max": m.maximum, "min": m.minimum}[name]
    neutral = {"sum": 0, "prod": 1, "max": low, "min": high}[name]
    return Reduction(combine, neutral, widened(dtype))
