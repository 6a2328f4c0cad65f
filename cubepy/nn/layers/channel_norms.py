"""Normalization of `(N, C, ...)` with a weight and a bias for each channel: over batches, instances and groups."""

from __future__ import annotations

import math
from typing import Any

from cubepy.dsl.annotations import DType
from cubepy.dsl.mathematics import rsqrt, where
from cubepy.dsl.types import I32, widened
from cubepy.errors import ArgumentError, ShapeError
from cubepy.nn.arguments import require_floats
from cubepy.nn.layers.normalization import moments
from cubepy.nn.layers.spatial import Spatial, image_size, per_channel
from cubepy.nn.module import Module, Parameter
from cubepy.runtime.sizes.symbols import highest, lowest
from cubepy.tensors import Tensor
from cubepy.tensors.autodiff.backward import no_grad
from cubepy.tensors.gates import Gate
from cubepy.tensors.ops.checks import as_integer, require_tensor
from cubepy.tensors.ops.creation import Where, full, ones, zeros


def _widened(name: str, input: Tensor, **of_channels: Tensor | None) -> Tensor:
    require_floats(name, input)
    if input.ndim < 2:
        raise ShapeError(f"{name} takes shape (batch, channels, ...), not {input.shape}")
    for what, given in of_channels.items():
        if given is not None:
            require_tensor(f"{name}'s {what}", given)
            if given.shape != input.shape[1:2]:
                raise ShapeError(
                    f"{name}'s {what} has shape {given.shape}, but input {input.shape} has {input.shape[1]} channels"
                )
    return input.astype(widened(input.dtype))


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None, dtype: DType) -> Tensor:
    x = x if weight is None else x * per_channel(weight.astype(x.dtype), x)
    return (x if bias is None else x + per_channel(bias.astype(x.dtype), x)).astype(dtype)


def standardized(centred: Tensor, variance: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    """`centred / sqrt(variance + eps) * weight + bias`. With one scale, the backward pass needs only `centred`."""
    scale = _affine(rsqrt(variance + eps), weight, None, centred.dtype)
    return _affine(centred * scale, None, bias, centred.dtype)


def _running_norm(
    name: str,
    over_batch: bool,
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    uses_input_stats: bool,
    momentum: Any,
    eps: float,
) -> Tensor:
    x = _widened(name, input, running_mean=running_mean, running_var=running_var, weight=weight, bias=bias)
    if not uses_input_stats:
        if running_mean is None or running_var is None:
            raise ArgumentError(f"{name} needs running_mean and running_var, unless it uses the input's statistics")
        # In this form, a plan works out the scale and the shift once.
        scale = _affine(rsqrt(running_var.astype(x.dtype)[None] + eps), weight, None, x.dtype)
        return _affine(x, scale, _affine(-running_mean.astype(x.dtype) * scale, None, bias, x.dtype), input.dtype)
    axes = (0,) * over_batch + tuple(range(2, x.ndim))
    count = math.prod(x.shape[axis] for axis in axes)
    if count == 1:
        advice = " Drop a last batch of one, or call .eval()." * over_batch
        raise ShapeError(f"{name} cannot take a variance of one value for each channel, in shape {x.shape}.{advice}")
    x, mean, variance = moments(x, axes)
    gate = None
    with no_grad():
        for running, measured in ((running_mean, mean), (running_var, variance * (count / (count - 1)))):
            if running is not None and highest(x.size):
                gate = gate or Gate([input])
                latest = (measured if over_batch else measured.mean(0)).flatten()
                blended = running.astype(x.dtype) * (1 - momentum) + latest * momentum
                if not lowest(x.size):
                    blended = where(full((), x.size, device=x.device) > 0, blended, running)
                running._assign(gate(blended.astype(running.dtype), running))
    return standardized(x, variance, weight, bias, eps).astype(input.dtype)


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Standardize each channel by the running statistics or, while `training`, by the batch's, which update them."""
    return _running_norm("batch_norm", True, input, running_mean, running_var, weight, bias, training, momentum, eps)


def instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Standardize each channel of each item of the batch by itself."""
    return _running_norm(
        "instance_norm", False, input, running_mean, running_var, weight, bias, use_input_stats, momentum, eps
    )


def _require_groups(groups: int, channels: int) -> None:
    if channels % as_integer("num_groups", groups, 1):
        raise ShapeError(f"{groups} groups do not divide {channels} channels")


def group_norm(
    input: Tensor, num_groups: int, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    """Standardize each group of neighbouring channels, in each item of the batch."""
    x = _widened("group_norm", input, weight=weight, bias=bias)
    _require_groups(num_groups, x.shape[1])
    groups = x.reshape(x.shape[0], num_groups, math.prod(x.shape[1:]) // num_groups)
    centred, _, variance = moments(groups, (2,))
    return _affine((centred * rsqrt(variance + eps)).reshape(x.shape).copy(), weight, bias, input.dtype)


class GroupNorm(Module):
    """`group_norm`, with a weight that starts at 1 and a bias at 0."""

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        device: Where = None,
        dtype: DType = None,
        *,
        bias: bool = True,
    ) -> None:
        _require_groups(num_groups, as_integer("num_channels", num_channels, 1))
        self.num_groups, self.num_channels, self.eps, self.affine = num_groups, num_channels, eps, affine
        self.weight = Parameter(ones(num_channels, dtype, device=device)) if affine else None
        self.bias = Parameter(zeros(num_channels, dtype, device=device)) if affine and bias else None

    def forward(self, input: Tensor) -> Tensor:
        return group_norm(input, self.num_groups, self.weight, self.bias, self.eps)

    def extra_repr(self) -> str:
        return f"{self.num_groups}, {self.num_channels}, eps={self.eps}, affine={self.affine}"


class _RunningNorm(Spatial):
    running_mean: Tensor | None
    running_var: Tensor | None
    num_batches_tracked: Tensor | None

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: Where = None,
        dtype: DType = None,
        *,
        bias: bool = True,
    ) -> None:
        size = self.num_features = as_integer("num_features", num_features, 1)
        self.eps, self.momentum, self.affine, self.track_running_stats = eps, momentum, affine, track_running_stats
        self.weight = Parameter(ones(size, dtype, device=device)) if affine else None
        self.bias = Parameter(zeros(size, dtype, device=device)) if affine and bias else None
        self.register_buffer("running_mean", zeros(size, dtype, device=device) if track_running_stats else None)
        self.register_buffer("running_var", ones(size, dtype, device=device) if track_running_stats else None)
        self.register_buffer("num_batches_tracked", zeros((), I32, device=device) if track_running_stats else None)

    def extra_repr(self) -> str:
        options = (f"{name}={getattr(self, name)}" for name in ("eps", "momentum", "affine", "track_running_stats"))
        return f"{self.num_features}, {', '.join(options)}"


class _BatchNorm(_RunningNorm):
    def forward(self, input: Tensor) -> Tensor:
        name = type(self).__name__
        require_tensor(name, input)
        if input.ndim != self._rank + 2 and (self._rank, input.ndim) != (1, 2):
            raise ShapeError(f"{name} takes a batch axis, channels and {self._rank} more, not shape {input.shape}")
        is_frozen = self.training and not self.track_running_stats
        mean, variance = (None, None) if is_frozen else (self.running_mean, self.running_var)
        seen = self.num_batches_tracked if self.training and not is_frozen else None
        # With no momentum, every batch counts the same.
        momentum: Any = 1 / (seen + 1) if self.momentum is None and seen is not None else self.momentum
        uses_input_stats = self.training or mean is None
        result = batch_norm(input, mean, variance, self.weight, self.bias, uses_input_stats, momentum, self.eps)
        if seen is not None:
            seen._assign(Gate([input])(seen + 1, seen))
        return result


class _InstanceNorm(_RunningNorm):
    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = False,
        track_running_stats: bool = False,
        device: Where = None,
        dtype: DType = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats, device, dtype, bias=bias)

    def forward(self, input: Tensor) -> Tensor:
        image_size(type(self).__name__, input, self._rank)
        if input.ndim == self._rank + 1:
            return self.forward(input[None])[0].copy()
        state = self.running_mean, self.running_var, self.weight, self.bias
        return instance_norm(
            input, *state, self.training or not self.track_running_stats, self.momentum or 0.0, self.eps
        )


class BatchNorm1d(_BatchNorm, rank=1):
    """`batch_norm` of `(N, C, L)` or `(N, C)`."""


class BatchNorm2d(_BatchNorm, rank=2):
    """`batch_norm` of `(N, C, H, W)`."""


class BatchNorm3d(_BatchNorm, rank=3):
    """`batch_norm` of `(N, C, D, H, W)`."""


class InstanceNorm1d(_InstanceNorm, rank=1):
    """`instance_norm` of `(N, C, L)` or `(C, L)`."""


class InstanceNorm2d(_InstanceNorm, rank=2):
    """`instance_norm` of `(N, C, H, W)` or `(C, H, W)`."""


class InstanceNorm3d(_InstanceNorm, rank=3):
    """`instance_norm` of `(N, C, D, H, W)` or `(C, D, H, W)`."""
