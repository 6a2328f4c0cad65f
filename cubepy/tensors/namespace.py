"""What `x.__array_namespace__()` gives to SciPy, scikit-learn and their like: `cb`, with other defaults.

They make constants with no `device` or `dtype`, and pass NumPy's results through `asarray`. So here new tensors are on
the device of `x`, and floats have 64 bits if that device has them, which is what those libraries assume.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from cubepy.dsl.annotations import DType
from cubepy.dsl.foreign import as_numpy
from cubepy.dsl.types import F32, F64, ScalarType, find_dtype
from cubepy.runtime.arrays import missing_feature
from cubepy.runtime.device import Device, device_of, queue_of
from cubepy.runtime.queue import Queue
from cubepy.tensors import dlpack, dtypes
from cubepy.tensors.ops import contractions, creation, grids
from cubepy.tensors.tensor import Axes, Tensor


class Namespace(ModuleType):
    def __init__(self, queue: Queue) -> None:
        super().__init__("cubepy")
        self._queue = queue
        self._float = F32 if missing_feature(F64, queue.target.features) else F64
        self.zeros, self.ones, self.empty = map(self._of_floats, (creation.zeros, creation.ones, creation.empty))
        self.eye, self.linspace = map(self._of_floats, (grids.eye, grids.linspace))

    def __getattr__(self, name: str) -> Any:
        return getattr(sys.modules["cubepy"], name)

    def __eq__(self, other: object) -> bool:
        """So that tensors on two devices are told so, and not that they are of two libraries."""
        return isinstance(other, Namespace) or other is sys.modules["cubepy"]

    def __hash__(self) -> int:
        return hash(sys.modules["cubepy"])

    def __array_namespace_info__(self) -> dtypes.NamespaceInfo:
        return dtypes.NamespaceInfo(self._device(None), self._float)

    def _device(self, given: creation.Where) -> Device:
        return device_of(self._queue if given is None else queue_of(given))

    def _own_dtype(self, data: Any, device: creation.Where) -> ScalarType | None:
        """That of 64-bit data, if the device has it. Python's ints stay i32, like indices."""
        own = find_dtype(creation.as_numbers(data, None).dtype)
        if own is None or own.size < 8 or missing_feature(own, self._device(device).features):
            return None
        return own if own.is_float or isinstance(as_numpy(data), np.ndarray | np.generic) else None

    def _of_floats(self, make: Any) -> Callable[..., Any]:
        def made(*args: Any, dtype: DType = None, device: creation.Where = None, **options: Any) -> Any:
            return make(*args, dtype=dtype or self._own_dtype(0.0, device), device=self._device(device), **options)

        return made

    def asarray(self, obj: Any, dtype: DType = None, *, device: creation.Where = None, copy: Any = None) -> Tensor:
        if not isinstance(obj, Tensor):
            dtype, device = dtype or self._own_dtype(obj, device), self._device(device)
        return creation.asarray(obj, dtype, device=device, copy=copy)

    def from_dlpack(self, x: Any, *, device: creation.Where = None, copy: bool | None = None) -> Tensor:
        if isinstance(x, np.ndarray) and x.dtype.kind in "iu":  # indices, which may be narrowed since that is checked
            return self.asarray(x, device=device, copy=copy)
        return dlpack.from_dlpack(x, device=device if isinstance(x, Tensor) else self._device(device), copy=copy)

    def full(self, shape: Any, fill_value: Any, dtype: DType = None, *, device: creation.Where = None) -> Tensor:
        if not isinstance(fill_value, Tensor):
            dtype = dtype or self._own_dtype(fill_value, device)
        return creation.full(shape, fill_value, dtype, device=self._device(device))

    def arange(self, start: Any, stop: Any = None, step: Any = 1, *, dtype: DType = None, device: Any = None) -> Tensor:
        dtype = dtype or self._own_dtype([start, stop or 0, step], device)
        return grids.arange(start, stop, step, dtype=dtype, device=self._device(device))

    def mean(self, x: Tensor, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
        is_widened = self._float is F64 and not x.dtype.is_float
        return (x.astype(F64) if is_widened else x).mean(axis, keepdims=keepdims)

    def result_type(self, *arrays_and_dtypes: Any) -> DType:
        """A Python float makes integers the default float."""
        typed = dtypes.result_type(*(given for given in arrays_and_dtypes if not isinstance(given, float)))
        has_float = any(isinstance(given, float) for given in arrays_and_dtypes)
        return self._float if has_float and not typed.is_float else typed

    @functools.cached_property
    def linalg(self) -> SimpleNamespace:
        """The part of the standard's extension that needs no factorisation."""
        shared = ("matmul", "matrix_norm", "matrix_transpose", "tensordot", "vecdot", "vector_norm")
        own = {"diagonal": contractions.diagonal, "outer": _outer, "trace": _trace}
        return SimpleNamespace(**own, **{name: getattr(self, name) for name in shared})


def _outer(x1: Tensor, x2: Tensor, /) -> Tensor:
    return contractions.einsum("i,j->ij", x1, x2)


def _trace(x: Tensor, /, *, offset: int = 0, dtype: DType = None) -> Tensor:
    return contractions.diagonal(x, offset=offset).sum(-1, dtype=dtype)


@functools.lru_cache(maxsize=8)
def of(queue: Queue) -> Namespace:
    return Namespace(queue)
