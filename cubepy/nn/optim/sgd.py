"""Stochastic gradient descent."""

from __future__ import annotations

from typing import Any

from cubepy.errors import ArgumentError
from cubepy.nn.optim.optimizer import Group, Optimizer, Params, State
from cubepy.tensors import Tensor


class SGD(Optimizer):
    """`p -= lr * v`, where `v = momentum * v + (1 - dampening) * grad` and starts as `grad`."""

    _numbers = ("momentum", "dampening")

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
    ) -> None:
        super().__init__(
            params,
            lr=lr,
            momentum=momentum,
            dampening=dampening,
            weight_decay=weight_decay,
            nesterov=nesterov,
            maximize=maximize,
        )

    def _check(self, group: Group) -> None:
        super()._check(group)
        if group["nesterov"] and (not group["momentum"] or group["dampening"]):
            raise ArgumentError("nesterov needs a momentum, and no dampening")

    def _initial(self, group: Group) -> dict[str, float]:
        return {"momentum_buffer": 0.0} if group["momentum"] else {}

    def _rates(self, group: Group, lr: Tensor, step: Tensor) -> tuple[Any, ...]:
        return lr, 1 - group["dampening"] * (step > 1).astype(step.dtype) if group["dampening"] else 1

    def _updated(self, group: Group, value: Tensor, grad: Tensor, state: State, *rates: Tensor) -> Tensor:
        lr, share = rates
        if momentum := group["momentum"]:
            state["momentum_buffer"] = momentum * state["momentum_buffer"] + share * grad
            velocity = state["momentum_buffer"]
            grad = grad + momentum * velocity if group["nesterov"] else velocity
        return value - lr * grad
