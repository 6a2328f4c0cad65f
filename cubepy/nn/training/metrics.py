"""The loss and the metrics, summed on the device so that steps need not wait."""

from __future__ import annotations

import copy
import functools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from cubepy.dsl.mathematics import where
from cubepy.dsl.types import F32, widened
from cubepy.errors import ArgumentError, DTypeError, ShapeError
from cubepy.nn import functional
from cubepy.nn.layers.loss import CrossEntropyLoss, NLLLoss
from cubepy.nn.layers.pointwise_loss import BCELoss, HuberLoss, KLDivLoss, L1Loss, MSELoss, SmoothL1Loss
from cubepy.runtime.device import Device
from cubepy.tensors import Tensor
from cubepy.tensors.ops.creation import full_like, zeros
from cubepy.tensors.ops.joining import stack
from cubepy.tensors.tensor import realize

Metric = Callable[[Tensor, Tensor], Tensor]
Metrics = Iterable[str | Metric] | Mapping[str, str | Metric]
Measure = Callable[[Tensor, Tensor], tuple[Any, Any]]  # gives a sum, and how many things it is over

CLASSIFICATION_LOSSES = (CrossEntropyLoss, NLLLoss)
REGRESSION_LOSSES = (MSELoss, L1Loss, HuberLoss, SmoothL1Loss)
_LAYERS: dict[Any, Any] = {
    functional.cross_entropy: CrossEntropyLoss,
    functional.nll_loss: NLLLoss,
    functional.binary_cross_entropy: BCELoss,
    functional.kl_div: KLDivLoss,
    functional.mse_loss: MSELoss,
    functional.l1_loss: L1Loss,
    functional.huber_loss: HuberLoss,
    functional.smooth_l1_loss: SmoothL1Loss,
}


def one_tensor(what: str, value: object) -> Tensor:
    if not isinstance(value, Tensor):
        raise DTypeError(f"{what} must return one tensor, not a {type(value).__name__}")
    return value


def _as_layer(loss: Any) -> Any:
    """For one of our loss functions, bare or in a `partial`, the layer that computes the same."""
    function, options = (loss.func, loss.keywords) if type(loss) is functools.partial and not loss.args else (loss, {})
    return next((layer(**options) for known, layer in _LAYERS.items() if known is function), loss)


def loss_and_count(loss: Any, output: Any, target: Tensor) -> tuple[Tensor, Any]:
    """A batch's loss, and what it is a mean over: rows, or the weights of the labels that are not ignored."""
    layer = _as_layer(loss)
    is_of_labels = type(layer) in CLASSIFICATION_LOSSES and layer.reduction == "mean" and target.dtype.is_integer
    if not (is_of_labels and isinstance(output, Tensor) and output.dtype.is_float):
        return one_tensor("the loss", loss(output, target)), len(target)
    summing, scores = copy.copy(layer), output.astype(widened(output.dtype))
    summing.reduction = "sum"
    total = summing(scores, target)
    if layer.weight is None:
        count = (target != layer.ignore_index).sum()
    else:
        count = NLLLoss(layer.weight, ignore_index=layer.ignore_index, reduction="sum")(full_like(scores, -1), target)
    return total / where(count == 0, 1, count), count


def _accuracy(loss: Any, output: Tensor, target: Tensor) -> tuple[Any, Any]:
    has_classes = output.ndim > 1 and output.shape[1] > 1
    is_one_of_many = hasattr(loss, "ignore_index") or isinstance(loss, (KLDivLoss, *REGRESSION_LOSSES))
    if has_classes and output.shape == target.shape and is_one_of_many:  # probabilities
        target = target.argmax(1)
    if output.shape == target.shape:
        threshold: Any = 0.5 if isinstance(loss, BCELoss) else 0
        if isinstance(loss, REGRESSION_LOSSES):  # the outputs approach the targets, which are 0 and 1, or -1 and 1
            threshold = where((target < 0).any(), 0.0, 0.5)
        return ((output > threshold) == (target > 0.5)).sum(), target.size
    if not has_classes or target.shape != output.shape[:1] + output.shape[2:]:
        raise ShapeError(f"accuracy cannot compare outputs of shape {output.shape} with targets of {target.shape}")
    labels = target.astype(int)
    counted = labels != getattr(loss, "ignore_index", -100)
    return ((output.argmax(1) == labels) & counted).sum(), counted.sum()


def _by_rows(name: str, metric: Metric, output: Tensor, target: Tensor) -> tuple[Any, Any]:
    return one_tensor(f"the metric {name}", metric(output, target)).astype(F32).mean() * len(target), len(target)


def as_measures(metrics: Metrics, loss: Any) -> dict[str, Measure]:
    if isinstance(metrics, str) or not isinstance(metrics, Iterable):
        raise DTypeError(f'metrics takes a list or a dict, such as ["accuracy"], not {metrics!r}')
    named = (
        list(metrics.items())
        if isinstance(metrics, Mapping)
        else [(m if isinstance(m, str) else getattr(m, "__name__", type(m).__name__), m) for m in metrics]
    )
    measures: dict[str, Measure] = {}
    for name, metric in named:
        if name in ("loss", "lr", *measures) or name.startswith("val_"):
            raise ArgumentError(f"the name {name!r} is taken in the history. Name the metrics in a dict.")
        if callable(metric):
            measures[name] = functools.partial(_by_rows, name, metric)
        elif metric == "accuracy":
            measures[name] = functools.partial(_accuracy, _as_layer(loss))
        else:
            raise ArgumentError(f"there is no metric {metric!r}. Use 'accuracy', or a function of output and target.")
    return measures


class RunningSums:
    """A sum and a count for each name. `drain` moves them to the host's float64, before f32 would round them."""

    def __init__(self, names: Iterable[str], device: Device | None) -> None:
        self._names = list(names)
        self._on_device = [zeros((), device=device) for _ in range(2 * len(self._names))]
        self.on_host = np.zeros(len(self._on_device))

    def add(self, pairs: Iterable[tuple[Any, Any]]) -> None:
        for total, number in zip(self._on_device, (number for pair in pairs for number in pair), strict=True):
            total += number
        realize(*self._on_device)

    def drain(self) -> None:
        self.on_host = self.on_host + stack(self._on_device).numpy()
        for total in self._on_device:
            total._assign(zeros((), device=total.device))

    def means(self) -> dict[str, float]:
        pairs = (self.on_host + stack(self._on_device).numpy()).reshape(-1, 2).tolist()
        return {name: a / b if b else math.nan for name, (a, b) in zip(self._names, pairs, strict=True)}
