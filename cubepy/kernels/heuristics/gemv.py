"""The groups and splits of matmuls without tiles, and when a GEMV computes its own row."""

from __future__ import annotations

from cubepy.backends.driver import Limits
from cubepy.dsl.types import U32
from cubepy.kernels.heuristics.occupancy import (
    has_registers,
    is_timed,
    largest_group,
    power_of_two_from,
    resident_units,
)
from cubepy.kernels.matmul.integer_row import QUADS, has_byte_codes
from cubepy.kernels.matmul.packed_gemv import NEIGHBOURS, PackedGemv
from cubepy.kernels.matmul.packing import Packed
from cubepy.kernels.matmul.weight_formats import BLOCK, code_fields, numbers_for

MAX_ROWS = 4  # or columns, up to which a tile would be nearly empty
MAX_PACKED_ROWS = 8  # up to which unpacking costs more than what a tile would save
FUSED_GROUP_SIZE = 32
_SHORTEST_SPLIT = 16  # loads for each unit
PARTIAL_BYTES = 24  # for each unit: the most shared memory that the sums of one row take
_MOST_REGISTERS = 128  # beyond which too few units are resident to hide their loads
_MOST_TURNS = 4  # of a unit, where the GPU may be larger than it is thought to be. Each waits for memory.
_FUSED_DEPTHS = range(128, 4096 + 1)


def group_size(columns: int, loads: int, limits: Limits) -> int:
    """A small group wastes the least on adding up, and a large one keeps the GPU busy with few columns."""
    if loads <= 32:
        return 8
    if loads <= 128 and columns * 16 >= resident_units(limits):
        return 16
    return 128 if loads >= 512 and columns * 128 <= 2 * resident_units(limits) else 32


def split_counts(units: int, loads: int, limits: Limits) -> list[int]:
    """The likeliest first. Split-K costs a second kernel, so it is for long sums that leave the GPU idle."""
    idle = resident_units(limits) // max(1, units)
    wanted = min(idle, loads // _SHORTEST_SPLIT) if loads > 2 * _SHORTEST_SPLIT else 1
    return list(dict.fromkeys(max(1, count) for count in (wanted, wanted // 4, wanted * 2, 1)))


def _integer_blocks(rows: int, depth: int, b: Packed, free_bytes: int, limits: Limits) -> int:
    """Sixteen bits would be too few for a layer of f32. The room is rounded up, so that depths share kernels."""
    suits, room = has_byte_codes(b.format) and b.dtype.is_half, -(-depth // (64 * BLOCK)) * 64
    is_in_words = all(b.arrays[each.array].dtype is U32 for each in b.sections[: len(code_fields(b.format))])
    fits = room * QUADS * 16 + PARTIAL_BYTES * fused_cube_size(limits) <= free_bytes
    return room if limits.has_integer_dots and rows <= 1 and suits and is_in_words and fits else 0


def packed_methods(rows: int, columns: int, depth: int, b: Packed, limits: Limits, taken: int = 0) -> list[PackedGemv]:
    """The likeliest first. More columns for a unit share its loads of inputs, and leave fewer units to fill the GPU.

    So many bytes of shared memory are `taken` already.
    """
    units, blocks, form = fused_cube_size(limits), depth // BLOCK, b.format
    room = _integer_blocks(rows, depth, b, limits.max_shared_bytes - taken, limits)
    words = sum(-(-numbers_for(BLOCK, field) * field.bits // 32) for field in form.fields)

    def fits(method: PackedGemv) -> bool:
        registers = method.unit_columns * (words + rows + 8) + 8 * rows
        shared_bytes = 4 * rows * method.columns * (method.group_size + 4)
        is_lean = registers <= _MOST_REGISTERS and has_registers(limits, registers)
        return shared_bytes <= limits.max_shared_bytes and (method.unit_columns == 1 or is_lean)

    def rank(method: PackedGemv) -> tuple[float, ...]:
        """Below a fifth of the resident units, too few loads are in flight. Units beyond the last block idle."""
        size, busy = method.group_size, blocks / (-(-blocks // method.group_size) * method.group_size)
        filling = min(1, 5 * columns // method.unit_columns * size / resident_units(limits))
        turns = 0 if is_timed(limits) else max(blocks / size, _MOST_TURNS)
        return -filling * busy / (3 + rows + 2 * rows / method.unit_columns), turns, size

    sizes = [size for size in (NEIGHBOURS, 16, 32, 64, 128) if size <= units]
    counts = (2, 1) if room else (4, 2, 1)  # integers are quick to load, so more columns would only take registers
    methods = (PackedGemv(max(1, rows), units, size, each, room) for size in sizes for each in counts)
    return sorted(filter(fits, methods), key=rank)


def is_worth_fusing(depth: int, columns: int, is_packed: bool, limits: Limits) -> bool:
    """Once the cubes do not all run at once, to compute the row in each costs more than it saves.

    A cube takes more columns of packed weights.
    """
    return depth in _FUSED_DEPTHS and 1 < columns <= resident_units(limits) // FUSED_GROUP_SIZE << is_packed


def fused_cube_size(limits: Limits) -> int:
    return largest_group(limits, 256)


def fused_weights_held(depth: int, weight_bytes: int, limits: Limits) -> int:
    """Those that each unit has on their way while the row is made."""
    return 64 if weight_bytes == 2 and depth > 32 * FUSED_GROUP_SIZE and has_registers(limits, 96) else 32


def overflow_check_group_size(elements: int, depth: int, cube_size: int, limits: Limits) -> int:
    """Each unit should have at least 64 terms to add."""
    return power_of_two_from(min(cube_size, resident_units(limits) // elements, depth // 64))
