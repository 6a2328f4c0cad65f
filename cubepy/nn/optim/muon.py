"""Muon."""

from __future__ import annotations

import math

from cubepy.dsl.mathematics import maximum, sqrt
from cubepy.errors import ArgumentError, ShapeError
from cubepy.nn.optim.optimizer import Group, Optimizer, Params, State
from cubepy.tensors import Tensor
from cubepy.tensors.ops.checks import as_integer


def _orthogonalized(matrix: Tensor, group: Group) -> Tensor:
    """A Newton-Schulz iteration, which takes every singular value to about 1."""
    a, b, c = group["ns_coefficients"]
    is_tall = matrix.shape[0] > matrix.shape[1]
    x = matrix.T if is_tall else matrix  # for the smaller Gram matrix
    norm: Tensor = maximum(sqrt((x * x).sum()), group["eps"])
    x = x / norm
    for _ in range(group["ns_steps"]):
        gram = x @ x.T
        x = x * a + (gram * b + (gram @ gram) * c) @ x
    return x.T if is_tall else x


class Muon(Optimizer):
    """Momentum whose update is orthogonalized, for matrices only. PyTorch iterates in bf16, and this in f32."""

    _numbers = ("momentum", "eps")
    _decouples_decay = True

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
    ) -> None:
        super().__init__(
            params,
            lr=lr,
            weight_decay=weight_decay,
            momentum=momentum,
            nesterov=nesterov,
            ns_coefficients=ns_coefficients,
            eps=eps,
            ns_steps=ns_steps,
            adjust_lr_fn=adjust_lr_fn,
        )

    def _check(self, group: Group) -> None:
        super()._check(group)
        group["ns_steps"] = as_integer("ns_steps", group["ns_steps"], 0)
        try:
            a, b, c = map(float, group["ns_coefficients"])
        except (TypeError, ValueError):
            raise ArgumentError(f"ns_coefficients must be three numbers, not {group['ns_coefficients']!r}") from None
        group["ns_coefficients"] = a, b, c
        if group["adjust_lr_fn"] not in (None, "original", "match_rms_adamw"):
            raise ArgumentError(f'adjust_lr_fn is "original" or "match_rms_adamw", not {group["adjust_lr_fn"]!r}')
        for parameter in group["params"]:
            if parameter.ndim != 2:
                raise ShapeError(f"Muon trains matrices, not shape {parameter.shape}. Give the rest to AdamW.")

    def _initial(self, group: Group) -> dict[str, float]:
        return {"momentum_buffer": 0.0}

    def _updated(self, group: Group, value: Tensor, grad: Tensor, state: State, *rates: Tensor) -> Tensor:
        (lr,), momentum, (rows, columns) = rates, group["momentum"], value.shape
        state["momentum_buffer"] = momentum * state["momentum_buffer"] + (1 - momentum) * grad
        mean = state["momentum_buffer"]
        change = _orthogonalized(momentum * mean + (1 - momentum) * grad if group["nesterov"] else mean, group)
        matches_adamw = group["adjust_lr_fn"] == "match_rms_adamw"
        gain = 0.2 * math.sqrt(max(rows, columns)) if matches_adamw else math.sqrt(max(1, rows / max(1, columns)))
        shrunk: Tensor = value * (1 - lr * group["weight_decay"])
        return shrunk - change * (lr * gain)
