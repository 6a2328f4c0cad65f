"""Symbolic sizes against CPython's integers, at every size that their guards allow."""

import itertools
import math
import operator
import random

import pytest

import cubepy as cb
from cubepy.runtime.sizes import algebra
from cubepy.runtime.sizes.expressions import compiled
from cubepy.runtime.sizes.symbols import Symbols, highest, lowest, maximum, minimum
from cubepy.runtime.sizes.table import Table

ARITHMETIC = (
    *(operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, minimum, maximum, min, max),
    lambda a, b: -(-a // 4),
    lambda a, b: (a + 2 - 3) // 2 + 1,
    lambda a, b: abs(a - b).bit_length(),
    lambda a, b: 1 << a % 5,
    lambda a, b: math.ceil(a / 3) + math.floor(b * 1.5),
)
COMPARISONS = (operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne)


def run(seed, values):
    choose, values = random.Random(seed), [*values, 1, 2, -3, 7]
    for _ in range(10):
        a, b = choose.choice(values), choose.choice(values)
        step, test, other = choose.choice(ARITHMETIC), choose.choice(COMPARISONS), choose.choice(values)
        try:
            values.append(step(a, b) if choose.random() < 0.8 else a + 1 if test(a, b) else other)
        except ZeroDivisionError:
            values.append(0)
    return values


@pytest.mark.parametrize("enumerated", [algebra.MAX_ENUMERATED, 0], ids=["few sizes", "many sizes"])
def test_random_arithmetic_and_branches_agree_with_integers_wherever_the_guards_hold(monkeypatch, enumerated):
    monkeypatch.setattr(algebra, "MAX_ENUMERATED", enumerated)
    dims, held = (cb.Dim("a", min=0, max=11), cb.Dim("b", min=3, max=20, multiple_of=2)), 0
    points = list(itertools.product(*(dim.sizes for dim in dims)))
    for seed in range(150):
        symbols = Symbols(dims, traced := random.Random(seed).choice(points))
        with symbols.active():
            values = run(seed, symbols.sizes)
            table, bounds = Table(symbols), [(lowest(x), highest(x)) for x in values]
            numbers = list(map(table.number, values))
        evaluate = compiled(table.expressions, table.guards, numbers)
        for point in points:
            guards, found = evaluate(point)
            if all(guards):
                expected, held = run(seed, point), held + 1
                assert list(found) == expected, (seed, point)
                assert all(low <= x <= high for x, (low, high) in zip(expected, bounds, strict=True)), (seed, point)
            else:
                assert point != traced
    assert held > 150 * 20


def test_what_the_bounds_decide_is_no_guard():
    symbols = Symbols([cb.Dim("h", min=32, max=1024), cb.Dim("w", min=32, max=1024, multiple_of=16)], (40, 48))
    with symbols.active():
        h, w = symbols.sizes
        assert (h + 2 - 3) // 2 + 1 is (h - 1) // 2 + 1
        assert (h * w * 6) // (3 * w) is 2 * h
        assert (h - 2) * (w - 2) >= 900
        assert w % 8 == 0
        assert h // 2 < h <= h * w
        assert not h < 31.5
        assert str(2 * h * w - h // 3) == "2 * h * w - (h // 3)"
    assert not symbols.guards
    assert (h + 1, [0] * (w // 16), str(h)) == (41, [0, 0, 0], "40")


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"max": 0}, "`max` of Dim 'n' is an integer from 1"),
        ({"max": 4.0}, "not 4.0"),
        ({"min": 5, "max": 4}, "there is none from 5 to 4"),
        ({"min": 5, "max": 7, "multiple_of": 4}, "none from 5 to 7 in multiples of 4"),
    ],
)
def test_a_dim_with_no_sizes_is_refused(given, message):
    with pytest.raises(cb.CubeError, match=message):
        cb.Dim("n", **given)
