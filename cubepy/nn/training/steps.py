"""What the device does with a batch, as functions that `cb.jit` replays."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

from cubepy.dsl.mathematics import isfinite, where
from cubepy.dsl.types import F32
from cubepy.errors import ShapeError
from cubepy.nn import optim
from cubepy.nn.optim.gradients import add_grads
from cubepy.nn.precision import mixed_precision
from cubepy.nn.training.metrics import RunningSums, loss_and_count
from cubepy.nn.training.settings import Settings
from cubepy.tensors import Tensor
from cubepy.tensors.autodiff.backward import no_grad
from cubepy.tensors.gates import Gate
from cubepy.tensors.ops.creation import full, zeros_like
from cubepy.tensors.tensor import realize

Batch = Sequence[Tensor]  # the module's inputs, and then the target

# How often the host waits for the device, to take its sums and to look for a NaN.
STEPS_BETWEEN_READS = 64


def batch_loss(model: Settings, batch: Batch, sums: RunningSums, half: Any = None) -> Tensor:
    """The batch's loss, which is added to the sums with the metrics."""
    *inputs, target = batch
    if half and not model.module._rounds_inputs:
        inputs = [x.astype(half) if x.dtype is F32 else x for x in inputs]
    with mixed_precision(model.module, half) if half else contextlib.nullcontext():
        output = model.module(*inputs)
    if half and isinstance(output, Tensor) and output.dtype is half:
        output = output.astype(F32)
    loss, count = loss_and_count(model.loss, output, target)
    if loss.size != 1:
        raise ShapeError(f'the loss must be one number, not shape {loss.shape}. Use reduction="mean".')
    loss = loss.reshape(())
    with no_grad():
        metrics = [measure(output, target) for measure in model._measures.values()]
        sums.add([(loss.astype(F32) * count, count), *metrics])
    return loss


class TrainingStep:
    """One update from some batches. From the first loss that is not finite, the device leaves the model as it is."""

    _guarded = ("_model",)

    def __init__(self, model: Settings, optimizer: optim.Optimizer, sums: RunningSums, device: Any) -> None:
        self._model, self._optimizer, self._sums = model, optimizer, sums
        self.is_finite = full((), True, device=device)
        self.finite_steps = full((), 0, device=device)

    def __call__(self, batches: Sequence[Batch]) -> None:
        model, rows = self._model, sum(len(batch[-1]) for batch in batches)
        buffers = [(buffer, buffer.detach()) for buffer in model.module.buffers()]
        grads: Any = None
        is_finite: Any = self.is_finite
        for batch in batches:
            loss = batch_loss(model, batch, self._sums, model._half)
            is_finite = is_finite & isfinite(loss.detach())
            share = loss * (len(batch[-1]) / rows) if len(batches) > 1 else loss
            found = model.scaler.backward(share) if model.scaler else share.backward()
            grads = add_grads(grads, found) if len(batches) > 1 else found
        written = [(new, old) for new, old in buffers if new._node is not old._node and new.shape == old.shape]
        gate = Gate([is_finite, *(buffer for buffer, _ in written)])
        is_finite = gate(is_finite, zeros_like(is_finite))
        self.is_finite._assign(is_finite)
        self.finite_steps += is_finite
        realize(self.is_finite, self.finite_steps)
        if model._clip_grad_norm is not None:
            grads = optim.clip_grad_norm(grads, model._clip_grad_norm)
        if model.scaler:
            model.scaler._step(self._optimizer, grads, is_finite)
        else:
            self._optimizer._step(grads, is_finite)
        for buffer, before in written:
            buffer._bind(gate(where(is_finite, buffer.detach(), before), before)._node)
