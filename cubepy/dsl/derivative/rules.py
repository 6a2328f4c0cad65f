"""The derivative of each float operation, in the kernel language.

An operation has one rule for each operand: a function of all the operands and then the result `y`, or None
where the result is flat.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from cubepy.dsl import mathematics as m
from cubepy.dsl.function import func
from cubepy.dsl.ir import Op
from cubepy.dsl.polyfills.layout import by_width

# B(2k) / 2k for k from 7 down to 1, B being the Bernoulli numbers.
_DIGAMMA_SERIES = (1 / 12, -691 / 32760, 1 / 132, -1 / 240, 1 / 252, -1 / 120, 1 / 12)
_DIGAMMA_STEPS = (tuple(range(6)), tuple(range(12)))


@func
def _digamma(x: Any) -> Any:
    """By the asymptotic series, at an argument that reflection and recurrence have made large."""
    positive, steps = m.where(x > 0, x, 1 - x), by_width(x, _DIGAMMA_STEPS)
    large = positive + len(steps)
    inverse, tail = 1 / large, x.dtype(0)
    for coefficient in _DIGAMMA_SERIES:
        tail = (tail + coefficient) * (inverse * inverse)
    result = m.log(large) - 0.5 * inverse - tail - sum(1 / (positive + step) for step in steps)
    if x > 0:
        return result
    angle = math.pi * (x - m.round(x))
    return result - math.pi * m.cos(angle) / m.sin(angle)


@func
def _sign(x: Any) -> Any:
    return x.dtype(x > 0) - x.dtype(x < 0)


# Tensor ops take their gradients from these tables too.
OF_ONE_VALUE: dict[str, Callable[[Any, Any], Any]] = {
    "sqrt": lambda x, y: 0.5 / y,
    "rsqrt": lambda x, y: -0.5 * y / x,
    "cbrt": lambda x, y: 1 / (3 * y * y),
    "exp": lambda x, y: y,
    "exp2": lambda x, y: y * math.log(2),
    "expm1": lambda x, y: m.exp(x),
    "log": lambda x, y: 1 / x,
    "log2": lambda x, y: math.log2(math.e) / x,
    "log10": lambda x, y: math.log10(math.e) / x,
    "log1p": lambda x, y: 1 / (1 + x),
    "sin": lambda x, y: m.cos(x),
    "cos": lambda x, y: -m.sin(x),
    "tan": lambda x, y: 1 + y * y,
    "asin": lambda x, y: m.rsqrt((1 - x) * (1 + x)),
    "acos": lambda x, y: -m.rsqrt((1 - x) * (1 + x)),
    "atan": lambda x, y: 1 / (1 + x * x),
    "sinh": lambda x, y: m.cosh(x),
    "cosh": lambda x, y: m.sinh(x),
    "tanh": lambda x, y: 1 - y * y,
    "asinh": lambda x, y: m.rsqrt(x * x + 1),
    "acosh": lambda x, y: m.rsqrt((x - 1) * (x + 1)),
    "atanh": lambda x, y: 1 / ((1 - x) * (1 + x)),
    "erf": lambda x, y: m.exp(-x * x) * (2 / math.sqrt(math.pi)),
    "erfc": lambda x, y: m.exp(-x * x) * (-2 / math.sqrt(math.pi)),
}
OF_TWO_VALUES: dict[Any, tuple[Any, ...]] = {
    "atan2": (  # flat at the origin, as in PyTorch
        lambda a, b, y: b / m.where(a * a + b * b == 0, math.inf, a * a + b * b),
        lambda a, b, y: -a / m.where(a * a + b * b == 0, math.inf, a * a + b * b),
    ),
    "hypot": (  # flat there too, as every other length is
        lambda a, b, y: a / m.where(y == 0, math.inf, y),
        lambda a, b, y: b / m.where(y == 0, math.inf, y),
    ),
}

# The quotient is taken from the result, so that it is the one that the operation used.
_REMAINDER = (lambda a, b, y: 1, lambda a, b, y: m.round((y - a) / b))

_FORMULAS: dict[Op | str, tuple[Any, ...]] = {
    **{name: (rule,) for name, rule in OF_ONE_VALUE.items()},
    **OF_TWO_VALUES,
    Op.ADD: (lambda a, b, y: 1,) * 2,
    Op.SUB: (lambda a, b, y: 1, lambda a, b, y: -1),
    Op.MUL: (lambda a, b, y: b, lambda a, b, y: a),
    Op.DIV: (lambda a, b, y: 1 / b, lambda a, b, y: -y / b),
    Op.NEG: (lambda x, y: -1,),
    Op.FMA: (lambda a, b, c, y: b, lambda a, b, c, y: a, lambda a, b, c, y: 1),
    Op.POW: (
        lambda a, b, y: m.where((a == 0) & (b == 0), 0, b * a ** (b - 1)),
        lambda a, b, y: m.where((a == 0) & (b >= 0), 0, y * m.log(a)),
    ),
    Op.FLOOR_DIV: (None, None),
    Op.STRAIGHT_THROUGH: (None, lambda value, surrogate, y: 1),
    **dict.fromkeys((Op.MOD, "fmod", "remainder"), _REMAINDER),
    **dict.fromkeys(("floor", "ceil", "trunc", "round", "modf_whole"), (None,)),
    "abs": (lambda x, y: _sign(x),),
    "copysign": (lambda a, b, y: _sign(a) * _sign(y), None),
    "nextafter": (lambda a, b, y: 1, None),
    "gamma": (lambda x, y: y * _digamma(x),),
    "lgamma": (lambda x, y: _digamma(x),),
    "modf_fraction": (lambda x, y: 1,),
    "frexp_fraction": (lambda x, y: math.ldexp(x.dtype(1), -math.frexp(x)[1]),),
    "ldexp": (lambda x, exponent, y: math.ldexp(x.dtype(1), exponent), None),
}

DERIVATIVE_RULES = {key: tuple(rule and func(rule) for rule in rules) for key, rules in _FORMULAS.items()}
