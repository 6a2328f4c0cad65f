"""Expressions, each evaluated in Python's order."""

from __future__ import annotations

import ast
import collections
import dataclasses
import enum
import functools
import math
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any

from cubepy.dsl.captures import MISSING, dotted_name
from cubepy.dsl.classes import field_names, intercepts_fields, is_struct_class
from cubepy.dsl.frontend import arrays, names, operators, slices, tile_functions, tile_indexing, vectors
from cubepy.dsl.frontend.comparisons import compare
from cubepy.dsl.frontend.conditions import branch_on, condition, fold_lazily, has_skippable_walrus, short_circuit
from cubepy.dsl.frontend.context import MAX_UNROLL, Context
from cubepy.dsl.frontend.flow import choose, fetch_chosen
from cubepy.dsl.frontend.messages import f_string
from cubepy.dsl.frontend.operators import as_bool
from cubepy.dsl.frontend.sequences import fixed_counted, fixed_items
from cubepy.dsl.frontend.suggestions import no_attribute
from cubepy.dsl.frontend.values import (
    ArrayView,
    CountedItems,
    Diagnostic,
    Dynamic,
    IteratorValue,
    Method,
    Slice,
    Struct,
    Tile,
    as_array,
    checked_tuple,
    describe,
    is_matrix,
    is_number,
    is_scalar,
    is_vector,
    items_of,
)
from cubepy.dsl.function import Function
from cubepy.dsl.ir import Op
from cubepy.dsl.types import ScalarType

_OUTSIDE_THE_LANGUAGE: dict[type, tuple[str, str]] = {
    ast.List: ("a list", "Use a tuple, or `cb.local(dtype, n)` for an array that changes."),
    ast.ListComp: ("a list", "Write `tuple(... for k in range(n))`, or fill a `cb.local` array."),
    ast.Dict: ("a dict", "Use a named tuple, or `match` on an integer."),
    ast.DictComp: ("a dict", "Use a named tuple, or `match` on an integer."),
    ast.Set: ("a set", "Use a tuple."),
    ast.SetComp: ("a set", "Use a tuple."),
    ast.Lambda: ("a lambda", "Define a @cb.func helper outside the kernel."),
}
_CHOSEN = "chosen#"
_CONSUMERS = (tuple, sum, min, max, any, all, math.prod)
_NAMED_TUPLE_REPLACE = vars(collections.namedtuple("Sample", ()))["_replace"].__code__


@functools.singledispatch
def evaluate(node: ast.expr, context: Context) -> Any:
    what, advice = _OUTSIDE_THE_LANGUAGE.get(type(node), ("this expression", "Check the language reference."))
    raise Diagnostic(f"a kernel cannot use {what}", advice)


@evaluate.register
def _constant(node: ast.Constant, context: Context) -> Any:
    if is_number(node.value) or isinstance(node.value, str | None):
        return node.value
    if isinstance(node.value, complex):
        raise Diagnostic("a kernel has no complex numbers", "Keep the real and imaginary parts as two floats.")
    raise Diagnostic(f"a kernel cannot use `{node.value!r}`", "Use numbers; index with one integer per axis.")


@evaluate.register
def _name(node: ast.Name, context: Context) -> Any:
    return names.read(context, node.id)


@evaluate.register
def _walrus(node: ast.NamedExpr, context: Context) -> Any:
    names.assign(context, node.target.id, context.evaluate(node.value))
    return names.read(context, node.target.id)


@evaluate.register
def _string(node: ast.JoinedStr, context: Context) -> Any:
    text = f_string(context, node)
    if len(text if isinstance(text, str) else text.pieces) > MAX_UNROLL:  # it could double at each step
        raise Diagnostic(f"this string has more than {MAX_UNROLL:,} characters", "Print it in parts.")
    return text


def _spread(context: Context, nodes: list[ast.expr]) -> list[Any]:
    values: list[Any] = []
    for node in nodes:
        if isinstance(node, ast.Starred):
            values += fixed_items(context, context.evaluate(node.value))
        else:
            values.append(context.evaluate(node))
    return values


@evaluate.register
def _tuple(node: ast.Tuple, context: Context) -> Any:
    items = checked_tuple(tuple(_spread(context, node.elts)))
    context.charge_budget(len(items) // 16)
    return items


@evaluate.register
def _slice(node: ast.Slice, context: Context) -> Any:
    return slices.make_slice(context, *(b and context.evaluate(b) for b in (node.lower, node.upper, node.step)))


@evaluate.register
def _binary(node: ast.BinOp, context: Context) -> Any:
    chain = [node]  # a long sum is a deep tree, so walk down it without recursion
    while isinstance(chain[-1].left, ast.BinOp):
        chain.append(chain[-1].left)
    value = context.evaluate(chain[-1].left)
    for link in reversed(chain):
        right = context.evaluate(link.right)
        context.point_at(link)
        value = operators.binary(context, type(link.op), value, right)
    return value


@evaluate.register
def _unary(node: ast.UnaryOp, context: Context) -> Any:
    if isinstance(node.op, ast.Not):
        return operators.negate(context, as_bool(condition(context, node.operand)))
    return operators.unary(context, type(node.op), context.evaluate(node.operand))


@evaluate.register
def _boolean(node: ast.BoolOp, context: Context) -> Any:
    return fold_lazily(context, node, context.evaluate)


@evaluate.register
def _conditional(node: ast.IfExp, context: Context) -> Any:
    then, otherwise = (functools.partial(context.evaluate, side) for side in (node.body, node.orelse))
    if not has_skippable_walrus(node.test):
        return choose(context, condition(context, node.test), then, otherwise)
    frame = context.frame
    branch_on(context, node.test, lambda: frame.bind(_CHOSEN, then()), lambda: frame.bind(_CHOSEN, otherwise()))
    return fetch_chosen(context, frame.binding(_CHOSEN))


@evaluate.register
def _comparison(node: ast.Compare, context: Context) -> Any:
    def link(left: Any, k: int) -> Any:
        right = context.evaluate(node.comparators[k])
        result = compare(context, type(node.ops[k]), left, right)
        return result if k + 1 == len(node.ops) else short_circuit(context, True, result, lambda: link(right, k + 1))

    return link(context.evaluate(node.left), 0)


def _consume(context: Context, consumer: Any, node: ast.GeneratorExp, source: Any) -> Any:
    """Unroll a generator over `source`. Like Python's, `any` and `all` run nothing past the item that decides."""
    frame, stops_early = context.frame, consumer is any or consumer is all
    nothing: Any = consumer is all if stops_early else ()

    def bind(target: ast.expr, value: Any) -> None:
        if not isinstance(target, ast.Name):
            raise Diagnostic("the target of a generator must be a name", "Write a plain `for` loop.")
        frame.comprehension[target.id] = value

    def one(depth: int, items: CountedItems, k: int) -> Any:
        clause = node.generators[depth]
        unpack(context, clause.target, items.item(k), bind)
        if not all(_constant_filter(context, test) for test in clause.ifs):
            return nothing
        if depth + 1 < len(node.generators):
            return each(depth + 1, context.evaluate(node.generators[depth + 1].iter))
        return as_bool(condition(context, node.elt)) if stops_early else (context.evaluate(node.elt),)

    def each(depth: int, iterable: Any) -> Any:
        outer, path, result = frame.comprehension, context.path, nothing
        items = fixed_counted(context, iterable)
        for k in range(items.count):
            context.charge_budget()
            frame.comprehension, context.path = dict(outer), (*path, k)
            step = functools.partial(one, depth, items, k)
            result = short_circuit(context, consumer is all, result, step) if stops_early else result + step()
        frame.comprehension, context.path = outer, path
        return result

    return (each(0, source),) if stops_early else IteratorValue(each(0, source))


def _constant_filter(context: Context, test: ast.expr) -> bool:
    passes = condition(context, test)
    if not isinstance(passes, bool):
        raise Diagnostic(
            "the `if` of a generator must be known at compile time", "Use `value if test else 0`, or a loop."
        )
    return passes


@evaluate.register
def _generator(node: ast.GeneratorExp, context: Context) -> Any:
    raise Diagnostic(
        "a generator must be the one argument of a function that uses it up",
        "Wrap it in `tuple`, `sum`, `min`, `max`, `any` or `all`.",
    )


def unpack(context: Context, target: ast.expr, value: Any, bind: Callable[[Any, Any], None]) -> None:
    """Take `value` apart as an assignment to `target` does, calling `bind` on each leaf."""
    if not isinstance(target, ast.Tuple | ast.List):
        bind(target, value)
        return
    if is_scalar(value):
        raise Diagnostic(
            f"{describe(value)} cannot be unpacked into {len(target.elts)} names",
            "Is the launch missing an axis? `cb.index()` has one number per argument of `forall`.",
        )
    items, targets = list(fixed_items(context, value)), target.elts
    if any(isinstance(each, ast.Starred) for each in targets):
        raise Diagnostic("a starred target makes a list", "Slice the tuple instead: `rest = t[1:]`.")
    if len(items) != len(targets):
        raise Diagnostic(
            f"{len(items)} values cannot be unpacked into {len(targets)} names", "Give one name per value."
        )
    for each, item in zip(targets, items, strict=True):
        unpack(context, each, item, bind)


@evaluate.register
def _call(node: ast.Call, context: Context) -> Any:
    callee, name = context.evaluate(node.func), context.assigned_name
    first: Any = node.args[0] if node.args else None
    is_consumed = isinstance(first, ast.GeneratorExp) and any(callee is consumer for consumer in _CONSUMERS)
    # A generator's first iterable is evaluated in its place, and the rest of it only when the call runs.
    args = _spread(context, [first.generators[0].iter, *node.args[1:]] if is_consumed else node.args)
    if any(keyword.arg is None for keyword in node.keywords):
        raise Diagnostic("a kernel cannot use `**` in a call", "Name each argument.")
    keywords = {str(keyword.arg): context.evaluate(keyword.value) for keyword in node.keywords}
    if is_consumed:
        args[0] = _consume(context, callee, first, args[0])
    context.assigned_name = name
    return context.call(callee, args, keywords)


@evaluate.register
def _attribute(node: ast.Attribute, context: Context) -> Any:
    path = dotted_name(node)
    if path and not names.is_local(context, path[0]) and (dotted := ".".join(path)) in context.frame.names:
        found = context.frame.names[dotted]
        if found is MISSING:
            raise no_attribute(holder := ".".join(path[:-1]), node.attr, dir(context.frame.names[holder]))
        return names.capture(context, found, dotted)
    return attribute(context, as_array(context.evaluate(node.value)), node)


def attribute(context: Context, owner: Any, node: ast.Attribute) -> Any:
    if isinstance(owner, ArrayView):
        return arrays.attribute(context, owner, node.attr)
    if type(owner) is Tile or (context.has_tiles and is_scalar(owner) and node.attr == "astype"):
        return tile_functions.attribute(context, owner, node.attr)
    if type(owner) is Slice and node.attr in ("start", "stop", "step"):
        return getattr(owner, node.attr)
    if is_vector(owner) or is_matrix(owner):
        return vectors.attribute(context, owner, node.attr)
    if isinstance(owner, Struct):
        return _member(context, owner, node.attr)
    if type(owner) is Dynamic and node.attr == "dtype":
        return owner.type
    if isinstance(owner, ScalarType) and node.attr in ("size", "bits", "is_float", "is_integer", "is_signed"):
        return getattr(owner, node.attr)
    if isinstance(owner, enum.Enum) and node.attr in ("name", "value"):
        return names.capture(context, getattr(owner, node.attr), node.attr)
    if is_struct_class(owner) and node.attr in context.captures.members(owner):
        return names.capture(context, getattr(owner, node.attr), node.attr)
    if isinstance(owner, ModuleType | type):
        raise Diagnostic(f"{describe(owner)} must be named directly here", f"Write `{owner.__name__}.{node.attr}`.")
    advice = "Numbers have no methods in a kernel: use casts such as `cb.f32(x)`, and `math`." * is_scalar(owner)
    advice += "Write an f-string." * isinstance(owner, str)
    raise Diagnostic(f"{describe(owner)} has no `{node.attr}` in a kernel", advice or "Check the language reference.")


def _member(context: Context, struct: Struct, name: str) -> Any:
    fields = field_names(struct.cls)
    if intercepts_fields(struct.cls):
        raise Diagnostic(
            f"`{struct.cls.__name__}` runs its own code when a field is read", "Give that code another name."
        )
    if name in fields:
        return struct.fields[fields.index(name)]
    members = context.captures.members(struct.cls)
    if name not in members:
        raise no_attribute(struct.cls.__name__, name, [*fields, *members])
    member = members[name]
    if name == "_replace" and getattr(member, "__code__", None) is _NAMED_TUPLE_REPLACE:
        return Method(dataclasses.replace, struct)
    if isinstance(member, property):
        if not isinstance(member.fget, FunctionType | Function):
            raise Diagnostic(f"the property `{name}` has no Python source", "Write its getter with `def`.")
        return context.call(context.captures.getter(member), [struct], {})
    if isinstance(member, staticmethod):
        return member.__func__
    if isinstance(member, classmethod):
        return Method(member.__func__, struct.cls)
    value = names.capture(context, member, name)
    return Method(value, struct) if isinstance(value, Function) else value


@evaluate.register
def _subscript(node: ast.Subscript, context: Context) -> Any:
    owner = as_array(context.evaluate(node.value))
    return subscript(context, owner, index_into(context, owner, node.slice))


def index_into(context: Context, owner: Any, node: ast.expr) -> Any:
    """A slice of a tuple, vector or matrix is a constant."""
    if isinstance(node, ast.Slice) and (is_vector(owner) or is_matrix(owner) or items_of(owner) is not None):
        return vectors.constant_slice(context, node)
    if isinstance(node, ast.Tuple) and is_matrix(owner) and any(isinstance(each, ast.Slice) for each in node.elts):
        return tuple(index_into(context, owner, each) for each in node.elts)
    return context.evaluate(node)


def subscript(context: Context, owner: Any, index: Any) -> Any:
    if type(owner) is Tile:
        return tile_indexing.of_tile(context, owner, index)
    if isinstance(owner, ArrayView) and tile_indexing.selects_tile(index):
        return tile_indexing.load(context, owner, index)
    if isinstance(owner, ArrayView):
        return arrays.load(context, owner, index)
    if is_matrix(owner):
        return vectors.part_of_matrix(context, owner, index)
    if is_vector(owner):  # whose slice is a vector, so that `+` goes on meaning the same
        return vectors.from_entries(context, vectors.item(context, fixed_items(context, owner), index))
    if (method := operators.special_method(context, owner, "getitem")) is not None:
        return context.call(method, [owner, index], {})
    items = fixed_items(context, owner) if isinstance(owner, range) else items_of(owner)
    if items is None:
        advice = "Only arrays, tuples and vectors have items. To pass an array, annotate its parameter `Array`."
        if getattr(getattr(owner, "value", None), "op", None) is Op.POSITION:
            advice = "Use it as it is: only a `forall` over several axes has a tuple for its index."
        elif isinstance(owner, Struct):
            advice = "Give its class a `__getitem__`, decorated with @cb.func."
        raise Diagnostic(f"{describe(owner)} cannot be indexed", advice)
    return vectors.item(context, items, index)
