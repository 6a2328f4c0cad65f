"""The keys and values of the tokens so far, for decoding one token at a time."""

from __future__ import annotations

from typing import Any

from cubepy.dsl.annotations import DType
from cubepy.dsl.mathematics import maximum, minimum, where
from cubepy.dsl.types import I32
from cubepy.errors import ArgumentError, BoundsError, DTypeError, ShapeError
from cubepy.runtime.device import Device
from cubepy.runtime.sizes.symbols import always_equal
from cubepy.tensors import Tensor
from cubepy.tensors.ops.checks import as_integer, require_tensor
from cubepy.tensors.ops.creation import constant, flat_index, holds_symbols, tensor, zeros
from cubepy.tensors.ops.filling import abandoned, filled, visible
from cubepy.tensors.ops.gathering import as_integers, as_positions, placed_at, saturated
from cubepy.tensors.schedule.execution import realise


class KeyValueCache:
    """Room for `capacity` tokens of one attention layer.

    `keys` and `values` have shape `(batch_size, num_heads, capacity, head_dim)`, and `position` counts the tokens
    held: in all rows alike, or with `ragged` in each row. What lies beyond the position is left over, and never read.
    No shape changes as it fills, and the count is a tensor, so `cb.jit` plans a decoding step once.
    """

    def __init__(
        self,
        batch_size: int,
        num_heads: int,
        capacity: int,
        head_dim: int,
        device: Device | str | None = None,
        dtype: DType = None,
        *,
        ragged: bool = False,
    ) -> None:
        sizes = {"batch_size": batch_size, "num_heads": num_heads, "capacity": capacity, "head_dim": head_dim}
        shape = tuple(as_integer(f"a cache's {name}", size, 1) for name, size in sizes.items())
        self.keys, self.values = zeros(shape, dtype, device=device), zeros(shape, dtype, device=device)
        self.position = zeros(shape[:1] if ragged else (), I32, device=device)
        self._memory: KeyValueCache | None = None  # a decoder layer's, if it has room for that
        self._projections: Any = None  # of the memory that a decoder layer was last given

    @property
    def capacity(self) -> int:
        return self.keys.shape[2]

    def next_positions(self, count: int) -> Tensor:
        """Where the next `count` tokens will go, with shape `(count,)`, or `(batch_size, count)` if it is ragged."""
        steps = flat_index(self.position._node.queue, (as_integer("the count of tokens", count, 0),))
        return self.position[..., None] + steps

    def append(self, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Add tokens of shape `(batch_size, num_heads, count, head_dim)`. A row that they do not fit gets none.

        Returns all the keys and all the values, with zeros beyond the position, and a mask that is true for what each
        new token may see: itself and those before it. The mask has shape `(count, capacity)`, or if the cache is ragged
        `(batch_size, 1, count, capacity)`. Gradients reach only the new tokens.
        """
        count, queue = self._count(key, value), self.position._node.queue
        end = self.position if always_equal(count, 1) else self.position + (count - 1)
        lasts = as_positions(queue, end, self.capacity, "the key-value cache is full: position", lowest=0)
        realise([lasts._node])  # only the results depend on this check, so that a full cache stays usable
        fits = end < self.capacity
        places = where(fits[..., None], self.next_positions(count), -1)[..., None, :, None]
        keys, values = placed_at(self.keys, places, key), placed_at(self.values, places, value)
        self.keys._assign(keys.detach())
        self.values._assign(values.detach())
        self.position._assign(where(fits, end + 1, self.position))
        return filled(keys, lasts), filled(values, lasts), visible(lasts, count, self.capacity)

    def _held(self) -> tuple[Tensor, Tensor, Tensor]:
        """As `append` gives them, for queries that see every token."""
        problem = "the cache holds no memory, so call remember() first. Its last position"
        lasts = as_positions(self.position._node.queue, self.position - 1, self.capacity, problem, lowest=0)
        realise([lasts._node])
        return filled(self.keys, lasts), filled(self.values, lasts), visible(lasts, 1, self.capacity)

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

    def truncate(self, lengths: Any) -> None:
        """Keep at most the first `lengths` tokens: one number, or if the cache is ragged one for each row."""
        lengths = tensor(lengths, device=self.position.device) if holds_symbols(lengths) else lengths
        given = as_integers("a cache's lengths", lengths)
        if given.shape not in ((), self.position.shape):
            raise ShapeError(
                f"this cache takes one length{' or one for each row' * self.position.ndim}, not shape {given.shape}."
                + " For rows of different lengths, make it with ragged=True." * (not self.position.ndim)
            )
        if not isinstance(given, Tensor):
            if given.min() < 0:
                raise ArgumentError(f"a cache's length cannot be negative, as {given.min()} is")
            given = tensor(given, I32, device=self.position.device)
        self.position._assign(minimum(self.position, maximum(saturated(given), 0)))

    def reset(self, rows: Any = None) -> None:
        """Empty it for another sequence, or only some `rows` of a ragged cache. Plans that use it stay valid."""
        if rows is not None:
            if not self.position.ndim:
                raise ArgumentError("this cache's rows share one position. To reset some, make it with ragged=True.")
            self.position[list(rows) if isinstance(rows, tuple | range | set) else rows] = 0
            return
        self.keys._assign(abandoned(self.keys))
        self.values._assign(abandoned(self.values))
        self.position._assign(constant(self.position._node.queue, self.position.shape, I32, 0))

    def __repr__(self) -> str:
        sizes = "batch_size={}, num_heads={}, capacity={}, head_dim={}".format(*self.keys.shape)
        return f"KeyValueCache({sizes}{', ragged=True' * self.position.ndim})"
