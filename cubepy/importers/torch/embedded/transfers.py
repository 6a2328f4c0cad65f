"""PyTorch's tensors to the device and back."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from cubepy.dsl.types import I32, ScalarType
from cubepy.errors import DTypeError, UnsupportedTorchError
from cubepy.importers.torch import inputs
from cubepy.importers.torch.dtypes import DTYPES, TORCH_DTYPES, Place
from cubepy.tensors import Tensor

_AS_THEY_ARE = frozenset((torch.float32, torch.float16, torch.bool, torch.int32, torch.uint8, torch.int8))


def require_plain(x: Any) -> None:
    if x.device.type != "cpu":
        raise DTypeError(f"cubepy takes PyTorch's CPU tensors, and one is on {x.device}. Move it with .cpu().")
    if x.dtype not in DTYPES or x.layout is not torch.strided:
        raise UnsupportedTorchError(f"a tensor holds {x.dtype} in {x.layout}, which cubepy lacks")


def uploaded(x: Any, place: Place) -> Tensor:
    return inputs.accepted(x, DTYPES[x.dtype], "tensor", place)


def argument(x: Any, place: Place) -> Any:
    """For `cb.jit`, which takes an array sooner than a tensor. `.numpy()` would keep the caller from resizing it."""
    if (x.dtype in _AS_THEY_ARE or x.dtype is torch.int64) and not x.is_neg():
        array = np.from_dlpack(x.detach() if x.requires_grad else x)
        if x.dtype is not torch.int64:
            return array
        if (narrow := array.astype(np.int32)).astype(np.int64).tobytes() == array.tobytes():  # quicker than min and max
            return narrow
    return uploaded(x.detach().clone(), place)


def returned_dtype(dtype: ScalarType) -> Any:
    """Of a `cb.to_torch` layer's tensors. PyTorch's indices and counts are int64, where cubepy's are i32."""
    return torch.int64 if dtype is I32 else TORCH_DTYPES[dtype]


def downloaded(x: Tensor, dtype: Any) -> Any:
    result = torch.from_numpy(np.asarray(x.numpy()))
    return result if result.dtype is dtype else result.to(dtype)
