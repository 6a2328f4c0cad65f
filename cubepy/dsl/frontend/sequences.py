"""Things to loop over. Tuples are unrolled; ranges and arrays become run-time loops."""

from __future__ import annotations

import ast
from dataclasses import replace
from typing import Any

from cubepy.dsl import intrinsics
from cubepy.dsl.frontend import arrays, tiles
from cubepy.dsl.frontend.context import MAX_UNROLL, Context, lowers
from cubepy.dsl.frontend.messages import fail_unless
from cubepy.dsl.frontend.operators import binary, lane_of, special_method
from cubepy.dsl.frontend.promotion import coerce, require_integer, typing_of
from cubepy.dsl.frontend.tables import look_up
from cubepy.dsl.frontend.values import (
    ArrayView,
    CountedItems,
    Diagnostic,
    Dynamic,
    IteratorValue,
    Strength,
    Tile,
    checked_tuple,
    describe,
    is_matrix,
    is_number,
    is_scalar,
    items_of,
    known,
)
from cubepy.dsl.ir import Op, Value
from cubepy.dsl.passes.signs import is_nonnegative
from cubepy.dsl.types import BOOL, I32, I64, VectorType, unsigned_like


def iterable(context: Context, value: Any) -> tuple[Any, ...] | CountedItems:
    if isinstance(value, IteratorValue):
        return value.items
    if isinstance(value, CountedItems):
        return value
    if isinstance(value, range):
        return _constant_range(context, value)
    if isinstance(value, ArrayView):
        if value.rank != 1:
            raise Diagnostic(
                f"only an array of one axis can be looped over, and `{value.memory.name}` has {value.rank}",
                f"Loop over `{value.memory.name}.flat`, or over `range` of each axis.",
            )
        return CountedItems(arrays.shape_of(context, value)[0], lambda k: arrays.load(context, value, k), True)
    if type(value) is Dynamic and isinstance(value.type, VectorType):
        return tuple(lane_of(context, value, k) for k in range(value.type.lanes))
    items = value.fields if is_matrix(value) else items_of(value)
    if items is None:
        raise Diagnostic(f"{describe(value)} has no items", "Loop over `range(n)`, a tuple or an array.")
    return items


def fixed_items(context: Context, value: Any) -> tuple[Any, ...]:
    """All the items, which must be a number known at compile time."""
    items = fixed_counted(context, value)
    return tuple(items.item(k) for k in range(items.count))


def fixed_counted(context: Context, value: Any) -> CountedItems:
    """Like `fixed_items`, but an array's element is not read until it is asked for."""
    items = iterable(context, value)
    if isinstance(items, tuple):
        return CountedItems(len(items), items.__getitem__)
    count = known(items.count)
    if not is_number(count) and items.reads_memory:
        raise Diagnostic("the length of this array is not known at compile time", "Go through it with a `for` loop.")
    if not is_number(count):
        raise Diagnostic(
            "the number of items is not known at compile time",
            "Make the bounds constants, such as `Const` parameters, or write a plain `for` loop.",
        )
    if count > MAX_UNROLL:
        raise Diagnostic(
            f"{count:,} items are too many to unroll", f"The limit is {MAX_UNROLL:,}. Write a plain `for` loop."
        )
    context.charge_budget(count // 4)
    return CountedItems(count, items.item)


def _constant_range(context: Context, span: range) -> CountedItems:
    count = max(0, -((span.start - span.stop) // span.step))
    dtype = I32 if not count or all(I32.holds(n) for n in (span[0], span[-1], count)) else I64
    if count and not all(I64.holds(n) for n in (span[0], span[-1], count)):
        raise Diagnostic("this range does not fit in 64 bits", "Use `while True` for a loop without an end.")

    def item(k: Any) -> Any:
        if is_number(k):
            return span[k]
        offset = context.build.mul(coerce(context, k, dtype), span.step)
        return Dynamic(context.build.add(offset, span.start), Strength.WEAK)

    return CountedItems(count, item)


@lowers(range)
def _range(context: Context, first: Any, stop: Any = None, step: Any = 1, /) -> Any:
    bounds = [0, first, step] if stop is None else [first, stop, step]
    for bound in bounds:
        if not is_scalar(bound) or typing_of(bound).type is not BOOL:
            require_integer(bound, "a bound of `range`")
    if known(step) == 0:
        raise Diagnostic("the step of `range` is zero", "Use a step that moves toward the end.")
    if all(is_number(known(bound)) for bound in bounds):
        return range(*map(known, bounds))
    build = context.build
    bounds = [_plain_int(context, bound) for bound in bounds]
    dtype = I32 if all(typing_of(bound).type is I32 for bound in bounds) else I64
    start, end, stride = (coerce(context, bound, dtype) for bound in bounds)
    falling = build.apply(Op.LT, stride, 0)
    if context.checked:
        fail_unless(context, build.apply(Op.NE, stride, 0), "assert", ["the step of `range` is zero"])
    count = Dynamic(_trip_count(context, start, end, stride, falling), Strength.WEAK)

    def item(k: Any) -> Dynamic:
        value = build.add(start, build.mul(coerce(context, k, dtype), stride))
        if is_nonnegative(start) and is_nonnegative(stride):
            context.counts.add(value)
        return Dynamic(value, Strength.WEAK)

    return CountedItems(count, item)


def _plain_int(context: Context, bound: Any) -> Any:
    """`range` gives plain ints, so narrow or unsigned bounds do not make its items wrap."""
    if is_number(known(bound)):
        return int(known(bound))
    dtype = I64 if bound.type.size == 8 else I32
    plain = coerce(context, bound, dtype)
    if context.checked and bound.type is unsigned_like(dtype):
        message = ["the bound ", (bound, None), f" of `range` does not fit in {dtype}"]
        fail_unless(context, context.build.apply(Op.GE, plain, 0), "assert", message)
    return Dynamic(plain, Strength.WEAK)


def _trip_count(context: Context, start: Value, stop: Value, step: Value, falling: Value) -> Value:
    """Counting first means that stepping past the end cannot wrap around and go on."""
    build, unsigned = context.build, unsigned_like(start.type)
    low, high = build.select(falling, stop, start), build.select(falling, start, stop)
    size = build.select(falling, build.apply(Op.NEG, step), step)
    count = build.sub(build.apply(Op.MAX, high, low), low)
    if size is build.constant(size.type, 1):
        return count
    last = build.apply(Op.FLOOR_DIV, build.convert(build.sub(count, 1), unsigned), build.convert(size, unsigned))
    runs = build.all_of([build.apply(Op.NE, count, 0), build.apply(Op.NE, step, 0)])
    return build.select(runs, build.add(build.convert(last, start.type), 1), 0)


@lowers(intrinsics.unroll)
def _unroll(context: Context, items: Any) -> IteratorValue:
    counted = iterable(context, items)
    if isinstance(counted, CountedItems) and counted.reads_memory:
        raise Diagnostic("a loop over an array's elements cannot be unrolled", "Unroll `range(n)` and index the array.")
    return IteratorValue(fixed_items(context, counted))


@lowers(enumerate)
def _enumerate(context: Context, iterable_: Any, /, start: Any = 0) -> IteratorValue:
    require_integer(start, "the start of `enumerate`")
    items = iterable(context, iterable_)
    if isinstance(items, tuple):
        return IteratorValue(tuple((binary(context, ast.Add, start, k), item) for k, item in enumerate(items)))
    return IteratorValue(replace(items, item=lambda k: (binary(context, ast.Add, start, k), items.item(k))))


@lowers(reversed)
def _reversed(context: Context, sequence: Any, /) -> IteratorValue:
    if isinstance(sequence, IteratorValue):
        raise Diagnostic("an iterator cannot be reversed", "Reverse the range or tuple inside it.")
    items = iterable(context, sequence)
    if isinstance(items, tuple):
        return IteratorValue(items[::-1])
    last = binary(context, ast.Sub, items.count, 1)
    return IteratorValue(replace(items, item=lambda k: items.item(binary(context, ast.Sub, last, k))))


@lowers(zip)
def _zip(context: Context, *iterables: Any, strict: Any = False) -> IteratorValue:
    columns = [iterable(context, each) for each in iterables]
    counts = [len(column) if isinstance(column, tuple) else known(column.count) for column in columns]
    if strict is not False and (not all(map(is_number, counts)) or len(set(counts)) > 1):
        raise Diagnostic(
            "the lengths in this strict `zip` are not known to be equal", "Drop `strict`, and `assert` instead."
        )
    count = context.call(min, [tuple(counts)], {}) if counts else 0
    counted = [column for column in columns if isinstance(column, CountedItems)]
    reads_memory = any(column.reads_memory for column in counted)
    if (not counted or len(counted) < len(columns)) and is_number(known(count)) and not reads_memory:
        unrolled = (c if isinstance(c, tuple) else fixed_items(context, replace(c, count=count)) for c in columns)
        return IteratorValue(tuple(zip(*unrolled, strict=False)))

    def row(k: Any) -> tuple[Any, ...]:
        return tuple(
            look_up(context, c, k, may_be_outside=False) if isinstance(c, tuple) else c.item(k) for c in columns
        )

    return IteratorValue(CountedItems(count, row, reads_memory) if () not in columns else ())


@lowers(tuple)
def _tuple(context: Context, items: Any = (), /) -> tuple[Any, ...]:
    return checked_tuple(fixed_items(context, items))


@lowers(len)
def _len(context: Context, value: Any, /) -> Any:
    if isinstance(value, ArrayView) and value.rank:
        return arrays.shape_of(context, value)[0]
    if type(value) is Tile:
        return tiles.shape_of(context, value)[0]
    if (method := special_method(context, value, "len")) is not None:
        return context.call(method, [value], {})
    if isinstance(value, str):
        return len(value)
    if isinstance(value, IteratorValue | ArrayView):
        raise Diagnostic(f"{describe(value)} has no length", "`len` takes tuples, ranges and arrays with an axis.")
    items = iterable(context, value)
    return len(items) if isinstance(items, tuple) else items.count
