"""Integer polynomials in numbered atoms. Equal ones are equal tuples, which is all the algebra that sizes need."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

Monomial = tuple[int, ...]  # sorted atoms, each as often as its power
Polynomial = tuple[tuple[Monomial, int], ...]  # with their coefficients, the leading one first and the constant last
Bounds = tuple[int, int]


def collected(terms: Iterable[tuple[Monomial, int]]) -> Polynomial:
    sums: dict[Monomial, int] = {}
    for monomial, coefficient in terms:
        sums[monomial] = sums.get(monomial, 0) + coefficient
    return tuple(sorted((term for term in sums.items() if term[1]), key=lambda t: (-len(t[0]), t[0])))


def constant(number: int) -> Polynomial:
    return (((), number),) if number else ()


def is_constant(terms: Polynomial) -> bool:
    return not terms or not terms[0][0]


def scaled(terms: Polynomial, factor: int) -> Polynomial:
    return tuple((monomial, coefficient * factor) for monomial, coefficient in terms)


def difference(left: Polynomial, right: Polynomial) -> Polynomial:
    return collected(left + scaled(right, -1))


def product(left: Polynomial, right: Polynomial) -> Polynomial:
    return collected((tuple(sorted(a + b)), m * n) for a, m in left for b, n in right)


def split_constant(terms: Polynomial) -> tuple[Polynomial, int]:
    return (terms[:-1], terms[-1][1]) if terms and not terms[-1][0] else (terms, 0)


def primitive_part(terms: Polynomial) -> tuple[Polynomial, int, int]:
    """`part`, `factor` and `offset`, such that `terms` is `factor * part + offset`, and its multiples share `part`."""
    varying, offset = split_constant(terms)
    factor = math.gcd(*(coefficient for _, coefficient in varying)) * (1 if varying[0][1] > 0 else -1)
    return tuple((monomial, coefficient // factor) for monomial, coefficient in varying), factor, offset


def exact_quotient(dividend: Polynomial, divisor: Polynomial) -> Polynomial | None:
    quotient = []
    while dividend:
        (ours, top), (theirs, bottom) = dividend[0], divisor[0]
        if top % bottom or not Counter(theirs) <= Counter(ours):
            return None
        quotient.append((tuple(sorted((Counter(ours) - Counter(theirs)).elements())), top // bottom))
        dividend = difference(dividend, product((quotient[-1],), divisor))
    return collected(quotient)


def value_of(terms: Polynomial, atom: Callable[[int], Any]) -> Any:
    return sum(coefficient * math.prod(map(atom, monomial)) for monomial, coefficient in terms)


def bounds_of(terms: Polynomial, atom: Callable[[int], Bounds]) -> Bounds:
    """Each atom is counted up from its lowest value, and then down from its highest.

    If the coefficients then have one sign, as those of `(h - 2) * (w - 2)` do, the bounds are exact.
    """
    found = []
    for end, sign in ((0, 1), (1, -1)):
        shifted: list[tuple[Monomial, int]] = []
        for monomial, coefficient in terms:
            term = constant(coefficient)
            for k in monomial:
                term = product(term, (((k,), sign), *constant(atom(k)[end])))
            shifted += term
        varying, start = split_constant(collected(shifted))
        reach = [c * math.prod(atom(k)[1] - atom(k)[0] for k in monomial) for monomial, c in varying]
        found.append((start + sum(n for n in reach if n < 0), start + sum(n for n in reach if n > 0)))
    return max(low for low, _ in found), min(high for _, high in found)
