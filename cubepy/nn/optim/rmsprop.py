"""RMSprop."""

from __future__ import annotations

from cubepy.dsl.mathematics import maximum, sqrt
from cubepy.nn.optim.optimizer import Group, Optimizer, Params, State
from cubepy.tensors import Tensor


class RMSprop(Optimizer):
    """`p -= lr * grad / (sqrt(v) + eps)`, where `v` is a running mean of `grad²`, or if `centered` its variance."""

    _numbers = ("alpha", "eps", "momentum")

    def __init__(
        self,
        params: Params,
        lr: float = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        momentum: float = 0.0,
        centered: bool = False,
        *,
        maximize: bool = False,
    ) -> None:
        super().__init__(
            params,
            lr=lr,
            alpha=alpha,
            eps=eps,
            weight_decay=weight_decay,
            momentum=momentum,
            centered=centered,
            maximize=maximize,
        )

    def _initial(self, group: Group) -> dict[str, float]:
        wanted = {"square_avg": True, "grad_avg": group["centered"], "momentum_buffer": group["momentum"]}
        return {name: 0.0 for name, is_wanted in wanted.items() if is_wanted}

    def _updated(self, group: Group, value: Tensor, grad: Tensor, state: State, *rates: Tensor) -> Tensor:
        alpha = group["alpha"]
        state["square_avg"] = alpha * state["square_avg"] + (1 - alpha) * grad * grad
        square = state["square_avg"]
        if group["centered"]:
            state["grad_avg"] = alpha * state["grad_avg"] + (1 - alpha) * grad
            mean = state["grad_avg"]
            square = maximum(square - mean * mean, 0)  # rounding can take a constant gradient's below 0
        change: Tensor = grad / (sqrt(square) + group["eps"])
        if group["momentum"]:
            state["momentum_buffer"] = group["momentum"] * state["momentum_buffer"] + change
            change = state["momentum_buffer"]
        return value - rates[0] * change
