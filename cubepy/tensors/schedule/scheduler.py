"""Turns the structure of a graph into plans, one for each group of fused ops."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from cubepy.kernels import elementwise, rows
from cubepy.kernels.formula import Formula, Operation, Recipe, identity
from cubepy.kernels.layout import Shape, View
from cubepy.kernels.matmul.fused_gemv import MadeRow
from cubepy.kernels.matmul.packing import PackedRows
from cubepy.kernels.reduce import reduce
from cubepy.runtime.arrays import Dense
from cubepy.runtime.launch.arguments import LateScalar
from cubepy.runtime.queue import Queue
from cubepy.runtime.replay.plan import Dependence, Plan, Recorder
from cubepy.tensors.graph import CONSTANT, FLAT_INDEX, Elementwise, Reducing, WithEpilogue
from cubepy.tensors.schedule.fusion import Group, Stage, group
from cubepy.tensors.schedule.lowering import Entry, Input, Op, lower
from cubepy.tensors.schedule.ordering import thrifty


class Task(NamedTuple):
    """Values in memory are numbered by their places among the ops."""

    plan: Plan
    inputs: tuple[int, ...]
    outputs: tuple[tuple[int, tuple[int, ...]], ...]  # each value, and the nodes that it settles
    done: list[int]  # values that no later task needs
    label: str
    chief: int  # the node whose line a profile shows


class Schedule(NamedTuple):
    values: int
    given: tuple[tuple[int, int, tuple[int, ...]], ...]  # a value, the node that has it, and the nodes that alias it
    tasks: tuple[Task, ...]
    settled: tuple[int, ...]  # all the nodes that the tasks settle
    orders: dict[int, Shape]  # of those among them whose axes are rearranged


def schedule(queue: Queue, entries: Sequence[Entry], roots: Sequence[int], steady: Collection[int] = ()) -> Schedule:
    ops = lower(queue, entries, roots, steady)
    numbers = {op: number for number, op in enumerate(ops)}
    tasks = tuple(_Planner(queue, each).task(numbers) for each in thrifty(group(ops, queue.driver.limits, queue.fuses)))
    last_use = {value: task for task in tasks for value in (*task.inputs, *(value for value, _ in task.outputs))}
    for value, task in last_use.items():
        task.done.append(value)
    given = tuple((numbers[op], op.places[0], tuple(op.places[1:])) for op in ops if op.primitive is None)
    settled = tuple(place for task in tasks for _, places in task.outputs for place in places)
    return Schedule(len(ops), given, tasks, settled, {k: order for op in ops for k, order in op.orders.items()})


class _Planner:
    def __init__(self, queue: Queue, fused: Group) -> None:
        self.group = fused
        self.inputs = fused.inputs
        self.recorder = Recorder(queue, len(self.inputs))

    def task(self, numbers: dict[Op, int]) -> Task:
        return Task(
            self.recorder.finish(tuple(out.buffer for out in self.launch()), self.dependence()),
            tuple(numbers[op] for op in self.inputs),
            tuple((numbers[op], tuple(op.places)) for op in self.group.outputs),
            [],
            " ".join(op.primitive.name for op in self.group.members),
            next((op.places[0] for op in (self.group.anchor, *self.group.stored) if op and op.places), -1),
        )

    def dependence(self) -> tuple[Dependence, ...]:
        members = self.group.members
        reached: dict[Op, set[Op]] = {}
        for op in members:
            sources = (source.op for source in op.primitive.spoilt_by(op.inputs))
            reached[op] = {op}.union(*(reached.get(source, {source}) for source in sources))
        checking = {op for op in members if op.primitive.may_fault} or members.keys()
        return tuple(
            Dependence(
                tuple(k for k, source in enumerate(self.inputs) if source in reached[op]),
                not reached[op].isdisjoint(checking),
            )
            for op in self.group.outputs
        )

    def launch(self) -> Sequence[Dense]:
        anchor, stages, stored = self.group.anchor, self.group.stages, self.group.stored
        if anchor is not None and not isinstance(anchor.primitive, Reducing | WithEpilogue):
            return [anchor.primitive.launch(*map(self.view, anchor.inputs), *anchor.settings)]
        outs = self.empty(stored)
        after = self.recipe(self.group, (Stage.ELEMENT, Stage.ROW), stored)._replace(outs=outs)
        if self.group.length is not None:
            rows.apply(after, next(op.size for op in stages if stages[op] is Stage.ROW), self.group.length)
        elif anchor is None:
            elementwise.apply(after)
        elif isinstance(anchor.primitive, WithEpilogue):
            first = self.first_input(anchor)
            views: list[Any] = [first, *map(self.view, anchor.inputs[1:])]
            if anchor.packed:
                views[1:] = [PackedRows(views[1], views[2], *anchor.packed)]
            anchor.primitive.launch(*views, *anchor.settings, after)
            if isinstance(first, MadeRow):
                return (*first.recipe.outs, *outs)
        else:
            before = self.recipe(self.group, (Stage.BEFORE,), anchor.inputs)
            blocks, length, columns = anchor.settings
            reduce(before, blocks, length, columns, anchor.primitive.reduction(anchor.dtype), after)
        return outs

    def empty(self, ops: Sequence[Op]) -> tuple[Dense, ...]:
        return tuple(Dense.empty(self.recorder, op.dtype, (op.size,)) for op in ops)

    def first_input(self, anchor: Op) -> View | MadeRow:
        source, feeder = anchor.inputs[0], self.group.feeder
        if feeder is None:
            return self.view(source)
        recipe = self.recipe(feeder, (Stage.ELEMENT, Stage.ROW), [*feeder.stored, source.op])
        return MadeRow(recipe._replace(outs=self.empty(feeder.stored)), source.op.size, source.op.dtype)

    def view(self, source: Input) -> View:
        op = source.op
        return View(Dense(self.recorder, self.inputs.index(op), op.dtype, (op.size,)), source.layout)

    def recipe(self, fused: Group, stages: Collection[Stage], results: Sequence[Op | Input]) -> Recipe:
        """Of the ops at those stages. Results are among them, or are what the anchor reads."""
        members = [op for op, stage in reversed(fused.stages.items()) if stage in stages]

        def key(source: Input, is_per_row: bool) -> Any:
            if source.op in fused.stages or source.op.primitive is CONSTANT:
                return source.op
            return Input(source.op, source.layout), is_per_row

        reads = {
            op: [key(source, fused.stage_of_inputs(op) is Stage.ROW) for source in op.inputs]
            for op in members
            if op is not fused.anchor
        }
        wanted = [key(result, False) if isinstance(result, Input) else result for result in results]
        keys = list(dict.fromkeys([*(each for read in reads.values() for each in read), *wanted]))
        arrays = [each for each in keys if isinstance(each, tuple) and each[0].op.primitive is not FLAT_INDEX]
        counters = [each for each in keys if isinstance(each, tuple) and each not in arrays]
        constants = [each for each in keys if isinstance(each, Op) and each.primitive is CONSTANT]
        given = [None] * (fused.anchor in members)
        numbers = {each: number for number, each in enumerate([*arrays, *counters, *constants, *given, *members])}

        steps = []
        for op in members:
            if op is fused.anchor:
                steps.append(Operation(identity, (numbers[None],), op.dtype))
            else:
                function = (
                    op.primitive.function if isinstance(op.primitive, Elementwise) else op.primitive.reduction(op.dtype)
                )
                steps.append(Operation(function, tuple(numbers[each] for each in reads[op]), op.dtype))
        per_row = [each for each in (*arrays, *counters) if each[1]] + [
            op for op in members if fused.stages[op] is Stage.ROW
        ]
        return Recipe(
            Formula(
                tuple(steps), tuple(numbers[each] for each in wanted), frozenset(numbers[each] for each in per_row)
            ),
            tuple(self.view(source) for source, _ in arrays),
            tuple(source.layout for source, _ in counters),
            tuple(LateScalar(op.dtype, op.settings[0]) for op in constants),
            is_total=all(op.primitive.is_total for op in members if isinstance(op.primitive, Elementwise)),
        )
