"""The IR as JSON: the `cpu` device's shader language, so that it is cached as the others are.

Bundles hold it too. So a node's fields and an op's name may change only if `decode` goes on reading the old ones.
"""

from __future__ import annotations

import dataclasses
import enum
import json
from typing import Any

from cubepy.dsl.ir import Module, Op, Space, nodes
from cubepy.dsl.location import Location
from cubepy.dsl.target import Target
from cubepy.dsl.types import SCALAR_TYPES, FragmentType, ScalarType, VectorType

_NODES = (
    *(nodes.Constant, nodes.Instruction, nodes.Variable, nodes.Memory, nodes.Label, nodes.Geometry),
    *(nodes.If, nodes.Loop, nodes.Scope, nodes.Break, nodes.Continue, nodes.Return),
    *(Location, VectorType, FragmentType),
)
_MAKERS: dict[str, Any] = {
    **{cls.__name__: cls for cls in (*_NODES, Op, Space)},
    "ScalarType": SCALAR_TYPES.__getitem__,
    "tuple": lambda *items: items,
    "list": lambda *items: list(items),
    "plain": lambda value: value,
}


def emit(module: Module, target: Target) -> bytes:
    """A table of objects, each a class name and the rows of its fields, with the module last."""
    rows: list[list[Any]] = []
    numbers: dict[int, int] = {}

    def number(node: Any) -> int:
        if id(node) not in numbers:
            if isinstance(node, ScalarType | enum.Enum):
                row = [type(node).__name__, node.name if isinstance(node, ScalarType) else node.value]
            elif isinstance(node, _NODES):
                fields = dataclasses.fields(node) if dataclasses.is_dataclass(node) else ()
                row = [type(node).__name__, [number(getattr(node, field.name)) for field in fields]]
            elif isinstance(node, tuple | list):
                row = [type(node).__name__, [number(item) for item in node]]
            else:
                row = ["plain", node]
            numbers[id(node)] = len(rows)
            rows.append(row)
        return numbers[id(node)]

    number((module.name, module.geometry, module.body))
    return json.dumps(rows, separators=(",", ":")).encode()


def without_locations(code: bytes) -> bytes:
    """For a bundle, which should hold no paths or source."""
    rows, nothing = json.loads(code), ["plain", None]
    needed = {len(rows) - 1}
    for number in reversed(range(len(rows))):
        if number not in needed or rows[number][0] == Location.__name__:
            rows[number] = nothing
        elif isinstance(rows[number][1], list):
            needed.update(rows[number][1])
    return json.dumps(rows, separators=(",", ":")).encode()


def decode(code: bytes) -> Module:
    objects: list[Any] = []
    for kind, content in json.loads(code):
        make = _MAKERS[kind]
        objects.append(make(*(objects[row] for row in content)) if isinstance(content, list) else make(content))
    return Module(*objects[-1])
