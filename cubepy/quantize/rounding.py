"""Turns a matrix into integer codes and their scales, with as little harm to its matmuls as it can."""

from __future__ import annotations

import math

import numpy as np

from cubepy.dsl.types import BF16, HostArray, convert
from cubepy.kernels.layout import Shape
from cubepy.tensors.ops.packing import pack

CODE_BITS = {"int4": 4, "int8": 8}
BLOCK = 32  # int4 codes that share a scale
# Where a block's largest element may fall. Beyond -8 it is clipped, which leaves finer steps for the rest.
_PEAK_CODES = (-7.0, -7.5, -8.0, -8.5, -9.0)
_NEIGHBOURS_CORRELATION = 0.7  # assumed of a convolution's inputs
_MAX_TAPS = 256  # over which errors are diffused
_CHUNK = 1 << 16  # elements rounded at a time, so that they stay in the cache


def _over(values: HostArray, scales: HostArray) -> HostArray:
    return np.divide(values, scales, out=np.zeros_like(values), where=scales != 0)


def _block_scales(rows: HostArray) -> HostArray:
    """For each block the one, of a few, with the least squared error."""
    blocks = np.pad(rows, ((0, 0), (0, -rows.shape[1] % BLOCK))).reshape(-1, BLOCK)
    peaks = np.take_along_axis(blocks, np.abs(blocks).argmax(1)[:, None], 1)
    unit, fits, gains = _over(blocks, peaks), [], []
    for peak_code in _PEAK_CODES:
        codes = np.rint(unit * peak_code).clip(-8, 7)
        overlap = np.einsum("ij,ij->i", unit, codes)
        fits.append(_over(overlap, np.einsum("ij,ij->i", codes, codes)))
        gains.append(fits[-1] * overlap)
    return convert(np.choose(np.argmax(gains, 0), fits)[:, None] * peaks, BF16).reshape(len(rows), -1)


def _error_diffusion(taps: Shape) -> HostArray:
    """Row k says how much of tap k's rounding error each later tap makes up for.

    Neighbouring pixels are alike, so errors that cancel across a filter hardly reach its output.
    """
    places = np.indices(taps).reshape(len(taps), math.prod(taps)).T
    covariance = _NEIGHBOURS_CORRELATION ** np.linalg.norm(places[:, None] - places, axis=2)
    upper = np.linalg.cholesky(np.linalg.inv(covariance), upper=True)
    shares: HostArray = (upper / np.diag(upper)[:, None]).astype(np.float32)
    return shares


def _rounded(rows: HostArray, shares: HostArray, width: str) -> tuple[HostArray, HostArray]:
    scales = _block_scales(rows) if width == "int4" else np.abs(rows).max(1, keepdims=True) / 127
    steps = scales.repeat(BLOCK if width == "int4" else rows.shape[1], 1)[:, : rows.shape[1]]
    wanted, steps = (each.reshape(len(rows), len(shares), -1) for each in (rows.copy(), steps))
    codes, limit = np.empty_like(wanted), 1 << CODE_BITS[width] - 1
    for tap, share in enumerate(shares):
        codes[:, tap] = np.rint(_over(wanted[:, tap], steps[:, tap])).clip(-limit, limit - 1)
        wanted[:, tap + 1 :] -= (wanted[:, tap] - codes[:, tap] * steps[:, tap])[:, None] * share[tap + 1 :, None]
    return pack(codes.reshape(rows.shape), CODE_BITS[width]), scales


def packed(rows: HostArray, taps: Shape, width: str) -> list[HostArray]:
    """The words and the scales. Each row holds a convolution's `taps`, if it has any, one after another."""
    shares, step = _error_diffusion(taps if math.prod(taps) <= _MAX_TAPS else ()), max(1, _CHUNK // rows.shape[1])
    parts = [_rounded(rows[k : k + step].astype(np.float32), shares, width) for k in range(0, len(rows), step)]
    return [np.concatenate(each) for each in zip(*parts, strict=True)]
