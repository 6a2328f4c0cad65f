"""A model as llama.cpp keeps it, brought to Hugging Face's names and layout."""

from __future__ import annotations

import dataclasses
import functools
from pathlib import Path
from typing import Any

import numpy as np

from cubepy.errors import ModelError, UnsupportedModelError
from cubepy.llm.architecture import Architecture, from_config
from cubepy.llm.checkpoint import Checkpoint
from cubepy.llm.gguf_files import read_file
from cubepy.llm.gguf_tokenizers import tokenizer_of
from cubepy.llm.settings import Settings
from cubepy.llm.weights import Stored

FAMILIES = ("llama", "qwen2", "qwen3")  # Mistral's files say llama
NAMES = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "blk": "model.layers",
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "attn_output": "self_attn.o_proj",
    **{f"attn_{each}": f"self_attn.{each}_proj" for each in "qkv"},
    **{f"attn_{each}_norm": f"self_attn.{each}_norm" for each in "qk"},
    **{f"ffn_{each}": f"mlp.{each}_proj" for each in ("gate", "up", "down")},
}
# Hugging Face's keys for those that follow "rope.scaling.".
_SCALING_KEYS = {
    "type": "rope_type",
    "factor": "factor",
    "original_context_length": "original_max_position_embeddings",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
    "finetuned": "finetuned",
}


def _scaling(metadata: Settings, family: str) -> dict[str, Any]:
    start = f"{family}.rope.scaling."
    given = {key.removeprefix(start): value for key, value in metadata.values.items() if key.startswith(start)}
    if unknown := [key for key in given if key not in _SCALING_KEYS]:
        raise UnsupportedModelError(f"{metadata.source} sets `{start}{unknown[0]}`, which cubepy does not support")
    if given.get("type") == "none":
        return {}
    factor = given.get("factor") or metadata.values.get(f"{family}.rope.scale_linear") or 1  # 0 stands for no scaling
    return {"rope_type": "linear", **{_SCALING_KEYS[key]: value for key, value in given.items()}, "factor": factor}


def _architecture(metadata: Settings, stored: dict[str, Stored]) -> Architecture:
    if (family := metadata.get("general.architecture", str)) not in FAMILIES:
        raise UnsupportedModelError(
            f"{metadata.source} has the architecture {family!r}. In GGUF, cubepy.llm runs {', '.join(FAMILIES)}."
        )
    if metadata.values.get(f"{family}.expert_count"):
        raise UnsupportedModelError(f"{metadata.source} is a mixture of experts, which cubepy.llm does not run")
    if "token_embd.weight" not in stored:
        raise ModelError(f"{metadata.source} lacks the weight token_embd.weight")

    def count(key: str, *default: Any) -> Any:
        return metadata.count(f"{family}.{key}", *default)

    width, heads = count("embedding_length"), count("attention.head_count")
    head_dim = count("attention.key_length", width // heads)
    for key in ("attention.value_length", "rope.dimension_count"):
        if count(key, head_dim) != head_dim:
            raise UnsupportedModelError(f"{metadata.source}: `{family}.{key}` differs from the {head_dim} of its keys")
    config = {
        "model_type": "mistral" if family == "llama" else family,
        "vocab_size": stored["token_embd.weight"].shape[0],
        "hidden_size": width,
        "intermediate_size": count("feed_forward_length"),
        "num_hidden_layers": count("block_count"),
        "num_attention_heads": heads,
        "num_key_value_heads": count("attention.head_count_kv", heads),
        "head_dim": head_dim,
        "max_position_embeddings": count("context_length"),
        "rms_norm_eps": metadata.positive(f"{family}.attention.layer_norm_rms_epsilon"),
        "rope_theta": metadata.positive(f"{family}.rope.freq_base", 10000.0),
        "rope_scaling": _scaling(metadata, family),
        "sliding_window": metadata.values.get(f"{family}.attention.sliding_window") or None,
        "tie_word_embeddings": "output.weight" not in stored,
    }
    return dataclasses.replace(
        from_config(Settings(config, metadata.source)),
        has_qkv_bias="blk.0.attn_q.bias" in stored,
        has_output_bias="blk.0.attn_output.bias" in stored,
        has_mlp_bias="blk.0.ffn_up.bias" in stored,
    )


def _with_divided_frequencies(architecture: Architecture, divisors: Stored, path: Path) -> Architecture:
    """Llama 3's scaling is stored as a tensor."""
    rotary = architecture.rotary
    if divisors.shape != (len(rotary.frequencies),) or not ((values := divisors.floats()) > 0).all():
        raise ModelError(f"{path} is damaged: rope_freqs.weight should be {len(rotary.frequencies)} positive numbers")
    frequencies = tuple(np.divide(rotary.frequencies, values).tolist())
    return dataclasses.replace(architecture, rotary=dataclasses.replace(rotary, frequencies=frequencies))


def _halves_apart(stored: Stored, head_dim: int) -> Any:
    """llama.cpp reorders a Llama's queries and keys, so that the features which turn together are neighbours."""
    rows = stored.read()
    return rows.reshape(len(rows) // head_dim, head_dim // 2, 2, -1).swapaxes(1, 2).reshape(rows.shape)


def read_gguf(path: Path) -> Checkpoint:
    metadata, stored = read_file(path)
    architecture, weights = _architecture(metadata, stored), {}
    if divisors := stored.pop("rope_freqs.weight", None):
        architecture = _with_divided_frequencies(architecture, divisors, path)
    for name, each in stored.items():
        parts = name.split(".")
        if metadata.values["general.architecture"] == "llama" and {"attn_q", "attn_k"}.intersection(parts):
            each = each._replace(read=functools.partial(_halves_apart, each, architecture.head_dim))
        weights[".".join(NAMES.get(part, part) for part in parts)] = each
    return Checkpoint(architecture, weights, tokenizer_of(metadata))
