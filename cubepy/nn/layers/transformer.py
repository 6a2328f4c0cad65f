"""Transformer encoders and decoders."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Sequence
from typing import Any

from cubepy.dsl.annotations import DType
from cubepy.errors import ArgumentError, DTypeError
from cubepy.nn import init
from cubepy.nn.layers.activation import gelu, relu
from cubepy.nn.layers.cache import KeyValueCache
from cubepy.nn.layers.container import ModuleList
from cubepy.nn.layers.dropout import Dropout
from cubepy.nn.layers.linear import Linear
from cubepy.nn.layers.multihead import MultiheadAttention
from cubepy.nn.layers.normalization import LayerNorm
from cubepy.nn.module import Module
from cubepy.runtime.device import Device
from cubepy.tensors import Tensor
from cubepy.tensors.ops.checks import as_integer
from cubepy.tensors.ops.creation import full
from cubepy.tensors.ops.grids import triu

Function = Callable[[Tensor], Tensor]

_ACTIVATIONS: dict[str, Function] = {"relu": relu, "gelu": gelu}


def _as_activation(given: str | Function) -> Function:
    found = _ACTIVATIONS.get(given) if isinstance(given, str) else given
    if not callable(found) or isinstance(found, type):
        raise ArgumentError(f'the activation must be "relu", "gelu", a function or a module, not {given!r}')
    return found


def _is_plain(attention: Module) -> bool:
    """Whether calling it does just what the library's layer does."""
    return type(attention) is MultiheadAttention and "forward" not in vars(attention) and not attention._hooks


class _Layer(Module):
    """Blocks that each add to their input, with a layer norm after the sum or, with `norm_first`, before the block."""

    _has_memory = False

    def __init__(
        self,
        d_model: int,
        nhead: int,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: str | Function = relu,
        layer_norm_eps: float = 1e-5,
        batch_first: bool = False,
        norm_first: bool = False,
        bias: bool = True,
        device: Device | str | None = None,
        dtype: DType = None,
    ) -> None:
        common: dict[str, Any] = {"bias": bias, "device": device, "dtype": dtype}
        self.norm_first, self.activation = norm_first, _as_activation(activation)
        self.self_attn = MultiheadAttention(d_model, nhead, dropout, batch_first=batch_first, **common)
        if self._has_memory:
            self.multihead_attn = MultiheadAttention(d_model, nhead, dropout, batch_first=batch_first, **common)
        self.linear1 = Linear(d_model, dim_feedforward, **common)
        self.dropout = Dropout(dropout)
        self.linear2 = Linear(dim_feedforward, d_model, **common)
        self.norm1, self.dropout1 = LayerNorm(d_model, layer_norm_eps, **common), Dropout(dropout)
        self.norm2, self.dropout2 = LayerNorm(d_model, layer_norm_eps, **common), Dropout(dropout)
        if self._has_memory:
            self.norm3, self.dropout3 = LayerNorm(d_model, layer_norm_eps, **common), Dropout(dropout)

    def make_cache(self, batch_size: int, capacity: int, *, ragged: bool = False) -> KeyValueCache:
        """An empty cache for the self-attention."""
        return self.self_attn.make_cache(batch_size, capacity, ragged=ragged)

    def _residual(self, x: Tensor, block: Function, norm: Function, dropout: Function) -> Tensor:
        return x + dropout(block(norm(x))) if self.norm_first else norm(x + dropout(block(x)))

    def _attend_to_self(
        self, x: Tensor, mask: Tensor | None, padding: Tensor | None, is_causal: bool, cache: KeyValueCache | None
    ) -> Tensor:
        def attend(x: Tensor) -> Any:
            return self.self_attn(x, x, x, padding, False, mask, is_causal=is_causal, cache=cache)[0]

        return self._residual(x, attend, self.norm1, self.dropout1)

    def _feed_forward(self, x: Tensor) -> Any:
        return self.linear2(self.dropout(self.activation(self.linear1(x))))


class TransformerEncoderLayer(_Layer):
    """Self-attention, then a feed-forward block. With `is_causal` or a cache, it is a layer of a model like GPT."""

    def forward(
        self,
        src: Tensor,
        src_mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool = False,
        *,
        cache: KeyValueCache | None = None,
    ) -> Tensor:
        x = self._attend_to_self(src, src_mask, src_key_padding_mask, is_causal, cache)
        return self._residual(x, self._feed_forward, self.norm2, self.dropout2)


class TransformerDecoderLayer(_Layer):
    """Self-attention, attention to an encoder's output `memory`, then a feed-forward block."""

    _has_memory = True

    def make_cache(
        self, batch_size: int, capacity: int, *, ragged: bool = False, memory_capacity: int | None = None
    ) -> KeyValueCache:
        """An empty cache for the self-attention. With `memory_capacity`, it has room for `remember` too."""
        cache = super().make_cache(batch_size, capacity, ragged=ragged)
        if memory_capacity is not None:
            cache._memory = self.multihead_attn.make_cache(batch_size, memory_capacity)
        return cache

    def remember(self, memory: Tensor, cache: KeyValueCache) -> None:
        """Store the memory's keys and values in the cache, for the steps that pass None as their memory."""
        self.multihead_attn._remember(memory, cache)

    def forward(
        self,
        tgt: Tensor,
        memory: Tensor | None,
        tgt_mask: Tensor | None = None,
        memory_mask: Tensor | None = None,
        tgt_key_padding_mask: Tensor | None = None,
        memory_key_padding_mask: Tensor | None = None,
        tgt_is_causal: bool = False,
        memory_is_causal: bool = False,
        *,
        cache: KeyValueCache | None = None,
    ) -> Tensor:
        if cache is not None and memory_is_causal:
            raise ArgumentError("memory_is_causal does not follow a cache's position. Pass a memory_mask instead.")

        def cross_attention(x: Tensor) -> Any:
            padding, attention = memory_key_padding_mask, self.multihead_attn
            if cache is not None and (memory is None or _is_plain(attention)):
                return attention._attend_to_memory(x, memory, padding, memory_mask, cache)
            return attention(x, memory, memory, padding, False, memory_mask, is_causal=memory_is_causal)[0]

        x = self._attend_to_self(tgt, tgt_mask, tgt_key_padding_mask, tgt_is_causal, cache)
        x = self._residual(x, cross_attention, self.norm2, self.dropout2)
        return self._residual(x, self._feed_forward, self.norm3, self.dropout3)


class _Stack(Module):
    def __init__(self, layer: Module, num_layers: int, norm: Module | None) -> None:
        if not isinstance(layer, Module):
            raise DTypeError(f"a {type(self).__name__} is made of copies of a module, not of {layer!r}")
        self.num_layers = as_integer("num_layers", num_layers, 1)
        self.layers = ModuleList([copy.deepcopy(layer) for _ in range(num_layers)])
        self.norm = norm

    def make_cache(self, batch_size: int, capacity: int, **options: Any) -> list[KeyValueCache]:
        """An empty cache for each layer. The options are those of the layer's `make_cache`."""
        layers: list[Any] = list(self.layers)
        return [layer.make_cache(batch_size, capacity, **options) for layer in layers]

    def _require_caches(self, cache: object) -> None:
        if not isinstance(cache, Sequence) or len(set(map(id, cache))) != len(self.layers):
            raise ArgumentError(f"{len(self.layers)} layers need a list with a cache each. Get it from make_cache().")

    def _through(self, x: Any, cache: Sequence[KeyValueCache] | None, *inputs: Tensor | None, **options: Any) -> Any:
        if cache is not None:
            self._require_caches(cache)
        for number, layer in enumerate(self.layers):
            # A layer written for PyTorch has no `cache` argument.
            x = layer(x, *inputs, **options, **({} if cache is None else {"cache": cache[number]}))
        return x if self.norm is None else self.norm(x)


class TransformerEncoder(_Stack):
    """`num_layers` copies of a layer, and then `norm`. The last two arguments only tune PyTorch's speed."""

    def __init__(
        self,
        encoder_layer: Module,
        num_layers: int,
        norm: Module | None = None,
        enable_nested_tensor: bool = True,
        mask_check: bool = True,
    ) -> None:
        super().__init__(encoder_layer, num_layers, norm)

    def forward(
        self,
        src: Tensor,
        mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool | None = None,
        *,
        cache: Sequence[KeyValueCache] | None = None,
    ) -> Tensor:
        output: Tensor = self._through(
            src, cache, src_mask=mask, src_key_padding_mask=src_key_padding_mask, is_causal=bool(is_causal)
        )
        return output


class TransformerDecoder(_Stack):
    """`num_layers` copies of a layer, and then `norm`."""

    def __init__(self, decoder_layer: Module, num_layers: int, norm: Module | None = None) -> None:
        super().__init__(decoder_layer, num_layers, norm)

    def remember(self, memory: Tensor, cache: Sequence[KeyValueCache]) -> None:
        """Store the memory's keys and values in the cache, for the steps that pass None as their memory."""
        self._require_caches(cache)
        layers: list[Any] = list(self.layers)
        for layer, own in zip(layers, cache, strict=True):
            layer.remember(memory, own)

    def forward(
        self,
        tgt: Tensor,
        memory: Tensor | None,
        tgt_mask: Tensor | None = None,
        memory_mask: Tensor | None = None,
        tgt_key_padding_mask: Tensor | None = None,
        memory_key_padding_mask: Tensor | None = None,
        tgt_is_causal: bool | None = None,
        memory_is_causal: bool = False,
        *,
        cache: Sequence[KeyValueCache] | None = None,
    ) -> Tensor:
        output: Tensor = self._through(
            tgt,
            cache,
            memory,
            tgt_mask=tgt_mask,
            memory_mask=memory_mask,
            tgt_key_padding_mask=tgt_key_padding_mask,
            memory_key_padding_mask=memory_key_padding_mask,
            tgt_is_causal=bool(tgt_is_causal),
            memory_is_causal=memory_is_causal,
        )
        return output


class Transformer(Module):
    """An encoder and a decoder, each ending in a layer norm. Every matrix starts Xavier-uniform."""

    def __init__(
        self,
        d_model: int = 512,
        nhead: int = 8,
        num_encoder_layers: int = 6,
        num_decoder_layers: int = 6,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: str | Function = relu,
        custom_encoder: Module | None = None,
        custom_decoder: Module | None = None,
        layer_norm_eps: float = 1e-5,
        batch_first: bool = False,
        norm_first: bool = False,
        bias: bool = True,
        device: Device | str | None = None,
        dtype: DType = None,
    ) -> None:
        self.d_model, self.nhead, self.batch_first = d_model, nhead, batch_first
        common: dict[str, Any] = {"bias": bias, "device": device, "dtype": dtype}
        layer = (d_model, nhead, dim_feedforward, dropout, activation, layer_norm_eps, batch_first, norm_first)
        if custom_encoder is None:
            norm = LayerNorm(d_model, layer_norm_eps, **common)
            custom_encoder = TransformerEncoder(TransformerEncoderLayer(*layer, **common), num_encoder_layers, norm)
        if custom_decoder is None:
            norm = LayerNorm(d_model, layer_norm_eps, **common)
            custom_decoder = TransformerDecoder(TransformerDecoderLayer(*layer, **common), num_decoder_layers, norm)
        self.encoder, self.decoder = custom_encoder, custom_decoder
        for parameter in self.parameters():
            if parameter.ndim > 1:
                init.xavier_uniform_(parameter)

    def forward(
        self,
        src: Tensor,
        tgt: Tensor,
        src_mask: Tensor | None = None,
        tgt_mask: Tensor | None = None,
        memory_mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        tgt_key_padding_mask: Tensor | None = None,
        memory_key_padding_mask: Tensor | None = None,
        src_is_causal: bool | None = None,
        tgt_is_causal: bool | None = None,
        memory_is_causal: bool = False,
    ) -> Tensor:
        memory = self.encoder(src, mask=src_mask, src_key_padding_mask=src_key_padding_mask, is_causal=src_is_causal)
        output: Tensor = self.decoder(
            tgt,
            memory,
            tgt_mask=tgt_mask,
            memory_mask=memory_mask,
            tgt_key_padding_mask=tgt_key_padding_mask,
            memory_key_padding_mask=memory_key_padding_mask,
            tgt_is_causal=tgt_is_causal,
            memory_is_causal=memory_is_causal,
        )
        return output

    @staticmethod
    def generate_square_subsequent_mask(sz: int, device: Device | str | None = None, dtype: DType = None) -> Tensor:
        """The causal mask in floats: `-inf` above the diagonal, and 0 elsewhere."""
        return triu(full((sz, sz), -math.inf, dtype, device=device), 1)
