"""One call of `fit`: its loop, its checkpoints, and how it ends."""

from __future__ import annotations

import contextlib
import itertools
import math
import os
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from cubepy.backends.interrupts import HeldInterrupt
from cubepy.dsl.mathematics import isnan
from cubepy.errors import DivergenceError, RecordError
from cubepy.nn.checkpoints import load_checkpoint, save_checkpoint
from cubepy.nn.data import DataLoader
from cubepy.nn.files import PathName, remove_drafts
from cubepy.nn.optim import Optimizer
from cubepy.nn.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau
from cubepy.nn.replaying import Replayed
from cubepy.nn.training.history import History
from cubepy.nn.training.inputs import batch_uploader, device_of
from cubepy.nn.training.metrics import RunningSums
from cubepy.nn.training.progress import described, epoch_bar
from cubepy.nn.training.settings import Settings
from cubepy.nn.training.steps import STEPS_BETWEEN_READS, TrainingStep
from cubepy.tensors.ops import reductions
from cubepy.tensors.ops.joining import stack

_BAD_GRADIENT = (
    "Unless it started so, a gradient overflowed or did not exist, as with sqrt at 0. "
    "Add an epsilon there, or try a lower learning rate or clip_grad_norm"
)


class TrainingRun:
    """What callbacks get. `model` is the `nn.Model`, and `epoch` and `step` count the finished epochs and updates."""

    def __init__(
        self,
        model: Settings,
        optimizer: Optimizer,
        loader: DataLoader,
        validate: Callable[[], dict[str, float]] | None,
        callbacks: Sequence[object],
        checkpoint: PathName | None,
        checkpoint_every: int | None,
    ) -> None:
        names = ["loss", *model._measures]
        self.model, self.epoch, self.step = model, 0, 0
        self.history = History({name: [] for name in names})
        self.history.update({f"val_{name}": [] for name in names if validate})
        self.history.update({"lr": []} if model.scheduler else {})
        self._optimizer, self._loader, self._validate, self._callbacks = optimizer, loader, validate, callbacks
        self._checkpoint, self._checkpoint_every, self._is_stopped = checkpoint, checkpoint_every, False
        self._sums = RunningSums(names, device_of(model.module))
        self._upload = batch_uploader(model.module, model._half)
        self._training_step = TrainingStep(model, optimizer, self._sums, device_of(model.module))
        self._update = Replayed(self._training_step, model._jit, "nn.compile")
        self._unchecked: list[range] = []  # the batches of each step since the last look for a NaN

    def stop(self) -> None:
        """End training after this step. An unfinished epoch is still validated and enters the history."""
        self._is_stopped = True

    def _train(self, epochs: int, verbose: bool) -> None:
        if not self._loader._resumes:
            self._loader._position = None  # an earlier run may have left it within a pass
        self._call("on_train_begin")
        if self._checkpoint is not None:
            self._resume(self._checkpoint, verbose)
        with HeldInterrupt(yields_to_second=True) as self._interrupt:
            while self.epoch < epochs and not self._is_stopped:
                started, title = time.monotonic(), f"epoch {self.epoch + 1:>{len(str(epochs))}}/{epochs}"
                quiet = contextlib.nullcontext(lambda done: None)
                with epoch_bar(title, len(self._loader), self._sums.means) if verbose else quiet as advance:
                    self._steps(advance)
                figures = self._close_epoch()
                if verbose:
                    print(f"{title}  {described(figures)}  {time.monotonic() - started:.1f} s", flush=True)
                self._call("on_epoch_end")
                self._save()
                if deliver := self._interrupt.take():
                    deliver()
        self._call("on_train_end")

    def _call(self, event: str) -> None:
        for callback in self._callbacks:
            getattr(callback, event)(self)

    def _steps(self, advance: Callable[[int], None]) -> None:
        model = self.model
        with contextlib.closing(iter(self._loader)) as batches:
            while not self._is_stopped and (some := list(itertools.islice(batches, model._accumulate))):
                self._update([self._upload(batch) for batch in some])
                if self._loader._position is None:  # a short last step ran into the end, but the epoch is still open
                    self._loader._position = len(self._loader)
                done = self._loader._position
                self.step += 1
                self._unchecked.append(range(done - len(some), done))
                if isinstance(model.scheduler, LRScheduler) and model._schedule_every == "step":
                    model.scheduler.step()
                if len(self._unchecked) == STEPS_BETWEEN_READS:
                    self._check()
                self._call("on_step_end")
                advance(done)
                deliver = self._interrupt.take()
                if deliver or (self._checkpoint_every and not self.step % self._checkpoint_every):
                    self._save()
                if deliver:
                    deliver()
        self._check()
        self._check_weights()
        self._loader._position = None

    def _close_epoch(self) -> dict[str, float]:
        figures, scheduler = self._sums.means(), self.model.scheduler
        self._sums.on_host[:] = 0
        if self._validate:
            figures |= {f"val_{name}": value for name, value in self._validate().items()}
        if scheduler:
            figures["lr"] = self._optimizer.lr
        for name, value in figures.items():
            self.history.setdefault(name, []).append(value)
        if isinstance(scheduler, ReduceLROnPlateau):
            scheduler.step(figures.get("val_loss", figures["loss"]))
        elif scheduler and self.model._schedule_every == "epoch":
            scheduler.step()
        self.epoch += 1
        return figures

    def _check(self) -> None:
        self._sums.drain()
        steps, self._unchecked = self._unchecked, []
        if (good := int(self._training_step.finite_steps)) < len(steps):
            what = "NaN" if math.isnan(self._sums.on_host[0]) else "infinite"
            raise DivergenceError(
                f"the loss became {what} in epoch {self.epoch + 1}, at batch {steps[good][0] + 1} of "
                f"{len(self._loader)}: {self._cause(steps[good])}. The model has the weights from before that batch."
            )
        self._training_step.finite_steps *= 0

    def _check_weights(self) -> None:
        """A NaN gradient of a finite loss would otherwise show only in the next step's loss."""
        trained = {name: p for name, p in self.model.module.named_parameters() if p.requires_grad}
        flags = stack([reductions.any(isnan(p.detach())) for p in trained.values()]).tolist() if trained else []
        if any(flags):
            raise DivergenceError(
                f"`{list(trained)[flags.index(True)]}` is NaN after step {self.step}. {_BAD_GRADIENT}."
            )

    def _cause(self, batches: range) -> str:
        size = self._loader.batch_size
        rows = self._loader._order()[batches.start * size : batches.stop * size]
        for start in range(0, len(rows), size):
            fields = self._upload(self._loader._batch(rows[start : start + size]))
            for k, field in enumerate(fields):
                if (bad := np.argwhere(~np.isfinite(values := field.numpy()))).size:
                    name, row = "y" if k == len(fields) - 1 else "x", rows[min(start + bad[0][0], len(rows) - 1)]
                    return f"row {row} of {name} holds {values[tuple(bad[0])]} as {field.dtype}"
        for name, parameter in self.model.module.named_parameters():
            if not np.isfinite(parameter.numpy()).all():
                return f"`{name}` is not finite. {_BAD_GRADIENT}"
        precision = f" in {self.model._half}" if self.model._half else ""
        return (
            f"the batch and the weights are finite, so a value overflowed{precision}, "
            "or the model or the loss took a log, root or quotient that does not exist. "
            f"Try a learning rate below {self._optimizer.lr:g}, clip_grad_norm, or smaller inputs"
        )

    def _parts(self) -> dict[str, Any]:
        model = self.model
        parts: dict[str, Any] = {"model": model.module, "optimizer": self._optimizer, "scheduler": model.scheduler}
        parts |= {"scaler": model.scaler, **{f"callback_{k}": item for k, item in enumerate(self._callbacks)}}
        parts |= {"loader": self._loader, "run": _RunState(self)}
        return {name: part for name, part in parts.items() if part is not None}

    def _save(self) -> None:
        if self._checkpoint is not None:
            self._check()  # a good checkpoint must not give way to one after a NaN
            self._check_weights()
            save_checkpoint(self._checkpoint, **self._parts())

    def _resume(self, path: PathName, verbose: bool) -> None:
        remove_drafts(path)
        if not os.path.exists(path):
            self._save()  # so that a path that cannot be written fails now, and not after an epoch
            return
        load_checkpoint(path, **self._parts())
        if verbose:
            print(f"resuming from {os.fspath(path)}, after {self.epoch} epochs and {self.step} steps", flush=True)


class _RunState:
    """A run's own part of a checkpoint."""

    def __init__(self, run: TrainingRun) -> None:
        self._run = run

    def state_dict(self) -> dict[str, Any]:
        run = self._run
        counts = {"epoch": run.epoch, "step": run.step, "is_stopped": run._is_stopped}
        return {**counts, "history": dict(run.history), "sums": run._sums.on_host.tolist()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        run = self._run
        if not run.history.keys() <= state["history"].keys() or len(state["sums"]) != len(run._sums.on_host):
            raise RecordError(f"it measured {list(state['history'])}, and this one measures {list(run.history)}")
        run.epoch, run.step, run._is_stopped = state["epoch"], state["step"], state["is_stopped"]
        run.history.update(state["history"])
        run._sums.on_host[:] = state["sums"]
