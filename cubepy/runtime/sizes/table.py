"""Turns symbols into the expressions of a plan."""

from __future__ import annotations

import functools

from cubepy.runtime.sizes.expressions import Expression, Operation
from cubepy.runtime.sizes.polynomials import Polynomial, is_constant, primitive_part
from cubepy.runtime.sizes.symbols import Size, Symbols, terms_of


class Table:
    """Each expression once. Its guards come first."""

    def __init__(self, symbols: Symbols | None = None) -> None:
        self._symbols = symbols
        self._numbers: dict[Expression, int] = {}
        self._known: dict[Polynomial, int] = {}
        for k, size in enumerate(symbols.sizes if symbols else ()):
            self._known[terms_of(size)] = self.add(Operation.DIM, k)
        self.guards = tuple(map(self._of_terms, symbols.guards)) if symbols else ()

    @property
    def expressions(self) -> tuple[Expression, ...]:
        return tuple(self._numbers)

    def number(self, size: int | Size) -> int:
        return self._of_terms(terms_of(size))

    def add(self, operation: Operation, left: int, right: int = 0) -> int:
        return self._numbers.setdefault(Expression(operation, left, right), len(self._numbers))

    def _with_constant(self, operation: Operation, left: int, constant: int, neutral: int) -> int:
        return left if constant == neutral else self.add(operation, left, self.add(Operation.CONSTANT, constant))

    def _of_terms(self, terms: Polynomial) -> int:
        if is_constant(terms):
            return self.add(Operation.CONSTANT, terms[0][1] if terms else 0)
        if terms not in self._known:
            part, factor, offset = primitive_part(terms)
            total = functools.reduce(functools.partial(self.add, Operation.ADD), (self._term(*term) for term in part))
            total = self._with_constant(Operation.MULTIPLY, total, factor, 1)
            self._known[terms] = self._with_constant(Operation.ADD, total, offset, 0)
        return self._known[terms]

    def _term(self, monomial: tuple[int, ...], coefficient: int) -> int:
        product = functools.reduce(functools.partial(self.add, Operation.MULTIPLY), map(self._atom, monomial))
        return self._with_constant(Operation.MULTIPLY, product, coefficient, 1)

    def _atom(self, k: int) -> int:
        assert self._symbols is not None
        operation, left, right = self._symbols.atoms[k]
        if operation is Operation.DIM:
            step = self._symbols.dims[k].multiple_of
            return self._with_constant(Operation.FLOOR_DIVIDE, self.add(Operation.DIM, k), step, 1)
        is_unary = operation in (Operation.BIT_LENGTH, Operation.POWER_OF_TWO)
        return self.add(operation, self._of_terms(left), 0 if is_unary else self._of_terms(right))
