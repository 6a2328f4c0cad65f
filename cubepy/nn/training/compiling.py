"""`nn.compile`: a `Model` from a module and the names or objects of its loss, optimizer and schedule."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from cubepy.dsl.annotations import DType
from cubepy.dsl.types import F16
from cubepy.errors import ArgumentError, DTypeError
from cubepy.nn import optim
from cubepy.nn.arguments import as_count, in_range
from cubepy.nn.layers.loss import CrossEntropyLoss, NLLLoss
from cubepy.nn.layers.pointwise_loss import BCELoss, BCEWithLogitsLoss, HuberLoss, L1Loss, MSELoss
from cubepy.nn.module import Module
from cubepy.nn.optim import GradScaler, Optimizer
from cubepy.nn.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau
from cubepy.nn.precision import require_half
from cubepy.nn.training.metrics import Metrics, as_measures
from cubepy.nn.training.model import Model
from cubepy.nn.training.settings import Loss

_LOSSES: dict[str, Callable[[], Loss]] = {
    "cross_entropy": CrossEntropyLoss,
    "nll": NLLLoss,
    "bce": BCELoss,
    "bce_with_logits": BCEWithLogitsLoss,
    "mse": MSELoss,
    "l1": L1Loss,
    "huber": HuberLoss,
}

_OPTIMIZERS: dict[str, Callable[..., Optimizer]] = {
    "adam": optim.Adam,
    "sgd": optim.SGD,
    "adamw": optim.AdamW,
    "rmsprop": optim.RMSprop,
    "adagrad": optim.Adagrad,
}


def _named(what: str, name: str, choices: dict[str, Any]) -> Any:
    if name not in choices:
        raise ArgumentError(f"there is no {what} {name!r}. Use {' or '.join(map(repr, choices))}, or pass an object.")
    return choices[name]


def compile(
    module: Module,
    loss: str | Loss = "cross_entropy",
    optimizer: str | Optimizer = "adam",
    learning_rate: float | None = None,
    *,
    metrics: Metrics = (),
    scheduler: LRScheduler | ReduceLROnPlateau | None = None,
    schedule_every: str = "epoch",
    mixed_precision: DType = None,
    clip_grad_norm: float | None = None,
    accumulate: int = 1,
    jit: bool = True,
) -> Model:
    """Pair a module with a loss and an optimizer. A named optimizer's rate is 1e-3 unless given.

    The scheduler steps after every "epoch" or every "step". `mixed_precision` is `cb.f16`, which also scales the
    loss, or `cb.bf16`. A step is one update, from `accumulate` batches, and is replayed under `cb.jit`.
    """
    if not isinstance(module, Module):
        raise DTypeError(f"compile takes an nn.Module, not a {type(module).__name__}")
    if isinstance(loss, str):
        loss = _named("loss", loss, _LOSSES)()
    if isinstance(loss, type) or not callable(loss):
        raise DTypeError(
            f"the loss must be a name, a loss object or a function of the output and the target, not {loss!r}"
        )
    if isinstance(optimizer, str):
        make, parameters = _named("optimizer", optimizer, _OPTIMIZERS), list(module.parameters())
        chosen = make(parameters, lr=1e-3 if learning_rate is None else learning_rate) if parameters else None
    elif not isinstance(chosen := optimizer, Optimizer):
        raise DTypeError(f"the optimizer must be a name or one from nn.optim, not {optimizer!r}")
    elif learning_rate is not None:
        raise ArgumentError("an optimizer object has its own rate: pass it `lr`, and leave learning_rate out")
    _check_schedule(scheduler, schedule_every, chosen)
    model = Model(module, loss, chosen)
    model._named_optimizer = chosen if isinstance(optimizer, str) else None
    model.scheduler, model._schedule_every = scheduler, schedule_every
    model._measures, model._jit = as_measures(metrics, loss), bool(jit)
    model._half = None if mixed_precision is None else require_half(mixed_precision)
    model.scaler = GradScaler() if model._half is F16 else None
    model._clip_grad_norm = None if clip_grad_norm is None else in_range("clip_grad_norm", clip_grad_norm)
    model._accumulate = as_count("accumulate", accumulate)
    return model


def _check_schedule(scheduler: object, every: str, optimizer: Optimizer | None) -> None:
    if every not in ("epoch", "step"):
        raise ArgumentError(f'schedule_every must be "epoch" or "step", not {every!r}')
    if not isinstance(scheduler, LRScheduler | ReduceLROnPlateau | None):
        raise DTypeError(f"the scheduler must be one from nn.optim.lr_scheduler, not {scheduler!r}")
    if scheduler is not None and scheduler.optimizer is not optimizer:
        raise ArgumentError("the scheduler belongs to another optimizer. Pass that one as `optimizer`.")
    if isinstance(scheduler, ReduceLROnPlateau) and (every, scheduler.mode) != ("epoch", "min"):
        raise ArgumentError('fit gives ReduceLROnPlateau a loss after each epoch, so it needs "epoch" and mode="min"')
