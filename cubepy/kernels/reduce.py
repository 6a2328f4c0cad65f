"""Reductions of columns and of long rows, with a formula before and after.

A long axis is cut into parts whose results are reduced in turn, which fills the GPU and keeps
rounding errors small.
"""

from __future__ import annotations

from cubepy.dsl.annotations import Const, i32
from cubepy.dsl.intrinsics import CUBE_DIM, CUBE_POS, UNIT_POS, local, shared, sync_cube, unroll
from cubepy.kernels.formula import Fused, Recipe, Reduction, evaluate, finish, reading, writing
from cubepy.kernels.group_reduction import fold, largest_team, reduce_team
from cubepy.kernels.layout import QUAD, Layout, View
from cubepy.runtime.arrays import Dense
from cubepy.runtime.launch.kernel import kernel

_MAX_STEPS = 64  # loads per unit
_MIN_STEPS = 8
BUSY_UNITS = 1 << 18  # about what the largest GPUs run at once
_COLUMN_TEAM, _WIDE_TEAM = 8, 32
_TURNS, _SHORT_FORMULA = 4, 6
_LARGE_CUBE, _FEW_ROWS = 1024, 32


@kernel(checked=False)
def reduce_rows(
    before: Fused, after: Fused, parts: i32, length: i32, how: Const[Reduction], ragged: Const[bool], turns: Const[int]
) -> None:
    """A cube gives one part of a row. `ragged` rows start or end within a group."""
    lanes = before.lanes
    row, part = divmod(CUBE_POS, parts)
    start, end = row * length, row * length + length
    totals = local(how.dtype, lanes)
    for k in unroll(range(lanes)):
        totals[k] = how.neutral
    last, stride = (end - 1) // lanes, parts * CUBE_DIM
    for first in range(start // lanes + part * CUBE_DIM + UNIT_POS, last + 1, turns * stride):
        groups = tuple(first + turn * stride for turn in range(turns))
        for group, values in zip(groups, tuple(evaluate(before, min(g, last), ())[0] for g in groups), strict=True):
            for k, value in enumerate(values):
                if start <= group * lanes + k < end if ragged else group <= last:
                    totals[k] = how.combine(totals[k], how.dtype(value))
    total = reduce_team(fold(tuple(totals[k] for k in range(lanes)), how), CUBE_DIM, how)
    if UNIT_POS == 0:
        finish(after, CUBE_POS, ((total,),))


@kernel(checked=False)
def reduce_columns(
    before: Fused,
    after: Fused,
    tasks: i32,
    parts: i32,
    length: i32,
    groups: i32,
    how: Const[Reduction],
    team: Const[int],
    turns: Const[int],
) -> None:
    """A task is one part of one group of columns. Its team's units lie apart, so that neighbours read neighbours."""
    lanes, across = before.lanes, CUBE_DIM // team
    task, member = CUBE_POS * across + UNIT_POS % across, UNIT_POS // across
    block, part, group = task // groups // parts, task // groups % parts, task % groups
    totals = local(how.dtype, lanes)
    for k in unroll(range(lanes)):
        totals[k] = how.neutral
    if task < tasks:
        for first in range(part * team + member, length, turns * parts * team):
            rows = tuple(first + turn * parts * team for turn in range(turns))
            loaded = tuple(
                evaluate(before, (block * length + min(r, length - 1)) * groups + group, ())[0] for r in rows
            )
            for row, values in zip(rows, loaded, strict=True):
                if row < length:
                    for k, value in enumerate(values):
                        totals[k] = how.combine(totals[k], how.dtype(value))
    if team > 1:
        partial = shared(how.dtype, (lanes, CUBE_DIM))
        for k in unroll(range(lanes)):
            partial[k, UNIT_POS] = totals[k]
        sync_cube()
        if member == 0:
            for k in unroll(range(lanes)):
                totals[k] = fold(tuple(partial[k, UNIT_POS + n * across] for n in range(team)), how)
    if task < tasks and member == 0:
        finish(after, task, (tuple(totals[k] for k in range(lanes)),))


def _column_team(length: int, tasks: int) -> int:
    """A few long columns leave the GPU idle, so more units share each."""
    if length > _MAX_STEPS and tasks * _WIDE_TEAM <= BUSY_UNITS // 32:
        return _WIDE_TEAM
    return _COLUMN_TEAM if length >= _COLUMN_TEAM else 1


def _parts(steps: int, units: int) -> int:
    """Into how many parts to cut work that would take each of `units` units `steps` steps."""
    if steps <= _MAX_STEPS:
        return 1
    return -(-steps // min(_MAX_STEPS, max(_MIN_STEPS, steps * units // BUSY_UNITS)))


def reduce(before: Recipe, blocks: int, length: int, columns: int, how: Reduction, after: Recipe) -> None:
    """Combine `before`'s one result, of shape `(blocks, length, columns)`, along its middle axis."""
    if not blocks * columns:
        return
    stream = after.outs[0].stream
    units = stream.queue.driver.target.forall_units
    # Several loads in flight at once, if that does not mean compiling a long formula several times.
    turns = _TURNS if before.is_total and len(before.formula.steps) <= _SHORT_FORMULA and length > _MAX_STEPS else 1
    by_rows = columns == 1 and length > _MAX_STEPS
    if by_rows:
        lanes = before.lanes_for(blocks * length)
        steps = -(-length // (lanes * units))
        parts = _parts(steps, blocks * units)
        if parts == 1 and steps > _MIN_STEPS and blocks <= _FEW_ROWS:  # whose time is that of waiting for each load
            units = largest_team(stream.queue.driver.limits, _LARGE_CUBE)
    else:
        lanes = 1 if columns % QUAD else QUAD
        team = _column_team(length, blocks * columns // lanes)
        parts = _parts(-(-length // team), blocks * columns // lanes * team)
    partial = Dense.empty(stream, how.dtype, (blocks * parts * columns,)) if parts > 1 else None
    now = after if partial is None else writing(partial)
    if by_rows:
        reduce_rows[blocks * parts, units](
            before.bind(lanes), now.bind(1), parts, length, how, length % lanes != 0, turns
        )
    else:
        tasks, groups = blocks * parts * columns // lanes, columns // lanes
        launcher = reduce_columns[-(-tasks * team // units), units]
        launcher(before.bind(lanes), now.bind(lanes), tasks, parts, length, groups, how, team, turns)
    if partial is not None:
        reduce(reading(View(partial, Layout.dense(partial.shape))), blocks, parts, columns, how, after)
