"""How much work each step of a bundle is, by which players cut a run into submissions."""

from __future__ import annotations

from cubepy.deploy.format.contents import Kernel
from cubepy.runtime.profiling.metadata import metadata_in
from cubepy.runtime.replay.plan import Dispatch

_FLOPS_PER_BYTE = 8  # that a phone does in the time that it moves one
# The flops of a unit where a step states none. A kernel with shared memory is taken for a product.
_PRODUCT_UNIT, _PLAIN_UNIT = 1 << 16, 1 << 9


def work_of(dispatch: Dispatch) -> int:
    stated = metadata_in(dispatch.scalars)
    return stated.flops + _FLOPS_PER_BYTE * stated.bytes


def guessed_work(kernel: Kernel, cubes: int) -> int:
    return cubes * kernel.units * (_PRODUCT_UNIT if kernel.shared_bytes else _PLAIN_UNIT)
