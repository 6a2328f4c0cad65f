"""Weights kept as small integers and their scales, which kernels unpack as they read."""

from __future__ import annotations

from typing import Any, NamedTuple, cast

from cubepy.dsl.annotations import Array, Const, f32, i32, u32
from cubepy.dsl.function import func
from cubepy.dsl.intrinsics import index
from cubepy.dsl.types import ScalarType
from cubepy.kernels.divisors import Divisor, divisor
from cubepy.kernels.elementwise import contiguous
from cubepy.kernels.layout import View, unravel
from cubepy.kernels.matmul.operands import Axis, filled
from cubepy.runtime.arrays import Dense
from cubepy.runtime.launch.kernel import kernel

WORD = 32  # bits


class Packing(NamedTuple):
    depth: int  # elements in a row
    bits: int
    block: int  # elements that share a scale
    dtype: ScalarType  # of the values

    @property
    def words(self) -> int:
        return -(-self.depth * self.bits // WORD)

    @property
    def blocks(self) -> int:
        return -(-self.depth // self.block)


class Packed(NamedTuple):
    """An operand of a matmul. Each batch has the `outer` rows after those of the last."""

    codes: Array[u32]
    scales: Array[Any]
    first: i32
    outer: i32
    words: i32
    blocks: i32
    block: Divisor
    bits: Const[int]
    inner: Const[Axis]
    run: Const[int]

    @func
    def line(self, batch: int, outer: int) -> Any:
        row = self.first + batch * self.outer + min(outer, self.outer - 1)
        return row * self.words, row * self.blocks

    @func
    def load(self, line: Any, k: int, is_wanted: bool, dtype: Any) -> Any:
        return self.unpacked(line, k, dtype) if is_wanted else filled(dtype, self.run, (0,))

    @func
    def unpacked(self, line: Any, k: int, dtype: Any) -> Any:
        per_word, scale = WORD // self.bits, f32(self.scales[line[1] + self.block.divmod(k)[0]])
        words = tuple(
            i32(self.codes[line[0] + (k + n) // per_word] >> u32((k + n) % per_word * self.bits))
            for n in range(0, self.run, per_word)
        )
        # Shifting a code to the top of its word, and back, spreads its sign.
        tops = tuple(words[n // per_word] << (WORD - self.bits * (n % per_word + 1)) for n in range(self.run))
        return filled(dtype, self.run, tuple(f32(top >> (WORD - self.bits)) * scale for top in tops))


class PackedRows(NamedTuple):
    """Neighbouring rows of a packed matrix."""

    codes: View
    scales: View
    packing: Packing
    first: int
    rows: int

    def operand(self, groups: int) -> Packed:
        depth, bits, block, _ = packing = self.packing
        run = next(run for run in (8, 4, 1) if depth % run == 0 and block % run == 0)
        codes, scales = (cast("Array[Any]", contiguous(view)) for view in (self.codes, self.scales))
        sizes = self.first, self.rows // groups, packing.words, packing.blocks, divisor(block)
        return Packed(codes, scales, *sizes, bits, Axis.DEPTH, run)


@kernel(checked=False)
def unpack_rows(out: Array[Any], packed: Packed, depth: i32) -> None:
    row, k = unravel(index(), (0, depth))
    out[index()] = packed.unpacked(packed.line(0, row), k, out.dtype)


def unpack(codes: View, scales: View, packing: Packing) -> Dense:
    rows = codes.layout.shape[0]
    out = Dense.empty(codes.data.stream, packing.dtype, (rows * packing.depth,))
    packed = PackedRows(codes, scales, packing, 0, rows).operand(groups=1)._replace(run=1)
    unpack_rows.forall(out.shape[0])(out, packed, packing.depth)
    return out
