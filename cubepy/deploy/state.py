"""A bundle's state: the tensors that any of its entries writes. Each has one buffer, which all plans share."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from cubepy.errors import ExportError
from cubepy.runtime.program import COPY
from cubepy.runtime.replay.plan import Dispatch, Plan


def require_separate(written: Collection[Any], read: Collection[Any]) -> None:
    aliases = {alias for each in read if (alias := each._alias) is not None}
    for each in written:
        if each._alias is not None and not aliases.isdisjoint(each._alias.lineage()[:-1]):
            raise ExportError(
                f"the model writes a view of shape {each.shape}, and also uses the tensor that it is a view of. "
                "Take the view inside the function."
            )


def store_finals(plan: Plan, finals: Mapping[int, int], held: Collection[int]) -> None:
    """Makes each buffer of state end with the value that `finals` has for it. `held` are all weights and state."""
    finals = {own: final for own, final in finals.items() if own != final}
    _compute_in_place(plan, finals, {*held, *plan.inputs, *plan.constants})
    finals = {own: final for own, final in finals.items() if own != final}

    def copy(source: int, destination: int) -> int:
        if plan.sizes[source]:
            plan.dispatches.append(Dispatch(COPY, (source, destination), [], plan.sizes[source]))
        return destination

    # An old value may be a result, or the new value of other state.
    wanted = {*plan.outputs, *finals.values()}
    saved = {own: copy(own, plan.add_buffer(plan.sizes[own])) for own in finals if own in wanted}
    plan.outputs = tuple(saved.get(output, output) for output in plan.outputs)
    for own, final in finals.items():
        copy(saved.get(final, final), own)


def _compute_in_place(plan: Plan, finals: dict[int, int], given: Collection[int]) -> None:
    """A new value that is begun after the last use of the old one needs no buffer of its own."""
    uses = [(buffer, k) for k, dispatch in enumerate(plan.dispatches) for buffer in dispatch.buffers]
    first, last, wanted = dict(reversed(uses)), dict(uses), {*plan.outputs, *finals.values()}
    homes = {
        final: own
        for own, final in finals.items()
        if final not in given and own not in wanted and last.get(own, -1) < first.get(final, -1)
    }

    def moved(buffers: Collection[int]) -> tuple[int, ...]:
        return tuple(homes.get(buffer, buffer) for buffer in buffers)

    plan.dispatches[:] = [each._replace(buffers=moved(each.buffers)) for each in plan.dispatches]
    plan.outputs = moved(plan.outputs)
    finals.update(zip(list(finals), moved(finals.values()), strict=True))
