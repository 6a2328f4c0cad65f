"""Ops that stand for PyTorch's recurrent layers in a trace.

PyTorch finds the shapes of its own by running every step, which is slow and fixes the length.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch


def _results(x: Any, state: Any, *settings: Any) -> tuple[Any, ...]:
    *_, is_bidirectional, is_batch_first = settings
    states = state if isinstance(state, list) else [state]
    steps = x.transpose(0, 1) if is_batch_first else x
    y = x.new_empty(*steps.shape[:2], states[0].shape[-1] * (1 + is_bidirectional))
    return y.transpose(0, 1) if is_batch_first else y, *(x.new_empty(each.shape) for each in states)


_library = torch.library.Library("cubepy_import", "FRAGMENT")
_STAND_INS: dict[Any, Any] = {}  # by PyTorch's function
ORIGINALS: dict[Any, Any] = {}  # ATen's op, by its stand-in
for _name in ("lstm", "gru", "rnn_tanh", "rnn_relu"):
    _original = getattr(torch.ops.aten, _name).input
    _library.define(str(_original._schema).replace("aten::", ""))
    torch.library.register_fake(f"cubepy_import::{_name}.input", _results, lib=_library)
    _stand_in = getattr(torch.ops.cubepy_import, _name).input
    _STAND_INS[getattr(torch, _name)], ORIGINALS[_stand_in] = _stand_in, _original


def in_place_of(function: Any, args: Sequence[Any]) -> Any:
    """Any other function is left as it is, and so is the form for packed sequences."""
    is_padded = len(args) > 3 and isinstance(args[3], bool)
    return _STAND_INS.get(function, function) if is_padded else function
