"""Padding around the last axes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar

from cubepy.errors import ArgumentError, ShapeError
from cubepy.nn.layers.spatial import Sizes, Spatial
from cubepy.runtime.sizes.symbols import maximum
from cubepy.tensors import Tensor
from cubepy.tensors.ops import joining
from cubepy.tensors.ops.checks import as_integer, require_tensor

# PyTorch's names, and NumPy's.
MODES = {"constant": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}


def pad(input: Tensor, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Tensor:
    """`pad` is how much to add before and after the last axis, then the one before it, and so on. Negatives crop."""
    require_tensor("pad", input)
    if mode not in MODES:
        raise ArgumentError(f"pad's mode is one of {list(MODES)}, not {mode!r}")
    if value and mode != "constant":
        raise ArgumentError(f"pad's mode {mode!r} takes no value")
    if not isinstance(pad, tuple | list) or len(pad) % 2 or len(pad) > 2 * input.ndim:
        raise ArgumentError(f"pad takes two widths for each of the last axes of shape {input.shape}, not {pad!r}")
    widths = [as_integer("each width of pad", width) for width in pad] + [0] * (2 * input.ndim - len(pad))
    pairs = list(zip(widths[::2], widths[1::2], strict=True))[::-1]
    kept = [slice(maximum(-a, 0), size - maximum(-b, 0)) for (a, b), size in zip(pairs, input.shape, strict=True)]
    if any(part.start > part.stop for part in kept):
        raise ShapeError(f"the widths {pad!r} crop more than shape {input.shape} holds")
    added = [(maximum(a, 0), maximum(b, 0)) for a, b in pairs]
    if mode == "circular":  # which wraps what is left after cropping
        return joining.pad(input[tuple(kept)], added, "wrap")
    padded = joining.pad(input, added, MODES[mode], constant_values=value or 0)
    return padded[tuple(slice(k.start, k.stop + sum(more)) for k, more in zip(kept, added, strict=True))].copy()


class _Pad(Spatial):
    _mode: ClassVar[str] = "constant"
    value = 0.0

    def __init__(self, padding: Sizes) -> None:
        widths = tuple(padding) if isinstance(padding, tuple | list) else (padding,) * 2 * self._rank
        if len(widths) != 2 * self._rank:
            raise ArgumentError(f"{type(self).__name__} takes one width or {2 * self._rank}, not {padding!r}")
        self.padding = tuple(as_integer("padding", width) for width in widths)

    def forward(self, input: Tensor) -> Tensor:
        return pad(input, self.padding, self._mode, self.value)

    def extra_repr(self) -> str:
        return str(self.padding)


class _ConstantPad(_Pad):
    def __init__(self, padding: Sizes, value: float) -> None:
        super().__init__(padding)
        self.value = value


class ZeroPad1d(_Pad, rank=1):
    """Zeros around the last axis."""


class ZeroPad2d(_Pad, rank=2):
    """Zeros around the last two axes."""


class ConstantPad1d(_ConstantPad, rank=1):
    """`value` around the last axis."""


class ConstantPad2d(_ConstantPad, rank=2):
    """`value` around the last two axes."""


class ReflectionPad1d(_Pad, rank=1):
    """A mirror image around the last axis."""

    _mode = "reflect"


class ReflectionPad2d(_Pad, rank=2):
    """A mirror image around the last two axes."""

    _mode = "reflect"


class ReplicationPad1d(_Pad, rank=1):
    """Copies of the edge around the last axis."""

    _mode = "replicate"


class ReplicationPad2d(_Pad, rank=2):
    """Copies of the edge around the last two axes."""

    _mode = "replicate"
