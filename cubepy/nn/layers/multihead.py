"""Multi-head attention: projections around scaled dot-product attention."""

from __future__ import annotations

import math
import weakref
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
from cubepy.tensors.autodiff.backward import recording
from cubepy.tensors.handle import active_mode
from cubepy.tensors.jit.tracing import expect_constant
from cubepy.tensors.ops.checks import as_integer, require_tensor
from cubepy.tensors.ops.composed_attention import causal_mask
from cubepy.tensors.ops.creation import zeros
from cubepy.tensors.ops.distributions import normal, uniform
from cubepy.tensors.ops.joining import concat, pad
from cubepy.tensors.ops.views import broadcast_to
from cubepy.tensors.tensor import realize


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

    def make_cache(self, batch_size: int, capacity: int, *, ragged: bool = False) -> KeyValueCache:
        """An empty cache for `capacity` tokens, with the device and dtype that the weights have now."""
        weight = self.out_proj.weight
        sizes = batch_size, self.num_heads, capacity, self.head_dim
        return KeyValueCache(*sizes, weight.device, weight.dtype, ragged=ragged)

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
        heads = [*map(self._heads, self._projected(query, key, value))]
        keys = heads[1].shape[2] if cache is None else cache.capacity
        masks = self._masks(key_padding_mask, attn_mask, (*heads[0].shape[:3], keys), query.ndim == 3)
        if cache is not None:
            heads[1], heads[2], visible = cache.append(*heads[1:])
            masks, is_causal = [*masks, visible], False
        output, weights = self._mixed(heads, masks, is_causal, need_weights, query.ndim == 3)
        return output, weights.mean(-3) if need_weights and average_attn_weights else weights

    def _attend_to_memory(
        self, query: Tensor, memory: Tensor | None, padding: Tensor | None, pairs: Tensor | None, cache: KeyValueCache
    ) -> Tensor:
        """For a decoding step, whose memory is projected once. With None, it is the one that the cache remembers."""
        held: list[Tensor] = []
        if memory is not None:
            self._check(query, memory, memory, None)
            key, value = self._projected_once(memory, cache)
        elif cache._memory is not None:
            key, value, *held = cache._memory._held()
        else:
            raise ArgumentError("the memory is None, so make the cache with `memory_capacity`, and call remember()")
        heads = self._heads(self._projection(query, 0))
        masks = self._masks(padding, pairs, (*heads.shape[:3], key.shape[2]), query.ndim == 3)
        return self._mixed([heads, key, value], masks + held, False, False, query.ndim == 3)[0]

    def _remember(self, memory: Tensor, cache: KeyValueCache) -> None:
        if not isinstance(cache, KeyValueCache) or cache._memory is None:
            raise ArgumentError("remember() needs a cache from make_cache(..., memory_capacity=...)")
        self._check(memory, memory, memory, None)
        heads = self._memory_heads(memory)
        cache._memory._count(*heads)  # which may refuse them, before the old memory is gone
        cache._memory.reset()
        cache._memory.append(*heads)

    def _memory_heads(self, memory: Tensor) -> list[Tensor]:
        projections = [self._projection(memory, k) for k in (1, 2)]
        realize(*projections)  # apart from the step's own work
        return list(map(self._heads, projections))

    def _projected_once(self, memory: Tensor, cache: KeyValueCache) -> list[Tensor]:
        """The cache keeps them while the memory and the weights have the same values. A plan folds them instead."""
        if active_mode.get() is not None:
            expect_constant(memory)
            return self._memory_heads(memory)
        used = memory, *self.parameters()
        state = recording.get(), [(weakref.ref(x._node), x._vertex) for x in used]
        if cache._projections is None or cache._projections[0] != state:
            cache._projections = state, self._memory_heads(memory)
        heads: list[Tensor] = cache._projections[1]
        return heads

    def _mixed(
        self, heads: list[Tensor], masks: list[Tensor], is_causal: bool, need_weights: bool, is_batched: bool
    ) -> tuple[Tensor, Any]:
        """The output and each head's weights, from the heads of the query, the key and the value."""
        query, key, value = heads
        keys = key.shape[2]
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
        return output.copy(), weights if is_batched else weights[0]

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
        if self.in_proj_weight is not None and query is key is value:  # one matmul for all three
            together = linear(query, self.in_proj_weight, self.in_proj_bias)
            return [together[..., k * self.embed_dim : (k + 1) * self.embed_dim] for k in range(3)]
        return [self._projection(x, k) for k, x in enumerate((query, key, value))]

    def _projection(self, x: Tensor, number: int) -> Tensor:
        """As the query, the key or the value."""
        third = slice(number * self.embed_dim, (number + 1) * self.embed_dim)
        packed, bias = self.in_proj_weight, self.in_proj_bias
        weight = (
            (self.q_proj_weight, self.k_proj_weight, self.v_proj_weight)[number] if packed is None else packed[third]
        )
        return linear(x, weight, None if bias is None else bias[third])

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
            if pairs.shape != (shared if pairs.ndim == 2 else each):
                raise ShapeError(f"attn_mask must have shape {shared}, or {each} for each head, not {pairs.shape}")
            masks.append(pairs if pairs.ndim == 2 else pairs.reshape(scores))
        return [~mask if mask.dtype.is_bool else mask for mask in masks]

    def extra_repr(self) -> str:
        return f"embed_dim={self.embed_dim}, num_heads={self.num_heads}, batch_first={self.batch_first}"
