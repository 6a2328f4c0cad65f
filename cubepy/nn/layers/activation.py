"""Activations."""

from __future__ import annotations

import math
import numbers
from typing import Any

from cubepy.dsl import mathematics
from cubepy.dsl.annotations import DType
from cubepy.dsl.mathematics import erfc, exp, expm1, log1p, where
from cubepy.dsl.types import F32, widened
from cubepy.errors import ArgumentError, DTypeError, ShapeError
from cubepy.nn.module import Module, Parameter
from cubepy.runtime.device import Device
from cubepy.tensors import Tensor
from cubepy.tensors.autodiff.recomputing import recomputed
from cubepy.tensors.ops import statistics
from cubepy.tensors.ops.checks import as_axis, as_integer, require_tensor
from cubepy.tensors.ops.creation import full
from cubepy.tensors.ops.operators import ROUGH_ERFC
from cubepy.tensors.ops.views import along, broadcasts
from cubepy.tensors.tensor import apply

_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805


def written_back(input: Tensor, result: Tensor, inplace: bool) -> Tensor:
    """PyTorch's `inplace`: the input names the result too. It saves no memory here."""
    if not inplace:
        return result
    input._assign(result)
    return input


def relu(input: Tensor, inplace: bool = False) -> Tensor:
    """`max(x, 0)`, keeping NaN. The gradient at 0 is 0."""
    require_tensor("relu", input)
    return written_back(input, where(input <= 0, 0, input), inplace)


def _wide(name: str, input: Tensor) -> Tensor:
    """As a float of at least 32 bits, so that a half is rounded once."""
    require_tensor(name, input)
    return input.astype(widened(input.dtype) if input.dtype.is_float else F32)


def _like(input: Tensor, result: Tensor, inplace: bool = False) -> Tensor:
    if inplace and not input.dtype.is_float:
        raise DTypeError(f"a result in floats cannot be stored in a tensor of {input.dtype}. Leave `inplace` out.")
    return written_back(input, result.astype(input.dtype), inplace) if input.dtype.is_float else result


def _clamped(x: Tensor, low: float, high: float) -> Any:
    """Unlike `clip`, it has no gradient at the ends."""
    return where(x <= low, low, where(x >= high, high, x))


def _decay(x: Tensor) -> Any:
    """`exp(-|x|)`, which cannot overflow. `abs` would lose the slope at 0."""
    return exp(where(x > 0, -x, x))


def _softplus(x: Tensor) -> Any:
    return where(x > 0, x, 0) + log1p(_decay(x))


def _exponential_below_zero(x: Tensor, height: float, width: float = 1.0) -> Any:
    # The inner `where` keeps an overflow in the unused branch out of the gradient.
    return where(x > 0, x, height * expm1(where(x > 0, 0, x) / width))


def hardtanh(input: Tensor, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> Tensor:
    """`x`, held between `min_val` and `max_val`."""
    if min_val > max_val:
        raise ArgumentError(f"hardtanh's min_val, {min_val}, is above its max_val, {max_val}")
    return _like(input, _clamped(_wide("hardtanh", input), min_val, max_val), inplace)


def relu6(input: Tensor, inplace: bool = False) -> Tensor:
    """`min(max(x, 0), 6)`."""
    require_tensor("relu6", input)
    return written_back(input, _clamped(input, 0, 6), inplace)


def leaky_relu(input: Tensor, negative_slope: float = 0.01, inplace: bool = False) -> Tensor:
    """`x` above 0, and `negative_slope * x` below."""
    x = _wide("leaky_relu", input)
    return _like(input, where(x > 0, x, x * negative_slope), inplace)


def prelu(input: Tensor, weight: Tensor) -> Tensor:
    """`leaky_relu` with one slope in `weight`, or one for each channel of an input of shape `(N, C, ...)`."""
    x, slopes = _wide("prelu", input), _wide("prelu's weight", weight)
    channels = x.shape[1] if x.ndim > 1 else 1
    if slopes.ndim > 1 or not broadcasts(slopes.size, channels):
        raise ShapeError(f"prelu needs one slope, or one for each channel of shape {x.shape}, not shape {slopes.shape}")
    slopes = slopes.reshape((slopes.size, *[1] * (x.ndim - 2)) if x.ndim else ())
    return _like(input, where(x > 0, x, x * slopes))


def elu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    """`x` above 0, and `alpha * (exp(x) - 1)` below."""
    return _like(input, _exponential_below_zero(_wide("elu", input), alpha), inplace)


def celu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    """`x` above 0, and `alpha * (exp(x / alpha) - 1)` below."""
    if alpha == 0:
        raise ArgumentError("celu divides by alpha, which cannot be 0")
    return _like(input, _exponential_below_zero(_wide("celu", input), alpha, alpha), inplace)


def selu(input: Tensor, inplace: bool = False) -> Tensor:
    """`elu`, with the constants that keep a mean of 0 and a variance of 1."""
    return _like(input, _SELU_SCALE * _exponential_below_zero(_wide("selu", input), _SELU_ALPHA), inplace)


def sigmoid(input: Tensor) -> Tensor:
    """`1 / (1 + exp(-x))`."""
    x = _wide("sigmoid", input)
    decay = _decay(x)
    return _like(input, where(x > 0, 1, decay) / (1 + decay))


def logsigmoid(input: Tensor) -> Tensor:
    """`log(sigmoid(x))`."""
    return _like(input, -_softplus(-_wide("logsigmoid", input)))


def hardsigmoid(input: Tensor, inplace: bool = False) -> Tensor:
    """`relu6(x + 3) / 6`."""
    return _like(input, relu6(_wide("hardsigmoid", input) + 3) / 6, inplace)


def tanh(input: Tensor) -> Tensor:
    """The hyperbolic tangent."""
    return _like(input, mathematics.tanh(_wide("tanh", input)))


def softsign(input: Tensor) -> Tensor:
    """`x / (1 + |x|)`."""
    x = _wide("softsign", input)
    return _like(input, x / (1 + abs(x)))


def softplus(input: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    """`log(1 + exp(beta * x)) / beta`, and `x` where `beta * x` is above `threshold`."""
    if beta == 0:
        raise ArgumentError("softplus divides by beta, which cannot be 0")
    x = _wide("softplus", input)
    return _like(input, where(x * beta > threshold, x, _softplus(x * beta) / beta))


def silu(input: Tensor, inplace: bool = False) -> Tensor:
    """`x * sigmoid(x)`."""
    return _like(input, recomputed(lambda x: x * sigmoid(x), _wide("silu", input)), inplace)


def hardswish(input: Tensor, inplace: bool = False) -> Tensor:
    """`x * hardsigmoid(x)`."""
    return _like(input, recomputed(lambda x: x * hardsigmoid(x), _wide("hardswish", input)), inplace)


def mish(input: Tensor, inplace: bool = False) -> Tensor:
    """`x * tanh(softplus(x))`."""
    return _like(input, recomputed(lambda x: x * tanh(_softplus(x)), _wide("mish", input)), inplace)


def gelu(input: Tensor, approximate: str = "none") -> Tensor:
    """`x * Φ(x)`, where Φ is the normal distribution function, or its approximation by `"tanh"`."""
    x = _wide("gelu", input)
    if approximate not in ("none", "tanh"):
        raise ArgumentError(f'approximate must be "none" or "tanh", not {approximate!r}')
    exact = _gelu_for_halves if input.dtype.size == 2 else _gelu
    return _like(input, recomputed(exact if approximate == "none" else _gelu_by_tanh, x))


def _gelu(x: Tensor) -> Any:
    return 0.5 * x * erfc(x * -math.sqrt(0.5))


def _gelu_for_halves(x: Tensor) -> Any:
    return 0.5 * x * apply(ROUGH_ERFC, [x * -math.sqrt(0.5)])


def _gelu_by_tanh(x: Tensor) -> Any:
    return 0.5 * x * (1 + tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


def _one_axis(name: str, dim: int) -> int:
    if not isinstance(dim, numbers.Integral):  # to a reduction, None would mean every axis
        raise DTypeError(f"the dim of {name} must be an integer, not {dim!r}")
    return dim


def softmax(input: Tensor, dim: int) -> Tensor:
    """`exp(x) / sum(exp(x))` along `dim`."""
    return statistics.softmax(input, _one_axis("softmax", dim))


def log_softmax(input: Tensor, dim: int) -> Tensor:
    """`x - log(sum(exp(x)))` along `dim`."""
    return statistics.log_softmax(input, _one_axis("log_softmax", dim))


def glu(input: Tensor, dim: int = -1) -> Tensor:
    """`a * sigmoid(b)`, where `a` and `b` are the halves of `dim`."""
    x = _wide("glu", input)
    axis = as_axis(dim, x.shape)
    half, odd = divmod(x.shape[axis], 2)
    if odd:
        raise ShapeError(f"glu halves axis {dim}, which has an odd length in shape {x.shape}")
    return _like(input, along(x, axis, slice(half)) * sigmoid(along(x, axis, slice(half, None))))


class _Activation(Module):
    def extra_repr(self) -> str:
        shown = {name: value for name, value in vars(self).items() if name[0] != "_" and value is not False}
        return ", ".join(f"{name}={value!r}" for name, value in shown.items() if isinstance(value, int | float | str))


class _InPlace(_Activation):
    def __init__(self, inplace: bool = False) -> None:
        self.inplace = inplace


class ReLU(_InPlace):
    """`max(x, 0)`."""

    def forward(self, input: Tensor) -> Tensor:
        return relu(input, self.inplace)


class ReLU6(_InPlace):
    """`min(max(x, 0), 6)`."""

    def forward(self, input: Tensor) -> Tensor:
        return relu6(input, self.inplace)


class Hardtanh(_Activation):
    """`x`, held between `min_val` and `max_val`."""

    def __init__(self, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> None:
        self.min_val, self.max_val, self.inplace = min_val, max_val, inplace

    def forward(self, input: Tensor) -> Tensor:
        return hardtanh(input, self.min_val, self.max_val, self.inplace)


class LeakyReLU(_Activation):
    """`x` above 0, and `negative_slope * x` below."""

    def __init__(self, negative_slope: float = 0.01, inplace: bool = False) -> None:
        self.negative_slope, self.inplace = negative_slope, inplace

    def forward(self, input: Tensor) -> Tensor:
        return leaky_relu(input, self.negative_slope, self.inplace)


class PReLU(_Activation):
    """`LeakyReLU` with learnt slopes: one, or one for each channel."""

    def __init__(
        self, num_parameters: int = 1, init: float = 0.25, device: Device | str | None = None, dtype: DType = None
    ) -> None:
        self.num_parameters = as_integer("num_parameters", num_parameters, 1)
        self.weight = Parameter(full(self.num_parameters, init, F32 if dtype is None else dtype, device=device))

    def forward(self, input: Tensor) -> Tensor:
        return prelu(input, self.weight)


class ELU(_Activation):
    """`x` above 0, and `alpha * (exp(x) - 1)` below."""

    def __init__(self, alpha: float = 1.0, inplace: bool = False) -> None:
        self.alpha, self.inplace = alpha, inplace

    def forward(self, input: Tensor) -> Tensor:
        return elu(input, self.alpha, self.inplace)


class CELU(_Activation):
    """`x` above 0, and `alpha * (exp(x / alpha) - 1)` below."""

    def __init__(self, alpha: float = 1.0, inplace: bool = False) -> None:
        self.alpha, self.inplace = alpha, inplace

    def forward(self, input: Tensor) -> Tensor:
        return celu(input, self.alpha, self.inplace)


class SELU(_InPlace):
    """`ELU`, with the constants that keep a mean of 0 and a variance of 1."""

    def forward(self, input: Tensor) -> Tensor:
        return selu(input, self.inplace)


class Sigmoid(_Activation):
    """`1 / (1 + exp(-x))`."""

    def forward(self, input: Tensor) -> Tensor:
        return sigmoid(input)


class LogSigmoid(_Activation):
    """`log(sigmoid(x))`."""

    def forward(self, input: Tensor) -> Tensor:
        return logsigmoid(input)


class Hardsigmoid(_InPlace):
    """`relu6(x + 3) / 6`."""

    def forward(self, input: Tensor) -> Tensor:
        return hardsigmoid(input, self.inplace)


class Tanh(_Activation):
    """The hyperbolic tangent."""

    def forward(self, input: Tensor) -> Tensor:
        return tanh(input)


class Softsign(_Activation):
    """`x / (1 + |x|)`."""

    def forward(self, input: Tensor) -> Tensor:
        return softsign(input)


class Softplus(_Activation):
    """`log(1 + exp(beta * x)) / beta`."""

    def __init__(self, beta: float = 1.0, threshold: float = 20.0) -> None:
        self.beta, self.threshold = beta, threshold

    def forward(self, input: Tensor) -> Tensor:
        return softplus(input, self.beta, self.threshold)


class SiLU(_InPlace):
    """`x * sigmoid(x)`."""

    def forward(self, input: Tensor) -> Tensor:
        return silu(input, self.inplace)


class Hardswish(_InPlace):
    """`x * hardsigmoid(x)`."""

    def forward(self, input: Tensor) -> Tensor:
        return hardswish(input, self.inplace)


class Mish(_InPlace):
    """`x * tanh(softplus(x))`."""

    def forward(self, input: Tensor) -> Tensor:
        return mish(input, self.inplace)


class GELU(_Activation):
    """`x * Φ(x)`, where Φ is the normal distribution function."""

    def __init__(self, approximate: str = "none") -> None:
        self.approximate = approximate

    def forward(self, input: Tensor) -> Tensor:
        return gelu(input, self.approximate)


class Softmax(_Activation):
    """`exp(x) / sum(exp(x))` along `dim`."""

    def __init__(self, dim: int) -> None:
        self.dim = dim

    def forward(self, input: Tensor) -> Tensor:
        return softmax(input, self.dim)


class LogSoftmax(_Activation):
    """`x - log(sum(exp(x)))` along `dim`."""

    def __init__(self, dim: int) -> None:
        self.dim = dim

    def forward(self, input: Tensor) -> Tensor:
        return log_softmax(input, self.dim)


class GLU(_Activation):
    """`a * sigmoid(b)`, where `a` and `b` are the halves of `dim`."""

    def __init__(self, dim: int = -1) -> None:
        self.dim = dim

    def forward(self, input: Tensor) -> Tensor:
        return glu(input, self.dim)
