"""The gamma function's logarithm and derivative, and the error function's inverse."""

from __future__ import annotations

import math
from typing import Any

from cubepy.dsl import mathematics as m
from cubepy.importers.torch.ops.elementwise import elementwise
from cubepy.tensors import Tensor

_SHIFT = 8  # from which the asymptotic series below are within 1e-13
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730)


def _reflected(x: Tensor) -> tuple[Any, Any, Any]:
    """Whether it is below 1/2, the argument from 1/2 up to use for it, and π times its distance from an integer."""
    is_low = x < 0.5
    return is_low, m.where(is_low, 1 - x, x), math.pi * m.where(is_low, x - m.round(x), 0.25)


@elementwise("lgamma")
def log_gamma(x: Tensor) -> Any:
    """Stirling's series, after the recurrence has moved a small argument up."""
    is_low, z, angle = _reflected(x)
    is_small = z < _SHIFT
    small, y = m.where(is_small, z, 1), m.where(is_small, z + _SHIFT, z)
    series = sum(b / (2 * k * (2 * k - 1)) * (1 / y) ** (2 * k - 1) for k, b in enumerate(_BERNOULLI, 1))
    steps = m.where(is_small, m.log(math.prod(small + k for k in range(_SHIFT))), 0)
    high = (y - 0.5) * (m.log(y) - 1) + (math.log(2 * math.pi) - 1) / 2 + series - steps
    result = m.where(is_low, math.log(math.pi) - m.log(abs(m.sin(angle))) - high, high)
    return m.where(m.isinf(x), math.inf, result)


@elementwise("digamma")
def digamma(x: Tensor) -> Any:
    is_low, z, angle = _reflected(x)
    y = z + _SHIFT
    series = sum(b / (2 * k) * (1 / y) ** (2 * k) for k, b in enumerate(_BERNOULLI, 1))
    high = m.log(y) - 0.5 / y - series - sum(1 / (z + k) for k in range(_SHIFT))
    poles = m.where(x == 0, m.copysign(math.inf, -x), math.nan)
    return m.where(angle == 0, poles, m.where(is_low, high - math.pi / m.tan(angle), high))


@elementwise("erfinv")
def inverse_erf(x: Tensor) -> Any:
    """Winitzki's estimate, then Halley's method. Near ±1 it solves for `erfc`, which keeps its digits there."""
    is_inside = abs(x) < 1
    size = m.where(is_inside, m.where(x < 0, -x, x), 0)
    tail = m.log1p(-size.detach()) + m.log1p(size.detach())
    middle = 2 / (math.pi * 0.147) + tail / 2
    y = m.sqrt(m.maximum(m.sqrt(middle * middle - tail / 0.147) - middle, 0))
    for _ in range(3):
        error = m.where(size < 0.5, m.erf(y) - size, (1 - size) - m.erfc(y))
        y = y - error / (2 / math.sqrt(math.pi) * m.exp(-y * y) + y * error)
    return m.where(is_inside, m.where(x < 0, -y, y), m.where(abs(x) == 1, x.detach() * math.inf, math.nan))
