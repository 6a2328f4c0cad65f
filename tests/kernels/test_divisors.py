"""Division by multiplication, against Python's."""

import numpy as np

import cubepy as cb
from cubepy import Array, i32
from cubepy.kernels.divisors import Divisor, divisor


@cb.kernel
def divide(numbers: Array[i32], by: Divisor, out: Array[i32]) -> None:
    out[0, cb.index()], out[1, cb.index()] = by.divmod(numbers[cb.index()])


def test_quotients_are_exact_on_both_sides_of_every_multiple(device, rng):
    top = 2**31 - 1
    for value in (1, 2, 3, 7, 49, 641, 65535, 65537, 2**30, 2**30 + 1, top, *rng.integers(1, 10**6, 9).tolist()):
        multiples = np.append(rng.integers(0, top // value + 1, 50), [0, top // value]) * value
        numbers = np.clip(np.concatenate([multiples - 1, multiples, [top]]), 0, top)
        out = cb.zeros((2, len(numbers)), i32)
        divide.forall(len(numbers))(cb.tensor(numbers), divisor(value), out)
        np.testing.assert_array_equal(out.numpy(), np.divmod(numbers, value))
