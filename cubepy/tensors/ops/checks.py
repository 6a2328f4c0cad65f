"""Checks of the arguments that many ops take: tensors, axes and counts."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from cubepy.errors import ArgumentError, DTypeError, ShapeError
from cubepy.kernels.layout import Shape
from cubepy.runtime.sizes.symbols import INTEGERS, as_size
from cubepy.tensors.tensor import Tensor


def require_tensor(name: str, x: object) -> None:
    if not isinstance(x, Tensor):
        raise DTypeError(f"{name} takes a tensor, not a {type(x).__name__}. Wrap it in cb.tensor().")


def as_axes(axes: Any, shape: Shape) -> tuple[int, ...]:
    if type(axes) is int and -len(shape) <= axes < len(shape):
        return (axes % len(shape),)
    if isinstance(axes, bool):  # as in PyTorch's `x.std(False)`
        raise DTypeError("an axis is an integer or a tuple of them, not a bool. Pass flags by keyword.")
    try:
        given = tuple(map(operator.index, axes if isinstance(axes, Sequence) else (axes,)))
    except TypeError:
        raise DTypeError(f"an axis is an integer or a tuple of them, not {axes!r}") from None
    for axis in given:
        if not -len(shape) <= axis < len(shape):
            raise ShapeError(f"axis {axis} is out of range for shape {shape}")
    positive = tuple(axis % len(shape) for axis in given)
    if len(set(positive)) < len(positive):
        raise ShapeError(f"the axes {given} name one axis twice")
    return positive


def as_axis(axis: Any, shape: Shape) -> int:
    if not isinstance(axis, int | np.integer):
        raise DTypeError(f"the axis must be one integer, not {axis!r}")
    return as_axes(axis, shape)[0]


def as_new_axes(axes: Any, shape: Shape) -> tuple[int, ...]:
    """Places in the shape that has these axes added."""
    count = len(axes) if isinstance(axes, Sequence) else 1
    try:
        return as_axes(axes, shape + (1,) * count)
    except ShapeError:
        rank = len(shape) + count
        raise ShapeError(
            f"new axes of shape {shape} need distinct places from {-rank} to {rank - 1}, not {axes}"
        ) from None


def as_integer(what: str, value: Any, lowest: int | None = None) -> int:
    if not isinstance(value, INTEGERS):
        raise DTypeError(f"{what} must be an integer, not {value!r}")
    if lowest is not None and value < lowest:
        raise ArgumentError(f"{what} must be at least {lowest}, not {value}")
    return as_size(value)
