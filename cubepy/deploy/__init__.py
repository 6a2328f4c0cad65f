"""Models in and out: ONNX import, smaller weights, and bundles that run without Python."""

from cubepy.deploy.bundle import Bundle, TensorSpec, load
from cubepy.deploy.exporting import export
from cubepy.deploy.narrowing.live import quantize
from cubepy.deploy.onnx import load_onnx
from cubepy.deploy.report import ExportReport, QuantizeReport
from cubepy.errors import BundleError, ExportError, OnnxError, UnsupportedOnnxError

__all__ = [
    "Bundle",
    "BundleError",
    "ExportError",
    "ExportReport",
    "OnnxError",
    "QuantizeReport",
    "TensorSpec",
    "UnsupportedOnnxError",
    "export",
    "load",
    "load_onnx",
    "quantize",
]
