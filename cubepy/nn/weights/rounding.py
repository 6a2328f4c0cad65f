"""Turns a matrix into integer codes and their scales, on its device, with as little harm to its matmuls as it can."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from cubepy.dsl import mathematics
from cubepy.dsl.mathematics import maximum, minimum, where
from cubepy.dsl.types import BF16, F32, I32, U32, HostArray
from cubepy.kernels.layout import Shape
from cubepy.kernels.matmul.packing import WORD
from cubepy.kernels.matmul.weight_formats import ROW, symmetric
from cubepy.tensors import Tensor
from cubepy.tensors.ops import creation, joining

BLOCK = 32  # int4 codes that share a scale
FORMATS = {"int4": symmetric(4, BLOCK), "int8": symmetric(8, ROW)}
# Where a block's largest element may fall. Beyond -8 it is clipped, which leaves finer steps for the rest.
_PEAK_CODES = (-7.0, -7.5, -8.0, -8.5, -9.0)
_LEAST_IMPORTANCE = 0.2  # of an element's error, where the largest one's is 1 more
_NEIGHBOURS_CORRELATION = 0.7  # assumed of a convolution's inputs
_MAX_TAPS = 256  # over which errors are diffused


def _over(values: Any, scales: Any) -> Any:
    return values / where(scales == 0, math.inf, scales)


def _nearest(values: Any, bits: int) -> Any:
    return minimum(maximum(mathematics.round(values), -(1 << bits - 1)), (1 << bits - 1) - 1)


def _in_groups(rows: Tensor, size: int) -> Tensor:
    padding = -rows.shape[1] % size
    return (joining.pad(rows, ((0, 0), (0, padding))) if padding else rows).reshape(len(rows), -1, size)


def _block_scales(rows: Tensor, favours_large: bool) -> Tensor:
    """For each block the one, of a few, with the least squared error.

    A language model suffers when its largest weights are clipped, so their errors may count for more.
    """
    blocks = _in_groups(rows, BLOCK)
    highest, lowest = blocks.max(axis=2), blocks.min(axis=2)
    peaks = where(highest > -lowest, highest, lowest)
    unit = _over(blocks, peaks[..., None])
    importance = unit * unit + _LEAST_IMPORTANCE if favours_large else 1.0
    best: Any = 0.0
    best_gain: Any = 0.0
    for peak_code in _PEAK_CODES:
        codes = _nearest(unit * peak_code, 4)
        overlap = (importance * unit * codes).sum(axis=2)
        fit = _over(overlap, (importance * codes * codes).sum(axis=2))
        best, best_gain = where(fit * overlap > best_gain, fit, best), maximum(fit * overlap, best_gain)
    scales: Tensor = best * peaks
    return scales.astype(BF16)  # not f16: a channel of tiny weights still counts if a norm follows it


def _error_diffusion(taps: Shape) -> HostArray:
    """Row k says how much of tap k's rounding error each later tap makes up for.

    Neighbouring pixels are alike, so errors that cancel across a filter hardly reach its output.
    """
    places = np.indices(taps).reshape(len(taps), math.prod(taps)).T
    covariance = _NEIGHBOURS_CORRELATION ** np.linalg.norm(places[:, None] - places, axis=2)
    upper = np.linalg.cholesky(np.linalg.inv(covariance), upper=True)
    shares: HostArray = np.triu(upper / np.diag(upper)[:, None], 1).astype(np.float32)
    return shares


def _diffused(rows: Tensor, steps: Tensor, taps: Shape, bits: int) -> Tensor:
    """What each element should be rounded from, once it has made up for the taps before it."""
    shares = creation.tensor(_error_diffusion(taps), device=rows.device)
    wanted, steps = (each.reshape(len(rows), len(shares), -1) for each in (rows, steps))
    for tap in range(len(shares) - 1):
        value, step = wanted[:, tap, None], steps[:, tap, None]
        wanted = wanted - (value - _nearest(_over(value, step), bits) * step) * shares[tap, :, None]
        wanted._buffer_to_read()  # so that each tap runs the same kernel
    return wanted.reshape(rows.shape)


def rounded(rows: Tensor, taps: Shape, width: str) -> tuple[Tensor, Tensor]:
    """The words and the scales. Each row holds a convolution's `taps`, if it has any, one after another."""
    rows, bits = rows.astype(F32), FORMATS[width].fields[0].bits
    scales = (
        _block_scales(rows, favours_large=not taps) if width == "int4" else abs(rows).max(axis=1, keepdims=True) / 127
    )
    steps = joining.repeat(scales.astype(F32), BLOCK, 1)[:, : rows.shape[1]] if width == "int4" else scales
    if 1 < math.prod(taps) <= _MAX_TAPS:
        rows = _diffused(rows, steps * creation.ones_like(rows), taps, bits)
    codes = _in_groups(_nearest(_over(rows, steps), bits), WORD // bits).astype(I32) & (1 << bits) - 1
    shifts = creation.tensor(np.arange(0, WORD, bits), U32, device=rows.device)
    return (codes.astype(U32) << shifts).sum(axis=2, dtype=U32), scales
