"""The shared-memory tile of an operand, which a cube multiplies in one step. Its units fetch it together, as vectors.

A step fetches the next tile, multiplies this one, and stages what it fetched. Were the staging in the next step,
NVIDIA's compiler would put the loads off until then, and nothing would overlap them.
"""

from __future__ import annotations

from typing import Any

from cubepy.dsl.function import func
from cubepy.dsl.intrinsics import CUBE_DIM, UNIT_POS, vector_type
from cubepy.kernels.matmul.operands import Axis, Operand, load_vector, own_lines

LANES = 8  # halves in 16 bytes


@func
def vector_position(turn: int, width: int, lanes: int) -> tuple[int, int]:
    """The line, and the place along it, of the vector that this unit moves in `turn`."""
    per_line = width // lanes
    if (per_line, lanes) == (4, 8) and CUBE_DIM % 32 == 0:
        # Eight units write shared memory at once. Of padded lines this short, those four apart use different banks.
        return turn * (CUBE_DIM // 4) + (UNIT_POS >> 5 << 3 | UNIT_POS & 4 | UNIT_POS >> 3 & 3), UNIT_POS % 4 * lanes
    if CUBE_DIM % per_line == 0:  # in this form, compilers see that turns differ by a constant
        return turn * (CUBE_DIM // per_line) + UNIT_POS // per_line, UNIT_POS % per_line * lanes
    return (turn * CUBE_DIM + UNIT_POS) // per_line, (turn * CUBE_DIM + UNIT_POS) % per_line * lanes


@func
def _long_run_position(turn: int, lines: int, width: int, lanes: int) -> tuple[int, int]:
    """Two neighbours share a line of the cache. The next two take another of the tile, and so other banks."""
    together = min(2, width // lanes)
    pair, within = divmod(turn * CUBE_DIM + UNIT_POS, together)
    return pair % lines, (pair // lines * together + within) * lanes


@func
def vector_positions(lines: int, width: int, lanes: int) -> Any:
    """Runs of over `LANES` must fill the tile evenly."""
    turns = range(-(-lines * width // (lanes * CUBE_DIM)))
    if lanes > LANES:
        return tuple(_long_run_position(turn, lines, width, lanes) for turn in turns)
    return tuple(vector_position(turn, width, lanes) for turn in turns)


@func
def is_in_tile(turn: int, line: int, lines: int, width: int, lanes: int) -> Any:
    """Only the last turn can have more units than vectors."""
    return (turn + 1) * CUBE_DIM * lanes <= lines * width or line < lines


@func
def shared_tile_shape(operand: Operand, extent: int, depth: int) -> tuple[int, int]:
    """Lines, and elements in each, as they lie in memory."""
    return (extent, depth) if operand.inner is Axis.DEPTH else (depth, extent)


@func
def own_share(operand: Operand, batch: int, first: int, extent: int, depth: int, lanes: int) -> Any:
    """For each vector that this unit moves into every tile: its lines, and its depth within the tile."""
    lines, width = shared_tile_shape(operand, extent, depth)
    # A unit with no vector left fetches the last line again, since one beyond the tile may lie beyond the operand.
    places = tuple(
        (line if is_in_tile(turn, line, lines, width, lanes) else lines - 1, along)
        for turn, (line, along) in enumerate(vector_positions(lines, width, lanes))
    )
    oriented = tuple(place if operand.inner is Axis.DEPTH else place[::-1] for place in places)
    return tuple((own_lines(operand, batch, first + outer, lanes), k) for outer, k in oriented)


@func
def fetch_share(operand: Operand, share: Any, start: int, end: Any, lanes: int, dtype: Any) -> Any:
    """`end` is None if the tile is known to lie before it."""
    return tuple(load_vector(operand, lines, start + k, end, lanes, dtype) for lines, k in share)


@func
def prefetch_share(operand: Any, share: Any, start: int, end: Any, lanes: int, dtype: Any, is_packed: bool) -> Any:
    """The same, but packed weights stay so until `unpacked_share`, so that nothing waits for them meanwhile."""
    if is_packed:
        return tuple(operand.prefetch(lines, start + k, lanes, end)[0] for lines, k in share)
    return fetch_share(operand, share, start, end, lanes, dtype)


@func
def _unpacked_run(operand: Any, run: Any, k: int, end: int, kind: Any) -> Any:
    firsts = tuple(range(0, operand.run, LANES))
    vectors = tuple(kind(0) for _ in firsts)
    if k < end:
        weights = operand.unpacked(run, k, operand.run)
        vectors = tuple(kind(*weights[first : first + LANES]) for first in firsts)
    return vectors


@func
def unpacked_share(operand: Any, share: Any, fetched: Any, start: int, end: int, dtype: Any) -> Any:
    """As vectors of `LANES`, of which a run may have several."""
    kind, pairs = vector_type(dtype, LANES), tuple(zip(share, fetched, strict=True))
    return tuple(each for (_, k), run in pairs for each in _unpacked_run(operand, run, start + k, end, kind))
