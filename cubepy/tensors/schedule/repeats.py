"""A model's layers repeat. So a group that is like an earlier one takes its dispatches, with buffers of its own."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from cubepy.runtime.launch.arguments import LateScalar
from cubepy.runtime.replay.plan import Dispatch, Plan
from cubepy.runtime.tuning import awaits_tuning
from cubepy.tensors.graph import CONSTANT, Updating
from cubepy.tensors.schedule.fusion import Group
from cubepy.tensors.schedule.lowering import Op


class _Launched(NamedTuple):
    inputs: list[int]  # buffers
    places: list[int]  # of the nodes whose numbers are its late scalars
    allocated: range
    dispatches: list[Dispatch]
    outputs: list[int]


def _structure(fused: Group, number: Callable[[Op], int]) -> tuple[Any, ...]:
    members = tuple(
        (number(op), stage, op.primitive, op.settings, op.packed, *[(number(x.op), x.layout) for x in op.inputs])
        for op, stage in fused.stages.items()
    )
    anchor, prologue = fused.anchor and number(fused.anchor), fused.prologue and _structure(fused.prologue, number)
    return members, tuple(map(number, fused.stored)), anchor, fused.length, prologue


class Repeats:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._known: dict[tuple[Any, ...], _Launched] = {}

    def outputs(self, fused: Group, buffers: Mapping[Op, int], launch: Callable[[], list[int]]) -> list[int]:
        """Adds the group's dispatches to the plan, as `launch` would, and gives the buffers of its outputs."""
        ops: dict[Op, int] = {}
        structure = _structure(fused, lambda op: ops.setdefault(op, len(ops)))
        inputs, places = [buffers[op] for op in fused.inputs], [x.settings[0] for x in ops if x.primitive is CONSTANT]
        if fused.anchor and isinstance(fused.anchor.primitive, Updating):
            places.append(fused.anchor.places[0])
        values = tuple((op.shape, op.dtype, op.is_generated and op.primitive) for op in ops)
        key = structure, values, tuple(map(inputs.index, inputs)), tuple(map(places.index, places))
        if earlier := self._known.get(key):
            return self._repeat(earlier, inputs, places)
        plan = self._plan
        buffer_count, dispatch_count, outputs = len(plan.sizes), len(plan.dispatches), launch()
        if not awaits_tuning():  # which must meet every launch, to learn what dominates
            allocated = range(buffer_count, len(plan.sizes))
            self._known[key] = _Launched(inputs, places, allocated, plan.dispatches[dispatch_count:], outputs)
        return outputs

    def _repeat(self, earlier: _Launched, inputs: Sequence[int], places: Sequence[int]) -> list[int]:
        plan, own_place = self._plan, dict(zip(earlier.places, places, strict=True))
        own = dict(zip(earlier.inputs, inputs, strict=True))
        own |= {buffer: plan.add_buffer(plan.sizes[buffer]) for buffer in earlier.allocated}
        for each in earlier.dispatches:
            scalars = [LateScalar(x.dtype, own_place[x.index]) if type(x) is LateScalar else x for x in each.scalars]
            plan.dispatches.append(each._replace(buffers=tuple(own[k] for k in each.buffers), scalars=scalars))
        return [own[buffer] for buffer in earlier.outputs]
