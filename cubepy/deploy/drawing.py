"""Random numbers in a bundle: its own kernels keep the count of draws that `randomness.generator` keeps on the host."""

from __future__ import annotations

from cubepy.dsl.types import U32
from cubepy.nn.inference import Evaluating, Substitutes
from cubepy.runtime.queue import Queue
from cubepy.tensors.graph import Node
from cubepy.tensors.ops.creation import zeros
from cubepy.tensors.ops.joining import stack
from cubepy.tensors.tensor import Tensor


def new_generator() -> Tensor:
    """The low and high words of the seed, and those of the count."""
    return zeros(4, U32, device="cpu")


class Drawing(Evaluating):
    def __init__(self, substitutes: Substitutes, generator: Tensor) -> None:
        super().__init__(substitutes)
        self._generator = generator

    def _count(self) -> tuple[Tensor, Tensor]:
        low = self._generator[2] + self.draw_count
        return low, self._generator[3] + (low < self.draw_count).astype(U32)

    def draw(self, queue: Queue) -> list[Node]:
        with self.active():
            low, high = self._count()
            return [word._node for word in (self._generator[0], self._generator[1] ^ high, low)]

    def finish(self) -> None:
        if self.draw_count:
            self._generator._bind(stack([self._generator[0], self._generator[1], *self._count()])._node)
