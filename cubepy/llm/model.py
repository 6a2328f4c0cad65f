"""A decoder together with its tokenizer and the generation loop."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from cubepy import nn
from cubepy.llm.checkpoint import Checkpoint
from cubepy.llm.decoder import Decoder
from cubepy.llm.generation import TextGenerator
from cubepy.llm.step import DecoderStep
from cubepy.llm.weights import WeightLoader

if TYPE_CHECKING:
    from cubepy.deploy import ExportReport


class LanguageModel(Decoder, TextGenerator):
    """What `load` gives: a module from tokens to logits, which also generates text. Its weights start frozen."""

    def __init__(self, checkpoint: Checkpoint, loader: WeightLoader, context: int, weights: str | None) -> None:
        Decoder.__init__(self, checkpoint.architecture, loader)
        TextGenerator.__init__(self, checkpoint.tokenizer, context)
        self.weights = weights

    def _open_step(self, batch: int) -> DecoderStep:
        """The function that generation replays, with a cache for so many rows."""
        return DecoderStep(self, batch, self.context)

    def export(
        self, path: str | os.PathLike[str], *, profile: str = "portable", metadata: Mapping[str, str] | None = None
    ) -> ExportReport:
        """Write a bundle with these weights, a cache of `context` tokens, the tokenizer and the chat template."""
        from cubepy.llm.exporting import export

        return export(self, self.tokenizer, self.context, self.weights, path, profile, metadata or {})

    def _revision(self) -> object:
        return nn.revision(self)

    def _fits(self, step: Any) -> bool:
        is_placed = step.history.device is self.device and step.history.shape[1] == self.context
        return bool(is_placed and len(step.caches) == len(self.model.layers))

    def _still_suits(self, step: Any, revision: object) -> bool:
        return bool(step.suits_decoder(revision))
