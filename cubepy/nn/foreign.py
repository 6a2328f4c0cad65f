"""Lets a PyTorch model stand where a module does."""

from __future__ import annotations

import sys
from collections.abc import Mapping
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


def imported_together(models: Mapping[str, Any]) -> Mapping[str, Any]:
    """The same for several, which keep the weights and the buffers that they share."""
    if not any(map(is_pytorch_model, models.values())):
        return models
    from cubepy.importers.torch.weights import sharing_weights

    with sharing_weights():
        return {name: imported(model) for name, model in models.items()}
