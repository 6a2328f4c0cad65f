"""The checks of arguments that layers, optimizers, training and serving share."""

from __future__ import annotations

import math
import numbers
from typing import Any

from cubepy.errors import ArgumentError, DTypeError
from cubepy.tensors import Tensor
from cubepy.tensors.ops.checks import require_tensor


def in_range(name: str, value: float, below: float = math.inf) -> float:
    if not isinstance(value, numbers.Real) or not 0 <= value < below:
        raise ArgumentError(f"{name} must be a number from 0{f' to below {below}' * (below < math.inf)}, not {value!r}")
    return float(value)


def as_probability(p: float) -> float:
    if not isinstance(p, numbers.Real) or not 0 <= p <= 1:
        raise ArgumentError(f"the dropout probability must be from 0 to 1, not {p!r}")
    return float(p)


def as_count(name: str, value: Any, lowest: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < lowest:
        raise ArgumentError(f"{name} must be an integer from {lowest} up, not {value!r}")
    return int(value)


def as_seconds(name: str, milliseconds: Any) -> float:
    if isinstance(milliseconds, bool) or not isinstance(milliseconds, numbers.Real) or not 0 <= float(milliseconds):
        raise ArgumentError(f"{name} must be a number of milliseconds from 0 up, not {milliseconds!r}")
    return float(milliseconds) / 1e3


def require_floats(name: str, input: Tensor) -> None:
    require_tensor(name, input)
    if not input.dtype.is_float:
        raise DTypeError(f"{name} takes floats, not {input.dtype}. Convert with .astype().")
