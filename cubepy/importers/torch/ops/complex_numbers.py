"""Complex values between ops, as rotary embeddings use them. Each is a pair of real tensors."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

from cubepy.dsl.mathematics import cos, hypot, sin
from cubepy.dsl.types import ScalarType
from cubepy.importers.torch.graph import Op
from cubepy.importers.torch.ops import creation, indexing, shapes  # noqa: F401 - whose ops are lifted here
from cubepy.importers.torch.registry import OPS
from cubepy.tensors import Tensor
from cubepy.tensors.ops import axes, joining
from cubepy.tensors.ops.creation import zeros_like


@dataclasses.dataclass(frozen=True)
class Complex:
    real: Tensor
    imag: Tensor

    @property
    def shape(self) -> tuple[int, ...]:
        return self.real.shape


def _product(a: Any, b: Any) -> Complex:
    a, b = (a, b) if isinstance(a, Complex) else (b, a)
    if not isinstance(b, Complex):
        return Complex(a.real * b, a.imag * b)
    return Complex(a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real)


def _converted(x: Any, *, dtype: Any = None) -> Any:
    """`dtype` is cubepy's only if the result is real."""
    if not isinstance(x, Complex):
        return Complex(x * 1.0, zeros_like(x * 1.0))
    return x if not isinstance(dtype, ScalarType) else hypot(x.real, x.imag) if dtype.is_bool else x.real


def _lifted(op: Op) -> Op:
    def function(x: Complex, *args: Any, **keywords: Any) -> Complex:
        return Complex(op.function(x.real, *args, **keywords), op.function(x.imag, *args, **keywords))

    return dataclasses.replace(op, function=function)


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "view_as_complex.default": lambda x: Complex(x[..., 0], x[..., 1]),
    "view_as_real.default": lambda x: joining.stack([x.real, x.imag], -1),
    "complex.default": lambda real, imag: Complex(*axes.broadcast_arrays(real, imag)),
    "polar.default": lambda size, angle: Complex(size * cos(angle), size * sin(angle)),
    "abs.default": lambda x: hypot(x.real, x.imag),
    "mul.Tensor": _product,
}
_REARRANGING = "view.default _unsafe_view.default permute.default unsqueeze.default squeeze.dims expand.default"
_REARRANGING += " slice.Tensor select.int index.Tensor alias.default clone.default detach.default"

COMPLEX_OPS = {
    **{f"aten.{name}": Op(function, keywords=frozenset()) for name, function in _FUNCTIONS.items()},
    **{f"aten.{name}": _lifted(OPS[f"aten.{name}"]) for name in _REARRANGING.split()},
    **{name: OPS[name] for name in ("aten.sym_size.int", "aten._assert_tensor_metadata.default")},
    "aten._to_copy.default": Op(_converted, keywords=frozenset({"dtype"})),
}
