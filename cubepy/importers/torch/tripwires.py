"""Catches, as a model is traced, what neither its graph nor its attributes would show."""

from __future__ import annotations

import contextlib
import io
import threading
from collections.abc import Iterator
from typing import Any, NoReturn

import torch

from cubepy.errors import UnsupportedTorchError
from cubepy.importers.torch import hidden_state


@contextlib.contextmanager
def set_on(module: Any) -> Iterator[None]:
    """Refuses advancing an iterator, seeding, and converting a module. The caller restores the attributes."""

    def tripping(name: str) -> Iterator[NoReturn]:
        yield from ()
        raise hidden_state.refusal([name])

    def manual_seed(seed: int) -> Any:
        if threading.current_thread() is tracing:
            raise seeding_refusal()
        return real(seed)

    def converted(owner: Any, function: Any, recurse: bool = True) -> Any:
        """PyTorch cannot trace `self.vgg.to(x.device)`, even where it changes nothing."""
        tensors = *owner.parameters(recurse), *owner.buffers(recurse)
        if threading.current_thread() is not tracing:
            return convert(owner, function, recurse)
        if any(function(x).dtype != x.dtype for x in tensors):
            raise UnsupportedTorchError(f"the model converts a {type(owner).__name__} as it runs. Do that beforehand.")
        return owner

    for prefix, owner in module.named_modules():
        for name in [name for name, value in vars(owner).items() if isinstance(value, Iterator)]:
            if not isinstance(vars(owner)[name], io.IOBase):
                vars(owner)[name] = tripping(f"{prefix}.{name}".lstrip("."))
    real, convert, tracing = torch.manual_seed, torch.nn.Module._apply, threading.current_thread()
    torch.manual_seed = torch.random.manual_seed = manual_seed
    torch.nn.Module._apply = converted
    try:
        yield
    finally:
        torch.manual_seed = torch.random.manual_seed = real
        torch.nn.Module._apply = convert


def seeding_refusal() -> UnsupportedTorchError:
    return UnsupportedTorchError(
        "the model seeds its own random numbers, and cubepy cannot draw the same ones. Draw them beforehand, and "
        "keep them in a buffer or pass them in."
    )
