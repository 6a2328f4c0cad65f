"""The order in which kernels run, chosen so that few values are alive at once."""

from __future__ import annotations

from collections import defaultdict

from cubepy.runtime.sizes.symbols import highest
from cubepy.tensors.schedule.fusion import Group
from cubepy.tensors.schedule.lowering import GIVEN, Op


def _bytes(ops: list[Op]) -> int:
    """Given values and results take their memory in any order."""
    return sum(highest(op.size) * op.dtype.size for op in ops if op.primitive is not GIVEN and not op.is_root)


def by_memory(groups: list[Group]) -> list[Group]:
    """The same order, except that a kernel which frees more than it fills runs as soon as it can.

    So a layer's weight gradient follows its input's, and does not keep its operands until the optimizer's turn.
    """
    readers: dict[Op, dict[Group, None]] = defaultdict(dict)  # that have yet to run
    for group in groups:
        for op in group.inputs:
            readers[op][group] = None
    awaited = {op for group in groups for op in group.outputs}
    ordered: dict[Group, None] = {}

    def pays(group: Group) -> bool:
        freed = _bytes([op for op in group.inputs if len(readers[op]) == 1])
        return awaited.isdisjoint(group.inputs) and freed > _bytes(group.outputs)

    for planned in groups:
        candidates = [planned]
        while candidates:
            group = candidates.pop()
            if group in ordered or not (group is planned or pays(group)):
                continue
            ordered[group] = None
            awaited.difference_update(group.outputs)
            for op in group.inputs:
                del readers[op][group]
            last_reads = [op for op in group.inputs if len(readers[op]) == 1]
            candidates += (reader for op in (*last_reads, *group.outputs) for reader in readers[op])
    return list(ordered)
