"""Gradients through a launch, which is a function from its arrays' old values to their new ones."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from cubepy.dsl.types import I32, widened
from cubepy.errors import GradientError
from cubepy.runtime.arrays import Dense
from cubepy.runtime.launch.backward import Launch
from cubepy.tensors.autodiff.backward import Joint, Opaque, Outlet, grad_mode, recording
from cubepy.tensors.graph import Node
from cubepy.tensors.ops.creation import zeros
from cubepy.tensors.tensor import Tensor


def record(launch: Launch, arrays: Sequence[Any], bound: Sequence[int], written: Sequence[int]) -> Callable[[], None]:
    """Call it before the launch, and its result afterward."""
    wanted = tuple(k for k in bound if getattr(arrays[k], "_vertex", None) is not None)
    floats = [k for k in written if isinstance(arrays[k], Tensor) and arrays[k].dtype.is_float]
    # A leaf cannot become the result of a step, so it is left with no gradient.
    results = tuple(k for k in floats if not arrays[k]._is_leaf())
    if not (wanted and results):

        def untrack() -> None:  # the kernel does not use the tensor that wants a gradient
            for k in results:
                arrays[k]._set_vertex(None)

        return untrack
    try:
        needed: Sequence[int] = launch.derivatives.backward(wanted, results).inputs
    except GradientError:  # which matters only if a gradient comes this way, and maybe not for every result
        needed = bound
    step = _Step(launch, wanted, arrays, {k: _value_of(arrays[k]) for k in bound if k in needed})
    joint = Joint(tuple(arrays[k]._vertex for k in wanted), step.backward)

    def track() -> None:
        for k in results:
            arrays[k]._follow(Outlet(joint, k))

    return track


def _value_of(array: Any) -> Node:
    if isinstance(array, Tensor):
        return array._node
    queue = array._stream.queue
    return Node(queue, array.shape, array.dtype, queue.duplicate(array._buffer_to_read()))


class _Step:
    """It holds only the old values that the backward kernel reads, so the others can be overwritten in place."""

    def __init__(self, launch: Launch, wanted: tuple[int, ...], arrays: Sequence[Any], inputs: dict[int, Node]) -> None:
        self.launch, self.wanted, self.inputs = launch, wanted, inputs
        self.shapes = [getattr(array, "shape", ()) for array in arrays]
        self.dtypes = [array.dtype for array in arrays]
        self.device = arrays[wanted[0]].device

    def backward(self, grads: dict[int, Tensor], are_wanted: list[bool]) -> list[Tensor | None]:
        wanted = tuple(k for k, is_wanted in zip(self.wanted, are_wanted, strict=True) if is_wanted)
        with grad_mode(False):
            found = self._gradients(wanted, grads) if wanted else {}
        if recording.get():
            problem = f"kernel `{self.launch.name}` has no second derivative. Give its gradient with @cb.custom_op."
            found = {k: Tensor._of(grad._node, Opaque(problem)) for k, grad in found.items()}
        return [found.get(k) for k in self.wanted]

    def _gradients(self, wanted: tuple[int, ...], grads: dict[int, Tensor]) -> dict[int, Tensor]:
        found = {k: gradient for k in wanted if (gradient := self._gathered(k, grads)) is not None}
        rest = tuple(k for k in wanted if k not in found)
        return found | self._scattered(rest, grads) if rest else found

    def _gathered(self, k: int, grads: dict[int, Tensor]) -> Tensor | None:
        launch, seeded, sizes = self.launch, tuple(sorted(grads)), [math.prod(shape) for shape in self.shapes]
        if (gather := launch.derivatives.gather(k, seeded, launch.scalars)) is None:
            return None
        shape, dtype, queue = self.shapes[k], widened(self.dtypes[k]), self.device._queue
        result = Dense.empty(queue, dtype, shape) if gather.is_complete else zeros(shape, dtype, device=self.device)
        gradients = {n: self._seed(n, grads) for n in gather.seeds} | {k: result}
        launch.run_gather(gather, k, seeded, sizes, {n: Tensor._of(self.inputs[n]) for n in gather.inputs}, gradients)
        total = Tensor._of(Node(queue, shape, dtype, result.buffer)) if isinstance(result, Dense) else result
        return total.astype(self.dtypes[k])

    def _seed(self, k: int, grads: dict[int, Tensor], copies: tuple[int, ...] = ()) -> Tensor:
        """The gradient that the backward kernel starts from."""
        dtype, shape = widened(self.dtypes[k]), (*copies, *self.shapes[k])
        return grads[k].astype(dtype).detach() if k in grads else zeros(shape, dtype, device=self.device)

    def _scattered(self, wanted: tuple[int, ...], grads: dict[int, Tensor]) -> dict[int, Tensor]:
        seeded, sizes = tuple(sorted(grads)), [math.prod(shape) for shape in self.shapes]
        backward = self.launch.derivatives.backward(wanted, seeded)
        gradients = {}
        for k in sorted({*backward.gradients, *wanted}):
            copies = (self.launch.copies(sizes[k], widened(self.dtypes[k])),) if k in backward.spread else ()
            gradients[k] = self._seed(k, grads, copies)
        inputs = {k: Tensor._of(self.inputs[k]) for k in backward.inputs}
        claims = {k: zeros(self.shapes[k], I32, device=self.device) for k in backward.claimed}
        self.launch.run_backward(wanted, seeded, sizes, inputs, gradients, claims)
        return {k: self._total(k, gradients[k]).astype(self.dtypes[k]) for k in wanted}

    def _total(self, k: int, gradient: Tensor) -> Tensor:
        if gradient.ndim == len(self.shapes[k]):
            return gradient
        return gradient.sum(axis=0) if gradient.shape[0] > 1 else gradient.reshape(self.shapes[k])
