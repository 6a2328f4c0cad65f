"""The integer expressions of one trace, and what is known of their values.

An expression is a polynomial in *atoms*: the dims, and operations such as a quotient that are no polynomials.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from cubepy.runtime.sizes import polynomials as poly
from cubepy.runtime.sizes.dims import Dim
from cubepy.runtime.sizes.expressions import FUNCTIONS, Operation
from cubepy.runtime.sizes.polynomials import Bounds, Polynomial, collected, constant, difference, is_constant, scaled

MAX_ENUMERATED = 1 << 16  # combinations of sizes that are simply all tried

Evaluator = Callable[[Polynomial], Any]

_ON_ARRAYS: dict[Operation, Any] = FUNCTIONS | {
    Operation.MIN: np.minimum,
    Operation.MAX: np.maximum,
    Operation.LESS: lambda left, right: np.less(left, right).astype(np.int64),
    Operation.BIT_LENGTH: lambda left, _: np.frexp(left)[1].astype(np.int64),
}
_FORMS = {Operation.FLOOR_DIVIDE: "({} // {})", Operation.LESS: "({} < {})", Operation.POWER_OF_TWO: "2**{}"}
_FORMS |= {Operation.MIN: "min({}, {})", Operation.MAX: "max({}, {})", Operation.BIT_LENGTH: "bits({})"}


class Atom(NamedTuple):
    """Atom `k` of the first few is dim `k`, divided by what that is a multiple of."""

    operation: Operation
    left: Polynomial
    right: Polynomial


def grid(axes: Sequence[Any]) -> list[Any]:
    """Arrays that broadcast to all combinations."""
    return [axis if axis is None else np.reshape(axis, (-1, *[1] * k)) for k, axis in enumerate(axes)]


class Algebra:
    def __init__(self, dims: Sequence[Dim]) -> None:
        self.dims = tuple(dims)
        self.atoms = [Atom(Operation.DIM, constant(k), ()) for k in range(len(dims))]
        self._numbers: dict[Atom, int] = {}
        self._dims_of_atoms = [frozenset((k,)) for k in range(len(dims))]
        # The sizes that each dim can still have, if they are few.
        self._domains: list[Any] = [np.array(d.sizes) if len(d.sizes) <= MAX_ENUMERATED else None for d in dims]
        self._facts: dict[Polynomial, Bounds] = {}  # of primitive parts
        self.forget()

    def within(self, dims: Sequence[Dim]) -> Algebra:
        """The same atoms, of which nothing is known but these bounds."""
        other = Algebra(dims)
        other.atoms, other._dims_of_atoms = self.atoms, self._dims_of_atoms
        return other

    def forget(self) -> None:
        """All that was worked out from the facts."""
        self._bounds: dict[Polynomial, Bounds] = {}
        self.results: dict[tuple[Any, ...], Any] = {}  # of operators, which a model's layers repeat
        self._on_grid = self.evaluator(grid(self._domains), on_arrays=True)

    def evaluator(self, sizes: Sequence[Any], on_arrays: bool = False) -> Evaluator:
        """Gives the value of a polynomial where the dims have these sizes."""
        known: dict[int, Any] = {}
        functions = _ON_ARRAYS if on_arrays else FUNCTIONS

        def atom(k: int) -> Any:
            if k not in known:
                operation, left, right = self.atoms[k]
                is_dim = operation is Operation.DIM
                known[k] = sizes[k] // self.dims[k].multiple_of if is_dim else functions[operation](of(left), of(right))
            return known[k]

        def of(terms: Polynomial) -> Any:
            return poly.value_of(terms, atom)

        return of

    def dims_of(self, terms: Polynomial) -> frozenset[int]:
        return frozenset().union(*(self._dims_of_atoms[k] for monomial, _ in terms for k in monomial))

    def _is_enumerable(self, terms: Polynomial) -> bool:
        domains = [self._domains[k] for k in self.dims_of(terms)]
        return all(each is not None for each in domains) and math.prod(map(len, domains)) <= MAX_ENUMERATED

    def bounds(self, terms: Polynomial) -> Bounds:
        if is_constant(terms):
            return (poly.split_constant(terms)[1],) * 2
        if terms not in self._bounds:
            part, factor, offset = poly.primitive_part(terms)
            low, high = self._bounds_of_part(part) if part == terms else self.bounds(part)
            ends = factor * low + offset, factor * high + offset
            self._bounds[terms] = min(ends), max(ends)
        return self._bounds[terms]

    def _bounds_of_part(self, part: Polynomial) -> Bounds:
        if len(part) == len(part[0][0]) == 1:
            low, high = self._bounds_of_atom(part[0][0][0])
        else:
            low, high = poly.bounds_of(part, lambda k: self.bounds((((k,), 1),)))
        if max(-low, high) < 1 << 62 and self._is_enumerable(part):
            values = self._on_grid(part)
            low, high = max(low, int(values.min())), min(high, int(values.max()))
        known = self._facts.get(part, (low, high))
        return max(low, known[0]), min(high, known[1])

    def _bounds_of_atom(self, k: int) -> Bounds:
        operation, left, right = self.atoms[k]
        if operation is Operation.DIM:
            dim = self.dims[k]
            return dim.sizes[0] // dim.multiple_of, dim.sizes[-1] // dim.multiple_of
        # Each operation is monotonic in each operand.
        corners = [FUNCTIONS[operation](a, b) for a in self.bounds(left) for b in self.bounds(right)]
        return min(corners), max(corners)

    def learn(self, terms: Polynomial, low: int, high: int) -> None:
        """That a polynomial which is not constant stays within these."""
        part, factor, offset = poly.primitive_part(terms)
        first, last = sorted((low - offset, high - offset), reverse=factor < 0)
        old = self.bounds(part)
        self._facts[part] = self._bounds[part] = max(old[0], -(-first // factor)), min(old[1], last // factor)
        self._bounds.pop(terms, None)
        if self._facts[part] != old:
            self.results.clear()

    def assume(self, condition: Polynomial) -> None:
        """That it is not zero, from now on."""
        if len(dims := self.dims_of(condition)) == 1 and self._is_enumerable(condition):
            (k,) = dims
            self._domains[k] = self._domains[k][self._on_grid(condition).ravel() != 0]
        self.forget()

    def simplified(self, terms: Polynomial) -> Polynomial:
        low, high = self.bounds(terms)
        return constant(low) if low == high else terms

    def atom(self, operation: Operation, left: Polynomial, right: Polynomial = ()) -> Polynomial:
        """The operands are such that it is defined for all sizes."""
        if (key := Atom(operation, left, right)) not in self._numbers:
            self._numbers[key] = len(self.atoms)
            self.atoms.append(key)
            self._dims_of_atoms.append(self.dims_of(left) | self.dims_of(right))
        if not self._dims_of_atoms[k := self._numbers[key]]:
            return constant(self._bounds_of_atom(k)[0])
        return self.simplified((((k,), 1),))

    def extreme(self, operation: Operation, left: Polynomial, right: Polynomial) -> Polynomial:
        low, high = self.bounds(difference(left, right))
        if low >= 0 or high <= 0:
            return right if (low >= 0) == (operation is Operation.MIN) else left
        return self.atom(operation, *sorted((left, right)))

    def less(self, left: Polynomial, right: Polynomial) -> Polynomial:
        low, high = self.bounds(difference(left, right))
        return constant(int(high < 0)) if low >= 0 or high < 0 else self.atom(Operation.LESS, left, right)

    def quotient(self, dividend: Polynomial, divisor: Polynomial) -> Polynomial:
        """Rounded down. It is any number where the divisor is not positive."""
        if (exact := poly.exact_quotient(dividend, divisor)) is not None:
            return exact
        if is_constant(divisor):
            return self._quotient_by(dividend, divisor[0][1])
        # As an atom of its own, since a guard that proves it positive may fail.
        return self.atom(Operation.FLOOR_DIVIDE, dividend, self.atom(Operation.MAX, divisor, constant(1)))

    def _quotient_by(self, dividend: Polynomial, divisor: int) -> Polynomial:
        """In one form, so that the branches of a network that halve a size in different ways agree."""
        varying, offset = poly.split_constant(dividend)
        whole = collected([*((m, c // divisor) for m, c in varying if not c % divisor), ((), offset // divisor)])
        rest, offset = tuple(term for term in varying if term[1] % divisor), offset % divisor
        if not rest:
            return whole
        if rest[0][1] < 0:
            rounded_up = collected(scaled(rest, -1) + constant(divisor - 1 - offset))
            return difference(whole, self._quotient_by(rounded_up, divisor))
        common = math.gcd(divisor, *(coefficient for _, coefficient in rest))
        rest, offset, divisor = tuple((m, c // common) for m, c in rest), offset // common, divisor // common
        if len(rest) == len(rest[0][0]) == rest[0][1] == 1:
            operation, inner, by = self.atoms[rest[0][0][0]]
            if operation is Operation.FLOOR_DIVIDE and is_constant(by):
                merged = collected(inner + constant(offset * by[0][1]))
                return collected(whole + self._quotient_by(merged, divisor * by[0][1]))
        return collected(whole + self.atom(Operation.FLOOR_DIVIDE, rest + constant(offset), constant(divisor)))

    def remainder(self, dividend: Polynomial, divisor: Polynomial) -> Polynomial:
        rest = self.simplified(difference(dividend, poly.product(self.quotient(dividend, divisor), divisor)))
        if not is_constant(rest) and (ends := self.bounds(divisor))[0] > 0:
            self.learn(rest, 0, ends[1] - 1)
        return rest

    def show(self, terms: Polynomial) -> str:
        def atom(k: int) -> str:
            operation, left, right = self.atoms[k]
            if operation is Operation.DIM:
                return self.dims[k].name
            is_call = _FORMS[operation][0].isalpha()
            shown = (self.show(x) for x in (left, right))
            return _FORMS[operation].format(*(f"({x})" if " " in x and not is_call else x for x in shown))

        def term(monomial: poly.Monomial, coefficient: int) -> str:
            factor, below = coefficient, 1
            for step in (self.dims[k].multiple_of for k in monomial if k < len(self.dims)):
                factor, below = (factor // step, below) if factor % step == 0 else (factor, below * step)
            factors = [str(abs(factor))] * (abs(factor) != 1 or not monomial) + [*map(atom, monomial)]
            return "-" * (factor < 0) + " * ".join(factors) + f" // {below}" * (below > 1)

        return " + ".join(term(*each) for each in terms).replace("+ -", "- ") or "0"
