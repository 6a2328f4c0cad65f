"""A model as `transformers` saves it: a folder of JSON and safetensors files."""

from __future__ import annotations

import dataclasses
import functools
import importlib
import json
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401 - it gives NumPy the bfloat16 that safetensors asks for
import numpy as np
import safetensors
from tokenizers import AddedToken

from cubepy.errors import MissingExtraError, ModelError, ModelNotFoundError, UnsupportedModelError
from cubepy.llm.architecture import from_config
from cubepy.llm.checkpoint import Checkpoint
from cubepy.llm.settings import Settings
from cubepy.llm.tokenizer import Tokenizer, joined_template, with_tokens
from cubepy.llm.weights import FLOATS, Stored

_TEMPLATES = ("chat_template.jinja", "additional_chat_templates/tool_use.jinja")
FILES = ["*.json", "tokenizer.model", *_TEMPLATES, "model.safetensors", "model-*.safetensors"]


def _text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ModelError(f"{path} is damaged: {error}") from None


def read_settings(path: Path) -> Settings:
    """Empty if there is no such file."""
    try:
        return Settings(json.loads(_text(path)) if path.exists() else {}, str(path))
    except json.JSONDecodeError as error:
        raise ModelError(f"{path} is damaged: {error}") from None


def _array(path: Path, name: str) -> Any:
    with safetensors.safe_open(path, "numpy") as file:  # each time, so that no pages of the file stay mapped
        return file.get_tensor(name)


def _weights_in(path: Path) -> dict[str, Stored]:
    if not path.exists():
        raise ModelNotFoundError(f"{path.parent} has no {path.name}. cubepy reads weights from safetensors and GGUF.")
    try:
        with safetensors.safe_open(path, "numpy") as file:
            parts = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118 - it is no dict
            found = {name: (tuple(part.get_shape()), part.get_dtype()) for name, part in parts.items()}
    except safetensors.SafetensorError as error:
        raise ModelError(f"{path} is truncated, damaged or not safetensors ({error})") from None
    for name, (_, kind) in found.items():
        if kind not in FLOATS:
            raise UnsupportedModelError(f"{path}: {name} has the format {kind}. cubepy reads F32, F16 and BF16 there.")
    return {name: Stored(*each, functools.partial(_array, path, name)) for name, each in found.items()}


def _weights(folder: Path) -> dict[str, Stored]:
    names = {"model.safetensors"}
    if not (folder / "model.safetensors").exists() and (index := folder / "model.safetensors.index.json").exists():
        names = set(map(str, read_settings(index).get("weight_map", dict).values()))
        if outside := [name for name in names if Path(name).name != name]:
            raise ModelError(f"{index} names the shard {outside[0]}, which is outside its folder")
    found = {key: each for name in sorted(names) for key, each in _weights_in(folder / name).items()}
    return {key: each for key, each in found.items() if not key.endswith("rotary_emb.inv_freq")}  # old files have it


def _template(folder: Path, settings: Settings) -> str | None:
    if any((folder / name).exists() for name in _TEMPLATES):
        return joined_template(*(_text(path) if (path := folder / name).exists() else None for name in _TEMPLATES))
    template: str | list[Any] | None = settings.get("chat_template", str | list, None)
    if isinstance(template, list):
        entries = (Settings(each, settings.source) for each in template)
        named = {each.get("name", str): each.get("template", str) for each in entries}
        return joined_template(named.get("default"), named.get("tool_use"))
    return template


def _added_tokens(settings: Settings) -> list[AddedToken]:
    """In the order of their numbers."""
    listed = settings.get("added_tokens_decoder", dict, {})
    entries = [Settings(listed[key], settings.source) for key in sorted(listed, key=lambda key: (len(key), key))]
    flags = ("single_word", "lstrip", "rstrip", "normalized", "special")
    return [
        AddedToken(each.get("content", str), **{key: each.get(key, bool) for key in flags if key in each.values})
        for each in entries
    ]


def _converted(path: Path) -> tuple[str, dict[str, Any]]:
    """SentencePiece's file as the text of a `tokenizer.json`, and its special tokens."""
    try:
        *_, transformers = map(importlib.import_module, ("sentencepiece", "google.protobuf", "transformers"))
    except ImportError as error:
        raise MissingExtraError(
            f"{path.parent} has a {path.name} and no tokenizer.json, so `transformers` must convert it ({error}). "
            "Run: pip install transformers sentencepiece protobuf"
        ) from None
    try:
        theirs = transformers.AutoTokenizer.from_pretrained(path.parent, trust_remote_code=False)
        return theirs.backend_tokenizer.to_str(), theirs.special_tokens_map
    except Exception as error:  # it raises whatever its parsers do
        raise ModelError(f"`transformers` cannot convert {path}: {error}") from None


def _tokenizer(folder: Path, config: Settings) -> Tokenizer | None:
    if (path := folder / "tokenizer.json").exists():
        definition, usual = _text(path), dict[str, Any]()
    elif (path := folder / "tokenizer.model").exists():
        definition, usual = _converted(path)
    else:
        return None
    settings = read_settings(folder / "tokenizer_config.json")
    named = {**usual, **settings.values, **read_settings(folder / "special_tokens_map.json").values}
    texts = {key: each.get("content") if isinstance(each, dict) else each for key, each in named.items()}
    special = {key: text for key, text in texts.items() if key.endswith("_token") and isinstance(text, str)}
    stop = []
    for each in (read_settings(folder / "generation_config.json"), config):
        ends = each.get("eos_token_id", int | list, [])
        stop += [end for end in (ends if isinstance(ends, list) else [ends]) if isinstance(end, int)]
    template, added = _template(folder, settings), _added_tokens(settings)
    try:
        return Tokenizer(with_tokens(definition, added), template, special, stop)
    except ModelError as error:
        raise ModelError(f"{path}: {error}") from None


def read_folder(folder: Path) -> Checkpoint:
    if (folder / "adapter_config.json").exists():
        raise UnsupportedModelError(
            f"{folder} holds an adapter, which cubepy.llm does not apply. Merge it with PEFT's merge_and_unload(), "
            "and save the result in another folder."
        )
    if not (folder / "config.json").exists():
        raise ModelNotFoundError(f"{folder} has no config.json. For a GGUF file, give the path of the file itself.")
    config = read_settings(folder / "config.json")
    architecture, weights = from_config(config), _weights(folder)
    table, head = weights.get("model.embed_tokens.weight"), weights.get("lm_head.weight")
    if architecture.is_tied and head is not None:  # some files hold a tied table twice, or under its other name
        if table is None or np.array_equal(table.read(), head.read()):
            weights["model.embed_tokens.weight"] = weights.pop("lm_head.weight")
        else:
            architecture = dataclasses.replace(architecture, is_tied=False)
    return Checkpoint(architecture, weights, _tokenizer(folder, config))
