"""What a launch accepts, and how it names what it does not."""

import contextvars
import threading
from typing import TypeVar

import numpy as np
import pytest

import cubepy as cb
from cubepy import Array, Const, f16, f32, i32, u8

T = TypeVar("T")


@cb.kernel
def saxpy(a: f32, x: Array[f32], y: Array[f32]) -> None:
    i = cb.index()
    y[i] = a * x[i] + y[i]


@cb.kernel
def fill(out: Array[i32], value: i32, times: Const[int] = 1) -> None:
    out[cb.ABSOLUTE_POS] = value * times


@cb.kernel
def reverse(x: Array[T], out: Array[T]) -> None:
    out[cb.index()] = x[-1 - cb.index()]


@cb.kernel
def split(x: Array[f32], low: Array[f32], high: Array[f32]) -> None:
    i = cb.index()
    low[i], high[i] = x[i] - 1, x[i] + 1


def floats():
    return cb.ones(4)


def integers():
    return cb.zeros(4, i32)


MISTAKES = {
    "argument `x` of kernel `saxpy` must be an array of f32, not a tensor of i32": (
        lambda: saxpy.forall(4)(2.0, integers(), floats())
    ),
    "argument `x` of kernel `saxpy` must be an array of f32, not a NumPy array of complex128": (
        lambda: saxpy.forall(4)(2.0, np.ones(4, complex), floats())
    ),
    "argument `y` of kernel `saxpy` is written, so it must be exactly float32, not float64": (
        lambda: saxpy.forall(4)(2.0, floats(), np.ones(4))
    ),
    "argument `y` of kernel `saxpy` is written, but the array is read-only": (
        lambda: saxpy.forall(4)(2.0, floats(), np.broadcast_to(np.float32(1), 4))
    ),
    "argument `x` of kernel `saxpy` must be a tensor or a NumPy array, not a list": (
        lambda: saxpy.forall(1)(2.0, [1.0], floats())
    ),
    "argument `out` of kernel `reverse` must be an array of f32, not a tensor of i32": (
        lambda: reverse.forall(4)(floats(), integers())
    ),
    "argument `a` of kernel `saxpy` must be a number of type f32, not a tensor": (
        lambda: saxpy.forall(4)(floats(), floats(), floats())
    ),
    "argument `value` of kernel `fill` must be a number of type i32, not the float 1.5": (
        lambda: fill[1, 4](integers(), 1.5)
    ),
    "argument `value` of kernel `fill` is 2147483648, which does not fit in i32": lambda: fill[1, 4](integers(), 2**31),
    "argument `times` of kernel `fill` is `Const`, so it must be a constant int": lambda: fill[1, 4](
        integers(), 1, 0.5
    ),
    "kernel `saxpy` takes 3 arguments (a, x, y), and got 2: missing a required argument: 'y'": (
        lambda: saxpy.forall(4)(2.0, floats())
    ),
    "kernel `saxpy` takes 3 arguments (a, x, y), and got 4": lambda: saxpy.forall(4)(2.0, floats(), floats(), 1),
    "unexpected keyword argument 'z'": lambda: saxpy.forall(4)(2.0, floats(), floats(), z=1),
    "the cube size of kernel `fill` is 64 x 64 x 1 = 4096 units, and the": lambda: fill[1, (64, 64)](integers(), 1),
    "the cube size of kernel `fill` must be 1 to 3 integers from 1 up, not 0": lambda: fill[1, 0],
    "the cube count of kernel `fill` must be 1 to 3 integers from 0 up, not 2.5": lambda: fill[2.5, 4],
    "launch it as fill[cube_count, cube_dim](...), not with [4]": lambda: fill[4],
    "forall's shape of kernel `saxpy` must be one or more integers from 0 up, not -1": lambda: saxpy.forall(-1),
    "passes the limit of 2,147,483,647 indices": lambda: saxpy.forall(2**16, 2**16),
    "kernel `saxpy` needs a launch size": lambda: saxpy(2.0, floats(), floats()),
    "kernel `split` is given one array for two arguments that it writes": (
        lambda: split.forall(4)(floats(), *[floats()] * 2)
    ),
    "there is no target 'glsl'": lambda: saxpy.forall(4).emit("glsl", 2.0, floats(), floats()),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes_are_named(device, message):
    with pytest.raises(cb.LaunchError) as caught:
        MISTAKES[message]()
    assert message in str(caught.value)


def test_an_array_of_the_wrong_rank(cpu):
    with pytest.raises(cb.CompileError, match="`x` has 2 axes"):
        saxpy.forall(4)(2.0, cb.ones((2, 2)), floats())


def test_an_array_that_is_too_short(device):
    saxpy.forall(5)(2.0, cb.ones(5), floats())
    with pytest.raises(cb.BoundsError, match="index 4 is out of range for `y` of length 4"):
        device.sync()


def test_too_much_shared_memory(device):
    @cb.kernel
    def greedy(out: Array[f32], size: Const[int]) -> None:
        scratch = cb.shared(f32, size)
        scratch[cb.UNIT_POS] = 1
        out[0] = scratch[0]

    with pytest.raises(cb.LaunchError, match=f"bytes of shared memory, and .* {device.limits.max_shared_bytes:,}"):
        greedy[1, 1](floats(), device.limits.max_shared_bytes // 4 + 1)


def test_arguments_on_two_devices(vulkan):
    with pytest.raises(cb.DeviceError, match=r"arguments of kernel `saxpy` are on the cpu device .* the vulkan device"):
        saxpy.forall(4)(2.0, cb.ones(4, device="cpu"), floats())


def test_keywords_defaults_and_numpy_numbers(device):
    out = integers()
    fill[np.int64(2), 2](value=np.int16(3), out=out)
    fill[1, 2](out, 3, times=5)
    assert out.tolist() == [15, 15, 3, 3]


def test_empty_arrays_and_launches(device):
    @cb.kernel
    def lengths(x: Array[f32], out: Array[i32]) -> None:
        out[0] = 10 + len(x) + (int(x[0]) if len(x) else 0)

    empty, out = cb.zeros(0), integers()
    saxpy.forall(0)(2.0, empty, np.zeros(0, np.float32))
    fill[0, 4](out, 7)
    lengths.forall(1)(empty, out)
    assert (empty.tolist(), out.tolist()) == ([], [10, 0, 0, 0])


@pytest.mark.parametrize("dtype", [f16, u8], ids=str)
@pytest.mark.parametrize("length", [1, 3, 129])
def test_odd_lengths_of_narrow_types(device, dtype, length):
    x = cb.tensor(np.arange(length), dtype)
    out, host = cb.zeros(length, dtype), np.zeros_like(x.numpy())
    reverse.forall(length)(x, out)
    reverse.forall(length)(x.numpy(), host)
    assert out.tolist() == host.tolist() == list(range(length))[::-1]


@pytest.mark.parametrize("count", [65_535, 65_537, (3, 70_001), (1, 2, 66_000)], ids=str)
def test_more_cubes_than_a_grid_axis_allows(device, count):
    @cb.kernel
    def visit(seen: Array[i32]) -> None:
        cube = (cb.CUBE_POS_Z * cb.CUBE_COUNT_Y + cb.CUBE_POS_Y) * cb.CUBE_COUNT_X + cb.CUBE_POS_X
        cb.atomic_add(seen, cube, cb.CUBE_POS + 1)

    seen = cb.zeros(np.prod(count), i32)
    visit[count, 1](seen)
    np.testing.assert_array_equal(seen.numpy(), np.arange(seen.size) + 1)


def test_forall_past_the_grid_visits_each_index_once(device):
    @cb.kernel
    def visit(seen: Array[i32]) -> None:
        i, j = cb.index()
        seen[i, j] += i - j

    shape = (65_537, device._queue.driver.target.forall_units + 1)
    seen = cb.zeros(shape, i32)
    visit.forall(*shape)(seen)
    assert np.array_equal(seen.numpy(), np.arange(shape[0])[:, None] - np.arange(shape[1]))


def test_a_strided_numpy_array_is_written_back(device):
    table = np.ones((4, 3), np.float32)
    saxpy.forall(4)(2.0, np.arange(4.0), table[::-1, 1])
    assert table.tolist() == [[1, 7, 1], [1, 5, 1], [1, 3, 1], [1, 1, 1]]


@pytest.mark.parametrize("make", [cb.tensor, np.array])
def test_an_array_both_read_and_written_is_read_as_it_was(device, make):
    x = make(np.arange(3000, dtype=np.float32))
    reverse.forall(3000)(x, x)
    assert x.tolist() == list(range(3000))[::-1]


def test_more_scalars_than_push_constants_hold(device):
    @cb.kernel
    def gather(out: Array[i32], values: tuple[i32, ...]) -> None:
        for k, value in enumerate(values):
            out[k] += value

    out = cb.zeros(100, i32)
    for sign in (5, -2):
        gather.forall(1)(out, tuple(sign * k for k in range(100)))
    assert out.tolist() == list(range(0, 300, 3))


def test_threads_share_a_device(device):
    results = {}

    def work(k):
        x, y = cb.full(100, float(k)), cb.zeros(100)
        for _ in range(40):
            saxpy.forall(100)(1.0, x, y)
            y = y + 1
        results[k] = y.sum().item()

    threads = [threading.Thread(target=contextvars.copy_context().run, args=(work, k)) for k in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == {k: 4000 * (k + 1) for k in range(4)}
