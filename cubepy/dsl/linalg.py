"""Linear algebra of up to four dimensions, written once for kernels, tensors and the host.

A vector here is a tuple of entries, and a matrix a tuple of rows. An entry is a number in a kernel, and a NumPy array
of the whole batch on the host, so choices are made with `where`. What is not chosen is kept finite, for the gradient.
A plain function that they call is the host's form of something that `frontend.matrices` compiles.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from cubepy.dsl import mathematics as m
from cubepy.dsl.function import func
from cubepy.dsl.intrinsics import unroll


class Precision(NamedTuple):
    one: Any  # of the entries' dtype, which it gives to constants
    is_double: bool


class SVD(NamedTuple):
    """`U @ diag(S) @ Vh`, where `U` and `Vh` are orthogonal, and `S` falls and is not negative."""

    U: Any
    S: Any
    Vh: Any


def split_factors(entries: Sequence[Any], size: int) -> SVD:
    """From the entries of `U`, `S` and `Vh`, row by row."""
    rows = tuple(tuple(entries[k : k + size]) for k in range(0, len(entries), size))
    return SVD(rows[:size], rows[size], rows[size + 1 :])


def anywhere(condition: Any) -> Any:
    """Whether it holds for some matrix of the batch. Only then is a rare and costly path worth taking."""
    return np.any(condition)


def frexp(x: Any) -> Any:
    return np.frexp(x)


def power_of_two(like: Any, exponent: Any) -> Any:
    """The nearest one that is a normal number, in the dtype of `like`."""
    return np.ldexp(1.0, np.clip(exponent, -1022, 1022))


def straight_through(value: Any, surrogate: Any) -> Any:
    """`value`, with the gradient of `surrogate`."""
    return value


def as_factors_of(a: Any, factors: SVD) -> SVD:
    """`factors`, with the gradient that `derivative.singular_values` gives them."""
    return factors


@func
def _detached(a: Any) -> Any:
    return tuple(tuple(straight_through(x, 0) for x in row) for row in a)


@func
def dot(a: Any, b: Any) -> Any:
    total = a[0] * b[0]
    for k in unroll(range(1, len(a))):
        total = total + a[k] * b[k]
    return total


@func
def transposed(a: Any) -> Any:
    return tuple(zip(*a, strict=True))


@func
def product(a: Any, b: Any) -> Any:
    columns = transposed(b)
    return tuple(tuple(dot(row, column) for column in columns) for row in a)


@func
def cross(a: Any, b: Any) -> Any:
    return a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]


@func
def _times(v: Any, factor: Any) -> Any:
    return tuple(x * factor for x in v)


@func
def _peak(v: Any) -> Any:
    peak = abs(v[0])
    for x in v[1:]:
        peak = m.where(abs(x) > peak, abs(x), peak)
    return peak


@func
def range_factor(precision: Any, peak: Any) -> Any:
    """A power of two, after which the square of `peak` neither overflows nor underflows."""
    one, limit = precision.one, 2.0 ** (360 if precision.is_double else 44)
    return m.where(peak > limit, one * limit**-2, m.where(peak < 1 / limit, one * limit**2, one))


@func
def _root(squares: Any) -> Any:
    """With 1 in place of 0, where the slope is infinite."""
    return m.sqrt(m.where(squares == 0, 1, squares))


@func
def inverse_length(squares: Any) -> Any:
    return m.where(squares == 0, 0, 1 / _root(squares))


@func
def vector_norm(precision: Any, v: Any) -> Any:
    factor = range_factor(precision, _peak(v))
    squares = dot(_times(v, factor), _times(v, factor))
    return m.where(squares == 0, 0, _root(squares) / factor)


@func
def normalize(precision: Any, v: Any) -> Any:
    scaled = _times(v, range_factor(precision, _peak(v)))
    return _times(scaled, inverse_length(dot(scaled, scaled)))


@func
def _shifted(x: Any, exponent: Any) -> Any:
    """`x * 2 ** exponent`. Unlike `ldexp` it has a gradient, since it does not touch the bits of `x`."""
    return x * power_of_two(x, exponent >> 1) * power_of_two(x, exponent - (exponent >> 1))


_EXPONENT_OF_ZERO = -(1 << 20)


class _Wide(NamedTuple):
    """`fraction * 2 ** exponent`, which rounds as a float does and neither overflows nor underflows."""

    fraction: Any
    exponent: Any

    @func
    def __mul__(self, other: Any) -> Any:
        return _Wide(self.fraction * other.fraction, self.exponent + other.exponent)

    @func
    def __add__(self, other: Any) -> Any:
        top = m.maximum(self.exponent, other.exponent)
        total = sum(x.fraction * power_of_two(x.fraction, x.exponent - top) for x in (self, other))
        return _Wide(total, m.where(total == 0, _EXPONENT_OF_ZERO, top))

    @func
    def __sub__(self, other: Any) -> Any:
        return self + _Wide(-other.fraction, other.exponent)


@func
def _wide(x: Any) -> Any:
    fraction, exponent = frexp(straight_through(x, 0))
    return _Wide(fraction, m.where(fraction == 0, _EXPONENT_OF_ZERO, exponent))


@func
def _minor(a: Any, i: Any, j: Any) -> Any:
    """Of columns `i` and `j` of two rows."""
    return a[0][i] * a[1][j] - a[0][j] * a[1][i]


@func
def _cofactor_expansion(a: Any) -> Any:
    """The determinant as a polynomial, so its gradient is right at singular matrices too."""
    if len(a) == 2:
        return _minor(a, 0, 1)
    if len(a) == 3:
        return dot(a[0], cross(a[1], a[2]))
    pairs = ((0, 1, 2, 3), (0, 2, 3, 1), (0, 3, 1, 2), (1, 2, 0, 3), (1, 3, 2, 0), (2, 3, 0, 1))
    return dot(tuple(_minor(a[:2], i, j) for i, j, _, _ in pairs), tuple(_minor(a[2:], p, q) for _, _, p, q in pairs))


@func
def _det_of_wide(a: Any) -> Any:
    wide = _cofactor_expansion(a)
    return _shifted(wide.fraction, wide.exponent)


@func
def _cofactor(wide: Any, i: Any, j: Any) -> Any:
    return _det_of_wide(tuple(row[:j] + row[j + 1 :] for row in wide[:i] + wide[i + 1 :])) * (-1) ** (i + j)


@func
def det(precision: Any, a: Any) -> Any:
    value = plain = surrogate = _cofactor_expansion(a)
    # A minor that underflowed matters only if the entries that multiply it could lift it to the result's last digit.
    least, peak = precision.one * 2.0 ** (-960 if precision.is_double else -96), _peak(sum(a, ()))
    for _ in unroll(range(len(a) - 2)):
        least = least * peak
    is_doubtful = (m.isfinite(plain) ^ True) | (abs(plain) < least)
    if anywhere(is_doubtful):
        wide = tuple(tuple(_wide(x) for x in row) for row in a)
        value = m.where(is_doubtful, _det_of_wide(wide), plain)
        # With four rows the plain gradient has minors as factors, and large entries could bring those into range.
        is_extreme = is_doubtful & (peak > 2.0**10)
        if len(a) == 4 and anywhere(is_extreme):
            linear = sum(a[i][j] * _cofactor(wide, i, j) for i in range(4) for j in range(4))
            surrogate = m.where(is_extreme, linear, plain)
    return straight_through(value, surrogate)


@func
def _identity(precision: Any, size: Any) -> Any:
    return tuple(tuple(precision.one * int(i == j) for j in range(size)) for i in range(size))


@func
def _with_rows(a: Any, p: Any, q: Any, first: Any, second: Any) -> Any:
    return tuple(first if k == p else second if k == q else row for k, row in enumerate(a))


@func
def _swapped_if(condition: Any, a: Any, p: Any, q: Any) -> Any:
    pairs = tuple(zip(a[p], a[q], strict=True))
    first, second = tuple(m.where(condition, y, x) for x, y in pairs), tuple(m.where(condition, x, y) for x, y in pairs)
    return _with_rows(a, p, q, first, second)


@func
def _minus(v: Any, factor: Any, w: Any) -> Any:
    return tuple(x - factor * y for x, y in zip(v, w, strict=True))


@func
def _eliminated(precision: Any, a: Any) -> Any:
    """Gauss-Jordan elimination with row pivots. Cofactors would lose twice the digits."""
    size = len(a)
    rows = tuple(left + right for left, right in zip(a, _identity(precision, size), strict=True))
    for k in unroll(range(size)):  # each step drops the column that it has cleared
        for below in unroll(range(k + 1, size)):
            rows = _swapped_if(abs(rows[below][0]) > abs(rows[k][0]), rows, k, below)
        pivot = tuple(x / rows[k][0] for x in rows[k][1:])
        rows = tuple(pivot if i == k else _minus(row[1:], row[0], pivot) for i, row in enumerate(rows))
    return rows


@func
def _greatest(exponents: Any) -> Any:
    greatest = exponents[0]
    for exponent in exponents[1:]:
        greatest = m.maximum(greatest, exponent)
    return greatest


@func
def _divided(a: Any, rows: Any, columns: Any) -> Any:
    """Each row and each column by a power of two."""
    return tuple(tuple(_shifted(x, -rows[i] - columns[j]) for j, x in enumerate(row)) for i, row in enumerate(a))


@func
def inv(precision: Any, a: Any) -> Any:
    """A matrix with a very large or small row or column is equilibrated first, so that each peaks near 1."""
    limit, peaks = 2.0 ** (160 if precision.is_double else 20), tuple(_peak(line) for line in (*a, *transposed(a)))
    is_extreme = _peak(peaks) > limit
    for peak in peaks:
        is_extreme = is_extreme | (peak < 1 / limit)
    rows = columns = (0,) * len(a)
    if anywhere(is_extreme):
        exponents = tuple(tuple(m.where(is_extreme, _wide(x).exponent, 0) for x in row) for row in a)
        rows = tuple(_greatest(row) for row in exponents)
        columns = tuple(_greatest(_minus(column, 1, rows)) for column in transposed(exponents))
        a = _divided(a, rows, columns)
    inverse = _eliminated(precision, a)
    if anywhere(is_extreme):
        inverse = _divided(inverse, columns, rows)
    return inverse


@func
def _half_turn(x: Any, y: Any, least: Any) -> Any:
    """The cosine and sine of `atan(y / x) / 2`. Where both are below `least`, the angle is noise, and is taken as 0."""
    is_noise = x * x + y * y < least * least
    along, across = m.where(is_noise, 1, m.where(x < 0, -x, x)), m.where(is_noise, 0, m.where(x < 0, -y, y))
    along = along + m.sqrt(along * along + across * across)
    length = m.sqrt(along * along + across * across)
    return along / length, across / length


@func
def _rotated(a: Any, p: Any, q: Any, cosine: Any, sine: Any) -> Any:
    pairs = tuple(zip(a[p], a[q], strict=True))
    first, second = tuple(cosine * x + sine * y for x, y in pairs), tuple(cosine * y - sine * x for x, y in pairs)
    return _with_rows(a, p, q, first, second)


@func
def _sweep(ut: Any, b: Any, vh: Any, least: Any) -> Any:
    """Two-sided Jacobi rotations, which keep `ut.T @ b @ vh` and make `b` more nearly diagonal.

    A 2x2 block is a scaled rotation plus a scaled reflection, and half of each one's angle makes it diagonal.
    """
    for p, q in ((0, 1), (0, 2), (1, 2))[: 2 * len(b) - 3]:
        c, s = _half_turn(b[p][p] + b[q][q], b[q][p] - b[p][q], least)
        d, t = _half_turn(b[p][p] - b[q][q], b[q][p] + b[p][q], least)
        left, right = (c * d - s * t, c * t + s * d), (c * d + s * t, c * t - s * d)
        b = transposed(_rotated(transposed(_rotated(b, p, q, *left)), p, q, *right))
        ut, vh = _rotated(ut, p, q, *left), _rotated(vh, p, q, *right)
    return ut, b, vh


@func
def svd(precision: Any, a: Any) -> Any:
    size, epsilon = len(a), 2.0 ** (-52 if precision.is_double else -23)
    given = _detached(a)  # the path to the answer is no part of its gradient, and is badly conditioned
    peak = _peak(sum(given, ()))
    factor = range_factor(precision, peak)
    scale = m.where(peak == 0, 1, peak * factor)
    b = unit = tuple(tuple(x * factor / scale for x in row) for row in given)
    ut = vh = _identity(precision, size)
    for _ in range(1 if size == 2 else 6 if precision.is_double else 5):
        ut, b, vh = _sweep(ut, b, vh, epsilon / 4)
    b = product(product(ut, unit), transposed(vh))

    signs = tuple(m.where(b[k][k] < 0, -precision.one, precision.one) for k in range(size))
    rows = tuple((b[k][k] * sign, *_times(ut[k], sign), *vh[k]) for k, sign in enumerate(signs))
    for p, q in ((0, 1), (1, 2), (0, 1))[: 2 * size - 3]:
        rows = _swapped_if(rows[p][0] < rows[q][0], rows, p, q)
    values = tuple(row[0] * scale / factor for row in rows)
    u = transposed(tuple(row[1 : 1 + size] for row in rows))
    return as_factors_of(a, SVD(u, values, tuple(row[1 + size :] for row in rows)))


# The functions of one square matrix, and the sizes that each takes.
SIZES = {det: (2, 3, 4), inv: (2, 3, 4), svd: (2, 3)}
