"""Encodings of a token's position that have no weights."""

from __future__ import annotations

import numbers

import numpy as np

from cubepy.dsl.mathematics import cos, sin
from cubepy.dsl.types import F32, ScalarType, widened
from cubepy.errors import ArgumentError, ShapeError
from cubepy.nn.arguments import require_floats
from cubepy.nn.module import Module
from cubepy.tensors import Tensor
from cubepy.tensors.ops.checks import as_integer, require_tensor
from cubepy.tensors.ops.creation import flat_index, tensor
from cubepy.tensors.ops.joining import concat, stack
from cubepy.tensors.ops.views import broadcasts


def _as_base(base: float) -> float:
    if not isinstance(base, numbers.Real) or not base > 0:
        raise ArgumentError(f"the base of the wavelengths must be a number above 0, not {base!r}")
    return float(base)


def _angles(positions: Tensor, dim: int, base: float, dtype: ScalarType) -> Tensor:
    """`position / base ** (2i / dim)`, with `i` along a new last axis."""
    require_tensor("an encoding of positions", positions)
    # From the host's float64, since a position multiplies any error in a frequency.
    frequencies = tensor(_as_base(base) ** (-np.arange(0, dim, 2) / dim), dtype, device=positions.device)
    return positions.astype(dtype)[..., None] * frequencies


def sinusoidal_embedding(positions: Tensor, embedding_dim: int, base: float = 10000.0) -> Tensor:
    """A vector of f32 for each position: the sine and then the cosine of each `position / base ** (2i / dim)`."""
    angles = _angles(positions, as_integer("embedding_dim", embedding_dim, 1), base, F32)
    pairs = stack([sin(angles), cos(angles)], axis=-1).reshape(*positions.shape, 2 * angles.shape[-1])
    return pairs[..., :embedding_dim].copy()


def _rotated_dim(dim: int) -> int:
    if as_integer("the number of rotated features", dim, 2) % 2:
        raise ShapeError(f"a rotary embedding turns features in pairs, and {dim} is odd")
    return int(dim)


def rotated(input: Tensor, cosine: Tensor, sine: Tensor, interleaved: bool) -> Tensor:
    """With as many pairs of its features turned as there are angles along the last axis."""
    x, dim = input.astype(widened(input.dtype)), 2 * cosine.shape[-1]
    first, second = (x[..., 0:dim:2], x[..., 1:dim:2]) if interleaved else (x[..., : dim // 2], x[..., dim // 2 : dim])
    parts = [first * cosine - second * sine, second * cosine + first * sine]
    if interleaved:
        parts = [stack(parts, axis=-1).reshape(*x.shape[:-1], dim)]
    return concat([*parts, x[..., dim:]], axis=-1).astype(input.dtype)


def rotary_embedding(
    input: Tensor,
    positions: Tensor | None = None,
    dim: int | None = None,
    base: float = 10000.0,
    interleaved: bool = False,
) -> Tensor:
    """Turn pair `i` of the first `dim` features by `position / base ** (2i / dim)`. The other features pass through.

    `input` has shape `(..., length, features)`. `positions` has `(length,)` or `(batch, length)`, and counts from 0
    unless given. A pair is features `i` and `i + dim / 2`, or `2i` and `2i + 1` if `interleaved`.
    """
    require_floats("rotary_embedding", input)
    if input.ndim < 2:
        raise ShapeError(f"rotary_embedding needs an input of shape (..., length, features), not {input.shape}")
    *leading, length, features = input.shape
    dim = _rotated_dim(features if dim is None else dim)
    if dim > features:
        raise ShapeError(f"rotary_embedding cannot turn {dim} features of an input of shape {input.shape}")
    positions = flat_index(input._node.queue, (length,)) if positions is None else positions
    angles = _angles(positions, dim, base, widened(input.dtype))
    if leading and positions.ndim == 2 and positions.shape[1] == length and broadcasts(positions.shape[0], leading[0]):
        angles = angles.reshape(positions.shape[0], *[1] * (len(leading) - 1), length, dim // 2)
    elif positions.shape != (length,):
        raise ShapeError(
            f"an input of shape {input.shape} needs positions of shape ({length},) or (batch, {length}), "
            f"not {positions.shape}"
        )
    return rotated(input, cos(angles), sin(angles), interleaved)


class SinusoidalEmbedding(Module):
    """`sinusoidal_embedding`: it takes positions, like an `Embedding` with no limit and no weights."""

    def __init__(self, embedding_dim: int, base: float = 10000.0) -> None:
        self.embedding_dim, self.base = as_integer("embedding_dim", embedding_dim, 1), _as_base(base)

    def forward(self, positions: Tensor) -> Tensor:
        return sinusoidal_embedding(positions, self.embedding_dim, self.base)

    def extra_repr(self) -> str:
        return f"{self.embedding_dim}, base={self.base}"


class RotaryEmbedding(Module):
    """`rotary_embedding`, for the queries and the keys of attention."""

    def __init__(self, dim: int, base: float = 10000.0, interleaved: bool = False) -> None:
        self.dim, self.base, self.interleaved = _rotated_dim(dim), _as_base(base), interleaved

    def forward(self, input: Tensor, positions: Tensor | None = None) -> Tensor:
        return rotary_embedding(input, positions, self.dim, self.base, self.interleaved)

    def extra_repr(self) -> str:
        return f"{self.dim}, base={self.base}, interleaved={self.interleaved}"
