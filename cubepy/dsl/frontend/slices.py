"""A slice along one axis: Python's clipping at run time, and what is known of it at compile time."""

from __future__ import annotations

import itertools
from collections import Counter
from typing import Any, NamedTuple

from cubepy.dsl.frontend import tiles
from cubepy.dsl.frontend.context import Context, lowers
from cubepy.dsl.frontend.promotion import require_integer
from cubepy.dsl.frontend.values import Diagnostic, Dynamic, Slice, constant_int, is_number, known
from cubepy.dsl.ir import Constant, Op, Value
from cubepy.dsl.passes.signs import is_nonnegative
from cubepy.dsl.types import I32, U32

MAX_LANES = 16
_ONE = "one"  # the term of a sum's constant


class Clipped(NamedTuple):
    start: Value
    length: Value
    step: int
    greatest: int  # length


@lowers(slice)
def make_slice(context: Context, first: Any, /, *rest: Any) -> Slice:
    if not context.has_tiles:
        raise Diagnostic(
            "only a `tiles` launch can use a slice", "Index one element at a time, or launch `kernel.tiles(...)`."
        )
    if len(rest) > 2:
        raise Diagnostic("a slice has at most a start, a stop and a step", "Check the call.")
    bounds = (first, *rest, None)[:3] if rest else (None, first, None)
    for bound in bounds:
        if bound is not None:
            require_integer(bound, "a slice's bound")
    return Slice(*bounds)


def saturated(context: Context, number: Any) -> Value:
    """An integer as an i32. One that does not fit is beyond any array, and stays so."""
    build = context.build
    if is_number(known(number)):
        return build.constant(I32, max(I32.lowest, min(known(number), I32.highest)))
    value = number.value
    if value.type is U32 or value.type.size == 8:
        value = build.apply(Op.MIN, value, I32.highest)
        value = build.apply(Op.MAX, value, I32.lowest) if value.type.is_signed else value
    return build.convert(value, I32)


def _terms(context: Context, value: Value, factor: int, into: Counter[Any]) -> None:
    """Adds `factor` times an integer to a sum of multiples."""
    if isinstance(value, Constant):
        into[_ONE] += factor * int(value.value)
    elif value in context.greatest:
        into[value] += factor
    elif value.op in (Op.ADD, Op.SUB):
        _terms(context, value.args[0], factor, into)
        _terms(context, value.args[1], factor if value.op is Op.ADD else -factor, into)
    elif value.op is Op.MUL:  # so that `(i + 1) * n - i * n` cancels too
        left, right = Counter[Any](), Counter[Any]()
        _terms(context, value.args[0], factor, left)
        _terms(context, value.args[1], 1, right)
        for (first, times), (second, more) in itertools.product(left.items(), right.items()):
            into[first if second is _ONE else second if first is _ONE else frozenset([first, second])] += times * more
    else:
        into[id(context.bindings_read[value]) if value in context.bindings_read else value] += factor


def greatest_difference(context: Context, stop: Value, start: Value) -> tuple[int, bool] | None:
    """The most that `stop - start` can be, and whether it is always that."""
    terms: Counter[Any] = Counter()
    _terms(context, stop, 1, terms)
    _terms(context, start, -1, terms)
    constant, rest = terms.pop(_ONE, 0), {term: factor for term, factor in terms.items() if factor}
    if all(term in context.greatest and factor > 0 for term, factor in rest.items()):
        return constant + sum(context.greatest[term] * factor for term, factor in rest.items()), not rest
    if not isinstance(stop, Constant) and stop.op is Op.MIN:
        bounds = [found[0] for arm in stop.args if (found := greatest_difference(context, arm, start))]
        return (min(bounds), False) if bounds else None
    if not isinstance(start, Constant) and start.op is Op.MAX:
        bounds = [found[0] for arm in start.args if (found := greatest_difference(context, stop, arm))]
        return (min(bounds), False) if bounds else None
    return None


def _position(context: Context, bound: Value, length: Value) -> Value:
    build = context.build
    inside = build.apply(Op.MIN, bound, length)
    if is_nonnegative(bound):
        return inside
    return build.select(build.apply(Op.LT, bound, 0), build.apply(Op.MAX, build.add(bound, length), 0), inside)


def clip(context: Context, given: Slice, length: Value) -> Clipped:
    """As `given.indices(length)`."""
    build = context.build
    step = 1 if given.step is None else constant_int(given.step, "the step of a slice")
    if not 0 < step <= I32.highest:
        raise Diagnostic("the step of a tile's slice must be positive", "To reverse, index with a `cb.arange` tile.")
    start = saturated(context, 0 if given.start is None else given.start)
    stop = length if given.stop is None else saturated(context, given.stop)
    is_tail = given.stop is None and isinstance(start, Constant) and start.value < 0
    found = greatest_difference(context, build.constant(I32, 0) if is_tail else stop, start)
    if found is None and type(given.start) is type(given.stop) is Dynamic:  # of a type that had to be converted
        found = greatest_difference(context, given.stop.value, given.start.value)
        found = found and (found[0], False)
    if found is None or (found[0] < 0 and not all(map(is_nonnegative, (start, stop)))):
        raise Diagnostic(
            "the greatest length of this slice is not known at compile time",
            "Write it as `start : start + size` or `:size`, with a literal or a `Const` parameter for `size`.",
        )
    most, is_exact = max(found[0], 1), found[1]
    if is_exact and found[0] > 0 and start in context.counts:  # the usual slice of a loop, in fewer instructions
        first = build.apply(Op.MIN, build.apply(Op.MAX, start, 0), length)  # a prefetch beyond the loop may wrap
        count = build.apply(Op.MIN, build.sub(length, first), min(most, I32.highest))
    elif isinstance(start, Constant) and not start.value:
        first, count = start, _position(context, stop, length)
    else:
        first = _position(context, start, length)
        count = build.apply(Op.MAX, build.sub(_position(context, stop, length), first), 0)
    if not is_exact:  # a negative bound counts from the end
        problem = f"this slice has {{}} elements, and its tile has room for {most}"
        tiles.require_at_run_time(context, build.apply(Op.LE, count, most), problem, count)
    count = count if is_exact else build.apply(Op.MIN, count, most)
    if step > 1:  # rounded up, in a form that cannot overflow
        count = build.add(build.apply(Op.FLOOR_DIV, build.sub(count, 1), step), 1)
    return Clipped(first, count, step, -(-most // step))


def alignment(context: Context, value: Value, seen: dict[Value, int]) -> int:
    """A power of two that divides an integer, up to the widest vector."""
    if isinstance(value, Constant):
        return min(int(value.value) & -int(value.value), MAX_LANES) or MAX_LANES
    if value not in seen:
        operands = (alignment(context, arg, seen) for arg in value.args[value.op is Op.SELECT :])
        if value.op in (Op.ADD, Op.SUB, Op.MIN, Op.MAX, Op.SELECT):
            seen[value] = min(operands)
        elif value.op is Op.MUL:
            seen[value] = min(next(operands) * next(operands), MAX_LANES)
        else:
            seen[value] = context.multiples.get(value.detail, 1) if value.op is Op.PARAMETER else 1
    return seen[value]
