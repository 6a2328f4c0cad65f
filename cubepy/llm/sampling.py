"""Choosing the next token, on the device. The settings are a tensor, so one plan serves them all."""

from __future__ import annotations

import math
import numbers
from dataclasses import dataclass

import cubepy as cb
from cubepy.errors import ArgumentError

NOT_FINITE = -1  # in place of a token
SETTINGS = 6  # in a row: the fields of `Sampling`, and a uniform random number
ALL, _FEW = 2**31, 64  # tokens


@dataclass(frozen=True)
class Sampling:
    """They apply as in `transformers`: the penalty, the temperature, top-k, top-p and then min-p."""

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0

    def __post_init__(self) -> None:
        limits = {"temperature": (0, 1e6), "top_p": (0, 1), "min_p": (0, 1), "repetition_penalty": (1e-6, 1e6)}
        for name, (low, high) in limits.items():
            if not isinstance(value := getattr(self, name), numbers.Real) or not low <= float(value) <= high:
                raise ArgumentError(f"{name} must be a number from {low:g} to {high:g}, not {value!r}")
        if not isinstance(self.top_k, numbers.Integral) or not 0 <= self.top_k < 2**31:
            raise ArgumentError(f"top_k must be a count of tokens, or 0 for all of them, not {self.top_k!r}")


def ranked_for(temperature: float, top_k: float, top_p: float) -> int:
    """How many tokens `sample` must rank. Each answer takes a plan."""
    if temperature == 0 or (top_k == 0 and top_p == 1):
        return 0
    return _FEW if 0 < top_k <= _FEW else ALL


def _least_kept(weights: cb.Tensor, top_k: cb.Tensor, top_p: cb.Tensor, ranked: int) -> cb.Tensor:
    """The weight of the least likely token that top-k and then top-p keep."""
    ordered = cb.top_k(weights, min(ranked, weights.shape[1])).values
    is_in_top = (cb.arange(ordered.shape[1], device=weights.device) < top_k) | (top_k == 0)
    totals = cb.cumulative_sum(ordered, axis=1)
    wanted = top_p * cb.where(is_in_top, totals, 0).max(axis=1, keepdims=True)
    return cb.where(is_in_top & ((totals - ordered < wanted) | (top_p >= 1)), ordered, 1).min(axis=1, keepdims=True)


def sample(logits: cb.Tensor, seen: cb.Tensor, settings: cb.Tensor, ranked: int = ALL) -> cb.Tensor:
    """A token for each row of `logits`. `seen` is true for those that the repetition penalty applies to.

    Top-k and top-p look at only the `ranked` likeliest tokens, since to find those is most of its work.
    """
    temperature, top_k, top_p, min_p, penalty, chance = (settings[:, n, None] for n in range(SETTINGS))
    logits = cb.where(seen, cb.where(logits > 0, logits / penalty, logits * penalty), logits)
    peak = logits.max(axis=1, keepdims=True)
    weights = cb.where(logits == peak, 1, cb.exp((logits - peak) / cb.maximum(temperature, 1e-30)))
    least = cb.maximum(min_p, _least_kept(weights, top_k, top_p, ranked)) if ranked else min_p
    weights = cb.where(weights >= least, weights, 0)
    totals = cb.cumulative_sum(weights, axis=1)
    # The last kept token that starts at or before the drawn point. Rounding in the totals cannot pick a dropped one.
    starts_before = (weights > 0) & (totals - weights <= chance * totals[:, -1:])
    drawn = cb.where(starts_before, cb.arange(logits.shape[1], device=logits.device), 0).max(axis=1)
    tokens = cb.where(temperature[:, 0] == 0, logits.argmax(axis=1), drawn)
    return cb.where(cb.abs(peak[:, 0]) < math.inf, tokens, NOT_FINITE)
