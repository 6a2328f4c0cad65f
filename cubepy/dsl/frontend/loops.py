"""`for` and `while`: unrolled over tuples, and otherwise IR loops that carry variables."""

from __future__ import annotations

import ast
from collections.abc import Callable
from typing import Any

from cubepy.dsl.frontend import flow
from cubepy.dsl.frontend.conditions import leave_unless
from cubepy.dsl.frontend.context import UNSET, Context
from cubepy.dsl.frontend.flow import Edge, Exit
from cubepy.dsl.frontend.promotion import materialise
from cubepy.dsl.frontend.sequences import iterable
from cubepy.dsl.frontend.values import CountedItems, Diagnostic, Dynamic, Strength, Unusable, is_number, known
from cubepy.dsl.function import assigned_names
from cubepy.dsl.ir import Block, Continue, Label, Loop, Op, Variable

# Types only widen from one attempt to the next, so few are needed.
_MAX_ATTEMPTS = 64


def compile_for(context: Context, node: ast.For, bind: Callable[[Any], None]) -> None:
    source = context.evaluate(node.iter)
    context.point_at(node.iter)
    items = iterable(context, source)
    if isinstance(items, CountedItems) and known(items.count) != 0:
        _counted(context, node, items, bind)
    else:
        _unrolled(context, node, items if isinstance(items, tuple) else (), bind)


def _body(context: Context, node: ast.For | ast.While, on_break: Exit, on_continue: Exit) -> None:
    context.frame.loops.append((on_break, on_continue))
    context.execute(node.body)
    context.frame.loops.pop()


def _unrolled(context: Context, node: ast.For, items: tuple[Any, ...], bind: Callable[[Any], None]) -> None:
    path = context.path
    with flow.region(context) as end:
        for k, item in enumerate(items):
            if not context.reachable:
                break
            context.path = (*path, k)
            with flow.region(context) as next_item:
                bind(item)
                _body(context, node, end, next_item)
        context.path = path
        context.execute(node.orelse)


def _counted(context: Context, node: ast.For, items: CountedItems, bind: Callable[[Any], None]) -> None:
    build = context.build
    count = materialise(context, items.count)
    counter = Variable("step", count.type)
    build.set(counter, 0)

    def advance(done: Exit) -> None:
        step = build.get(counter)
        flow.branch(context, build.apply(Op.EQ, step, count), done.take, lambda: None)
        build.set(counter, build.add(step, 1))
        bind(items.item(Dynamic(step, Strength.WEAK)))

    with flow.region(context) as past_else:
        _loop(context, node, advance, past_else, runs_once=is_number(known(items.count)))


def compile_while(context: Context, node: ast.While) -> None:
    with flow.region(context) as past_else:
        _loop(context, node, lambda done: leave_unless(context, node.test, True, done), past_else, runs_once=False)


def _loop(
    context: Context, node: ast.For | ast.While, advance: Callable[[Exit], None], past_else: Exit, runs_once: bool
) -> None:
    """Guess the types of the loop's variables from their first values, and retry until they hold."""
    frame, build = context.frame, context.build
    carried = sorted(assigned_names([node.target if isinstance(node, ast.For) else node.test, *node.body]))
    before = {name: frame.binding(name) for name in carried}
    # Starting from what an earlier attempt at an outer loop learned keeps nested retries linear.
    shapes = context.loop_shapes.setdefault((*context.path, id(node)), {})
    outer_exits = [exit for exit in (past_else, frame.returns) if exit is not None]
    local_types, mark, returns = frame.local_types, frame.mark(), frame.returns_seen
    edge_counts = [len(exit.edges) for exit in outer_exits]
    for _ in range(_MAX_ATTEMPTS):
        entry: Block = []
        for name, value in before.items():
            shape = flow.MAYBE_UNSET if value is UNSET else flow.unify([value, shapes.get(name, value)], False)
            frame.bind(name, flow.gather(context, name, [Edge(entry, {})], flow.allocate(name, shape, [value])))
        loop, frame.local_types = Loop(Label(), []), dict(local_types)
        done, again = Exit(context, loop.label), Exit(context, loop.label, Continue)
        with flow.nested(context, loop.body):
            advance(done)
            _body(context, node, past_else if node.orelse else done, again)
            if context.reachable:
                again.take(falling=True)
        needed = {name: _shape_after(context, name, again.edges) for name in carried}
        if all(flow.fits(shape, frame.binding(name)) for name, shape in needed.items()):
            break
        shapes.update(needed)
        context.charge_budget(len(node.body))
        frame.rollback(mark)
        for exit, count in zip(outer_exits, edge_counts, strict=True):
            del exit.edges[count:]
        context.reachable = True
    else:
        raise Diagnostic(
            "the types in this loop never settle", "Give its variables their types before it, as in `cb.f32(0)`."
        )
    if not done.edges and frame.returns_seen == returns and not past_else.edges:
        raise Diagnostic("this loop can never end", "Add a `break` or a `return`.")
    _carry(context, carried, again.edges, done.edges[0] if runs_once else None)
    build.block += [*entry, loop]
    flow.join(context, done.edges[1:] if runs_once and not again.edges else done.edges)
    context.execute(node.orelse)


def _shape_after(context: Context, name: str, edges: list[Edge]) -> Any:
    head = context.frame.binding(name)
    return flow.unify([head, *(edge.changes.get(name, head) for edge in edges)], keep_constants=False)


def _carry(context: Context, carried: list[str], edges: list[Edge], exhausted: Edge | None) -> None:
    """Store each variable for the next iteration, and for the exit of a loop that surely ran."""
    for name in carried:
        storage = context.frame.binding(name)
        if type(storage) is not Unusable:
            flow.gather(context, name, edges, storage)
        elif exhausted is not None and edges:
            exhausted.changes[name] = flow.gather(context, name, edges)
    flow.close(edges)
    if exhausted is not None and not edges:  # never taken, and so left out of the join
        flow.close([exhausted])
