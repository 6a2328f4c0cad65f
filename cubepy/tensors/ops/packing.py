"""Weights of a few bits. Matmuls and convolutions read them as they are, and any other op unpacks them first.

A weight is a matrix with a row for each item of its first axis. A row holds the further axes and then the second,
as a convolution's taps and then its input channels. It is cut into blocks, and a `WeightFormat` makes an element from
its code and its block's numbers in some tables, such as a scale. Codes fill u32 words or bytes from the lowest bits up,
and each row starts a word.

Rows unpack independently, so an embedding can gather rows of the codes and the tables, and unpack only those.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from cubepy.dsl.types import F32, U8, U32, HostArray, ScalarType
from cubepy.errors import ArgumentError, DTypeError, ShapeError
from cubepy.kernels.layout import Shape, channels_last, inverse
from cubepy.kernels.matmul.packing import WORD, Packing, unpack
from cubepy.kernels.matmul.weight_formats import FLOATS, WeightFormat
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


def _fields(packed: HostArray, bits: int, is_signed: bool = False) -> HostArray:
    tops = np.ascontiguousarray(packed).view(np.uint8)[:, :, None] << np.arange(8 - bits, -1, -bits, dtype=np.uint8)
    fields: HostArray = (tops.view(np.int8) if is_signed else tops) >> (8 - bits)
    return fields.reshape(len(packed), tops.shape[1] * tops.shape[2])


def _in_numpy(codes: HostArray, *rest: Any) -> Any:
    *tables, (depth, form, block, _) = rest
    numbers = (each if bits == FLOATS else _fields(each, bits) for each, bits in zip(tables, form.tables, strict=True))
    shared = (each.astype(np.float32).repeat(min(block, depth), axis=1)[:, :depth] for each in numbers)
    return form.weight(form.bits, _fields(codes, form.bits, form.is_signed)[:, :depth].astype(np.float32), *shared)


UNPACK = Unpacking(
    "unpack",
    result=lambda codes, *rest: ((codes.shape[0], rest[-1].depth), rest[-1].dtype),
    numpy=_in_numpy,
    gradient=None,
    launch=unpack,
)


def unpacked(
    codes: Tensor, tables: Sequence[Tensor], shape: Shape, form: WeightFormat, block: int, dtype: ScalarType = F32
) -> Tensor:
    """The weight of `shape`, from a row of codes and a row of each table for each of its rows.

    It is read fastest if a block and a row are multiples of 8.
    """
    if form.bits not in (2, 4, 8) or len(shape) < 2 or block < 1:
        raise ArgumentError(f"a weight of shape {shape} cannot have codes of {form.bits} bits in blocks of {block}")
    kinds = [FLOATS if table.dtype.is_float else table.dtype for table in tables]
    if codes.dtype not in (U32, U8) or kinds != [bits and U8 for bits in form.tables]:
        found = ", ".join(str(each.dtype) for each in (codes, *tables))
        raise DTypeError(f"packed codes are u32 or u8, their scales floats, and packed tables u8, not {found}")
    packing = Packing(math.prod(shape[1:]), form, block, dtype)
    words, rest = divmod(math.prod(codes.shape[1:]) * codes.dtype.bits, WORD)
    wanted = [(shape[0], length) for length in packing.table_lengths]
    if codes.shape[:-1] != shape[:1] or rest or words < packing.words or [each.shape for each in tables] != wanted:
        raise ShapeError(
            f"a weight of shape {shape} needs rows of {packing.words} words and tables of {wanted}, "
            f"not {[each.shape for each in (codes, *tables)]}"
        )
    order = channels_last(len(shape))
    rows = apply(UNPACK, [codes, *tables], packing)
    return apply(views.PERMUTE, [apply(views.RESHAPE, [rows], tuple(shape[axis] for axis in order))], inverse(order))
