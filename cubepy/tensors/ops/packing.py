"""Weights of 8 or 4 bits. Matmuls and convolutions read them as they are, and any other op unpacks them first.

A weight is a matrix with a row for each item of its first axis. A row holds the further axes and then the second,
as a convolution's taps and then its input channels. It is cut into blocks, and an element is its signed code times
its block's scale. Codes fill u32 words from the lowest bits up, and each row starts a word.

Rows unpack independently, so an embedding can gather rows of the codes and the scales, and unpack only those.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from cubepy.dsl.types import F32, U32, HostArray, ScalarType
from cubepy.errors import ArgumentError, DTypeError, ShapeError
from cubepy.kernels.layout import Shape, channels_last, inverse
from cubepy.kernels.matmul.packing import WORD, Packing, unpack
from cubepy.tensors.graph import Unpacking
from cubepy.tensors.ops import views
from cubepy.tensors.tensor import Tensor, apply


def as_rows(weight: HostArray) -> HostArray:
    """The matrix whose elements `pack` is given codes for."""
    return weight.transpose(channels_last(weight.ndim)).reshape(len(weight), math.prod(weight.shape[1:]))


def pack(codes: HostArray, bits: int) -> HostArray:
    """The words of a matrix of integers that fit in `bits`."""
    per_word = WORD // bits
    padded = np.pad(codes.astype(np.int64) % (1 << bits), ((0, 0), (0, -codes.shape[1] % per_word)))
    fields = padded.reshape(len(codes), padded.shape[1] // per_word, per_word) << np.arange(0, WORD, bits)
    words: HostArray = fields.sum(axis=2).astype(np.uint32)
    return words


def _in_numpy(words: HostArray, scales: HostArray, packing: Packing) -> Any:
    depth, bits, block, _ = packing
    tops = words[:, :, None] << np.arange(WORD - bits, -1, -bits, dtype=np.uint32)
    codes = (tops.view(np.int32) >> (WORD - bits)).reshape(len(words), packing.words * (WORD // bits))[:, :depth]
    return codes.astype(np.float32) * scales.astype(np.float32).repeat(block, axis=1)[:, :depth]


UNPACK = Unpacking(
    "unpack",
    result=lambda words, scales, packing: ((words.shape[0], packing.depth), packing.dtype),
    numpy=_in_numpy,
    gradient=None,
    launch=unpack,
)


def unpacked(codes: Tensor, scales: Tensor, shape: Shape, bits: int, block: int, dtype: ScalarType = F32) -> Tensor:
    """The weight of `shape`, from `pack`'s words and a row of scales for each of its rows.

    A block is at most a row. It is read fastest if it and the row are multiples of 8.
    """
    if bits not in (4, 8) or len(shape) < 2 or not 1 <= block <= math.prod(shape[1:]):
        raise ArgumentError(f"a weight of shape {shape} cannot have codes of {bits} bits in blocks of {block}")
    if codes.dtype is not U32 or not scales.dtype.is_float:
        raise DTypeError(f"packed codes are u32 and their scales floats, not {codes.dtype} and {scales.dtype}")
    packing = Packing(math.prod(shape[1:]), bits, block, dtype)
    if (codes.shape, scales.shape) != (wanted := ((shape[0], packing.words), (shape[0], packing.blocks))):
        raise ShapeError(
            f"a weight of shape {shape} needs codes and scales of {wanted}, not {codes.shape, scales.shape}"
        )
    order = channels_last(len(shape))
    rows = apply(UNPACK, [codes, scales], packing)
    return apply(views.PERMUTE, [apply(views.RESHAPE, [rows], tuple(shape[axis] for axis in order))], inverse(order))
