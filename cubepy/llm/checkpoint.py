"""What a reader of model files gives."""

from __future__ import annotations

from typing import NamedTuple

from cubepy.llm.architecture import Architecture
from cubepy.llm.tokenizer import Tokenizer
from cubepy.llm.weights import Stored


class Checkpoint(NamedTuple):
    architecture: Architecture
    weights: dict[str, Stored]  # by Hugging Face's names, and in its layout
    tokenizer: Tokenizer | None
