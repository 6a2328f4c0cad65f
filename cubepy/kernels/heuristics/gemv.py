"""The groups and splits of matmuls without tiles, and when a GEMV computes its own row."""

from __future__ import annotations

from cubepy.backends.driver import Limits
from cubepy.kernels.heuristics.occupancy import has_registers, largest_group, power_of_two_from, resident_units
from cubepy.kernels.matmul.packed_gemv import BLOCK, NEIGHBOURS, PackedGemv
from cubepy.kernels.matmul.weight_formats import WeightFormat, numbers_for

MAX_ROWS = 4  # or columns, up to which a tile would be nearly empty
MAX_PACKED_ROWS = 8  # up to which unpacking costs more than what a tile would save
FUSED_GROUP_SIZE = 32
_SHORTEST_SPLIT = 16  # loads for each unit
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


def packed_methods(rows: int, columns: int, depth: int, form: WeightFormat, limits: Limits) -> list[PackedGemv]:
    """The likeliest first. More columns for a unit share its loads of inputs, and leave fewer units to fill the GPU."""
    units, blocks = fused_cube_size(limits), depth // BLOCK
    words = sum(-(-numbers_for(BLOCK, field) * field.bits // 32) for field in form.fields)

    def fits(method: PackedGemv) -> bool:
        registers = method.unit_columns * (words + rows + 8) + 8 * rows
        shared_bytes = 4 * rows * method.columns * (method.group_size + 4)
        return shared_bytes <= limits.max_shared_bytes and (
            method.unit_columns == 1 or has_registers(limits, registers)
        )

    def rank(method: PackedGemv) -> tuple[float, int]:
        """Below a quarter of the resident units, too few loads are in flight. Units beyond the last block idle."""
        size, busy = method.group_size, blocks / (-(-blocks // method.group_size) * method.group_size)
        filling = min(1, 4 * columns // method.unit_columns * size / resident_units(limits))
        return -filling * busy / (3 + rows + 2 * rows / method.unit_columns), size

    sizes = [size for size in (NEIGHBOURS, 16, 32, 64, 128) if size <= units]
    return sorted(
        filter(fits, (PackedGemv(max(1, rows), units, size, each) for size in sizes for each in (4, 2, 1))), key=rank
    )


def is_worth_fusing(depth: int, columns: int, limits: Limits) -> bool:
    """Once the cubes do not all run at once, to compute the row in each costs more than it saves."""
    return depth in _FUSED_DEPTHS and 1 < columns <= resident_units(limits) // FUSED_GROUP_SIZE


def fused_cube_size(limits: Limits) -> int:
    return largest_group(limits, 256)


def overflow_check_group_size(elements: int, depth: int, cube_size: int, limits: Limits) -> int:
    """Each unit should have at least 64 terms to add."""
    return power_of_two_from(min(cube_size, resident_units(limits) // elements, depth // 64))
