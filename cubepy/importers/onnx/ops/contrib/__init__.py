"""ONNX Runtime's contrib ops, which its optimizers and quantizers write. They follow its CPU kernels."""

import importlib
import pkgutil

for _family in pkgutil.iter_modules(__path__):  # each registers its ops
    importlib.import_module(f"{__name__}.{_family.name}")
