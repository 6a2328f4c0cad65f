"""ONNX's ops as functions of tensors, one family in each file. Those not here run as their ONNX function bodies."""

from cubepy.importers.onnx.ops import (  # noqa: F401 - each registers its ops
    activations,
    attention,
    control,
    convolution,
    detection,
    elementwise,
    indexing,
    linear,
    normalization,
    pooling,
    quantization,
    random,
    recurrent,
    reductions,
    resizing,
    sampling,
    scattering,
    sequences,
    shapes,
    signal,
)
from cubepy.importers.onnx.registry import OPS

__all__ = ["OPS"]
