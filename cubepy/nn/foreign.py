"""Lets a PyTorch model stand where a module does."""

from __future__ import annotations

import sys
from typing import Any

from cubepy.runtime.device import Device


def is_pytorch_model(model: Any) -> bool:
    torch = sys.modules.get("torch")  # whoever has one has imported that
    return torch is not None and isinstance(model, torch.nn.Module | torch.export.ExportedProgram)


def imported(model: Any, device: Device | None = None) -> Any:
    """`load_torch` of a PyTorch module or program. Anything else stays as it is."""
    if not is_pytorch_model(model):
        return model
    from cubepy.importers.torch import load_torch

    return load_torch(model, device=device)
