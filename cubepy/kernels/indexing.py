"""Reads and writes at computed positions, along the middle one of three axes.

Positions have length 1 along an outer axis that shares them. A negative one reads 0 and writes nothing.
"""

from __future__ import annotations

import math
from typing import Any

from cubepy.dsl.annotations import Array, Const, i32
from cubepy.dsl.intrinsics import atomic_add, atomic_exchange, atomic_max, check_index, index, vector_type
from cubepy.dsl.types import I32, ScalarType
from cubepy.kernels.divisors import Divisor, divisor, unravel_by
from cubepy.kernels.elementwise import contiguous, narrow_index
from cubepy.kernels.heuristics.elementwise import gathered_part
from cubepy.kernels.layout import Shape, Strided, View, lanes_of, read_run, store_lanes, strided, unravel
from cubepy.runtime.arrays import Dense
from cubepy.runtime.launch.kernel import kernel
from cubepy.runtime.profiling.metadata import described
from cubepy.runtime.sizes import symbols
from cubepy.runtime.stream import Stream


@kernel(checked=False)
def check_indices(out: Array[i32], indices: Array[Any], length: i32, lowest: i32, what: Const[str]) -> None:
    i = index()
    given = narrow_index(indices[i])
    if lowest <= given < length:
        out[i] = given + length if given < 0 else given
    else:
        check_index(indices[i], length, what)
        out[i] = -1


def checked_positions(indices: View, length: int, lowest: int, what: str) -> Dense:
    """Negative indices count from the end. One outside `range(lowest, length)` is a `BoundsError`, and gives -1."""
    source = contiguous(indices)
    out = Dense.empty(source.stream, I32, source.shape)
    check_indices.forall(*source.shape)(out, source, length, lowest, what)
    return out


@kernel(checked=False)
def gather_rows(
    out: Array[Any], x: Strided, positions: Strided, sizes: tuple[Divisor, Divisor], shape: Const[tuple[int, int, int]]
) -> None:
    """A group moves a part of a row, whose `shape` is turns, units and lanes. `sizes` counts rows and parts."""
    turns, group_size, lanes = shape
    task, member = unravel(index(), (0, group_size))
    block, row, part = unravel_by(task, sizes)
    width, first = out.shape[2] // lanes, part * turns * group_size + member
    position, vectors = positions.at(block, row, first), tuple(first + turn * group_size for turn in range(turns))
    zeros = out.dtype(0) if lanes == 1 else vector_type(out.dtype, lanes)(out.dtype(0))
    loaded = (zeros,) * turns
    if position >= 0:
        places = tuple(x.position(block, position, min(vector, width - 1) * lanes) for vector in vectors)
        loaded = tuple(read_run(x.data, lanes, place // lanes, out.dtype) for place in places)
    for vector, values in zip(vectors, loaded, strict=True):
        if vector < width:
            store_lanes(out.flat, (block * out.shape[1] + row) * width + vector, lanes_of(values, lanes))


def gather(x: View, positions: View) -> Dense:
    blocks, _, columns = x.layout.shape
    _, count, own_columns = positions.layout.shape
    out = Dense.empty(x.data.stream, x.data.dtype, (blocks, count, columns))
    lanes = x.longest_run(-1) if own_columns == 1 else 1
    turns, group_size = gathered_part(symbols.lowest(columns) // lanes if own_columns == 1 else 1)
    parts, size = -(-(columns // lanes) // (turns * group_size)), 2 * blocks * count * columns * out.dtype.size
    described(gather_rows.forall(blocks * count * parts * group_size), bytes=size)(
        out, strided(x), strided(positions), (divisor(count), divisor(parts)), (turns, group_size, lanes)
    )
    return out


@kernel(checked=False)
def fill(out: Array[Any], value: i32) -> None:
    out.vectors(4)[index()] = vector_type(out.dtype, 4)(out.dtype(value))


def _filled(stream: Stream, dtype: ScalarType, shape: Shape, value: int) -> Dense:
    out = Dense.empty(stream, dtype, shape)
    fill.forall(-(-math.prod(shape) // 4))(out, value)
    return out


@kernel(checked=False)
def claim_positions(claims: Array[i32], positions: Strided, clears: Const[bool]) -> None:
    block, row, column = index()
    position = positions.at(block, row, column)
    if position >= 0:
        if clears:
            atomic_exchange(claims, (block, position, column), -1)
        else:
            atomic_max(claims, (block, position, column), row)


@kernel(checked=False)
def read_claims(out: Array[i32], claims: Array[i32], positions: Strided) -> None:
    block, row, column = index()
    position = positions.at(block, row, column)
    out[block, row, column] = claims[block, position, column] if position >= 0 else -1


def last_writers(positions: View, length: int) -> Dense:
    """For each row, the last one that names the same position, or -1. Only the positions named are touched."""
    shape, stream = positions.layout.shape, positions.data.stream
    claims, out = Dense.empty(stream, I32, (shape[0], length, shape[2])), Dense.empty(stream, I32, shape)
    size = 2 * math.prod(shape) * I32.size
    for clears in (True, False):
        described(claim_positions.forall(*shape), bytes=size)(claims, strided(positions), clears)
    described(read_claims.forall(*shape), bytes=size)(out, claims, strided(positions))
    return out


@kernel(checked=False)
def add_rows(out: Array[Any], values: Strided, positions: Strided) -> None:
    block, row, column = index()
    position = positions.at(block, row, column)
    if position >= 0:
        atomic_add(out, (block, position, column), values.at(block, row, column))


@kernel(checked=False)
def link_rows(heads: Array[i32], links: Array[i32], positions: Strided) -> None:
    """Chain the rows that name each position into a list, which -1 ends."""
    block, row, column = index()
    position = positions.at(block, row, column)
    if position >= 0:
        links[block, row, column] = atomic_exchange(heads, (block, position, column), row)


@kernel(checked=False)
def add_linked_rows(out: Array[Any], values: Strided, heads: Array[i32], links: Array[i32]) -> None:
    block, position, column = index()
    total, row = out.dtype(0), heads[block, position, column]
    while row >= 0:
        total += values.at(block, row, column)
        row = links[block, row, column]
    out[block, position, column] = total


def scatter_sum(values: View, positions: View, length: int) -> Dense:
    """For each of `length` positions, the sum of the values that name it. They have 32 or 64 bits."""
    stream, dtype, shape = values.data.stream, values.data.dtype, values.layout.shape
    result = (shape[0], length, shape[2])
    if dtype.size == 4:
        out = _filled(stream, dtype, result, 0)
        add_rows.forall(*shape)(out, strided(values), strided(positions))
        return out
    # There are no 64-bit atomics.
    heads, links = _filled(stream, I32, result, -1), Dense.empty(stream, I32, shape)
    link_rows.forall(*shape)(heads, links, strided(positions))
    out = Dense.empty(stream, dtype, result)
    add_linked_rows.forall(*result)(out, strided(values), heads, links)
    return out
