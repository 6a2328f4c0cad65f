"""Convolutions, and how ONNX describes a sliding window."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from cubepy.dsl.annotations import Const
from cubepy.errors import ShapeError
from cubepy.importers.onnx.registry import Call, one_of, op
from cubepy.kernels.convolution import Geometry
from cubepy.kernels.layout import Shape
from cubepy.kernels.windows import Window
from cubepy.nn.layers.patches import summed_windows
from cubepy.nn.layers.spatial import as_window, biased, extents, grid_of, least_size, per_axis
from cubepy.runtime.sizes.symbols import highest, lowest, maximum, varies
from cubepy.tensors import Tensor
from cubepy.tensors.ops import joining
from cubepy.tensors.ops.convolution import convolve, convolve_transposed

Integers = Sequence[int]
_AUTO_PADS = ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")


class SlidingWindow(NamedTuple):
    window: Window
    after: Shape  # the padding at the end of each axis
    grid: Shape


def _split_padding(totals: Integers, auto_pad: str) -> list[int]:
    """Padding as ONNX lists it: before each axis, and then after each."""
    before = [total // 2 if auto_pad == "SAME_UPPER" else total - total // 2 for total in totals]
    return [*before, *(total - first for total, first in zip(totals, before, strict=True))]


def _padded(window: Window, pads: Integers | None) -> tuple[Window, Shape]:
    rank = len(window.size)
    widths = per_axis("pads", pads or 0, 2 * rank, lowest=0)
    return window._replace(padding=widths[:rank]), widths[rank:]


def _settled(window: Window) -> Window:
    """Padding is a constant of the kernels, so each width that a variable one takes needs a plan."""
    widths = (next(n for n in range(lowest(each), highest(each) + 1) if n == each) for each in window.padding)
    return window._replace(padding=tuple(widths))


def _window(size: Shape, kernel_shape: Integers, strides: Integers | None, dilations: Integers | None) -> Window:
    if not size or len(kernel_shape) != len(size):
        raise ShapeError(f"a window of size {tuple(kernel_shape)} does not fit spatial axes of size {size}")
    return as_window(len(size), kernel_shape, strides or 1, 0, dilations or 1)


def _sliding(
    size: Shape,
    kernel_shape: Integers,
    strides: Integers | None = None,
    dilations: Integers | None = None,
    pads: Integers | None = None,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
) -> SlidingWindow:
    window = _window(size, kernel_shape, strides, dilations)
    if one_of("auto_pad", auto_pad or "NOTSET", *_AUTO_PADS) != "NOTSET":
        axes = zip(size, window.stride, extents(window), strict=True)
        totals = [maximum((length - 1) // stride * stride + extent - length, 0) for length, stride, extent in axes]
        pads, ceil_mode = None if auto_pad == "VALID" else _split_padding(totals, auto_pad), 0
    window, after = _padded(window, pads)
    return SlidingWindow(window, after, grid_of("the node", size, window, after, bool(ceil_mode)))


def sliding(size: Shape, kernel_shape: Integers, **attributes: Any) -> SlidingWindow:
    found = _sliding(size, kernel_shape, **attributes)
    return found._replace(window=_settled(found.window))


def sliding_over(x: Tensor, fill: float, kernel_shape: Integers, **attributes: Any) -> tuple[Tensor, SlidingWindow]:
    """As `sliding`, but the part of the padding that varies with the size is put into `x`, which keeps to one plan."""
    window, after, grid = _sliding(x.shape[2:], kernel_shape, **attributes)
    if any(map(varies, window.padding)):
        widths = [(0, 0), (0, 0), *((each - lowest(each), 0) for each in window.padding)]
        x = joining.pad(x, widths, constant_values=fill)
    return x, SlidingWindow(window._replace(padding=tuple(map(lowest, window.padding))), after, grid)


def _require_filters(x: Tensor, weight: Tensor, channels: int, group: int, kernel_shape: Integers | None) -> None:
    if x.shape[1] != channels or group < 1 or weight.shape[0] % group:
        raise ShapeError(f"a weight of shape {weight.shape} in {group} groups does not fit an input of shape {x.shape}")
    if kernel_shape and tuple(kernel_shape) != weight.shape[2:]:
        raise ShapeError(f"kernel_shape is {kernel_shape}, and the weight has shape {weight.shape}")


@op("Conv")
def convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    group: int,
    kernel_shape: Integers | None = None,
    call: Call | None = None,
    **attributes: Any,
) -> Tensor:
    _require_filters(x, weight, weight.shape[1] * group, group, kernel_shape)
    x, (window, _, grid) = sliding_over(x, 0, weight.shape[2:], **attributes)
    geometry = Geometry(window, group, x.shape[2:], grid)
    return biased(convolve(x, weight.astype(x.dtype), geometry, rounds=call is None or call.rounds), bias)


@op("ConvTranspose")
def transposed_convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str,
    group: int,
    kernel_shape: Integers | None = None,
    strides: Integers | None = None,
    dilations: Integers | None = None,
    pads: Integers | None = None,
    output_padding: Integers | None = None,
    output_shape: Integers | None = None,
    call: Call,
) -> Tensor:
    _require_filters(x, weight, weight.shape[0], group, kernel_shape)
    grid, rank = x.shape[2:], x.ndim - 2
    window = _window(grid, weight.shape[2:], strides, dilations)
    extra = per_axis("output_padding", output_padding or 0, rank, lowest=0)
    whole = [least + more for least, more in zip(least_size(grid, window), extra, strict=True)]
    if one_of("auto_pad", auto_pad or "NOTSET", *_AUTO_PADS).startswith("SAME") and not output_shape:
        output_shape = [grid[k] * window.stride[k] for k in range(rank)]
    if output_shape:
        size = tuple(output_shape[-rank:])
        window, _ = _padded(window, _split_padding([maximum(whole[k] - size[k], 0) for k in range(rank)], auto_pad))
    else:
        window, after = _padded(window, None if auto_pad == "VALID" else pads)
        size = tuple(whole[k] - window.padding[k] - after[k] for k in range(rank))
    if any(length < 1 for length in size):
        raise ShapeError(f"its padding leaves nothing of the result for an input of shape {x.shape}")
    geometry = Geometry(_settled(window), group, size, grid)
    return biased(convolve_transposed(x, weight.astype(x.dtype), geometry, call.rounds), bias)


@op("Col2Im")
def columns_to_image(
    x: Tensor, image_shape: Const[Integers], block_shape: Const[Integers], **attributes: Any
) -> Tensor:
    window, _, grid = sliding(tuple(image_shape), block_shape, **attributes)
    return summed_windows(x, tuple(image_shape), window, grid)
