"""What layers over images share: their arguments, sizes and channels. Their *rank* is the number of spatial axes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar

from cubepy.errors import ArgumentError, ShapeError
from cubepy.kernels.layout import Shape
from cubepy.kernels.windows import Window
from cubepy.nn.module import Module
from cubepy.runtime.sizes.symbols import maximum, minimum, planning
from cubepy.tensors import Tensor
from cubepy.tensors.ops.checks import as_integer, require_tensor

Sizes = int | Sequence[int]


class Spatial(Module):
    """A layer with a class for each rank, as in `class Conv2d(_Conv, rank=2)`."""

    _rank: ClassVar[int]

    def __init_subclass__(cls, rank: int | None = None, **options: Any) -> None:
        super().__init_subclass__(**options)
        if rank is not None:
            cls._rank = rank


def per_axis(name: str, given: Sizes, rank: int, lowest: int = 1) -> Shape:
    values = tuple(given) if isinstance(given, tuple | list) else (given,)
    if len(values) not in (1, rank):
        raise ArgumentError(f"{name} takes one integer, or one for each of {rank} spatial axes, not {given!r}")
    return tuple(as_integer(name, value, lowest) for value in values) * (rank // len(values))


def as_window(rank: int, kernel_size: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes) -> Window:
    return Window(
        per_axis("kernel_size", kernel_size, rank),
        per_axis("stride", stride, rank),
        per_axis("padding", padding, rank, lowest=0),
        per_axis("dilation", dilation, rank),
    )


def fixed(window: Window) -> Window:
    """Kernels are compiled for a window, so a variable size in it is refused, and on `cpu` too."""
    return window if planning.get() is None else Window(*(tuple(map(int, each)) for each in window))


def extents(window: Window) -> Shape:
    """How much of the image a window spans."""
    return tuple((size - 1) * dilation + 1 for size, dilation in zip(window.size, window.dilation, strict=True))


def image_size(name: str, input: Tensor, rank: int) -> Shape:
    """The spatial axes of a batch of images, or of one."""
    require_tensor(name, input)
    if input.ndim not in (rank + 1, rank + 2):
        axes = ("length", "height, width", "depth, height, width")[rank - 1]
        raise ShapeError(f"{name} takes shape (batch, channels, {axes}) or (channels, {axes}), not {input.shape}")
    if 0 in input.shape[-rank:]:
        raise ShapeError(f"{name} got an image with no elements, of shape {input.shape}")
    return input.shape[-rank:]


def grid_of(name: str, size: Shape, window: Window, after: Shape, ceil_mode: bool = False) -> Shape:
    """The places of the window in an image that has `after` more elements of padding at its end."""
    grid = []
    for length, extent, stride, before, end in zip(size, extents(window), *window[1:3], after, strict=True):
        places = (before + length + end - extent + (stride - 1) * ceil_mode) // stride + 1
        if ceil_mode:  # the last place must start in the image
            places = maximum(places - 1, minimum(places, -(-(before + length) // stride)))
        grid.append(places)
    if any(places < 1 for places in grid):
        raise ShapeError(
            f"{name}'s window spans {extents(window)}, more than an image of size {size} with padding {window.padding}"
        )
    return tuple(grid)


def least_size(grid: Shape, window: Window) -> Shape:
    """That of the smallest image in which the window has these places."""
    axes = zip(grid, window.stride, extents(window), window.padding, strict=True)
    return tuple((places - 1) * stride + extent - 2 * padding for places, stride, extent, padding in axes)


def per_channel(values: Tensor, like: Tensor) -> Tensor:
    return values.reshape(like.shape[1], *[1] * (like.ndim - 2))


def biased(y: Tensor, bias: Tensor | None) -> Tensor:
    return y if bias is None else y + per_channel(bias, y)
