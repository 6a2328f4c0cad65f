"""What the attention kernels share: their operands, and the meaning of a score."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from cubepy.dsl.annotations import Array, Const, f32, i32
from cubepy.dsl.function import func
from cubepy.dsl.intrinsics import native
from cubepy.dsl.mathematics import maximum
from cubepy.dsl.types import F16
from cubepy.kernels.layout import QUAD, Layout, Shape, View
from cubepy.kernels.matmul.operands import read_run
from cubepy.runtime.arrays import Dense
from cubepy.runtime.profiling.metadata import described

LOG2_E = math.log2(math.e)
# What a mask's huge constant becomes in f16, with room for a score to be added; and what attention takes that for.
# A row that is all masked then has equal weights, as it has in f32.
HALF_MASKED, WIDE_MASKED = -64000.0, -1e30


class Scoring(NamedTuple):
    scale: float
    is_causal: bool


class Heads(NamedTuple):
    """Of shape `(batch, heads, length, features)`."""

    data: Array[Any]
    offset: i32
    strides: tuple[i32, ...]
    length: i32
    features: Const[int]
    run: Const[int]

    @func
    def row(self, batch: int, head: int, token: int) -> Any:
        """Where it starts, in runs. Past the end, the last is repeated."""
        start = self.offset + batch * self.strides[0] + head * self.strides[1]
        return start // self.run + min(token, self.length - 1) * (self.strides[2] // self.run)

    @func
    def read(self, row: int, feature: int, dtype: Any) -> Any:
        return read_run(self.data, self.run, row + feature // self.run, dtype)


class Mask(NamedTuple):
    data: Array[Any]
    offset: i32
    strides: tuple[i32, ...]

    @func
    def at(self, *place: int) -> Any:
        return self.data[self.offset + sum(n * stride for n, stride in zip(place, self.strides, strict=True))]


class Patch(NamedTuple):
    """One key and value for each head, which stand in for those of the tokens that are flagged."""

    flags: Mask
    key: Heads
    value: Heads


class Problem(NamedTuple):
    out: Array[Any]
    query: Heads
    key: Heads
    value: Heads
    masks: tuple[Mask, ...]  # none or one
    patches: tuple[Patch, ...]  # the same, and only for a few queries
    batch: i32
    heads: i32
    scale: f32
    is_causal: Const[bool]
    has_tokens_first: Const[bool]  # whether `out` is `(batch, queries, heads, features)`

    def in_quads(self) -> Problem:
        query, key, value = (heads._replace(run=QUAD) for heads in (self.query, self.key, self.value))
        patches = tuple(Patch(p.flags, p.key._replace(run=QUAD), p.value._replace(run=QUAD)) for p in self.patches)
        return self._replace(query=query, key=key, value=value, patches=patches)

    def described(self, launcher: Any) -> Any:
        sizes = self.batch, self.heads, self.query.length, self.key.length
        return described(
            launcher, 2 * math.prod(sizes) * (self.key.features + self.value.features), "x".join(map(str, sizes))
        )

    @func
    def score(self, product: float, batch: int, head: int, query: int, key: int) -> Any:
        """Minus infinity for a key that is hidden, or past the end."""
        score, is_seen = product * self.scale, key < self.key.length
        if self.is_causal:
            is_seen &= key <= query
        for mask in self.masks:
            found = mask.at(batch, head, min(query, self.query.length - 1), min(key, self.key.length - 1))
            if mask.data.dtype is F16:
                score += WIDE_MASKED if f32(found) == HALF_MASKED else f32(found)
            elif mask.data.dtype.is_float:
                score += f32(found)
            else:
                is_seen &= found
        return score if is_seen else -math.inf

    @func
    def keys_seen(self, last_query: int) -> Any:
        return min(self.key.length, last_query + 1) if self.is_causal else self.key.length

    @func
    def result_row(self, batch: int, head: int, query: int) -> Any:
        if self.has_tokens_first:
            return ((batch * self.query.length + query) * self.heads + head) * self.value.features
        return ((batch * self.heads + head) * self.query.length + query) * self.value.features


@func
def greater(a: float, b: float) -> Any:
    """A NaN score need not win, since its weight is NaN whatever the reference."""
    return a if a > b else b


@func
def weight(score: float, reference: float) -> Any:
    """The reference is never minus infinity, so a hidden key weighs nothing."""
    return native("exp2", (score - reference) * LOG2_E)


@func
def share_of_total(total: float) -> Any:
    """A query that sees no key gets zeros."""
    return 1 / maximum(total, 1e-30)


LOWEST = -3.4028234663852886e38  # the reference of a query that has seen no key


def has_tokens_first(query: Layout) -> bool:
    """The result lies as a projection gave the query, and so as the projection after it reads."""
    return not query.is_dense


def describe(query: View, key: View, value: View, others: Sequence[View], scoring: Scoring) -> Problem:
    """The others are a mask, if there is one, and then the three parts of a patch, if there is one."""

    def heads_of(view: View) -> Heads:
        shape, strides, offset = view.layout
        data: Any = view.data
        return Heads(data, offset, strides[:3], shape[2], shape[3], view.longest_run(3))

    def mask_of(view: View, shape: Shape) -> Mask:
        _, strides, offset = view.layout.broadcast(shape)
        return Mask(view.data, offset, strides)  # type: ignore[arg-type]

    batch, heads, queries, _ = query.layout.shape
    out: Any = Dense.empty(query.data.stream, query.data.dtype, (batch * queries * heads * value.layout.shape[3],))
    count, scores = len(others) % len(Patch._fields), (batch, heads, queries, key.layout.shape[2])
    masks, patch = tuple(mask_of(view, scores) for view in others[:count]), others[count:]
    patches = (Patch(mask_of(patch[0], key.layout.shape), *map(heads_of, patch[1:])),) if patch else ()
    operands = heads_of(query), heads_of(key), heads_of(value)
    return Problem(out, *operands, masks, patches, batch, heads, *scoring, has_tokens_first(query.layout))
