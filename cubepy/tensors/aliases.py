"""Which tensors would share memory in NumPy, so that a write through a view can reach its base.

Reading needs none of this: a view is a value like any other, and keeps the contents that it was taken with.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

from cubepy.errors import ArgumentError
from cubepy.kernels.layout import Layout, Shape
from cubepy.runtime.sizes.symbols import proving
from cubepy.tensors.graph import Rearranging

ViewStep = tuple[Rearranging, Any, Shape]  # how a view is taken: the primitive, its setting, and the base's shape

_STALE = (
    "this view is out of date: the tensor that it came from has been written since. "
    "Take the view again, or write to a `.copy()` of it."
)
CAME_OUT = (
    "this view came out of a cb.jit or cb.checkpoint function, so a write to it cannot reach the tensor that it came "
    "from. Take the view outside the function, or write to a `.copy()` of it."
)


class Alias:
    """A tensor's place in a tree of views. It does not keep the tensor alive, so a small view holds no large base.

    A root with a `refusal` cannot be written.
    """

    __slots__ = ("base", "base_version", "refusal", "step", "tensor", "version")

    def __init__(self, tensor: Any, base: Alias | None = None, step: ViewStep | None = None, refusal: str = "") -> None:
        self.tensor, self.refusal = weakref.ref(tensor), refusal
        self.base: Any = base
        self.step: Any = step
        self.version = 0  # counts the tensor's writes
        self.base_version = base.version if base else 0

    @property
    def is_view(self) -> bool:
        return self.base is not None or bool(self.refusal)

    @property
    def is_stale(self) -> bool:
        return bool(self.base_version != self.base.version)

    def lineage(self) -> list[Alias]:
        """From the tensor that would own the memory down to this one."""
        chain = [self]
        while chain[-1].base is not None:
            chain.append(chain[-1].base)
        chain.reverse()
        owner, layout = 0, None
        for k, alias in enumerate(chain[1:], 1):
            with proving():
                proven = _stepped(layout, alias.step)
            layout = proven or _stepped(layout, alias.step)  # which may depend on a variable size
            if layout is None:  # a reshape that no strides can express is a copy, as in NumPy
                owner = k
        return chain[owner:]

    def writable_lineage(self) -> list[Alias]:
        """The same, if a write may pass along it."""
        chain = self.lineage()
        if chain[0].refusal:
            raise ArgumentError(chain[0].refusal)
        if any(alias.is_stale for alias in chain[1:]):
            raise ArgumentError(_STALE)
        # The base of a view that was taken under a mode has another alias outside it.
        if any((tensor := alias.tensor()) is not None and tensor._alias is not alias for alias in chain):
            raise ArgumentError(CAME_OUT)
        return chain


def _stepped(layout: Layout | None, step: ViewStep) -> Any:
    primitive, setting, shape = step
    return primitive.layout(layout.reshaped(shape) if layout else Layout.dense(shape), setting)


def require_independent(writer: str, written: Sequence[Any], used: Sequence[Any]) -> None:
    """For what writes several tensors at once, or sees none of its writes reach their bases until it ends."""
    owners: set[Alias] = set()
    for view in written:
        if view._is_view:
            owner, *_ = chain = view._alias.writable_lineage()
            bases = {id(alias.tensor()) for alias in chain[:-1]}
            if owner in owners or not bases.isdisjoint(map(id, used)):
                raise ArgumentError(
                    f"{writer} writes a view, and also uses the tensor that it came from or writes another view of it. "
                    "Pass that tensor alone, and index it inside."
                )
            owners.add(owner)
