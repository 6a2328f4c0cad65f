"""Losses over classes, and the reductions that all losses share."""

from __future__ import annotations

import numbers
from typing import Any, cast

from cubepy.dsl.foreign import HOST_ARRAYS
from cubepy.dsl.mathematics import where
from cubepy.dsl.types import F32, I32, widened
from cubepy.errors import ArgumentError, DTypeError, ShapeError
from cubepy.kernels.elementwise import checked_labels
from cubepy.nn.layers.logits import peak_and_log_total, picked
from cubepy.nn.module import Module, Parameter
from cubepy.tensors import Tensor
from cubepy.tensors.autodiff.recomputing import widened_again
from cubepy.tensors.graph import Launching
from cubepy.tensors.ops.arithmetic import promoted
from cubepy.tensors.ops.checks import require_tensor
from cubepy.tensors.ops.creation import tensor
from cubepy.tensors.ops.gathering import rows_at
from cubepy.tensors.tensor import apply

# With no NumPy form, so that a bad label is reported the same way on every device.
_CHECK_LABELS = Launching("cross_entropy", lambda labels, *_: (labels.shape, I32), None, None, checked_labels)


def require_reduction(reduction: str, *others: str) -> str:
    if reduction not in (*others, "mean", "sum", "none"):
        choices = ", ".join(f'"{name}"' for name in (*others, "mean", "sum"))
        raise ArgumentError(f'reduction must be {choices} or "none", not {reduction!r}')
    return reduction


def reduced(losses: Tensor, reduction: str) -> Tensor:
    return losses if require_reduction(reduction) == "none" else losses.sum() if reduction == "sum" else losses.mean()


def _require_options(weight: object, ignore_index: int, label_smoothing: float) -> None:
    if not isinstance(weight, (Tensor | None, *HOST_ARRAYS)):
        require_tensor("a loss's weight", weight)
    if not isinstance(ignore_index, numbers.Integral) or not I32.holds(ignore_index):
        raise ArgumentError(f"ignore_index must be an integer that fits in i32, not {ignore_index!r}")
    if not isinstance(label_smoothing, numbers.Real) or not 0 <= label_smoothing <= 1:
        raise ArgumentError(f"label_smoothing must be from 0 to 1, not {label_smoothing!r}")


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """`-log(softmax(input)[target])`, for logits of shape `(C,)` or `(N, C, ...)`.

    `target` holds integer labels, without the class axis, or probabilities in `input`'s shape.
    """
    return _class_loss("cross_entropy", input, target, weight, ignore_index, reduction, label_smoothing)


def nll_loss(
    input: Tensor, target: Tensor, weight: Tensor | None = None, *, ignore_index: int = -100, reduction: str = "mean"
) -> Tensor:
    """`-input[target]`, for log-probabilities of shape `(C,)` or `(N, C, ...)` and integer labels."""
    return _class_loss("nll_loss", input, target, weight, ignore_index, reduction, 0.0)


def _class_loss(
    name: str,
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    ignore_index: int,
    reduction: str,
    label_smoothing: float,
) -> Tensor:
    require_tensor(name, input)
    require_tensor(name, target)
    _require_options(weight, ignore_index, label_smoothing)
    if not input.ndim:
        raise ShapeError(f"{name} needs an input with an axis of classes, not shape ()")
    axis = min(1, input.ndim - 1)
    classes = input.shape[axis]
    along_classes = tuple(classes if k == axis else 1 for k in range(input.ndim))
    if weight is not None and weight.shape != (classes,):
        raise ShapeError(f"{name} needs one weight for each of {classes} classes, not shape {weight.shape}")
    dtype = input.dtype if input.dtype.is_float else F32
    takes_logits, scores = name == "cross_entropy", input.astype(widened(dtype))
    if weight is not None:
        weight = promoted(name, (scores, weight))[1]  # a half cannot hold their sum
    peak, log_total = peak_and_log_total(scores, axis) if takes_logits else (0, 0)

    def of_every_class() -> Tensor:
        losses: Tensor = log_total - (widened_again(scores) - peak)
        return losses if weight is None else losses * weight.reshape(along_classes)

    if takes_logits and target.dtype.is_float and target.shape == input.shape:
        probabilities = target.astype(widened(target.dtype)) * (1 - label_smoothing) + label_smoothing / classes
        return reduced((of_every_class() * probabilities).sum(axis), reduction).astype(dtype)

    labels = _labels(input, target, axis, ignore_index)
    counted = labels != ignore_index
    positions = where(counted & (labels >= 0) & (labels < classes), labels, -1)
    losses = (log_total - (picked(scores, positions, axis) - peak)).reshape(labels.shape)
    shares = counted if weight is None else rows_at(weight, positions, 0)
    losses = losses if weight is None else losses * shares
    if label_smoothing:
        losses = losses * (1 - label_smoothing) + of_every_class().mean(axis) * label_smoothing
    losses = cast(Tensor, where(counted, losses, 0))
    return (losses.sum() / shares.sum() if reduction == "mean" else reduced(losses, reduction)).astype(dtype)


def _labels(input: Tensor, target: Tensor, axis: int, ignore_index: int) -> Any:
    wanted = input.shape[:axis] + input.shape[axis + 1 :]
    if target.shape != wanted:
        raise ShapeError(f"logits of shape {input.shape} need labels of shape {wanted}, not {target.shape}")
    if not target.dtype.is_integer:
        raise DTypeError(f"class labels must be integers, not {target.dtype}. Convert them with .astype(int).")
    return apply(_CHECK_LABELS, [target], input.shape[axis], ignore_index)


class WeightedLoss(Module):
    """Its weights are buffers, unless they are trained. A record need not have them."""

    weight: Tensor | None
    _requires_buffers = False

    def _set_weight(self, name: str, weight: Any) -> None:
        weight = tensor(weight) if isinstance(weight, HOST_ARRAYS) else weight
        if weight is not None:
            require_tensor(f"a loss's {name}", weight)
        if isinstance(weight, Parameter) or (weight is not None and weight.requires_grad):
            setattr(self, name, weight)
        else:
            self.register_buffer(name, weight)


class CrossEntropyLoss(WeightedLoss):
    """`cross_entropy` with its options set."""

    def __init__(
        self,
        weight: Tensor | None = None,
        *,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
    ) -> None:
        _require_options(weight, ignore_index, label_smoothing)
        self._set_weight("weight", weight)
        self.ignore_index = ignore_index
        self.reduction, self.label_smoothing = require_reduction(reduction), label_smoothing

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return cross_entropy(
            input,
            target,
            self.weight,
            ignore_index=self.ignore_index,
            reduction=self.reduction,
            label_smoothing=self.label_smoothing,
        )


class NLLLoss(WeightedLoss):
    """`nll_loss` with its options set."""

    def __init__(self, weight: Tensor | None = None, *, ignore_index: int = -100, reduction: str = "mean") -> None:
        self._set_weight("weight", weight)
        self.ignore_index = ignore_index
        self.reduction = require_reduction(reduction)

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return nll_loss(input, target, weight=self.weight, ignore_index=self.ignore_index, reduction=self.reduction)
