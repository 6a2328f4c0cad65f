"""Traces a model against a profile, which gives a plan whose constants are its weights."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from numbers import Number

from cubepy.deploy.format.contents import DTYPES, MAX_RANK, TensorSpec
from cubepy.deploy.linking import Unlinked, UnlinkedEntry, link
from cubepy.deploy.playback import Playback
from cubepy.dsl.types import U8, to_storage
from cubepy.errors import ExportError, TraceError
from cubepy.nn.inference import CHANGES_STATE, Evaluating, Inference, Substitutes
from cubepy.runtime.device import Device, queue_of
from cubepy.runtime.program import Program
from cubepy.runtime.queue import Queue
from cubepy.runtime.replay.capture import INPUT_BITS, Slot
from cubepy.runtime.replay.folding import fold
from cubepy.runtime.replay.plan import Plan
from cubepy.tensors import trees
from cubepy.tensors.graph import Node
from cubepy.tensors.handle import Handle
from cubepy.tensors.jit.functionalization import FunctionalMode, Snapshot
from cubepy.tensors.jit.reach import Reach
from cubepy.tensors.jit.tracing import Trace, slot_of
from cubepy.tensors.tensor import Tensor

_READS_BACK = (
    "the model reads a tensor back, which a bundle cannot do: it is planned once, when no values exist. "
    "Choose between values with cb.where."
)
_VARIES = (
    "the model does different work in each call: it changes its own state, or uses random numbers or a clock. "
    "A bundle has none of those. Pass the value in as an input."
)


class _Relocating(FunctionalMode):
    """Shows every tensor as if it were on the planning device."""

    def __init__(self, queue: Queue) -> None:
        super().__init__()
        self._queue = queue

    def first_sight(self, handle: Handle) -> Snapshot:
        node = super().first_sight(handle).node
        return Snapshot(Node(self._queue, node.shape, node.dtype))


def plan_variant(
    inference: Inference,
    shapes: Sequence[tuple[int, ...]],
    names: tuple[Sequence[str], Sequence[str]],
    substitutes: Substitutes,
    device: Device,
) -> Unlinked:
    """`names` are those of the inputs and of the outputs."""
    queue, limit = device._queue, device.limits.max_array_bytes
    nodes = [Node(queue, shape, x.dtype) for shape, x in zip(shapes, inference.example, strict=True)]
    inputs = _specs(names[0], nodes)
    for name, node in zip(names[0], nodes, strict=True):
        if node.bytes > limit:  # nothing allocates an input, which would check it
            raise ExportError(
                f"input `{name}` of shape {node.shape} is {node.bytes:,} bytes, and {queue.label} allows {limit:,}"
            )
        node.settle(Slot(-1, 0))  # type: ignore[arg-type]
    stand_ins = list(map(Tensor._of, nodes))

    def evaluate(*inputs: Tensor) -> tuple[Tensor, ...]:
        return inference.call(inputs, Evaluating(substitutes))[0].tensors

    def traced(reach: Reach | None = None) -> Trace:
        try:
            with device, _Relocating(queue).active():
                return Trace(evaluate, trees.flatten((tuple(stand_ins), {}), []), stand_ins, (), reach)
        except TraceError as error:
            raise ExportError(_READS_BACK) from error

    with inference.restoring() as reach:
        trace = traced()
        if trace.kept or reach.erratic or reach.unseen or reach.finish().failed():
            _require_repeatable(trace, traced(Reach(inference.model, ())), traced())
    if len(trace.results) != len(names[1]):
        raise ExportError("the number of the model's outputs depends on the batch size")
    plan, slots = trace.capture.plan, tuple(map(slot_of, trace.before))
    plan.inputs, plan.outputs = slots[: len(inputs)], tuple(map(slot_of, trace.results))
    plan.constants = {slot: data.tobytes() for slot, data in plan.constants.items()}
    for slot, weight in zip(slots[len(inputs) :], trace.state, strict=True):
        plan.constants[slot] = to_storage(weight.numpy(), weight.dtype).tobytes()
    return Unlinked(_folded(plan), inputs, _specs(names[1], [value.node for value in trace.results]))


def _require_repeatable(first: Trace, second: Trace, third: Trace) -> None:
    """A first call may fill a cache from shapes and weights. It may also leave tensors that no later call reads."""
    inputs = sum(1 << INPUT_BITS + slot_of(each) for each in first.before[: len(first.positions)])
    read = set(map(id, second.state))
    for handle, value in zip(first.kept, first.kept_values, strict=True):
        taint = value.node.buffer and value.node.buffer.taint
        if id(handle) in read and taint and taint.suspects & inputs:
            raise ExportError(CHANGES_STATE)
    if any(isinstance(guard.value, Number) for guard in second.guards.bindings if not guard.holds()):
        raise ExportError(CHANGES_STATE)
    if _fingerprint(second) != _fingerprint(third):
        raise ExportError(_VARIES)


def _fingerprint(trace: Trace) -> object:
    plan = trace.capture.plan
    return repr(plan.dispatches), [data.tobytes() for data in plan.constants.values()], list(map(id, trace.state))


def _folded(plan: Plan[Program]) -> Plan[Program]:
    """What depends on weights alone is done now, on `cpu`, so that the file is the same whatever GPU is here."""
    once, each_call = fold(plan)
    specs = tuple(TensorSpec(str(slot), (plan.sizes[slot],), U8) for slot in once.outputs)
    entry = UnlinkedEntry("", "tuple", (), [Unlinked(once, (), specs)])
    results = Playback(link([entry], {}), queue_of("cpu")).run(0, [])
    folded = {slot: result.tobytes() for slot, result in zip(once.outputs, results, strict=True)}
    return replace(each_call, constants=plan.constants | folded)


def _specs(names: Sequence[str], nodes: Sequence[Node]) -> tuple[TensorSpec, ...]:
    specs = tuple(TensorSpec(name, node.shape, node.dtype) for name, node in zip(names, nodes, strict=True))
    for name, shape, dtype in specs:
        if dtype not in DTYPES:
            raise ExportError(f"`{name}` is {dtype}, and a bundle has no 64-bit types")
        if len(shape) > MAX_RANK:
            raise ExportError(f"`{name}` has {len(shape)} axes, and a bundle allows {MAX_RANK}")
    return specs
