"""Vectors of length 1, and the angles between them."""

from __future__ import annotations

from cubepy.dsl.mathematics import maximum
from cubepy.dsl.types import widened
from cubepy.nn.arguments import require_floats
from cubepy.nn.module import Module
from cubepy.tensors import Tensor
from cubepy.tensors.ops.arithmetic import common_dtype
from cubepy.tensors.ops.axes import broadcast_arrays
from cubepy.tensors.ops.statistics import vector_norm


def normalize(input: Tensor, p: float = 2.0, dim: int | tuple[int, ...] = 1, eps: float = 1e-12) -> Tensor:
    """`input / max(norm, eps)`, with the `p`-norm along `dim`."""
    require_floats("normalize", input)
    wide = input.astype(widened(input.dtype))
    unit: Tensor = wide / maximum(vector_norm(wide, axis=dim, keepdims=True, ord=p), eps)
    return unit.astype(input.dtype)


def cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    """The cosine of the angle between vectors along `dim`, after broadcasting. A length counts as `eps` at least."""
    for x in (x1, x2):
        require_floats("cosine_similarity", x)
    dtype = common_dtype("cosine_similarity", [x1, x2])
    first, second = (normalize(x.astype(widened(dtype)), 2, dim, eps) for x in broadcast_arrays(x1, x2))
    return (first * second).sum(dim).astype(dtype)


class CosineSimilarity(Module):
    """`cosine_similarity` of its two inputs."""

    def __init__(self, dim: int = 1, eps: float = 1e-8) -> None:
        self.dim, self.eps = dim, eps

    def forward(self, x1: Tensor, x2: Tensor) -> Tensor:
        return cosine_similarity(x1, x2, self.dim, self.eps)
