"""A stencil's gradient with no atomics: a kernel with a unit for each element, which gathers from those that read it.

For each offset, the unit replays the backward pass of the reader at that offset, and keeps only its own element's part.
The rest of that copy is dead code.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from cubepy.dsl.derivative import addresses
from cubepy.dsl.derivative.adjoints import Sweep
from cubepy.dsl.derivative.arguments import Arguments
from cubepy.dsl.derivative.decisions import decide_on_unmoved_values
from cubepy.dsl.derivative.gradient_path import GradientPath
from cubepy.dsl.derivative.jumps import JumpFree
from cubepy.dsl.derivative.recomputation import Recomputation, is_buffer
from cubepy.dsl.derivative.replays import HeldGradients, Replay
from cubepy.dsl.derivative.stencils import Numbers, Stencil, stencil_of
from cubepy.dsl.derivative.visibility import restore_visibility
from cubepy.dsl.gc_pause import gc_paused
from cubepy.dsl.ir import Builder, Constant, Instruction, Loop, Memory, Module, Op, Value, Variable, walk
from cubepy.dsl.ir.nodes import TileGeometry, buffers, instructions
from cubepy.dsl.ir.opcodes import WRITES
from cubepy.dsl.passes.dead_code import remove_dead_code
from cubepy.dsl.passes.scopes import dissolve_scopes
from cubepy.dsl.types import I32

# Estimates, in additions. Each atomic sum that is saved pays for so much repeated work; a linear stencil repeats 15.
_ATOMIC_COST = 32
_COSTS = {Op.GET: 0, Op.SET: 0, Op.PARAMETER: 0, Op.CONVERT: 0, Op.LOAD: 4, Op.DIV: 8, Op.MATH: 16, Op.POW: 32}


class Gather(NamedTuple):
    """It is launched over the array, and is right only if the forward launch is no longer along any axis."""

    module: Module
    shape: Numbers  # which of the launch's scalars are the array's lengths, for each axis of the launch
    inputs: Numbers  # the arrays whose values from before the launch it needs
    seeds: Numbers  # those whose gradients it reads
    is_complete: bool  # whether it writes every element, so that none needs zeroing


@gc_paused()
def gather(module: Module, wanted: int, seeded: Collection[int], arrays: int, scalars: int) -> Gather | None:
    """As `differentiate`, for one array. None unless that is a stencil's, and gathering is right and worth it."""
    geometry = module.geometry
    if not geometry.rank or isinstance(geometry, TileGeometry) or wanted in seeded:
        return None
    source = JumpFree(decide_on_unmoved_values(dissolve_scopes(module)))
    path = GradientPath(source.body, [wanted], seeded)
    accesses = [i for i in path.used if is_buffer(i.place) and i.place.argument == wanted and i in path.reversed]
    if addresses.are_private(accesses, geometry) or not (stencil := stencil_of(accesses, geometry.rank)):
        return None
    arguments = Arguments(Builder(), geometry, arrays, scalars)
    gradient = arguments.gradient(accesses[0].place)
    parts = {read: Variable("part", gradient.element) for read in stencil.reads.values()}
    held = functools.partial(HeldGradients, sums={load: parts[read] for load, read in stencil.reads.items()})
    sweep = Sweep(arguments, path, Recomputation(source, path), [wanted], held)
    restore_visibility(body := sweep.kernel())
    # Other units read what a replay would write, and nothing says how long a loop would take.
    if any(isinstance(s, Loop) or (isinstance(s, Instruction) and _writes_buffer(s)) for s in walk(body)):
        return None
    arguments = Arguments(build := Builder(), geometry, arrays, scalars)
    sums = {rest: Variable("sum", gradient.element) for _, rest in parts}
    originals: dict[Value, Any] = {}
    for total in sums.values():
        build.set(total, 0)
    for offset in dict.fromkeys(offset for offset, _ in parts):
        index = _reader(build, stencil, offset)
        with build.when(build.all_of([build.is_below(i, arguments.launch_length(k)) for k, i in enumerate(index)])):
            replay = Replay(build, body, index, set(sweep.variables.values()))
            replay.places |= {part: sums[rest] for (at, rest), part in parts.items() if at == offset}
            replay.block(body)
        originals |= {new: old for old, new in replay.values.items()}
    is_complete = _store(build, stencil, gradient, sums)
    kernel = remove_dead_code(replace(module, name=f"{module.name}_backward", body=build.block))
    used, bound = instructions(kernel.body), [memory.argument for memory in buffers(kernel.body)]
    if _cost(used) - _cost({originals.get(i, i) for i in used}) > _ATOMIC_COST * len(parts):
        return None
    shape = tuple(stencil.lengths[axis].detail for axis in stencil.axes)
    seeds = tuple(k - arrays for k in bound if k >= arrays and k != arrays + wanted)
    return Gather(kernel, shape, tuple(k for k in bound if k < arrays), seeds, is_complete)


def _writes_buffer(instruction: Instruction) -> bool:
    return instruction.op in WRITES and is_buffer(instruction.place)


def _cost(used: Iterable[Instruction]) -> int:
    return sum(_COSTS.get(each.op, 1) for each in used)


def _length(build: Builder, length: Any) -> Value:
    if isinstance(length, Constant):
        return build.constant(I32, length.value)
    return build.emit(Op.PARAMETER, I32, detail=length.detail)


def _reader(build: Builder, stencil: Stencil, offset: Numbers) -> list[Value]:
    """The index from which this offset leads to the unit's element. There is one at most, within the array's shape."""
    index = []
    for k, (axis, step) in enumerate(zip(stencil.axes, offset, strict=True)):
        own = build.emit(Op.POSITION, I32, detail=f"INDEX_{k}")
        index.append(build.sub(own, step))
        if step < 0 and stencil.wraps:  # the first units read the last elements
            past = build.sub(own, build.add(_length(build, stencil.lengths[axis]), step))
            index[k] = build.select(build.apply(Op.GE, past, 0), past, index[k])
    return index


def _store(build: Builder, stencil: Stencil, gradient: Memory, sums: dict[Numbers, Variable]) -> bool:
    """There is a sum for each constant index that is read. Returns whether those are all the elements."""
    others: Sequence[Any] = [length for axis, length in enumerate(stencil.lengths) if axis not in stencil.axes]
    for rest, total in sums.items():
        position, fitting, constants = build.zero(I32), [], iter(rest)
        for axis, length in enumerate(_length(build, each) for each in stencil.lengths):
            if axis in stencil.axes:
                index = build.emit(Op.POSITION, I32, detail=f"INDEX_{stencil.axes.index(axis)}")
            else:
                fitting.append(build.is_below(index := build.constant(I32, next(constants)), length))
            position = build.add(build.mul(position, length), index)
        with build.when(build.all_of(fitting)):
            build.store(gradient, position, build.get(total))
    if not all(isinstance(length, Constant) for length in others):
        return False
    return all(each in sums for each in itertools.product(*(range(length.value) for length in others)))
