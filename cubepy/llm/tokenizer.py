"""From text or messages to tokens, and back in whole characters."""

from __future__ import annotations

import datetime
import functools
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import jinja2
import tokenizers
from jinja2.sandbox import ImmutableSandboxedEnvironment

from cubepy.errors import ArgumentError, ModelError, TemplateError

Messages = Sequence[Mapping[str, Any]]

_CUT = "END_OF_THE_FINAL_MESSAGE"


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


@functools.lru_cache(maxsize=8)
def _compiled(template: str) -> jinja2.Template:
    """With what Hugging Face's templates expect. A template comes with a download, so it gets no access to Python."""
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False, **options})
    environment.globals.update(
        raise_exception=_refuse, strftime_now=lambda form: datetime.datetime.now().strftime(form)
    )
    # A `generation` block only marks the replies for training.
    return environment.from_string(re.sub(r"(\{%[-+]?\s*(?:end)?)generation(\s*[-+]?%\})", r"\1with\2", template))


def _is_message(value: object) -> bool:
    return isinstance(value, Mapping) and "role" in value and ("content" in value or "tool_calls" in value)


def _parsed(definition: str) -> Any:
    try:
        return tokenizers.Tokenizer.from_str(definition)
    except Exception as error:  # the only class that it raises
        raise ModelError(f"the tokenizer is damaged: {error}") from None


def with_tokens(definition: str, added: Sequence[tokenizers.AddedToken]) -> str:
    """The definition with those of the `added` tokens that it lacks, which `transformers` adds as it loads."""
    if not added:
        return definition
    tokenizer = _parsed(definition)
    known = {each.content for each in tokenizer.get_added_tokens_decoder().values()}
    if not (missing := [each for each in added if each.content not in known]):
        return definition
    tokenizer.add_tokens(missing)
    return str(tokenizer.to_str())


def joined_template(default: str | None, tool_use: str | None) -> str | None:
    """Some models have a second template for calls with `tools`. As one, both reach a bundle and its players."""
    if default is None or tool_use is None:
        return tool_use if default is None else default
    # Jinja drops a template's last newline, and the blanks on both sides of a block.
    first, second = (re.sub(r"\r?\n\Z", "", each) + "{{ '' }}" for each in (tool_use, default))
    return f"{{% if tools is not none %}}\n{first}{{% else %}}\n{second}{{% endif %}}"


class Tokenizer:
    """`definition` is the text of a `tokenizer.json`, and a reply ends at any of the `stop` tokens.

    `special_tokens` are the template's variables, such as `bos_token`.
    """

    def __init__(
        self,
        definition: str,
        template: str | None = None,
        special_tokens: Mapping[str, str] | None = None,
        stop: Sequence[int] = (),
    ) -> None:
        self._tokenizer = _parsed(definition)
        self._tokenizer.no_truncation()  # files often keep these from training
        self._tokenizer.no_padding()
        self.definition, self.template, self.special_tokens = definition, template, dict(special_tokens or {})
        end = self._tokenizer.token_to_id(self.special_tokens.get("eos_token", ""))
        self.stop = tuple(dict.fromkeys([*stop] if end is None else [*stop, end]))

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """The tokens of a text, after the token for its beginning if the model uses one."""
        if not isinstance(text, str) or re.search("[\ud800-\udfff]", text):
            raise ArgumentError(f"a tokenizer takes a string of whole Unicode characters, not {text!a:.60}")
        return list(self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids)

    def decode(self, tokens: Sequence[int]) -> str:
        """Their text, without the special tokens."""
        return str(self._tokenizer.decode(tokens))

    def render(self, messages: Messages, **options: Any) -> str:
        """The text of a conversation, up to where the reply starts. `options` are further variables of the template."""
        is_list = isinstance(messages, list | tuple) and len(messages) > 0
        if not is_list or not all(map(_is_message, messages)):
            raise ArgumentError(
                f'a prompt is a string, or a list of messages like {{"role": "user", "content": "Hello"}}, '
                f"not {messages!r:.80}"
            )
        if self.template is None:
            raise TemplateError("this model has no chat template. Pass a string, or set `model.tokenizer.template`.")
        variables = {"add_generation_prompt": True, "tools": None, "documents": None, **self.special_tokens, **options}
        if is_continued := options.get("continue_final_message"):
            if options.get("add_generation_prompt") or not isinstance(last := messages[-1].get("content"), str):
                raise ArgumentError(
                    "continue_final_message needs a last message of plain text, and no add_generation_prompt"
                )
            messages = [*messages[:-1], {**messages[-1], "content": f"{last}{_CUT} "}]
            variables["add_generation_prompt"] = False
        try:
            text = _compiled(self.template).render(variables, messages=messages)
        except Exception as error:  # a template is a program, and can fail as any does
            raise TemplateError(f"the chat template failed: {error}") from None
        if not is_continued:
            return text
        kept, cut, rest = text.rpartition(_CUT)
        if not cut:
            raise TemplateError("the chat template leaves out the last message, so it cannot be continued")
        return kept if rest.startswith(" ") else kept.rstrip()  # as the template trims a message

    def encode_chat(self, messages: Messages, **options: Any) -> list[int]:
        """The tokens of `render`'s text, in which the template has put any special ones."""
        return self.encode(self.render(messages, **options), add_special_tokens=False)


class TextStream:
    """The text that each token adds. It is decoded after the tokens before it, on which its leading space depends."""

    def __init__(self, tokenizer: Tokenizer, before: Sequence[int] = ()) -> None:
        self._decode, self._shown, self._waiting = tokenizer.decode, list(before), list[int]()

    def add(self, token: int) -> str:
        """Nothing, while the last character lacks some of its bytes."""
        self._waiting.append(token)
        text = self._new_text()
        if not text or text.endswith("\N{REPLACEMENT CHARACTER}"):
            return ""
        self._shown, self._waiting = self._waiting, []
        return text

    def finish(self) -> str:
        """What was held back. A character that was cut short is left out."""
        text = self._new_text().rstrip("\N{REPLACEMENT CHARACTER}") if self._waiting else ""
        self._waiting = []
        return text

    def _new_text(self) -> str:
        shown, whole = self._decode(self._shown), self._decode(self._shown + self._waiting)
        # Byte fallback spoils a whole run of bytes for one that is invalid, even those that were shown.
        return whole[len(shown) :] if whole.startswith(shown) else self._decode(self._waiting)
