"""GGUF's quantized formats. A file's blocks are taken apart as they load, so that kernels read aligned vectors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from cubepy.dsl.function import func
from cubepy.dsl.types import F16, HostArray
from cubepy.kernels.matmul.weight_formats import AffineFormat, WeightField, WeightFormat, scaled


class FileFormat(NamedTuple):
    format: WeightFormat
    weights: int  # in a block
    bytes: int
    fields_of: Callable[[HostArray], Sequence[HostArray]]  # from a row of bytes for each block


def _half(blocks: HostArray, at: int) -> HostArray:
    return blocks[:, at : at + 2].view(np.float16)


def _planes(data: HostArray, bits: int, stride: int) -> HostArray:
    """The lowest bits of `stride` bytes are neighbours, and then come the next bits of those bytes."""
    runs = np.ascontiguousarray(data).reshape(-1, stride)
    planes = [(runs >> shift & (1 << bits) - 1).view(f"V{stride}") for shift in range(0, 8, bits)]
    return np.concatenate(planes, axis=1).view(np.uint8)


def _six_bit_scales(blocks: HostArray) -> tuple[HostArray, ...]:
    """The scales and the minima of eight sub-blocks, and the two halves that those are multiples of.

    The first four of each are in their own bytes, whose top bits complete the nibbles of the last four.
    """
    scales, minima, nibbles = blocks[:, 4:8], blocks[:, 8:12], blocks[:, 12:16]
    whole = (np.hstack([x & 63, x >> 6 << 4 | low]) for x, low in ((scales, nibbles & 15), (minima, nibbles >> 4)))
    return *whole, _half(blocks, 0), _half(blocks, 2)


@func
def _q4_1(code: Any, scale: Any, minimum: Any) -> Any:
    return code * scale + minimum


@func
def _q5_0(low: Any, high: Any, scale: Any) -> Any:
    return (low + high * 16) * scale


@func
def _q5_1(low: Any, high: Any, scale: Any, minimum: Any) -> Any:
    return (low + high * 16) * scale + minimum


@func
def _q4_k(code: Any, scale: Any, minimum: Any, scale_step: Any, minimum_step: Any) -> Any:
    return code * (scale * scale_step) + -minimum * minimum_step


@func
def _q5_k(low: Any, high: Any, scale: Any, minimum: Any, scale_step: Any, minimum_step: Any) -> Any:
    return _q4_k(low + high * 16, scale, minimum, scale_step, minimum_step)


@func
def _q6_k(low: Any, high: Any, scale: Any, scale_step: Any) -> Any:
    return (low + high * 16) * (scale * scale_step)


_NIBBLE, _BIT, _HALF, _STEP = WeightField(4), WeightField(1), WeightField(F16, 32), WeightField(F16, 256)
_SUB_BLOCKS = WeightField(8, 32), WeightField(8, 32), _STEP, _STEP

_FORMATS = (
    FileFormat(
        AffineFormat("Q4_0", (WeightField(4, zero=8), _HALF), scaled), 32, 18,
        lambda b: (_planes(b[:, 2:], 4, 16), _half(b, 0)),
    ),
    FileFormat(
        AffineFormat("Q4_1", (_NIBBLE, _HALF, _HALF), _q4_1), 32, 20,
        lambda b: (_planes(b[:, 4:], 4, 16), _half(b, 0), _half(b, 2)),
    ),
    FileFormat(
        AffineFormat("Q5_0", (WeightField(4, zero=16), _BIT, _HALF), _q5_0), 32, 22,
        lambda b: (_planes(b[:, 6:], 4, 16), np.unpackbits(b[:, 2:6], bitorder="little"), _half(b, 0)),
    ),
    FileFormat(
        AffineFormat("Q5_1", (_NIBBLE, _BIT, _HALF, _HALF), _q5_1), 32, 24,
        lambda b: (_planes(b[:, 8:], 4, 16), np.unpackbits(b[:, 4:8], bitorder="little"), _half(b, 0), _half(b, 2)),
    ),
    FileFormat(
        AffineFormat("Q8_0", (WeightField(8, is_signed=True), _HALF), scaled), 32, 34,
        lambda b: (b[:, 2:], _half(b, 0)),
    ),
    FileFormat(
        AffineFormat("Q4_K", (_NIBBLE, *_SUB_BLOCKS), _q4_k), 256, 144,
        lambda b: (_planes(b[:, 16:], 4, 32), *_six_bit_scales(b)),
    ),
    FileFormat(
        AffineFormat("Q5_K", (_NIBBLE, _BIT, *_SUB_BLOCKS), _q5_k), 256, 176,
        lambda b: (_planes(b[:, 48:], 4, 32), _planes(b[:, 16:48], 1, 32), *_six_bit_scales(b)),
    ),
    FileFormat(
        AffineFormat("Q6_K", (WeightField(4, zero=32), WeightField(2), WeightField(8, 16, True), _STEP), _q6_k),
        256, 210,
        lambda b: (_planes(b[:, :128], 4, 64), _planes(b[:, 128:192], 2, 32), b[:, 192:208], _half(b, 208)),
    ),
)  # fmt: skip
FORMATS = {each.format.name: each for each in _FORMATS}
