"""`Size`: what stands for a variable size while a function is planned.

A comparison that the bounds do not decide gives its answer for the sizes being traced, and becomes a *guard* of the
plan. So code that knows nothing of symbols stays right, and at worst costs more plans. Code that only wants to be quick
avoids that with `highest`, `lowest`, `minimum` and `maximum`, which take plain integers too.
"""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import math
import numbers
import operator
import sys
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from typing import Any, NoReturn, TypeVar

import numpy as np

from cubepy.dsl import mathematics
from cubepy.dsl.classes import is_named_tuple
from cubepy.dsl.location import is_library_file, user_line
from cubepy.errors import VariableSizeError
from cubepy.runtime.sizes import polynomials as poly
from cubepy.runtime.sizes.algebra import Algebra, Evaluator
from cubepy.runtime.sizes.dims import Dim
from cubepy.runtime.sizes.expressions import Operation
from cubepy.runtime.sizes.polynomials import Polynomial, collected, constant, difference

T = TypeVar("T")

planning: contextvars.ContextVar[Symbols | None] = contextvars.ContextVar("cubepy_symbols", default=None)

_PUBLIC_MODULES = ("cubepy", "cubepy.nn", "cubepy.nn.functional")
_FIXED = "leave that axis out of dynamic_shapes."
_SURE_IN_F64 = 1 << 52  # below which a double holds an integer with a bit to spare


class Symbols(Algebra):
    """The sizes of one trace, which is made where the dims are `traced`."""

    def __init__(self, dims: Sequence[Dim], traced: Sequence[int], range_growth: int = 2) -> None:
        super().__init__(dims)
        self.traced, self.range_growth = tuple(traced), range_growth
        self.guards: dict[Polynomial, str] = {}  # each is 1 where it holds, and has the user's line
        self.is_open, self.is_proving = True, False
        self.condition: Any = 1  # on which what is launched now will run
        self.samples: list[Evaluator] = []  # of sizes that are typical of ranges
        self._sizes: dict[Polynomial, Size] = {}
        self.as_traced = self.evaluator(traced)
        self.sizes = [self.size((((k,), dim.multiple_of),)) for k, dim in enumerate(dims)]

    def size(self, terms: Polynomial) -> Any:
        low, high = self.bounds(terms)
        if low == high:
            return low
        return self._sizes[terms] if terms in self._sizes else self._sizes.setdefault(terms, Size(self, terms))

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """After this block, a size that the function has kept is the number that it was traced as."""
        token, self.is_open = planning.set(self), True
        try:
            yield
        finally:
            planning.reset(token)
            self.is_open = False
            self.forget()

    def is_negative(self, terms: Polynomial) -> bool:
        low, high = self.bounds(terms)
        if not low < 0 <= high:
            return high < 0
        answer = bool(self.as_traced(terms) < 0)
        self._guard(self.less(terms, ()), answer, terms, (low, -1) if answer else (0, high))
        return answer

    def is_zero(self, terms: Polynomial) -> bool:
        low, high = self.bounds(terms)
        if self.is_proving or not low <= 0 <= high or low == high:
            return low == high == 0
        if 0 in (low, high):
            return not self.is_negative(terms if low else poly.scaled(terms, -1))
        condition = self.simplified(poly.product(self.less(constant(-1), terms), self.less(terms, constant(1))))
        answer = bool(self.as_traced(terms) == 0)
        self._guard(condition, answer, terms, (0, 0) if answer else (low, high))
        return answer

    def _guard(self, condition: Polynomial, answer: bool, terms: Polynomial, bounds: poly.Bounds) -> None:
        """The answer puts `terms` within `bounds`."""
        wanted = condition if answer else difference(constant(1), condition)
        if not poly.is_constant(wanted) and wanted not in self.guards:
            self.guards[wanted] = user_line()
            self.learn(terms, *bounds)
            self.assume(wanted)


@contextlib.contextmanager
def proving() -> Iterator[None]:
    """For the choice of kernels, where equality only opens short cuts. Sizes are equal in it if they always are."""
    if (symbols := planning.get()) is None:
        yield
        return
    before, symbols.is_proving = symbols.is_proving, True
    try:
        yield
    finally:
        symbols.is_proving = before


def always_equal(left: Any, right: Any) -> bool:
    """`==` with no guard, for sizes and for what holds them."""
    if planning.get() is None:
        return left == right  # type: ignore[no-any-return]
    with proving():
        return bool(left == right)


def _public_name(frame: Any) -> str:
    """A layer's function that serves several public ones, as for each rank of convolution, has theirs as `name`."""
    own = frame.f_code.co_qualname.split(".<")[0].removesuffix(".forward")
    owner, given = own.partition(".")[0], frame.f_locals.get("name")
    for names in (vars(sys.modules[module]) for module in _PUBLIC_MODULES if module in sys.modules):
        if owner in names and names[owner] is frame.f_globals.get(owner):
            return str(own)
        if type(given) is str and given in names and frame.f_globals["__name__"].startswith("cubepy.nn."):
            return given
    return ""


def _refuse(value: object, need: str, advice: str) -> NoReturn:
    """Names the library's innermost public function, if the user's code did not ask itself."""
    frame: Any = sys._getframe(1)
    name = ""
    while frame and is_library_file(frame.f_code.co_filename) and not (name := _public_name(frame)):
        frame = frame.f_back
    if name and name != "Module.__call__":  # which only runs an imported model's code
        problem = f"`{name}` cannot take the variable size `{value}`. {_FIXED.capitalize()}"
    else:
        problem = f"`{value}` varies from call to call, so it cannot be {need}. {advice}, or {_FIXED}"
    raise VariableSizeError(f"{user_line()}: {problem}")


def _binary(function: Callable[[Any, Any], Any], combine: Any = None) -> tuple[Any, Any]:
    """An operator and its reflection. `combine` takes the symbols and two polynomials, where both are integers."""

    # To divide by a size may add a guard, or under `proving` none, so that is not remembered.
    never_guards = function in (operator.add, operator.sub, operator.mul)

    def apply(left: Any, right: Any) -> Any:
        size, other = (left, right) if type(left) is Size else (right, left)
        if not (combine and type(size) is Size and size.symbols.is_open and (never_guards or type(right) is int)):
            return work_out(left, right)
        if type(other) is Size and other.symbols is size.symbols:
            other = other.terms
        elif type(other) is not int:
            return work_out(left, right)
        if (result := size.symbols.results.get(key := (function, size is left, size.terms, other))) is None:
            result = size.symbols.results[key] = work_out(left, right)
        return result

    def work_out(left: Any, right: Any) -> Any:
        if not (isinstance(left, _OPERANDS) and isinstance(right, _OPERANDS)):
            return NotImplemented
        left, right = current(left), current(right)
        if not (isinstance(left, SYMBOLIC) or isinstance(right, SYMBOLIC)):
            return function(left, right)
        if combine is None or not (isinstance(left, INTEGERS) and isinstance(right, INTEGERS)):
            is_inexact = any(type(x) is Real or (type(x) is not Size and x * 256 % 1) for x in (left, right))
            if is_inexact and function in (operator.floordiv, operator.mod):
                _refuse(Real(function, (left, right)), "rounded as Python rounds it", "Use integers")
            return Real(function, (left, right))
        symbols = next(x.symbols for x in (left, right) if isinstance(x, Size))
        return symbols.size(combine(symbols, terms_of(left), terms_of(right)))

    return apply, lambda right, left: apply(left, right)


def _dividing(is_remainder: bool) -> Any:
    def combine(symbols: Symbols, dividend: Polynomial, divisor: Polynomial) -> Polynomial:
        if symbols.is_zero(divisor):
            raise ZeroDivisionError("integer division or modulo by zero")
        sign = -1 if symbols.is_negative(divisor) else 1
        operands = poly.scaled(dividend, sign), poly.scaled(divisor, sign)
        return poly.scaled(symbols.remainder(*operands), sign) if is_remainder else symbols.quotient(*operands)

    return combine


def _comparable(left: Any, right: Any) -> tuple[Any, Any]:
    """Two numbers that compare as these do in Python, and of which neither is a `Real`."""
    first, second = _rounded_once(left), _rounded_once(right)
    if first and _is_exact(first) and isinstance(right, int | float):
        return (first[0] if first[1] > 0 else -first[0]), right * abs(first[1])
    if first and second:
        (a, b), (c, d) = first, second
        if magnitude(a * d) + magnitude(c * b) < _SURE_IN_F64:  # then unequal fractions round to unequal doubles
            if b * d == 0:
                raise ZeroDivisionError("division by zero")
            return (a * d, c * b) if b * d > 0 else (c * b, a * d)
    _refuse(left if type(left) is Real else right, "compared as a float", "Compare integers, as in `size * 3 > 10`")


def _comparison(function: Callable[[Any, Any], bool]) -> Any:
    def compare(self: Any, other: Any) -> Any:
        if not isinstance(other, _OPERANDS):
            return NotImplemented
        left, right = current(self), current(other)
        if Real in (type(left), type(right)):
            return function(*_comparable(left, right))
        if type(left) is not Size:
            return function(left, right)
        if not isinstance(right, INTEGERS):  # all integers on one side of it compare alike
            if not abs(float(right)) < 2.0**63:
                return function(0, right)
            if right % 1:
                return function(0, 1) if left <= int(right // 1) else function(1, 0)
        gap = difference(left.terms, terms_of(right))
        if function in (operator.eq, operator.ne):
            return left.symbols.is_zero(gap) == (function is operator.eq)
        is_less = left.symbols.is_negative(poly.scaled(gap, -1) if function in (operator.gt, operator.le) else gap)
        return is_less == (function in (operator.lt, operator.gt))

    return compare


def _only_when_plain(function: Callable[..., Any], need: str, advice: str) -> Any:
    return lambda self, *others: function(self._plain(need, advice), *others)


class _Number:
    __slots__ = ()
    __array_priority__ = 1  # so that `np.int64(2) * size` is ours to work out

    __truediv__, __rtruediv__ = _binary(operator.truediv)
    __eq__, __ne__ = _comparison(operator.eq), _comparison(operator.ne)
    __lt__, __le__ = _comparison(operator.lt), _comparison(operator.le)
    __gt__, __ge__ = _comparison(operator.gt), _comparison(operator.ge)

    __and__ = __rand__ = _only_when_plain(operator.and_, "masked", "Use `%`")
    __floordiv__ = _only_when_plain(operator.floordiv, "divided as a float with `//`", "Use `math.floor`")

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __neg__(self) -> Any:
        return self * -1  # type: ignore[operator]

    def __pos__(self) -> Any:
        return self

    def _plain(self, need: str, advice: str) -> Any:
        return value if (value := current(self)) is not self else _refuse(self, need, advice)

    def __float__(self) -> float:
        return float(self._plain("a Python float", "Use operators on it, as in `size ** 0.5`"))

    def __int__(self) -> int:
        advice = "Write `x.shape[0]` for `len(x)`, tensor ops on `cb.arange` for a loop and `//` for `int`"
        return int(self._plain("a Python int", advice))

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        advice = "Use operators, `math.prod`, or a tensor from `cb.tensor`, `cb.arange` or `cb.full`"
        return np.asarray(self._plain("in a NumPy array", advice), dtype)

    def _cubepy_math(self, name: str, *operands: Any) -> Any:
        """`cb.minimum` and `cb.maximum` cost no guard."""
        given = [current(x) for x in operands]
        if tensors := [x for x in given if hasattr(x, "_cubepy_math") and not isinstance(x, SYMBOLIC)]:
            return tensors[0]._cubepy_math(name, *given)
        if not any(isinstance(x, SYMBOLIC) for x in given):
            return getattr(mathematics, name)(*given)
        if name in ("minimum", "maximum") and len(given) == 2 and all(isinstance(x, INTEGERS) for x in given):
            return (minimum if name == "minimum" else maximum)(*given)
        if name in ("sqrt", "rsqrt") and len(given) == 1:
            return given[0] ** (0.5 if name == "sqrt" else -0.5)
        _refuse(self, f"given to `cb.{name}` with no tensor", "Wrap it in `cb.tensor`")

    def __hash__(self) -> int:
        """The library's own tables want the symbol. In a user's, it would silently miss the number."""
        if is_library_file(sys._getframe(1).f_code.co_filename):
            return id(self)
        return hash(self._plain("a key of a dict, a set or a cache", "Compare it with `==`"))

    def __format__(self, spec: str) -> str:
        return str(self) if (value := current(self)) is self else format(value, spec)

    def __copy__(self) -> Any:
        return self

    def __deepcopy__(self, memo: object) -> Any:
        return self


class Size(_Number):
    """An integer that depends on dims. Equal polynomials are one object."""

    __slots__ = ("symbols", "terms")

    def __init__(self, symbols: Symbols, terms: Polynomial) -> None:
        self.symbols, self.terms = symbols, terms

    __add__, __radd__ = _binary(operator.add, lambda _, left, right: collected(left + right))
    __sub__, __rsub__ = _binary(operator.sub, lambda _, left, right: difference(left, right))
    __mul__, __rmul__ = _binary(operator.mul, lambda _, left, right: poly.product(left, right))
    __floordiv__, __rfloordiv__ = _binary(operator.floordiv, _dividing(is_remainder=False))
    __mod__, __rmod__ = _binary(operator.mod, _dividing(is_remainder=True))
    __index__ = _Number.__int__

    def __rpow__(self, base: Any) -> Any:
        if isinstance(base, INTEGERS) and self >= 0:  # then Python's is an integer
            return 1 << self if always_equal(base, 2) else base ** int(self)
        return _binary(operator.pow)[1](self, base)

    def __pow__(self, power: Any) -> Any:
        if isinstance(power, INTEGERS) and power >= 0:
            if (power := int(power)) >= 64:
                return int(self) ** power
            return self * self ** (power - 1) if power else 1
        return _binary(operator.pow)[0](self, power)

    def __divmod__(self, other: Any) -> Any:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> Any:
        return other // self, other % self

    def __lshift__(self, count: Any) -> Any:
        return self * (1 << count)

    def __rshift__(self, count: Any) -> Any:
        return self // (1 << count)

    def __rlshift__(self, number: Any) -> Any:
        if current(self) is not self or self < 0 or self > 62:
            return number << int(self)
        return number * self._through(Operation.POWER_OF_TWO)

    def bit_length(self) -> Any:
        size = abs(self)
        return size._through(Operation.BIT_LENGTH) if type(size) is Size else size.bit_length()

    def _through(self, operation: Operation) -> Any:
        """With an operand that suits it even where guards fail."""
        symbols = self.symbols
        operand = symbols.atom(Operation.MAX, self.terms, ())
        if operation is Operation.POWER_OF_TWO:
            operand = symbols.atom(Operation.MIN, operand, constant(62))
        return symbols.size(symbols.atom(operation, operand))

    def __abs__(self) -> Any:
        return maximum(self, -self)

    def __round__(self, digits: None = None) -> Any:
        return self

    __floor__ = __ceil__ = __trunc__ = __round__

    def __repr__(self) -> str:
        return self.symbols.show(self.terms) if self.symbols.is_open else str(current(self))


class Real(_Number):
    """A float that depends on dims, such as `length ** -0.5`. Tensor ops take it.

    Python's are doubles. One that `is_stepwise`, as in an ONNX graph, is rounded to the op's dtype at each step.
    """

    __slots__ = ("function", "is_stepwise", "operands", "symbols")

    def __init__(self, function: Callable[..., Any], operands: tuple[Any, ...], is_stepwise: bool = False) -> None:
        self.function, self.operands, self.is_stepwise = function, operands, is_stepwise
        self.symbols: Symbols = next(x.symbols for x in operands if isinstance(x, SYMBOLIC))

    __add__, __radd__ = _binary(operator.add)
    __sub__, __rsub__ = _binary(operator.sub)
    __mul__, __rmul__ = _binary(operator.mul)
    __pow__, __rpow__ = _binary(operator.pow)

    def _ratio(self) -> tuple[Any, Any]:
        """Two integers whose quotient rounds as the float does."""
        if (value := current(self)) is not self:
            return value.as_integer_ratio()  # type: ignore[no-any-return]
        advice = "Use integers, as in `size * 3 // 10`"
        return _rounded_once(self) or _refuse(self, "rounded as Python rounds it", advice)

    def __floor__(self) -> Any:
        top, bottom = self._ratio()
        return top // bottom

    def __round__(self, digits: int | None = None) -> Any:
        if digits is not None or current(self) is not self:
            return round(self._plain("rounded to digits", "Leave out the digits"), digits)
        top, bottom = self._ratio()
        return (2 * top + bottom) // (4 * bottom) - (bottom - 2 * top) // (4 * bottom)  # a tie goes to the even one

    def __ceil__(self) -> Any:
        top, bottom = self._ratio()
        return -(-top // bottom)

    def __trunc__(self) -> Any:
        return maximum(math.floor(self), 0) + minimum(math.ceil(self), 0)

    def __repr__(self) -> str:
        signs = {"add": "+", "sub": "-", "mul": "*", "truediv": "/", "pow": "**", "floordiv": "//", "mod": "%"}
        shown = (f"({x})" if " " in str(x) else str(x) for x in self.operands)
        return f" {signs[self.function.__name__]} ".join(shown) if self.symbols.is_open else str(current(self))


numbers.Integral.register(Size)
SYMBOLIC = (Size, Real)
INTEGERS = (int, np.integer, Size)
_OPERANDS = (*INTEGERS, Real, float, np.floating)


def current(value: Any) -> Any:
    """Itself, unless it is a symbol of a trace that is over."""
    if isinstance(value, SYMBOLIC) and not value.symbols.is_open:
        return substituted(value, value.symbols.as_traced)
    return value


def as_fraction(x: Any, of_number: Callable[[Any], tuple[Any, Any] | None]) -> tuple[Any, Any] | None:
    """What a formula would be with no rounding, as two integers. `of_number` gives those of a size or a constant."""
    if type(x) is not Real:
        return of_number(x)
    left, right = (as_fraction(operand, of_number) for operand in x.operands)
    if not (left and right) or x.function not in (operator.add, operator.sub, operator.mul, operator.truediv):
        return None
    (a, b), (c, d) = left, right
    if x.function in (operator.mul, operator.truediv):
        return (a * c, b * d) if x.function is operator.mul else (a * d, b * c)
    return x.function(a * d, c * b), b * d


def as_decimal(number: Any) -> tuple[Any, Any] | None:
    """As 3 and 10 for 0.3."""
    if isinstance(number, INTEGERS):
        return as_size(number), 1
    near = Fraction(float(number) if math.isfinite(number) else 0).limit_denominator(1 << 20)
    return near.as_integer_ratio() if float(near) == float(number) else None


def _rounded_once(x: Any) -> tuple[Any, Any] | None:
    """Two integers, if Python's float is the double nearest to their quotient. That of `size * 0.3` need not be."""
    if type(x) is Real and (x.is_stepwise or not all(_is_exact(_rounded_once(each)) for each in x.operands)):
        return None
    found = as_fraction(x, as_decimal) if isinstance(x, (*INTEGERS, Real, float)) else None  # not NumPy's narrow floats
    return found if found and max(map(magnitude, found)) < _SURE_IN_F64 else None


def _is_exact(fraction: tuple[Any, Any] | None) -> bool:
    return fraction is not None and type(fraction[1]) is int and fraction[1].bit_count() == 1


def python_type(value: Any) -> type:
    """That which it has in a plain call."""
    return int if type(value) is Size else float if type(value) is Real else type(value)


def terms_of(size: Any) -> Polynomial:
    return size.terms if type(size) is Size else constant(int(size))


def as_size(value: Any) -> int:
    """As `operator.index`, but a symbol stays one."""
    return value if type(value) is Size and value.symbols.is_open else operator.index(value)  # type: ignore[return-value]


def varies(size: object) -> bool:
    return type(size) is Size


def lowest(size: Any) -> int:
    return size.symbols.bounds(size.terms)[0] if type(size) is Size else size


def highest(size: Any) -> int:
    return size.symbols.bounds(size.terms)[1] if type(size) is Size else size


def magnitude(size: Any) -> int:
    return max(-lowest(size), highest(size))


def _extreme(operation: Operation, plain: Callable[[Any, Any], Any]) -> Callable[..., int]:
    def extreme(found: Any, *others: Any) -> Any:
        for other in others:
            left, right = current(found), current(other)
            has_fraction = any(type(x) is Real or (isinstance(x, float) and x % 1) for x in (left, right))
            if Size in (type(left), type(right)) and not has_fraction:
                symbols = (left if type(left) is Size else right).symbols
                found = symbols.size(symbols.extreme(operation, terms_of(left), terms_of(right)))
            else:
                found = plain(left, right)
        return found

    return extreme


# As `min` and `max`, with no guard if all are whole.
minimum, maximum = _extreme(Operation.MIN, min), _extreme(Operation.MAX, max)


def substituted(value: T, evaluate: Evaluator) -> T:
    """With a number for each symbol, at any depth of tuples and dataclasses. What has none stays the same object."""
    given: Any = value
    if type(given) is int:  # the commonest
        return value
    if type(given) is Size:
        given = evaluate(given.terms)
    elif type(given) is Real:
        given = given.function(*substituted(given.operands, evaluate))
    elif isinstance(given, tuple):
        items = [substituted(item, evaluate) for item in given]
        if not all(map(operator.is_, items, given)):
            given = given._make(items) if is_named_tuple(type(given)) else tuple(items)  # type: ignore[attr-defined]
    elif dataclasses.is_dataclass(type(given)) and not callable(given):
        old = {field.name: getattr(given, field.name) for field in dataclasses.fields(given) if field.init}
        new = {name: item for name in old if (item := substituted(old[name], evaluate)) is not old[name]}
        given = dataclasses.replace(given, **new) if new else given
    return given  # type: ignore[no-any-return]
