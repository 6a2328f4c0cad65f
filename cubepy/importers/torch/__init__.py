"""PyTorch import. Only this file may be imported without the `torch` extra.

`tracing` has `torch.export` trace a module, and `exported` reads what it gives. `translation` makes an ATen graph a
`graph.Program` of the functions in `ops`, and `running` interprets that over lazy tensors. `module` holds the weights.
`embedded` runs such programs, and cubepy's own functions, from within PyTorch.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from cubepy.errors import DTypeError
from cubepy.extras import require_extra
from cubepy.runtime.device import Device
from cubepy.runtime.device import device as find_device

if TYPE_CHECKING:
    from cubepy.importers.torch.module import TorchModule


def load_torch(
    model: Any,
    example_inputs: Any = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
    ops: Mapping[str, Callable[..., Any]] | None = None,
    device: Device | str | None = None,
) -> TorchModule:
    """A `torch.nn.Module`, an `ExportedProgram` or a `.pt2` file as a module, with a copy of its weights.

    `example_inputs` is a tuple of arguments or a dict of them, and `dynamic_shapes` names the axes that may vary. With
    no example, a module is traced for whatever it is called with. `ops` adds or replaces ops by name, such as
    `"aten.gelu"` or `"acme.softcap"`. Each function takes the op's arguments, and returns a tensor or a tuple of them.
    """
    require_extra("torch", "load_torch", "torch")
    from cubepy.importers.torch.loading import load

    return load(model, example_inputs, kwargs, dynamic_shapes, {} if ops is None else ops, device)


def to_torch(function: Callable[..., Any], *, device: Device | str | None = None) -> Any:
    """A function of cubepy's tensors, or a module, as a `torch.nn.Module` that takes PyTorch's and has gradients.

    It works under `torch.compile` and `torch.export`, and `load_torch` takes its kernels along.
    """
    if not callable(function):
        raise DTypeError(f"to_torch takes a function or a module, not a {type(function).__name__}")
    require_extra("torch", "to_torch", "torch")
    from cubepy.importers.torch.embedded.layer import Layer

    return Layer(function, None if device is None else find_device(device))
