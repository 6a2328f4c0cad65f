"""A matrix that is larger than a device's bindings, kept as parts."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from cubepy.dsl.annotations import DType
from cubepy.dsl.foreign import is_bf16, is_bf16_array
from cubepy.dsl.types import BF16, as_dtype
from cubepy.errors import ShapeError
from cubepy.nn.module import Module, Parameter
from cubepy.nn.stored import StoredWeight, as_stored
from cubepy.runtime.device import queue_of
from cubepy.tensors import Tensor
from cubepy.tensors.ops import creation, splitting


class SplitWeight(Module, StoredWeight):
    """Its parts are parameters or buffers of their own, and records hold the whole matrix."""

    def __init__(self, parts: Sequence[Tensor]) -> None:
        self._names = tuple(map(str, range(len(parts))))
        for name, part in zip(self._names, parts, strict=True):
            hold(self, name, part)

    def forward(self) -> Tensor:
        return splitting.stacked([getattr(self, name) for name in self._names])

    def _record_parts(self) -> list[Tensor]:
        parts = [vars(self)[name] for name in self._names]
        return parts if all(isinstance(part, Tensor) for part in parts) else []

    def extra_repr(self) -> str:
        return f"{len(self._names)} parts"


def hold(module: Module, name: str, value: Any) -> None:
    """As a buffer, if it is a plain tensor."""
    if isinstance(value, Parameter | StoredWeight):
        setattr(module, name, value)
    else:
        module.register_buffer(name, value)


def row_spans(rows: int, row_size: int, limit: int) -> list[tuple[int, int]]:
    """The fewest that are each within the limit, and about equal. A row that passes it is one by itself."""
    count = max(1, -(-rows // max(1, limit // max(1, row_size))))
    return list(itertools.pairwise(rows * k // count for k in range(count + 1)))


def in_parts(rows: int, row_bytes: int, limit: int, make: Callable[[int, int], Tensor]) -> Any:
    """`make(0, rows)` if that fits the limit, or else a `SplitWeight` of what it makes for ranges of rows."""
    return whole([make(*span) for span in row_spans(rows, row_bytes, limit)])


def whole(parts: Sequence[Tensor]) -> Any:
    return parts[0] if len(parts) == 1 else SplitWeight(parts)


def binding_limit(device: creation.Where) -> int:
    return queue_of(device).limits.max_array_bytes


def is_as_asked(weight: Tensor, device: creation.Where, dtype: DType) -> bool:
    return (device is None or queue_of(device) is weight._node.queue) and (
        dtype is None or as_dtype(dtype) is weight.dtype
    )


def pretrained(what: str, given: Any, freeze: bool, device: creation.Where, dtype: DType) -> Any:
    """A layer's weight from a matrix. A stored weight is shared, unless it has to be moved or converted."""
    if isinstance(held := as_stored(given), StoredWeight) and isinstance(held, Module):
        return held if is_as_asked(held.forward(), device, dtype) else copy.deepcopy(held).to(device, dtype)
    if isinstance(given, Tensor):
        device, dtype = given.device if device is None else device, given.dtype if dtype is None else dtype
    elif not is_bf16_array(given):
        dtype = BF16 if dtype is None and is_bf16(given) else dtype
        given = creation.as_numbers(given, None)
    if given.ndim != 2:
        raise ShapeError(f"{what}, not {given.shape}")
    first, (rows, columns) = creation.tensor(given[:0], dtype, device=device), given.shape

    def part(start: int, stop: int) -> Parameter:
        data = given if stop - start == rows else given[start:stop]
        return Parameter(creation.tensor(data, first.dtype, device=device), requires_grad=not freeze)

    return in_parts(rows, columns * first.dtype.size, binding_limit(device), part)
