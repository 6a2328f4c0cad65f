"""One step of generation on the device: tokens and sampling settings go in, and the next token comes out."""

from __future__ import annotations

import copy
from typing import Any

import numpy as np

import cubepy as cb
from cubepy import Array, i32, nn
from cubepy.errors import ArgumentError
from cubepy.llm.decoder import Decoder
from cubepy.llm.sampling import ALL, SETTINGS, ranked_for, sample

CHUNK = 512  # tokens of a prompt in one call, in all rows. Memory is planned for so many.


@cb.kernel
def note_tokens(
    history: Array[i32], seen: Array[i32], tokens: Array[i32], start: Array[i32], count: Array[i32]
) -> None:
    """Adds the tokens to each row's history, and marks in the vocabulary all that the row now holds."""
    row, place = cb.index()
    new = place - start[row]
    if new < min(count[row], tokens.shape[1]):
        token = history[row, place] if new < 0 else tokens[row, new]
        history[row, place] = token
        if 0 <= token < seen.shape[1]:  # the embedding reports any other
            cb.atomic_store(seen, (row, token), 1)


class DecoderStep:
    """The host says where tokens go, so that it can rewind the cache without a call."""

    def __init__(self, decoder: Decoder, batch: int, context: int, chunk: int = CHUNK) -> None:
        self.decoder, self.chunk = decoder, min(context, max(chunk // batch, 16))
        self._dtype, self._proved_at = decoder._cache_dtype(), nn.revision(decoder)
        self.caches = decoder._caches(batch, context, self._dtype, ragged=True)
        self.history = cb.zeros((batch, context), cb.i32, device=decoder.device)
        self.dynamic_shapes = {"tokens": {1: cb.Dim("length", max=self.chunk)}}
        self.prefill, self.decode = cb.jit(self.advance, dynamic_shapes=self.dynamic_shapes), cb.jit(self.follow)

    @property
    def is_queued(self) -> bool:
        return self.history.device.kind != "cpu"

    def suits_decoder(self, revision: object) -> bool:
        """Whether its cache is still right for the weights and layers, which may have been trained or replaced."""
        return revision == self._proved_at or self._dtype is self.decoder._cache_dtype()

    def advance(
        self, tokens: cb.Tensor, start: cb.Tensor, count: cb.Tensor, sampling: cb.Tensor, ranked: int = ALL
    ) -> cb.Tensor:
        """Put each row of `tokens` in the cache from `start` on, and draw the token that follows its first `count`."""
        if self.decoder._hooks:
            raise ArgumentError(
                "generating does not call the model itself, and so would miss its forward hook. "
                "Register the hook on `model.lm_head`, or remove it."
            )
        caches = [copy.copy(cache) for cache in self.caches]
        for cache in caches:
            cache.position = start.copy()  # which nothing reads afterwards, so no kernel advances it
        with cb.no_grad():
            last = cb.gather(self.decoder.model(tokens, caches), count[:, None, None] - 1, axis=1)[:, 0]
            logits = self.decoder._logits(last, caches)
            seen = cb.zeros(logits.shape, cb.i32, device=tokens.device)
            note_tokens.forall(*self.history.shape)(self.history, seen, tokens, start, count)
            return sample(logits, seen > 0, sampling, ranked)

    def follow(self, tokens: cb.Tensor, start: cb.Tensor, sampling: cb.Tensor, ranked: int = ALL) -> cb.Tensor:
        """`advance` for one token of each row, which may be what it drew. After `NOT_FINITE`, any token will do."""
        return self.advance(cb.maximum(tokens, 0)[:, None], start, cb.ones_like(start), sampling, ranked)

    def examples(self, length: int) -> tuple[Any, ...]:
        """Arguments for `advance`."""
        batch = self.history.shape[0]
        tokens, start = np.zeros((batch, length), np.int32), np.zeros(batch, np.int32)
        return tokens, start, start + length, np.ones((batch, SETTINGS), np.float32)

    def __call__(self, tokens: Any, start: Any, count: Any, sampling: Any) -> Any:
        ranked = ranked_for(*sampling[0, :3].tolist())
        with self.history.device:
            if tokens.ndim == 1:
                return self.decode(tokens, start, sampling, ranked)
            return self.prefill(tokens, start, count, sampling, ranked)
