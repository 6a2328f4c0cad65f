"""What `export` and `quantize` tell of their results."""

from __future__ import annotations

import collections
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from cubepy.dsl.types import HostArray
from cubepy.errors import ExportError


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
    widths: Mapping[str, str]  # by name, for each weight that could be made smaller
    errors: Mapping[str, Deviation]  # by output, on the example input
    ran_bundle: bool  # false if the errors are only those of the model with the bundle's weights

    def __str__(self) -> str:
        lines = [
            f"file: {self.file_size:,} bytes, with {self.kernels} kernels",
            f"weights: {self.weights_size:,} bytes{_counted(self.widths)}",
            f"peak memory: {self.peak_memory:,} bytes",
        ]
        if not self.ran_bundle:
            lines.append("the bundle is too large to run on cpu, so these are the errors of its weights alone:")
        return "\n".join([*lines, *_listed(self.errors)])


@dataclass(frozen=True)
class QuantizeReport:
    """Sizes are the bytes of all parameters and buffers. The rest is as in `ExportReport`."""

    original_size: int
    weights_size: int
    widths: Mapping[str, str]
    errors: Mapping[str, Deviation]

    def __str__(self) -> str:
        sizes = f"weights: {self.weights_size:,} bytes{_counted(self.widths)}, from {self.original_size:,}"
        return "\n".join([sizes, *_listed(self.errors)])


def _counted(widths: Mapping[str, str]) -> str:
    counts = collections.Counter(widths.values()).most_common()
    return f" ({', '.join(f'{count} as {width}' for width, count in counts)})" if counts else ""


def _listed(errors: Mapping[str, Deviation]) -> list[str]:
    return [
        f"error of {name}: largest {largest:.2g}, relative {relative:.2g}, cosine {cosine:.4f}"
        for name, (largest, relative, cosine) in errors.items()
    ]


def deviations(
    names: Sequence[str], outputs: Sequence[HostArray], originals: Sequence[HostArray]
) -> dict[str, Deviation]:
    for name, found, original in zip(names, outputs, originals, strict=True):
        if found.shape != original.shape:
            raise ExportError(
                f"`{name}` has shape {original.shape} in the model's first call and {found.shape} in a later one. "
                "The model must do the same in every call, and on every device."
            )
    return {name: deviation(y, x) for name, y, x in zip(names, outputs, originals, strict=True)}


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
