"""Lowers tile instructions to the scalars, vectors and fragments of single units.

`simplifying` cleans up the tile IR, `planning` chooses the cube and the method of each product, `assignment` gives
each tile its layouts, and `lowering` writes what one unit does.
"""

from cubepy.dsl.tiles.lowering import lower_tiles
from cubepy.dsl.tiles.machine import Machine

__all__ = ["Machine", "lower_tiles"]
