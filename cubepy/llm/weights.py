"""Brings a checkpoint's weights to the device one at a time, each in the format that was asked for."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import cubepy as cb
from cubepy import nn
from cubepy.errors import ModelError, RangeError, UnsupportedModelError
from cubepy.llm.projection import Projection

FLOATS = {"F32": cb.f32, "F16": cb.f16, "BF16": cb.bf16}
WIDTHS = ("f32", "f16", "bf16", "int8", "int4")


class Stored(NamedTuple):
    """A weight in a file, which is not read until it is needed."""

    shape: tuple[int, ...]
    format: str
    read: Callable[[], Any]  # an array of floats, or a GGUF format's bytes with a row for each row

    def floats(self) -> Any:
        if self.format in FLOATS:
            return self.read()
        import gguf

        return gguf.dequantize(self.read(), gguf.GGMLQuantizationType[self.format])


class WeightLoader:
    """Makes layers from `stored`, by Hugging Face's names. `report` is told of each count of weights as it is done."""

    def __init__(
        self, source: str, stored: dict[str, Stored], width: str | None, device: cb.Device, report: Callable[[int], Any]
    ) -> None:
        self._source, self._left, self._width, self._device, self._report = source, dict(stored), width, device, report
        self.has_halves = False  # whether any product takes them

    def projection(self, name: str, inputs: int, outputs: int, has_bias: bool) -> Projection:
        weight = self._matrix(f"{name}.weight", (outputs, inputs))
        return Projection(
            nn.Parameter(weight, requires_grad=False), self._vector(f"{name}.bias", outputs) if has_bias else None
        )

    def embedding(self, name: str, tokens: int, width: int) -> nn.Embedding:
        return nn.Embedding.from_pretrained(self._matrix(f"{name}.weight", (tokens, width)))

    def tied(self, table: nn.Embedding) -> Projection:
        return Projection(table.weight, None)

    def norm(self, name: str, size: int, eps: float) -> nn.RMSNorm:
        weight = self._vector(f"{name}.weight", size)
        norm = nn.RMSNorm(size, eps, elementwise_affine=False)
        norm.weight, norm.elementwise_affine = weight, True
        return norm

    def require_all_used(self) -> None:
        """A weight with no place stands for an option that would otherwise be ignored."""
        if self._left:
            names = ", ".join(list(self._left)[:3]) + ", ..." * (len(self._left) > 3)
            raise UnsupportedModelError(f"{self._source} has weights for which its settings leave no place: {names}")

    def _take(self, name: str, shape: tuple[int, ...]) -> Stored:
        if (stored := self._left.pop(name, None)) is None:
            raise ModelError(f"{self._source} lacks the weight {name}")
        if stored.shape != shape:
            raise ModelError(f"{self._source}: {name} has shape {stored.shape}, and its settings say {shape}")
        self._report(math.prod(shape))
        return stored

    def _vector(self, name: str, size: int) -> nn.Parameter:
        values = np.asarray(self._take(name, (size,)).floats(), np.float32)
        return nn.Parameter(cb.tensor(values, device=self._device), requires_grad=False)

    def _matrix(self, name: str, shape: tuple[int, int]) -> Any:
        stored = self._take(name, shape)
        # NumPy is many times slower with halves, so `cpu` computes in f32.
        on_cpu = self._device.kind == "cpu"
        kind = self._width.upper() if self._width else stored.format
        self.has_halves |= not on_cpu and kind != "F32"
        if kind in FLOATS:
            try:
                weight = cb.tensor(stored.floats(), FLOATS[kind], device=self._device)
            except RangeError:
                raise RangeError(
                    f'{self._source}: {name} does not fit in {self._width}. Pass weights="bf16".'
                ) from None
            return weight.astype(cb.f32) if on_cpu else weight
        raise UnsupportedModelError(f"{self._source}: {name} would have the weight format {kind}")
