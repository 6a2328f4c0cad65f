"""ONNX's ops as functions of tensors, one family in each file. Those not here run as their ONNX function bodies."""

import importlib
import pkgutil

from cubepy.importers.onnx.registry import OPS

__all__ = ["OPS"]

for _family in pkgutil.iter_modules(__path__):  # each registers its ops
    importlib.import_module(f"{__name__}.{_family.name}")
