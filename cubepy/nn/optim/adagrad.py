"""Adagrad."""

from __future__ import annotations

from typing import Any

from cubepy.dsl.mathematics import sqrt
from cubepy.nn.optim.optimizer import Group, Optimizer, Params, State
from cubepy.tensors import Tensor


class Adagrad(Optimizer):
    """`p -= lr / (1 + earlier steps * lr_decay) * grad / (sqrt(sum of every grad²) + eps)`."""

    _numbers = ("lr_decay", "initial_accumulator_value", "eps")

    def __init__(
        self,
        params: Params,
        lr: float = 1e-2,
        lr_decay: float = 0.0,
        weight_decay: float = 0.0,
        initial_accumulator_value: float = 0.0,
        eps: float = 1e-10,
        *,
        maximize: bool = False,
    ) -> None:
        super().__init__(
            params,
            lr=lr,
            lr_decay=lr_decay,
            weight_decay=weight_decay,
            initial_accumulator_value=initial_accumulator_value,
            eps=eps,
            maximize=maximize,
        )

    def _initial(self, group: Group) -> dict[str, float]:
        return {"sum": group["initial_accumulator_value"]}

    def _rates(self, group: Group, lr: Tensor, step: Tensor) -> tuple[Any, ...]:
        return (lr / (1 + (step - 1) * group["lr_decay"]),)

    def _updated(self, group: Group, value: Tensor, grad: Tensor, state: State, *rates: Tensor) -> Tensor:
        state["sum"] = state["sum"] + grad * grad
        change: Tensor = grad / (sqrt(state["sum"]) + group["eps"])
        return value - rates[0] * change
