"""A table of vectors, looked up by index."""

from __future__ import annotations

from typing import Any, Self

from cubepy.dsl.annotations import DType
from cubepy.dsl.mathematics import where
from cubepy.dsl.types import F32, as_dtype
from cubepy.errors import ArgumentError, BoundsError, ShapeError
from cubepy.nn.module import Module, Parameter
from cubepy.nn.weights.split import binding_limit, in_parts, pretrained
from cubepy.runtime.device import Device
from cubepy.tensors import Tensor
from cubepy.tensors.ops.checks import as_integer, require_tensor
from cubepy.tensors.ops.distributions import normal
from cubepy.tensors.ops.gathering import as_positions, rows_at

_SHAPE = "an embedding's weight has shape (num_embeddings, embedding_dim)"


def _refuse_unsupported(max_norm: float | None, scale_grad_by_freq: bool, sparse: bool) -> None:
    given = {"max_norm": max_norm is not None, "scale_grad_by_freq": scale_grad_by_freq, "sparse": sparse}
    if any(given.values()):
        raise ArgumentError(f"an embedding does not support {' or '.join(name for name in given if given[name])}")


def _require_table(weight: Tensor) -> None:
    require_tensor("an embedding's weight", weight)
    if weight.ndim != 2:
        raise ShapeError(f"{_SHAPE}, not {weight.shape}")


def _padding_row(padding_idx: int | None, rows: int) -> int | None:
    if padding_idx is None:
        return None
    if not -rows <= as_integer("padding_idx", padding_idx) < rows:
        raise BoundsError(f"padding_idx {padding_idx} is out of range for {rows} embeddings")
    return int(padding_idx) % rows


def embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    """`weight[input]`, where a negative index is an error. The row `padding_idx` gets no gradient."""
    _refuse_unsupported(max_norm, scale_grad_by_freq, sparse)
    _require_table(weight)
    padding = _padding_row(padding_idx, weight.shape[0])
    positions = as_positions(weight._node.queue, input, weight.shape[0], "embedding index", lowest=0)
    rows = rows_at(weight, positions, 0)
    if padding is not None and rows.requires_grad:
        rows = where(positions[..., None] == padding, rows.detach(), rows)
    return rows


class Embedding(Module):
    """Turns integers of any shape into vectors along a new last axis. They start normal, and the padding as zeros."""

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
        *,
        device: Device | str | None = None,
        dtype: DType = None,
    ) -> None:
        _refuse_unsupported(max_norm, scale_grad_by_freq, sparse)
        rows, width = as_integer("num_embeddings", num_embeddings, 0), as_integer("embedding_dim", embedding_dim, 0)
        padding = _padding_row(padding_idx, rows)

        def initial(start: int, stop: int) -> Parameter:
            table = normal((stop - start, width), dtype=dtype, device=device)
            if padding is not None and start <= padding < stop:
                table[padding - start] = 0
            return Parameter(table)

        row_bytes = width * as_dtype(F32 if dtype is None else dtype).size
        self._hold(in_parts(rows, row_bytes, binding_limit(device), initial), padding)

    @classmethod
    def from_pretrained(
        cls,
        embeddings: Any,
        freeze: bool = True,
        padding_idx: int | None = None,
        *,
        device: Device | str | None = None,
        dtype: DType = None,
    ) -> Self:
        """With a given table or `PackedWeight`, which is not trained unless `freeze` is false."""
        layer = cls.__new__(cls)  # which draws no table only to drop it
        layer._hold(pretrained(_SHAPE, embeddings, freeze, device, dtype), padding_idx)
        return layer

    def _hold(self, weight: Parameter, padding_idx: int | None) -> None:
        self.weight = weight
        self.num_embeddings, self.embedding_dim = self.weight.shape
        self.padding_idx = _padding_row(padding_idx, self.num_embeddings)

    def forward(self, input: Tensor) -> Tensor:
        return embedding(input, self.weight, self.padding_idx)

    def extra_repr(self) -> str:
        padding = "" if self.padding_idx is None else f", padding_idx={self.padding_idx}"
        return f"{self.num_embeddings}, {self.embedding_dim}{padding}"
