"""Weights of a few bits. Matmuls and convolutions read them as they are, and any other op unpacks them first.

A weight is a matrix with a row for each item of its first axis. A row holds the further axes and then the second,
as a convolution's taps and then its input channels. A `WeightFormat` makes each element from its fields, such as a
code and a scale.

Rows unpack independently, so an embedding can gather rows of the arrays, and unpack only those.
"""

from __future__ import annotations

import itertools
import math
import weakref
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from cubepy.dsl.types import F32, U8, U32, HostArray, ScalarType, convert, from_storage, storage_dtype, to_storage
from cubepy.errors import ArgumentError, DTypeError, ShapeError
from cubepy.kernels.layout import Shape, channels_last, inverse
from cubepy.kernels.matmul.packing import WORD, Packing, unpack
from cubepy.kernels.matmul.weight_formats import WeightField, WeightFormat, numbers_for
from cubepy.tensors.graph import Unpacking
from cubepy.tensors.ops import splitting, views
from cubepy.tensors.tensor import Tensor, apply

_CHUNK = 1 << 17  # weights that NumPy unpacks at a time, so that they stay in the cache


def as_rows(weight: Any) -> Any:
    """The matrix of a tensor or an array."""
    return weight.transpose(channels_last(weight.ndim)).reshape(len(weight), math.prod(weight.shape[1:]))


def pack(codes: HostArray, bits: int) -> HostArray:
    """The words of a matrix of integers that fit in `bits`."""
    padded = np.zeros((len(codes), codes.shape[1] + -codes.shape[1] % (WORD // bits)), np.uint8)
    np.bitwise_and(codes.astype(np.uint8, copy=False), (1 << bits) - 1, out=padded[:, : codes.shape[1]])
    while bits < 8:  # neighbouring bytes merge
        pairs = padded.view(np.uint16)
        padded, bits = (pairs | pairs >> 8 - bits).astype(np.uint8), 2 * bits
    return padded.view(np.uint32)


def joined(packing: Packing, numbers: Sequence[HostArray]) -> HostArray:
    """The words of rows that hold every field, from a matrix of each field's numbers as they are stored."""
    *starts, length = packing.joined_starts
    words = np.zeros((len(numbers[0]), length), np.uint32)
    for field, start, values in zip(packing.format.fields, starts, numbers, strict=True):
        kind = field.kind
        stored = to_storage(convert(values, kind), kind) if isinstance(kind, ScalarType) else pack(values, kind)
        data = np.ascontiguousarray(stored).view(np.uint8)
        words.view(np.uint8)[:, 4 * start : 4 * start + data.shape[1]] = data
    return words


def _numbers(stored: HostArray, field: WeightField, count: int) -> HostArray:
    if stored.dtype.kind == "f":
        return stored.astype(np.float32)
    data, bits = np.ascontiguousarray(stored).view(np.uint8)[:, : -(-count * field.bits // 8)], field.bits
    if isinstance(field.kind, ScalarType):
        return from_storage(data.view(storage_dtype(field.kind)), field.kind).astype(np.float32)
    tops = np.stack([data << shift for shift in range(8 - bits, -1, -bits)], axis=2).reshape(len(data), -1)[:, :count]
    return ((tops.view(np.int8) if field.is_signed else tops) >> 8 - bits).astype(np.float32) - field.zero


def _in_numpy(*arguments: Any) -> Any:
    *arrays, packing = arguments
    depth, form, _ = packing
    if len(arrays) == 1:
        arrays = [arrays[0][:, start:] for start in packing.joined_starts[:-1]]
    out, step = np.empty((len(arrays[0]), depth), np.float32), max(1, _CHUNK // max(1, depth))
    for k in range(0, len(out) if depth else 0, step):
        numbers = []
        for field, array in zip(form.fields, arrays, strict=True):
            own = _numbers(array[k : k + step], field, numbers_for(depth, field))
            numbers.append(own.repeat(min(field.shared_by, depth), 1)[:, :depth] if field.shared_by > 1 else own)
        out[k : k + step] = form.unpack(*numbers)
    return out


UNPACK = Unpacking(
    "unpack",
    result=lambda codes, *rest: ((codes.shape[0], rest[-1].depth), rest[-1].dtype),
    numpy=_in_numpy,
    gradient=None,
    launch=unpack,
)
_UNPACK_BY_KERNEL = replace(UNPACK, numpy=None)  # a user's helper is in the kernel language, and may not take arrays


def _require_arrays(arrays: Sequence[Tensor], rows: int, packing: Packing) -> None:
    depth, form, _ = packing
    found = ", ".join(f"{each.dtype}{list(each.shape)}" for each in arrays)
    if len(arrays) == 1 and arrays[0].dtype is U32:
        fits = [arrays[0].shape == (rows, packing.joined_starts[-1])]
    else:
        pairs = list(zip(form.fields, arrays, strict=True))
        if not all(x.dtype.is_float if field.is_float else x.dtype in (U32, U8) for field, x in pairs):
            raise DTypeError(f"packed integers are u32 or u8, and their scales floats, not {found}")
        fits = [
            x.shape[:-1] == (rows,)
            and (
                x.shape[1] == numbers_for(depth, field)
                if field.is_float
                else x.shape[1] * x.dtype.bits >= numbers_for(depth, field) * field.bits
            )
            for field, x in pairs
        ]
    if not all(fits):
        raise ShapeError(f"{rows} rows of {depth} weights in {form.name} cannot be stored as {found}")


def _matrix(arrays: Sequence[Tensor], packing: Packing) -> Tensor:
    cuts, queue = splitting.row_cuts(arrays), arrays[0]._node.queue
    primitive = _UNPACK_BY_KERNEL if queue.runs_numpy and not packing.format.unpack._is_library else UNPACK
    if queue.runs_numpy:  # where the values are stored, and must fit too
        step = queue.limits.max_array_bytes // max(1, packing.depth * packing.dtype.size)
        cuts = sorted({*cuts, *range(0, cuts[-1], max(1, step))})
    if len(cuts) > 2:
        parts = ([splitting.rows_of(x, *span) for x in arrays] for span in itertools.pairwise(cuts))
        return splitting.stacked([_matrix(part, packing) for part in parts])
    first, *others = nodes = [x._node for x in arrays]
    if not queue.runs_numpy or any(node.buffer is None for node in nodes):
        return apply(primitive, arrays, packing)
    # NumPy cannot multiply packed weights, and to unpack takes longer than the product. So `cpu` keeps the values.
    key = packing, *map(weakref.ref, others)
    if first.unpacked is None or first.unpacked[0] != key:
        first.unpacked = key, apply(primitive, arrays, packing)._node
    return Tensor._of(first.unpacked[1])


def unpacked(arrays: Sequence[Tensor], shape: Shape, form: WeightFormat, dtype: ScalarType = F32) -> Tensor:
    """The weight of `shape`, from an array for each field or one that `joined` made.

    It is read fastest if its rows are multiples of 32.
    """
    if len(shape) < 2:
        raise ArgumentError(f"a packed weight has at least two axes, not shape {shape}")
    packing, order = Packing(math.prod(shape[1:]), form, dtype), channels_last(len(shape))
    _require_arrays(arrays, shape[0], packing)
    rows = apply(views.RESHAPE, [_matrix(arrays, packing)], tuple(shape[axis] for axis in order))
    return apply(views.PERMUTE, [rows], inverse(order))
