"""Views that add, drop, move, reverse or cut axes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from cubepy.errors import ShapeError
from cubepy.kernels.layout import Shape
from cubepy.tensors.ops import arithmetic, checks, creation, views
from cubepy.tensors.tensor import Axes, Tensor


def expand_dims(x: Tensor, axis: int | Sequence[int] = 0) -> Tensor:
    """Insert axes of length 1, at these places in the result."""
    checks.require_tensor("expand_dims", x)
    added, sizes = checks.as_new_axes(axis, x.shape), iter(x.shape)
    return x.reshape([1 if k in added else next(sizes) for k in range(x.ndim + len(added))])


def squeeze(x: Tensor, axis: Axes = None) -> Tensor:
    """Drop these axes of length 1, or all such."""
    checks.require_tensor("squeeze", x)
    dropped = [k for k, size in enumerate(x.shape) if size == 1] if axis is None else checks.as_axes(axis, x.shape)
    for k in dropped:
        if x.shape[k] != 1:
            raise ShapeError(f"squeeze cannot drop axis {k} of shape {x.shape}, whose length is not 1")
    return x.reshape([size for k, size in enumerate(x.shape) if k not in dropped])


def flip(x: Tensor, axis: Axes = None) -> Tensor:
    """Reverse these axes, or all."""
    checks.require_tensor("flip", x)
    flipped = range(x.ndim) if axis is None else checks.as_axes(axis, x.shape)
    return x[tuple(slice(None, None, -1 if k in flipped else 1) for k in range(x.ndim))]


def moveaxis(x: Tensor, source: int | Sequence[int], destination: int | Sequence[int]) -> Tensor:
    """Move axes to new places. The others keep their order."""
    checks.require_tensor("moveaxis", x)
    sources, destinations = checks.as_axes(source, x.shape), checks.as_axes(destination, x.shape)
    if len(sources) != len(destinations):
        raise ShapeError(f"moveaxis got {len(sources)} axes to move and {len(destinations)} places for them")
    moved, others = dict(zip(destinations, sources, strict=True)), (k for k in range(x.ndim) if k not in sources)
    return x.transpose([moved[k] if k in moved else next(others) for k in range(x.ndim)])


def swapaxes(x: Tensor, axis1: int, axis2: int) -> Tensor:
    checks.require_tensor("swapaxes", x)
    first, second = checks.as_axis(axis1, x.shape), checks.as_axis(axis2, x.shape)
    return x.transpose([{first: second, second: first}.get(k, k) for k in range(x.ndim)])


def matrix_transpose(x: Tensor) -> Tensor:
    """The last two axes swapped."""
    checks.require_tensor("matrix_transpose", x)
    return x.mT


def unstack(x: Tensor, axis: int = 0) -> tuple[Tensor, ...]:
    """A tensor for each index along an axis, without that axis."""
    checks.require_tensor("unstack", x)
    axis = checks.as_axis(axis, x.shape)
    return tuple(views.along(x, axis, k) for k in range(x.shape[axis]))


def broadcast_shapes(*shapes: int | Sequence[int]) -> Shape:
    return arithmetic.common_shape("broadcast_shapes", [(), *map(creation.as_shape, shapes)])


def broadcast_arrays(*arrays: Any) -> tuple[Tensor, ...]:
    """Each in the shape of their sum. A number takes the dtype that it would have there."""
    if not all(isinstance(x, Tensor) for x in arrays):
        promoted = arithmetic.promoted("broadcast_arrays", arrays)
        arrays = tuple(x if isinstance(x, Tensor) else made for x, made in zip(arrays, promoted, strict=True))
    shape = arithmetic.common_shape("broadcast_arrays", [x.shape for x in arrays] or [()])
    return tuple(views.broadcast_to(x, shape) for x in arrays)
