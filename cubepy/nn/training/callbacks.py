"""Code that runs between the steps and epochs of `fit`."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from cubepy.errors import ArgumentError
from cubepy.nn.arguments import in_range
from cubepy.nn.training.run import TrainingRun
from cubepy.tensors.ops.checks import as_integer


class Callback:
    """Override any of these. Each gets the run, with its `model`, `history`, `epoch`, `step` and `stop()`."""

    def on_train_begin(self, run: TrainingRun) -> None:
        """Before a checkpoint is loaded."""

    def on_step_end(self, run: TrainingRun) -> None:
        """After each update of the weights."""

    def on_epoch_end(self, run: TrainingRun) -> None:
        """After validation, when the history has the epoch's figures."""

    def on_train_end(self, run: TrainingRun) -> None:
        """After the last epoch, or `run.stop()`. Not after an error or Ctrl-C."""

    def state_dict(self) -> dict[str, Any]:
        """What a checkpoint keeps of this callback."""
        return {}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Take back what `state_dict` gave."""


class EarlyStopping(Callback):
    """Stops when `monitor` has not improved by more than `min_delta` for `patience` epochs.

    Unless `mode` is "min" or "max", a loss should fall and an accuracy rise.
    """

    def __init__(
        self,
        monitor: str = "val_loss",
        *,
        patience: int = 3,
        min_delta: float = 0.0,
        mode: str | None = None,
        restore_best_weights: bool = True,
    ) -> None:
        mode = mode or {"loss": "min", "accuracy": "max"}.get(str(monitor).removeprefix("val_"))
        if mode not in ("min", "max"):
            raise ArgumentError(f'to watch {monitor!r}, EarlyStopping needs mode="min" or mode="max", not {mode!r}')
        self.monitor, self.mode, self.restore_best_weights = monitor, mode, restore_best_weights
        self.patience, self.min_delta = as_integer("patience", patience, 0), in_range("min_delta", min_delta)
        self._state: dict[str, Any] = {}

    def on_train_begin(self, run: TrainingRun) -> None:
        if self.monitor not in run.history:
            hint = " Give fit some validation_data." * (self.monitor.removeprefix("val_") in run.history)
            raise ArgumentError(f"EarlyStopping watches {self.monitor!r}, but there is only {list(run.history)}.{hint}")
        self._state = {"lowest": math.inf, "waited": 0, "weights": None}

    def on_epoch_end(self, run: TrainingRun) -> None:
        badness = run.history[self.monitor][-1] * (1 if self.mode == "min" else -1)
        if badness < self._state["lowest"] - self.min_delta:
            weights = run.model.module.state_dict() if self.restore_best_weights else None
            self._state = {"lowest": badness, "waited": 0, "weights": weights}
        else:
            self._state["waited"] += 1
            if self._state["waited"] >= self.patience:
                run.stop()

    def on_train_end(self, run: TrainingRun) -> None:
        if self._state["weights"] is not None:
            run.model.module.load_state_dict(self._state["weights"])

    def state_dict(self) -> dict[str, Any]:
        return dict(self._state)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self._state = {name: state_dict[name] for name in ("lowest", "waited", "weights")}
