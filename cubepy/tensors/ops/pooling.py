"""The greatest element of each window, and its gradient."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from cubepy.dsl.types import I32, HostArray
from cubepy.kernels import windows
from cubepy.kernels.layout import Arrangement, Shape
from cubepy.kernels.windows import Window
from cubepy.runtime.sizes.symbols import minimum
from cubepy.tensors.graph import Launching
from cubepy.tensors.ops.gathering import GATHER, summed_at
from cubepy.tensors.tensor import Tensor, apply


def adaptive_bounds(size: int, places: int) -> tuple[Any, Any]:
    """Where each adaptive window starts and ends, as columns."""
    place = np.arange(places)[:, None]
    return place * size // places, -(-(place + 1) * size // places)


def longest_adaptive_window(size: int, places: int) -> int:
    """Or one more than that."""
    return size // places + minimum(size % places, 2)


def tap_coordinates(window: Window, axis: int, places: int) -> Any:
    """Of shape `(places, taps)`. Those in the padding are outside the image."""
    size, stride, padding, dilation = (each[axis] for each in window)
    return np.arange(places)[:, None] * stride + np.arange(size) * dilation - padding


def _taps_in_numpy(size: Shape, window: Window, grid: Shape, is_adaptive: bool) -> list[Any]:
    """For each axis, the coordinates of each place's taps. One in the padding repeats the nearest that is not."""
    found = []
    for axis, (length, places) in enumerate(zip(size, grid, strict=True)):
        if is_adaptive:
            starts, ends = adaptive_bounds(length, places)
            found.append(np.minimum(starts + np.arange(window.size[axis]), ends - 1))
        else:
            taps = tap_coordinates(window, axis, places)
            first = np.where(taps < 0, length, taps).min(1, keepdims=True)
            found.append(taps.clip(first, np.where(taps < length, taps, 0).max(1, keepdims=True)))
    return found


def _max_pool_in_numpy(images: HostArray, window: Window, grid: Shape, is_adaptive: bool, gives_positions: bool) -> Any:
    leading, size = images.shape[:2], images.shape[2:]
    coordinates = _taps_in_numpy(size, window, grid, is_adaptive)
    if not gives_positions:
        for axis, taps in enumerate(coordinates, 2):
            images = functools.reduce(np.maximum, [images.take(tap, axis) for tap in taps.T])
        return images
    positions = np.zeros((1, 1), np.intp)  # a row of taps for each place
    for length, taps in zip(size, coordinates, strict=True):
        positions = (positions[:, None, :, None] * length + taps[:, None]).reshape(len(positions) * len(taps), -1)
    winners = images.reshape(math.prod(leading), math.prod(size)).take(positions, axis=1).argmax(axis=2)
    return positions[np.arange(len(positions)), winners].reshape(*leading, *grid)


def _gradient_in_numpy(values: HostArray, positions: HostArray, window: Window, size: Shape) -> Any:
    count, places = math.prod(values.shape[:2]), math.prod(values.shape[2:])
    flat = positions.reshape(count, places) + np.arange(count)[:, None] * math.prod(size)
    return np.bincount(flat.ravel(), values.ravel(), count * math.prod(size)).reshape(*values.shape[:2], *size)


def _as_columns(x: Tensor) -> Tensor:
    return x.reshape(math.prod(x.shape[:2]), math.prod(x.shape[2:]), 1)


def _gradient(grad: Tensor, x: Tensor, window: Window, grid: Shape, is_adaptive: bool) -> Tensor:
    positions = apply(MAX_POOL, [x], window, grid, is_adaptive, True)
    if not is_adaptive:
        return apply(MAX_POOL_GRADIENT, [grad, positions], window, x.shape[2:])
    return summed_at(_as_columns(grad), _as_columns(positions), math.prod(x.shape[2:])).astype(x.dtype).reshape(x.shape)


MAX_POOL: Launching = Launching(
    "max_pool",
    result=lambda x, window, grid, _, gives_positions: ((*x.shape[:2], *grid), I32 if gives_positions else x.dtype),
    numpy=_max_pool_in_numpy,
    gradient=lambda grad, y, x, window, grid, is_adaptive, _: (_gradient(grad, x, window, grid, is_adaptive),),
    launch=windows.launch_max_pool,
    arrange=lambda images, *_: Arrangement((None,), windows.result_order(images)),
)
MAX_POOL_GRADIENT = Launching(
    "max_pool_gradient",
    result=lambda values, positions, window, size: ((*values.shape[:2], *size), values.dtype),
    numpy=_gradient_in_numpy,
    gradient=lambda grad, y, values, positions, *_: (
        apply(GATHER, [_as_columns(grad), _as_columns(positions)]).reshape(values.shape),
        None,
    ),
    launch=windows.launch_max_pool_gradient,
    arrange=lambda values, positions, *_: Arrangement(((order := windows.result_order(positions)), order), order),
)


def window_maxima(x: Tensor, window: Window, grid: Shape, is_adaptive: bool = False) -> tuple[Tensor, Tensor]:
    """Over the last axes: the values, and their flat positions in those axes. No window may be all padding."""
    leading, size = x.shape[: -len(grid)], x.shape[-len(grid) :]
    images = x if len(leading) == 2 else x.reshape(1, math.prod(leading), *size)
    values, positions = (apply(MAX_POOL, [images], window, grid, is_adaptive, each) for each in (False, True))
    return values.reshape(*leading, *grid).copy(), positions.reshape(*leading, *grid)
