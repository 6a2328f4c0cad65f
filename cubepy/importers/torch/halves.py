"""Which values are rounded after `net.to(cb.f16)` of a model that was traced in f32.

The casts with which such a model guards its norms and losses did nothing then, and are not in its graph. So matmuls and
convolutions read halves, and all else computes in f32, up to the next of them or the model's outputs.
"""

from __future__ import annotations

from collections.abc import Iterable

from cubepy.importers.torch.graph import Kind, Program, Step, slots_in


def _multiplied_by(step: Step) -> set[int]:
    return {slot for k in step.op.operands for slot in slots_in(step.args[k])}


def mark_rounded(program: Program, wide_outputs: Iterable[int] = ()) -> None:
    """Marks the values to round where they are made, so that few are stored in f32."""
    multiplied, wide = set[int](), set(wide_outputs)
    for step in reversed(program.steps):
        step.is_rounded = step.slot in multiplied or step.slot not in wide
        if step.op.kind is Kind.MOVES:
            multiplied.update(step.reads() if step.slot in multiplied and step.op.is_view else ())
            wide.update(() if step.is_rounded else step.reads())
        else:
            multiplied |= _multiplied_by(step)
            wide |= set(step.reads()) - _multiplied_by(step)
