"""Initialisers. Each fills a tensor in place, unseen by gradients, and returns it."""

from __future__ import annotations

import math
import statistics
from typing import TYPE_CHECKING, Any

import numpy as np

from cubepy.errors import ArgumentError, ShapeError
from cubepy.exports import defined_names
from cubepy.tensors import Tensor
from cubepy.tensors.autodiff.backward import no_grad
from cubepy.tensors.ops import creation, distributions
from cubepy.tensors.ops.checks import require_tensor
from cubepy.tensors.schedule.execution import realise

_GAINS = {
    **dict.fromkeys(["linear", "sigmoid"], 1.0),
    **{f"conv{kind}{rank}d": 1.0 for kind in ("", "_transpose") for rank in (1, 2, 3)},
    "tanh": 5 / 3,
    "relu": math.sqrt(2),
    "selu": 3 / 4,
}


def calculate_gain(nonlinearity: str, param: float | None = None) -> float:
    """The factor that keeps a variance through `nonlinearity`. `param` is the slope of `"leaky_relu"`."""
    if nonlinearity == "leaky_relu":
        return math.sqrt(2 / (1 + (0.01 if param is None else param) ** 2))
    if nonlinearity not in _GAINS:
        raise ArgumentError(f"there is no gain for {nonlinearity!r}. Choose from leaky_relu, {', '.join(_GAINS)}.")
    return _GAINS[nonlinearity]


def _filled(tensor: Tensor, make: Any, *arguments: Any, **options: Any) -> Tensor:
    require_tensor("an initialiser", tensor)
    values = make(tensor.shape, *arguments, dtype=tensor.dtype, device=tensor.device, **options)
    realise([values._node])
    with no_grad():
        tensor._assign(values)
    return tensor


def _from_host(shape: tuple[int, ...], values: Any, **place: Any) -> Tensor:
    return creation.tensor(values.reshape(shape), **place)


def _fans(tensor: Tensor) -> dict[str, int]:
    require_tensor("an initialiser", tensor)
    if tensor.ndim < 2:
        raise ShapeError(f"this initialiser needs a weight with two axes or more, not shape {tensor.shape}")
    outputs, inputs, *window = tensor.shape
    return {"fan_in": max(inputs * math.prod(window), 1), "fan_out": max(outputs * math.prod(window), 1)}


def constant_(tensor: Tensor, val: float) -> Tensor:
    """`val` everywhere."""
    return _filled(tensor, creation.full, val)


def zeros_(tensor: Tensor) -> Tensor:
    """0 everywhere."""
    return constant_(tensor, 0)


def ones_(tensor: Tensor) -> Tensor:
    """1 everywhere."""
    return constant_(tensor, 1)


def eye_(tensor: Tensor) -> Tensor:
    """1 on the diagonal of a matrix, and 0 elsewhere."""
    require_tensor("eye_", tensor)
    if tensor.ndim != 2:
        raise ShapeError(f"eye_ needs a matrix, not shape {tensor.shape}")
    return _filled(tensor, _from_host, np.eye(tensor.shape[0], tensor.shape[1]))


def uniform_(tensor: Tensor, a: float = 0.0, b: float = 1.0) -> Tensor:
    """Uniform, from `a` up to `b`."""
    return _filled(tensor, distributions.uniform, low=a, high=b)


def normal_(tensor: Tensor, mean: float = 0.0, std: float = 1.0) -> Tensor:
    """Normal, with this mean and standard deviation."""
    return _filled(tensor, distributions.normal, mean=mean, std=std)


def trunc_normal_(tensor: Tensor, mean: float = 0.0, std: float = 1.0, a: float = -2.0, b: float = 2.0) -> Tensor:
    """A normal distribution, restricted to values from `a` to `b`. It is computed on the host."""
    require_tensor("trunc_normal_", tensor)
    if not (std > 0 and a < b):
        raise ArgumentError(f"trunc_normal_ needs a positive std and a below b, not std={std}, a={a} and b={b}")
    side = -1 if a > mean else 1  # only the lower tail's probabilities keep their precision
    low, high = (math.erfc(side * (mean - end) / (std * math.sqrt(2))) / 2 for end in (a, b))
    fractions = distributions.uniform(tensor.size, device=tensor.device).numpy().astype(np.float64) + 2.0**-25
    chances = np.clip(low + (high - low) * fractions, math.ulp(0), 1 - math.ulp(1))
    standard = np.fromiter(map(statistics.NormalDist().inv_cdf, chances.tolist()), np.float64)
    return _filled(tensor, _from_host, np.clip(mean + side * std * standard, a, b))


def _xavier_std(tensor: Tensor, gain: float) -> float:
    return gain * math.sqrt(2 / sum(_fans(tensor).values()))


def xavier_uniform_(tensor: Tensor, gain: float = 1.0) -> Tensor:
    """Uniform, with variance `2 gain² / (fan_in + fan_out)`."""
    bound = math.sqrt(3) * _xavier_std(tensor, gain)
    return uniform_(tensor, -bound, bound)


def xavier_normal_(tensor: Tensor, gain: float = 1.0) -> Tensor:
    """Normal, with variance `2 gain² / (fan_in + fan_out)`."""
    return normal_(tensor, std=_xavier_std(tensor, gain))


def _kaiming_std(tensor: Tensor, slope: float, mode: str, nonlinearity: str) -> float:
    if mode not in ("fan_in", "fan_out"):
        raise ArgumentError(f'mode must be "fan_in" or "fan_out", not {mode!r}')
    return calculate_gain(nonlinearity, slope) / math.sqrt(_fans(tensor)[mode])


def kaiming_uniform_(tensor: Tensor, a: float = 0, mode: str = "fan_in", nonlinearity: str = "leaky_relu") -> Tensor:
    """Uniform, with variance `gain² / fan`. `a` is the slope of `"leaky_relu"`."""
    bound = math.sqrt(3) * _kaiming_std(tensor, a, mode, nonlinearity)
    return uniform_(tensor, -bound, bound)


def kaiming_normal_(tensor: Tensor, a: float = 0, mode: str = "fan_in", nonlinearity: str = "leaky_relu") -> Tensor:
    """Normal, with variance `gain² / fan`. `a` is the slope of `"leaky_relu"`."""
    return normal_(tensor, std=_kaiming_std(tensor, a, mode, nonlinearity))


def orthogonal_(tensor: Tensor, gain: float = 1) -> Tensor:
    """Orthonormal rows or columns, whichever are fewer, with the later axes as one. It is computed on the host."""
    _fans(tensor)
    rows, columns = tensor.shape[0], math.prod(tensor.shape[1:])
    tall = distributions.normal((max(rows, columns), min(rows, columns)), device=tensor.device).numpy()
    q, r = np.linalg.qr(tall.astype(np.float64))
    q *= np.copysign(gain, gain * np.diagonal(r))  # or the factorisation's signs would bias the draw
    return _filled(tensor, _from_host, q.T if rows < columns else q)


if not TYPE_CHECKING:
    __all__ = defined_names(globals())
