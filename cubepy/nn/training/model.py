"""A module with its loss and its optimizer, which trains, evaluates and predicts on NumPy arrays."""

from __future__ import annotations

import contextlib
import numbers
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import numpy as np

from cubepy.dsl.annotations import DType
from cubepy.dsl.types import F16, HostArray
from cubepy.errors import ArgumentError, BoundsError, DTypeError, ShapeError
from cubepy.nn import optim, records
from cubepy.nn.data import DataLoader, TensorDataset, as_rows
from cubepy.nn.layers.loss import CrossEntropyLoss, NLLLoss
from cubepy.nn.layers.pointwise_loss import BCELoss, BCEWithLogitsLoss, HuberLoss, L1Loss, MSELoss, SmoothL1Loss
from cubepy.nn.module import Module, local_modes
from cubepy.nn.optim import GradScaler, Optimizer
from cubepy.nn.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau
from cubepy.nn.optim.optimizer import in_range
from cubepy.nn.precision import require_half
from cubepy.nn.training.callbacks import Callback
from cubepy.nn.training.history import History
from cubepy.nn.training.metrics import Metrics, Tally, as_measures, one_tensor
from cubepy.nn.training.run import Run
from cubepy.nn.training.steps import STEPS_BETWEEN_READS, Batch, measured, replayed
from cubepy.runtime.device import Device
from cubepy.tensors import Tensor
from cubepy.tensors.autodiff import no_grad
from cubepy.tensors.creation import tensor

Loss = Callable[[Tensor, Tensor], Tensor]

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
_FEWEST_REPLAYS = 4  # that make up for planning
_OF_CLASSES, _BINARY = (CrossEntropyLoss, NLLLoss), (BCELoss, BCEWithLogitsLoss)
_POINTWISE = (*_BINARY, MSELoss, L1Loss, HuberLoss, SmoothL1Loss)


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
    model.scheduler, model._schedule_every = scheduler, schedule_every
    model._measures, model._jit = as_measures(metrics, loss), bool(jit)
    model._half = None if mixed_precision is None else require_half(mixed_precision)
    model.scaler = GradScaler() if model._half is F16 else None
    model._clip_grad_norm = None if clip_grad_norm is None else in_range("clip_grad_norm", clip_grad_norm)
    model._accumulate = _count("accumulate", accumulate, 1)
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


def _count(name: str, value: int, lowest: int) -> int:
    if not isinstance(value, numbers.Integral) or value < lowest:
        raise ArgumentError(f"{name} must be an integer from {lowest} up, not {value!r}")
    return int(value)


def _are_arrays(items: Any) -> bool:
    return isinstance(items, tuple | list) and bool(items) and all(isinstance(x, np.ndarray | Tensor) for x in items)


def _inputs(x: Any) -> list[HostArray]:
    """A tuple of arrays holds one for each of the module's inputs."""
    inputs = [as_rows("x", each) for each in (x if isinstance(x, tuple) and _are_arrays(x) else [x])]
    if len(set(lengths := [len(each) for each in inputs])) > 1:
        raise ShapeError(f"the arrays of x must have equal numbers of rows, not {lengths}")
    return inputs


class Model:
    """What `nn.compile` returns. It works on the device where the module's parameters are."""

    def __init__(self, module: Module, loss: Loss, optimizer: Optimizer | None) -> None:
        self.module, self.loss, self.optimizer = module, loss, optimizer
        self.scheduler: LRScheduler | ReduceLROnPlateau | None = None
        self.scaler: GradScaler | None = None
        self.history = History()
        self._measures = as_measures((), loss)
        self._half: DType = None
        self._clip_grad_norm: float | None = None
        self._schedule_every, self._accumulate, self._jit = "epoch", 1, True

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
        checkpoint: records.PathName | None = None,
        checkpoint_every: int | None = None,
    ) -> History:
        """Train on rows `x` with targets `y`, on a dataset, or on a loader. Returns each epoch's figures.

        Without a loader, batches have 32 rows and are shuffled unless these say otherwise. The file `checkpoint`
        is written after each epoch and every `checkpoint_every` steps; if it exists, training goes on from it.
        """
        epochs = _count("epochs", epochs, 0)
        if checkpoint_every is not None and _count("checkpoint_every", checkpoint_every, 1) and checkpoint is None:
            raise ArgumentError("checkpoint_every needs a file to write: pass checkpoint=path")
        if not isinstance(callbacks, list | tuple) or not all(isinstance(item, Callback) for item in callbacks):
            raise DTypeError(f"callbacks takes a list of nn.Callback objects, not {callbacks!r}")
        if self.optimizer is None:
            raise ArgumentError("the module has no parameters")
        loader, validate = self._loader(x, y, batch_size, shuffle, is_training=True), None
        if validation_data is not None:
            is_pair = (isinstance(validation_data, tuple) or _are_arrays(validation_data)) and len(validation_data) == 2
            val_x, val_y = validation_data if is_pair else (validation_data, None)
            try:
                size = None if isinstance(val_x, DataLoader) else loader.batch_size
                validate = self._evaluator(self._loader(val_x, val_y, size, None, is_training=False))
            except (ArgumentError, BoundsError, DTypeError) as error:
                raise type(error)(f"in validation_data, {error}") from None
        run = Run(self, self.optimizer, loader, validate, callbacks, checkpoint, checkpoint_every)
        self.history = run.history
        with self._mode(training=True):
            run._train(epochs, verbose)
        return run.history

    def evaluate(self, x: Any, y: Any = None, batch_size: int | None = None) -> dict[str, float]:
        """The mean loss and metrics, in eval mode. It takes data as `fit` does, by default in batches of 256."""
        return self._evaluator(self._loader(x, y, batch_size, None, is_training=False))()

    def _evaluator(self, loader: DataLoader) -> Callable[[], dict[str, float]]:
        tally, place = Tally(["loss", *self._measures], self._device()), self._placer()

        def measure(batch: Batch) -> None:
            measured(self, batch, tally)

        step = replayed(measure, self._jit)

        def evaluate() -> dict[str, float]:
            tally.drained[:] = 0
            with self._mode(training=False), no_grad():
                for count, batch in enumerate(loader, 1):
                    step(place(batch))
                    if not count % STEPS_BETWEEN_READS:
                        tally.drain()
            tally.drain()
            return tally.means()

        return evaluate

    def _loader(self, x: Any, y: Any, batch_size: int | None, shuffle: bool | None, is_training: bool) -> DataLoader:
        if isinstance(x, DataLoader):
            if y is not None or batch_size is not None or shuffle is not None:
                raise ArgumentError("a DataLoader has its own targets, batch_size and shuffle: leave them out")
            if not len(x):
                raise ArgumentError(f"the loader gives no batches, from {len(x.dataset)} examples")
            return x
        if y is not None:
            inputs, y = _inputs(x), as_rows("y", y)
            if len(x := inputs[0]) != len(y):
                raise ShapeError(f"x has {len(x)} rows, but y has {len(y)}")
        elif isinstance(x, np.ndarray | Tensor):
            raise ArgumentError("y is missing. Only a dataset or a DataLoader comes with its own targets.")
        size = (32 if is_training else 256) if batch_size is None else _count("batch_size", batch_size, 1)
        is_in_memory = y is not None or isinstance(x, TensorDataset)
        loader = DataLoader(x, size, is_training if shuffle is None else shuffle, num_workers=0 if is_in_memory else 1)
        if not len(loader):
            raise ArgumentError(f"there is nothing to {'train' if is_training else 'evaluate'} on: x has no rows")
        if y is not None:
            loader.dataset = TensorDataset(*inputs, self._checked_targets(inputs, y))
        return loader

    def _checked_targets(self, inputs: list[HostArray], y: HostArray) -> HostArray:
        """Targets in the shape that the loss needs, with bad labels found before any weight changes."""
        if not isinstance(self.loss, _OF_CLASSES + _POINTWISE):
            return y
        with self._mode(training=False), no_grad():
            # Nothing is computed for a shape.
            shape = one_tensor("the module", self.module(*map(self._mover(), (x[:1] for x in inputs)))).shape[1:]
        if isinstance(self.loss, CrossEntropyLoss) and shape[:1] == (1,):
            raise ShapeError(
                "the module has one output, for which cross_entropy is always 0 and nothing is learnt. "
                "Give it one output for each class, or use another loss."
            )
        are_labels = isinstance(self.loss, _OF_CLASSES) and shape and not (y.shape[1:] == shape and y.dtype.kind == "f")
        wanted = shape[1:] if are_labels else shape
        if (y.shape[1:], wanted) in (((1,), ()), ((), (1,))):  # one number per row, with or without its axis
            y = y.reshape(len(y), *wanted)
        if are_labels and isinstance(self.loss, _OF_CLASSES) and y.shape[1:] == wanted and y.dtype.kind in "biuf":
            is_class = (y >= 0) & (y < shape[0]) & (y == np.floor(y))
            if (bad := np.argwhere(~is_class & (y != self.loss.ignore_index))).size:
                label = y[tuple(bad[0])]
                raise BoundsError(
                    f"row {bad[0][0]} of y has label {label}, but the model's classes are 0 to {shape[0] - 1}"
                )
            return y.astype(np.int32)
        if isinstance(self.loss, _BINARY) and y.dtype.kind in "iuf" and (bad := np.argwhere((y < 0) | (y > 1))).size:
            raise BoundsError(f"row {bad[0][0]} of y has label {y[tuple(bad[0])]}, but a binary loss takes 0 to 1")
        return y

    def predict(self, x: Any, batch_size: int = 256) -> HostArray:
        """The module's outputs for rows `x`, in eval mode."""
        inputs, batch_size, load = _inputs(x), _count("batch_size", batch_size, 1), self._mover()

        def forward(batch: Batch) -> Tensor:
            return one_tensor("the module", self.module(*batch))

        # A plan lasts for this call alone, so that the next one sees any change to the module's Python.
        rows = len(inputs[0])
        whole = replayed(forward, self._jit and rows >= _FEWEST_REPLAYS * batch_size)
        with self._mode(training=False), no_grad():
            batches = ([load(x[at : at + batch_size]) for x in inputs] for at in range(0, max(1, rows), batch_size))
            outputs = [(whole if len(batch[0]) == batch_size else forward)(batch).numpy() for batch in batches]
        if not outputs[0].ndim:
            raise ShapeError("the module must return one row per example, not shape ()")
        return np.concatenate(outputs)

    def save(self, path: records.PathName, *, dtype: DType = None) -> None:
        """Write the module's weights as a safetensors file."""
        self.module.save(path, dtype=dtype)

    def load(self, path: records.PathName, *, strict: bool = True, rename: records.Renaming = None) -> Self:
        self.module.load(path, strict=strict, rename=rename)
        return self

    def _device(self) -> Device | None:
        return next((parameter.device for parameter in self.module.parameters()), None)

    def _mover(self) -> Callable[[Any], Tensor]:
        """Puts an array beside the parameters, with floats in their dtype."""
        dtype = next((parameter.dtype for parameter in self.module.parameters() if parameter.dtype.is_float), None)
        device = self._device()

        def move(data: Any) -> Tensor:
            array = data if isinstance(data, Tensor) else as_rows("each field of a batch", data)
            is_float = array.dtype.is_float if isinstance(array, Tensor) else array.dtype.kind == "f"
            return tensor(array, dtype if is_float else None, device=device)

        return move

    def _placer(self) -> Callable[[Any], Batch]:
        move = self._mover()

        def place(batch: Any) -> Batch:
            if not isinstance(batch, tuple | list) or len(batch) < 2:
                raise DTypeError("each example must be a tuple of the module's inputs and then the target")
            return [move(field) for field in batch]

        return place

    @contextlib.contextmanager
    def _mode(self, training: bool) -> Iterator[None]:
        with local_modes():
            self.module.train(training)
            yield
