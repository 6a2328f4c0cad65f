"""Models in and out: ONNX import, smaller weights, and bundles that run without Python."""

from cubepy.deploy.bundle import Bundle, load
from cubepy.deploy.exporting import export
from cubepy.deploy.format.contents import TensorSpec
from cubepy.errors import BundleError, ExportError, OnnxError, UnsupportedOnnxError
from cubepy.importers.onnx import load_onnx
from cubepy.quantize.live import quantize
from cubepy.quantize.report import ExportReport, QuantizeReport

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
