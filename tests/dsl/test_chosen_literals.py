"""An integer that is made of literals at run time never wraps into the type that it meets."""

import numpy as np
import pytest

import cubepy as cb
from cubepy import func

BYTES = np.array([0, 1, 7, 200, 255], np.uint8)


@cb.kernel
def each(function: cb.Const, x: cb.Array, out: cb.Array) -> None:
    i = cb.index()
    out[i] = function(x[i], x[i] > 1)


def results(function, values=BYTES, dtype=np.int32):
    out = np.zeros(len(values), dtype)
    each.forall(len(values))(func(function), values, out)
    return out.tolist()


def from_a_branch(x, c):
    step = 1
    if c:
        step = 1000
    return x + step


def into_a_variable(x, c):
    x = 1000 if c else 1
    return x


@func
def as_byte(value: cb.u8):
    return value


TOO_LARGE = {
    "if-else": lambda x, c: x + (1000 if c else 2000),
    "or": lambda x, c: x // (c or 1000),
    "where": lambda x, c: x % cb.where(c, 1, 1000),
    "table": lambda x, c: x + (1, 1000)[int(c)],
    "product": lambda x, c: x + (100 if c else 1) * 10,
    "negation": lambda x, c: x + abs(-(1000 if c else 1)),
    "extremes": lambda x, c: max(x, min(1000 if c else 1, 2000)),
    "vector": lambda x, c: (cb.vector(x, x) + (1000 if c else 1))[0],
    "annotation": lambda x, c: as_byte(1000 if c else 1),
    "store": lambda x, c: 1000 if c else 1,
    "branch": from_a_branch,
    "variable": into_a_variable,
}


@pytest.mark.parametrize("case", TOO_LARGE)
def test_a_choice_that_does_not_fit_is_refused(cpu, case):
    with pytest.raises(cb.CompileError, match="this may be 1000, which does not fit in u8"):
        results(TOO_LARGE[case], dtype=np.uint8)


def test_a_negative_choice_is_refused_beside_an_unsigned_integer(cpu):
    with pytest.raises(cb.CompileError, match="this may be -1, which does not fit in u32"):
        results(lambda x, c: x // (-1 if c else 1), BYTES.astype(np.uint32))


def hashed(x, c):
    total = 0
    for _ in range(3):
        total = total * 31 + x
    return total


FITTING = {
    "if-else": lambda x, c: x + (100 if c else 200),
    "quotient": lambda x, c: x + (1000 if c else 2000) // 10,
    "comparison": lambda x, c: x < (1000 if c else -1),
    "least": lambda x, c: min(x, 1000 if c else 0),
    "greatest": lambda x, c: max(x, -1 if c else 5),
    "loop": hashed,
}


@pytest.mark.parametrize("case", FITTING)
def test_choices_that_fit_behave_as_in_numpy(cpu, case):
    with np.errstate(over="ignore"):
        assert results(FITTING[case]) == [FITTING[case](x, x > 1) for x in BYTES]


def test_a_cast_wraps_a_choice(cpu):
    assert results(lambda x, c: cb.u8(1000 if c else -1)) == [255, 255, 232, 232, 232]


def by_a_count(x, c):
    count = 0
    for _ in range(257):
        count += 1
    return x % count + min(x, count) + (count if c else x)


def by_a_growing_step(x, c):
    step, total = 1, cb.i32(0)
    while step < 2000:
        total += x // step
        step *= 257
    return total


@pytest.mark.parametrize("function", [by_a_count, by_a_growing_step])
def test_a_count_stays_whole_beside_a_byte(device, function):
    assert results(function) == [function(x, x > 1) for x in BYTES.tolist()]


def test_a_count_cannot_replace_a_byte(cpu):
    def replaced(x, c):
        count = 0
        for _ in range(257):
            count += 1
        x = count
        return x

    with pytest.raises(cb.CompileError, match=r"`x` has been u8 .* and cannot become i32"):
        results(replaced)


def test_what_an_elementwise_op_makes_of_a_python_int_stays_whole(cpu):
    plain, scaled = cb.elementwise(lambda x, k: x % k), cb.elementwise(lambda x, k: x % (k * 2 if x else k))
    assert plain(cb.tensor(BYTES), 129).dtype is cb.u8
    assert scaled(cb.tensor(BYTES), 129).tolist() == BYTES.tolist()
