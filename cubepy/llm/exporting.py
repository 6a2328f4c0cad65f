"""A language model as a bundle: its step, its cache, and its tokenizer as metadata."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping

import cubepy as cb
from cubepy.deploy import ExportReport
from cubepy.errors import ArgumentError
from cubepy.llm.decoder import Decoder
from cubepy.llm.step import DecoderStep
from cubepy.llm.tokenizer import Tokenizer

_CHUNK = 128  # tokens of a prompt in one run. A phone holds their activations, and cannot stop before it ends.
_OWN_KEYS = ("context", "tokenizer", "chat_template", "special_tokens", "stop_tokens")


def _metadata(tokenizer: Tokenizer | None, context: int) -> dict[str, str]:
    if tokenizer is None:
        return {"context": str(context)}
    return {
        "context": str(context),
        "tokenizer": json.dumps(json.loads(tokenizer.definition), ensure_ascii=False, separators=(",", ":")),
        **({} if tokenizer.template is None else {"chat_template": tokenizer.template}),
        "special_tokens": json.dumps(tokenizer.special_tokens),
        "stop_tokens": " ".join(map(str, tokenizer.stop)),
    }


def export(
    decoder: Decoder,
    tokenizer: Tokenizer | None,
    context: int,
    width: str | None,
    path: str | os.PathLike[str],
    profile: str,
    metadata: Mapping[str, str],
) -> ExportReport:
    """Both entries are `DecoderStep.advance` for one row. `step` takes one token, and has a plan made for that."""
    if taken := [key for key in _OWN_KEYS if key in metadata]:
        raise ArgumentError(f"a language model's bundle has its own metadata[{taken[0]!r}]. Use another key.")
    step = DecoderStep(decoder, 1, context, _CHUNK)

    def advance(tokens: cb.Tensor, start: cb.Tensor, sampling: cb.Tensor) -> dict[str, cb.Tensor]:
        count = cb.full((1,), tokens.shape[1], cb.i32, device=tokens.device)
        return {"token": step.advance(tokens, start, count, sampling)}

    def example(length: int) -> tuple[cb.Tensor, ...]:
        tokens, start, _, sampling = step.examples(length)
        sampling[0] = 0, 0, 1, 0, 1, 0  # greedy, so that no rounding tips the report's comparison
        return tuple(cb.tensor(each, device=decoder.device) for each in (tokens, start, sampling))

    is_widened = width == "f16" and decoder.device.kind == "cpu"  # which holds all floats as f32
    return cb.deploy.export(
        {"prompt": advance, "step": advance},
        {"prompt": example(min(2, context)), "step": example(1)},
        path,
        profile=profile,
        widths={"*": "f16"} if is_widened else None,
        dynamic_shapes={"prompt": step.dynamic_shapes},
        metadata={**_metadata(tokenizer, context), **metadata},
    )
