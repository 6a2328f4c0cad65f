"""Rotary position embeddings, with the scalings that stretch them over a longer context."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

import cubepy as cb
from cubepy.errors import UnsupportedModelError
from cubepy.llm.settings import Settings

_OPTIONS = {"rope_type", "type", "rope_theta", "factor", "original_max_position_embeddings", "partial_rotary_factor"}
_OPTIONS |= {"low_freq_factor", "high_freq_factor", "long_factor", "short_factor", "finetuned"}
_OPTIONS |= {"attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"}


@dataclass(frozen=True)
class Rotary:
    """Features `i` and `i + head_dim / 2` turn by `position * frequencies[i]`, and grow by `magnitude`."""

    frequencies: tuple[float, ...]  # not a buffer, which `Module.to` would round
    magnitude: float = 1.0
    dynamic: tuple[float, int] | None = None  # NTK scaling's factor, and the length at which it sets in

    def turns(self, positions: cb.Tensor) -> tuple[cb.Tensor, cb.Tensor]:
        """What `rotate` takes, for positions of shape `(batch, length)`."""
        frequencies = cb.tensor(self.frequencies, device=positions.device)
        if self.dynamic is not None:
            (factor, trained), pairs = self.dynamic, len(self.frequencies)
            growth = cb.maximum(factor * (positions.max() + 1).astype(cb.f32) / trained - (factor - 1), 1)
            frequencies = frequencies * growth ** (cb.arange(pairs, device=positions.device) / -max(pairs - 1, 1))
        angles = positions.astype(cb.f32)[:, :, None, None, None] * frequencies
        signs = cb.tensor([[-self.magnitude], [self.magnitude]], device=positions.device)
        return cb.cos(angles) * self.magnitude, cb.sin(angles) * signs


def rotate(x: cb.Tensor, turns: tuple[cb.Tensor, cb.Tensor]) -> cb.Tensor:
    """For `x` of shape `(batch, length, heads, head_dim)`."""
    (cosine, sine), halves = turns, x.reshape(*x.shape[:3], 2, x.shape[3] // 2)
    return (halves * cosine + cb.flip(halves, axis=3) * sine).reshape(x.shape)


def _llama3(frequencies: Any, scaling: Settings, trained: int) -> Rotary:
    """Features that turn only a few times over the trained length are slowed, and quick ones are left alone."""
    turns = frequencies * trained / (2 * math.pi)
    kept = np.interp(turns, [scaling.positive("low_freq_factor"), scaling.positive("high_freq_factor")], [0, 1])
    return Rotary(tuple((frequencies * (kept + (1 - kept) / scaling.positive("factor"))).tolist()))


def _yarn(frequencies: Any, scaling: Settings, base: float, trained: int, longest: int) -> Rotary:
    """As in Peng et al., "YaRN", with the ramp along the pairs' numbers, which is how models were tuned."""
    factor, pairs = scaling.positive("factor", longest / trained), len(frequencies)

    def pair_with(turns: float) -> float:
        return pairs * math.log(trained / (2 * math.pi * turns), base)

    def warmth(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    first, last = pair_with(scaling.positive("beta_fast", 32)), pair_with(scaling.positive("beta_slow", 1))
    if scaling.get("truncate", bool, True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    slowed = np.clip((np.arange(pairs) - first) / (last - first or 1e-3), 0, 1)
    above, below = (scaling.get(key, int | float, 0) for key in ("mscale", "mscale_all_dim"))
    magnitude = scaling.positive("attention_factor", warmth(above) / warmth(below) if above and below else warmth(1))
    return Rotary(tuple((frequencies * (1 - slowed + slowed / factor)).tolist()), float(magnitude))


def scaled_rotary(head_dim: int, base: float, longest: int, scaling: Settings) -> Rotary:
    """`scaling` has the keys of Hugging Face's `rope_scaling`."""
    if unknown := sorted(scaling.values.keys() - _OPTIONS):
        raise UnsupportedModelError(f"{scaling.source} has the rotary option `{unknown[0]}`, which cubepy lacks")
    frequencies = float(base) ** (-np.arange(0, head_dim, 2) / head_dim)
    trained = scaling.count("original_max_position_embeddings", longest)
    match kind := scaling.get("rope_type", str, scaling.get("type", str, "default")):
        case "default":
            return Rotary(tuple(frequencies.tolist()))
        case "linear":
            return Rotary(tuple((frequencies / scaling.positive("factor")).tolist()))
        case "dynamic":
            return Rotary(tuple(frequencies.tolist()), dynamic=(scaling.positive("factor"), longest))
        case "llama3":
            return _llama3(frequencies, scaling, trained)
        case "yarn":
            return _yarn(frequencies, scaling, base, trained, longest)
    raise UnsupportedModelError(
        f"{scaling.source} has the rotary scaling {kind!r}. cubepy has linear, dynamic, llama3 and yarn."
    )
