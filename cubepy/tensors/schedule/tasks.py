"""A schedule: the plan of a graph, in tasks that each run one group of fused ops."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from cubepy.kernels.layout import Shape
from cubepy.runtime.launch.arguments import LateScalar
from cubepy.runtime.program import Program
from cubepy.runtime.queue import Queue
from cubepy.runtime.replay.plan import Dispatch, Plan
from cubepy.runtime.stream import Stream


class Recorder(Stream):
    """Writes launches into a plan. Its buffers are the plan's numbers, which start with the inputs."""

    def __init__(self, queue: Queue, input_sizes: list[int]) -> None:
        self.queue = queue
        self.plan: Plan = Plan(input_sizes, inputs=tuple(range(len(input_sizes))))

    def allocate(self, size: int) -> int:
        return self.plan.add_buffer(size)

    def dispatch(self, program: Program, buffers: Sequence[int], scalars: list[Any], cubes: int) -> None:
        self.plan.dispatches.append(Dispatch(program, tuple(buffers), scalars, cubes))


class Output(NamedTuple):
    buffer: int
    orders: tuple[Shape | None, ...]  # for each node that it settles, the order of the axes if they are rearranged
    # Whose faults spoil it. Fusion must not pass them on to a result that merely shares a kernel.
    spoiling_buffers: tuple[int, ...]
    is_spoilt_by_launches: bool


Prepared = tuple[Program, Callable[[list[Any]], Sequence[Any]], list[Any], int, list[tuple[int, int]]]


def prepared(dispatch: Dispatch) -> Prepared:
    """With a function that picks its buffers, and for each scalar that is a constant node's number, both places."""
    program, buffers, scalars, cubes, _ = dispatch
    pick = operator.itemgetter(*buffers if len(buffers) > 1 else [slice(buffers[0], buffers[0] + 1)])
    return program, pick, scalars, cubes, [(k, x.index) for k, x in enumerate(scalars) if type(x) is LateScalar]


class Update(NamedTuple):
    """A task's first buffer is its base's, or a copy of that."""

    buffer: int
    base: int
    is_scratch: bool  # whether the base is no node's value


class Task(NamedTuple):
    allocations: tuple[tuple[int, int], ...]  # each new buffer, and its size
    update: Update | None
    dispatches: tuple[Prepared, ...]
    outputs: tuple[Output, ...]
    done: list[int]  # buffers that no later task needs
    label: str
    line_place: int  # of the node whose line a profile shows


class Schedule(NamedTuple):
    """Its first buffers are those of the graph's nodes, by their places."""

    further_buffers: tuple[None, ...]
    tasks: tuple[Task, ...]
    settled: tuple[int, ...]  # the nodes that the tasks settle, the last first
    aliases: tuple[tuple[int, int], ...]  # each node that is just another's buffer, and that one
    left_pending: tuple[int, ...]  # nodes that are computed and not stored, though they may be asked for again
    has_numbers: bool  # whether any node has one
