"""A model, ready to run. Each value has a *slot*, a number that is unique across subgraphs and inlined functions."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from onnx import TypeProto

from cubepy.dsl.annotations import ConstOf
from cubepy.dsl.types import HostArray
from cubepy.importers.onnx.values import Place, Value, read_back

ABSENT = 0  # the slot of an optional input or output that is left out


class OpInput(NamedTuple):
    name: str = "input"
    is_const: bool = False
    is_value: bool = False
    takes_symbols: bool = False

    @classmethod
    def of(cls, parameter: inspect.Parameter) -> OpInput:
        text = parameter.annotation if isinstance(parameter.annotation, str) else ""
        is_const = isinstance(parameter.annotation, ConstOf) or bool(re.match(r"(\w+\.)*Const\[", text))
        takes_symbols = text == "Value | Symbolic"
        return cls(parameter.name, is_const, text == "Value" or takes_symbols, is_const or takes_symbols)

    def argument(self, value: Value, place: Place) -> Any:
        if value is None or self.is_value:
            return value
        return read_back(value, f"its `{self.name}`").tolist() if self.is_const else place.tensor(value)


@dataclass(frozen=True)
class Op:
    """A function of tensors, and how to call it. `registry` has the conventions."""

    function: Callable[..., Any]
    inputs: tuple[OpInput, ...]  # the last stands for any more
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
            return cls(function, (OpInput(),), False, **traits)
        inputs = [OpInput.of(each) for each in parameters.values() if each.kind <= each.VAR_POSITIONAL]
        return cls(function, tuple(inputs) or (OpInput(),), "call" in parameters, **traits)

    @classmethod
    def of_user(cls, function: Callable[..., Any]) -> Op:
        op = cls.of(function, folds=False, is_opaque=True, is_users=True)
        return replace(op, takes_call=False, inputs=tuple(each._replace(is_value=False) for each in op.inputs))

    def parameter(self, position: int) -> OpInput:
        return self.inputs[min(position, len(self.inputs) - 1)]


@dataclass(eq=False)
class Node:
    op: Op
    label: str
    version: int  # the opset that last changed the op
    inputs: list[int]
    outputs: list[int]
    attributes: dict[str, Any]
    subgraphs: dict[str, Graph]
    typed_like: list[list[int]]  # for each output, the positions of the inputs whose dtype it has
    rounded: set[int] = field(default_factory=set)  # the outputs for which halves are enough
    is_32_bit: bool = False  # whether its result is surely no 64-bit integer, and so may wrap on any device
    limits: tuple[int, int] | None = None  # of quantized codes that are held in a wider dtype
    last_reads: list[int] = field(default_factory=list)  # dropped afterwards, which lets the ops on them fuse
    decides_shape: bool = False  # whether a shape or a branch depends on it
    folded: dict[Any, Any] = field(default_factory=dict)  # recent results, by their inputs

    def reads(self) -> set[int]:
        return set(self.inputs).union(*(graph.captures for graph in self.subgraphs.values()))


@dataclass(eq=False)
class Graph:
    inputs: list[int]
    nodes: list[Node]
    outputs: list[int]
    output_types: list[TypeProto]
    captures: set[int] = field(init=False)  # what it reads from outside

    def __post_init__(self) -> None:
        self.prune()

    def prune(self) -> None:
        """Drop the nodes that no output needs, and find where each value dies."""
        own = set(self.inputs).union(*(node.outputs for node in self.nodes)) - {ABSENT}
        needed, kept = set(self.outputs), []
        for node in reversed(self.nodes):
            node.outputs = [slot if slot in needed else ABSENT for slot in node.outputs]
            if any(node.outputs):
                reads = node.reads()
                node.last_reads = [slot for slot in reads if slot in own and slot not in needed]
                needed |= reads
                kept.append(node)
        self.nodes, self.captures = kept[::-1], needed - own

    def all_nodes(self) -> Iterator[Node]:
        for node in self.nodes:
            yield node
            for graph in node.subgraphs.values():
                yield from graph.all_nodes()


@dataclass(eq=False)
class Program:
    graph: Graph
    constants: dict[int, HostArray]

    def __deepcopy__(self, memo: object) -> Program:
        return self
