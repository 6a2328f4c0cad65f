"""Weight formats: how a code of a few bits, and the numbers that its block shares, make a weight."""

from __future__ import annotations

from typing import Any, NamedTuple

from cubepy.dsl.function import func

FLOATS = 0


class WeightFormat(NamedTuple):
    """Every matmul, convolution and look-up can read one."""

    bits: int  # of a code
    is_signed: bool
    # Each table has a number for each block. These are their bits, packed into bytes from the lowest up, or `FLOATS`.
    tables: tuple[int, ...]
    weight: Any  # a `@func` of the bits, a code and a number from each table, as f32. It also takes NumPy's arrays.


@func
def _scaled(bits: int, code: Any, scale: Any) -> Any:
    return code * scale


@func
def _from_middle(bits: int, code: Any, scale: Any) -> Any:
    return (code - 2 ** (bits - 1)) * scale


@func
def _from_zero_point(bits: int, code: Any, scale: Any, zero_point: Any) -> Any:
    return (code - zero_point) * scale


def symmetric(bits: int) -> WeightFormat:
    return WeightFormat(bits, True, (FLOATS,), _scaled)


def offset(bits: int) -> WeightFormat:
    """The middle code stands for zero."""
    return WeightFormat(bits, False, (FLOATS,), _from_middle)


def affine(bits: int, has_packed_zero_points: bool) -> WeightFormat:
    return WeightFormat(bits, False, (FLOATS, bits if has_packed_zero_points else FLOATS), _from_zero_point)
