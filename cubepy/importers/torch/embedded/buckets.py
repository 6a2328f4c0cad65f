"""Dynamo's symbolic sizes as `Dim`s. A plan needs bounds, so each serves the sizes up to a power of two."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch.utils._sympy.printers import PythonPrinter

from cubepy.runtime.sizes.dims import Dim

_FIRST_BOUND, _LAST_BOUND = 16, 1 << 30

Formula = Callable[[Mapping[str, Any]], Any]
Bucket = tuple[Any, ...]  # for each number, a `Range` or its one value


class Range(NamedTuple):
    low: int
    high: int


def expression(size: Any) -> Any:
    return size.node.expr if isinstance(size, torch.SymInt) else sympy.Integer(size)


def formula(size: Any) -> Formula:
    """From the symbols' values by name, which may be `Size`s."""
    code = compile(PythonPrinter().doprint(expression(size)), "<size>", "eval")
    return lambda values: eval(code, {"math": math, "torch": torch}, values)


class Numbers:
    """The sizes and other numbers that a graph's inputs leave open. Those that follow from others are not counted."""

    def __init__(self, examples: Mapping[int, Any]) -> None:
        found: dict[Any, tuple[int, int | None, Any]] = {}
        for k, example in examples.items():
            for axis, size in enumerate(example.shape) if isinstance(example, torch.Tensor) else [(None, example)]:
                if isinstance(size, torch.SymInt | torch.SymFloat | torch.SymBool) and size.node.expr.free_symbols:
                    found.setdefault(size.node.expr, (k, axis, size))
        derived = {
            each: formula(size)
            for each, (_, _, size) in found.items()
            if isinstance(size, torch.SymInt) and not each.is_Symbol and each.free_symbols <= found.keys()
        }
        own = {each: where for each, where in found.items() if each not in derived}
        self.names = list(map(str, own))
        self.places = [(k, axis) for k, axis, _ in own.values()]  # an input, and its axis unless it is a number
        self.derived = {str(each): worked_out for each, worked_out in derived.items()}
        self._highest = [_highest(size) for _, _, size in own.values()]

    def read(self, inputs: Sequence[Any]) -> list[Any]:
        return [inputs[k] if axis is None else inputs[k].shape[axis] for k, axis in self.places]

    def bucket(self, values: Sequence[Any]) -> Bucket:
        return tuple(map(_range_of, values, self._highest))

    def dims(self, bucket: Bucket) -> dict[str, Dim]:
        """By name, for those that vary in it."""
        ranges = {name: own for name, own in zip(self.names, bucket, strict=True) if type(own) is Range}
        ends = [
            {name: own[end] if name in ranges else own for name, own in zip(self.names, bucket, strict=True)}
            for end in (0, 1)
        ]
        ranges |= {name: Range(*sorted(map(worked_out, ends))) for name, worked_out in self.derived.items()}
        return {name: Dim(name, min=low, max=high) for name, (low, high) in ranges.items() if 0 <= low < high}


def _highest(size: Any) -> int:
    if not isinstance(size, torch.SymInt):
        return 0
    bound = size.node.shape_env.bound_sympy(size.node.expr).upper
    return min(int(bound), _LAST_BOUND) if bound.is_Integer else _LAST_BOUND


def _range_of(value: Any, highest: int) -> Any:
    if not 1 < value <= highest:
        return value
    bound = max(1 << (value - 1).bit_length(), _FIRST_BOUND)
    return Range(2 if bound == _FIRST_BOUND else bound // 2 + 1, min(bound, highest))
