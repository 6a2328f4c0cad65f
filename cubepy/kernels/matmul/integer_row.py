"""A row of inputs as integers, for GPUs that multiply four pairs of bytes in one instruction.

Each block of 32 gets a scale, and each input 16 bits: five more than a half has for the block's largest. A product then
takes two bytes for each input, and about a third of the instructions that it does in floats.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from cubepy.dsl.annotations import Array, Const, f32, i32, u32
from cubepy.dsl.function import func
from cubepy.dsl.intrinsics import CUBE_DIM, UNIT_POS, native, shared, sync_cube, vector
from cubepy.dsl.mathematics import bitcast, fma
from cubepy.kernels.layout import QUAD
from cubepy.kernels.matmul.operands import load_lanes
from cubepy.kernels.matmul.weight_formats import BLOCK, HALF_BLOCK, WeightFormat, affine_run, code_fields

# Of a block: two of upper bytes, two of lower ones, and one with its scale and sums. An odd count staggers the banks.
QUADS = 5
_LARGEST = 32000.0
_ROUNDER = 1.5 * 2.0**23 + 128  # added to a number, it leaves that and 128 in the low bits
_EACH_BYTE = 0x01010101


def has_byte_codes(form: WeightFormat) -> bool:
    """Whether its codes have 4 or 8 bits, or 4 with one or two more in a second field."""
    fields = code_fields(form)
    if not affine_run(form):
        return False
    is_plain = not any(each.is_signed for each in fields) and not fields[-1].zero
    return [each.bits for each in fields] in ([4], [8], *[[4, 1], [4, 2]] * is_plain)


@func
def _upper_bits(words: Any, bits: int, eighth: int) -> Any:
    """Those of eight codes, above the nibble of each byte: first of the even ones, and then of the odd ones."""
    word, place = divmod(8 * bits * eighth, 32)
    own = words[word] >> place & (1 << 8 * bits) - 1
    halves = (own | own << 16 - 4 * bits) & ((1 << 4 * bits) - 1) * 0x00010001
    pairs = halves | halves << 8 - 2 * bits
    return tuple(pairs << shift & ((1 << bits) - 1 << 4) * _EACH_BYTE for shift in (4, 4 - bits))


class IntegerBlock(NamedTuple):
    """An input is `scale * (256 * upper + lower)`, where both bytes are signed."""

    upper: Any
    lower: Any
    scale: f32
    totals: Any  # of the integers: those of each half, and all

    @func
    def total(self, first: int, run: int) -> Any:
        return self.totals[2 if run == BLOCK else first // run]

    @func
    def product(self, block: Any, fields: Any, first: int, run: int) -> f32:
        """Of a run of inputs with their codes, which those fields of the block hold."""
        field, words, start, stop = fields[0], block[0], first // 4, (first + run) // 4
        if field.bits == 8:
            flip, zero = 0 if field.is_signed else 128, field.zero - (0 if field.is_signed else 128)
            codes = tuple(word ^ u32(flip * _EACH_BYTE) for word in words)
        else:
            flip, zero = 8 if field.is_signed else 0, field.zero + (8 if field.is_signed else 0)
            flipped = tuple(word ^ u32(flip * 0x11111111) for word in words)
            codes = tuple(word >> shift & 15 * _EACH_BYTE for word in flipped for shift in (0, 4))
        if len(fields) > 1:
            highs = tuple(x for eighth in range(len(words)) for x in _upper_bits(block[1], fields[1].bits, eighth))
            codes = tuple(low | high for low, high in zip(codes, highs, strict=True))
        upper, lower = (
            _dot(codes[start:stop], self.upper[start:stop]),
            _dot(codes[start:stop], self.lower[start:stop]),
        )
        return f32(256 * upper + lower - zero * self.total(first, run)) * self.scale


@func
def _dot(left: Any, right: Any) -> Any:
    return sum(native("dot_bytes", bitcast(a, i32), bitcast(b, i32)) for a, b in zip(left, right, strict=True))


class IntegerRow(NamedTuple):
    words: Array[u32]

    @func
    def block(self, k: int) -> IntegerBlock:
        words = tuple(word for n in range(QUADS) for word in self.words.vectors(QUAD)[k // BLOCK * QUADS + n])
        return IntegerBlock(words[:8], words[8:16], bitcast(words[16], f32), tuple(bitcast(x, i32) for x in words[17:]))


@func
def first_row(a: Any, k: int) -> Any:
    """A block of it, as f32."""
    return tuple(f32(x) for x in load_lanes(a, (a.line(0, 0),), k, None, BLOCK, a.data.dtype))


@func
def _bytes_in_order(numbers: Any, shift: int, bits: int) -> Any:
    """Words of one byte of each number. A word of 4-bit codes gives its even ones, and then its odd ones."""
    step = 8 // bits
    firsts = tuple(start + n for start in range(0, BLOCK, 4 * step) for n in range(step))
    return tuple(sum((numbers[first + n * step] >> shift & 255) << 8 * n for n in range(4)) for first in firsts)


@func
def integer_row(a: Any, depth: int, room: Const[int], bits: Const[int]) -> IntegerRow:
    """The whole cube must call this. `room` counts blocks."""
    words = shared(u32, room * QUADS * QUAD)
    for block in range(UNIT_POS, depth // BLOCK, CUBE_DIM):
        values = first_row(a, block * BLOCK)
        peak = bitcast(max(tuple(bitcast(x, u32) & 0x7FFFFFFF for x in values)), f32)  # as bits, so that a NaN wins
        factor = _LARGEST / max(peak, 1e-33)
        numbers = tuple(bitcast(fma(x, factor, _ROUNDER), u32) for x in values)
        added = u32(HALF_BLOCK) * bitcast(f32(_ROUNDER), u32)
        totals = sum(numbers[:HALF_BLOCK]) - added, sum(numbers[HALF_BLOCK:]) - added
        lower = tuple(word ^ u32(128 * _EACH_BYTE) for word in _bytes_in_order(numbers, 0, bits))
        scale = bitcast(peak * (1 / _LARGEST), u32)
        held = (*_bytes_in_order(numbers, 8, bits), *lower, scale, *totals, sum(totals))
        for n, start in enumerate(tuple(range(0, QUADS * QUAD, QUAD))):
            words.vectors(QUAD)[block * QUADS + n] = vector(*held[start : start + QUAD])
    sync_cube()
    return IntegerRow(words)
