"""Launches the kernels of attention's backward pass. Each function takes the result's gradient, the numbers of
`Upstream.rows`, and then what the forward pass took."""

from __future__ import annotations

import math
from typing import Any, cast

from cubepy.backends.driver import Limits
from cubepy.dsl.annotations import Array
from cubepy.kernels.attention import backward
from cubepy.kernels.attention.problem import Heads, Problem, describe, heads_of, order_like
from cubepy.kernels.heuristics import attention as heuristics
from cubepy.kernels.heuristics.occupancy import limits_of
from cubepy.kernels.layout import Arrangement, Layout, Shape, View, inverse
from cubepy.runtime.arrays import Dense
from cubepy.runtime.sizes.symbols import always_equal

_DENSE = (0, 1, 2, 3)


def have_buffers(limits: Limits, operands: int, results: int = 1) -> bool:
    """Two more are for the gradient and the rows, and two may be for scalars and for variable sizes."""
    return operands + results + 4 <= limits.max_buffers


def operand_orders(layouts: Any) -> tuple[Shape | None, ...]:
    """Features must lie in whole, aligned vectors, or else the operand arrives as a dense copy."""
    return tuple(None if layout.longest_run(3) > 1 else _DENSE for layout in layouts)


def _orders(grad: Layout, _: Layout, *rest: Any) -> tuple[Shape | None, ...]:
    return *operand_orders([grad]), _DENSE, *operand_orders(rest[:3]), *[None] * len(rest[3:-1])


def arrange_query(*given: Any) -> Arrangement:
    """A gradient lies as its operand does, and so as the projection's own gradient reads it."""
    return Arrangement(_orders(*given), order_like(given[2]))


def arrange_keys(*given: Any) -> Arrangement:
    return Arrangement(_orders(*given), None, (order_like(given[3]), order_like(given[4])))


def arrange_mask(*given: Any) -> Arrangement:
    return Arrangement(_orders(*given), None)


def _empty_like(view: View, query: View) -> Heads:
    shape, order = view.layout.shape, order_like(view.layout) or _DENSE
    out = Dense.empty(view.data.stream, view.data.dtype, (math.prod(shape),))
    layout = Layout.dense(tuple(shape[axis] for axis in order)).permuted(inverse(order))
    return heads_of(View(out, layout), query.layout.shape[1])


def _described(out: Any, grad: View, rows: View, *operands: Any) -> tuple[Problem, backward.Upstream]:
    query, key, value, *others, scoring = operands
    problem = describe(out, query, key, value, others, scoring)
    return problem, backward.Upstream(heads_of(grad, problem.heads), rows.array)


def of_query(grad: View, rows: View, query: View, *rest: Any) -> Dense:
    out = _empty_like(query, query)
    problem, upstream = _described(out.data, grad, rows, query, *rest)
    blocks = heuristics.blocks(problem, out.features)
    grid = blocks.grid(problem, problem.heads, out.length, out.features)
    problem.described(backward.query_gradient.tiles(*grid), str(blocks), 3)(problem, upstream, out, blocks)
    return cast(Dense, out.data)


def of_keys_and_values(grad: View, rows: View, query: View, key: View, value: View, *rest: Any) -> list[Dense]:
    """One kernel gives both where a unit has the registers, since they need the same weights."""
    keys, values = _empty_like(key, query), _empty_like(value, query)
    problem, upstream = _described(keys.data, grad, rows, query, key, value, *rest)
    is_joint = (keys.features, keys.group) == (values.features, values.group) and heuristics.joins_gradients(problem)
    is_joint = is_joint and have_buffers(limits_of(query.data), 2 + len(rest), 2)
    for outs, products in [((keys, values), 4)] if is_joint else [((keys, None), 3), ((None, values), 2)]:
        out = outs[0] or values
        blocks = heuristics.blocks(problem, out.features)
        grid = blocks.grid(problem, problem.heads // out.group, out.length, out.features)
        launcher = problem.described(backward.key_value_gradients.tiles(*grid), str(blocks), products)
        launcher(problem, upstream, *outs, blocks)
    return [cast(Dense, keys.data), cast(Dense, values.data)]


def of_mask(grad: View, rows: View, query: View, key: View, value: View, mask: View, *rest: Any) -> Dense:
    """For a mask with an element for each key."""
    batch, heads, queries, keys = (1, 1, 1, *mask.layout.shape)[-4:]
    out = Dense.empty(mask.data.stream, mask.data.dtype, (math.prod(mask.layout.shape),))
    problem, upstream = _described(cast("Array[Any]", out), grad, rows, query, key, value, mask, *rest)
    blocks, is_one_row = heuristics.blocks(problem, 1), always_equal(queries, 1)
    repeats = problem.batch if always_equal(batch, 1) else 1, problem.heads if always_equal(heads, 1) else 1
    launcher = backward.mask_gradient.tiles(batch, heads, -(-queries // blocks.rows), -(-keys // blocks.step))
    problem.described(launcher, str(blocks))(problem, upstream, repeats, is_one_row, blocks)
    return out
