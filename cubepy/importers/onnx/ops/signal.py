"""Fourier transforms, as matmuls with their basis. That suits the short frames of audio."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from cubepy.dsl.annotations import Const
from cubepy.dsl.mathematics import atan2, where
from cubepy.dsl.types import ScalarType
from cubepy.errors import ShapeError, UnsupportedOnnxError
from cubepy.importers.onnx.graph import Op
from cubepy.importers.onnx.ops.indexing import iota
from cubepy.importers.onnx.registry import Call, op, scalar
from cubepy.tensors import Tensor
from cubepy.tensors.ops import checks, creation, gathering, joining
from cubepy.tensors.ops.axes import moveaxis

_MAX_LENGTH = 4096  # its basis has the square of this many elements


def _transformed(x: Tensor, length: int, count: int, sign: int, dtype: ScalarType) -> tuple[Tensor, Tensor]:
    """The real and imaginary parts of the first `count` frequencies, for `x` of shape `(..., samples, 1 or 2)`."""
    if length > _MAX_LENGTH:
        raise UnsupportedOnnxError(f"a transform of {length:,} points is not supported, only of up to {_MAX_LENGTH:,}")
    if length < 1 or x.shape[-1] not in (1, 2):
        raise ShapeError(f"a signal of shape {x.shape} has no transform of {length} points")
    x = x[..., :length, :].astype(dtype)
    turns = iota(x.shape[-2], 1) * iota(count) % length
    angles = sign * 2 * math.pi * np.arange(length) / length
    cos, sin = (
        gathering.rows_at(creation.tensor(wave(angles).round(15), dtype), turns, 0) for wave in (np.cos, np.sin)
    )
    real, imaginary = x[..., 0] @ cos, x[..., 0] @ sin
    return (real, imaginary) if x.shape[-1] == 1 else (real - x[..., 1] @ sin, imaginary + x[..., 1] @ cos)


@op("DFT")
def dft(
    x: Tensor, dft_length: Const[Any] = None, axis: Const[Any] = None, *, inverse: int, onesided: int, call: Call
) -> Tensor:
    axis = checks.as_axis(-2 if axis is None else scalar(axis), x.shape)
    signal, dtype = moveaxis(x, axis, -2), call.place.widest_float
    length = scalar(dft_length) or (2 * (x.shape[axis] - 1) if inverse and onesided else x.shape[axis])
    if inverse and onesided:  # each frequency also stands for its mirror image, if that is another
        signal = signal[..., : length // 2 + 1, :].astype(dtype)
        mirrored = signal * where(2 * iota(signal.shape[-2], 1) % length == 0, 1, 2)
        parts = [_transformed(mirrored, length, length, 1, dtype)[0]]
    else:
        parts = [*_transformed(signal, length, length // 2 + 1 if onesided else length, 1 if inverse else -1, dtype)]
    y = joining.stack(parts, -1)
    return moveaxis(y / length if inverse else y, -2, axis).astype(x.dtype)


@op("STFT")
def stft(
    x: Tensor,
    frame_step: Const[Any],
    window: Tensor | None = None,
    frame_length: Const[Any] = None,
    *,
    onesided: int,
    call: Call,
) -> Tensor:
    x = x[..., None] if x.ndim == 2 else x  # as PyTorch writes a real signal
    length, step = scalar(frame_length) or (x.shape[1] if window is None else window.size), scalar(frame_step)
    if step < 1 or length > x.shape[1]:
        raise ShapeError(f"a signal of shape {x.shape} has no frames of {length} samples, {step} apart")
    frames = gathering.rows_at(x, iota(1 + (x.shape[1] - length) // step, 1) * step + iota(length), 1)
    frames = frames if window is None else frames * window[:, None]
    parts = _transformed(frames, length, length // 2 + 1 if onesided else length, -1, call.place.widest_float)
    return joining.stack(parts, -1).astype(x.dtype)


def _phase(imaginary: Tensor, real: Tensor) -> Any:
    """A zero's sign says nothing here."""
    return atan2(where(imaginary == 0, 0, imaginary), where(real == 0, 0, real))


PHASE = Op.of(_phase)


@op("MelWeightMatrix")
def mel_filters(
    bands: Const[Any],
    dft_length: Const[Any],
    sample_rate: Const[Any],
    lowest: Const[Any],
    highest: Const[Any],
    *,
    output_datatype: int,
    call: Call,
) -> Tensor:
    """Triangles whose corners are evenly spaced in mels, and then rounded down to whole frequency bins."""
    mels = np.linspace(
        math.log1p(scalar(lowest) / 700), math.log1p(scalar(highest) / 700), scalar(bands) + 2, endpoint=False
    )
    corners = creation.tensor(((scalar(dft_length) + 1) * 700 * np.expm1(mels) // scalar(sample_rate)).astype(int))
    left, peak, right, bins = corners[:-2], corners[1:-1], corners[2:], iota(scalar(dft_length) // 2 + 1, 1)
    slopes = where(bins < peak, (bins - left) / (peak - left), (right - bins) / (right - peak))
    weights = where(bins == peak, 1, where((left < bins) & (bins < right), slopes, 0))
    return weights.astype(call.place.dtype(output_datatype))
