"""A module's attribute may hold a *stored weight*, which is not one plain tensor, and still read as a tensor."""

from __future__ import annotations

import functools
from typing import Any, NoReturn

from cubepy.errors import DTypeError
from cubepy.tensors import Tensor


class StoredWeight:
    """A module whose `forward` gives the weight: a pending tensor, which matmuls and look-ups never have to store."""

    def forward(self) -> Tensor:
        raise NotImplementedError

    def _record_parts(self) -> list[Tensor]:
        """The tensors that hold its rows, if records have it as one matrix."""
        return []

    def _read(self) -> WeightRead:
        value = self.forward()
        read = WeightRead._of(value._node, value._vertex)
        read.source = self
        return read


class WeightRead(Tensor):
    """It remembers its source, so that `head.weight = table.weight` ties the two."""

    __slots__ = ("source",)
    source: Any

    def _bind(self, node: Any) -> NoReturn:
        raise DTypeError(
            f"this weight is kept as a {type(self.source).__name__}, and cannot be written in place. "
            "Assign a new nn.Parameter to its attribute, or use load_state_dict."
        )


def as_stored(value: Any) -> Any:
    return value.source if isinstance(value, WeightRead) else value


class _Attribute:
    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, module: Any, owner: type) -> Any:
        if module is None:
            return self
        if self._name not in vars(module):
            raise AttributeError(f"{owner.__name__!r} object has no attribute {self._name!r}")
        held = vars(module)[self._name]
        return held._read() if isinstance(held, StoredWeight) else held

    def __set__(self, module: Any, value: Any) -> None:
        vars(module)[self._name] = value

    def __delete__(self, module: Any) -> None:
        del vars(module)[self._name]


@functools.cache
def reading(base: Any, name: str) -> Any:
    """The subclass in which that attribute may hold a stored weight. Other modules' attributes stay quick to read."""
    if isinstance(getattr(base, name, None), _Attribute):
        return base
    return type(base.__name__, (base,), {"__module__": base.__module__, name: _Attribute(name)})
