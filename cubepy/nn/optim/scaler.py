"""Loss scaling, which keeps small f16 gradients from rounding to zero."""

from __future__ import annotations

import functools
import operator
from collections.abc import Mapping
from typing import Any

from cubepy.dsl.mathematics import isfinite, where
from cubepy.dsl.types import widened
from cubepy.errors import ArgumentError, GradientError
from cubepy.nn.arguments import in_range
from cubepy.nn.optim.gradients import mapped, of_leaves
from cubepy.nn.optim.optimizer import Optimizer
from cubepy.runtime.device import Device
from cubepy.runtime.replay.capture import untraced
from cubepy.tensors import Tensor
from cubepy.tensors.autodiff.backward import Gradients
from cubepy.tensors.gates import Gate
from cubepy.tensors.ops.checks import as_integer, require_tensor
from cubepy.tensors.ops.creation import tensor
from cubepy.tensors.tensor import realize


class GradScaler:
    """`scaler.step(optimizer, scaler.backward(loss))`. The device decides everything, so nothing is read back."""

    def __init__(
        self,
        *,
        init_scale: float = 65536.0,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
    ) -> None:
        self._growth, self._backoff = (
            in_range("growth_factor", growth_factor),
            in_range("backoff_factor", backoff_factor),
        )
        if not in_range("init_scale", init_scale) or growth_factor <= 1 or not 0 < backoff_factor < 1:
            raise ArgumentError("init_scale must be above 0, growth_factor above 1, and backoff_factor between 0 and 1")
        self._interval = as_integer("growth_interval", growth_interval, 1)
        self._scale, self._streak = tensor(float(init_scale), device="cpu"), tensor(0, device="cpu")

    def _move(self, device: Device) -> None:
        for handle in (self._scale, self._streak):
            if handle.device is not device:
                handle._bind(handle.to(device)._node)

    def backward(self, loss: Tensor) -> Gradients:
        """The gradients of `loss`, computed at the present scale and then brought back to their true size."""
        require_tensor("GradScaler.backward", loss)
        untraced(self._move, loss.device)  # beneath any trace, which has only one device
        grads = (loss.astype(widened(loss.dtype)) * self._scale).backward()
        return mapped("backward", grads, lambda grad: grad / self._scale)

    def step(self, optimizer: Optimizer, grads: Gradients) -> None:
        """Step unless a gradient overflowed. The scale shrinks if one did, and grows after a run of good steps."""
        self._step(optimizer, grads, True)

    def _step(self, optimizer: Optimizer, grads: Gradients, only_if: Any) -> None:
        parts: list[Any] = [isfinite(grad) for grad in of_leaves("step", grads).values()]
        if not parts:
            raise GradientError("the loss depends on none of this optimizer's parameters")
        is_finite = functools.reduce(operator.and_, (part.all() for part in parts))
        untraced(self._move, is_finite.device)
        realize(is_finite)
        optimizer._step(grads, is_finite & only_if)
        gate = Gate([is_finite])
        streak = where(is_finite, self._streak + 1, 0)
        is_due, grown = streak >= self._interval, self._scale * self._growth
        scale = where(is_finite, where(is_due & isfinite(grown), grown, self._scale), self._scale * self._backoff)
        self._scale._assign(gate(where(only_if, scale, self._scale), self._scale))
        self._streak._assign(gate(where(is_due, 0, streak), self._streak))
        realize(self._scale, self._streak)

    def get_scale(self) -> float:
        """It waits for the device."""
        return float(self._scale)

    def state_dict(self) -> dict[str, Any]:
        return {"scale": self.get_scale(), "growth_tracker": int(self._streak)}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        scale, streak = float(state_dict["scale"]), int(state_dict["growth_tracker"])
        self._scale._assign(tensor(scale, device=self._scale.device))
        self._streak._assign(tensor(streak, device=self._streak.device))
