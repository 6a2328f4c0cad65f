"""What an assignment can write besides a name: an element of an array, or a field, row or lane of one."""

from __future__ import annotations

import ast
from typing import Any, NamedTuple

from cubepy.dsl.captures import dotted_name
from cubepy.dsl.frontend import arrays, elements, expressions, tile_indexing
from cubepy.dsl.frontend.context import Context
from cubepy.dsl.frontend.operators import special_method
from cubepy.dsl.frontend.values import ArrayView, Diagnostic, Struct, Tile, as_array, describe, is_matrix, is_vector


class Element(NamedTuple):
    owner: Any  # an array, or a struct with `__setitem__`
    at: Any


def resolve(context: Context, target: Any) -> Element:
    owner = _owner(context, target.value)
    if (element := _within(context, owner, target)) is not None:
        return element
    owner = _read(context, owner)
    if isinstance(target, ast.Subscript) and special_method(context, owner, "setitem"):
        return Element(owner, context.evaluate(target.slice))
    if is_matrix(owner):
        raise Diagnostic("an entry of a matrix cannot be assigned", "Build a new one, as in `cb.mat3(row, row, row)`.")
    if isinstance(owner, Struct):
        raise Diagnostic(
            f"{describe(owner)} cannot be changed", "Build a new one, with `dataclasses.replace` or `_replace`."
        )
    if isinstance(owner, tuple):
        raise Diagnostic(f"{describe(owner)} cannot be changed", "Build a new one, or use a `cb.local` array.")
    if type(owner) is Tile:
        raise Diagnostic(
            "part of a tile cannot be assigned", "Use `cb.where`, or assign to a slice of the array itself."
        )
    if is_vector(owner):
        raise Diagnostic("a lane of a vector cannot be assigned", "Build a new one with `cb.vector(...)`.")
    raise Diagnostic(
        f"part of {describe(owner)} cannot be assigned", "Assign to a name, or to an element as in `x[i, j]`."
    )


def write(context: Context, element: Element, value: Any) -> None:
    owner, index = element
    if isinstance(owner, Struct):
        context.call(special_method(context, owner, "setitem"), [owner, index, value], {})
    else:
        (tile_indexing.store if tile_indexing.selects_tile(index) else arrays.store)(context, owner, index, value)


def _owner(context: Context, node: ast.expr) -> Any:
    """The value of an expression, or an `Element` that has not been read yet."""
    if not isinstance(node, ast.Subscript | ast.Attribute) or dotted_name(node):
        return as_array(context.evaluate(node))
    owner = _owner(context, node.value)
    if (element := _within(context, owner, node)) is not None:
        return element
    owner = _read(context, owner)
    if isinstance(node, ast.Attribute):
        return as_array(expressions.attribute(context, owner, node))
    return as_array(expressions.subscript(context, owner, expressions.index_into(context, owner, node.slice)))


def _read(context: Context, owner: Any) -> Any:
    return expressions.subscript(context, *owner) if type(owner) is Element else owner


def _within(context: Context, owner: Any, node: ast.Subscript | ast.Attribute) -> Element | None:
    if isinstance(owner, ArrayView) and isinstance(node, ast.Subscript):
        return Element(owner, context.evaluate(node.slice))
    if type(owner) is not Element or not owner.owner.is_compound:
        return None
    array, (shape, _) = owner.owner, elements.positions(*owner)
    if isinstance(node, ast.Subscript):
        inner = context.evaluate(node.slice) if shape else None
    elif (field := elements.fields(array).get(node.attr)) is not None:
        return Element(field, owner.at)
    else:
        inner = "xyzw".index(node.attr) if len(shape) == 1 and node.attr in list("xyzw"[: shape[0]]) else None
    return None if inner is None else Element(array, (*elements.indices_of(owner.at), *elements.indices_of(inner)))
