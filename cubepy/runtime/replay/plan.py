"""Plans: launches recorded once, and run again on other buffers with no Python between them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from cubepy.runtime.faults.taints import merged
from cubepy.runtime.launch.arguments import LateScalar
from cubepy.runtime.profiling.metadata import user_line
from cubepy.runtime.program import Program
from cubepy.runtime.queue import Queue, Stream

Cause = tuple[str, str]  # for a profile: the ops that a plan runs, and the user's line that asked for them


class Step(NamedTuple):
    program: Program
    slots: tuple[int, ...]
    scalars: list[Any]
    late: tuple[tuple[int, int], ...]  # a position in `scalars`, and which of the run's goes there
    cubes: int


class Dependence(NamedTuple):
    """Whose faults spoil an output. Fusion must not pass them on to a result that merely shares a kernel."""

    inputs: tuple[int, ...]
    on_launches: bool


@dataclass(frozen=True)
class Plan:
    """Buffers are numbered slots: the inputs, then one for each of `sizes`."""

    sizes: tuple[int, ...]
    steps: tuple[Step, ...]
    outputs: tuple[int, ...]
    dependence: tuple[Dependence, ...]  # of each output

    def run(
        self, stream: Stream, inputs: list[Any], late_scalars: Sequence[Any], cause: Cause | None = None
    ) -> list[Any]:
        slots, launches = [*inputs, *map(stream.allocate, self.sizes)], []
        for program, bound, scalars, late, cubes in self.steps:
            scalars = scalars.copy()  # the queue writes its token there
            for position, index in late:
                scalars[position] = late_scalars[index]
            if cause is not None:
                scalars[-1] = scalars[-1]._replace(ops=cause[0], line=cause[1] or user_line())
            launches.append(stream.dispatch(program, [slots[slot] for slot in bound], scalars, cubes))
        outputs = [slots[slot] for slot in self.outputs]
        for k, output in enumerate(outputs):
            if output.taint is not None:
                sources, on_launches = self.dependence[k]
                output.taint = merged([inputs[source].taint for source in sources] + launches * on_launches)
        return outputs


class Recorder(Stream):
    """A stream whose buffers are slot numbers, of which the first `inputs` exist already."""

    def __init__(self, queue: Queue, inputs: int) -> None:
        self.queue = queue
        self._inputs = inputs
        self._sizes: list[int] = []
        self._steps: list[Step] = []

    def allocate(self, size: int) -> int:
        self._sizes.append(size)
        return self._inputs + len(self._sizes) - 1

    def dispatch(self, program: Program, buffers: Sequence[int], scalars: list[Any], cubes: int) -> None:
        late = tuple((k, scalar.index) for k, scalar in enumerate(scalars) if isinstance(scalar, LateScalar))
        self._steps.append(Step(program, tuple(buffers), scalars, late, cubes))

    def finish(self, outputs: tuple[int, ...], dependence: tuple[Dependence, ...]) -> Plan:
        return Plan(tuple(self._sizes), tuple(self._steps), outputs, dependence)
