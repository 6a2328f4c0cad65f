"""The order in which kernels run, chosen so that few values are alive at once."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from cubepy.runtime.sizes.symbols import highest
from cubepy.tensors.graph import WithEpilogue
from cubepy.tensors.schedule.fusion import Group
from cubepy.tensors.schedule.lowering import GIVEN, Op

_NEARBY = 12  # kernels. From further on, results would wait too long for their readers.


def _bytes(ops: list[Op]) -> int:
    """Given values and results take their memory in any order."""
    return sum(highest(op.size) * op.dtype.size for op in ops if op.primitive is not GIVEN and not op.is_root)


def _first_factor(group: Group) -> Any:
    anchor = group.anchor
    return anchor.inputs[0][:2] if anchor and isinstance(anchor.primitive, WithEpilogue) else None


def by_memory(groups: list[Group]) -> list[Group]:
    """The same order, except that a kernel which frees more than it fills runs as soon as it can.

    So a layer's weight gradient follows its input's, and does not keep its operands until the optimizer's turn. Nearby
    products of one input, as for queries, keys and values, are brought together, since no barrier then parts them.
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

    def siblings(place: int) -> list[Group]:
        factor, nearby = _first_factor(groups[place]), groups[place + 1 : place + _NEARBY]
        return [each for each in nearby if factor and _first_factor(each) == factor and awaited.isdisjoint(each.inputs)]

    for place, planned in enumerate(groups):
        together = [planned] if planned in ordered else [planned, *siblings(place)]
        candidates = together[::-1]
        while candidates:
            group = candidates.pop()
            if group in ordered or not (group in together or pays(group)):
                continue
            ordered[group] = None
            awaited.difference_update(group.outputs)
            for op in group.inputs:
                del readers[op][group]
            last_reads = [op for op in group.inputs if len(readers[op]) == 1]
            candidates += (reader for op in (*last_reads, *group.outputs) for reader in readers[op])
            candidates += (each for each in reversed(together) if each not in ordered)
    return list(ordered)
