"""How many elements a unit of an elementwise kernel takes, and in which order."""

_SECTOR_BYTES = 32  # the least that a GPU reads from memory
_MANY_ELEMENTS, _WIDE_ROW = 1 << 16, 32  # below which a core's cache keeps a sector until all of it has been used


def vector_lanes(element_bytes: int) -> int:
    """16-byte accesses, but no more than 8 lanes: each lane is a copy of the formula."""
    return 8 if element_bytes <= 2 else 4


def band_height(size: int, row_vectors: int, element_bytes: int) -> int | None:
    """The rows that units go down together to read a transposed operand, if that is worth it."""
    return _SECTOR_BYTES // max(2, element_bytes) if size >= _MANY_ELEMENTS and row_vectors >= _WIDE_ROW else None


def gathered_part(row_vectors: int) -> tuple[int, int]:
    """The vectors that each unit of a gather moves, and the units that share a position. Long rows find it once."""
    return (4, 32) if row_vectors >= 96 else (1, 1)
