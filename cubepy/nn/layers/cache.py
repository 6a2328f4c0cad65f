"""The keys and values of the tokens so far, for decoding one token at a time."""

from __future__ import annotations

from cubepy.dsl.annotations import DType
from cubepy.dsl.mathematics import where
from cubepy.dsl.types import I32
from cubepy.errors import BoundsError, DTypeError, ShapeError
from cubepy.runtime.device import Device
from cubepy.tensors import Tensor
from cubepy.tensors.ops.checks import as_integer, require_tensor
from cubepy.tensors.ops.creation import constant, flat_index, zeros
from cubepy.tensors.ops.gathering import as_positions, rows_at
from cubepy.tensors.schedule.execution import realise


class KeyValueCache:
    """Room for `capacity` tokens of one attention layer.

    `keys` and `values` have shape `(batch_size, num_heads, capacity, head_dim)`, and `position` counts the tokens
    held. No shape changes as it fills, and the count is a tensor, so `cb.jit` plans a decoding step once.
    """

    def __init__(
        self,
        batch_size: int,
        num_heads: int,
        capacity: int,
        head_dim: int,
        device: Device | str | None = None,
        dtype: DType = None,
    ) -> None:
        sizes = {"batch_size": batch_size, "num_heads": num_heads, "capacity": capacity, "head_dim": head_dim}
        shape = tuple(as_integer(f"a cache's {name}", size, 1) for name, size in sizes.items())
        self.keys, self.values = zeros(shape, dtype, device=device), zeros(shape, dtype, device=device)
        self.position = zeros((), I32, device=device)

    @property
    def capacity(self) -> int:
        return self.keys.shape[2]

    def next_positions(self, count: int) -> Tensor:
        """Where the next `count` tokens will go."""
        return self.position + flat_index(self.position._node.queue, (as_integer("the count of tokens", count, 0),))

    def append(self, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Add tokens of shape `(batch_size, num_heads, count, head_dim)`. If they do not all fit, none is added.

        Returns all the keys, all the values, and a mask of shape `(count, capacity)` that is true for what each new
        token may see: itself and those before it. Gradients reach only the new tokens.
        """
        count, queue = self._count(key, value), self.position._node.queue
        end = self.position + (count - 1) if count > 1 else self.position
        last = as_positions(queue, end, self.capacity, "the key-value cache is full: position", lowest=0)
        realise([last._node])  # only the mask depends on this check, so that a full cache stays usable
        fits = end < self.capacity
        # For each slot, the number of the new token that goes there.
        tokens = flat_index(queue, (self.capacity,)) - where(fits, self.position, self.capacity)
        is_new = (tokens >= 0) & (tokens < count)
        if count > 1:  # one token is spread by broadcasting
            key, value = (rows_at(x, where(is_new, tokens, -1), 2) for x in (key, value))
        keys, values = where(is_new[:, None], key, self.keys), where(is_new[:, None], value, self.values)
        self.keys._assign(keys.detach())
        self.values._assign(values.detach())
        self.position._assign(where(fits, end + 1, self.position))
        return keys, values, flat_index(queue, (self.capacity,)) <= last - (count - 1) + flat_index(queue, (count, 1))

    def _count(self, key: Tensor, value: Tensor) -> int:
        batch_size, heads, capacity, size = self.keys.shape
        for name, x in (("key", key), ("value", value)):
            require_tensor(f"a cache's {name}", x)
            if x.shape[:2] + x.shape[3:] != (batch_size, heads, size) or not x.size or x.shape != key.shape:
                raise ShapeError(
                    f"this cache takes keys and values of one shape, (batch_size={batch_size}, num_heads={heads}, "
                    f"1 or more tokens, head_dim={size}), and the {name} has {x.shape}"
                )
            if x.dtype != self.keys.dtype:
                raise DTypeError(f"this cache holds {self.keys.dtype}, and the {name} is {x.dtype}")
        if key.shape[2] > capacity:
            raise BoundsError(f"{key.shape[2]} tokens do not fit a key-value cache with a capacity of {capacity}")
        return key.shape[2]

    def reset(self) -> None:
        """Empty it for another sequence. Plans that use it stay valid."""
        queue = self.position._node.queue
        empty = constant(queue, self.keys.shape, self.keys.dtype, 0)  # since a masked NaN times 0 is NaN
        self.keys._assign(empty)
        self.values._assign(empty)
        self.position._assign(constant(queue, (), I32, 0))

    def __repr__(self) -> str:
        return "KeyValueCache(batch_size={}, num_heads={}, capacity={}, head_dim={})".format(*self.keys.shape)
