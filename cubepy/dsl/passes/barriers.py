"""Finds the barriers that need not order buffers, which is much dearer than shared memory alone."""

from __future__ import annotations

from collections import defaultdict

from cubepy.dsl.ir import Block, Instruction, Loop, Memory, Module, Op, Space, blocks_of, instructions
from cubepy.dsl.ir.opcodes import WRITES


def relax_barriers(module: Module) -> Module:
    """A barrier orders buffers if a written one may be accessed on both sides of it. Edits in place."""
    steps = _steps(module.body)
    touched: dict[Memory, list[int]] = defaultdict(list)
    written = set()
    for position, step in enumerate(steps):
        for access in step:
            if isinstance(access.place, Memory) and access.place.space is Space.BUFFER and access.place.argument >= 0:
                touched[access.place].append(position)
                written.update([access.place] * (access.op in WRITES))
    spans = [(touched[memory][0], touched[memory][-1]) for memory in written]
    for position, step in enumerate(steps):
        for barrier in step:
            if barrier.op is Op.BARRIER:
                barrier.detail = any(first <= position <= last for first, last in spans)
    return module


def _steps(block: Block) -> list[list[Instruction]]:
    """Instructions in the order in which they run. A whole loop is one step, as it has no order."""
    steps: list[list[Instruction]] = []
    for statement in block:
        if isinstance(statement, Instruction | Loop):
            steps.append(instructions([statement]))
        else:
            for inner in blocks_of(statement):
                steps += _steps(inner)
    return steps
