"""Traces a model on the planning device, which gives its launches and the values of the slots that never change."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from cubepy.deploy.format.contents import DTYPES, MAX_RANK, Port
from cubepy.dsl.annotations import Array, u32
from cubepy.dsl.intrinsics import index
from cubepy.dsl.types import U8, U32, to_storage
from cubepy.errors import ExportError, TraceError
from cubepy.nn.inference import CHANGES_STATE, Evaluating, Inference, Substitutes
from cubepy.runtime.arrays import Dense
from cubepy.runtime.device import Device
from cubepy.runtime.launch.kernel import kernel
from cubepy.runtime.queue import Queue
from cubepy.runtime.replay.capture import Capture, Captured, Slot, capturing, untraced
from cubepy.runtime.replay.folding import fold
from cubepy.tensors import trees
from cubepy.tensors.graph import Node
from cubepy.tensors.handle import Handle
from cubepy.tensors.jit.functionalization import Fields, FunctionalMode, fields_for
from cubepy.tensors.jit.tracing import Trace
from cubepy.tensors.tensor import Tensor

_READS_BACK = (
    "the model reads a tensor back, which a bundle cannot do: it is planned once, when no values exist. "
    "Choose between values with cb.where."
)


class Draft(NamedTuple):
    """A plan whose buffers are still slots, one for each value."""

    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    steps: Sequence[Captured]
    sizes: Sequence[int]
    constants: dict[int, bytes]


class _Relocating(FunctionalMode):
    """Shows every tensor as if it were on the planning device."""

    def __init__(self, queue: Queue) -> None:
        super().__init__()
        self._queue = queue

    def first_sight(self, handle: Handle) -> Fields:
        node = super().first_sight(handle)["_node"]
        return fields_for(Node(self._queue, node.shape, node.dtype), None)


def drafts(
    inference: Inference,
    shapes: Sequence[tuple[int, ...]],
    names: tuple[Sequence[str], Sequence[str]],
    substitutes: Substitutes,
    device: Device,
) -> tuple[Draft, Draft]:
    """What depends on weights alone, whose outputs are constants of the rest; and the rest.

    `names` are those of the inputs and of the outputs.
    """
    queue, nowhere = device._queue, Slot(-1, 0)
    limit = queue.driver.limits.max_array_bytes
    for name, shape, x in zip(names[0], shapes, inference.example, strict=True):
        if (size := math.prod(shape) * x.dtype.size) > limit:  # nothing allocates an input, which would check it
            raise ExportError(f"input `{name}` of shape {shape} is {size:,} bytes, and {queue.label} allows {limit:,}")
    stand_ins = [
        Tensor._of(Node(queue, shape, x.dtype).settle(nowhere))  # type: ignore[arg-type]
        for shape, x in zip(shapes, inference.example, strict=True)
    ]
    call = trees.flatten((tuple(stand_ins), {}), [])

    def evaluate(*inputs: Tensor) -> tuple[Tensor, ...]:
        return inference.call(inputs, Evaluating(substitutes))[0].tensors

    try:
        with device, _Relocating(queue).active():
            trace = Trace(evaluate, call, stand_ins, ())
    except TraceError as error:
        raise ExportError(_READS_BACK) from error
    if trace.kept:
        raise ExportError(CHANGES_STATE)
    if len(trace.results) != len(names[1]):
        raise ExportError("the number of the model's outputs depends on the batch size")

    capture, before = trace.capture, [fields["_node"] for fields in trace.before]
    constants = {slot: buffer.allocation[: buffer.size].tobytes() for slot, buffer in capture.fixed.items()}
    weights: Any = zip(trace.state, before[len(shapes) :], strict=True)
    constants |= {node.buffer.number: to_storage(weight.numpy(), node.dtype).tobytes() for weight, node in weights}
    inputs, outputs = _ports(names[0], before), _ports(names[1], [value.node for value in trace.results])
    once, each_call, handed = fold(capture, {port.buffer for port in (*inputs, *outputs)})
    folded = tuple(Port(str(slot), U8, (capture.sizes[slot],), slot) for slot in handed)
    return (
        Draft((), folded, _launches(once, queue), capture.sizes, constants),
        Draft(inputs, outputs, _launches(each_call, queue), capture.sizes, constants),
    )


def _launches(capture: Capture, queue: Queue) -> list[Captured]:
    return [step if step.program else untraced(_as_launch, step, queue) for step in capture.steps]


def _ports(names: Sequence[str], nodes: Sequence[Any]) -> tuple[Port, ...]:
    ports = tuple(Port(name, x.dtype, x.shape, x.buffer.number) for name, x in zip(names, nodes, strict=False))
    for port in ports:
        if port.dtype not in DTYPES:
            raise ExportError(f"`{port.name}` is {port.dtype}, and a bundle has no 64-bit types")
        if len(port.shape) > MAX_RANK:
            raise ExportError(f"`{port.name}` has {len(port.shape)} axes, and a bundle allows {MAX_RANK}")
    return ports


@kernel(checked=False)
def copy(source: Array[u32], destination: Array[u32]) -> None:
    i = index()
    destination[i] = source[i]


def _as_launch(step: Captured, queue: Queue) -> Captured:
    """A copy as a launch, so that players need only one kind of step."""
    capturing.set(capture := Capture())
    words = -(-step.cubes // 4)
    copy.forall(words)(*(Dense(queue, Slot(slot, step.cubes), U32, (words,)) for slot in step.slots))
    return capture.steps[0]
