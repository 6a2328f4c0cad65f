"""Multi-head attention: projections around scaled dot-product attention."""

from __future__ import annotations

import math
from typing import Any

from cubepy.dsl.annotations import DType
from cubepy.errors import ArgumentError, DTypeError, ShapeError
from cubepy.nn.arguments import as_probability
from cubepy.nn.layers.attention import attention, require_mask
from cubepy.nn.layers.cache import KeyValueCache
from cubepy.nn.layers.linear import Linear, linear
from cubepy.nn.module import Module, Parameter
from cubepy.runtime.device import Device
from cubepy.tensors import Tensor
from cubepy.tensors.ops.attention import causal_mask
from cubepy.tensors.ops.checks import as_integer, require_tensor
from cubepy.tensors.ops.creation import zeros
from cubepy.tensors.ops.distributions import normal, uniform
from cubepy.tensors.ops.joining import concat, pad
from cubepy.tensors.ops.views import broadcast_to


class MultiheadAttention(Module):
    """Attention in `num_heads` parts of the features, each with its own projections of the query, key and value.

    Inputs have shape `(length, batch, features)`, or `(batch, length, features)` with `batch_first`, or no batch.
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        add_bias_kv: bool = False,
        add_zero_attn: bool = False,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
        device: Device | str | None = None,
        dtype: DType = None,
    ) -> None:
        self.embed_dim = width = as_integer("embed_dim", embed_dim, 1)
        self.num_heads = as_integer("num_heads", num_heads, 1)
        if width % self.num_heads:
            raise ArgumentError(f"{width} features cannot be divided among {num_heads} heads")
        self.head_dim = width // self.num_heads
        self.kdim = width if kdim is None else as_integer("kdim", kdim, 1)
        self.vdim = width if vdim is None else as_integer("vdim", vdim, 1)
        self.dropout, self.add_zero_attn, self.batch_first = as_probability(dropout), add_zero_attn, batch_first
        place: dict[str, Any] = {"device": device, "dtype": dtype}

        def xavier(*shape: int) -> Parameter:
            bound = math.sqrt(6 / sum(shape))
            return Parameter(uniform(shape, low=-bound, high=bound, **place))

        is_packed = self.kdim == self.vdim == width
        self.in_proj_weight = xavier(3 * width, width) if is_packed else None
        if not is_packed:
            self.q_proj_weight = xavier(width, width)
            self.k_proj_weight = xavier(width, self.kdim)
            self.v_proj_weight = xavier(width, self.vdim)
        self.in_proj_bias = Parameter(zeros(3 * width, **place)) if bias else None
        self.bias_k, self.bias_v = (
            Parameter(normal((1, 1, width), std=width**-0.5, **place)) if add_bias_kv else None for _ in "kv"
        )
        self.out_proj = Linear(width, width, bias, **place)
        self.out_proj.bias = Parameter(zeros(width, **place)) if bias else None

    def make_cache(self, batch_size: int, capacity: int) -> KeyValueCache:
        """An empty cache for `capacity` tokens, with the device and dtype that the weights have now."""
        weight = self.out_proj.weight
        return KeyValueCache(batch_size, self.num_heads, capacity, self.head_dim, weight.device, weight.dtype)

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
        *,
        cache: KeyValueCache | None = None,
    ) -> tuple[Tensor, Any]:
        """The output, and the attention weights or None. A mask of bools is true for what may *not* be seen.

        With a `cache`, the inputs are the new tokens only, attention is causal, and masks span the whole capacity.
        """
        self._check(query, key, value, cache)
        is_batched = query.ndim == 3
        query, key, value = map(self._heads, self._projected(query, key, value))
        keys = key.shape[2] if cache is None else cache.capacity
        masks = self._masks(key_padding_mask, attn_mask, (*query.shape[:3], keys), is_batched)
        if cache is not None:
            key, value, visible = cache.append(key, value)
            masks, is_causal = [*masks, visible], False
        key, value = self._extended(key, self.bias_k), self._extended(value, self.bias_v)
        if added := key.shape[2] - keys:
            if is_causal:
                masks, is_causal = [*masks, causal_mask(query._node.queue, query.shape[2], keys)], False
            masks = [pad(m, [(0, 0)] * (m.ndim - 1) + [(0, added)], constant_values=m.dtype.is_bool) for m in masks]

        dropout_p = self.dropout if self.training else 0.0
        mixed, weights = attention(query, key, value, masks, is_causal, dropout_p, need_weights=need_weights)
        mixed = mixed.swapaxes(1, 2)
        output = self.out_proj(mixed.reshape(*mixed.shape[:2], self.embed_dim))
        output = output[0] if not is_batched else output if self.batch_first else output.swapaxes(0, 1)
        if weights is None or not need_weights:
            return output.copy(), None
        weights = weights if is_batched else weights[0]
        return output.copy(), weights.mean(-3) if average_attn_weights else weights

    def _check(self, query: Tensor, key: Tensor, value: Tensor, cache: KeyValueCache | None) -> None:
        for name, x, width in (("query", query, self.embed_dim), ("key", key, self.kdim), ("value", value, self.vdim)):
            require_tensor(f"attention's {name}", x)
            if x.ndim not in (2, 3) or x.shape[-1] != width:
                axes = "batch, length" if self.batch_first else "length, batch"
                raise ShapeError(f"the {name} must have shape ({axes}, {width}) or (length, {width}), not {x.shape}")
        batch = 0 if self.batch_first else 1
        is_one_batch = query.ndim == key.ndim and (query.ndim == 2 or query.shape[batch] == key.shape[batch])
        if not is_one_batch or key.shape[:-1] != value.shape[:-1]:
            raise ShapeError(
                f"with batch_first={self.batch_first}, a query of shape {query.shape} does not fit a key of "
                f"{key.shape} and a value of {value.shape}: all need one batch size, and the last two one length"
            )
        if cache is None:
            return
        if not isinstance(cache, KeyValueCache):
            raise DTypeError(f"the cache must be a KeyValueCache from make_cache(), not a {type(cache).__name__}")
        if query.shape[:-1] != key.shape[:-1]:
            raise ShapeError(f"a cache needs one key for each query, not shapes {key.shape} and {query.shape}")

    def _projected(self, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
        thirds = [slice(k * self.embed_dim, (k + 1) * self.embed_dim) for k in range(3)]
        packed, bias = self.in_proj_weight, self.in_proj_bias
        weights: list[Tensor]
        if packed is None:
            weights = [self.q_proj_weight, self.k_proj_weight, self.v_proj_weight]
        elif query is key is value:  # one matmul for all three
            together = linear(query, packed, bias)
            return [together[..., third] for third in thirds]
        else:
            weights = [packed[third] for third in thirds]
        parts = zip((query, key, value), weights, thirds, strict=True)
        return [linear(x, weight, None if bias is None else bias[third]) for x, weight, third in parts]

    def _heads(self, x: Tensor) -> Tensor:
        """As `(batch, heads, length, head_dim)`."""
        x = x[None] if x.ndim == 2 else x if self.batch_first else x.swapaxes(0, 1)
        return x.reshape(*x.shape[:2], self.num_heads, self.head_dim).swapaxes(1, 2)

    def _extended(self, x: Tensor, bias: Tensor | None) -> Tensor:
        """With the tokens of `add_bias_kv` and `add_zero_attn`, which every query sees."""
        if bias is not None:
            token = broadcast_to(bias.reshape(self.num_heads, 1, self.head_dim), (*x.shape[:2], 1, self.head_dim))
            x = concat([x, token], axis=2)
        return pad(x, [(0, 0), (0, 0), (0, 1), (0, 0)]) if self.add_zero_attn else x

    @staticmethod
    def _masks(padding: Tensor | None, pairs: Tensor | None, scores: tuple[int, ...], is_batched: bool) -> list[Tensor]:
        """In the form that `attention` takes, for scores of the given shape."""
        batch, heads, queries, keys = scores
        masks = []
        if padding is not None:
            require_mask("key_padding_mask", padding)
            if padding.shape != (wanted := (batch, keys) if is_batched else (keys,)):
                raise ShapeError(f"key_padding_mask must have shape {wanted}, not {padding.shape}")
            masks.append(padding.reshape(batch, 1, 1, keys))
        if pairs is not None:
            require_mask("attn_mask", pairs)
            shared, each = (queries, keys), (batch * heads, queries, keys)
            if pairs.shape not in (shared, each):
                raise ShapeError(f"attn_mask must have shape {shared}, or {each} for each head, not {pairs.shape}")
            masks.append(pairs if pairs.ndim == 2 else pairs.reshape(scores))
        return [~mask if mask.dtype.is_bool else mask for mask in masks]

    def extra_repr(self) -> str:
        return f"embed_dim={self.embed_dim}, num_heads={self.num_heads}, batch_first={self.batch_first}"
