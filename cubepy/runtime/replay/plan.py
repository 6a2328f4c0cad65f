"""A plan: dispatches over numbered buffers, which can run again and again with no Python between them.

The scheduler makes one for each graph, `cb.jit` and export for a whole function, and linking turns them into a bundle.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from cubepy.runtime.program import COPY, Program
from cubepy.runtime.sizes.symbols import highest


class Dispatch(NamedTuple):
    program: Program
    buffers: tuple[int, ...]
    scalars: list[Any]
    cubes: Any  # their number, which may be a `Size`, or a raw kernel's `RawLaunch`
    label: str = ""  # the tensor ops that it computes


@dataclass(repr=False, eq=False)
class Plan:
    """`kernels` names each dispatch of a call, and `memory` is the bytes of its temporaries and results."""

    sizes: list[int] = field(default_factory=list)  # of each buffer, in bytes, at their upper bounds
    dispatches: list[Dispatch] = field(default_factory=list)
    inputs: tuple[int, ...] = ()  # buffers that each run is given
    outputs: tuple[int, ...] = ()
    state: tuple[int, ...] = ()  # inputs that most runs have in common, such as weights
    overwritten: tuple[int, ...] = ()  # inputs and state that a run updates in place, and so must have to itself
    constants: dict[int, Any] = field(default_factory=dict)  # buffers that the plan holds, with their contents
    external: set[int] = field(default_factory=set)  # those among them that something else changes too
    reports: int | None = None  # the report buffer, if a dispatch looks into it
    table: int | None = None  # the buffer from which kernels read variable sizes, if any does
    words: list[Any] = field(default_factory=list)  # the sizes that it holds
    memory: int = 0

    def add_buffer(self, size: int) -> int:
        self.sizes.append(highest(size))
        return len(self.sizes) - 1

    @property
    def used(self) -> set[int]:
        return {buffer for dispatch in self.dispatches for buffer in dispatch.buffers}

    @property
    def kernels(self) -> tuple[str, ...]:
        return tuple(_name(dispatch) for dispatch in self.dispatches if dispatch.program is not COPY)

    def __str__(self) -> str:
        lines = (f"{sum(self.sizes[k] for k in each.buffers):>15,} B  {_name(each)}" for each in self.dispatches)
        return "\n".join([f"{len(self.kernels)} kernels, {self.memory:,} bytes", *lines])

    __repr__ = __str__


def _name(dispatch: Dispatch) -> str:
    return f"{dispatch.program}: {dispatch.label}" if dispatch.label else str(dispatch.program)


def accesses(dispatch: Dispatch) -> tuple[set[int], set[int]]:
    """The buffers that it only reads, and those that it writes."""
    written = {dispatch.buffers[k] for k, _ in dispatch.program.writes}
    return set(dispatch.buffers) - written, written
