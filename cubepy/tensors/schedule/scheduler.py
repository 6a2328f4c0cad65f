"""Turns the structure of a graph into a schedule: the kernels of each group of fused ops."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import Any

from cubepy.dsl.types import I32
from cubepy.kernels import elementwise, rows
from cubepy.kernels.formula import Formula, Operation, Recipe, identity, reading
from cubepy.kernels.layout import View
from cubepy.kernels.matmul.fused_gemv import FusedRow
from cubepy.kernels.matmul.packing import PackedRows
from cubepy.kernels.reduce import reduce
from cubepy.runtime.arrays import Dense
from cubepy.runtime.launch.arguments import LateScalar
from cubepy.runtime.queue import Queue
from cubepy.runtime.sizes.symbols import highest
from cubepy.tensors.graph import CONSTANT, FLAT_INDEX, RESULT, Elementwise, Launching, Reducing, Updating, WithEpilogue
from cubepy.tensors.schedule.fusion import Group, Stage, group
from cubepy.tensors.schedule.lowering import GIVEN, Entry, Input, Op, lower
from cubepy.tensors.schedule.ordering import by_memory
from cubepy.tensors.schedule.repeats import Repeats
from cubepy.tensors.schedule.tasks import Output, Recorder, Schedule, Task, Update, prepared


def schedule(queue: Queue, entries: Sequence[Entry], roots: Sequence[int], constant: Collection[int]) -> Schedule:
    ops = lower(queue, entries, roots, constant)
    groups, awaited = group(ops, queue.limits, queue.fuses)
    groups, given = by_memory(groups), [op for op in ops if op.primitive is GIVEN]
    recorder = Recorder(queue, [math.prod(entry.shape) * entry.dtype.size for entry in entries])
    buffers = {op: op.places[0] for op in given}
    repeats = Repeats(recorder.plan)
    tasks = tuple(_Planner(each, recorder, buffers).task(repeats) for each in groups)
    last_use = {
        buffer: task
        for each, task in zip(groups, tasks, strict=True)
        for buffer in (*map(buffers.__getitem__, each.inputs), *dict(task.allocations))
    }
    for buffer, task in last_use.items():
        task.done.append(buffer)
    largest = max((highest(op.size) for op in given), default=0)  # so that an outer product stays unstored
    return Schedule(
        (None,) * (len(recorder.plan.sizes) - len(entries)),
        tasks,
        tuple(place for each in groups for op in each.outputs for place in op.places)[::-1],
        tuple((alias, op.places[0]) for op in given for alias in op.places[1:]),
        tuple(place for op in awaited if highest(op.size) <= largest for place in op.places),
        any(op.primitive is CONSTANT or isinstance(op.primitive, Updating) for op in ops),
    )


def _function(op: Op) -> Any:
    """What a formula calls for it."""
    if isinstance(op.primitive, Reducing):
        return op.primitive.reduction(op.dtype)
    assert isinstance(op.primitive, Elementwise)
    return op.primitive.function


class _Planner:
    def __init__(self, fused: Group, recorder: Recorder, buffers: dict[Op, int]) -> None:
        """`buffers` has those of the ops in memory, and gets those of the group's outputs."""
        self.group, self.recorder, self.buffers = fused, recorder, buffers

    def task(self, repeats: Repeats) -> Task:
        plan = self.recorder.plan
        buffer_count, dispatch_count = len(plan.sizes), len(plan.dispatches)
        outputs = repeats.outputs(self.group, self.buffers, lambda: [out.buffer for out in self.launch()])
        self.buffers.update(zip(self.group.outputs, outputs, strict=True))
        update, anchor = None, self.group.anchor
        if anchor and isinstance(anchor.primitive, Updating):
            base = anchor.inputs[0].op
            update = Update(self.buffers[anchor], self.buffers[base], not base.places)
        return Task(
            tuple(enumerate(plan.sizes[buffer_count:], buffer_count)),
            update,
            tuple(map(prepared, plan.dispatches[dispatch_count:])),
            self.outputs(),
            [],
            " ".join(op.primitive.name for op in self.group.members if op.primitive is not RESULT),
            next((op.places[0] for op in (self.group.anchor, *self.group.stored) if op and op.places), -1),
        )

    def outputs(self) -> tuple[Output, ...]:
        members = self.group.members
        reached: dict[Op, set[Op]] = {}
        for op in members:
            sources = (source.op for source in op.primitive.spoilt_by(op.inputs))
            reached[op] = {op}.union(*(reached.get(source, {source}) for source in sources))
        checking = {op for op in members if op.primitive.may_fault} or members.keys()
        return tuple(
            Output(
                self.buffers[op],
                tuple(map(op.orders.get, op.places)),
                tuple(self.buffers[source] for source in self.group.inputs if source in reached[op]),
                not reached[op].isdisjoint(checking),
            )
            for op in self.group.outputs
        )

    def launch(self) -> Sequence[Dense]:
        anchor, stages, stored = self.group.anchor, self.group.stages, self.group.stored
        if anchor and isinstance(anchor.primitive, Updating):
            (out,), others = self.empty(stored), self.recipe(self.group, (Stage.BEFORE,), anchor.inputs[1:])
            anchor.primitive.launch(out, others, *anchor.settings, LateScalar(I32, anchor.places[0]))
            return (out,)
        if anchor and isinstance(anchor.primitive, Launching) and not isinstance(anchor.primitive, WithEpilogue):
            results: Any = anchor.primitive.launch(*map(self.view, anchor.inputs), *anchor.settings)
            return [results[op.settings[0]] if op.primitive is RESULT else results for op in stored]
        outs = self.empty(stored)
        after = self.recipe(self.group, (Stage.ELEMENT, Stage.ROW), stored)._replace(outs=outs)
        if self.group.length is not None:
            rows.apply(after, next(op.size for op in stages if stages[op] is Stage.ROW), self.group.length)
        elif anchor is None:
            elementwise.apply(after)
        elif isinstance(anchor.primitive, WithEpilogue):
            first = self.first_input(anchor)
            if isinstance(first, FusedRow):
                anchor.primitive.launch(first, [self.weights(op)[0] for op in self.group.anchors], after)
                return (*first.recipe.outs, *outs)
            anchor.primitive.launch(first, *self.weights(anchor), *anchor.settings, after)
        else:
            before = self.recipe(self.group, (Stage.BEFORE,), anchor.inputs)
            blocks, length, columns = anchor.settings
            reduce(before, blocks, length, columns, _function(anchor), after)
        return outs

    def empty(self, ops: Sequence[Op]) -> tuple[Dense, ...]:
        return tuple(Dense.empty(self.recorder, op.dtype, (op.size,)) for op in ops)

    def first_input(self, anchor: Op) -> View | FusedRow:
        source, prologue = anchor.inputs[0], self.group.prologue
        if prologue is None:
            view = self.view(source)
            return FusedRow(reading(view), view.layout.shape[1], source.op.dtype) if self.group.twin else view
        recipe = self.recipe(prologue, (Stage.ELEMENT, Stage.ROW), [*prologue.stored, source.op])
        return FusedRow(recipe._replace(outs=self.empty(prologue.stored)), source.op.size, source.op.dtype)

    def weights(self, product: Op) -> list[Any]:
        views = [*map(self.view, product.inputs[1:])]
        return [PackedRows(views, *product.packed)] if product.packed else views

    def view(self, source: Input) -> View:
        op = source.op
        return View(Dense(self.recorder, self.buffers[op], op.dtype, (op.size,)), source.layout)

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
            if op not in fused.anchors
        }
        wanted = [key(result, False) if isinstance(result, Input) else result for result in results]
        keys = list(dict.fromkeys([*(each for read in reads.values() for each in read), *wanted]))
        arrays = [each for each in keys if isinstance(each, tuple) and each[0].op.primitive is not FLAT_INDEX]
        counters = [each for each in keys if isinstance(each, tuple) and each not in arrays]
        constants = [each for each in keys if isinstance(each, Op) and each.primitive is CONSTANT]
        given = [(op,) for op in fused.anchors if op in members]
        numbers = {each: number for number, each in enumerate([*arrays, *counters, *constants, *given, *members])}

        steps = []
        for op in members:
            if op in fused.anchors:
                steps.append(Operation(identity, (numbers[op,],), op.dtype))
            else:
                steps.append(Operation(_function(op), tuple(numbers[each] for each in reads[op]), op.dtype))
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
