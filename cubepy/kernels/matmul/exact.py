"""Whether the elements of an integer matmul fit their dtype, from sums three words wide, which cannot wrap."""

from __future__ import annotations

import math
from typing import Any

from cubepy.dsl.annotations import Array, Const, i32
from cubepy.dsl.function import func
from cubepy.dsl.intrinsics import CUBE_DIM, CUBE_POS, UNIT_POS, shared, sync_cube
from cubepy.dsl.polyfills.integers import high_product
from cubepy.dsl.types import BOOL, unsigned_like
from cubepy.kernels.heuristics.gemv import overflow_check_group_size
from cubepy.kernels.heuristics.occupancy import limits_of, usual_cube_size
from cubepy.kernels.layout import Strided, View, strided, unravel
from cubepy.runtime.arrays import Dense
from cubepy.runtime.launch.kernel import kernel
from cubepy.runtime.sizes.symbols import highest


@func
def sign_word(word: Any, is_signed: bool) -> Any:
    """What extends a word to the left."""
    return 0 - (word >> word.dtype.bits - 1) if is_signed else word.dtype(0)


@func
def wide_product(a: Any, b: Any, word: Any) -> Any:
    """Three words, the lowest first."""
    left, right, is_signed = word(a), word(b), a.dtype.is_signed
    high = high_product(left, right) - (sign_word(left, is_signed) & right) - (sign_word(right, is_signed) & left)
    return left * right, high, sign_word(high, is_signed)


@func
def wide_sum(a: Any, b: Any) -> Any:
    word = a[0].dtype
    low, middle = a[0] + b[0], a[1] + b[1]
    carried = middle + word(low < b[0])
    return low, carried, a[2] + b[2] + word(middle < b[1] or carried < middle)


@kernel(checked=False)
def check_sums(
    fits: Array[Any], a: Strided, b: Strided, is_sure: Strided, depth: i32, group_size: i32, word: Const[Any]
) -> None:
    """A group shares the depth of one element, and has nothing to do if that is sure to fit."""
    element, member = CUBE_POS * (CUBE_DIM // group_size) + UNIT_POS // group_size, UNIT_POS % group_size
    batch, row, column = unravel(min(element, fits.size - 1), fits.shape)
    is_doubtful = not is_sure.at(batch, row, column)
    low, middle, high = word(0), word(0), word(0)
    for k in range(member, depth if is_doubtful else 0, group_size):
        product = wide_product(a.at(batch, row, k), b.at(batch, k, column), word)
        low, middle, high = wide_sum((low, middle, high), product)
    shares = shared(word, (3, CUBE_DIM))
    shares[0, UNIT_POS], shares[1, UNIT_POS], shares[2, UNIT_POS] = low, middle, high
    sync_cube()
    if member == 0 and element < fits.size:
        for unit in range(UNIT_POS + 1, UNIT_POS + group_size if is_doubtful else 0):
            low, middle, high = wide_sum((low, middle, high), (shares[0, unit], shares[1, unit], shares[2, unit]))
        fits.flat[element] = middle == high == sign_word(low, a.data.dtype.is_signed)


def sums_fit(a: View, b: View, is_sure: View) -> Dense:
    """For each element of `(batches, M, K) @ (batches, K, N)`."""
    stream, depth, size = a.data.stream, a.layout.shape[-1], math.prod(is_sure.layout.shape)
    fits, units = Dense.empty(stream, BOOL, is_sure.layout.shape), usual_cube_size(a.data)
    if size:
        group_size = overflow_check_group_size(highest(size), highest(depth), units, limits_of(fits))
        launcher = check_sums[-(-size * group_size // units), units]
        launcher(fits, strided(a), strided(b), strided(is_sure), depth, group_size, unsigned_like(a.data.dtype))
    return fits
