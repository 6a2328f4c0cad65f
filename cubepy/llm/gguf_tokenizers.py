"""Builds the `tokenizers` pipeline that a GGUF file's vocabulary stands for."""

from __future__ import annotations

from typing import Any

import tokenizers
from gguf import TokenType
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers, processors

from cubepy.errors import ModelError, UnsupportedModelError
from cubepy.llm.settings import Settings
from cubepy.llm.tokenizer import Tokenizer, joined_template

_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"  # SentencePiece's
_CONTRACTIONS, _LEAD, _BLANKS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LLAMA3 = rf"{_CONTRACTIONS}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_BLANKS}"
_QWEN2 = _LLAMA3.replace("{1,3}", "")
_TEKKEN = rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_BLANKS}"
# A file only names how its text is cut into words. None is GPT-2's way.
_WORDS = {
    **dict.fromkeys(("gpt-2", "smollm")),
    **dict.fromkeys(("llama-bpe", "llama3", "llama-v3"), _LLAMA3),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), _QWEN2),
    "tekken": _TEKKEN,
}
# A file names one end token, where the original may have had several.
_ENDS = ("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>")


def _listed(metadata: Settings, key: str, kind: type, count: int | None = None) -> list[Any]:
    items: list[Any] = metadata.get(f"tokenizer.ggml.{key}", list)
    if not set(map(type, items)) <= {kind} or count not in (None, len(items)):
        raise ModelError(f"{metadata.source} is damaged: `tokenizer.ggml.{key}` does not fit its vocabulary")
    return items


def _byte_level(metadata: Settings, vocabulary: dict[str, int]) -> tuple[Any, bool]:
    """The tokenizer, and whether its texts start with the beginning token unless the file says."""
    if (name := metadata.get("tokenizer.ggml.pre", str, None)) not in _WORDS:
        raise UnsupportedModelError(
            f"{metadata.source} has the pre-tokenizer {name!r}. cubepy.llm has {', '.join(_WORDS)}."
        )
    words = _WORDS[name]
    merges = [merge.partition(" ")[::2] for merge in _listed(metadata, "merges", str)]
    tokenizer = tokenizers.Tokenizer(models.BPE(vocabulary, merges, ignore_merges=words in (_LLAMA3, _TEKKEN)))
    steps: list[Any] = [pre_tokenizers.Digits(individual_digits=True)] if name == "smollm" else []
    steps += [pre_tokenizers.Split(Regex(words), "isolated")] if words else []
    steps.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not words))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Sequence(steps), decoders.ByteLevel()
    if words == _QWEN2:
        tokenizer.normalizer = normalizers.NFC()
    return tokenizer, words in (_LLAMA3, _TEKKEN)


def _sentence_piece(metadata: Settings, vocabulary: dict[str, int], tokens: list[str]) -> tuple[Any, bool]:
    """SentencePiece joins the neighbours that make the token of the highest score, which is BPE in that order."""
    scores = _listed(metadata, "scores", float, len(tokens))
    by_score = sorted(vocabulary, key=lambda token: -scores[vocabulary[token]])
    cuts = ((token[:n], token[n:]) for token in by_score for n in range(len(token) - 1, 0, -1))
    merges = [(left, right) for left, right in cuts if left in vocabulary and right in vocabulary]
    unknown = "<unk>" if "<unk>" in vocabulary else None
    tokenizer = tokenizers.Tokenizer(models.BPE(vocabulary, merges, unk_token=unknown, byte_fallback=True))
    spaces = int(metadata.get("tokenizer.ggml.add_space_prefix", bool, True))
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend(_SPACE * spaces), normalizers.Replace(" ", _SPACE)]
    )
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", spaces, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer, True


def _pipeline(metadata: Settings, kind: str, tokens: list[str]) -> tuple[Any, bool]:
    vocabulary = {token: number for number, token in enumerate(tokens)}
    try:
        return _byte_level(metadata, vocabulary) if kind == "gpt2" else _sentence_piece(metadata, vocabulary, tokens)
    except ModelError:
        raise
    except Exception as error:  # the only class that `tokenizers` raises
        raise ModelError(f"{metadata.source} has a damaged vocabulary: {error}") from None


def tokenizer_of(metadata: Settings) -> Tokenizer | None:
    if (kind := metadata.get("tokenizer.ggml.model", str, "none")) in ("none", "no_vocab"):
        return None
    if kind not in ("gpt2", "llama"):
        raise UnsupportedModelError(f"{metadata.source} has the tokenizer {kind!r}. cubepy.llm has gpt2 and llama.")
    tokens = _listed(metadata, "tokens", str)
    types = dict(zip(tokens, _listed(metadata, "token_type", int, len(tokens)), strict=True))
    tokenizer, usually_begins = _pipeline(metadata, kind, tokens)
    added = {TokenType.UNKNOWN: True, TokenType.CONTROL: True, TokenType.USER_DEFINED: False}
    tokenizer.add_tokens(
        [AddedToken(token, special=added[each], normalized=False) for token, each in types.items() if each in added]
    )

    defaults = {"bos": 1, "eos": 2} if kind == "llama" else {}
    names = {"bos": "bos", "eos": "eos", "eot": "eot", "eom": "eom", "unknown": "unk", "padding": "pad"}
    numbers = {key: metadata.get(f"tokenizer.ggml.{key}_token_id", int, defaults.get(key, -1)) for key in names}
    special = {f"{names[key]}_token": tokens[n] for key, n in numbers.items() if 0 <= n < len(tokens)}
    if "bos_token" in special and metadata.get("tokenizer.ggml.add_bos_token", bool, usually_begins):
        first = {"id": "first", "ids": [numbers["bos"]], "tokens": [special["bos_token"]]}
        tokenizer.post_processor = processors.TemplateProcessing("first $A", special_tokens=[first])
    ends = [special.get(f"{key}_token") for key in ("eos", "eot", "eom")]
    ends += [token for token in _ENDS if types.get(token) == TokenType.CONTROL]
    template = joined_template(
        *(metadata.get(f"tokenizer.chat_template{name}", str, None) for name in ("", ".tool_use"))
    )
    return Tokenizer(tokenizer.to_str(), template, special, [tokenizer.token_to_id(end) for end in ends if end])
