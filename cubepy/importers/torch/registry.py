"""An op is a function that takes an ATen op's positional arguments, with their defaults filled in.

Of the keyword-only arguments it gets those that it names. `dtype` is always that of its first result, as the device
holds it, and `place` is the `Place`. Whatever it returns is converted to the dtype that PyTorch would give. One with
several results may give a function for any of them, which is called only if that result is used.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from cubepy.importers.torch.graph import Kind, Op

Function = TypeVar("Function", bound=Callable[..., Any])

OPS: dict[str, Op] = {}

# A name with no overload stands for these, which differ only in whether an argument is a tensor or a number.
_PLAIN_OVERLOADS = ("default", "Tensor", "Scalar", "Tensor_Tensor", "Tensor_Scalar", "Scalar_Tensor")


class Unsupported(Exception):
    """Raised by an op's `prepare`, with the words that follow the op's name."""


def op(names: str, kind: Kind = Kind.COMPUTES, **traits: Any) -> Callable[[Function], Function]:
    """`names` has spaces between such as `add`, `max.dim` and `prims::iota`."""

    def register(function: Function) -> Function:
        parameters = inspect.signature(function).parameters.values()
        keywords = frozenset(each.name for each in parameters if each.kind is each.KEYWORD_ONLY)
        for name in names.split():
            full = name.replace("::", ".") if "::" in name else f"aten.{name}"
            overloads = [full] if "." in name else [f"{full}.{overload}" for overload in _PLAIN_OVERLOADS]
            OPS.update(dict.fromkeys(overloads, Op(function, kind, keywords, **traits)))
        return function

    return register
