"""Joins drafts into a bundle's contents: each kernel and weight once, and scratch buffers that all the plans share."""

from __future__ import annotations

import itertools
from collections.abc import Mapping

from cubepy.deploy.format.contents import ALIGNMENT, FAULT_BUFFER, Buffer, Contents, Kernel, Plan, Step, aligned
from cubepy.deploy.planning import Draft
from cubepy.dsl.ir.nodes import TOKEN_PARAMETER
from cubepy.dsl.passes.launch import fold_cubes
from cubepy.runtime.replay.capture import Captured
from cubepy.runtime.replay.replay import share_buffers


def link(drafts: Mapping[int, Draft], notes: Mapping[str, str]) -> Contents:
    """The drafts are given by batch size."""
    layouts = [_scratch(draft) for draft in drafts.values()]
    # The k-th largest buffer of each plan is the same buffer.
    ranked = itertools.zip_longest(*(sizes for _, sizes in layouts), fillvalue=0)
    linker = _Linker([Buffer(ALIGNMENT), *(Buffer(aligned(max(1, *sizes))) for sizes in ranked)])
    plans = [
        linker.plan(batch_size, draft, {slot: FAULT_BUFFER + 1 + rank for slot, rank in ranks.items()})
        for (batch_size, draft), (ranks, _) in zip(drafts.items(), layouts, strict=True)
    ]
    return Contents(notes, tuple(linker.buffers), tuple(linker.kernels), tuple(plans))


def _scratch(draft: Draft) -> tuple[dict[int, int], list[int]]:
    """For each slot that is not constant, which buffer it lives in; and those buffers' sizes, largest first."""
    ports = dict.fromkeys(port.buffer for port in (*draft.inputs, *draft.outputs) if port.buffer not in draft.constants)
    homes, sizes = share_buffers([[step] for step in draft.steps], draft.sizes, {*ports, *draft.constants})
    for slot in ports:
        homes[slot] = len(sizes)
        sizes.append(draft.sizes[slot])
    order = sorted(range(len(sizes)), key=lambda home: -sizes[home])
    ranks = {home: rank for rank, home in enumerate(order)}
    return {slot: ranks[home] for slot, home in homes.items()}, [sizes[home] for home in order]


class _Linker:
    def __init__(self, scratch: list[Buffer]) -> None:
        self.buffers = scratch
        self.kernels: list[Kernel] = []
        self._weights: dict[bytes, int] = {}

    def plan(self, batch_size: int, draft: Draft, places: dict[int, int]) -> Plan:
        used = {port.buffer for port in draft.outputs}.union(*(step.slots for step in draft.steps))
        places |= {slot: self.weight(data) for slot, data in sorted(draft.constants.items()) if slot in used}
        inputs, outputs = (
            tuple(port._replace(buffer=places[port.buffer]) for port in ports)
            for ports in (draft.inputs, draft.outputs)
        )
        return Plan(inputs, outputs, tuple(self.step(step, places) for step in draft.steps), batch_size)

    def weight(self, data: bytes) -> int:
        if data not in self._weights:
            self._weights[data] = len(self.buffers)
            stored = data.rstrip(b"\0")
            self.buffers.append(Buffer(aligned(len(data) or 1), stored.ljust(aligned(len(stored), 4), b"\0")))
        return self._weights[data]

    def step(self, step: Captured, places: Mapping[int, int]) -> Step:
        program, scalars = step.program, step.scalars.copy()
        if program.pipeline not in self.kernels:
            self.kernels.append(program.pipeline)
        kernel, buffers = self.kernels.index(program.pipeline), [places[slot] for slot in step.slots]
        if program.reports:
            scalars[TOKEN_PARAMETER] = kernel + 1
            buffers.append(FAULT_BUFFER)
        packed = program.pack(scalars)
        if program.spills:
            buffers, packed = [*buffers, self.weight(packed)], b""
        return Step(kernel, *fold_cubes(step.cubes), tuple(buffers), packed)
