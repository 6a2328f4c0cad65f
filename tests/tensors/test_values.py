"""A tensor is a handle to an immutable value, computed when it is needed."""

import copy
import sys

import numpy as np
import pytest

import cubepy as cb
from cubepy import Array, f32
from tests import rigs


@cb.kernel
def double(x: Array[f32]) -> None:
    x.flat[cb.index()] *= 2


@pytest.fixture
def launches(monkeypatch):
    """The names of the kernels that reach any queue."""
    from cubepy.runtime.queue import Queue

    names, dispatch = [], Queue.dispatch
    monkeypatch.setattr(Queue, "dispatch", lambda q, p, *rest: (names.append(p.shader.name), dispatch(q, p, *rest)))
    return names


def test_data_is_copied_in_and_out(device):
    values = np.arange(4, dtype=np.float32)
    x = cb.tensor(values)
    values[:] = 9
    x.numpy()[:] = 9
    assert x.tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize(
    "values",
    [np.arange(12).reshape(3, 4).T, np.arange(9.0)[::-2], np.arange(3, dtype=">f4"), np.float32(2), np.zeros((2, 0))],
    ids=["transposed", "reversed", "big-endian", "scalar", "empty"],
)
def test_any_numpy_layout_goes_in(device, values):
    np.testing.assert_array_equal(np.asarray(cb.tensor(values)), values)


def test_arrays_larger_than_the_staging_buffer(device, rng):
    values = rng.integers(0, 256, (17 << 20) + 3, np.uint8)
    assert np.array_equal(cb.tensor(values).numpy(), values)


@pytest.mark.parametrize("how", ["kernel", "item", "augmented"])
def test_what_was_derived_before_a_write_keeps_its_contents(device, how):
    x = cb.tensor([1.0, 2.0])
    realised_view = x.reshape(2, 1)
    cb.realize(realised_view)
    derived = [x + 0, x[:], x.copy(), x.detach(), copy.deepcopy(x), realised_view.reshape(2)]
    if how == "kernel":
        double.forall(2)(x)
    elif how == "item":
        x[:] = [2, 4]
    else:
        x *= 2
    assert x.tolist() == [2, 4]
    assert [earlier.tolist() for earlier in derived] == [[1, 2]] * 6


def test_a_kernel_writes_in_place_when_nothing_else_needs_the_value(device):
    x = cb.tensor(np.ones(1000))
    address = id(x._node.buffer)
    double.forall(1000)(x)
    assert id(x._node.buffer) == address
    assert x.sum().item() == 2000


INDICES = [np.s_[1], np.s_[-1, ::2], np.s_[..., None, 1:], np.s_[::-1, 3:0:-2, 2], np.s_[2:2], np.s_[1, 2, 3]]


@pytest.mark.parametrize("index", INDICES, ids=str)
def test_indexing_and_assignment(library_device, index):
    values = np.arange(60, dtype=np.int32).reshape(3, 4, 5)
    x = cb.tensor(values)
    np.testing.assert_array_equal(x[index].numpy(), values[index], strict=True)
    x[index] = -x[index]
    values[index] = -values[index]
    np.testing.assert_array_equal(x.numpy(), values)


def test_a_reshape_that_no_strides_can_express(library_device):
    values = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
    result = (cb.tensor(values) + 1).transpose(2, 0, 1).reshape(3, -1)[:, 1:] * 2
    np.testing.assert_array_equal(result.numpy(), (values + 1).transpose(2, 0, 1).reshape(3, -1)[:, 1:] * 2)


def test_an_index_out_of_range(cpu):
    with pytest.raises(cb.BoundsError, match="index 3 is out of range for axis 1 of length 3"):
        cb.ones((2, 3))[0, 3]


def test_ops_wait_until_needed_and_then_fuse(gpu, launches):
    x = cb.tensor([1.0, 2.0])
    y = cb.maximum(x * 2 - 3, 0) + x
    assert launches == []
    gpu.sync()
    assert launches == ["elementwise"]
    assert y.tolist() == [1, 3]
    assert launches == ["elementwise"]


def test_a_cached_schedule_takes_new_data_and_numbers(gpu):
    assert [(cb.tensor([float(k)]) * k + 1).item() for k in range(4)] == [1, 2, 5, 10]


def test_more_operands_than_one_kernel_can_bind(library_device):
    count = library_device.limits.max_buffers + 5
    assert sum(cb.tensor([k, 1]) for k in range(count)).tolist() == [count * (count - 1) // 2, count]


def test_a_loop_that_never_reads_back_stays_in_bounded_memory(device):
    before, total = device.memory_usage().used, cb.zeros(256)
    for _ in range(1500):
        total = total + cb.tensor(np.ones(256))
    assert device.memory_usage().used - before < 200 * 1024
    assert total.min().item() == 1500


@pytest.mark.parametrize("kind", ["cpu", "vulkan"])
def test_a_chain_of_pending_ops_holds_few_of_its_results_at_once(kind):
    rigs.open_device(kind)
    small = cb.device(kind, memory_limit=1 << 20)
    expected = np.zeros(25_000, np.float32)
    x = cb.tensor(expected, device=small)
    for k in range(60):
        x[k] = expected[k] = k
    np.testing.assert_array_equal(x.numpy(), expected)


def test_a_realised_view_outlives_the_memory_that_it_came_from(device):
    values = np.arange(16, dtype=np.float32).reshape(4, 4)
    view = cb.tensor(values).T
    other = cb.tensor(-values) @ cb.tensor(values)
    total = view + other
    cb.realize(view, other, total)
    np.testing.assert_array_equal(total.numpy(), values.T - values @ values)


def test_dropping_a_tensor_runs_no_python_that_could_swallow_ctrl_c(device):
    before, x, events = device.memory_usage().used, cb.tensor([1.0]), []
    sys.setprofile(lambda frame, event, _: events.append((event, frame.f_code.co_name)))
    del x
    sys.setprofile(None)
    assert [name for event, name in events if event == "call"] == []
    assert device.memory_usage().used <= before


def test_augmented_matmul_writes_the_tensor_like_the_other_operators(cpu):
    values = np.arange(4, dtype=np.float32).reshape(2, 2)
    x = same = cb.tensor(values)
    x @= values
    np.testing.assert_array_equal(same.numpy(), values @ values)
    x[:1] @= values
    values[...] = [(values @ values @ values)[0], (values @ values)[1]]
    np.testing.assert_array_equal(same.numpy(), values)


def test_an_assigned_value_may_have_leading_axes_of_one(cpu):
    x, expected = cb.zeros((2, 3)), np.zeros((2, 3))
    x[1] = expected[1] = np.arange(3).reshape(1, 1, 3)
    np.testing.assert_array_equal(x.numpy(), expected)


def test_a_value_too_large_to_store_leaves_the_device_usable():
    rigs.open_device("vulkan")
    with cb.device("vulkan", profile="portable") as device:
        limit = device.limits.max_array_bytes
        huge = cb.broadcast_to(cb.tensor([1.0, 2.0]), (limit // 8 + 1, 2)) * 3
        device.sync()
        with pytest.raises(cb.OutOfMemoryError, match=f"{limit:,}"):
            huge.numpy()
        impossible, possible = cb.concat([huge, huge]).max(), huge[-1] + 1
        with pytest.raises(cb.OutOfMemoryError, match=f"{limit:,}"):
            device.sync()
        device.sync()
        assert possible.tolist() == [4, 7]
        with pytest.raises(cb.OutOfMemoryError, match=f"{limit:,}"):
            impossible.item()


def test_a_running_total_lets_go_of_earlier_batches(device, monkeypatch):
    batch = np.ones(1 << 14, np.float32)
    for module in ("schedule.pending", "handle"):
        monkeypatch.setattr(f"cubepy.tensors.{module}.BYTES_BETWEEN_CHECKS", 8 * batch.nbytes)
    total, used = cb.zeros(()), []
    for _ in range(40):
        total = total + cb.tensor(batch).sum()
        used.append(device.memory_usage().used)
    assert total.item() == 40 * batch.size
    assert max(used) - used[0] < 17 * batch.nbytes


@pytest.mark.parametrize("name", ["sum", "prod", "mean", "var", "std", "max", "min", "any", "all"])
def test_numpy_reductions_take_a_tensor(name):
    values, reduce = np.array([[1.0, 0.0], [3.0, 5.0]], np.float32), getattr(np, name)
    for keywords in ({}, {"axis": 1, "keepdims": True}):
        np.testing.assert_array_max_ulp(
            np.float32(reduce(cb.tensor(values), **keywords).numpy()), np.float32(reduce(values, **keywords))
        )
    with pytest.raises(cb.CubeError, match="takes no `out`"):
        reduce(cb.tensor(values), out=np.zeros(()))
