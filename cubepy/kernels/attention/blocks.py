"""What attention's tile kernels share: a block of the scores, with its mask and its dropout."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from cubepy.dsl.annotations import Const, f32, u32
from cubepy.dsl.function import func
from cubepy.dsl.intrinsics import index
from cubepy.dsl.mathematics import where
from cubepy.dsl.random import threefry, to_unit_interval
from cubepy.dsl.tile_intrinsics import arange, as_strided, vectorized
from cubepy.kernels.attention.problem import Problem, added_by


@dataclass(frozen=True)
class Blocks:
    rows: int  # the tokens for which a cube has results
    step: int  # the tokens of the other side that it meets in a turn
    width: int  # the features of its results. The cubes for the other features compute the scores again.

    def __str__(self) -> str:
        return f"tiles of {self.rows}x{self.step}x{self.width}"

    def grid(self, problem: Problem, heads: int, tokens: int, features: int) -> tuple[int, int, int, int]:
        """For `own_block`."""
        blocks = -(-tokens // self.rows)
        middle = (blocks, heads) if problem.is_causal else (heads, blocks)
        return problem.batch, *middle, -(-features // self.width)


@func
def own_block(problem: Problem) -> tuple[int, int, int, int]:
    """The batch, head, block and part. Under a causal mask, every head's longest block starts before any short one."""
    batch, outer, inner, part = index()
    return (batch, inner, outer, part) if problem.is_causal else (batch, outer, inner, part)


@func
def _is_kept(position: Any, key_low: Any, key_high: Any, draw: Any, rate: float) -> Any:
    """As `dropout` decides it for the element at that position."""
    return to_unit_interval(threefry(key_low, key_high, u32(position), draw)[0]) >= rate


class Block(NamedTuple):
    """The scores of some queries from `top` for some keys from `first`. Transposed, it has a row for each key."""

    batch: int
    head: int
    top: int
    first: int
    is_transposed: Const[bool] = False

    @func
    def oriented(self, pair: Any) -> Any:
        """Of what queries have and what keys have, or of rows and columns: it is its own inverse."""
        return pair[::-1] if self.is_transposed else pair

    @func
    def positions(self, tile: Any) -> Any:
        """The query and the key of each element."""
        down, across = self.oriented((self.top, self.first))
        return self.oriented(((down + arange(tile.shape[0]))[:, None], across + arange(tile.shape[1])))

    @func
    def scores(self, problem: Problem, products: Any) -> Any:
        """As `Problem.score`. Only a block on the diagonal pays for a causal mask."""
        scores = products * problem.scale
        for mask in problem.masks:
            corner = mask.position(self.batch, self.head, self.top, self.first)
            found = as_strided(mask.data, corner, products.shape, self.oriented(mask.strides[2:]))
            if mask.data.dtype.is_float:
                scores = scores + vectorized(added_by, found, mask.data.dtype)
            else:
                scores = where(found, scores, -math.inf)
        if problem.is_causal and self.first + self.oriented(products.shape)[1] - 1 > problem.own_key(self.top):
            queries, keys = self.positions(products)
            scores = where(keys <= problem.own_key(queries), scores, -math.inf)
        return scores

    @func
    def dropped(self, problem: Problem, tiles: tuple[Any, ...]) -> Any:
        """Each with zeros where dropout takes a weight. The caller scales the rest."""
        for dropout in problem.dropouts:
            (queries, keys), head = self.positions(tiles[0]), self.batch * problem.heads + self.head
            positions = (head * problem.query.length + queries) * problem.key.length + keys
            # Positions wrap if there are over 2 ** 32 scores, so later heads have keys of their own.
            lap = u32(head) // max(u32(0xFFFFFFFF) // u32(problem.query.length) // u32(problem.key.length), u32(1))
            key_low, key_high, draw = dropout.seeds.at(0), dropout.seeds.at(1), dropout.seeds.at(2)
            is_kept = vectorized(_is_kept, positions, key_low, key_high ^ lap, draw, dropout.rate)
            tiles = tuple(where(is_kept, tile, f32(0)) for tile in tiles)
        return tiles
