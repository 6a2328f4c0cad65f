"""Packed weights as the operands of a matmul, which kernels unpack as they read.

A matrix has an array for each field of its format, or one array of words whose rows hold each field in turn. Numbers
fill words or bytes from the lowest bits up.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

from cubepy.dsl.annotations import Array, Const, f32, i32, u32
from cubepy.dsl.function import func
from cubepy.dsl.intrinsics import index
from cubepy.dsl.mathematics import bitcast, fma
from cubepy.dsl.polyfills.halves import f16_value
from cubepy.dsl.types import F16, U8, U32, ScalarType
from cubepy.kernels.elementwise import contiguous
from cubepy.kernels.layout import QUAD, View, read_lanes, unravel
from cubepy.kernels.matmul.operands import Axis, filled, within_edge
from cubepy.kernels.matmul.weight_formats import ROW, WeightField, WeightFormat, code_fields, has_runs_of, numbers_for
from cubepy.runtime.arrays import Dense
from cubepy.runtime.launch.kernel import kernel

WORD = 32  # bits
_FRACTION, _BIAS = 23, 127  # of an f32


class Packing(NamedTuple):
    depth: int  # weights in a row
    format: WeightFormat
    dtype: ScalarType  # of the weights

    @property
    def joined_starts(self) -> tuple[int, ...]:
        """The word at which each field starts in a row that holds them all, and last the row's length.

        Rows, and the fields that have a number for each weight, start at multiples of 16 bytes.
        """
        starts, end = [], 0
        for field in self.format.fields:
            starts.append(end + (-end % QUAD if field.shared_by == 1 else 0))
            end = starts[-1] + -(-numbers_for(self.depth, field) * field.bits // WORD)
        return (*starts, end + -end % QUAD)


@func
def _integer(word: u32, place: int, field: WeightField, zero: u32) -> f32:
    """The word's number at `place`, made by masking it into a float's fraction, since GPUs convert integers slowly.

    One shift serves a window of numbers. It is narrow, so that compilers which reorder sums lose nothing.
    `zero` is known only at run time, which keeps the exponent in a register. An instruction has room for one constant,
    so only then can it both mask and merge.
    """
    bits, window = field.bits, max(12, 2 * field.bits)
    first, within = divmod(place * bits, window)
    shift, at = _FRACTION - window - first * window, _FRACTION - window + within
    moved, sign = word << shift if shift >= 0 else word >> -shift, 1 << bits - 1 if field.is_signed else 0
    biased = bitcast(moved & (1 << bits) - 1 << at ^ (_BIAS + _FRACTION - at << _FRACTION | sign << at) + zero, f32)
    return f32(fma(biased, 1, -((1 << _FRACTION - at) + sign + field.zero)))  # `passes.sums` would pin a difference


@func
def _float(word: u32, place: int, field: WeightField) -> f32:
    if field.bits == WORD:
        return f32(bitcast(word, f32))
    return f16_value(word >> 16 * place & 0xFFFF) if field.kind is F16 else f32(bitcast(word >> 16 * place << 16, f32))


class Section(NamedTuple):
    """Where a field's numbers lie."""

    start: i32
    array: Const[int]
    lanes: Const[int]  # of the widest aligned load
    field: Const[WeightField]

    @func
    def fetch(self, data: Array[Any], row_start: int, k: int, run: int) -> Any:
        """The words or floats for a run of weights. Nothing here waits for them."""
        field = self.field
        count, first = numbers_for(run, field), 0 if field.shared_by == ROW else u32(k) // field.shared_by
        if data.dtype.is_float:
            return tuple(data[row_start + self.start + i32(first) + n] for n in range(count))
        per_element = data.dtype.bits // field.bits
        at = row_start + self.start + i32(first // per_element)
        if count < per_element:
            return (u32(data[at]),)
        lanes = min(self.lanes, count // per_element)
        loads = tuple(
            read_lanes(data, lanes, i32(u32(at) // lanes) + n, u32) for n in range(count // per_element // lanes)
        )
        return tuple(word for load in loads for word in load)

    @func
    def aligned(self, dtype: Any, fetched: Any, k: int, run: int) -> Any:
        """With the run's first number in the lowest bits."""
        field = self.field
        if dtype.is_float or field.shared_by == ROW or numbers_for(run, field) >= dtype.bits // field.bits:
            return fetched
        return (fetched[0] >> u32(k) // field.shared_by % (dtype.bits // field.bits) * field.bits,)

    @func
    def number(self, dtype: Any, fetched: Any, n: int) -> f32:
        """That of the run's weight `n`, where `dtype` is the array's."""
        place = numbers_for(n + 1, self.field) - 1
        if dtype.is_float:
            return f32(fetched[place])
        word, within = divmod(place, dtype.bits // self.field.bits)
        if self.field.is_float:
            return _float(fetched[word], within, self.field)
        return _integer(fetched[word], within, self.field, u32(self.start >> 31))


class Packed(NamedTuple):
    """An operand whose depth lies along the matrix's rows. Each batch has the `outer` rows after those of the last."""

    arrays: tuple[Array[Any], ...]
    pitches: tuple[i32, ...]
    sections: tuple[Section, ...]
    outer: i32
    format: Const[WeightFormat]
    dtype: Const[ScalarType]
    inner: Const[Axis]
    run: Const[int]

    @func
    def line(self, batch: int, outer: int) -> Any:
        row = batch * self.outer + min(outer, self.outer - 1)
        return tuple(row * pitch for pitch in self.pitches)

    @func
    def load(self, line: Any, k: int, is_wanted: bool, dtype: Any) -> Any:
        if not is_wanted:
            return filled(dtype, self.run, (0,))
        return filled(dtype, self.run, self.unpacked(self.fetch(line, k, self.run), k, self.run))

    @func
    def fetch(self, line: Any, k: int, run: int) -> Any:
        """A run, still packed. `k` is a multiple of its length."""
        return tuple(each.fetch(self.arrays[each.array], line[each.array], k, run) for each in self.sections)

    @func
    def prefetch(self, lines: Any, k: int, run: int, end: int) -> Any:
        """That of each line, or zeros from `end` on. With no branch, NVIDIA's compiler would put each load off."""
        fetched = tuple(tuple(tuple(w.dtype(0) for w in words) for words in self.fetch(line, 0, run)) for line in lines)
        if k < end:
            fetched = tuple(self.fetch(line, k, run) for line in lines)
        return fetched

    @func
    def aligned(self, fetched: Any, k: int, run: int) -> Any:
        pairs = tuple(zip(self.sections, fetched, strict=True))
        return tuple(each.aligned(self.arrays[each.array].dtype, words, k, run) for each, words in pairs)

    @func
    def unpacked(self, fetched: Any, k: int, run: int) -> Any:
        return self.weights(self.aligned(fetched, k, run), 0, run)

    @func
    def numbers(self, aligned: Any, n: int) -> Any:
        """Each field's, for the run's weight `n`."""
        pairs = tuple(zip(self.sections, aligned, strict=True))
        return tuple(each.number(self.arrays[each.array].dtype, words, n) for each, words in pairs)

    @func
    def code(self, aligned: Any, n: int) -> f32:
        """That of the run's weight `n`, in an affine format."""
        pairs = tuple(zip(self.sections, aligned, strict=True))[: len(code_fields(self.format))]
        code = f32(0)
        for place, (each, words) in enumerate(pairs[::-1]):
            number = each.number(self.arrays[each.array].dtype, words, n)
            code = fma(code, 1 << each.field.bits, number) if place else number
        return code

    @func
    def weights(self, fetched: Any, first: int, count: int) -> Any:
        """Some of an aligned run, as f32."""
        sections, fields = self.sections, range(len(self.sections))
        dtypes = tuple(self.arrays[each.array].dtype for each in sections)
        # A number that they all share is made once.
        is_shared = tuple(each.field.shared_by % count == 0 for each in sections)
        numbers = tuple(
            tuple(sections[j].number(dtypes[j], fetched[j], first + n) for n in range(1 if is_shared[j] else count))
            for j in fields
        )
        return tuple(f32(self.format.unpack(*tuple(each[n % len(each)] for each in numbers))) for n in range(count))


class PackedColumns(NamedTuple):
    """An operand whose depth goes down the matrix's columns, as in the gradient of a layer's input."""

    matrix: Packed
    outer: i32
    inner: Const[Axis]
    run: Const[int]

    @func
    def line(self, batch: int, outer: int) -> Any:
        return within_edge(self, outer)

    @func
    def load(self, line: int, k: int, is_wanted: bool, dtype: Any) -> Any:
        return self.matrix._replace(run=self.run).load(self.matrix.line(0, k), line, is_wanted, dtype)


def _in_rows(view: View) -> tuple[Dense, int, int]:
    """An array, where its first row starts, and its pitch. Bytes become words where they can."""
    data, layout = view
    pitch, start = layout.shape[1], layout.offset
    if not layout._replace(offset=0).is_dense:
        data, start = contiguous(view), 0
    if data.dtype is U8 and start % 4 == pitch % 4 == 0:
        return Dense(data.stream, data.buffer, U32, (data.shape[0] // 4,)), start // 4, pitch // 4
    return data, start, pitch


class PackedRows(NamedTuple):
    """Neighbouring rows of a packed matrix."""

    arrays: Sequence[View]
    packing: Packing
    first: int
    rows: int
    is_transposed: bool = False  # whether a product sums over these rows, and not along each

    def operand(self, groups: int) -> Packed:
        depth, form, dtype = self.packing
        arrays, offsets, pitches = zip(*map(_in_rows, self.arrays), strict=True)
        sections = []
        for number, (field, joined) in enumerate(zip(form.fields, self.packing.joined_starts, strict=False)):
            k, within = (0, joined) if len(arrays) == 1 else (number, 0)
            start = offsets[k] + self.first * pitches[k] + within
            lanes = math.gcd(start, pitches[k], QUAD) if arrays[k].dtype is U32 and field.shared_by == 1 else 1
            sections.append(Section(start, k, lanes, field))
        run = next(run for run in (8, 4, 1) if depth % run == 0 and has_runs_of(form, run))
        return Packed(cast("Any", arrays), pitches, tuple(sections), self.rows // groups, form, dtype, Axis.DEPTH, run)

    def second_operand(self) -> Packed | PackedColumns:
        matrix = self.operand(groups=1)
        return PackedColumns(matrix, self.packing.depth, Axis.OUTER, matrix.run) if self.is_transposed else matrix


@kernel(checked=False)
def unpack_rows(out: Array[Any], packed: Packed, depth: i32) -> None:
    row, k = unravel(index(), (0, depth))
    out[index()] = packed.load(packed.line(0, row), k, True, out.dtype)


def unpack(*arguments: Any) -> Dense:
    """The arrays and the `Packing`."""
    *arrays, packing = arguments
    rows = arrays[0].layout.shape[0]
    out = Dense.empty(arrays[0].data.stream, packing.dtype, (rows * packing.depth,))
    packed = PackedRows(arrays, packing, 0, rows).operand(groups=1)._replace(run=1)
    unpack_rows.forall(out.shape[0])(out, packed, packing.depth)
    return out
