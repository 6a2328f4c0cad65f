"""A plan's integer expressions, as a bundle stores them and as each run evaluates them."""

from __future__ import annotations

import enum
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple


class Operation(enum.IntEnum):
    """A bundle gives each by its number."""

    CONSTANT = 0  # `left` itself
    DIM = 1  # dim number `left`
    ADD = 2
    MULTIPLY = 3
    FLOOR_DIVIDE = 4
    MIN = 5
    MAX = 6
    LESS = 7  # 1 or 0
    BIT_LENGTH = 8  # of `left`, which is not negative
    POWER_OF_TWO = 9  # 2 to the `left`, which is from 0 to 62


class Expression(NamedTuple):
    """Its operands are the numbers of earlier expressions."""

    operation: Operation
    left: int
    right: int = 0


FUNCTIONS: dict[Operation, Callable[[int, int], int]] = {
    Operation.ADD: operator.add,
    Operation.MULTIPLY: operator.mul,
    Operation.FLOOR_DIVIDE: operator.floordiv,
    Operation.MIN: min,
    Operation.MAX: max,
    Operation.LESS: lambda left, right: int(left < right),
    Operation.BIT_LENGTH: lambda left, _: left.bit_length(),
    Operation.POWER_OF_TWO: lambda left, _: 1 << left,
}


def evaluate(expressions: Sequence[Expression], dims: Sequence[int]) -> list[int]:
    values: list[int] = []
    for operation, left, right in expressions:
        if operation > Operation.DIM:
            values.append(FUNCTIONS[operation](values[left], values[right]))
        else:
            values.append(dims[left] if operation else left)
    return values
