"""A port's shape as people read it: numbers, the names of dims, and formulas in Python's syntax."""

from __future__ import annotations

from collections.abc import Sequence

from cubepy.deploy.format.contents import Entry, Port, TensorSpec, Variant
from cubepy.runtime.sizes.expressions import Operation

_ATOM = 4
# For each operation: its text, how tightly it binds, and how tightly its operands must bind to need no brackets.
_FORMS = {
    Operation.ADD: ("{} + {}", 1, 1, 1),
    Operation.MULTIPLY: ("{} * {}", 2, 2, 3),
    Operation.FLOOR_DIVIDE: ("{} // {}", 2, 2, 3),
    Operation.MIN: ("min({}, {})", _ATOM, 0, 0),
    Operation.MAX: ("max({}, {})", _ATOM, 0, 0),
    Operation.LESS: ("{} < {}", 0, 1, 1),
    Operation.BIT_LENGTH: ("({}).bit_length()", _ATOM, 0, 0),
    Operation.POWER_OF_TWO: ("2 ** {}", 3, _ATOM, 0),
}
_LONGEST = 200  # each expression can double the length of a formula


def specs_of(entry: Entry, variant: Variant, ports: Sequence[Port]) -> tuple[TensorSpec, ...]:
    formulas: list[tuple[int | str, int]] = []
    last = max((axis for port in ports for axis in port.shape), default=-1)
    for operation, left, right in variant.expressions[: last + 1]:
        if operation <= Operation.DIM:
            formulas.append((entry.dims[left].name if operation else left, _ATOM))
            continue
        form, binding, *needed = _FORMS[operation]
        operands = zip((formulas[left], formulas[right]), needed, strict=True)
        text = form.format(*(f"({x})" if own < least else x for (x, own), least in operands))
        if operation == Operation.ADD and isinstance(term := formulas[right][0], int) and term < 0:
            text = text.removesuffix(f"+ {term}") + f"- {-term}"
        formulas.append((text, binding) if len(text) <= _LONGEST else ("...", _ATOM))
    return tuple(TensorSpec(port.name, tuple(formulas[k][0] for k in port.shape), port.dtype) for port in ports)
