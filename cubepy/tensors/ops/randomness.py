"""Random bits. Each draw takes the next number of one counter, so every device agrees."""

from __future__ import annotations

import itertools
import operator
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from cubepy.dsl.annotations import u32
from cubepy.dsl.function import func
from cubepy.dsl.random import threefry
from cubepy.dsl.types import F32, U32
from cubepy.errors import ArgumentError
from cubepy.kernels.layout import Shape
from cubepy.runtime.queue import Queue
from cubepy.tensors.graph import Elementwise
from cubepy.tensors.jit.functionalization import effect, live
from cubepy.tensors.ops.creation import flat_index
from cubepy.tensors.tensor import Tensor, apply

_WORD = 0xFFFFFFFF
_CHUNK = 1 << 14  # elements, whose hundred passes on the host then stay in its cache


class _Generator:
    def __init__(self) -> None:
        self.restart(int.from_bytes(os.urandom(8)))

    def restart(self, seed: int, draws: int = 0) -> None:
        self._state = seed, itertools.count(draws)

    def position(self) -> tuple[int, int]:
        """The arguments of `restart` that lead back here."""
        seed, counter = self._state
        draws = next(counter)  # a count can be read only by advancing it
        self.restart(seed, draws)
        return seed, draws

    def draw(self) -> tuple[int, int, int]:
        """Two words of key and one of counter, which no earlier draw had."""
        seed, counter = self._state
        number = next(counter)
        return seed & _WORD, (seed >> 32 ^ number >> 32) & _WORD, number & _WORD


generator = _Generator()


def require_seed(value: int) -> None:
    if not isinstance(value, int | np.integer) or not 0 <= value < 1 << 64:
        raise ArgumentError(f"a seed is an integer from 0 to 2**64 - 1, not {value!r}")


def seed(value: int) -> None:
    """Make the random tensors from here on, initial weights and shuffles included, repeatable."""
    require_seed(value)
    effect(lambda: generator.restart(operator.index(value)))


@func
def _first_word(position: Any, key_low: Any, key_high: Any, draw: Any) -> Any:
    return threefry(key_low, key_high, u32(position), draw)[0]


@func
def _second_word(position: Any, key_low: Any, key_high: Any, draw: Any) -> Any:
    return threefry(key_low, key_high, u32(position), draw)[1]


def _word(function: Any) -> Elementwise:
    def in_numpy(position: Any, *words: Any) -> Any:
        flat, result = position.ravel(), np.empty(position.size, np.uint32)
        for start in range(0, flat.size, _CHUNK):
            result[start : start + _CHUNK] = function(flat[start : start + _CHUNK], *(word.flat[0] for word in words))
        return result.reshape(position.shape)

    return Elementwise("random", lambda position, *_: (position.shape, U32), in_numpy, None, function)


FIRST_WORD, SECOND_WORD = _word(_first_word), _word(_second_word)


def random_words(queue: Queue, shape: Shape) -> tuple[Tensor, Tensor]:
    """Two independent tensors of random u32, from one draw."""
    inputs = [flat_index(queue, shape), *live(queue, U32, 3, generator.draw, shape)]
    return apply(FIRST_WORD, inputs), apply(SECOND_WORD, inputs)


def unit_interval(words: Tensor) -> Tensor:
    """f32 in [0, 1), exact on every device."""
    return (words >> 8).astype(F32) * 2.0**-24


def uniform(queue: Queue, shape: Shape) -> Tensor:
    return unit_interval(random_words(queue, shape)[0])


def permutation(length: int, key: Sequence[int] | None = None) -> Any:
    """From the next draw, or from an earlier one given as `key`."""
    return np.random.default_rng(generator.draw() if key is None else key).permutation(length)
