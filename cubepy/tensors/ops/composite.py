"""The array API standard's elementwise functions that are formulas of operators.

Like `cb.tanh`, each works on tensors, inside kernels, and on NumPy arrays and numbers.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from cubepy.dsl.foreign import as_numpy
from cubepy.dsl.function import Function
from cubepy.dsl.mathematics import exp, floor, isinf, log1p, maximum, minimum, where
from cubepy.tensors.ops import arithmetic
from cubepy.tensors.tensor import Tensor


class _Formula(Function):
    def __call__(self, *operands: Any, **named: Any) -> Any:
        # Lists and numbers have operators of their own, with other meanings.
        given = [operand for operand in (*operands, *named.values()) if operand is not None]
        if any(isinstance(operand, Tensor) for operand in given):
            given = arithmetic.as_operands(self._name, tuple(given))[1]
        else:
            has_array = not all(isinstance(operand, int | float) for operand in given)
            given = [o if has_array and isinstance(o, int | float) else np.asarray(as_numpy(o)) for o in given]
        converted = iter(given)
        positional = [None if operand is None else next(converted) for operand in operands]
        keywords = {name: None if operand is None else next(converted) for name, operand in named.items()}
        with np.errstate(all="ignore"):
            return self._python(*positional, **keywords)


def _formula(function: Callable[..., Any]) -> Callable[..., Any]:
    return _Formula(function)


@_formula
def add(x1: Any, x2: Any) -> Any:
    return x1 + x2


@_formula
def subtract(x1: Any, x2: Any) -> Any:
    return x1 - x2


@_formula
def multiply(x1: Any, x2: Any) -> Any:
    return x1 * x2


@_formula
def divide(x1: Any, x2: Any) -> Any:
    return x1 / x2


@_formula
def floor_divide(x1: Any, x2: Any) -> Any:
    return x1 // x2


@_formula
def remainder(x1: Any, x2: Any) -> Any:
    return x1 % x2


@_formula
def pow(x1: Any, x2: Any) -> Any:
    return x1**x2


@_formula
def equal(x1: Any, x2: Any) -> Any:
    return x1 == x2


@_formula
def not_equal(x1: Any, x2: Any) -> Any:
    return x1 != x2


@_formula
def less(x1: Any, x2: Any) -> Any:
    return x1 < x2


@_formula
def less_equal(x1: Any, x2: Any) -> Any:
    return x1 <= x2


@_formula
def greater(x1: Any, x2: Any) -> Any:
    return x1 > x2


@_formula
def greater_equal(x1: Any, x2: Any) -> Any:
    return x1 >= x2


@_formula
def bitwise_and(x1: Any, x2: Any) -> Any:
    return x1 & x2


@_formula
def bitwise_or(x1: Any, x2: Any) -> Any:
    return x1 | x2


@_formula
def bitwise_xor(x1: Any, x2: Any) -> Any:
    return x1 ^ x2


@_formula
def bitwise_left_shift(x1: Any, x2: Any) -> Any:
    return x1 << x2


@_formula
def bitwise_right_shift(x1: Any, x2: Any) -> Any:
    return x1 >> x2


@_formula
def logical_and(x1: Any, x2: Any) -> Any:
    return (x1 != 0) & (x2 != 0)


@_formula
def logical_or(x1: Any, x2: Any) -> Any:
    return (x1 != 0) | (x2 != 0)


@_formula
def logical_xor(x1: Any, x2: Any) -> Any:
    return (x1 != 0) ^ (x2 != 0)


@_formula
def logical_not(x: Any) -> Any:
    return x == 0


@_formula
def bitwise_invert(x: Any) -> Any:
    return ~x


@_formula
def negative(x: Any) -> Any:
    return -x


@_formula
def positive(x: Any) -> Any:
    return +x


@_formula
def conj(x: Any) -> Any:
    """`x` itself, since there are no complex numbers."""
    return +x


@_formula
def real(x: Any) -> Any:
    """`x` itself, since there are no complex numbers."""
    return +x


@_formula
def square(x: Any) -> Any:
    return x * x


@_formula
def reciprocal(x: Any) -> Any:
    return 1 / x


@_formula
def sign(x: Any) -> Any:
    """-1, 0, 1 or NaN, in the dtype of `x`."""
    size = floor(where((x > 0) | (x < 0), 1, x))  # `floor` has no slope, so that 0 has none either
    return where(x < 0, -size, size)


@_formula
def clip(x: Any, min: Any = None, max: Any = None) -> Any:
    """`x` within the bounds, or NaN if any of the three is. At a bound, the gradient goes to `x`."""
    raised = +x if min is None else where(x >= min, x, maximum(x, min))
    return raised if max is None else where(raised <= max, raised, minimum(raised, max))


@_formula
def logaddexp(x1: Any, x2: Any) -> Any:
    """`log(exp(x1) + exp(x2))`, without overflow."""
    high, low = where(x1 > x2, x1, x2) * 1.0, where(x1 > x2, x2, x1) * 1.0
    return high + log1p(exp(where(isinf(high) & (low == high), 0, low - high)))
