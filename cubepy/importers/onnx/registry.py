"""An op is a function that takes a node's inputs in order and its attributes by name, with ONNX's defaults filled in.

An input arrives as a tensor, unless its annotation says otherwise. `Const[...]` gives Python numbers and lists, so an
attribute that a later opset made an input needs no second form. `Value` gives it as it is, known or not. Numbers
that depend on variable sizes are symbols in a `Const[...]`, and a tensor in a `Value`, unless it is `Value | Symbolic`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from cubepy.dsl.types import I64
from cubepy.errors import OnnxError
from cubepy.importers.onnx.graph import Node, Op
from cubepy.importers.onnx.values import Place
from cubepy.tensors import Tensor

Function = TypeVar("Function", bound=Callable[..., Any])

OPS: dict[str, Op] = {}


class Call(NamedTuple):
    """What an op gets if it has a keyword `call`."""

    node: Node
    place: Place

    @property
    def version(self) -> int:
        return self.node.version

    def wants(self, output: int) -> bool:
        return any(self.node.outputs[output : output + 1])

    @property
    def rounds(self) -> bool:
        """Whether its result, if it is of halves, need not be wider."""
        return self.node.outputs[0] in self.node.rounded

    def as_indices(self, indices: Tensor) -> Tensor:
        """In the dtype that stands for int64."""
        return indices.astype(self.place.held(I64))


def op(*names: str, **traits: Any) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        OPS.update({name: Op.of(function, name=name, **traits) for name in names})
        return function

    return register


def one_of(attribute: str, value: Any, *choices: Any) -> Any:
    if value not in choices:
        raise OnnxError(f"`{attribute}` is one of {', '.join(map(repr, choices))}, not {value!r}")
    return value


def scalar(given: Any) -> Any:
    """Exporters write one number with no axes or with one."""
    if isinstance(given, list):
        if len(given) != 1:
            raise OnnxError(f"it needs one number, and got {given}")
        return scalar(given[0])
    return given
