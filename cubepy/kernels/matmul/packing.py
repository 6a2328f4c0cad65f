"""Weights kept as small integers and their scales, which kernels unpack as they read."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, cast

from cubepy.dsl.annotations import Array, Const, f32, i32, u32
from cubepy.dsl.function import func
from cubepy.dsl.intrinsics import index
from cubepy.dsl.types import U32, ScalarType
from cubepy.kernels.divisors import Divisor, divisor
from cubepy.kernels.elementwise import contiguous
from cubepy.kernels.layout import View, unravel
from cubepy.kernels.matmul.operands import Axis, filled
from cubepy.kernels.matmul.weight_formats import FLOATS, WeightFormat
from cubepy.runtime.arrays import Dense
from cubepy.runtime.launch.kernel import kernel

WORD, BYTE = 32, 8  # bits


class Packing(NamedTuple):
    depth: int  # elements in a row
    format: WeightFormat
    block: int  # elements that share a scale
    dtype: ScalarType  # of the values

    @property
    def words(self) -> int:
        """That a row's codes need."""
        return -(-self.depth * self.format.bits // WORD)

    @property
    def table_lengths(self) -> tuple[int, ...]:
        """Of a row of each."""
        blocks = -(-self.depth // self.block)
        return tuple(blocks if bits == FLOATS else -(-blocks * bits // BYTE) for bits in self.format.tables)


class Table(NamedTuple):
    data: Array[Any]
    length: i32  # of a row
    bits: Const[int]

    @func
    def number(self, start: int, block: int) -> f32:
        if self.bits == FLOATS:
            return f32(self.data[start + block])
        byte, shift = divmod(u32(block) * self.bits, BYTE)
        return f32(u32(self.data[start + i32(byte)]) >> shift & 2**self.bits - 1)


class Packed(NamedTuple):
    """An operand of a matmul. Each batch has the `outer` rows after those of the last."""

    codes: Array[u32]
    tables: tuple[Table, ...]
    first: i32
    outer: i32
    words: i32
    block: Divisor
    format: Const[WeightFormat]
    inner: Const[Axis]
    run: Const[int]

    @func
    def line(self, batch: int, outer: int) -> Any:
        row = self.first + batch * self.outer + min(outer, self.outer - 1)
        return row * self.words, tuple(row * table.length for table in self.tables)

    @func
    def load(self, line: Any, k: int, is_wanted: bool, dtype: Any) -> Any:
        return self.unpacked(line, k, dtype) if is_wanted else filled(dtype, self.run, (0,))

    @func
    def unpacked(self, line: Any, k: int, dtype: Any) -> Any:
        bits, block = self.format.bits, self.block.divmod(k)[0]
        per_word, integer = WORD // bits, i32 if self.format.is_signed else u32
        shared = tuple(table.number(start, block) for table, start in zip(self.tables, line[1], strict=True))
        words = tuple(
            integer(self.codes[line[0] + (k + n) // per_word] >> u32((k + n) % per_word * bits))
            for n in range(0, self.run, per_word)
        )
        # Shifting a code to the top of its word, and back, spreads its sign if it has one.
        tops = tuple(words[n // per_word] << (WORD - bits * (n % per_word + 1)) for n in range(self.run))
        weights = tuple(self.format.weight(bits, f32(top >> (WORD - bits)), *shared) for top in tops)
        return filled(dtype, self.run, weights)


class PackedRows(NamedTuple):
    """Neighbouring rows of a packed matrix."""

    arrays: Sequence[View]  # the codes, as words or bytes, and then the tables
    packing: Packing
    first: int
    rows: int

    def operand(self, groups: int) -> Packed:
        depth, form, block, _ = packing = self.packing
        run = next(run for run in (8, 4, 1) if depth % run == 0 and block % run == 0)
        codes, *tables = (cast("Any", contiguous(view)) for view in self.arrays)
        rows, length = self.arrays[0].layout.shape
        words = length * codes.dtype.bits // WORD
        in_words: Any = Dense(codes.stream, codes.buffer, U32, (rows * words,))
        bound = tuple(map(Table, tables, packing.table_lengths, form.tables))
        return Packed(in_words, bound, self.first, self.rows // groups, words, divisor(block), form, Axis.DEPTH, run)


@kernel(checked=False)
def unpack_rows(out: Array[Any], packed: Packed, depth: i32) -> None:
    row, k = unravel(index(), (0, depth))
    out[index()] = packed.unpacked(packed.line(0, row), k, out.dtype)


def unpack(*arguments: Any) -> Dense:
    """The codes, the tables and the `Packing`."""
    *arrays, packing = arguments
    rows = arrays[0].layout.shape[0]
    out = Dense.empty(arrays[0].data.stream, packing.dtype, (rows * packing.depth,))
    packed = PackedRows(arrays, packing, 0, rows).operand(groups=1)._replace(run=1)
    unpack_rows.forall(out.shape[0])(out, packed, packing.depth)
    return out
