"""Indexing a tuple at run time, by comparing the index with each position."""

from __future__ import annotations

import ast
from typing import Any

from cubepy.dsl.frontend.comparisons import compare
from cubepy.dsl.frontend.context import Context
from cubepy.dsl.frontend.flow import parts_of, rebuild
from cubepy.dsl.frontend.messages import fail_unless
from cubepy.dsl.frontend.operators import combine, lanewise
from cubepy.dsl.frontend.promotion import any_of, coerce, common_typing
from cubepy.dsl.frontend.values import Diagnostic, Dynamic, is_number, is_scalar, is_vector, known
from cubepy.dsl.ir import Op, Value
from cubepy.dsl.types import BOOL


def look_up(context: Context, items: tuple[Any, ...], index: Any, may_be_outside: bool = True) -> Any:
    """`items[index]`. Out of range, it is all zeros."""
    if is_number(known(index)):
        return items[known(index)]
    aliases = [(k, k - len(items)) if may_be_outside else (k,) for k in range(len(items))]
    hits = [compare(context, ast.In, index, positions) for positions in aliases]
    result = _selected(context, items, [coerce(context, hit, BOOL) for hit in hits])
    if may_be_outside and context.checked:
        place = context.location.in_user_code()
        ending = f" is out of range for {len(items)} items\n{place.excerpt()}"
        found = coerce(context, combine(context, Op.OR, hits), BOOL)
        fail_unless(context, found, "bounds", [f"{place.short}: index ", (index, None), ending])
    return result


def _selected(context: Context, items: tuple[Any, ...], hits: list[Value]) -> Any:
    context.charge_budget(len(items) // 2)
    if items and all(map(is_scalar, items)):
        dtype, strength = common_typing(items)
        result = context.build.zero(dtype)
        for hit, item in zip(hits, items, strict=True):
            result = context.build.select(hit, coerce(context, item, dtype), result)
        return Dynamic(result, strength, any_of(items))
    if items and all(map(is_vector, items)):
        return lanewise(context, lambda *lanes: _selected(context, lanes, hits), *items)
    rows = [parts_of(item) for item in items]
    if None in rows or len({(getattr(i, "cls", tuple), len(r or ())) for i, r in zip(items, rows, strict=True)}) != 1:
        raise Diagnostic(
            "only a tuple of numbers, or of like tuples or structs of them, takes a run-time index",
            "Loop with `cb.unroll`, so that the index is a constant.",
        )
    return rebuild(items[0], [_selected(context, column, hits) for column in zip(*filter(None, rows), strict=True)])
