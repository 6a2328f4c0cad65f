"""What `nn.compile` was given, which is all that a step and a run need of a `Model`."""

from __future__ import annotations

from collections.abc import Callable

from cubepy.dsl.types import ScalarType
from cubepy.nn.module import Module
from cubepy.nn.optim import GradScaler, Optimizer
from cubepy.nn.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau
from cubepy.nn.training.history import History
from cubepy.nn.training.metrics import Measure
from cubepy.tensors import Tensor

Loss = Callable[[Tensor, Tensor], Tensor]


class Settings:
    _guarded = ("_measures", "optimizer", "scaler")

    def __init__(self, module: Module, loss: Loss, optimizer: Optimizer | None) -> None:
        self.module, self.loss, self.optimizer = module, loss, optimizer
        self.scheduler: LRScheduler | ReduceLROnPlateau | None = None
        self.scaler: GradScaler | None = None
        self.history = History()
        self._measures: dict[str, Measure] = {}
        self._named_optimizer: Optimizer | None = None
        self._half: ScalarType | None = None
        self._clip_grad_norm: float | None = None
        self._schedule_every, self._accumulate, self._jit = "epoch", 1, True
