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
WIDENING = ("cpu",)  # the kinds of device on which halves would be many times slower than f32


class Stored(NamedTuple):
    """A weight in a file, which is not read until it is needed."""

    shape: tuple[int, ...]
    format: str
    read: Callable[[], Any]  # an array of floats, or a GGUF format's bytes with a row for each row

    def floats(self) -> Any:
        if self.format in FLOATS:
            return self.read()
        import gguf

        try:
            return gguf.dequantize(self.read(), gguf.GGMLQuantizationType[self.format])
        except NotImplementedError:
            raise UnsupportedModelError(f"the weight format {self.format} cannot be read or converted") from None


class WeightLoader:
    """Makes layers from `stored`, by Hugging Face's names. `report` is told of each count of weights as it is done."""

    def __init__(
        self, source: str, stored: dict[str, Stored], width: str | None, device: cb.Device, report: Callable[[int], Any]
    ) -> None:
        self._source, self._left, self._width, self._device, self._report = source, dict(stored), width, device, report

    def projection(self, name: str, inputs: int, outputs: int, has_bias: bool) -> Projection:
        layer = self._layer(Projection, f"{name}.weight", (outputs, inputs))
        layer.bias = self._vector(f"{name}.bias", outputs) if has_bias else None
        return layer

    def embedding(self, name: str, tokens: int, width: int) -> nn.Embedding:
        return self._layer(nn.Embedding, f"{name}.weight", (tokens, width))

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

    def _layer(self, layer: type[Projection | nn.Embedding], name: str, shape: tuple[int, int]) -> Any:
        stored = self._take(name, shape)
        kind = self._width.upper() if self._width else stored.format
        on_cpu = self._device.kind in WIDENING
        place: dict[str, Any] = {"dtype": cb.f32 if on_cpu else FLOATS.get(kind, cb.f16), "device": self._device}
        try:
            if kind not in FLOATS:
                return layer.from_pretrained(self._packed(name, stored, place))
            is_rounded = on_cpu and kind not in ("F32", stored.format)
            values = cb.tensor(stored.floats(), FLOATS[kind], device=self._device) if is_rounded else stored.floats()
            return layer.from_pretrained(values, **place)
        except RangeError:
            raise RangeError(f'{self._source}: {name} does not fit in {kind.lower()}. Pass weights="bf16".') from None

    def _packed(self, name: str, stored: Stored, place: dict[str, Any]) -> nn.PackedWeight:
        if self._width:
            return nn.PackedWeight.quantize(stored.floats(), self._width, **place)
        if stored.format not in nn.PackedWeight.GGUF_FORMATS:
            raise UnsupportedModelError(
                f"{self._source}: {name} has the weight format {stored.format}, and cubepy runs "
                f'{", ".join(nn.PackedWeight.GGUF_FORMATS)}. To convert the file as it loads, pass weights="int8".'
            )
        return nn.PackedWeight.from_gguf(stored.read(), stored.format, stored.shape, **place)
