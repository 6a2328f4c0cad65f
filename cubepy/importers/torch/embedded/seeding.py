"""Random numbers that follow from PyTorch's generator, so that `torch.manual_seed` and recomputation repeat them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from cubepy.dsl.types import I32, U32
from cubepy.tensors import Tensor
from cubepy.tensors.graph import Node
from cubepy.tensors.jit.functionalization import FunctionalMode, Producer, constants
from cubepy.tensors.ops.randomness import generator


def new_seed() -> Any:
    return torch.randint(0, I32.highest, (2,), dtype=torch.int32, device="cpu")


def has_random_tag(node: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def is_random(node: Any) -> bool:
    return has_random_tag(node) and "flash_attention_for_cpu" not in str(node.target)  # which has no dropout


class Seeded(FunctionalMode):
    """Its draws are numbered from 0, under the key that `seed` gives when there first is one."""

    def __init__(self, seed: Callable[[], Tensor]) -> None:
        super().__init__()
        self._seed, self._key = seed, list[Node]()
        self.count = 0

    def numbers(self, queue: Any, dtype: Any, count: int, produce: Producer) -> list[Node]:
        if produce != generator.draw:
            return super().numbers(queue, dtype, count, produce)
        self._key = self._key or [word.astype(U32)._node for word in self._seed()]
        self.count += 1
        return [*self._key, *constants(queue, dtype, [self.count - 1])]
