"""Joins plans into a bundle's contents: each kernel and weight once, and scratch buffers that all the plans share."""

from __future__ import annotations

import itertools
import struct
from collections.abc import Mapping, Sequence

from cubepy.deploy.format.contents import ALIGNMENT, FAULT_BUFFER, Buffer, Contents, Kernel, Variant, aligned
from cubepy.deploy.work import WORK_NOTE, work_note
from cubepy.dsl.ir.nodes import TOKEN_PARAMETER
from cubepy.dsl.passes.launch import fold_cubes
from cubepy.runtime.program import Program
from cubepy.runtime.replay.memory import share_buffers
from cubepy.runtime.replay.plan import Dispatch, Plan


def link(variants: Sequence[Variant], notes: Mapping[str, str]) -> Contents:
    """Their plans have programs, a buffer for each value, and bytes as their constants."""
    layouts = [_scratch(variant.plan) for variant in variants]
    # The k-th largest buffer of each plan is the same buffer.
    ranked = itertools.zip_longest(*(sizes for _, sizes in layouts), fillvalue=0)
    linker = _Linker([Buffer(ALIGNMENT), *(Buffer(aligned(max(1, *sizes))) for sizes in ranked)])
    linked = tuple(
        variant._replace(plan=linker.plan(variant.plan, {k: FAULT_BUFFER + 1 + rank for k, rank in ranks.items()}))
        for variant, (ranks, _) in zip(variants, layouts, strict=True)
    )
    for variant in linked:
        variant.plan.sizes = [buffer.size for buffer in linker.buffers]
    notes = {**notes, WORK_NOTE: work_note(variants)}
    return Contents(notes, tuple(linker.buffers), tuple(linker.kernels), linked)


def _scratch(plan: Plan[Program]) -> tuple[dict[int, int], list[int]]:
    """For each value that is not constant, which buffer it lives in; and those buffers' sizes, largest first."""
    ends = dict.fromkeys(k for k in (*plan.inputs, *plan.outputs) if k not in plan.constants)
    homes, sizes = share_buffers([[dispatch] for dispatch in plan.dispatches], plan.sizes, {*ends, *plan.constants})
    for value in ends:
        homes[value] = len(sizes)
        sizes.append(plan.sizes[value])
    order = sorted(range(len(sizes)), key=lambda home: -sizes[home])
    ranks = {home: rank for rank, home in enumerate(order)}
    return {value: ranks[home] for value, home in homes.items()}, [sizes[home] for home in order]


class _Linker:
    def __init__(self, scratch: list[Buffer]) -> None:
        self.buffers = scratch
        self.kernels: list[Kernel] = []
        self._weights: dict[bytes, int] = {}

    def plan(self, plan: Plan[Program], places: dict[int, int]) -> Plan[int]:
        used = plan.used.union(plan.outputs)
        places |= {value: self.weight(data) for value, data in sorted(plan.constants.items()) if value in used}
        inputs, outputs = (tuple(places[value] for value in values) for values in (plan.inputs, plan.outputs))
        return Plan([], [self.dispatch(each, places) for each in plan.dispatches], inputs, outputs)

    def weight(self, data: bytes) -> int:
        if data not in self._weights:
            self._weights[data] = len(self.buffers)
            stored = data.rstrip(b"\0")
            self.buffers.append(Buffer(aligned(len(data) or 1), stored.ljust(aligned(len(stored), 4), b"\0")))
        return self._weights[data]

    def dispatch(self, dispatch: Dispatch[Program], places: Mapping[int, int]) -> Dispatch[int]:
        program, scalars = dispatch.program, dispatch.scalars.copy()
        if program.pipeline not in self.kernels:
            self.kernels.append(program.pipeline)
        kernel, buffers = self.kernels.index(program.pipeline), [places[value] for value in dispatch.buffers]
        if program.reports:
            scalars[TOKEN_PARAMETER] = kernel + 1
            buffers.append(FAULT_BUFFER)
        packed = program.pack(scalars)
        if program.spills:
            buffers, packed = [*buffers, self.weight(packed)], b""
        words = [word for (word,) in struct.iter_unpack("<I", packed)]
        return Dispatch(kernel, tuple(buffers), words, fold_cubes(dispatch.cubes))
