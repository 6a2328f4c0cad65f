"""`cb.Dim`: a named size of some inputs' axes, with its bounds."""

from __future__ import annotations

import numbers
from dataclasses import KW_ONLY, dataclass, field

from cubepy.dsl.types import I32
from cubepy.errors import ArgumentError, ShapeError


@dataclass(frozen=True)
class Dim:
    """A size that varies from call to call, from `min` to `max`. Axes that share a `Dim` have the same size."""

    name: str
    _: KW_ONLY
    min: int = 1
    max: int
    multiple_of: int = 1
    sizes: range = field(init=False, repr=False, compare=False)  # all that it allows

    def __post_init__(self) -> None:
        if not (isinstance(self.name, str) and self.name and self.name.isprintable()):
            raise ArgumentError(f"a Dim's name is a string of printable characters, not {self.name!r}")
        for name, lowest in (("min", 0), ("max", 1), ("multiple_of", 1)):
            value = getattr(self, name)
            if not isinstance(value, numbers.Integral) or not lowest <= int(value) <= I32.highest:
                raise ArgumentError(
                    f"`{name}` of Dim {self.name!r} is an integer from {lowest} to {I32.highest:,}, not {value!r}"
                )
            object.__setattr__(self, name, int(value))
        first = self.min + -self.min % self.multiple_of
        object.__setattr__(self, "sizes", range(first, self.max + 1, self.multiple_of))
        if not self.sizes:
            raise ArgumentError(f"Dim {self.name!r} has no sizes, since there is none {self.bounds}")

    @property
    def bounds(self) -> str:
        """In words."""
        return f"from {self.min} to {self.max}" + f" in multiples of {self.multiple_of}" * (self.multiple_of > 1)

    def _require(self, size: int, where: str) -> None:
        if size not in self.sizes:
            raise ShapeError(f"`{self.name}` is {size} in {where}, and must be {self.bounds}")
