"""Dropout."""

from __future__ import annotations

from cubepy.dsl.mathematics import where
from cubepy.dsl.types import F32, widened
from cubepy.errors import ShapeError
from cubepy.nn.arguments import as_probability
from cubepy.nn.layers.activation import written_back
from cubepy.nn.layers.spatial import Spatial, image_size
from cubepy.nn.layers.variants import for_each_rank
from cubepy.nn.module import Module
from cubepy.tensors import Tensor
from cubepy.tensors.ops.checks import require_tensor
from cubepy.tensors.ops.randomness import uniform


def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """While training, zero each element with probability `p` and scale the rest by `1 / (1 - p)`."""
    require_tensor("dropout", input)
    return _dropped(input, input.shape, p, training, inplace)


def masked(input: Tensor, is_kept: Tensor, scale: float | Tensor) -> Tensor:
    """`input * scale` where it is kept, and 0 elsewhere."""
    # Rounded to a half, the scale would be off in the same direction for every element.
    dtype = input.dtype if input.dtype.is_float else F32
    result: Tensor = where(is_kept, (input.astype(widened(dtype)) * scale).astype(dtype), 0)
    return result


def _dropped(input: Tensor, draws: tuple[int, ...], p: float, training: bool, inplace: bool) -> Tensor:
    if as_probability(p) == 0 or not training:
        return input
    is_kept = uniform(input._node.queue, draws) >= p
    return written_back(input, masked(input, is_kept, 1 / (1 - p) if p < 1 else 0.0), inplace)


def _channel_dropout(rank: int, input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """`dropout` of whole channels of `{shape}`."""
    image_size(f"dropout{rank}d", input, rank)
    if rank == 2 and input.ndim == 3:  # PyTorch takes these axes for a batch of sequences, and may stop doing so
        raise ShapeError(f"dropout2d takes a batch of images, not shape {input.shape}. For sequences, use dropout1d.")
    return _dropped(input, input.shape[:-rank] + (1,) * rank, p, training, inplace)


dropout1d, dropout2d, dropout3d = for_each_rank(_channel_dropout, "dropout")


class Dropout(Module):
    """`dropout` in train mode, and nothing in eval mode."""

    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        self.p, self.inplace = as_probability(p), inplace

    def forward(self, input: Tensor) -> Tensor:
        return dropout(input, self.p, self.training, self.inplace)

    def extra_repr(self) -> str:
        return f"p={self.p}"


class _ChannelDropout(Dropout, Spatial):
    def forward(self, input: Tensor) -> Tensor:
        return _channel_dropout(self._rank, input, self.p, self.training, self.inplace)


class Dropout1d(_ChannelDropout, rank=1):
    """`dropout1d` in train mode."""


class Dropout2d(_ChannelDropout, rank=2):
    """`dropout2d` in train mode."""


class Dropout3d(_ChannelDropout, rank=3):
    """`dropout3d` in train mode."""
