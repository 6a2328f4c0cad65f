"""Models in and out: PyTorch and ONNX import, smaller weights, and bundles that run without Python."""

import typing as _typing

from cubepy.deploy.bundle import Bundle as Bundle
from cubepy.deploy.bundle import load as load
from cubepy.deploy.exporting import export as export
from cubepy.deploy.format.contents import TensorSpec as TensorSpec
from cubepy.errors import BundleError as BundleError
from cubepy.errors import ExportError as ExportError
from cubepy.errors import OnnxError as OnnxError
from cubepy.errors import TorchError as TorchError
from cubepy.errors import UnsupportedOnnxError as UnsupportedOnnxError
from cubepy.errors import UnsupportedTorchError as UnsupportedTorchError
from cubepy.exports import reexported_names as _reexported_names
from cubepy.importers.onnx import load_onnx as load_onnx
from cubepy.importers.torch import load_torch as load_torch
from cubepy.quantize.live import quantize as quantize
from cubepy.quantize.report import ExportReport as ExportReport
from cubepy.quantize.report import QuantizeReport as QuantizeReport

if not _typing.TYPE_CHECKING:
    __all__ = _reexported_names(globals())
