"""Finds sizes at which none of a function's plans holds."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from cubepy.runtime.sizes.algebra import MAX_ENUMERATED, grid
from cubepy.runtime.sizes.symbols import Symbols

_MAX_BOXES = 4096


class Undecided(Exception):
    """The guards cut the sizes too finely to go through."""


def uncovered(plans: Sequence[Symbols]) -> tuple[int, ...] | None:
    """The dims are halved until bounds decide the guards, or until few enough sizes are left to try them all."""
    guarded = {k for plan in plans for guard in plan.guards for k in plan.dims_of(guard)}
    first = plans[0]
    ranges = [
        dim.sizes if k in guarded else range(size, size + 1)
        for k, (dim, size) in enumerate(zip(first.dims, first.traced, strict=True))
    ]
    boxes = [ranges]
    for _ in range(_MAX_BOXES):
        if not boxes:
            return None
        box = boxes.pop()
        if math.prod(map(len, box)) <= MAX_ENUMERATED:
            if (found := _among(plans, box)) is not None:
                return found
        elif not any(_holds_throughout(plan, box) for plan in plans):
            k = max(range(len(box)), key=lambda k: len(box[k]))
            half = len(box[k]) // 2
            boxes += ([*box[:k], part, *box[k + 1 :]] for part in (box[k][half:], box[k][:half]))
    raise Undecided


def _holds_throughout(plan: Symbols, box: Sequence[range]) -> bool:
    narrow = plan.within(
        [replace(dim, min=sizes[0], max=max(1, sizes[-1])) for dim, sizes in zip(plan.dims, box, strict=True)]
    )
    return all(narrow.bounds(guard)[0] > 0 for guard in plan.guards)


def _among(plans: Sequence[Symbols], box: Sequence[range]) -> tuple[int, ...] | None:
    axes = np.broadcast_arrays(*grid([np.array(sizes) for sizes in box]))
    left = np.ones(axes[0].shape, bool)
    for plan in plans:
        left &= ~np.all([np.ones_like(left), *map(plan.evaluator(axes, on_arrays=True), plan.guards)], axis=0)
    return tuple(int(axis[left][0]) for axis in axes) if left.any() else None
