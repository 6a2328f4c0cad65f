"""Adam and AdamW."""

from __future__ import annotations

import math
from typing import Any

from cubepy.dsl.mathematics import expm1, maximum, rsqrt, sqrt
from cubepy.errors import ArgumentError
from cubepy.nn.arguments import in_range
from cubepy.nn.optim.optimizer import Group, Optimizer, Params, State
from cubepy.tensors import Tensor


class Adam(Optimizer):
    """`p -= lr * m / (sqrt(v) + eps)`, where `m` and `v` are unbiased running means of `grad` and `grad²`."""

    _numbers = ("eps",)

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
    ) -> None:
        super().__init__(
            params, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, amsgrad=amsgrad, maximize=maximize
        )

    def _check(self, group: Group) -> None:
        super()._check(group)
        try:
            first, second = group["betas"]
        except (TypeError, ValueError):
            raise ArgumentError(f"betas must be two numbers, not {group['betas']!r}") from None
        group["betas"] = in_range("betas[0]", first, below=1), in_range("betas[1]", second, below=1)

    def _initial(self, group: Group) -> dict[str, float]:
        return {"exp_avg": 0.0, "exp_avg_sq": 0.0} | ({"max_exp_avg_sq": 0.0} if group["amsgrad"] else {})

    def _rates(self, group: Group, lr: Tensor, step: Tensor) -> tuple[Any, ...]:
        # `1 - beta**step`, in a form that keeps its digits when beta is near 1.
        first, second = (-expm1(step * (math.log(beta) if beta else -math.inf)) for beta in group["betas"])
        return lr / first, rsqrt(second), 1 - lr * group["weight_decay"]

    def _updated(self, group: Group, value: Tensor, grad: Tensor, state: State, *rates: Tensor) -> Tensor:
        (first, second), (step_size, correction, shrinkage) = group["betas"], rates
        if group["weight_decay"] and self._decouples_decay:
            value = value * shrinkage
        state["exp_avg"] = first * state["exp_avg"] + (1 - first) * grad
        state["exp_avg_sq"] = second * state["exp_avg_sq"] + (1 - second) * grad * grad
        if group["amsgrad"]:
            state["max_exp_avg_sq"] = maximum(state["max_exp_avg_sq"], state["exp_avg_sq"])
        square = state["max_exp_avg_sq" if group["amsgrad"] else "exp_avg_sq"]
        change: Tensor = state["exp_avg"] / (sqrt(square) * correction + group["eps"])
        return value - change * step_size


class AdamW(Adam):
    """Adam whose decay bypasses the running means: `p *= 1 - lr * weight_decay` before each update."""

    _decouples_decay = True

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad, maximize=maximize)
