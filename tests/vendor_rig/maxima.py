"""The ways in which a kernel comes to hold a signed maximum of a constant and a value that is known to be no greater.

Turnip 26.1 takes the value for the result. Each kernel here stores only if the result is the constant, so that a
driver with the fault is left with no store. `x[0]` stands for any number that the driver cannot know.
"""

import cubepy as cb
from cubepy import Array, i32

UNITS = 128


@cb.kernel(checked=False)
def by_range(x: Array[i32]):
    for k in range(cb.UNIT_POS, 256, UNITS):
        x[k] = 1


@cb.kernel(checked=False)
def by_max(x: Array[i32]):
    if max(cb.UNIT_POS, 256) != cb.UNIT_POS:
        x[cb.UNIT_POS] = 1


@cb.kernel
def by_checked_max(x: Array[i32]):
    """It keeps the stores with which it reports a fault."""
    if max(x[cb.UNIT_POS] & 15, 256) != x[cb.UNIT_POS] & 15:
        x[cb.UNIT_POS] = 1


@cb.kernel(checked=False)
def by_selection(x: Array[i32]):
    small, large = x[0] & 15, 256
    for _ in range(2):
        large = large if small < large else small
    if large != small:
        x[cb.UNIT_POS] = 1


@cb.kernel(checked=False)
def by_branch(x: Array[i32]):
    small, large = x[0] & 15, 256
    for _ in range(2):
        if large < small:
            large = small
    if large != small:
        x[cb.UNIT_POS] = 1


@cb.kernel(checked=False)
def by_comparisons(x: Array[i32]):
    small, other = x[0] & 15, x[1]
    if (other < small or other < 256) != (other < small):
        x[cb.UNIT_POS] = 1


KERNELS = {
    kernel.__name__.removeprefix("by_").replace("_", "-"): kernel
    for kernel in (by_range, by_max, by_checked_max, by_selection, by_branch, by_comparisons)
}
