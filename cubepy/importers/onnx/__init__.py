"""ONNX import. Only this file may be imported without the `onnx` extra.

`files` reads the model, and `translation` makes it a `graph.Program` of the functions in `ops`. `running` interprets
that over lazy tensors, and folds on the host what depends only on shapes and constants. `module` holds the weights.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, BinaryIO

from cubepy.extras import require_extra
from cubepy.runtime.device import Device

if TYPE_CHECKING:
    from onnx import ModelProto

    from cubepy.importers.onnx.module import OnnxModule


def load_onnx(
    model: str | os.PathLike[str] | bytes | BinaryIO | ModelProto,
    *,
    ops: Mapping[str, Callable[..., Any]] | None = None,
    device: Device | str | None = None,
) -> OnnxModule:
    """An ONNX model as a module, from a path, bytes, a binary file or an `onnx.ModelProto`.

    `ops` adds or replaces ops by name, such as `"Gelu"` or `"com.acme.Softcap"`. Each function takes the node's inputs
    as tensors and its attributes as keywords, and returns a tensor or a tuple of them.
    """
    require_extra("onnx", "load_onnx", "onnx")
    from cubepy.importers.onnx.files import read_model
    from cubepy.importers.onnx.module import OnnxModule

    return OnnxModule(*read_model(model), {} if ops is None else ops, device)
