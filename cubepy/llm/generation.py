"""The loop that writes text, for a model in Python and for a bundle alike."""

from __future__ import annotations

import dataclasses
import itertools
import numbers
import threading
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, TypedDict, Unpack

import numpy as np

import cubepy as cb
from cubepy import nn
from cubepy.errors import ArgumentError, ContextFullError, CubeError, ModelError
from cubepy.llm.conversation import Conversation, Step
from cubepy.llm.sampling import NOT_FINITE, Sampling
from cubepy.llm.tokenizer import Messages, TextStream, Tokenizer

Prompt = str | Messages

_MAX_BURST = 16  # steps between two read-backs
_BURST_SECONDS = 0.025  # too brief to see in a stream, or to miss when it is run past a reply's end


class Options(TypedDict, total=False):
    max_tokens: int | None
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    repetition_penalty: float
    seed: int | None
    stop: Collection[int] | None


@dataclasses.dataclass
class Usage:
    """The tokens of the latest call, in all its rows. Those that were cached are among the prompt's."""

    prompt_tokens: int = 0
    cached_tokens: int = 0
    new_tokens: int = 0


class _Progress:
    """What generating changes. It is kept apart, since to assign to a module would have `cb.jit` plan again."""

    def __init__(self) -> None:
        self.lock, self.usage = threading.Lock(), Usage()
        self.conversation: Conversation | None = None
        self.revision: object = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _Progress, ()  # a copy of a model starts with no cache


def _require_count(name: str, value: object) -> None:
    if value is not None and not (isinstance(value, numbers.Integral) and int(value) >= 0):
        raise ArgumentError(f"{name} must be None or an integer of 0 or more, not {value!r}")


class TextGenerator:
    """A subclass supplies `_open_step`. `context` is the most tokens of a prompt and its reply together."""

    def __init__(self, tokenizer: Tokenizer | None, context: int) -> None:
        self.tokenizer, self.context, self._progress = tokenizer, context, _Progress()

    def _open_step(self, batch: int) -> Step:
        """With a cache for so many rows."""
        raise NotImplementedError

    def _revision(self) -> object:
        """Once it changes, what is in the cache is out of date."""
        return None

    def _fits(self, step: Step) -> bool:
        """Whether a step that was opened earlier can still be run."""
        return True

    def _still_suits(self, step: Step, revision: object) -> bool:
        """Whether its results are right too, after a change."""
        return True

    @property
    def usage(self) -> Usage:
        """The counts of tokens in the latest call: `prompt_tokens`, `cached_tokens` and `new_tokens`."""
        return self._progress.usage

    def generate(
        self, prompt: Prompt, *, template_options: Mapping[str, Any] | None = None, **options: Unpack[Options]
    ) -> Iterator[str]:
        """The reply to a list of messages, or what continues a string, in pieces of whole characters."""
        steps = self.generate_batch([prompt], template_options=template_options, **options)
        return (text for (text,) in steps if text)

    def generate_batch(
        self,
        prompts: Sequence[Prompt],
        *,
        template_options: Mapping[str, Any] | None = None,
        **options: Unpack[Options],
    ) -> Iterator[list[str]]:
        """`generate` for several prompts at once. Each item has a piece for each prompt, which may be empty."""
        if (tokenizer := self.tokenizer) is None:
            raise ModelError("this model came with no tokenizer.json or vocabulary. `generate_tokens` needs none.")
        if isinstance(prompts, str):
            raise ArgumentError("generate_batch takes a list of prompts. For one, call `generate`.")
        rows = [
            tokenizer.encode(each) if isinstance(each, str) else tokenizer.encode_chat(each, **template_options or {})
            for each in prompts
        ]
        is_continued = (template_options or {}).get("continue_final_message")
        before = [row if is_continued or isinstance(each, str) else [] for each, row in zip(prompts, rows, strict=True)]
        return _as_text(self.generate_tokens(rows, **options), [TextStream(tokenizer, row) for row in before])

    def generate_tokens(
        self, prompts: Sequence[Sequence[int]], **options: Unpack[Options]
    ) -> Iterator[list[int | None]]:
        """For lists of tokens. Each item has the next token of each, or None once that one has stopped."""
        if unknown := [name for name in options if name not in Options.__annotations__]:
            raise ArgumentError(f"there is no option {unknown[0]!r}. Choose from {', '.join(Options.__annotations__)}.")
        settings: dict[str, Any] = dict(options)
        max_tokens, seed, stop = (settings.pop(name, None) for name in ("max_tokens", "seed", "stop"))
        _require_count("max_tokens", max_tokens)
        _require_count("seed", seed)
        stop = (self.tokenizer.stop if self.tokenizer else ()) if stop is None else stop
        if not isinstance(stop, Collection) or not all(isinstance(token, numbers.Integral) for token in stop):
            raise ArgumentError(f"stop is a list of tokens, as integers, not {stop!r}")
        rows = [self._checked(prompt) for prompt in prompts]
        return self._run(rows, Sampling(**settings), max_tokens, seed, frozenset(stop))

    def _checked(self, prompt: Sequence[int]) -> list[int]:
        tokens = np.asarray(prompt)
        if tokens.shape == (0,):
            raise ArgumentError("a prompt is empty, and the model needs at least one token to continue")
        if tokens.ndim != 1 or tokens.dtype.kind not in "iu" or tokens.min() < 0 or tokens.max() >= 2**31:
            raise ArgumentError(f"generate_tokens takes a list of tokens for each prompt, not {prompt!r:.60}")
        if len(tokens) > self.context:
            raise ContextFullError(
                f"the prompt has {len(tokens)} tokens, and the context holds {self.context}. "
                "Shorten it, or load the model with a larger `context`."
            )
        return list(tokens.tolist())

    def _burst(self, rows: list[list[int]], settings: list[Any], usage: Usage | None) -> tuple[list[list[int]], bool]:
        """The tokens, and whether steps are queued. Only a call's first burst has its `usage`.

        To learn whether the model has changed takes milliseconds, so that is done while the device works. If it has,
        and the change matters, the burst is run again.
        """
        progress, batch = self._progress, len(rows)
        if (kept := progress.conversation) is None or kept.batch != batch or not self._fits(kept.step):
            kept = progress.conversation = None  # one cache is kept, and its memory may be needed
            kept = progress.conversation = Conversation(self._open_step(batch), batch)
        cached, earlier = sum(kept.reusable(rows)), progress.revision

        def look() -> None:
            progress.revision = earlier if usage is None else self._revision()

        try:
            steps = kept.next_tokens(rows, settings, look)
            if progress.revision != earlier and not self._still_suits(kept.step, progress.revision):
                kept = progress.conversation = None
            elif progress.revision != earlier and cached:
                kept.forget()
            else:
                if usage is not None:
                    usage.cached_tokens = cached
                return steps, kept.step.is_queued
        except BaseException as error:
            if isinstance(error, CubeError) or progress.revision != earlier:  # a fault would stay with the cache
                progress.conversation = None
            raise
        return self._burst(rows, settings, usage)

    def _run(
        self, rows: list[list[int]], sampling: Sampling, max_tokens: int | None, seed: int | None, stop: frozenset[int]
    ) -> Iterator[list[int | None]]:
        usage = self._progress.usage = Usage(sum(map(len, rows)))
        going, drawn = list(range(len(rows))), self._drawn(rows, sampling, max_tokens, seed, usage)
        while going and (tokens := next(drawn, None)):
            if any(tokens[n] == NOT_FINITE for n in going):
                raise ModelError("the model's logits are NaN or infinite, so its weights are damaged or have diverged")
            going = [n for n in going if tokens[n] not in stop]
            for n in going:
                rows[n].append(tokens[n])
            usage.new_tokens += len(going)
            if going:
                yield [token if n in going else None for n, token in enumerate(tokens)]

    def _drawn(
        self, rows: list[list[int]], sampling: Sampling, max_tokens: int | None, seed: int | None, usage: Usage
    ) -> Iterator[list[int]]:
        """The next token of each row. The caller appends those that it keeps.

        A GPU idles while its token is read and the next step is sent, so quick steps are sent in bursts.
        """
        number, burst, settings, further_settings = 0, 1, list[Any](), _settings(sampling, seed, len(rows))
        while number != max_tokens:
            if (room := self.context + 1 - max(map(len, rows))) < 1:
                raise ContextFullError(
                    f"the context of {self.context} tokens is full, after {number} new ones. "
                    "Set `max_tokens`, shorten the prompt, or load the model with a larger `context`."
                )
            while burst > (room if max_tokens is None else min(room, max_tokens - number)):
                burst //= 2  # each length is a kernel to compile
            settings += itertools.islice(further_settings, max(burst - len(settings), 0))
            with self._progress.lock:
                started = time.perf_counter()
                steps, is_queued = self._burst(rows, settings[:burst], None if number else usage)
            seconds, revision, used = time.perf_counter() - started, nn.revision(), 0
            # Once the caller writes anything, which may be a weight, the steps that ran ahead are out of date.
            while used < burst and (not used or nn.revision() == revision):
                yield steps[used]
                used += 1
            number, settings = number + used, settings[used:]
            if seconds > _BURST_SECONDS or used < burst:
                burst = max(used // 2, 1)
            else:
                while 2 * seconds < _BURST_SECONDS and 2 * burst <= _MAX_BURST and is_queued:
                    burst, seconds = 2 * burst, 2 * seconds


def _settings(sampling: Sampling, seed: int | None, batch: int) -> Iterator[Any]:
    """Those of each step, with its random numbers."""
    entropy = cb.randint(4, high=2**30, device="cpu").numpy() if seed is None else seed
    # A row's numbers depend only on the seed and its place, so the first row of a batch writes what it would alone.
    chances, fields = np.random.default_rng(entropy).spawn(batch), dataclasses.astuple(sampling)
    while True:
        yield np.array([[*fields, each.random(dtype=np.float32)] for each in chances], np.float32)


def _as_text(steps: Iterator[list[int | None]], streams: list[TextStream]) -> Iterator[list[str]]:
    for tokens in steps:
        yield [each.finish() if token is None else each.add(token) for each, token in zip(streams, tokens, strict=True)]
    if any(rest := [each.finish() for each in streams]):
        yield rest
