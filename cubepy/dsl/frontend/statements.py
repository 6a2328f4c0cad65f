"""Statements."""

from __future__ import annotations

import ast
import functools
from types import EllipsisType, GenericAlias
from typing import Any, TypeVar

from cubepy.dsl.captures import MISSING, dotted_name
from cubepy.dsl.fields import Unresolved
from cubepy.dsl.frontend import flow, loops, names, operators, targets, tile_variables
from cubepy.dsl.frontend.calls import RESULT
from cubepy.dsl.frontend.comparisons import compare
from cubepy.dsl.frontend.conditions import branch_on, condition
from cubepy.dsl.frontend.context import Context
from cubepy.dsl.frontend.declared import conform, with_vectors
from cubepy.dsl.frontend.expressions import subscript, unpack
from cubepy.dsl.frontend.messages import fail, pieces_of
from cubepy.dsl.frontend.values import (
    Diagnostic,
    Dynamic,
    Tile,
    is_matrix,
    is_scalar,
    is_vector,
    items_of,
)
from cubepy.dsl.ir import Label, Op, Return, Scope
from cubepy.dsl.types import ScalarType, VectorType

# A longer `elif` chain is laid out flat, since shader languages limit nesting.
_NESTED_ARMS = 6

_OUTSIDE_THE_LANGUAGE: dict[str, tuple[str, str]] = {
    "Try": ("`try`", "Nothing raises in a kernel: test the condition with `if`."),
    "TryStar": ("`try`", "Nothing raises in a kernel: test the condition with `if`."),
    "Raise": ("`raise`", "Use `assert`, which raises on the host."),
    "With": ("`with`", "Open files and contexts around the launch."),
    "Import": ("`import`", "Import at the top of the file."),
    "ImportFrom": ("`import`", "Import at the top of the file."),
    "Global": ("`global`", "Globals are constants in a kernel. Write results to an array."),
    "Nonlocal": ("`nonlocal`", "Outer variables are constants in a kernel. Write results to an array."),
    "Delete": ("`del`", "Remove it: locals cost nothing once they are unused."),
    "FunctionDef": ("a nested `def`", "Define a @cb.func helper outside the kernel."),
    "ClassDef": ("a nested `class`", "Define a frozen dataclass outside the kernel."),
}


@functools.singledispatch
def execute(node: ast.stmt, context: Context) -> None:
    what, advice = _OUTSIDE_THE_LANGUAGE.get(type(node).__name__, ("this statement", "Check the language reference."))
    raise Diagnostic(f"a kernel cannot use {what}", advice)


@execute.register
def _pass(node: ast.Pass, context: Context) -> None:
    pass


@execute.register
def _expression(node: ast.Expr, context: Context) -> None:
    if isinstance(node.value, ast.Constant):  # a docstring or `...`
        return
    match node.value:
        case ast.Compare(left=ast.Name() | ast.Subscript(), ops=[ast.Eq()]):
            raise Diagnostic("this compares, and drops the result", "To assign, write `=`.")
    value = context.evaluate(node.value)
    if callable(value) and isinstance(node.value, ast.Name | ast.Attribute):
        raise Diagnostic("this names a function without calling it", "Add `()`.")


def _store(context: Context, target: ast.expr, value: Any, afresh: bool = False) -> None:
    context.point_at(target)
    if isinstance(target, ast.Name):
        names.assign(context, target.id, value, afresh)
    else:
        targets.write(context, targets.resolve(context, target), value)


def _named_value(context: Context, target: ast.expr, value: ast.expr) -> Any:
    context.assigned_name = target.id if isinstance(target, ast.Name) else ""
    result = context.evaluate(value)
    context.assigned_name = ""
    return result


@execute.register
def _assign(node: ast.Assign, context: Context) -> None:
    value = _named_value(context, node.targets[0], node.value)
    for target in node.targets:
        unpack(context, target, value, functools.partial(_store, context))


@execute.register
def _annotated(node: ast.AnnAssign, context: Context) -> None:
    if node.value is None:
        declared = _known_type(context, node.annotation)
        if isinstance(node.target, ast.Name) and isinstance(declared, ScalarType | VectorType):
            names.declare(context, node.target.id, declared)
        return
    value, what = _named_value(context, node.target, node.value), f"`{ast.unparse(node.target)}`"
    if is_scalar(value):
        value = conform(context, value, _known_type(context, node.annotation), what)
    elif items_of(value) is not None or is_vector(value) or is_matrix(value):
        value = with_vectors(context, value, _declared_type(context, node.annotation), what)
    _store(context, node.target, value)


def _known_type(context: Context, annotation: ast.expr) -> Any:
    if isinstance(declared := _declared_type(context, annotation), Unresolved):
        context.point_at(annotation)  # ignoring it could cost precision without a word
        text = declared.text
        raise Diagnostic(f"the annotation `{text}` is not defined", f"Import it, or write `{text}(...)` instead.")
    return declared


def _declared_type(context: Context, annotation: ast.expr) -> Any:
    match annotation:
        case ast.Call():  # such as `cb.vector_type(f32, 3)`
            return context.evaluate(annotation)
        case ast.Subscript(value=ast.Name("tuple"), slice=inner):
            parts = inner.elts if isinstance(inner, ast.Tuple) else [inner]
            return GenericAlias(tuple, tuple(_declared_type(context, part) for part in parts))
        case ast.Constant(value=EllipsisType()):
            return ...
    path, frame = dotted_name(annotation), context.frame
    if path is None:
        return None
    if names.is_local(context, path[0]) or ".".join(path) not in frame.names:
        return context.evaluate(annotation)
    name = ".".join(path)
    declared = frame.names.get(f"{name}:", frame.names[name])
    if declared is MISSING:
        return Unresolved(name)
    return frame.generics.get(declared) if isinstance(declared, TypeVar) else declared


@execute.register
def _augmented(node: ast.AugAssign, context: Context) -> None:
    def updated(current: Any) -> Any:
        operand = context.evaluate(node.value)
        context.point_at(node)
        result = operators.binary(context, type(node.op), current, operand, in_place=True)
        context.point_at(node.target)
        return result

    context.point_at(node.target)
    if isinstance(node.target, ast.Name):
        name, current = node.target.id, names.read(context, node.target.id)
        if type(current) is Dynamic and current.array is not None:
            raise Diagnostic(
                f"`{name}` is given an array with no axes, which this may or may not be meant to write",
                f"To write it, assign to `{name}[()]`. To use it as a number, annotate the parameter with a dtype.",
            )
        result = updated(current)
        if type(current) is Tile:
            result = tile_variables.updated_in_place(context, name, current, result)
        names.assign(context, name, result)
    else:
        element = targets.resolve(context, node.target)
        targets.write(context, element, updated(subscript(context, *element)))


def _run_and_leave(context: Context, body: list[ast.stmt], end: flow.Exit) -> None:
    context.execute(body)
    if context.reachable:
        end.take()


def _first_that_holds(context: Context, arms: list[ast.If], otherwise: list[ast.stmt]) -> None:
    if not arms:
        context.execute(otherwise)
    elif len(arms) <= _NESTED_ARMS:
        arm, *rest = arms
        context.point_at(arm.test)
        branch_on(
            context, arm.test, lambda: context.execute(arm.body), lambda: _first_that_holds(context, rest, otherwise)
        )
    else:
        with flow.region(context) as end:
            for arm in arms:
                if context.reachable:
                    context.point_at(arm.test)
                    branch_on(
                        context, arm.test, functools.partial(_run_and_leave, context, arm.body, end), lambda: None
                    )
            context.execute(otherwise)


@execute.register
def _if(node: ast.If, context: Context) -> None:
    arms: list[ast.If] = []
    rest: list[ast.stmt] = [node]
    while len(rest) == 1 and isinstance(arm := rest[0], ast.If):
        arms.append(arm)
        rest = arm.orelse
    _first_that_holds(context, arms, rest)


def _matches(context: Context, pattern: ast.pattern, subject: Any) -> Any:
    context.point_at(pattern)
    match pattern:
        case ast.MatchValue():
            return compare(context, ast.Eq, subject, context.evaluate(pattern.value))
        case ast.MatchOr() if all(isinstance(option, ast.MatchValue) for option in pattern.patterns):
            return operators.combine(
                context, Op.OR, [_matches(context, option, subject) for option in pattern.patterns]
            )
        case ast.MatchAs():
            return pattern.pattern is None or _matches(context, pattern.pattern, subject)
    raise Diagnostic("a kernel cannot use this pattern", "Match constants, `a | b`, a name or `_`, with `if` guards.")


@execute.register
def _match(node: ast.Match, context: Context) -> None:
    subject = context.evaluate(node.subject)

    def run(case: ast.match_case, end: flow.Exit) -> None:
        # The capture is bound on the matching path, so that the guard and the body see it set.
        for name in _captures(case.pattern):
            names.assign(context, name, subject)
        if case.guard is None:
            _run_and_leave(context, case.body, end)
        else:
            branch_on(context, case.guard, lambda: _run_and_leave(context, case.body, end), lambda: None)

    with flow.region(context) as end:
        for case in node.cases:
            if context.reachable:
                matched = operators.truth(context, _matches(context, case.pattern, subject))
                flow.branch(context, matched, functools.partial(run, case, end), lambda: None)


def _captures(pattern: ast.pattern) -> list[str]:
    return [part.name for part in ast.walk(pattern) if isinstance(part, ast.MatchAs) and part.name]


@execute.register
def _for(node: ast.For, context: Context) -> None:
    bind = functools.partial(_store, context, afresh=True)
    loops.compile_for(context, node, lambda item: unpack(context, node.target, item, bind))


@execute.register
def _while(node: ast.While, context: Context) -> None:
    loops.compile_while(context, node)


@execute.register
def _break(node: ast.Break, context: Context) -> None:
    context.frame.loops[-1][0].take()


@execute.register
def _continue(node: ast.Continue, context: Context) -> None:
    context.frame.loops[-1][1].take()


@execute.register
def _return(node: ast.Return, context: Context) -> None:
    value = None if node.value is None else context.evaluate(node.value)
    context.frame.returns_seen += 1
    if context.frame.returns is not None:
        context.frame.returns.take({RESULT: value})
    elif value is not None:
        raise Diagnostic(
            "a kernel cannot return a value", "Write it to an array argument, or make this a @cb.func helper."
        )
    else:
        context.build.block.append(Scope(Label(), [Return(context.location)]))
        context.reachable = False


@execute.register
def _assert(node: ast.Assert, context: Context) -> None:
    def failed() -> None:
        details = [] if node.msg is None else [": ", *pieces_of(context, context.evaluate(node.msg))]
        fail(context, "assert", ["assertion failed", *details])

    if isinstance(node.test, ast.Tuple):
        raise Diagnostic(
            "a tuple is always true, so this cannot fail", "Remove the parentheses: `assert test, message`."
        )
    flow.branch(context, condition(context, node.test), lambda: None, failed)
