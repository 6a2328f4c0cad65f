"""`cubepy doctor --speed`: how quick a device's main kernels are, untuned and tuned, as a table in Markdown."""

from __future__ import annotations

import functools
import operator
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from cubepy.errors import CubeError
from cubepy.nn import functional
from cubepy.runtime.device import Device
from cubepy.runtime.tuning import tuning
from cubepy.tensors.jit.jitted import jit
from cubepy.tensors.ops.creation import tensor

_TUNING_SECONDS, _ROUND_SECONDS = 3.0, 0.1


class Case(NamedTuple):
    function: Callable[..., Any]
    shapes: list[tuple[int, ...]]
    flops: int  # 0 for a case that only moves memory


_convolve = functools.partial(functional.conv2d, padding=1)
CASES = {
    "add 16 Mi elements": Case(operator.add, [(1 << 24,)] * 2, 0),
    "matmul 2048x2048x2048": Case(operator.matmul, [(2048, 2048)] * 2, 2 * 2048**3),
    "matmul 128x384x1536": Case(operator.matmul, [(128, 1536), (1536, 384)], 2 * 128 * 384 * 1536),
    "3x3 convolution 8x128x28x28": Case(_convolve, [(8, 128, 28, 28), (128, 128, 3, 3)], 2 * 8 * 28**2 * 128**2 * 9),
    "attention 12x1024x64": Case(functional.scaled_dot_product_attention, [(1, 12, 1024, 64)] * 3, 48 * 1024**2 * 64),
}


def _seconds(device: Device, case: Case, operands: list[Any], budget_s: float) -> float:
    """Of one replay among many, by the host's clock. Rounds grow until the GPU has had time to raise its clock rate."""
    fast, calls, times = jit(case.function), 1, list[float]()
    with tuning(budget_s, progress=False):
        fast(*operands).numpy()
    while len(times) < 3:
        start = time.perf_counter()
        for _ in range(calls):
            fast(*operands)
        device.sync()
        if (seconds := time.perf_counter() - start) < _ROUND_SECONDS:
            calls *= 2
        else:
            times.append(seconds / calls)
    return min(times)


def _cells(device: Device, case: Case, dtype: str) -> str:
    rng = np.random.default_rng(0)
    arrays = [rng.standard_normal(shape, np.float32).astype(f"float{dtype[1:]}") for shape in case.shapes]
    operands = [tensor(array) for array in arrays]
    untuned = _seconds(device, case, operands, 0)
    if not case.flops:
        return f"{3 * arrays[0].nbytes / untuned / 1e9:,.1f} GB/s | "
    tuned = _seconds(device, case, operands, _TUNING_SECONDS)
    return " | ".join(f"{case.flops / seconds / 1e9:,.1f} GFLOP/s" for seconds in (untuned, tuned))


def print_table(device: Device) -> None:
    print("\n| Case | dtype | Untuned | Tuned |\n| --- | --- | --- | --- |")
    for name, case in CASES.items():
        for dtype in ("f32", "f16"):
            try:
                with device:
                    print(f"| {name} | {dtype} | {_cells(device, case, dtype)} |")
            except CubeError as error:
                print(f"| {name} | {dtype} | {type(error).__name__}: {' '.join(str(error).split())} | |")
    print()
