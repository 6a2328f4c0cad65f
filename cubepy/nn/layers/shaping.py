"""Layers that only rearrange their input, and the base of those that have no weights."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from cubepy.errors import ArgumentError
from cubepy.nn.module import Module
from cubepy.tensors import Tensor
from cubepy.tensors.ops.checks import as_axis, require_tensor
from cubepy.tensors.ops.views import resolved


class Stateless(Module):
    """A layer that holds only its options, which its `repr` shows."""

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in vars(self).items() if not name.startswith("_"))


class Identity(Module):
    """Gives its input back. It ignores its own arguments, so that it can stand in for any layer."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def forward(self, input: Any) -> Any:
        return input


def flatten(input: Tensor, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    """The axes from `start_dim` to `end_dim`, both included, as one."""
    require_tensor("flatten", input)
    shape = input.shape or (1,)
    first, last = as_axis(start_dim, shape), as_axis(end_dim, shape)
    if first > last:
        raise ArgumentError(f"flatten's start_dim, {start_dim}, comes after its end_dim, {end_dim}, in shape {shape}")
    return input.reshape(*shape[:first], math.prod(shape[first : last + 1]), *shape[last + 1 :])


class Flatten(Stateless):
    """`flatten`, which by default keeps the batch axis."""

    def __init__(self, start_dim: int = 1, end_dim: int = -1) -> None:
        self.start_dim, self.end_dim = start_dim, end_dim

    def forward(self, input: Tensor) -> Tensor:
        return flatten(input, self.start_dim, self.end_dim)


class Unflatten(Stateless):
    """The axis `dim` as several, of these sizes. One of them may be -1."""

    def __init__(self, dim: int, unflattened_size: Sequence[int]) -> None:
        if not isinstance(unflattened_size, tuple | list):
            raise ArgumentError(f"Unflatten takes a tuple of sizes, not {unflattened_size!r}")
        self.dim, self.unflattened_size = dim, tuple(unflattened_size)

    def forward(self, input: Tensor) -> Tensor:
        require_tensor("Unflatten", input)
        axis = as_axis(self.dim, input.shape)
        sizes = resolved(input.shape[axis : axis + 1], self.unflattened_size)
        return input.reshape(*input.shape[:axis], *sizes, *input.shape[axis + 1 :])
