"""Folds nodes whose inputs hold variable sizes, so that what they compute can still be a shape.

Integers and bools are exact. Floats are kept as formulas, until they are rounded to integers or meet a tensor.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterator
from fractions import Fraction
from typing import Any

import numpy as np

from cubepy.dsl.types import BOOL, F32, F64, I32, HostArray, ScalarType
from cubepy.errors import VariableSizeError
from cubepy.importers.onnx.graph import Node
from cubepy.importers.onnx.values import DTYPES, Symbolic, Value, dtype_of, host_value
from cubepy.runtime.sizes.algebra import grid
from cubepy.runtime.sizes.symbols import (
    SYMBOLIC,
    Real,
    as_fraction,
    highest,
    lowest,
    magnitude,
    maximum,
    minimum,
    varies,
)

_MAX_ITEMS = 16  # more than a shape or its pads have, so the device computes them unless a shape depends on them
_MAX_TRIED = 1 << 22  # combinations of sizes, to prove how a float rounds

# Ops that only move elements, and the inputs that they take them from.
_MOVING = {
    **dict.fromkeys(("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand"), slice(1)),
    **dict.fromkeys(("Tile", "Slice", "Split", "Gather", "GatherElements", "GatherND"), slice(1)),
    **dict.fromkeys(("ScatterND", "ScatterElements"), slice(0, 3, 2)),
    "Concat": slice(None),
    "Where": slice(1, 3),
}


def _truncated(a: Any, b: Any) -> Any:
    return _truncated(-a, -b) if b < 0 else maximum(a, 0) // b - maximum(-a, 0) // b


def _less(a: Any, b: Any) -> Any:
    """1 or 0. It becomes a guard only if a branch reads it."""
    return minimum(maximum(b - a, 0), 1)


def _chosen(condition: Any, a: Any, b: Any) -> Any:
    if varies(condition) and all(I32.holds(lowest(x), highest(x)) for x in (a, b)):
        return b + condition * (a - b)
    return a if condition else b


_OF_INTEGERS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("Min", "And"), minimum),
    **dict.fromkeys(("Max", "Or"), maximum),
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": _truncated,
    "Mod": lambda a, b, fmod: a - _truncated(a, b) * b if fmod else a % b,
    "Pow": lambda a, b: a**b if type(b) is int and 0 <= b < 64 else None,
    "Neg": operator.neg,
    "Abs": abs,
    "Sign": lambda x: _less(0, x) - _less(x, 0),
    "Relu": lambda x: maximum(x, 0),
    "Clip": lambda x, low=None, high=None: minimum(
        y := x if low is None else maximum(x, low), y if high is None else high
    ),
    "Equal": lambda a, b: 1 - _less(a, b) - _less(b, a),
    "Less": _less,
    "Greater": lambda a, b: _less(b, a),
    "LessOrEqual": lambda a, b: 1 - _less(b, a),
    "GreaterOrEqual": lambda a, b: 1 - _less(a, b),
    "Not": lambda x: 1 - x,
    "Xor": lambda a, b: abs(a - b),
    "Where": _chosen,
}
_COMPARISONS = ("Equal", "Less", "Greater", "LessOrEqual", "GreaterOrEqual")
_EXACT = ("Min", "Max", "Neg", "Abs", "Where", *_COMPARISONS)  # in floats too
_OF_FLOATS = {"Add": operator.add, "Sub": operator.sub, "Mul": operator.mul, "Div": operator.truediv}
_REDUCTIONS = {"ReduceSum": operator.add, "ReduceProd": operator.mul, "ReduceMin": minimum, "ReduceMax": maximum}


def _leaves(x: Any) -> Iterator[Any]:
    if type(x) is Real:
        for operand in x.operands:
            yield from _leaves(operand)
    elif varies(x):
        yield x


def _evaluated(x: Any, sizes: dict[int, Any], real: Any) -> Any:
    if type(x) is Real:
        return x.function(*(_evaluated(operand, sizes, real) for operand in x.operands))
    return real(sizes.get(id(x), x))


def _ratio(x: Any, sizes: dict[int, Any]) -> tuple[Any, Any]:
    """What the formula would be with no rounding, and with 7/10 for 0.7. `sizes` replaces symbols, by their ids."""

    def of_number(n: Any) -> tuple[Any, Any]:
        return (sizes.get(id(n), n), 1) if varies(n) else Fraction(n).limit_denominator(1 << 12).as_integer_ratio()

    return as_fraction(x, of_number) or (0, 1)  # which `whole` then finds to be wrong


def _divided(top: Any, bottom: Any, rounding: Any) -> Any:
    return top // bottom if rounding is np.floor else -(-top // bottom)


def whole(x: Any, rounding: Any, dtype: ScalarType) -> Any:
    """`np.floor` or `np.ceil` of a float in `dtype`, as integer arithmetic, which is tried at every size."""
    if type(x) is not Real:
        return x if varies(x) else int(rounding(x))
    dims, used = x.symbols.dims, {k for size in _leaves(x) for k in x.symbols.dims_of(size.terms)}
    if math.prod(len(dims[k].sizes) for k in used) <= _MAX_TRIED:
        axes = grid([np.array(dim.sizes) if k in used else None for k, dim in enumerate(dims)])
        sizes = {id(size): x.symbols.evaluator(axes, on_arrays=True)(size.terms) for size in _leaves(x)}
        with np.errstate(all="ignore"):
            expected = rounding(_evaluated(x, sizes, dtype.dtype.type))
            if np.isfinite(expected).all() and (_divided(*_ratio(x, sizes), rounding) == expected).all():
                return _divided(*_ratio(x, {}), rounding)
    raise VariableSizeError(
        f"the whole part of `{x}` depends on how floats round, which a plan cannot follow. Export the model with "
        "integer arithmetic there, as in `size * 7 // 10`, or leave that axis out of dynamic_shapes."
    )


def _is_whole(x: Any) -> bool:
    return varies(x) or (type(x) is not Real and x % 1 == 0)


def _as_integer(x: Any) -> Any:
    return int(x) if type(x) is float else x


def _is_exact(integer: Any, dtype: ScalarType) -> bool:
    return magnitude(integer) <= 2 / float(np.finfo(dtype.dtype).eps)


def in_floats(function: Callable[..., Any], dtype: ScalarType, *operands: Any) -> Any:
    if any(isinstance(x, SYMBOLIC) for x in operands):
        is_whole = function is not operator.truediv and all(map(_is_whole, operands))
        if is_whole and _is_exact(result := function(*map(_as_integer, operands)), dtype):
            return result
        return Real(function, operands, is_stepwise=True)
    with np.errstate(all="ignore"):
        return float(function(*map(dtype.dtype.type, operands)))


def _cast(x: Any, source: ScalarType, target: ScalarType) -> Any:
    """A float that is a `Size` is exactly that integer."""
    if target.is_bool:
        return minimum(abs(x), 1) if varies(x) else int(bool(x))
    if target.is_integer and source.is_float:
        below = whole(x, np.floor, source)
        return below if lowest(below) >= 0 else maximum(below, 0) + minimum(whole(x, np.ceil, source), 0)
    if target.is_integer:
        return x
    if type(x) is Real:
        return x if source is target else None
    if varies(x):
        return x if _is_exact(x, target) else None
    return float(target.dtype.type(x))


def _rule(node: Node, inputs: list[Value]) -> tuple[Callable[..., Any] | None, ScalarType]:
    """What it makes of an element of each input, which may be None, and its result's dtype."""
    name, dtype = node.op.name, dtype_of(inputs[node.op.name == "Where"])
    if name in ("Cast", "CastLike"):
        target = DTYPES[node.attributes["to"]] if name == "Cast" else dtype_of(inputs[1])
        return None if target.is_half else functools.partial(_cast, source=dtype, target=target), target
    floats = [each for each in inputs if each is not None and dtype_of(each).is_float]
    if not floats or (name in _EXACT and all(_is_whole(x) for each in floats for x in _items(each).flat)):
        function = _OF_INTEGERS.get(name)
        rule = function and (lambda *xs: function(*map(_as_integer, xs), **node.attributes))
        return rule, BOOL if name in _COMPARISONS else dtype
    if dtype in (F32, F64) and name in _OF_FLOATS:
        return functools.partial(in_floats, _OF_FLOATS[name], dtype), dtype
    if name in ("Floor", "Ceil"):
        return functools.partial(whole, rounding=getattr(np, name.lower()), dtype=dtype), dtype
    return None, dtype


def _items(value: Symbolic | HostArray | None) -> HostArray:
    return value.items if isinstance(value, Symbolic) else np.asarray(value).astype(object)


def _moved(node: Node, inputs: list[Value], fold: Callable[[Node, list[Value]], Any]) -> list[Value] | None:
    """The op itself runs, on the places that the elements have in a table of them all."""
    table: list[Any] = []
    places = list(inputs)
    for k in range(len(inputs))[_MOVING[node.op.name]]:
        places[k] = np.arange(len(table), len(table) + inputs[k].size).reshape(inputs[k].shape)
        table += _items(inputs[k]).ravel().tolist()
    if node.attributes.get("reduction", "none") != "none" or (results := fold(node, places)) is None:
        return None
    items, dtype = np.fromiter(table, object), dtype_of(inputs[_MOVING[node.op.name]][0])
    return [None if each is None else host_value(items[each.ravel()], each.shape, dtype) for each in results]


def _reduced(node: Node, x: Value, axes: Value = None) -> list[Value] | None:
    """Of a whole vector, as a shape is."""
    if isinstance(axes, Symbolic) or len(x.shape) != 1 or not x.dtype.is_integer:
        return None
    if node.attributes.get("noop_with_empty_axes") and (axes is None or not axes.size):
        return [x]
    total = functools.reduce(_REDUCTIONS[node.op.name], x.items)
    return _results([total], (1,) * node.attributes["keepdims"], x.dtype)


def _results(items: list[Any], shape: tuple[int, ...], dtype: ScalarType) -> list[Value] | None:
    if any(x is None or (dtype.is_integer and not dtype.holds(lowest(x), highest(x))) for x in items):
        return None
    return [host_value(items, shape, dtype)]


def _folded(node: Node, inputs: list[Value], fold: Callable[[Node, list[Value]], Any]) -> list[Value] | None:
    operands = inputs[:1] if node.op.name == "CastLike" else inputs
    if not all(isinstance(each, Symbolic | np.ndarray | None) for each in operands) or Symbolic not in map(
        type, operands
    ):
        return None
    most = math.inf if node.decides_shape else _MAX_ITEMS
    if any(each is not None and each.size > most for each in operands):
        return None
    if node.op.name in _MOVING and (results := _moved(node, inputs, fold)):
        return results if all(each is None or each.size <= most for each in results) else None
    if node.op.name in _REDUCTIONS:
        return _reduced(node, *inputs)
    function, dtype = _rule(node, inputs)
    if function is None:
        return None
    elements = np.broadcast(*map(_items, operands))
    return _results([function(*each) for each in elements], elements.shape, dtype) if elements.size <= most else None


def folded(node: Node, inputs: list[Value], fold: Callable[[Node, list[Value]], Any]) -> list[Value] | None:
    """Its results, or None if it is for the device. `fold` does the same for a node whose inputs are all numbers."""
    if node.op.is_users or not (node.op.folds or node.op.name in ("Identity", "CastLike")):
        return None
    results = _folded(node, inputs, fold)
    if results is None and node.decides_shape and node.op.folds:
        size = next(
            x for each in inputs if isinstance(each, Symbolic) for x in each.items.flat if isinstance(x, SYMBOLIC)
        )
        raise VariableSizeError(
            f"a shape depends on its result, which cannot be worked out from the variable size `{size}`. "
            "Leave that axis out of dynamic_shapes."
        )
    return results
