"""An op is a function that takes a node's inputs in order and its attributes by name, with ONNX's defaults filled in.

An input arrives as a tensor, unless its annotation says otherwise. `Const[...]` gives Python numbers and lists, so an
attribute that a later opset made an input needs no second form. `Value` gives it as it is, known or not.
"""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

import numpy as np

from cubepy.dsl.annotations import ConstOf
from cubepy.dsl.types import I64
from cubepy.errors import DTypeError, OnnxError
from cubepy.importers.onnx.graph import Node
from cubepy.importers.onnx.values import Place, Value, Wide, read_back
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


class Input(NamedTuple):
    name: str = "input"
    is_const: bool = False
    is_value: bool = False

    @classmethod
    def of(cls, parameter: inspect.Parameter) -> Input:
        text = parameter.annotation if isinstance(parameter.annotation, str) else ""
        is_const = isinstance(parameter.annotation, ConstOf) or bool(re.match(r"(\w+\.)*Const\[", text))
        return cls(parameter.name, is_const, text == "Value")

    def argument(self, value: Value, place: Place) -> Any:
        if value is None or self.is_value:
            return value
        return read_back(value, f"its `{self.name}`").tolist() if self.is_const else place.tensor(value)


@dataclass(frozen=True)
class Op:
    function: Callable[..., Any]
    inputs: tuple[Input, ...]  # the last stands for any more
    takes_call: bool
    name: str = ""
    folds: bool = True
    is_opaque: bool = False  # its results are never known when planning
    is_users: bool = False
    inspects: tuple[int, ...] = ()  # the inputs of which it reads only the shape or dtype
    since: int = 0  # its oldest version
    refuses: tuple[str, ...] = ()  # attributes

    @classmethod
    def of(cls, function: Callable[..., Any], **traits: Any) -> Op:
        try:
            parameters = inspect.signature(function).parameters
        except ValueError:  # a built-in
            return cls(function, (Input(),), False, **traits)
        inputs = [Input.of(each) for each in parameters.values() if each.kind <= each.VAR_POSITIONAL]
        return cls(function, tuple(inputs) or (Input(),), "call" in parameters, **traits)

    @classmethod
    def of_user(cls, function: Callable[..., Any]) -> Op:
        op = cls.of(function, folds=False, is_opaque=True, is_users=True)
        return replace(op, takes_call=False, inputs=tuple(each._replace(is_value=False) for each in op.inputs))

    def parameter(self, position: int) -> Input:
        return self.inputs[min(position, len(self.inputs) - 1)]

    def apply(self, inputs: Sequence[Value], attributes: Mapping[str, Any], call: Call) -> tuple[Value, ...]:
        arguments = [self.parameter(k).argument(value, call.place) for k, value in enumerate(inputs)]
        if self.is_users:  # it may write what it is given, which other nodes also read
            arguments = [each.copy() if isinstance(each, Tensor) else each for each in arguments]
        result = self.function(*arguments, **attributes, **({"call": call} if self.takes_call else {}))
        results = result if isinstance(result, tuple) else (result,)
        if not all(isinstance(each, Tensor | Wide | np.ndarray | list | None) for each in results):
            raise DTypeError(f"an op returns a tensor or a tuple of them, not {result!r}")
        return results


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
