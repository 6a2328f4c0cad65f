"""Joins plans into a bundle's contents: each kernel and weight once, and scratch buffers that all the plans share."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from cubepy.deploy.format.contents import (
    ALIGNMENT,
    FAULT_BUFFER,
    Buffer,
    Contents,
    Entry,
    Kernel,
    Kind,
    Port,
    Step,
    TensorSpec,
    Variant,
    aligned,
)
from cubepy.deploy.format.source import BLOCK_BYTES
from cubepy.deploy.work import work_of
from cubepy.dsl.ir.nodes import TOKEN_PARAMETER
from cubepy.runtime.replay.memory import share_buffers
from cubepy.runtime.replay.plan import Dispatch, Plan
from cubepy.runtime.sizes.dims import Dim
from cubepy.runtime.sizes.symbols import Symbols
from cubepy.runtime.sizes.table import Table


@dataclass
class Unlinked:
    """Its plan has programs, a buffer for each value, and bytes as its constants."""

    plan: Plan
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    state: Mapping[int, int] = field(default_factory=dict)  # for a plan's buffer, its number in the bundle's state
    symbols: Symbols | None = None  # of its variable sizes


class UnlinkedEntry(NamedTuple):
    name: str
    returns: str
    dims: tuple[Dim, ...]
    variants: Sequence[Unlinked]


def link(entries: Sequence[UnlinkedEntry], notes: Mapping[str, str], state: Sequence[Buffer] = ()) -> Contents:
    layouts = [_scratch(variant) for entry in entries for variant in entry.variants]
    # The k-th largest buffer of each plan is the same buffer.
    ranked = itertools.zip_longest(*(sizes for _, sizes in layouts), fillvalue=0)
    linker = _Linker([Buffer(ALIGNMENT), *(Buffer(aligned(max(1, *sizes))) for sizes in ranked)], state)
    ranks = (ranks for ranks, _ in layouts)
    linked = tuple(
        Entry(name, returns, dims, tuple(linker.variant(each, next(ranks)) for each in variants))
        for name, returns, dims, variants in entries
    )
    return Contents(notes, tuple(linker.buffers), tuple(linker.kernels), linked)


def holding(kind: Kind, data: bytes) -> Buffer:
    """The zeros at its end take no room in the file."""
    view, end = memoryview(data), len(data)
    while end and not np.frombuffer(view[max(0, end - BLOCK_BYTES) : end], np.uint8).any():
        end = max(0, end - BLOCK_BYTES)
    start = max(0, end - BLOCK_BYTES)
    end = aligned(start + len(data[start:end].rstrip(bytes(1))), 4)
    return Buffer(aligned(len(data) or 1), kind, view[:end] if end <= len(data) else data.ljust(end, bytes(1)))


def _scratch(variant: Unlinked) -> tuple[dict[int, int], list[int]]:
    """For each value of one run, which buffer it lives in; and those buffers' sizes, largest first."""
    plan, lasting = variant.plan, {*variant.plan.constants, *variant.state}
    given = (*plan.inputs, *plan.outputs, plan.table)
    ends = dict.fromkeys(k for k in given if k is not None and k not in lasting)
    homes, sizes = share_buffers([[dispatch] for dispatch in plan.dispatches], plan.sizes, {*ends, *lasting})
    for value in ends:
        homes[value] = len(sizes)
        sizes.append(plan.sizes[value])
    order = sorted(range(len(sizes)), key=lambda home: -sizes[home])
    ranks = {home: rank for rank, home in enumerate(order)}
    return {value: ranks[home] for value, home in homes.items()}, [sizes[home] for home in order]


class _Linker:
    def __init__(self, scratch: Sequence[Buffer], state: Sequence[Buffer]) -> None:
        self.buffers, self._first_state = [*scratch, *state], len(scratch)
        self.kernels: list[Kernel] = []
        self._weights: dict[bytes, int] = {}

    def variant(self, unlinked: Unlinked, ranks: Mapping[int, int]) -> Variant:
        with unlinked.symbols.active() if unlinked.symbols else contextlib.nullcontext():
            return self._variant(unlinked, ranks)

    def _variant(self, unlinked: Unlinked, ranks: Mapping[int, int]) -> Variant:
        plan, table = unlinked.plan, Table(unlinked.symbols)
        used = plan.used.union(plan.outputs)
        places = {value: FAULT_BUFFER + 1 + rank for value, rank in ranks.items()}
        places |= {value: self._first_state + number for value, number in unlinked.state.items()}
        places |= {value: self.weight(data) for value, data in sorted(plan.constants.items()) if value in used}

        def ports(specs: Sequence[TensorSpec], values: Sequence[int]) -> tuple[Port, ...]:
            return tuple(
                Port(name, dtype, places[value], tuple(table.number(size) for size in shape))  # type: ignore[arg-type]
                for (name, shape, dtype), value in zip(specs, values, strict=True)
            )

        inputs, outputs = ports(unlinked.inputs, plan.inputs), ports(unlinked.outputs, plan.outputs)
        words = tuple(map(table.number, plan.words))
        steps = tuple(self.step(each, places, table) for each in plan.dispatches)
        sizes_buffer = 0 if plan.table is None else places[plan.table]
        return Variant(table.expressions, table.guards, sizes_buffer, words, inputs, outputs, steps)

    def weight(self, data: bytes) -> int:
        if data not in self._weights:
            self._weights[data] = len(self.buffers)
            self.buffers.append(holding(Kind.WEIGHT, data))
        return self._weights[data]

    def step(self, dispatch: Dispatch, places: Mapping[int, int], table: Table) -> Step:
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
        return Step(kernel, table.number(dispatch.cubes), table.number(work_of(dispatch)), tuple(buffers), packed)
