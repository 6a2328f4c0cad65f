"""Splits the weights that are too large for a profile's bindings."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from cubepy.nn.module import Module
from cubepy.nn.stored import StoredWeight
from cubepy.nn.weights.split import in_parts
from cubepy.quantize.uses import Weight
from cubepy.tensors.tensor import Tensor


def with_splits(
    substitutes: Mapping[int, Module], found: Iterable[Weight], packed: Iterable[Tensor], limit: int
) -> dict[int, Any]:
    """The substitutes, and more for the matrices that are still too large and that only products and look-ups read."""
    stored = [x for module in substitutes.values() for x in module.modules() if isinstance(x, StoredWeight)]
    matrices = [*packed, *(each.tensor for each in found if each.is_in_rows)]
    matrices += [array for each in stored for array in (*each.parameters(), *each.buffers())]
    large = {id(x): x for x in matrices if x.ndim == 2 and x.size * x.dtype.size > limit and id(x) not in substitutes}
    splits = {key: _split(matrix.detach(), limit) for key, matrix in large.items()}
    return {**substitutes, **{key: split for key, split in splits.items() if isinstance(split, StoredWeight)}}


def _split(matrix: Tensor, limit: int) -> Any:
    return in_parts(len(matrix), matrix.shape[1] * matrix.dtype.size, limit, lambda start, stop: matrix[start:stop])
