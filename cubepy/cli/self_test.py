"""Quick checks of a device against NumPy: one for each path by which a driver could give a wrong answer."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from cubepy.dsl import intrinsics
from cubepy.dsl.annotations import Array, f32
from cubepy.errors import BoundsError
from cubepy.runtime.launch.kernel import kernel
from cubepy.tensors.jit.jitted import jit
from cubepy.tensors.ops.creation import tensor


@kernel
def _shift(x: Array[f32], out: Array[f32], by: int) -> None:
    out[intrinsics.index()] = x[intrinsics.index() + by]


def _require(found: Any, expected: Any, tolerance: float = 0) -> None:
    error = np.abs(found.numpy().astype(np.float64) - expected).max() / np.abs(expected).max()
    if not error <= tolerance:
        raise ArithmeticError(f"the result is off by {error:.2g} of its largest value")


def _numbers(*shape: int) -> Any:
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def _transfers() -> None:
    _require(tensor(x := _numbers(600_001)), x)


def _checked_kernel() -> None:
    x, out = _numbers(1001), tensor(np.zeros(1000))
    _shift.forall(1000)(x, out, 1)
    _require(out, x[1:])
    try:
        _shift.forall(1000)(x, out, 2)
        out.numpy()
    except BoundsError:
        return
    raise ArithmeticError("an index out of range was not reported")


def _sum() -> None:
    _require(tensor(x := np.arange(50_000) % 7).sum(), x.sum())


def _matmul(dtype: Any, tolerance: float) -> None:
    a, b = _numbers(2, 96, 96).astype(dtype)
    _require(tensor(a) @ tensor(b), a.astype(np.float64) @ b.astype(np.float64), tolerance)


def _replay() -> None:
    fast = jit(lambda x: x * 2 + 1)
    for x in _numbers(3, 100):
        _require(fast(x), x * 2 + 1, 1e-6)


CHECKS: dict[str, Callable[[], None]] = {
    "transfers": _transfers,
    "kernel": _checked_kernel,
    "sum": _sum,
    "f32 matmul": lambda: _matmul(np.float32, 1e-5),
    "f16 matmul": lambda: _matmul(np.float16, 2e-3),
    "replay": _replay,
}
