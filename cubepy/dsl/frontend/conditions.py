"""Expressions that are evaluated for their truth, and the operands that they skip."""

from __future__ import annotations

import ast
import functools
from collections.abc import Callable
from typing import Any

from cubepy.dsl.frontend import flow
from cubepy.dsl.frontend.context import Context
from cubepy.dsl.frontend.operators import as_bool, truth
from cubepy.dsl.ir import Value


def short_circuit(context: Context, is_and: bool, first: Any, rest: Callable[[], Any]) -> Any:
    then, otherwise = (rest, lambda: first) if is_and else (lambda: first, rest)
    return flow.choose(context, truth(context, first), then, otherwise)


def fold_lazily(context: Context, node: ast.BoolOp, operand: Callable[[ast.expr], Any]) -> Any:
    value = operand(node.values[0])
    for later in node.values[1:]:
        value = short_circuit(context, isinstance(node.op, ast.And), value, functools.partial(operand, later))
    return value


def condition(context: Context, node: ast.expr) -> bool | Value:
    """The truth of an expression. The operands of `and` and `or` need no common type here."""
    if isinstance(node, ast.BoolOp):
        return truth(context, fold_lazily(context, node, lambda operand: as_bool(condition(context, operand))))
    value, outer = context.evaluate(node), context.build.location
    context.point_at(node)
    result = truth(context, value)
    context.build.location = outer
    return result


def has_skippable_walrus(test: ast.expr) -> bool:
    """As in `a and (b := ...)`, where `b` is set on one side of the branch only."""
    if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
        return has_skippable_walrus(test.operand)
    if not isinstance(test, ast.BoolOp):
        return False
    later = (part for operand in test.values[1:] for part in ast.walk(operand))
    return has_skippable_walrus(test.values[0]) or any(isinstance(part, ast.NamedExpr) for part in later)


def branch_on(context: Context, test: ast.expr, then: Callable[[], object], otherwise: Callable[[], object]) -> None:
    if not has_skippable_walrus(test):
        flow.branch(context, condition(context, test), then, otherwise)
        return
    with flow.region(context) as end:
        with flow.region(context) as failed:
            leave_unless(context, test, True, failed)
            if context.reachable:
                then()
            if context.reachable:
                end.take()
        if context.reachable:
            otherwise()


def leave_unless(context: Context, test: ast.expr, wanted: bool, away: flow.Exit) -> None:
    """Jump `away` unless the truth of `test` is `wanted`. Each path keeps its own bindings."""
    if not context.reachable:
        return
    if not has_skippable_walrus(test):
        sides = (lambda: None, away.take)
        flow.branch(context, condition(context, test), *(sides if wanted else sides[::-1]))
    elif isinstance(test, ast.UnaryOp):
        leave_unless(context, test.operand, not wanted, away)
    elif isinstance(test, ast.BoolOp):
        with flow.region(context) as decided:
            all_must_hold = isinstance(test.op, ast.And) == wanted
            for operand in test.values[:-1]:
                leave_unless(context, operand, wanted == all_must_hold, away if all_must_hold else decided)
            leave_unless(context, test.values[-1], wanted, away)
