"""Generates from a language model's bundle, with the same loop as for a model in Python."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import cubepy as cb
from cubepy.errors import ArgumentError, ModelError
from cubepy.llm.generation import TextGenerator
from cubepy.llm.tokenizer import Tokenizer

if TYPE_CHECKING:
    from cubepy.deploy import Bundle


class _BundleStep:
    is_queued = False

    def __init__(self, bundle: Bundle) -> None:
        self._prompt, self._step = bundle["prompt"], bundle["step"]
        self.chunk, self.was_cut_short = self._prompt.dims["length"].max, False

    def __call__(self, tokens: Any, start: Any, count: Any, sampling: Any) -> Any:
        """A single row is never padded, so `count` is its length."""
        self.was_cut_short = True
        outputs = (self._step if tokens.ndim == 1 else self._prompt)(tokens.reshape(1, -1), start, sampling)
        self.was_cut_short = False
        return outputs["token"]


def _tokenizer(metadata: Mapping[str, str]) -> Tokenizer | None:
    if "tokenizer" not in metadata:
        return None
    stop = [int(token) for token in metadata["stop_tokens"].split()]
    return Tokenizer(metadata["tokenizer"], metadata.get("chat_template"), json.loads(metadata["special_tokens"]), stop)


class BundledModel(TextGenerator):
    """What `load_bundle` gives. It generates as a `LanguageModel` does, for one prompt at a time."""

    def __init__(self, bundle: Bundle) -> None:
        advice = "Make one with llm.load(...).export(...)."
        if not {"prompt", "step"} <= set(bundle.entries) or "length" not in bundle["prompt"].dims:
            raise ModelError(f"this bundle is not a language model. {advice}")
        try:
            super().__init__(_tokenizer(bundle.metadata), int(bundle.metadata["context"]))
        except (KeyError, json.JSONDecodeError) as error:
            raise ModelError(f"this bundle lacks a language model's metadata ({error}). {advice}") from None
        self.device, self.metadata, self._bundle = bundle.device, bundle.metadata, bundle

    def _open_step(self, batch: int) -> _BundleStep:
        """The function that generation calls, with an empty cache."""
        if batch != 1:
            raise ArgumentError(f"a bundle's cache holds one prompt, not {batch}. Give them one at a time.")
        self._bundle.reset()
        return _BundleStep(self._bundle)

    def _fits(self, step: Any) -> bool:
        return not step.was_cut_short  # by Ctrl-C or a fault, after which a bundle must be reset


def load_bundle(source: str | os.PathLike[str] | bytes, device: cb.Device | str | None = None) -> BundledModel:
    """A model that `LanguageModel.export` wrote. It holds shader code: load only those that you trust as programs."""
    return BundledModel(cb.deploy.load(source, device))
