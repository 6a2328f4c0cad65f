"""What stands in a trace for those of PyTorch's functions that would fix a variable size.

Its recurrent layers find their shapes by running every step. Its pools and `linspace` take only plain ints for a
window or a count, and its pools of one axis read their input's shape so too.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch._meta_registrations import pooling_output_shape
from torch.fx.experimental.symbolic_shapes import statically_known_true

from cubepy.errors import UnsupportedTorchError

_library = torch.library.Library("cubepy_import", "FRAGMENT")
_RULES: dict[Any, Callable[..., Any]] = {}  # by PyTorch's function. One gives None to leave a call to that.
ORIGINALS: dict[Any, Any] = {}  # ATen's op, by its stand-in


def call(function: Any, args: Any, kwargs: Any) -> Any:
    result = _RULES[function](*args, **kwargs) if function in _RULES else None
    return function(*args, **kwargs) if result is None else result


def _define(original: Any, results: Callable[..., Any]) -> Any:
    """An op that is translated as the original is. Only the shapes of its `results` count."""

    def backward(*_: Any) -> NoReturn:  # with none, PyTorch would silently leave out this op's part
        raise UnsupportedTorchError(
            f"the model's forward takes a gradient through {original}. "
            "Import the part that it differentiates, and apply cb.grad to that."
        )

    name = original.name().replace("aten::", "cubepy_import::")
    _library.define(str(original._schema).removeprefix("aten::").replace("int[", "SymInt["))
    torch.library.register_fake(name, results, lib=_library)
    torch.library.register_autograd(name, backward, lib=_library)
    stand_in = torch._library.utils.lookup_op(name)
    ORIGINALS[stand_in] = original
    return stand_in


def _varies(*sizes: Any) -> bool:
    return any(isinstance(size, torch.SymInt) and not size.node.expr.is_Integer for size in sizes)


def _recurrent_results(x: Any, state: Any, *settings: Any) -> tuple[Any, ...]:
    *_, is_bidirectional, is_batch_first = settings
    states = state if isinstance(state, list) else [state]
    steps = x.transpose(0, 1) if is_batch_first else x
    y = x.new_empty(*steps.shape[:2], states[0].shape[-1] * (1 + is_bidirectional))
    return y.transpose(0, 1) if is_batch_first else y, *(x.new_empty(each.shape) for each in states)


def _recurrent(stand_in: Any, *args: Any, **kwargs: Any) -> Any:
    is_padded = len(args) > 3 and isinstance(args[3], bool)  # the other form is for packed sequences
    return stand_in(*args, **kwargs) if is_padded else None


for _name in ("lstm", "gru", "rnn_tanh", "rnn_relu"):
    _stand_in = _define(getattr(torch.ops.aten, _name).input, _recurrent_results)
    _RULES[getattr(torch, _name)] = functools.partial(_recurrent, _stand_in)


def _pool_arguments(original: Any, rank: int, *args: Any, **kwargs: Any) -> dict[str, Any]:
    """All of the op's, in order, with a list of sizes wherever one may stand for all axes."""
    defaults = {each.name.replace("self", "input"): each.default_value for each in original._schema.arguments}
    given = defaults | dict(zip(defaults, args, strict=False)) | {k: kwargs[k] for k in defaults if k in kwargs}
    for name in ("kernel_size", "stride", "padding", "dilation"):
        if name in given:
            sizes = given[name] if isinstance(given[name], list | tuple | None) else [given[name]]
            given[name] = [*sizes] * (rank if len(sizes) == 1 else 1) if sizes else given["kernel_size"]
    return given


def _axes(given: dict[str, Any], rank: int) -> list[tuple[Any, ...]]:
    """The length, window, padding, stride and dilation of each."""
    window = given["kernel_size"], given["padding"], given["stride"], given.get("dilation", [1] * rank)
    return list(zip(given["input"].shape[-rank:], *window, strict=True))


def _pool_results(original: Any, rank: int, *args: Any) -> Any:
    given = _pool_arguments(original, rank, *args)
    grid = [pooling_output_shape(*axis, given["ceil_mode"]) for axis in _axes(given, rank)]
    y = args[0].new_empty(*args[0].shape[:-rank], *grid)
    return (y, torch.empty_like(y, dtype=torch.int64)) if len(original._schema.returns) == 2 else y


def _is_whole_or_untouched(length: Any, taps: Any, padding: Any, stride: Any, dilation: Any) -> bool:
    is_whole = statically_known_true(taps == length) and (padding, dilation) == (0, 1)
    return is_whole or (statically_known_true(taps == 1) and statically_known_true(stride == 1))


def _pool(stand_in: Any, rank: int, *args: Any, **kwargs: Any) -> Any:
    given = _pool_arguments(ORIGINALS[stand_in], rank, *args, **kwargs)
    axes = _axes(given, rank)
    if _varies(*given["kernel_size"]):  # which `nn`'s pools take only for whole axes
        is_taken = given.get("divisor_override") is None and all(_is_whole_or_untouched(*axis) for axis in axes)
    else:
        is_taken = rank == 1 and _varies(*given["input"].shape) and not _varies(*axes[0][1:])
    return stand_in(*given.values()) if is_taken else None


for _rank in (1, 2, 3):
    for _name in (f"avg_pool{_rank}d", f"max_pool{_rank}d", f"max_pool{_rank}d_with_indices"):
        _original = getattr(torch.ops.aten, _name).default
        _stand_in = _define(_original, functools.partial(_pool_results, _original, _rank))
        for _home in (torch, torch.nn.functional):
            if hasattr(_home, _name):
                _RULES[getattr(_home, _name)] = functools.partial(_pool, _stand_in, _rank)


def _linspace(start: Any, end: Any, steps: Any, **options: Any) -> Any:
    """PyTorch's own decomposition, which it would use later, when the count is already fixed."""
    is_float = (options.get("dtype") or torch.float32).is_floating_point
    is_taken = _varies(steps) and is_float and options.keys() <= {"dtype", "device"}
    return torch._refs.linspace(start, end, steps, **options) if is_taken else None


_RULES[torch.linspace] = _linspace
