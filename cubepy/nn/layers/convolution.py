"""Convolutions, and their transposes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import ClassVar

from cubepy.dsl.annotations import DType
from cubepy.errors import ArgumentError, ShapeError
from cubepy.kernels.convolution import Geometry
from cubepy.kernels.layout import Shape
from cubepy.kernels.windows import Window
from cubepy.nn import init
from cubepy.nn.arguments import require_floats
from cubepy.nn.layers.padding import MODES
from cubepy.nn.layers.spatial import (
    Sizes,
    Spatial,
    as_window,
    biased,
    extents,
    fixed,
    grid_of,
    image_size,
    least_size,
    per_axis,
)
from cubepy.nn.layers.variants import for_each_rank
from cubepy.nn.module import Parameter
from cubepy.tensors import Tensor
from cubepy.tensors.ops.arithmetic import common_dtype
from cubepy.tensors.ops.checks import as_integer, require_tensor
from cubepy.tensors.ops.convolution import convolve, convolve_transposed
from cubepy.tensors.ops.creation import Where, zeros
from cubepy.tensors.ops.joining import pad

_PAD_MODES = {"zeros" if name == "constant" else name: mode for name, mode in MODES.items()}


def _padded_window(
    rank: int, size: Sizes, stride: Sizes, padding: Sizes | str, dilation: Sizes
) -> tuple[Window, Shape]:
    """The window, and the padding after the image, which `"same"` may make one more than that before it."""
    window = fixed(as_window(rank, size, stride, 0 if isinstance(padding, str) else padding, dilation))
    if not isinstance(padding, str) or padding == "valid":
        return window, window.padding
    if padding != "same":
        raise ArgumentError(f'padding is "same", "valid" or integers, not {padding!r}')
    if max(window.stride) > 1:
        raise ArgumentError(f'padding="same" needs a stride of 1, not {stride}')
    spans = extents(window)
    return window._replace(padding=tuple((span - 1) // 2 for span in spans)), tuple(span // 2 for span in spans)


def _operands(
    name: str, rank: int, input: Tensor, weight: Tensor, groups: int, is_transposed: bool
) -> tuple[Tensor, Tensor]:
    """A batch and the weight, checked and of one dtype."""
    image_size(name, input, rank)
    require_floats(name, input)
    require_floats(f"{name}'s weight", weight)
    if weight.ndim != rank + 2:
        raise ShapeError(f"{name}'s weight needs {rank + 2} axes, not shape {weight.shape}")
    if weight.shape[0] % as_integer("groups", groups, 1):
        raise ShapeError(f"{groups} groups do not divide the first axis of {name}'s weight, of shape {weight.shape}")
    channels, found = weight.shape[0] if is_transposed else weight.shape[1] * groups, input.shape[-rank - 1]
    if found != channels:
        advice = " Channels come before the spatial axes." * (input.shape[-1] == channels)
        raise ShapeError(f"{name} with {channels} input channels got {found}, in shape {input.shape}.{advice}")
    dtype = common_dtype(name, [input, weight])
    return (input if input.ndim == rank + 2 else input[None]).astype(dtype), weight.astype(dtype)


def _result(name: str, batch: Tensor, bias: Tensor | None, ndim: int) -> Tensor:
    """With the bias, and without the batch axis if the input had none."""
    if bias is not None:
        require_tensor(f"{name}'s bias", bias)
        if bias.shape != batch.shape[1:2]:
            raise ShapeError(f"{name}'s bias must have shape {batch.shape[1:2]}, not {bias.shape}")
    batch = biased(batch, bias)
    return batch if batch.ndim == ndim else batch.reshape(batch.shape[1:]).copy()


def _conv(
    rank: int,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """Cross-correlate `{shape}` with a weight of `(out, C / groups, *kernel_size)`."""
    name = f"conv{rank}d"
    batch, weight = _operands(name, rank, input, weight, groups, is_transposed=False)
    window, after = _padded_window(rank, weight.shape[2:], stride, padding, dilation)
    grid = grid_of(name, batch.shape[2:], window, after)
    result = convolve(batch, weight, Geometry(window, int(groups), batch.shape[2:], grid))
    return _result(name, result, bias, input.ndim)


def _conv_transpose(
    rank: int,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Tensor:
    """The gradient of `conv{rank}d` for its input. The weight is `(C, out / groups, *kernel_size)`."""
    name = f"conv_transpose{rank}d"
    batch, weight = _operands(name, rank, input, weight, groups, is_transposed=True)
    window, grid = fixed(as_window(rank, weight.shape[2:], stride, padding, dilation)), batch.shape[2:]
    extra = per_axis("output_padding", output_padding, rank, lowest=0)
    if any(more >= max(steps) for more, *steps in zip(extra, window.stride, window.dilation, strict=True)):
        raise ArgumentError(f"output_padding must be less than the stride or the dilation, not {output_padding}")
    size = tuple(least + more for least, more in zip(least_size(grid, window), extra, strict=True))
    if any(length < 1 for length in size):
        raise ShapeError(
            f"{name}'s padding, {padding}, leaves nothing of the result for an input of shape {input.shape}"
        )
    result = convolve_transposed(batch, weight, Geometry(window, int(groups), size, grid))
    return _result(name, result, bias, input.ndim)


conv1d, conv2d, conv3d = for_each_rank(_conv, "conv")
conv_transpose1d, conv_transpose2d, conv_transpose3d = for_each_rank(_conv_transpose, "conv_transpose")


class _Filters(Spatial):
    """The weight and bias start uniform within `±1 / sqrt(fan_in)`."""

    _is_transposed: ClassVar[bool] = False

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: Where = None,
        dtype: DType = None,
    ) -> None:
        self.in_channels = as_integer("in_channels", in_channels, 1)
        self.out_channels = as_integer("out_channels", out_channels, 1)
        self.groups = as_integer("groups", groups, 1)
        if in_channels % groups or out_channels % groups:
            raise ArgumentError(f"{groups} groups must divide both {in_channels} and {out_channels} channels")
        modes = ["zeros"] if self._is_transposed else list(_PAD_MODES)
        if padding_mode not in modes:
            raise ArgumentError(f"{type(self).__name__}'s padding_mode is one of {modes}, not {padding_mode!r}")
        window, _ = _padded_window(self._rank, kernel_size, stride, padding, dilation)
        self.kernel_size, self.stride, _, self.dilation = window
        self.padding, self.padding_mode = padding if isinstance(padding, str) else window.padding, padding_mode
        first, second = (in_channels, out_channels) if self._is_transposed else (out_channels, in_channels)
        bound = (second // groups * math.prod(window.size)) ** -0.5

        def initial(*shape: int) -> Parameter:
            return Parameter(init.uniform_(zeros(shape, dtype, device=device), -bound, bound))

        self.weight = initial(first, second // groups, *window.size)
        self.bias = initial(out_channels) if bias else None

    def extra_repr(self) -> str:
        options = (
            f"{name}={getattr(self, name)!r}" for name in ("kernel_size", "stride", "padding", "dilation", "groups")
        )
        return f"{self.in_channels}, {self.out_channels}, {', '.join(options)}, bias={self.bias is not None}"


class _Conv(_Filters):
    def forward(self, input: Tensor) -> Tensor:
        rank, padding = self._rank, self.padding
        if self.padding_mode != "zeros":
            image_size(type(self).__name__, input, rank)
            window, after = _padded_window(rank, self.weight.shape[2:], self.stride, padding, self.dilation)
            widths = [(0, 0)] * (input.ndim - rank) + list(zip(window.padding, after, strict=True))
            input, padding = pad(input, widths, _PAD_MODES[self.padding_mode]), "valid"
        return _conv(rank, input, self.weight, self.bias, self.stride, padding, self.dilation, self.groups)


class _ConvTranspose(_Filters):
    _is_transposed = True
    padding: Shape

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes = 0,
        output_padding: Sizes = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Sizes = 1,
        padding_mode: str = "zeros",
        device: Where = None,
        dtype: DType = None,
    ) -> None:
        window = as_window(self._rank, kernel_size, stride, padding, dilation)
        super().__init__(in_channels, out_channels, *window, groups, bias, padding_mode, device, dtype)
        self.output_padding = per_axis("output_padding", output_padding, self._rank, lowest=0)

    def forward(self, input: Tensor, output_size: Sequence[int] | None = None) -> Tensor:
        """`output_size` picks among the sizes that a stride allows, in place of `output_padding`."""
        extra = self.output_padding if output_size is None else self._padding_for(input, output_size)
        options = self.stride, self.padding, extra, self.groups, self.dilation
        return _conv_transpose(self._rank, input, self.weight, self.bias, *options)

    def _padding_for(self, input: Tensor, output_size: Sequence[int]) -> Shape:
        window = Window(self.kernel_size, self.stride, self.padding, self.dilation)
        least = least_size(image_size(type(self).__name__, input, self._rank), window)
        wanted = per_axis("output_size", output_size[-self._rank :], self._rank)
        extra = tuple(size - low for size, low in zip(wanted, least, strict=True))
        if not all(0 <= more < stride for more, stride in zip(extra, self.stride, strict=True)):
            raise ShapeError(
                f"output_size must be {least}, or more by less than the stride {self.stride}, not {wanted}"
            )
        return extra


class Conv1d(_Conv, rank=1):
    """`conv1d` of `(N, C, L)` or `(C, L)`."""


class Conv2d(_Conv, rank=2):
    """`conv2d` of `(N, C, H, W)` or `(C, H, W)`."""


class Conv3d(_Conv, rank=3):
    """`conv3d` of `(N, C, D, H, W)` or `(C, D, H, W)`."""


class ConvTranspose1d(_ConvTranspose, rank=1):
    """`conv_transpose1d` of `(N, C, L)` or `(C, L)`."""


class ConvTranspose2d(_ConvTranspose, rank=2):
    """`conv_transpose2d` of `(N, C, H, W)` or `(C, H, W)`."""


class ConvTranspose3d(_ConvTranspose, rank=3):
    """`conv_transpose3d` of `(N, C, D, H, W)` or `(C, D, H, W)`."""
