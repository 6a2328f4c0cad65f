"""The decoder that the families share, with Hugging Face's names for its weights. The residual stream is f32."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import cubepy as cb
from cubepy import nn
from cubepy.errors import ArgumentError, ShapeError
from cubepy.llm.architecture import ACTIVATIONS, Architecture
from cubepy.llm.projection import SAFE_IN_F16, Projection, largest_normed, largest_projected
from cubepy.llm.rotary import rotate
from cubepy.llm.weights import WeightLoader


class Positions(NamedTuple):
    """What attention needs to know of where its tokens are."""

    turns: tuple[cb.Tensor, cb.Tensor]
    window: cb.Tensor | None  # false for the keys that are too far back


def _is_plain(module: Any, kind: type[nn.Module]) -> bool:
    """No bound is known for a module of the user's, such as an adapter, or for what a hook gives."""
    # A layer with a packed or split weight is of a subclass.
    return isinstance(module, kind) and getattr(module.forward, "__func__", None) is kind.forward and not module._hooks


def _is_plain_norm(module: Any) -> bool:
    return _is_plain(module, nn.RMSNorm) and module.weight is not None


def _is_bounded(cache: nn.KeyValueCache | None) -> bool:
    """A cache is f16 only while the weights bound the activations: see `Decoder._cache_dtype`."""
    return cache is not None and cache.keys.dtype is cb.f16


def _applied(module: nn.Module, x: cb.Tensor, is_bounded: bool) -> Any:
    """`module(x)`, which is told if `x` is known to fit f16."""
    is_told = is_bounded and (_is_plain(module, Projection) or _is_plain(module, FeedForward))
    return module(x, is_bounded) if is_told else module(x)


def _rounded(x: cb.Tensor, is_bounded: bool, *projections: Any) -> cb.Tensor:
    """Once, if each of the projections would round it to f16."""
    all_round = is_bounded and all(_is_plain(each, Projection) and each.weight.dtype is cb.f16 for each in projections)
    return x.astype(cb.f16) if all_round and not x.requires_grad else x


class Attention(nn.Module):
    def __init__(self, sizes: Architecture, weights: WeightLoader, name: str) -> None:
        width, self.head_dim = sizes.hidden_size, sizes.head_dim
        queries, keys = sizes.num_heads * sizes.head_dim, sizes.num_key_value_heads * sizes.head_dim
        self.q_proj = weights.projection(f"{name}.q_proj", width, queries, sizes.has_qkv_bias)
        self.k_proj = weights.projection(f"{name}.k_proj", width, keys, sizes.has_qkv_bias)
        self.v_proj = weights.projection(f"{name}.v_proj", width, keys, sizes.has_qkv_bias)
        self.o_proj = weights.projection(f"{name}.o_proj", queries, width, sizes.has_output_bias)
        self.q_norm, self.k_norm = (
            weights.norm(f"{name}.{each}_norm", sizes.head_dim, sizes.eps) if sizes.has_head_norms else None
            for each in "qk"
        )

    def forward(self, x: cb.Tensor, positions: Positions, cache: nn.KeyValueCache | None) -> Any:
        is_bounded = _is_bounded(cache)
        x = _rounded(x, is_bounded, self.q_proj, self.k_proj, self.v_proj)
        query, key, value = (
            (y := _applied(projection, x, is_bounded)).reshape(*x.shape[:2], y.shape[2] // self.head_dim, self.head_dim)
            for projection in (self.q_proj, self.k_proj, self.v_proj)
        )
        if self.q_norm is not None and self.k_norm is not None:
            query, key = self.q_norm(query), self.k_norm(key)
        query, key = rotate(query, positions.turns), rotate(key, positions.turns)
        dtype = cb.f32 if cache is None else cache.keys.dtype
        query, key, value = (cb.swapaxes(each.astype(dtype), 1, 2) for each in (query, key, value))
        mask = positions.window
        if cache is not None:
            key, value, visible = cache.append(key, value)
            mask = visible if mask is None else visible & mask
        heads = nn.functional.scaled_dot_product_attention(
            query, key, value, mask, is_causal=cache is None, enable_gqa=True
        )
        return _applied(self.o_proj, cb.rearrange(heads, "b h l d -> b l (h d)"), is_bounded)


class FeedForward(nn.Module):
    """`down(activation(gate(x)) * up(x))`."""

    def __init__(self, sizes: Architecture, weights: WeightLoader, name: str) -> None:
        width, inner, self.activation = sizes.hidden_size, sizes.intermediate_size, sizes.activation
        self.gate_proj = weights.projection(f"{name}.gate_proj", width, inner, sizes.has_mlp_bias)
        self.up_proj = weights.projection(f"{name}.up_proj", width, inner, sizes.has_mlp_bias)
        self.down_proj = weights.projection(f"{name}.down_proj", inner, width, sizes.has_mlp_bias)

    def forward(self, x: cb.Tensor, is_bounded: bool = False) -> Any:
        x = _rounded(x, is_bounded, self.gate_proj, self.up_proj)
        gate = ACTIVATIONS[self.activation](_applied(self.gate_proj, x, is_bounded))
        return self.down_proj(gate * _applied(self.up_proj, x, is_bounded))


class Layer(nn.Module):
    def __init__(self, sizes: Architecture, weights: WeightLoader, name: str) -> None:
        self.input_layernorm = weights.norm(f"{name}.input_layernorm", sizes.hidden_size, sizes.eps)
        self.self_attn = Attention(sizes, weights, f"{name}.self_attn")
        self.post_attention_layernorm = weights.norm(f"{name}.post_attention_layernorm", sizes.hidden_size, sizes.eps)
        self.mlp = FeedForward(sizes, weights, f"{name}.mlp")

    def forward(self, x: cb.Tensor, positions: Positions, cache: nn.KeyValueCache | None) -> Any:
        x = x + self.self_attn(self.input_layernorm(x), positions, cache)
        return x + _applied(self.mlp, self.post_attention_layernorm(x), _is_bounded(cache))

    def has_bound(self) -> bool:
        """Whether `largest_activation` knows all that leads to its queries, keys, values and norms."""
        if not _is_plain(attention := self.self_attn, Attention):
            return False
        norms = (self.input_layernorm, self.post_attention_layernorm, attention.q_norm, attention.k_norm)
        return all(each is None or _is_plain_norm(each) for each in norms) and all(
            _is_plain(each, Projection) for each in (attention.q_proj, attention.k_proj, attention.v_proj)
        )

    def largest_activation(self) -> cb.Tensor:
        """A bound on what its norms and its attention can hold, before any rotation, whatever the input."""
        attention, norm = self.self_attn, self.input_layernorm
        bounds = [largest_normed(norm), largest_normed(self.post_attention_layernorm)]
        for projection, after in ((attention.q_proj, attention.q_norm), (attention.k_proj, attention.k_norm)):
            bounds.append(largest_projected(projection, norm) if after is None else largest_normed(after))
        return cb.stack([*bounds, largest_projected(attention.v_proj, norm)]).max()


class Stack(nn.Module):
    """From tokens to the features that the last layer gives them."""

    def __init__(self, sizes: Architecture, weights: WeightLoader) -> None:
        self.sizes = sizes
        self.embed_tokens = weights.embedding("model.embed_tokens", sizes.vocab_size, sizes.hidden_size)
        self.layers: Any = nn.ModuleList(Layer(sizes, weights, f"model.layers.{n}") for n in range(len(sizes.windows)))
        self.norm = weights.norm("model.norm", sizes.hidden_size, sizes.eps)

    def _windows(self) -> Sequence[int | None]:
        """One for each layer, even if some were added or removed."""
        windows, count = self.sizes.windows, len(self.layers)
        if count != len(windows) and len(set(windows)) > 1:
            raise ArgumentError(
                f"this model's {len(windows)} layers differ in their windows, so it cannot have {count}"
            )
        return windows if count == len(windows) else windows[:1] * count

    def forward(self, tokens: cb.Tensor, cache: Sequence[nn.KeyValueCache] | None = None) -> cb.Tensor:
        length, device = tokens.shape[1], tokens.device
        places = cb.arange(length, device=device) if cache is None else cache[0].next_positions(length)
        places = places if places.ndim == 2 else places[None]
        keys = cb.arange(length if cache is None else cache[0].capacity, device=device)
        turns = self.sizes.rotary.turns(places)
        windows = self._windows()
        masks = {size: keys > places[:, None, :, None] - size for size in set(windows) if size}
        x: cb.Tensor = self.embed_tokens(tokens).astype(cb.f32)
        for n, (layer, size) in enumerate(zip(self.layers, windows, strict=True)):
            is_cut = size is not None and (cache is None or size < cache[n].capacity)
            positions = Positions(turns, masks[size] if size and is_cut else None)
            x = layer(x, positions, None if cache is None else cache[n])
        return x


class Decoder(nn.Module):
    def __init__(self, architecture: Architecture, weights: WeightLoader) -> None:
        self.architecture, self.model = architecture, Stack(architecture, weights)
        if architecture.is_tied:
            self.lm_head = Projection.from_pretrained(self.model.embed_tokens.weight)
        else:
            self.lm_head = weights.projection("lm_head", architecture.hidden_size, architecture.vocab_size, False)

    def _cache_dtype(self) -> Any:
        """f16 if products take halves, and the weights prove that only the gated products can overflow it.

        The proof holds only until a weight or a layer changes.
        """
        layers, norm = self.model.layers, self.model.norm
        if not (
            _is_plain_norm(norm)
            and all(_is_plain(layer, Layer) and layer.has_bound() for layer in layers)
            and any(layer.self_attn.q_proj.weight.dtype is not cb.f32 for layer in layers)
        ):
            return cb.f32
        limit = SAFE_IN_F16 / (math.sqrt(2) * max(self.architecture.rotary.magnitude, 1))
        with cb.no_grad():
            fits = all(layer.largest_activation().item() < limit for layer in layers)
            return cb.f16 if fits and largest_normed(norm).item() < limit else cb.f32

    @property
    def device(self) -> cb.Device:
        """The one that holds the weights."""
        return next(self.model.norm.parameters()).device

    def make_cache(self, batch_size: int, capacity: int, *, ragged: bool = False) -> list[nn.KeyValueCache]:
        """One for each layer, to pass as `cache`. It is f32, so it suits whatever the weights become."""
        return self._caches(batch_size, capacity, cb.f32, ragged)

    def _caches(self, batch_size: int, capacity: int, dtype: Any, ragged: bool) -> list[nn.KeyValueCache]:
        sizes = self.architecture
        shape = batch_size, sizes.num_key_value_heads, capacity, sizes.head_dim
        return [nn.KeyValueCache(*shape, self.device, dtype, ragged=ragged) for _ in self.model.layers]

    def forward(self, tokens: Any, cache: Sequence[nn.KeyValueCache] | None = None) -> cb.Tensor:
        """The f32 logits of what follows each of `tokens`, which have shape `(batch, length)`."""
        tokens = tokens if isinstance(tokens, cb.Tensor) else cb.tensor(tokens, device=self.device)
        if tokens.ndim != 2:
            raise ShapeError(f"a language model takes tokens of shape (batch, length), not {tokens.shape}")
        if cache is not None and len(cache) != len(self.model.layers):
            raise ArgumentError(f"this model needs {len(self.model.layers)} caches, from its `make_cache`")
        return self._logits(self.model(tokens, cache), cache)

    def _logits(self, features: cb.Tensor, cache: Sequence[nn.KeyValueCache] | None) -> cb.Tensor:
        logits: cb.Tensor = _applied(self.lm_head, self.model.norm(features), _is_bounded(cache[0] if cache else None))
        return logits
