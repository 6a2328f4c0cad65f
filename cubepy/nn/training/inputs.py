"""From the data that `fit`, `evaluate` and `predict` are given to checked batches on the module's device."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from cubepy.dsl.foreign import HOST_ARRAYS
from cubepy.dsl.types import HostArray, ScalarType
from cubepy.errors import ArgumentError, BoundsError, DTypeError, ShapeError
from cubepy.nn.arguments import as_count
from cubepy.nn.conversion import beside, fitted, input_name
from cubepy.nn.data import DataLoader, TensorDataset, as_rows
from cubepy.nn.layers.loss import CrossEntropyLoss
from cubepy.nn.layers.pointwise_loss import BCELoss, BCEWithLogitsLoss
from cubepy.nn.module import Module, local_modes
from cubepy.nn.training.metrics import CLASSIFICATION_LOSSES, REGRESSION_LOSSES, one_tensor
from cubepy.nn.training.steps import Batch
from cubepy.runtime.device import Device
from cubepy.tensors import Tensor
from cubepy.tensors.autodiff.backward import no_grad

_ARRAYS = (Tensor, *HOST_ARRAYS)
_BINARY_LOSSES = (BCELoss, BCEWithLogitsLoss)


def are_arrays(items: Any) -> bool:
    return isinstance(items, tuple | list) and bool(items) and all(isinstance(x, _ARRAYS) for x in items)


def as_inputs(x: Any) -> list[HostArray]:
    """A tuple of arrays holds one for each of the module's inputs."""
    is_dataset = hasattr(x, "__len__") and hasattr(x, "__getitem__") and not hasattr(x, "__array__")
    if is_dataset and not isinstance(x, Sequence | Mapping) and len(x) and isinstance(x[0], tuple):
        raise DTypeError(
            f"x is a {type(x).__name__}, whose examples' fields would be taken for one input. Pass arrays."
        )
    inputs = [as_rows("x", each) for each in (x if isinstance(x, tuple) and are_arrays(x) else [x])]
    if len(set(lengths := [len(each) for each in inputs])) > 1:
        raise ShapeError(f"the arrays of x must have equal numbers of rows, not {lengths}")
    return inputs


def as_loader(
    module: Module, loss: object, x: Any, y: Any, batch_size: int | None, shuffle: bool | None, is_training: bool
) -> DataLoader:
    if isinstance(x, DataLoader):
        if y is not None or batch_size is not None or shuffle is not None:
            raise ArgumentError("a DataLoader has its own targets, batch_size and shuffle: leave them out")
        if not len(x):
            raise ArgumentError(f"the loader gives no batches, from {len(x.dataset)} examples")
        return x
    if y is not None:
        inputs, y = as_inputs(x), as_rows("y", y)
        if len(x := inputs[0]) != len(y):
            raise ShapeError(f"x has {len(x)} rows, but y has {len(y)}")
    elif isinstance(x, _ARRAYS):
        raise ArgumentError("y is missing. Only a dataset or a DataLoader comes with its own targets.")
    size = (32 if is_training else 256) if batch_size is None else as_count("batch_size", batch_size)
    is_in_memory = y is not None or isinstance(x, TensorDataset)
    loader = DataLoader(x, size, is_training if shuffle is None else shuffle, num_workers=0 if is_in_memory else 1)
    if not len(loader):
        raise ArgumentError(f"there is nothing to {'train' if is_training else 'evaluate'} on: x has no rows")
    if y is not None:
        loader.dataset = TensorDataset(*inputs, _checked_targets(module, loss, inputs, y))
    return loader


def _checked_targets(module: Module, loss: object, inputs: list[HostArray], y: HostArray) -> HostArray:
    """Targets in the shape that the loss needs, with bad labels found before any weight changes."""
    if not isinstance(loss, CLASSIFICATION_LOSSES + REGRESSION_LOSSES + _BINARY_LOSSES):
        return y
    with local_modes(), no_grad():
        module.eval()
        # Nothing is computed for a shape.
        shape = one_tensor("the module", module(*input_uploader(module)([x[:1] for x in inputs]))).shape[1:]
    if isinstance(loss, CrossEntropyLoss) and shape[:1] == (1,):
        raise ShapeError(
            "the module has one output, for which cross_entropy is always 0 and nothing is learnt. "
            "Give it one output for each class, or use another loss."
        )
    are_probabilities = y.shape[1:] == shape and y.dtype.kind == "f"
    are_labels = isinstance(loss, CLASSIFICATION_LOSSES) and shape and not are_probabilities
    wanted = shape[1:] if are_labels else shape
    if (y.shape[1:], wanted) in (((1,), ()), ((), (1,))):  # one number per row, with or without its axis
        y = y.reshape(len(y), *wanted)
    if are_labels and isinstance(loss, CLASSIFICATION_LOSSES) and y.shape[1:] == wanted and y.dtype.kind in "biuf":
        is_class = (y >= 0) & (y < shape[0]) & (y == np.floor(y))
        if (bad := np.argwhere(~is_class & (y != loss.ignore_index))).size:
            label = y[tuple(bad[0])]
            raise BoundsError(
                f"row {bad[0][0]} of y has label {label}, but the model's classes are 0 to {shape[0] - 1}"
            )
        return y.astype(np.int32)
    if isinstance(loss, _BINARY_LOSSES) and y.dtype.kind in "iuf" and (bad := np.argwhere((y < 0) | (y > 1))).size:
        raise BoundsError(f"row {bad[0][0]} of y has label {y[tuple(bad[0])]}, but a binary loss takes 0 to 1")
    return y


def device_of(module: Module) -> Device | None:
    return next((parameter.device for parameter in module.parameters()), None)


def _as_field(data: Any) -> Tensor | HostArray:
    return data if isinstance(data, Tensor) else as_rows("each field of a batch", data)


def input_uploader(module: Module, half: ScalarType | None = None) -> Callable[[Sequence[Any]], list[Tensor]]:
    """Puts the module's inputs beside its parameters. Floats must fit in `half`, to which the device rounds them."""
    convert, half = module._input_converter(), None if module._rounds_inputs else half

    def upload(position: int, data: Any) -> Tensor:
        field = _as_field(data)
        if half and isinstance(field, np.ndarray) and field.dtype.kind == "f":
            field = fitted(field, half, input_name(position))
        return convert(position, field)

    return lambda inputs: [upload(position, data) for position, data in enumerate(inputs)]


def batch_uploader(module: Module, half: ScalarType | None = None) -> Callable[[Any], Batch]:
    upload_inputs, convert = input_uploader(module, half), beside(list(module.parameters()))

    def upload(batch: Any) -> Batch:
        if not isinstance(batch, tuple | list) or len(batch) < 2:
            raise DTypeError("each example must be a tuple of the module's inputs and then the target")
        return [*upload_inputs(batch[:-1]), convert("y", _as_field(batch[-1]))]

    return upload
