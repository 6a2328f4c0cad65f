"""What export tells of the bundle that it wrote."""

from __future__ import annotations

import collections
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from cubepy.dsl.types import HostArray


class Deviation(NamedTuple):
    """How far an output is from the original model's."""

    largest: float  # absolute difference
    relative: float  # the norm of the difference, over that of the original
    cosine: float


@dataclass(frozen=True)
class ExportReport:
    """Sizes are in bytes. `peak_memory` is all that the bundle allocates on a device, weights included."""

    file_size: int
    weights_size: int
    peak_memory: int
    kernels: int
    widths: Mapping[str, str]  # by name, for each weight that was made smaller
    errors: Mapping[str, Deviation]  # by output, on the example input

    def __str__(self) -> str:
        counts = ", ".join(f"{count} as {width}" for width, count in collections.Counter(self.widths.values()).items())
        lines = [
            f"file: {self.file_size:,} bytes, with {self.kernels} kernels",
            f"weights: {self.weights_size:,} bytes" + f" ({counts})" * bool(counts),
            f"peak memory: {self.peak_memory:,} bytes",
        ]
        for name, (largest, relative, cosine) in self.errors.items():
            lines.append(f"error of {name}: largest {largest:.2g}, relative {relative:.2g}, cosine {cosine:.4f}")
        return "\n".join(lines)


@np.errstate(all="ignore")
def deviation(found: HostArray, original: HostArray) -> Deviation:
    """Infinities and NaNs on which the two agree are left out."""
    a, b = (np.asarray(array, np.float64).reshape(-1) for array in (found, original))
    counted = np.isfinite(b) | ((a != b) & ~(np.isnan(a) & np.isnan(b)))
    a, b = a[counted], b[counted]
    if np.array_equal(a, b):
        return Deviation(0.0, 0.0, 1.0)
    difference, scale = np.linalg.norm(a - b), np.linalg.norm(b)
    return Deviation(float(np.abs(a - b).max()), float(difference / scale), float(a @ b / (np.linalg.norm(a) * scale)))
