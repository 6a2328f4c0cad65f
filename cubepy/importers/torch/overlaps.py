"""Finds tensors of a model that share memory. Their copies do not."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch

_BY_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def overlapping(named: Iterable[tuple[str, Any]]) -> Iterator[tuple[tuple[str, Any], tuple[str, Any]]]:
    """Each pair in both orders. A tensor with two names is no pair."""
    by_storage = defaultdict(list)
    for name, x in named:
        if x.layout is torch.strided and x.numel() and (address := x.untyped_storage().data_ptr()):
            by_storage[address].append((name, x))
    for group in by_storage.values():
        spans = sorted(((*span(x), (name, x)) for name, x in group), key=lambda each: each[0])
        for k, (_, end, first) in enumerate(spans):
            for *_, second in itertools.takewhile(lambda each: each[0] < end, spans[k + 1 :]):  # noqa: B023
                if first[1] is not second[1] and _share_elements(first[1], second[1]):
                    yield from ((first, second), (second, first))


def span(x: Any) -> tuple[int, int]:
    """The address of its first byte, and that after its last."""
    last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return x.data_ptr(), x.data_ptr() + (last + 1) * x.element_size()


def _share_elements(*pair: Any) -> bool:
    """The columns of one matrix do not."""
    if not all(x.is_cpu and x.element_size() in _BY_SIZE for x in pair):
        return True
    return np.shares_memory(*(x.detach().view(_BY_SIZE[x.element_size()]).numpy() for x in pair))
