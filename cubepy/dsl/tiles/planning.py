"""Chooses a kernel's cube, how each product is made, and which operands get shared memory of their own."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from cubepy.dsl.ir import Block, If, Instruction, Memory, Module, Op, Space, instructions
from cubepy.dsl.ir.flows import flows_in, reached
from cubepy.dsl.ir.opcodes import PURE, WRITES
from cubepy.dsl.tiles import layouts
from cubepy.dsl.tiles.layouts import Layout, Shape, power_of_two
from cubepy.dsl.tiles.machine import Machine, MatrixUnits
from cubepy.dsl.types import F32, U32, ScalarType, TileType, element_of
from cubepy.errors import CompileError

MAX_ELEMENTS_PER_UNIT = 256
VECTOR_BYTES = 16
REGISTER_STEP = 4  # the depth that a product without matrix units takes at once
_ROW_UNITS = 16  # that share a row of sums which is reduced, so that they are in one plane
_SMALL_PLANE = 16  # Intel's and Mali's, whose units have 64 registers, and too few for a softmax between products
_MOST_HELD_HALVES = 64  # of a left operand, in each unit
_MIN_SCRATCH_BYTES = 4 << 10
_MAX_SCRATCH_BYTES = 16 << 10  # more would leave room for fewer cubes on a core


class Staged(NamedTuple):
    """A matrix in shared memory, whose lines run along `axis`."""

    memory: Memory
    start: int
    shape: Shape
    axis: int
    pitch: int

    @property
    def transposed(self) -> Staged:
        return self._replace(shape=self.shape[::-1], axis=1 - self.axis)

    @property
    def end(self) -> int:
        return self.start + self.shape[1 - self.axis] * self.pitch


def cell_of(dtype: ScalarType) -> ScalarType:
    """Values of up to 32 bits pass through shared memory as words, so that they can all use one array."""
    return dtype if dtype.size == 8 else U32


def pitch_of(width: int, cell: ScalarType) -> int:
    """A vector more than it needs, which staggers the lines over the banks."""
    lanes = VECTOR_BYTES // cell.size
    return -(-width // lanes) * lanes + lanes


@dataclass
class Product:
    layout: Layout  # of the sums
    matrix_units: MatrixUnits | None
    cell: ScalarType  # of the operands in shared memory
    step: int  # of depth
    shapes: tuple[Shape, Shape]  # of the operands, padded
    left_layout: Layout | None = None  # if the left operand stays in registers
    residents: dict[int, Staged] = field(default_factory=dict)  # by operand. The others go through scratch, in chunks.
    computed: set[int] = field(default_factory=set)  # the residents that are staged from registers, by the product
    streamed: set[int] = field(default_factory=set)  # those of the others that come straight from their arrays

    @property
    def transients(self) -> list[int]:
        return [k for k in (0, 1) if k not in self.residents and (k or self.left_layout is None)]

    def staged_axis(self, k: int, natural: int) -> int:
        """Fragments load either way. Without them, a unit reads a few rows or columns at one depth as a vector."""
        return natural if self.matrix_units else k

    @property
    def least_scratch(self) -> int:
        """The bytes for one step of the transient operands, whichever way they lie."""
        return sum(self.shapes[k][k] for k in self.transients) * pitch_of(self.step, self.cell) * self.cell.size


class Plan:
    def __init__(self, module: Module, machine: Machine) -> None:
        self.machine, self.is_roomy = machine, machine.registers > 128
        used = instructions(module.body)
        self._transposes = _transposes(module.body)
        self.written = {i.place for i in used if i.op in WRITES}
        tiles = [i for i in used if isinstance(i.type, TileType)]
        products = [i for i in tiles if i.op is Op.TILE_MATMUL]
        moved = [i.place.element.size for i in used if i.op in (Op.TILE_LOAD, Op.TILE_STORE)]
        self.lanes = min(8, VECTOR_BYTES // min(moved, default=4))
        on_units = {i: units for i in products if (units := _matrix_units_for(i, machine))}
        # Whole rows in each plane make row-wise work need no barrier, and let sums be the next product's operand.
        flows = flows_in(used, lambda i: i.args if isinstance(i.type, TileType) else ())
        results, sums = reached(flows, set(on_units)), reached(flows, set(products))
        self.reduces_rows = any(i.op is Op.TILE_REDUCE and i.detail[1] == 1 and i.args[0] in sums for i in tiles)
        self.by_rows = any(i.op in (Op.TILE_REDUCE, Op.TILE_MATMUL) and i.args[0] in results for i in tiles)
        # A kernel that asks nothing of planes leaves their size to the driver, which picks one that does not spill.
        uses_planes = bool(on_units) or any(i.op in (Op.TILE_REDUCE, Op.TILE_SCAN) for i in tiles)
        self.is_cramped = self.reduces_rows and not self.is_roomy and machine.plane_size == _SMALL_PLANE
        self.plane_size = machine.plane_size if on_units or (uses_planes and not self.is_cramped) else None
        self.units = self._choose_units(tiles, products, on_units)
        self.max_elements = self.units * MAX_ELEMENTS_PER_UNIT
        for tile in tiles:
            self._require_fit(tile)
        self.products = {
            i: self._on_matrix_units(i, on_units[i]) if i in on_units else self._in_registers(i) for i in products
        }
        self.cells = {U32, *(cell_of(i.type.element) for i in tiles)}
        has_partials = any(i.op in (Op.TILE_REDUCE, Op.TILE_SCAN, Op.TILE_ITEM, Op.ATOMIC) for i in used)
        self.partials = max(self.units, machine.shared_bytes // 64) * has_partials  # elements, for each kind of cell
        self.stagings: dict[Instruction, dict[Staged, set[int]]] = {}  # of slices, with the axes that products sum
        free = self._place_residents(machine.shared_bytes - sum(self.partials * cell.size for cell in self.cells))
        self.scratch_bytes = min(_MAX_SCRATCH_BYTES, self._each_scratch(free))

    def coalesced(self, shape: Shape, axis: int = 1) -> Layout:
        return layouts.coalesced(shape, self.units, self.lanes, axis)

    def refusal(self, instruction: Instruction, problem: str, advice: str) -> CompileError:
        assert instruction.location is not None
        return instruction.location.error(f"{problem} on {self.machine.label}", advice)

    def _choose_units(
        self, tiles: list[Instruction], products: list[Instruction], on_units: dict[Instruction, MatrixUnits]
    ) -> int:
        machine = self.machine
        largest = max((math.prod(i.type.shape) for i in tiles), default=1)
        sums = max((math.prod(i.type.shape) for i in products), default=0)
        roomy = min(128, machine.registers // 2)  # elements of one tile that a unit can hold beside the rest
        if on_units and self.by_rows and machine.plane_size:
            fragments = max(-(-i.type.shape[0] // units.sums.type.rows) for i, units in on_units.items())
            wanted = min(256, fragments * machine.plane_size)
        elif on_units:
            wanted = max(min(128, sums // 8), sums // power_of_two(roomy))
        elif products:
            wanted = max(min(128, sums // 4), min(256, sums // 16), sums // power_of_two(roomy // 2))
        else:
            wanted = max(min(256, largest // 8), 0 if self.is_roomy else min(512, largest // 16), largest // 32)
        wanted = max(
            wanted,
            0 if self.is_roomy else min(256, sums // 16),
            min(512, sums // 8) if self.is_cramped else 0,
            largest // power_of_two(roomy),
            32,
            machine.plane_size or 1,
        )
        return min(power_of_two(wanted), 1 << machine.max_units.bit_length() - 1)

    def _require_fit(self, tile: Instruction) -> None:
        (rows, columns), most = tile.type.shape, self.max_elements
        if rows * columns > most:
            side = 1 << math.isqrt(most).bit_length() - 1
            raise self.refusal(
                tile,
                f"a tile of {rows:,} by {columns:,} is too large for a cube",
                f"One may have {most:,} elements there, such as {side} by {most // side}. Loop over smaller slices.",
            )

    def _in_registers(self, product: Instruction) -> Product:
        row_units = min(self.plane_size or _ROW_UNITS, _ROW_UNITS) if self.reduces_rows else None
        layout = layouts.blocked(product.type.shape, self.units, row_units)
        step = REGISTER_STEP
        return Product(layout, None, cell_of(product.type.element), step, _padded(product, layout, step))

    def _on_matrix_units(self, product: Instruction, units: MatrixUnits) -> Product:
        plane_size, shape = self.machine.plane_size, product.type.shape
        assert plane_size is not None
        cells = -(-shape[0] // units.sums.type.rows), -(-shape[1] // units.sums.type.columns)
        planes, first_bit = self.units // plane_size, plane_size.bit_length() - 1
        down = min(planes, power_of_two(cells[0]))
        groups = (
            (down, min(planes // down, power_of_two(cells[1]))) if self.by_rows else layouts.balanced(cells, planes)
        )
        layout = layouts.grid(shape, units.sums.layout, first_bit, groups)
        plan = Product(
            layout, units, element_of(product.args[0].type), units.depth, _padded(product, layout, units.depth)
        )
        if self.by_rows and groups[1] == 1 and units.left is not None:
            left = layouts.grid(plan.shapes[0], units.left.layout, first_bit, groups)
            plan.left_layout = None if self._is_slice(product.args[0]) and left.size > _MOST_HELD_HALVES else left
        return plan

    def _each_scratch(self, free: int) -> int:
        cells = self.cells | {product.cell for product in self.products.values() if product.transients}
        return free // len(cells) // VECTOR_BYTES * VECTOR_BYTES

    def _place_residents(self, free: int) -> int:
        """An operand that is a slice can be staged where it is taken, or a turn ahead. Returns the bytes left.

        Without matrix units, one that was computed comes first. In chunks it would keep its registers to the last.
        """
        operands = [(i.args[k], product, k) for i, product in self.products.items() for k in product.transients]
        for operand, product, k in sorted(operands, key=lambda each: self._is_slice(each[0])):
            load: Any = operand if self._is_slice(operand) else None
            if load is None and product.matrix_units:
                continue
            shape, axis = product.shapes[k], product.staged_axis(k, load.detail.axis if load else 1)
            if load and self._share_staging(product, k, load, shape, axis):
                continue
            memory = Memory(f"{load.place.name}_tile" if load else "operand", Space.SHARED, product.cell)
            product.residents[k] = staged = Staged(memory, 0, shape, axis, pitch_of(shape[axis], product.cell))
            memory.length = staged.end
            left = free - memory.length * product.cell.size
            if self._each_scratch(left) < max(_MIN_SCRATCH_BYTES, *(p.least_scratch for p in self.products.values())):
                del product.residents[k]
                product.streamed.update([k] if load else [])
                continue
            free = left
            if load:
                self.stagings.setdefault(load, {})[staged] = {1 - k}
            else:
                product.computed.add(k)
        return free

    def _is_slice(self, operand: Any) -> bool:
        return getattr(operand, "op", None) is Op.TILE_LOAD and operand.place not in self.written

    def _share_staging(self, product: Product, k: int, load: Instruction, shape: Shape, axis: int) -> bool:
        """Whether the same elements, or their transpose, lie in shared memory already as this operand needs them."""
        for other, stagings in self.stagings.items() if load.detail.is_exact else ():
            is_flipped = self._transposes.get(load) is other or self._transposes.get(other) is load
            for staged, summed in stagings.items() if is_flipped or other is load else ():
                seen = staged.transposed if is_flipped else staged
                if (seen.shape, seen.axis, seen.memory.element) == (shape, axis, product.cell):
                    product.residents[k] = seen
                    summed.add(k if is_flipped else 1 - k)
                    return True
        return False


def _transposes(block: Block) -> dict[Instruction, Instruction]:
    """For a load, another that reads its transpose, with only arithmetic and loads between the two."""
    found: dict[Instruction, Instruction] = {}
    loads: dict[tuple[Any, ...], Instruction] = {}
    for each in block:
        if not isinstance(each, Instruction):
            loads = {}
            for inner in (each.then, each.otherwise) if isinstance(each, If) else [getattr(each, "body", [])]:
                found |= _transposes(inner)
        elif each.op is Op.TILE_LOAD:
            offset, down, across, rows, columns = each.args
            if other := loads.get((each.place, offset, across, down, columns, rows)):
                found[each] = other
            loads[each.place, *each.args] = each
        elif each.op not in PURE:
            loads = {}
    return found


def _matrix_units_for(product: Instruction, machine: Machine) -> MatrixUnits | None:
    dtype = element_of(product.args[0].type)
    return machine.find_matrix_units(dtype) if dtype in machine.fragments and product.type.element is F32 else None


def _padded(product: Instruction, layout: Layout, step: int) -> tuple[Shape, Shape]:
    left: Any = product.args[0].type
    depth = -(-left.shape[1] // step) * step
    return (layout.rows.extent, depth), (depth, layout.columns.extent)
