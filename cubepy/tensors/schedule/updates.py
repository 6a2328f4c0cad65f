"""Finds the small values to store ahead of an update, so that they do not make it copy the whole of its base."""

from __future__ import annotations

import math
from collections.abc import Container, Sequence
from typing import Any

from cubepy.runtime.sizes.symbols import highest
from cubepy.tensors.graph import Launching, Rearranging, Updating, WithEpilogue

_SMALL_SHARE = 4  # a part is small if its base has this many times its elements

Structure = Sequence[tuple[Any, ...]]  # as `in_order` gives it


def has_updates(structure: Structure) -> bool:
    return any(isinstance(entry[0], Updating) for entry in structure)


def owners_in(structure: Structure) -> list[int]:
    """For each place, that of the node which it is a view of, or its own."""
    owners: list[int] = []
    for place, (primitive, _, _, _, _, sources, *_) in enumerate(structure):
        owners.append(owners[sources[0]] if isinstance(primitive, Rearranging) else place)
    return owners


def _last_reads(structure: Structure, held: Container[int]) -> list[float]:
    """For each place, the latest at which a kernel may read it, given that fusion moves ops to their readers."""
    latest = [math.inf if place in held else 0 for place in range(len(structure))]
    for place, (primitive, _, _, _, _, sources, *_) in reversed(list(enumerate(structure))):
        stays = isinstance(primitive, Launching) and not isinstance(primitive, WithEpilogue)
        for source in sources:
            latest[source] = max(latest[source], place, 0 if stays else latest[place])
    return latest


def stored_ahead(structure: Structure, held: Container[int]) -> set[int]:
    """Operands that are views of their update's base, and small parts of a base that are needed after its update.

    Those at `held` places may be asked for at any time.
    """
    owners, latest = owners_in(structure), _last_reads(structure, held)
    found: set[int] = set()
    updates: dict[int, int] = {}  # the place of each base's first
    for place, (primitive, _, _, _, _, sources, *_) in enumerate(structure):
        if isinstance(primitive, Updating):
            updates.setdefault(base := owners[sources[0]], place)
            found.update(source for source in sources[1:] if owners[source] == base != source)

    def is_small(place: int, base: int) -> bool:
        return _SMALL_SHARE * highest(math.prod(structure[place][2])) <= highest(math.prod(structure[base][2]))

    for place, (primitive, _, _, _, _, sources, *_) in enumerate(structure):
        if type(primitive) not in (Rearranging, Launching) or (base := owners[sources[0]]) not in updates:
            continue
        if place < updates[base] < latest[place] and is_small(place, base) and not is_small(sources[0], base):
            found.add(place)
    return found
