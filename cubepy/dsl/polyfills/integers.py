"""Integer functions, for every width. Drivers count and reverse bits only in 32."""

from __future__ import annotations

from typing import Any

from cubepy.dsl.annotations import u32, u64
from cubepy.dsl.function import func
from cubepy.dsl.intrinsics import native, unroll
from cubepy.dsl.mathematics import where


@func
def _pattern(x: Any) -> Any:
    """The bits, unsigned and with no sign extension."""
    return u64(x) if x.dtype.bits == 64 else u32(x) & (1 << x.dtype.bits) - 1


@func
def absolute(x: Any) -> Any:
    return max(x, -x) if x.dtype.is_signed else x


@func
def count_ones(x: Any) -> Any:
    bits = _pattern(x)
    count = native("count_ones", u32(bits))
    return count + native("count_ones", u32(bits >> 32)) if x.dtype.bits == 64 else count


@func
def leading_zeros(x: Any) -> Any:
    smeared = _pattern(x)
    for shift in unroll((1, 2, 4, 8, 16, 32)):
        if shift < x.dtype.bits:
            smeared |= smeared >> shift
    return x.dtype.bits - count_ones(smeared)


@func
def trailing_zeros(x: Any) -> Any:
    return count_ones(~x & x - 1)


@func
def reverse_bits(x: Any) -> Any:
    bits = _pattern(x)
    if x.dtype.bits == 64:
        return u64(native("reverse_bits", u32(bits))) << 32 | u64(native("reverse_bits", u32(bits >> 32)))
    return native("reverse_bits", bits) >> 32 - x.dtype.bits


@func
def high_product(a: Any, b: Any, half: Any = None) -> Any:
    """The upper word of the full product of two unsigned words. NumPy arrays need `half`, the bits in half a word."""
    half = a.dtype.bits // 2 if half is None else half
    mask = (1 << half) - 1
    middle = (a >> half) * (b & mask) + ((a & mask) * (b & mask) >> half)
    other = (a & mask) * (b >> half) + (middle & mask)
    return (a >> half) * (b >> half) + (middle >> half) + (other >> half)


@func
def power(base: Any, exponent: Any) -> Any:
    """A negative power is a fraction, cut toward zero."""
    result, square, left = base.dtype(1), base, where(exponent < 0, exponent & 1, exponent)
    while left != 0:
        result = where(left & 1 != 0, result * square, result)
        square *= square
        left >>= 1
    return where((exponent < 0) & (absolute(base) != 1), 0, result)


@func
def gcd(a: Any, b: Any) -> Any:
    larger, smaller = _pattern(absolute(a)), _pattern(absolute(b))
    while smaller != 0:
        larger, smaller = smaller, larger % smaller
    return a.dtype(larger)


@func
def lcm(a: Any, b: Any) -> Any:
    return a.dtype(_pattern(absolute(a)) // _pattern(gcd(a, b)) * _pattern(absolute(b)))


@func
def isqrt(x: Any) -> Any:
    """One bit of the root at a time. A negative number gives 0."""
    square = _pattern(max(x, 0))
    root = square.dtype(0)
    for bit in unroll(range(x.dtype.bits // 2 - 1, -1, -1)):
        trial = root | 1 << bit
        root = where(trial * trial <= square, trial, root)
    return x.dtype(root)
