"""Weights of a few bits, in blocks that share a scale. They are read as the file holds them."""

from __future__ import annotations

from cubepy.dsl.types import I32, U8
from cubepy.errors import ShapeError
from cubepy.importers.onnx.contrib import contrib
from cubepy.importers.onnx.ops.elementwise import wide
from cubepy.importers.onnx.ops.indexing import iota
from cubepy.importers.onnx.ops.linear import wide_matmul
from cubepy.importers.onnx.ops.quantization import spread
from cubepy.kernels.matmul import weight_formats
from cubepy.tensors import Tensor
from cubepy.tensors.ops import checks, gathering, packing, views

_BITS = (2, 4, 8)


def _as_rows(name: str, x: Tensor, rows: int, length: int) -> Tensor:
    if x.size != rows * length:
        raise ShapeError(f"its `{name}` must have {rows} rows of {length}, and has shape {x.shape}")
    return x.reshape(rows, length)


@contrib(
    "MatMulNBits", only={"bits": _BITS, "weight_prepacked": (0,), "accuracy_level": tuple(range(5))}, unread=("g_idx",)
)
def packed_matmul(
    a: Tensor,
    codes: Tensor,
    scales: Tensor,
    zero_points: Tensor | None = None,
    g_idx: None = None,
    bias: Tensor | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
) -> Tensor:
    """`accuracy_level` allows `a` to be rounded, and does not ask for it."""
    blocks = -(-K // checks.as_integer("block_size", block_size, 16))
    tables, form = [_as_rows("scales", scales, N, blocks)], weight_formats.offset(bits, block_size)
    if zero_points is not None:
        is_packed = not zero_points.dtype.is_float
        tables.append(_as_rows("zero_points", zero_points, N, -(-blocks * bits // 8) if is_packed else blocks))
        form = weight_formats.affine(bits, block_size, is_packed)
    rows = _as_rows("B", codes, N, blocks * block_size * bits // 8)
    y = wide_matmul(a, packing.unpacked([rows, *tables], (N, K), form, a.dtype).T)
    return y if bias is None else y + bias


def _fields(packed: Tensor, bits: int) -> Tensor:
    """Those of each byte along the last axis, from the lowest bits up."""
    fields = packed.astype(I32)[..., None] >> iota(8 // bits) * bits & (1 << bits) - 1
    return fields.reshape(*packed.shape[:-1], packed.shape[-1] * (8 // bits))


@contrib("GatherBlockQuantized", typed_like=2, only={"bits": _BITS})
def packed_gather(
    data: Tensor,
    indices: Tensor,
    scales: Tensor,
    zero_points: Tensor | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Tensor:
    """Only what is taken is unpacked. Data of the types int4 and uint4 arrives as i8, unless it was packed as uint8."""
    axis, along = checks.as_axis(gather_axis, data.shape), checks.as_axis(quantize_axis, data.shape)
    per_byte, block = 8 // bits if data.dtype is U8 else 1, checks.as_integer("block_size", block_size, 1)
    shape = views.with_length(data.shape, data.ndim - 1, data.shape[-1] * per_byte)
    if scales.shape != views.with_length(shape, along, -(-shape[along] // block)):
        raise ShapeError(f"scales of shape {scales.shape} do not fit blocks of {block} in data of shape {shape}")
    if per_byte > 1 and axis == data.ndim - 1:
        raise ShapeError("it cannot gather along the axis in which its codes share bytes")
    positions = gathering.as_positions(data._node.queue, indices, shape[axis])

    def taken(x: Tensor, at: Tensor) -> Tensor:
        rows = gathering.rows_at(x, at.reshape(at.size), axis)
        return _fields(rows, bits) if x.dtype is U8 else rows

    def for_each_code(table: Tensor) -> Tensor:
        if along == axis:
            return taken(table, positions // block)
        rows = taken(table, positions)
        return spread(rows if table.dtype is not U8 else rows[..., : scales.shape[-1]], codes, along, block)

    codes = taken(data, positions).astype(I32)
    zero = (1 << bits - 1) * (data.dtype is U8) if zero_points is None else for_each_code(zero_points)
    values = (codes - zero) * wide(for_each_code(scales))
    return values.reshape(*shape[:axis], *indices.shape, *shape[axis + 1 :]).astype(scales.dtype)
