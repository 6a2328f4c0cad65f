"""Weights and inputs in a narrower dtype. No finite number becomes infinite, and a mask still hides what it hid."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cubepy.dsl.types import F16, F32, HostArray, ScalarType, convert, largest_float
from cubepy.errors import RangeError
from cubepy.kernels.attention.problem import HALF_MASKED
from cubepy.runtime.arrays import convert_in_range
from cubepy.tensors import Tensor
from cubepy.tensors.ops import overflow
from cubepy.tensors.ops.creation import Where, as_numbers, tensor

# From an input's position or name, and its data, to the tensor that a module takes.
InputConverter = Callable[[int | str, Any], Tensor]


def input_name(key: int | str) -> str:
    return f"the input `{key}`" if isinstance(key, str) else f"input {key}"


def _is_float(data: Tensor | HostArray) -> bool:
    return data.dtype.is_float if isinstance(data, Tensor) else data.dtype.kind == "f"


def _require_whole(values: HostArray, dtype: ScalarType, what: str) -> None:
    if (changed := values[convert(values, dtype) != values]).size:
        raise RangeError(f"{what} holds {changed[0]:g}, which {dtype} cannot hold")


def _may_overflow(data: Tensor | HostArray, dtype: ScalarType) -> bool:
    if not dtype.is_float:
        return False
    if isinstance(data, Tensor):
        return overflow.may_become_infinite(data, dtype)
    if data.dtype == dtype.dtype and data.itemsize == dtype.size:
        return False
    return bool(data.size) and not max(float(data.max()), -float(data.min())) <= largest_float(dtype)


def is_mask(lost: HostArray, others: HostArray, is_lenient: bool) -> bool:
    """Zeros and a huge negative number. If `is_lenient`, as for a buffer, with a bias or a milder number instead."""
    is_huge, has_only_zeros = float(lost.max()) <= overflow.HIGHEST_MASK, np.isin(others, (0, -np.inf)).all()
    if is_lenient:
        return bool(is_huge or (has_only_zeros and others.size and lost.max() < 0))
    return bool(is_huge and has_only_zeros)


def fitted(data: Any, dtype: ScalarType, what: str, is_lenient: bool = False) -> Any:
    """`data` as it is, if `dtype` can hold it. A mask's constant becomes one that it holds, and others raise."""
    data = data if isinstance(data, Tensor) else as_numbers(data, dtype)
    if dtype.is_integer and _is_float(data):
        _require_whole(np.asarray(data), dtype, what)
    if not _may_overflow(data, dtype):
        return data
    values = np.asarray(data)
    is_lost = np.isinf(convert(values, dtype)) & np.isfinite(values)
    if not is_lost.any():
        return data
    if is_mask(values[is_lost], values[~is_lost], is_lenient):
        values = np.where(is_lost, HALF_MASKED if dtype is F16 else -largest_float(dtype), values)
    return convert_in_range(values, dtype, what)


def converted(data: Any, dtype: ScalarType, device: Where, what: str, is_lenient: bool = False) -> Tensor:
    """`fitted`, as a tensor."""
    if dtype.is_float and not isinstance(data, Tensor):
        with contextlib.suppress(RangeError):  # nearly all data fits, and needs no second pass
            return tensor(data, dtype, device=device)
    data = fitted(data, dtype, what, is_lenient)
    if isinstance(data, Tensor) and overflow.may_become_infinite(data, dtype):
        data = data.detach().astype(dtype)  # with no second check on the device
    return tensor(data, dtype, device=device)


def beside(parameters: Sequence[Tensor]) -> InputConverter:
    """Puts arrays and tensors on the device of these, with floats in their dtype."""
    dtype = next((each.dtype for each in parameters if each.dtype.is_float), None)
    device = parameters[0].device if parameters else None

    def place(key: int | str, data: Any) -> Tensor:
        is_double = isinstance(data, np.ndarray) and data.itemsize > F32.size
        if _is_float(data) and (dtype or is_double):
            return converted(data, dtype or F32, device, input_name(key))
        return tensor(data, device=device)

    return place
