"""Says where and why a model could not be traced."""

from __future__ import annotations

import os
import traceback
from typing import Any

import torch

from cubepy.errors import TorchError

_TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep


def failure(module: Any, error: Exception) -> TorchError:
    problem = f"torch.export could not trace {type(module).__name__}"
    if "fake tensor in the exported program constant" in str(error):
        return TorchError(
            f"{problem}, because it uses a tensor that the tracer did not record. If it calls torch.autograd.grad, "
            "import the part that it differentiates, and apply cb.grad to that."
        )
    if "DataDependent" not in type(error).__name__:
        return TorchError(f"{problem}. {type(error).__name__}: {error}")
    names, part, place = {id(each): name for name, each in module.named_modules()}, module, ""
    for frame, line in traceback.walk_tb(error.__traceback__):
        path, owner = frame.f_code.co_filename, frame.f_locals.get("self")
        is_foreign = not path.startswith((_TORCH_FOLDER, os.path.dirname(__file__), "<"))
        part = owner if id(owner) in names else part
        if is_foreign or (id(owner) in names and frame.f_code.co_name == "forward"):
            place = f" at {path}:{line}"
    who = f"`{names[id(part)]}` ({type(part).__name__})" if part is not module else "It"
    return TorchError(f"{problem}. {who} branches on the values in a tensor{place}. {_advice(part, place)}")


def _advice(part: Any, place: str) -> str:
    if isinstance(part, torch.nn.modules.batchnorm._BatchNorm) and part.momentum is None:
        return "That is for momentum=None in train mode. Give it a momentum, or put it in eval mode."
    if getattr(part, "rope_type", None) == "dynamic":
        return (
            'Build the model with the rope_type "default", which gives the same results up to '
            "max_position_embeddings tokens."
        )
    if "site-packages" in place or "dist-packages" in place:
        return "That is a library's code, so choose settings that avoid this line, or replace that module."
    return "Write that with torch.where or torch.cond, or leave it out if it is only a check."
