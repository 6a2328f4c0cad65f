"""PyTorch's tensors as NumPy arrays. cubepy never imports PyTorch: whoever has such a tensor has done so."""

from __future__ import annotations

import abc
import sys
from typing import Any

import numpy as np

from cubepy.dsl.types import HostArray
from cubepy.errors import DTypeError


class TorchTensor(abc.ABC):  # noqa: B024 - it is only for `isinstance`
    """Matches `torch.Tensor` and its subclasses."""

    @classmethod
    def __subclasshook__(cls, other: type) -> bool:
        return any((base.__module__, base.__name__) == ("torch", "Tensor") for base in other.__mro__)


HOST_ARRAYS: tuple[Any, ...] = (np.ndarray, TorchTensor)


def is_bf16_array(value: Any) -> bool:
    """Whether it has the dtype that `ml_dtypes` adds to NumPy, as JAX's and safetensors' arrays do."""
    return isinstance(value, np.ndarray) and value.dtype.kind == "V" and value.dtype.name == "bfloat16"


def is_bf16(value: Any) -> bool:
    return isinstance(value, TorchTensor) and str(getattr(value, "dtype", "")) == "torch.bfloat16"


def stored(tensor: Any) -> HostArray:
    """A PyTorch tensor's own memory, with bf16 as its bits."""
    if tensor.device.type != "cpu":
        raise DTypeError(f"cubepy takes PyTorch's CPU tensors, and this one is on {tensor.device}. Pass its .cpu().")
    try:
        plain = tensor.detach().resolve_neg()
        array: HostArray = (plain.view(sys.modules["torch"].uint16) if is_bf16(tensor) else plain).numpy()
    except (TypeError, RuntimeError) as error:
        raise DTypeError(f"this PyTorch tensor of {tensor.dtype} is no plain array of numbers: {error}") from None
    if tensor.is_neg():  # it was copied, so a write would be lost
        array.flags.writeable = False
    return array


def as_numpy(value: Any) -> Any:
    """A PyTorch tensor as a NumPy array, with bf16 as float32, and so those in a list. Anything else stays as it is."""
    if isinstance(value, list | tuple):
        return [as_numpy(item) for item in value] if _starts_with_tensor(value) else value
    if type(value) is np.ndarray or not isinstance(value, TorchTensor):
        return value
    return stored(value.float() if is_bf16(value) else value)  # type: ignore[attr-defined]


def _starts_with_tensor(value: Any) -> bool:
    while isinstance(value, list | tuple) and value:
        value = value[0]
    return isinstance(value, TorchTensor)


def copy_of(array: Any) -> Any:
    return array.copy() if isinstance(array, np.ndarray) else array.detach().clone()


def hides_gradient(tensor: Any) -> bool:
    """Whether PyTorch would go on taking the tensor's gradient from the ops that made it, whatever is written to it."""
    return tensor.grad_fn is not None and bool(sys.modules["torch"].is_grad_enabled())


def mark_written(tensor: Any) -> None:
    """So that PyTorch refuses a backward pass which needs the old values."""
    sys.modules["torch"].autograd.graph.increment_version(tensor)
