"""A trace as a primitive. Its gradients are traces too, made when they are first needed."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from cubepy.dsl.derivative import vjp
from cubepy.dsl.ir import instructions
from cubepy.dsl.trace import Trace
from cubepy.dsl.types import element_of
from cubepy.errors import LaunchError
from cubepy.tensors.graph import CONSTANT, Elementwise
from cubepy.tensors.ops import creation
from cubepy.tensors.tensor import Tensor, apply


class TracedOp:
    def __init__(self, trace: Trace, name: str) -> None:
        self.trace = trace
        self.primitive = Elementwise(
            name, lambda *sources: (sources[0].shape, trace.dtype), None, self._gradient, trace, is_total=trace.is_total
        )
        dtypes = {element_of(i.type) for i in instructions(trace.body) if i.type is not None} | {trace.dtype}
        self._wide_dtypes = [dtype for dtype in dtypes if dtype.size == 8]
        self._derivatives: dict[int, TracedOp | None] = {}

    def __call__(self, operands: Sequence[Tensor]) -> Tensor:
        """The operands have one shape, and the trace's dtypes. What the device cannot run is refused here."""
        queue = operands[0]._node.queue
        for dtype in self._wide_dtypes:
            creation.supported_dtype(queue, dtype)
        room = queue.limits.max_buffers - 1 - self.trace.reports
        if len(operands) > room:
            count = len({operand._node for operand in operands if operand._node.primitive is not CONSTANT})
            if count > room:
                raise LaunchError(
                    f"{self.primitive.name} reads {count} tensors in one kernel, and {queue.label} has buffers "
                    f"for {room}. Split the function."
                )
        return apply(self.primitive, operands)

    def _gradient(self, grad: Tensor, result: Tensor, *operands: Tensor) -> tuple[Any, ...]:
        return tuple(functools.partial(self._gradient_of, k, grad, operands) for k in range(len(operands)))

    def _gradient_of(self, operand: int, grad: Tensor, operands: tuple[Tensor, ...]) -> Tensor:
        if operand not in self._derivatives:
            trace = vjp(self.trace, operand)
            self._derivatives[operand] = None if trace is None else TracedOp(trace, f"{self.primitive.name}_gradient")
        derivative = self._derivatives[operand]
        return creation.zeros_like(operands[operand]) if derivative is None else derivative([*operands, grad])
