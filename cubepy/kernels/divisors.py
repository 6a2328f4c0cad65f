"""Division by a number that the host knows, as a multiplication. GPUs take some thirty instructions to divide."""

from __future__ import annotations

from typing import Any, NamedTuple

from cubepy.dsl.annotations import i32, u32
from cubepy.dsl.function import func
from cubepy.dsl.polyfills.integers import high_product
from cubepy.runtime.sizes.symbols import maximum


class Divisor(NamedTuple):
    """Exact for numbers from 0 to 2**31 - 1, since the multiplier is rounded up by less than 2**-31 of a quotient."""

    value: i32
    multiplier: u32
    shift: u32

    @func
    def divmod(self, number: int) -> tuple[int, int]:
        quotient = i32(high_product(u32(number) * 2, self.multiplier) >> self.shift)
        return quotient, number - quotient * self.value


def divisor(value: int) -> Divisor:
    value = maximum(1, value)  # nothing is divided by an empty axis
    shift = (value - 1).bit_length()
    return Divisor(value, -(-(1 << 31 + shift) // value), shift)


@func
def unravel_by(number: int, sizes: tuple[Divisor, ...]) -> Any:
    """Row-major coordinates, for the sizes of all axes but the first."""
    coordinates: Any = (number,)
    for size in sizes[::-1]:
        coordinates = (*size.divmod(coordinates[0]), *coordinates[1:])
    return coordinates
