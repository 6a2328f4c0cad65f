"""Convolution, its transpose and its weight's gradient. The gradients of each are the other two."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from cubepy.dsl.types import HostArray
from cubepy.kernels import convolution as kernels
from cubepy.kernels.convolution import Geometry
from cubepy.tensors.graph import WithEpilogue
from cubepy.tensors.ops.linalg import unrounded
from cubepy.tensors.tensor import Tensor, apply


@functools.lru_cache(maxsize=256)
def _taps(geometry: Geometry) -> list[tuple[int, tuple[Any, ...], tuple[Any, ...]]]:
    """Each tap's number, the places at which it is within the image, and the elements on which it falls there."""
    window, _, size, grid = geometry
    found = []
    for number, tap in enumerate(np.ndindex(*window.size)):
        places, elements = [], []
        for k, stride in enumerate(window.stride):
            shift = tap[k] * window.dilation[k] - window.padding[k]
            first, last = max(0, -(shift // stride)), min(grid[k] - 1, (size[k] - 1 - shift) // stride)
            if first > last:
                break
            places.append(slice(first, last + 1))
            elements.append(slice(first * stride + shift, last * stride + shift + 1, stride))
        else:
            found.append((number, (..., *places), (..., *elements)))
    return found


def _matrices(x: HostArray, groups: int) -> Any:
    """One for each group, with a row for each item of the first axis. BLAS has no halves."""
    dense = np.ascontiguousarray(x, np.promote_types(x.dtype, np.float32))
    return dense.reshape(groups, len(x) // groups, math.prod(x.shape[1:]))


def _patches(images: HostArray, geometry: Geometry) -> Any:
    """Of shape `(groups, channels and taps, images and places)`."""
    (count, channels), taps = images.shape[:2], math.prod(geometry.window.size)
    patches = np.zeros((channels, taps, count, *geometry.grid), np.promote_types(images.dtype, np.float32))
    for tap, places, elements in _taps(geometry):
        patches[:, tap][places] = images[elements].swapaxes(0, 1)
    return patches.reshape(geometry.groups, channels // geometry.groups * taps, count * math.prod(geometry.grid))


def _forward_in_numpy(images: HostArray, filters: HostArray, geometry: Geometry) -> Any:
    product = _matrices(filters, geometry.groups) @ _patches(images, geometry)
    return product.reshape(len(filters), len(images), *geometry.grid).swapaxes(0, 1)


def _transposed_in_numpy(images: HostArray, filters: HostArray, geometry: Geometry) -> Any:
    groups, channels, taps = geometry.groups, len(filters), math.prod(geometry.window.size)
    by_tap = filters.reshape(channels, filters.shape[1], taps).mT.reshape(channels * taps, filters.shape[1])
    patches = _matrices(by_tap, groups) @ _matrices(images.swapaxes(0, 1), groups)
    patches = patches.reshape(channels, taps, len(images), *geometry.grid)
    result = np.zeros((channels, len(images), *geometry.size), patches.dtype)
    for tap, places, elements in _taps(geometry):
        result[elements] += patches[:, tap][places]
    return result.swapaxes(0, 1)


def _weight_gradient_in_numpy(images: HostArray, grad: HostArray, geometry: Geometry) -> Any:
    product = _matrices(grad.swapaxes(0, 1), geometry.groups) @ _patches(images, geometry).mT
    return product.reshape(grad.shape[1], images.shape[1] // geometry.groups, *geometry.window.size)


def _channels_swapped(filters: Tensor, groups: int) -> Tensor:
    """`(O, C / groups, ...)` as `(C, O / groups, ...)`, and back."""
    outputs, inputs, *window = filters.shape
    swapped = filters.reshape(groups, outputs // groups, inputs, *window).swapaxes(1, 2)
    return swapped.reshape(groups * inputs, outputs // groups, *window)


def convolve(images: Tensor, filters: Tensor, geometry: Geometry, rounds: bool = True) -> Tensor:
    """`(N, C, *size)` and `(O, C / groups, *window)`, of one dtype, give `(N, O, *grid)`.

    Unless it `rounds`, the result for halves is f32.
    """
    primitive = _WIDE_CONVOLUTION if images.dtype.is_half and not rounds else CONVOLUTION
    return apply(primitive, [images, filters], geometry)


def convolve_transposed(images: Tensor, filters: Tensor, geometry: Geometry, rounds: bool = True) -> Tensor:
    """`(N, O, *grid)` and the same filters give `(N, C, *size)`."""
    primitive = _WIDE_TRANSPOSED if images.dtype.is_half and not rounds else TRANSPOSED
    return apply(primitive, [images, _channels_swapped(filters, geometry.groups)], geometry)


CONVOLUTION: WithEpilogue = WithEpilogue(
    "convolution",
    result=lambda x, w, geometry: ((x.shape[0], w.shape[0], *geometry.grid), x.dtype),
    numpy=_forward_in_numpy,
    gradient=lambda grad, y, x, w, geometry: (
        lambda: convolve_transposed(grad, w, geometry),
        lambda: apply(WEIGHT_GRADIENT, [x, grad], geometry),
    ),
    launch=kernels.forward,
    arrange=kernels.arrange_sliding,
    weight_rows=kernels.weight_rows,
)
TRANSPOSED: WithEpilogue = WithEpilogue(
    "transposed_convolution",
    result=lambda y, w, geometry: ((y.shape[0], w.shape[0], *geometry.size), y.dtype),
    numpy=_transposed_in_numpy,
    gradient=lambda grad, x, y, w, geometry: (
        lambda: convolve(grad, _channels_swapped(w, geometry.groups), geometry),
        lambda: _channels_swapped(apply(WEIGHT_GRADIENT, [grad, y], geometry), geometry.groups),
    ),
    launch=kernels.transposed,
    arrange=kernels.arrange_sliding,
)
_WIDE_CONVOLUTION, _WIDE_TRANSPOSED = unrounded(CONVOLUTION), unrounded(TRANSPOSED)
WEIGHT_GRADIENT: WithEpilogue = WithEpilogue(
    "convolution_weight_gradient",
    result=lambda x, y, geometry: ((y.shape[1], x.shape[1] // geometry.groups, *geometry.window.size), x.dtype),
    numpy=_weight_gradient_in_numpy,
    gradient=lambda grad, w, x, y, geometry: (
        lambda: convolve_transposed(y, grad, geometry),
        lambda: convolve(x, grad, geometry),
    ),
    launch=kernels.weight_gradient,
    arrange=kernels.arrange_weight_gradient,
)
