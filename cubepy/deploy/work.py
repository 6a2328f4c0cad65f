"""How much work each step of a bundle is, by which players cut a run into submissions."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence

from cubepy.deploy.format.contents import Contents, Variant
from cubepy.runtime.profiling.metadata import LaunchMetadata, metadata_in

WORK_NOTE = "cubepy.work"
_FLOPS_PER_BYTE = 8  # that a phone does in the time that it moves one
# The flops of a unit where the note is silent. A kernel with shared memory is taken for a product.
_PRODUCT_UNIT, _PLAIN_UNIT = 1 << 16, 1 << 9


def work_note(unlinked: Sequence[Variant]) -> str:
    steps = (metadata_in(each.scalars) for variant in unlinked for each in variant.plan.dispatches)
    return " ".join(str(step.flops + _FLOPS_PER_BYTE * step.bytes) for step in steps)


def work_of_steps(contents: Contents) -> Iterator[LaunchMetadata]:
    """Through all of its plans."""
    stated = map(int, re.findall("[0-9]{1,18}", contents.notes.get(WORK_NOTE, "")))
    for step in (each for variant in contents.variants for each in variant.plan.dispatches):
        kernel = contents.kernels[step.program]
        guess = math.prod(step.cubes) * kernel.units * (_PRODUCT_UNIT if kernel.shared_bytes else _PLAIN_UNIT)
        yield LaunchMetadata(next(stated, 0) or guess)
