"""`cb.gradcheck`: compares a function's gradient with central differences."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from cubepy.dsl.types import BF16, F16, F32, F64
from cubepy.errors import ArgumentError, DTypeError, GradientError
from cubepy.tensors import trees
from cubepy.tensors.autodiff.backward import no_grad
from cubepy.tensors.autodiff.transforms import grad
from cubepy.tensors.ops.creation import tensor
from cubepy.tensors.tensor import Tensor

_EPSILON = {BF16: 2.0**-7, F16: 2.0**-10, F32: 2.0**-23, F64: 2.0**-52}


def gradcheck(
    function: Callable[..., Any], *args: Any, step: float | None = None, rtol: float | None = None, samples: int = 64
) -> bool:
    """Raise `GradientError` unless the gradient of `function(*args)` agrees with finite differences.

    It checks each tensor that requires a gradient, at `samples` of its elements at most. `step` and `rtol` default to
    what the narrowest float allows.
    """
    given: list[Tensor] = []
    call = trees.flatten(args, given)
    checked = [k for k, x in enumerate(given) if x.requires_grad]
    if not checked or samples < 1 or (step is not None and not step > 0):
        raise ArgumentError("gradcheck needs an argument with requires_grad=True, and a positive step and samples")

    def results(changed: dict[int, Tensor]) -> list[Tensor]:
        found: list[Tensor] = []
        copies = (changed.get(k, x).copy() for k, x in enumerate(given))  # since it may write to them
        trees.flatten(function(*trees.unflatten(call, copies)), found)
        if not (floats := [y for y in found if y.dtype.is_float]):
            raise DTypeError("gradcheck needs a function that returns a tensor of floats, or several")
        return floats

    with no_grad():
        outputs, rng = results({}), np.random.default_rng(0)
        # Unequal weights, so that errors do not cancel as they could in a plain sum.
        weights = [tensor(rng.standard_normal(y.shape), y.dtype, device=y.device) for y in outputs]

        def loss(inputs: list[Tensor]) -> Any:
            return sum((y * w).sum() for y, w in zip(results(dict(zip(checked, inputs))), weights, strict=True))  # noqa: B905

        gradients, flat_weights = grad(loss)([given[k].detach() for k in checked]), _joined(weights)
        epsilon = max(_EPSILON[x.dtype] for x in (*outputs, *(given[k] for k in checked)))
        tolerance = 2 * epsilon ** (1 / 3) if rtol is None else rtol

        def change(k: int, values: Any, nudge: Any) -> tuple[Any, float, float]:
            """The steps as they were rounded, the change in the loss, and how much of that may be rounding."""
            x = given[k]
            sides = [tensor((values + s).reshape(x.shape), x.dtype, device=x.device) for s in (nudge, -nudge)]
            above, below = (_joined(results({k: side})) * flat_weights for side in sides)
            moved = above != below
            unsure = np.abs(above[moved]).sum() if moved.any() else np.abs(above[np.isfinite(above)]).max(initial=0)
            widths = np.where(nudge, np.subtract(*(_joined([side]) for side in sides)), 0)
            return widths, (above[moved] - below[moved]).sum(), 4 * epsilon * unsure

        for k, gradient in zip(checked, gradients, strict=True):
            values, found, is_lost = _joined([given[k]]), _joined([gradient]), False
            steps = step or epsilon ** (1 / 3) * np.maximum(1, np.abs(values))
            peak = np.abs(found[np.isfinite(found)]).max(initial=0)
            for at in _sample(rng, found, samples):
                widths, difference, noise = change(k, values, np.where(np.arange(values.size) == at, steps, 0))
                if not widths[at]:
                    raise ArgumentError(
                        f"a step of {step:g} is lost when it is added to {values[at]:.6g}. Use a larger one."
                    )
                expected, noise = difference / widths[at], noise / widths[at]
                if not abs(found[at] - expected) <= noise + max(abs(expected), peak / 10) * tolerance:
                    index = tuple(map(int, np.unravel_index(at, given[k].shape)))
                    raise GradientError(
                        f"the gradient of tensor argument {k} at {index} is {found[at]:.6g}, and finite differences "
                        f"give {expected:.6g}. If the function has a kink or a jump within {widths[at] / 2:.2g} of "
                        f"{values[at]:.6g}, try other values or a smaller `step`."
                    )
                is_lost |= noise > peak / 10
            if is_lost:  # in rounding, as one element of a large mean is. So all move uphill at once.
                signs = np.where(found, found, rng.standard_normal(found.size))
                widths, difference, noise = change(k, values, np.copysign(steps, signs))
                if not abs((foreseen := found @ widths) - difference) <= noise + abs(difference) * tolerance:
                    raise GradientError(
                        f"the gradient of tensor argument {k} foresees a change of {foreseen:.6g} when all its "
                        f"elements move, and finite differences give {difference:.6g}. If the function has kinks or "
                        "jumps, try a smaller `step`, or a smaller tensor."
                    )
    return True


def _joined(tensors: list[Tensor]) -> Any:
    return np.concatenate([np.asarray(x.numpy(), np.float64).ravel() for x in tensors])


def _sample(rng: np.random.Generator, gradient: Any, count: int) -> list[int]:
    """Half where the gradient is largest, since it may be sparse, and half at random."""
    order = np.argsort(-np.nan_to_num(np.abs(gradient), nan=np.inf))
    return sorted([*order[: count // 2], *rng.permutation(order[count // 2 :])[: count - count // 2]])
