"""A model, ready to run. Each value has a *slot*, a number that is unique across subgraphs and inlined functions."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from cubepy.dsl.types import HostArray

if TYPE_CHECKING:
    from onnx import TypeProto

    from cubepy.importers.onnx.ops.registry import Op

ABSENT = 0  # the slot of an optional input or output that is left out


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
    last_reads: list[int] = field(default_factory=list)  # dropped afterwards, which lets the ops on them fuse
    steers: bool = False  # whether a shape or a branch depends on it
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
