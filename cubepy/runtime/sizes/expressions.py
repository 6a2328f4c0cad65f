"""A plan's integer expressions, as a bundle stores them and as each run evaluates them."""

from __future__ import annotations

import enum
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple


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


_SOURCE = {
    Operation.CONSTANT: "{0}",
    Operation.DIM: "dims[{0}]",
    Operation.ADD: "v{0} + v{1}",
    Operation.MULTIPLY: "v{0} * v{1}",
    Operation.FLOOR_DIVIDE: "v{0} // v{1}",
    Operation.MIN: "v{0} if v{0} < v{1} else v{1}",
    Operation.MAX: "v{0} if v{0} > v{1} else v{1}",
    Operation.LESS: "1 if v{0} < v{1} else 0",
    Operation.BIT_LENGTH: "v{0}.bit_length()",
    Operation.POWER_OF_TWO: "1 << v{0}",
}


def compiled(expressions: Sequence[Expression], *wanted: Sequence[int]) -> Callable[[Sequence[int]], Any]:
    """A function of the dims that gives a tuple of values for each of `wanted`.

    An idle GPU waits for it in the first call at each size, and a loop over the table takes ten times as long.
    """
    lines = [f"v{k} = {_SOURCE[operation].format(*operands)}" for k, (operation, *operands) in enumerate(expressions)]
    results = "".join("(" + "".join(f"v{k}, " for k in numbers) + "), " for numbers in wanted)
    scope: dict[str, Any] = {}
    exec("\n ".join(["def evaluate(dims):", *lines, f"return ({results})"]), scope)
    return scope["evaluate"]  # type: ignore[no-any-return]
