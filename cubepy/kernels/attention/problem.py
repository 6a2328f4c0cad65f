"""What the attention kernels share: their operands, and the meaning of a score."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol, cast

from cubepy.dsl.annotations import Array, Const, f32, i32
from cubepy.dsl.function import func
from cubepy.dsl.intrinsics import native
from cubepy.dsl.mathematics import fma, maximum
from cubepy.dsl.tile_intrinsics import as_strided
from cubepy.dsl.types import F16
from cubepy.kernels.layout import QUAD, Layout, Shape, Strided, View, read_run, strided
from cubepy.runtime.arrays import Dense
from cubepy.runtime.launch.kernel import Launcher
from cubepy.runtime.profiling.metadata import described

LOG2_E = math.log2(math.e)
# What a mask's huge constant becomes in f16, with room for a score to be added; and what attention takes that for.
# A row that is all masked then has equal weights, as it has in f32.
HALF_MASKED, WIDE_MASKED = -64000.0, -1e30
_TOKENS_FIRST = (0, 2, 1, 3)


class Scoring(NamedTuple):
    scale: float
    is_causal: bool
    is_cached: bool = False  # whether the last operand has the place of each row's last key
    dropout: float = 0.0  # if there is any, the last operand has the three words of a random draw

    @property
    def scale_of_kept(self) -> float:
        return 1 / (1 - self.dropout) if self.dropout < 1 else 0.0


class Dropout(NamedTuple):
    seeds: Strided
    rate: f32
    scale: f32  # of the weights that are kept


class Heads(NamedTuple):
    """Of shape `(batch, heads, length, features)`."""

    data: Array[Any]
    offset: i32
    strides: tuple[i32, ...]
    length: i32
    features: Const[int]
    run: Const[int]
    group: Const[int]  # of the query's heads, which share one of these

    @func
    def row(self, batch: int, head: int, token: int) -> Any:
        """Where it starts, in runs. Past the end, the last is repeated."""
        start = (
            self.offset + batch * self.strides[0] + (head // self.group if self.group > 1 else head) * self.strides[1]
        )
        return start // self.run + min(token, self.length - 1) * (self.strides[2] // self.run)

    @func
    def read(self, row: int, feature: int, dtype: Any) -> Any:
        return read_run(self.data, self.run, row + feature // self.run, dtype)

    @func
    def part(self, batch: int, head: int, first: int, count: int, number: int, width: int) -> Any:
        """A tile of some tokens, with one of the parts into which `width` cuts their features."""
        start = number * width if width < self.features else 0
        shape = (
            min(self.length - first, count),
            width if self.features % width == 0 else min(self.features - start, width),
        )
        # These are multiples of a run, which the compiler has to see in order to load vectors.
        offset, stride = self.row(batch, head, first) * self.run + start, self.strides[2] // self.run * self.run
        return as_strided(self.data, offset, shape, (stride, 1))

    @func
    def tile(self, batch: int, head: int, first: int, count: int) -> Any:
        return self.part(batch, head, first, count, 0, self.features)


class Problem(NamedTuple):
    out: Array[Any]
    query: Heads
    key: Heads
    value: Heads
    masks: tuple[Strided, ...]  # none or one
    lasts: tuple[Strided, ...]  # the same. With a cache, each row's last key, which a causal mask gives the last query.
    batch: i32
    heads: i32
    scale: f32
    is_causal: Const[bool]
    has_tokens_first: Const[bool]  # whether `out` is `(batch, queries, heads, features)`
    dropouts: tuple[Dropout, ...] = ()  # none or one
    # The same, for a backward pass: `(batch, heads, 2, queries)`, with each query's reference and 1 over its total. One
    # logsumexp would not do, since a mask's huge constant leaves no bits for the total.
    statistics: tuple[Array[f32], ...] = ()

    def in_quads(self) -> Problem:
        query, key, value = (heads._replace(run=QUAD) for heads in (self.query, self.key, self.value))
        return self._replace(query=query, key=key, value=value)

    def cubes(self, queries_each: int) -> int:
        return self.batch * self.heads * -(-self.query.length // queries_each)

    def described(self, launcher: Launcher, tiling: str, products: int = 2) -> Launcher:
        sizes = self.batch, self.heads, self.query.length, self.key.length
        flops = products * math.prod(sizes) * (self.key.features + self.value.features)
        return described(launcher, flops, "{}x{}x{}x{}, " + tiling, sizes=sizes)

    @func
    def for_row(self, batch: int) -> Any:
        """With keys and values that end where this row of a cache does, so that nothing beyond is read."""
        if len(self.lasts) == 0:
            return self
        length = max(0, min(self.lasts[0].at(batch), self.key.length - 1) + 1)
        return self._replace(key=self.key._replace(length=length), value=self.value._replace(length=length))

    @func
    def own_key(self, query: int) -> Any:
        return query + self.key.length - self.query.length if len(self.lasts) > 0 else query

    @func
    def score(self, product: float, batch: int, head: int, query: int, key: int) -> Any:
        """Minus infinity for a key that is hidden, or past the end."""
        score, is_seen = product * self.scale, key < self.key.length
        if self.is_causal:
            is_seen &= key <= self.own_key(query)
        for mask in self.masks:
            found = mask.at(batch, head, min(query, self.query.length - 1), min(key, self.key.length - 1))
            if mask.data.dtype.is_float:
                score += added_by(found, mask.data.dtype)
            else:
                is_seen &= found
        return score if is_seen else -math.inf

    @func
    def keys_seen(self, last_query: int) -> Any:
        return min(self.key.length, self.own_key(last_query) + 1) if self.is_causal else self.key.length

    @func
    def result_row(self, batch: int, head: int, query: int) -> Any:
        if self.has_tokens_first:
            return ((batch * self.query.length + query) * self.heads + head) * self.value.features
        return ((batch * self.heads + head) * self.query.length + query) * self.value.features

    @func
    def result(self) -> Heads:
        queries, features = self.query.length, self.value.features
        strides = (features, self.heads * features) if self.has_tokens_first else (queries * features, features)
        run = math.gcd(features, 2 * QUAD)
        return Heads(self.out, 0, (self.heads * queries * features, *strides), queries, features, run, 1)

    @func
    def keep(self, batch: int, head: int, query: int, reference: float, total: float) -> None:
        for statistics in self.statistics:
            if query < self.query.length:
                at = (batch * self.heads + head) * 2 * self.query.length + query
                statistics[at], statistics[at + self.query.length] = reference, share_of_total(total)

    @func
    def made_up(self, kept: Any) -> Any:
        """Scaled to make up for what dropout took."""
        for dropout in self.dropouts:
            kept = kept * dropout.scale
        return kept


class Method(Protocol):
    """A kernel with its settings."""

    def launch(self, problem: Problem) -> None: ...


@func
def added_by(mask: float, dtype: Any) -> Any:
    return WIDE_MASKED if dtype is F16 and f32(mask) == HALF_MASKED else f32(mask)


@func
def greater(a: float, b: float) -> Any:
    """A NaN score need not win, since its weight is NaN whatever the reference."""
    return a if a > b else b


@func
def weight(score: float, reference: float) -> Any:
    """The reference is never minus infinity, so a hidden key weighs nothing."""
    return native("exp2", fma(reference, -1, score) * LOG2_E)  # a difference would be hidden from the driver


@func
def share_of_total(total: float) -> Any:
    """A query that sees no key gets zeros."""
    return 1 / maximum(total, 1e-30)


LOWEST = -3.4028234663852886e38  # the reference of a query that has seen no key


def order_like(operand: Layout) -> Shape | None:
    """The result lies as a projection gave the query, and so as the projection after it reads."""
    return _TOKENS_FIRST if operand.longest_run(3) > 1 and not operand.is_dense else None


def heads_of(view: View, query_heads: int) -> Heads:
    shape, strides, offset = view.layout
    group = 1 if shape[1] == query_heads else query_heads // shape[1]
    return Heads(view.array, offset, strides[:3], shape[2], shape[3], view.longest_run(3), group)


def describe(out: Dense, query: View, key: View, value: View, others: Sequence[View], scoring: Scoring) -> Problem:
    """The others are a mask, if there is one, and then a cache's lasts or dropout's seeds."""
    batch, heads, queries, _ = query.layout.shape
    count, scores = (
        len(others) - bool(scoring.is_cached or scoring.dropout),
        (batch, heads, queries, key.layout.shape[2]),
    )
    masks = tuple(strided(view, scores) for view in others[:count])
    lasts = tuple(strided(view, (batch,)) for view in others[count:] if scoring.is_cached)
    rate = scoring.dropout
    dropouts = tuple(Dropout(strided(view), rate, scoring.scale_of_kept) for view in others[count:] if rate)
    operands = heads_of(query, heads), heads_of(key, heads), heads_of(value, heads)
    settings = scoring.scale, scoring.is_causal, order_like(query.layout) is not None
    return Problem(cast("Array[Any]", out), *operands, masks, lasts, batch, heads, *settings, dropouts)
