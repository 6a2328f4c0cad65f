"""Convolutions, pools and resizing, which are `nn`'s."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from cubepy.errors import UnsupportedTorchError
from cubepy.importers.torch.graph import Kind
from cubepy.importers.torch.ops.gradients import pulled_back
from cubepy.importers.torch.registry import op
from cubepy.nn import functional as F
from cubepy.tensors import Tensor
from cubepy.tensors.ops import creation, gathering


def _sizes(given: Any) -> Any:
    """One number stands for all axes, and none for the default."""
    return given if not isinstance(given, list) else given[0] if len(given) == 1 else given or None


@op("convolution", Kind.PRODUCT, operands=(0, 1))
def convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Any,
    padding: Any,
    dilation: Any,
    is_transposed: bool,
    output_padding: Any,
    groups: int,
) -> Any:
    rank, (stride, padding, dilation) = weight.ndim - 2, map(_sizes, (stride, padding, dilation))
    if is_transposed:
        transposed = getattr(F, f"conv_transpose{rank}d")
        return transposed(x, weight, bias, stride, padding, _sizes(output_padding), groups, dilation)
    return getattr(F, f"conv{rank}d")(x, weight, bias, stride, padding, dilation, groups)


@op("convolution_backward", Kind.MOVES)
def convolution_gradients(grad: Tensor, x: Tensor, weight: Tensor, bias_shape: Any, *settings: Any) -> Any:
    found = pulled_back(lambda x, weight: convolution(x, weight, None, *settings[:-1]), (x, weight), grad)
    return *found, lambda: grad.sum((0, *range(2, grad.ndim)))


def _windowed(name: str, **fixed: Any) -> Callable[..., Any]:
    def pool(x: Tensor, *settings: Any) -> Any:
        return getattr(F, name)(x, *map(_sizes, settings), **fixed)

    return pool


def _gradient_of(pool: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda grad, x, *settings: pulled_back(lambda x: pool(x, *settings), [x], grad)[0]


def _adaptive_gradient(rank: int, grad: Tensor, x: Tensor) -> Tensor:
    return _gradient_of(getattr(F, f"adaptive_avg_pool{rank}d"))(grad, x, grad.shape[-rank:])


def _max_pool_gradient(rank: int, grad: Tensor, x: Tensor, *settings: Any) -> Tensor:
    zeros = creation.zeros_like(x).reshape(*x.shape[:-rank], -1)
    indices, values = (each.reshape(*x.shape[:-rank], -1) for each in (settings[-1], grad))
    return gathering.scatter_add(zeros, indices, values).reshape(x.shape)


for _rank in (1, 2, 3):
    op(f"max_pool{_rank}d", Kind.MOVES)(_windowed(f"max_pool{_rank}d"))
    op(f"max_pool{_rank}d_with_indices", Kind.MOVES)(_windowed(f"max_pool{_rank}d", return_indices=True))
    op(f"adaptive_max_pool{_rank}d", Kind.MOVES)(_windowed(f"adaptive_max_pool{_rank}d", return_indices=True))
    op(f"adaptive_avg_pool{_rank}d _adaptive_avg_pool{_rank}d")(_windowed(f"adaptive_avg_pool{_rank}d"))
    op(f"avg_pool{_rank}d_backward")(_gradient_of(op(f"avg_pool{_rank}d")(_windowed(f"avg_pool{_rank}d"))))
    op(f"_adaptive_avg_pool{_rank}d_backward")(functools.partial(_adaptive_gradient, _rank))
    op(f"max_pool{_rank}d_with_indices_backward adaptive_max_pool{_rank}d_backward")(
        functools.partial(_max_pool_gradient, _rank)
    )


def _resizing(name: str, mode: str, antialias: bool = False) -> None:
    """Each takes the size or the factors in one form, and the size and perhaps factors in another."""
    is_smooth = not mode.startswith("nearest")

    def by_either(x: Tensor, size: Any, *rest: Any) -> Tensor:
        return F.interpolate(x, size, rest[-1], mode, rest[0] if is_smooth else None, antialias=antialias)

    def by_size(x: Tensor, size: Any, *rest: Any) -> Tensor:
        corners, factors = rest[: int(is_smooth)], rest[int(is_smooth) :]
        if all(factor is None for factor in factors):
            return by_either(x, size, *corners, None)
        result = by_either(x, None, *corners, factors)
        if list(result.shape[2:]) != size:
            raise UnsupportedTorchError(f"the factors {factors} do not give the size {size}")
        return result

    def gradient(grad: Tensor, size: Any, shape: Any, *rest: Any) -> Tensor:
        return _gradient_of(by_size)(grad, creation.zeros(shape, grad.dtype), size, *rest)

    kind = Kind.COMPUTES if is_smooth else Kind.MOVES
    op(f"{name}.vec", kind)(by_either)
    op(f"{name}.default", kind)(by_size)
    op(f"{name}_backward.default")(gradient)


for _rank, _smooth in enumerate(("linear", "bilinear", "trilinear"), 1):
    _resizing(f"upsample_nearest{_rank}d", "nearest")
    _resizing(f"_upsample_nearest_exact{_rank}d", "nearest-exact")
    _resizing(f"upsample_{_smooth}{_rank}d", _smooth)
_resizing("upsample_bicubic2d", "bicubic")
_resizing("_upsample_bilinear2d_aa", "bilinear", antialias=True)
_resizing("_upsample_bicubic2d_aa", "bicubic", antialias=True)


@op("grid_sampler_2d grid_sampler_3d")
def sample(x: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool) -> Tensor:
    modes, paddings = ("bilinear", "nearest", "bicubic"), ("zeros", "border", "reflection")
    return F.grid_sample(x, grid, modes[mode], paddings[padding], align_corners)


@op("grid_sampler_2d_backward grid_sampler_3d_backward")
def sample_gradients(grad: Tensor, x: Tensor, grid: Tensor, *settings: Any) -> list[Tensor]:
    return pulled_back(lambda x, grid: sample(x, grid, *settings[:-1]), (x, grid), grad)


op("im2col", Kind.MOVES)(_windowed("unfold"))
op("col2im")(_windowed("fold"))
