"""A device built on the user's own wgpu-py device, and that device's buffers as arrays."""

import numpy as np
import pytest
import wgpu

import cubepy as cb
from cubepy import Array, f32
from tests import rigs

USAGE = wgpu.BufferUsage


@pytest.fixture(scope="module")
def wgpu_device():
    """With no optional features, as a renderer would ask for."""
    return rigs.open_device("wgpu")._queue.driver._device.adapter.request_device_sync()


@pytest.fixture
def theirs(wgpu_device):
    with cb.device(wgpu_device):
        yield wgpu_device


def buffer_of(device, values, usage=USAGE.STORAGE | USAGE.COPY_SRC | USAGE.COPY_DST):
    return device.create_buffer_with_data(data=np.asarray(values), usage=usage)


def contents(device, buffer, dtype=np.float32):
    return np.frombuffer(device.queue.read_buffer(buffer), dtype).tolist()


@cb.kernel
def lift(points: Array[f32], by: f32) -> None:
    points[cb.index(), 1] += by


@cb.kernel
def reverse(out: Array[f32], x: Array[f32]) -> None:
    out[cb.index()] = x[-1 - cb.index()]


def test_it_is_an_ordinary_wgpu_device_with_their_features(theirs, rng):
    device = cb.device(theirs)
    assert device is cb.device() is not cb.device("wgpu")
    assert (device.kind, device.features) == ("wgpu", frozenset())
    a = rng.integers(0, 4, (9, 9)).astype(np.float16)
    np.testing.assert_array_equal((cb.tensor(a) @ cb.tensor(a)).numpy(), a @ a)


def test_wgpu_work_and_launches_run_in_the_order_of_the_calls(theirs):
    buffer = buffer_of(theirs, np.zeros(7, np.float32))
    points = cb.wgpu_array(buffer, f32, (2, 3))
    lift.forall(2)(points, 1.0)
    assert contents(theirs, buffer) == [0, 1, 0, 0, 1, 0, 0]
    before = points.read()
    theirs.queue.write_buffer(buffer, 0, np.arange(7, dtype=np.float32))
    lift.forall(2)(points, 10.0)
    assert contents(theirs, buffer) == [0, 11, 2, 3, 14, 5, 6]
    assert before.tolist() == [[0, 1, 0], [0, 1, 0]]


@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.uint8])
def test_a_wgpu_write_leaves_the_rest_of_the_buffer_alone(theirs, dtype):
    buffer = buffer_of(theirs, np.full(8, 9, dtype), USAGE.STORAGE | USAGE.VERTEX)
    cb.wgpu_array(buffer, dtype, 3).write(cb.tensor([1, 2, 3]) * 2)
    assert cb.wgpu_array(buffer, dtype).read().tolist() == [2, 4, 6, 9, 9, 9, 9, 9]


def test_wgpu_arrays_are_bounds_checked_by_their_shape(theirs):
    buffer = buffer_of(theirs, np.zeros(6, np.float32))
    lift.forall(2)(cb.wgpu_array(buffer, f32, (1, 3)), 1.0)
    with pytest.raises(cb.BoundsError):
        cb.device().sync()
    assert contents(theirs, buffer) == [0, 1, 0, 0, 0, 0]


@cb.kernel
def double_quads(x: Array[f32]) -> None:
    x.vectors(4)[cb.index()] *= 2


def test_a_vector_may_not_pass_the_end_of_a_wgpu_array(theirs):
    buffer = buffer_of(theirs, np.ones(9, np.float32))
    double_quads.forall(2)(cb.wgpu_array(buffer, f32, 8))
    with pytest.raises(cb.LaunchError, match="Pad the array to a multiple of 16"):
        double_quads.forall(2)(cb.wgpu_array(buffer, f32, 6))
    assert contents(theirs, buffer) == [2] * 8 + [1]


def test_wgpu_mistakes_are_named_and_lose_nothing(theirs):
    buffer, pending = buffer_of(theirs, np.ones(4, np.float32)), cb.ones(2) + 1
    cb.realize(pending)
    with pytest.raises(cb.LaunchError, match="given twice"):
        reverse.forall(4)(cb.wgpu_array(buffer, f32), cb.wgpu_array(buffer, f32))
    with pytest.raises(ValueError, match="takes 20 bytes, and the buffer has 16"):
        cb.wgpu_array(buffer, f32, 5)
    with pytest.raises(ValueError, match=r"BufferUsage\.STORAGE"):
        cb.wgpu_array(buffer_of(theirs, np.ones(4), USAGE.VERTEX), f32)
    with pytest.raises(TypeError, match="not a ndarray"):
        cb.wgpu_array(np.ones(4), f32)
    with pytest.raises(cb.DeviceError, match="belongs to another wgpu device"):
        cb.wgpu_array(buffer, f32, device=cb.device("wgpu"))
    with pytest.raises(cb.DeviceError, match="not the cpu device"):
        cb.wgpu_array(buffer, f32, device=cb.device("cpu"))
    with pytest.raises(cb.LaunchError, match="is mapped"):
        cb.wgpu_array(theirs.create_buffer(size=4, usage=USAGE.STORAGE, mapped_at_creation=True), f32).read()
    array = cb.wgpu_array(buffer, f32)
    array.write([1, 2, 3, 4])
    buffer.destroy()
    with pytest.raises(cb.LaunchError, match="destroyed"):
        array.write([1, 2, 3, 4])
    assert pending.tolist() == [2, 2]


@cb.kernel(checked=False)  # so that it has nothing to report, which alone would keep it in every replay
def count_up(counts: Array[f32]) -> None:
    counts[cb.index()] += 1


def test_a_replay_reads_and_writes_their_buffer_in_every_call(theirs):
    buffer = buffer_of(theirs, np.float32([0, 10]))
    counts = cb.wgpu_array(buffer, f32)
    advance, look = cb.jit(lambda: count_up.forall(2)(counts)), cb.jit(lambda x: x + counts.read() * 2)
    for step in (1, 2, 3):
        advance()
        assert look(np.ones(2)).tolist() == [2 * step + 1, 2 * step + 21]
        assert contents(theirs, buffer) == [step, step + 10]
        advance()
        assert contents(theirs, buffer) == [step + 1, step + 11]  # submitted at once, as a launch on it is
        theirs.queue.write_buffer(buffer, 0, np.float32([step, step + 10]))
