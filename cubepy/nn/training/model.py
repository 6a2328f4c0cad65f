"""A module with its loss and its optimizer, which trains, evaluates and predicts on NumPy arrays."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import numpy as np

from cubepy.dsl.annotations import DType
from cubepy.dsl.types import HostArray
from cubepy.errors import ArgumentError, BoundsError, DTypeError, ShapeError
from cubepy.nn import records
from cubepy.nn.arguments import as_count
from cubepy.nn.data import DataLoader
from cubepy.nn.files import PathName
from cubepy.nn.module import local_modes
from cubepy.nn.replaying import Replayed
from cubepy.nn.training.callbacks import Callback
from cubepy.nn.training.history import History
from cubepy.nn.training.inputs import are_arrays, as_inputs, as_loader, batch_uploader, device_of, input_uploader
from cubepy.nn.training.metrics import RunningSums, one_tensor
from cubepy.nn.training.run import TrainingRun
from cubepy.nn.training.settings import Settings
from cubepy.nn.training.steps import STEPS_BETWEEN_READS, Batch, batch_loss
from cubepy.runtime.faults.taints import own_faults
from cubepy.tensors import Tensor
from cubepy.tensors.autodiff.backward import no_grad

_MIN_REPLAYS = 4  # that make up for planning


class Model(Settings):
    """What `nn.compile` returns. It works on the device where the module's parameters are."""

    def fit(
        self,
        x: Any,
        y: Any = None,
        epochs: int = 1,
        batch_size: int | None = None,
        *,
        shuffle: bool | None = None,
        verbose: bool = True,
        validation_data: Any = None,
        callbacks: Sequence[Callback] = (),
        checkpoint: PathName | None = None,
        checkpoint_every: int | None = None,
    ) -> History:
        """Train on rows `x` with targets `y`, on a dataset, or on a loader. Returns each epoch's figures.

        Without a loader, batches have 32 rows and are shuffled unless these say otherwise. The file `checkpoint`
        is written after each epoch and every `checkpoint_every` steps; if it exists, training goes on from it.
        """
        epochs = as_count("epochs", epochs, 0)
        if checkpoint_every is not None and as_count("checkpoint_every", checkpoint_every) and checkpoint is None:
            raise ArgumentError("checkpoint_every needs a file to write: pass checkpoint=path")
        if not isinstance(callbacks, list | tuple) or not all(isinstance(item, Callback) for item in callbacks):
            raise DTypeError(f"callbacks takes a list of nn.Callback objects, not {callbacks!r}")
        if self.optimizer is None:
            raise ArgumentError("the module has no parameters")
        loader, validate = as_loader(self.module, self.loss, x, y, batch_size, shuffle, is_training=True), None
        if validation_data is not None:
            is_pair = (isinstance(validation_data, tuple) or are_arrays(validation_data)) and len(validation_data) == 2
            val_x, val_y = validation_data if is_pair else (validation_data, None)
            try:
                size = None if isinstance(val_x, DataLoader) else loader.batch_size
                validate = self._evaluator(
                    as_loader(self.module, self.loss, val_x, val_y, size, None, is_training=False)
                )
            except (ArgumentError, BoundsError, DTypeError) as error:
                raise type(error)(f"in validation_data, {error}") from None
        if self._named_optimizer is self.optimizer:  # it stands for all parameters, such as those of a new head
            known = {id(parameter) for parameter, _ in self.optimizer._members}
            if added := [parameter for parameter in self.module.parameters() if id(parameter) not in known]:
                self.optimizer.add_param_group({"params": added, "lr": self.optimizer.lr})
        run = TrainingRun(self, self.optimizer, loader, validate, callbacks, checkpoint, checkpoint_every)
        self.history = run.history
        with self._mode(training=True):
            run._train(epochs, verbose)
        return run.history

    def evaluate(self, x: Any, y: Any = None, batch_size: int | None = None) -> dict[str, float]:
        """The mean loss and metrics, in eval mode. It takes data as `fit` does, by default in batches of 256."""
        return self._evaluator(as_loader(self.module, self.loss, x, y, batch_size, None, is_training=False))()

    def _evaluator(self, loader: DataLoader) -> Callable[[], dict[str, float]]:
        sums, upload = RunningSums(["loss", *self._measures], device_of(self.module)), batch_uploader(self.module)

        def measure(batch: Batch) -> None:
            batch_loss(self, batch, sums)

        step = Replayed(measure, self._jit, "nn.compile")

        def evaluate() -> dict[str, float]:
            sums.on_host[:] = 0
            with self._mode(training=False), no_grad():
                for count, batch in enumerate(loader, 1):
                    step(upload(batch))
                    if not count % STEPS_BETWEEN_READS:
                        sums.drain()
            sums.drain()
            return sums.means()

        return evaluate

    def predict(self, x: Any, batch_size: int = 256) -> HostArray:
        """The module's outputs for rows `x`, in eval mode."""
        inputs, batch_size, load = as_inputs(x), as_count("batch_size", batch_size), input_uploader(self.module)

        module, rows = self.module, len(inputs[0])

        def forward(batch: Batch) -> Tensor:
            return one_tensor("the module", module(*batch))

        whole = Replayed(forward, self._jit and rows >= _MIN_REPLAYS * batch_size, "nn.compile")
        with self._mode(training=False), no_grad(), own_faults():
            batches = (load([x[at : at + batch_size] for x in inputs]) for at in range(0, max(1, rows), batch_size))
            outputs = [(whole if len(batch[0]) == batch_size else forward)(batch).numpy() for batch in batches]
        if not outputs[0].ndim:
            raise ShapeError("the module must return one row per example, not shape ()")
        return np.concatenate(outputs)

    def save(self, path: PathName, *, dtype: DType = None) -> None:
        """Write the module's weights as a safetensors file."""
        self.module.save(path, dtype=dtype)

    def load(self, path: PathName, *, strict: bool = True, rename: records.Renaming = None) -> Self:
        """Read the module's weights, as `Module.load` does."""
        self.module.load(path, strict=strict, rename=rename)
        return self

    @contextlib.contextmanager
    def _mode(self, training: bool) -> Iterator[None]:
        with local_modes():
            self.module.train(training)
            yield
