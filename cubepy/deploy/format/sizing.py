"""Evaluates a plan's expressions. They come from a file, so every value is checked."""

from __future__ import annotations

import math
from collections.abc import Sequence

from cubepy.deploy.format.contents import MAX_SIZE, Buffer, Variant, require
from cubepy.runtime.sizes.expressions import FUNCTIONS, Expression, Operation

_I64 = range(-(1 << 63), 1 << 63)


def values_of(variant: Variant, dims: Sequence[int], buffers: Sequence[Buffer]) -> list[int] | None:
    """Of each expression, or None if a guard fails. Those after the last guard may then have no value."""
    values: list[int] = []
    _evaluate(variant.expressions[: max(variant.guards, default=-1) + 1], dims, values)
    if not all(values[guard] for guard in variant.guards):
        return None
    _evaluate(variant.expressions[len(values) :], dims, values)
    for port in (*variant.inputs, *variant.outputs):
        shape = [values[axis] for axis in port.shape]
        require(all(0 <= size <= MAX_SIZE for size in shape), "an axis is out of range")
        require(math.prod(shape) * port.dtype.size <= buffers[port.buffer].size, "a tensor is larger than its buffer")
    require(all(0 <= values[step.cubes] <= MAX_SIZE for step in variant.steps), "a step's grid is out of range")
    require(all(values[step.work] >= 0 for step in variant.steps), "a step's work is out of range")
    return values


def _evaluate(expressions: Sequence[Expression], dims: Sequence[int], values: list[int]) -> None:
    for operation, left, right in expressions:
        if operation <= Operation.DIM:
            values.append(dims[left] if operation else left)
            continue
        left, right = values[left], values[right]
        if operation == Operation.FLOOR_DIVIDE:
            require(right > 0, "a size is divided by a number that is not positive")
        elif operation >= Operation.BIT_LENGTH:
            require(left >= 0 and (operation == Operation.BIT_LENGTH or left <= 62), "an operand is out of range")
        values.append(value := FUNCTIONS[operation](left, right))
        require(value in _I64, "a size overflows")
