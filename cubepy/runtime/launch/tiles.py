"""What a `tiles` launch tells the compiler: how its arrays are aligned, and what its device is like."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from cubepy.backends.driver import GRANULE, Driver, Limits, largest_fragment
from cubepy.dsl.ir import Builder, Memory, Module, Op, Space, Value
from cubepy.dsl.ir.nodes import Geometry, TileGeometry
from cubepy.dsl.tiles.machine import FragmentLayout, Machine, MatrixUnits
from cubepy.dsl.types import BF16, F16, F32, I32, FragmentType, ScalarType, convert, to_storage
from cubepy.runtime.launch.arguments import HostArgument
from cubepy.runtime.profiles import find_profile
from cubepy.runtime.queue import Queue
from cubepy.runtime.sizes.symbols import always_equal
from cubepy.runtime.stream import Destination

_ALIGNMENTS = (8, 4)  # each is another compilation, so only those of whole vectors of halves and of floats
_SOFTWARE_REGISTERS = 16  # which asks for large cubes. LLVM takes minutes to compile a unit that holds many elements.


def aligned(geometry: TileGeometry, arrays: Sequence[Any]) -> TileGeometry:
    shapes = (array.array.shape if type(array) is HostArgument else array.shape for array in arrays)
    alignments = tuple(
        next((n for n in _ALIGNMENTS if shape and always_equal(shape[-1] % n, 0)), 1) for shape in shapes
    )
    return TileGeometry(geometry.cube, geometry.rank, geometry.is_part, alignments=alignments)


def _machine(label: str, limits: Limits, features: Sequence[str]) -> Machine:
    plane_size = limits.plane_size if "planes" in features else None
    return Machine(label, limits.max_units, limits.max_shared_bytes, limits.hardware.registers, plane_size)


def machine_of_profile(name: str) -> Machine:
    return _machine(f"the {name} profile", find_profile(name).limits, find_profile(name).features)


def machine_of(queue: Destination) -> Machine:
    limits, target = queue.limits, queue.target
    machine = _machine(queue.label, limits, target.features)
    if not isinstance(queue, Queue):
        return machine
    if queue.driver.is_software:
        machine = replace(machine, registers=_SOFTWARE_REGISTERS)
    # Metal's language has no documented way to reach a fragment's elements.
    has_fragments = "fragments" in target.features and target.language != "msl" and limits.hardware.has_matrix_units
    if not (has_fragments and machine.plane_size):
        return machine
    shapes = {dtype: shape for dtype in (F16, BF16) if (shape := largest_fragment(limits, dtype))}
    return replace(
        machine, fragments=shapes, find_matrix_units=lambda dtype: _matrix_units(queue, dtype, *shapes[dtype])
    )


@functools.cache
def _matrix_units(queue: Queue, dtype: ScalarType, rows: int, columns: int, depth: int) -> MatrixUnits | None:
    kinds = (
        FragmentType("a", dtype, rows, depth),
        FragmentType("b", dtype, depth, columns),
        FragmentType("sum", F32, rows, columns),
    )
    with queue.lock:
        left, sums = (_probe(queue.driver, kinds, k) for k in (0, 2))
    return sums and MatrixUnits(depth, sums, left)


def _probing(kinds: Sequence[FragmentType], k: int, lanes: int) -> Module:
    """A plane loads a fragment of positions as operand `k` of a product, and each lane writes the elements that it got.

    It writes -1 if a fragment made of those gives another product, as it would if a lane held more of them.
    """
    build, kind = Builder(), kinds[k]
    numbers, held = Memory("numbers", Space.BUFFER, kind.element), Memory("held", Space.BUFFER, F32, argument=1)

    def elements(fragment: Any) -> list[Value]:
        count = fragment.type.rows * fragment.type.columns // lanes
        return [build.emit(Op.FRAGMENT_EXTRACT, fragment.type.element, [fragment], n) for n in range(count)]

    def product(fragment: Value) -> list[Value]:
        ones = (build.emit(Op.FRAGMENT_FILL, each, [build.constant(each.element, 1)]) for each in kinds)
        return elements(
            build.emit(Op.FRAGMENT_MMA, kinds[2], [fragment if n == k else one for n, one in enumerate(ones)])
        )

    loaded = build.emit(Op.FRAGMENT_LOAD, kind, [build.constant(I32, n) for n in (0, kind.columns)], False, numbers)
    own = elements(loaded)
    pairs = zip(product(loaded), product(build.emit(Op.FRAGMENT_CONSTRUCT, kind, own)), strict=True)
    agrees = build.all_of([build.apply(Op.EQ, *pair) for pair in pairs])
    first = build.mul(build.emit(Op.POSITION, I32, detail="UNIT_POS_PLANE"), len(own))
    for n, element in enumerate(own):
        build.store(held, build.add(first, n), build.select(agrees, build.convert(element, F32), -1))
    return Module("find_fragment_layout", Geometry((lanes, 1, 1)), build.block)


def _probe(driver: Driver, kinds: Sequence[FragmentType], k: int) -> FragmentLayout | None:
    """No API says which lane holds which element of a fragment.

    This goes straight to the driver, since the launch that needs the answer may be captured or profiled.
    """
    kind, lanes = kinds[k], driver.limits.plane_size or 1
    size = kind.rows * kind.columns
    shader = driver.build(_probing(kinds, k, lanes))
    pipeline, found = driver.compile(shader, b"")[0], np.empty(size, np.float32)
    allocations = [driver.allocate(-(-found.nbytes // GRANULE) * GRANULE) for _ in range(2)]
    try:
        # Positions that the dtype has to round come back twice, and so give no layout.
        driver.write(allocations[0], to_storage(convert(np.arange(size), kind.element), kind.element).view(np.uint8))
        driver.record(pipeline, allocations, np.ones(len(shader.scalars), np.uint32).tobytes(), 1)
        driver.read([(allocations[1], found.view(np.uint8))])
    finally:
        for allocation in allocations:
            driver.free(allocation)
    return FragmentLayout.inferred(kind, found.astype(int).reshape(lanes, -1).tolist())
