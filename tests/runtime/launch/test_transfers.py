"""Uploads, replays and read-backs keep their order, however the drivers merge and anticipate them."""

import numpy as np
import pytest

import cubepy as cb
from cubepy import Array, f32
from cubepy.backends import copying
from tests import rigs


@cb.kernel
def bump(x: Array[f32]) -> None:
    x[cb.index()] += 1


def warmed(function, *arguments):
    fast = cb.jit(function)
    for _ in range(4):
        fast(*arguments).numpy()
    return fast


@pytest.mark.parametrize("kind", ["vulkan", "wgpu"])
def test_a_replayed_call_is_one_submission_with_its_upload_and_read_back(kind, monkeypatch):
    device = rigs.open_device(kind)
    monkeypatch.setattr("cubepy.runtime.device._default", device)
    table = cb.tensor(np.arange(8.0))
    fast, submissions = warmed(lambda k: table[k] * 2, np.array([0, 1])), []
    functions = device._queue.driver._device
    owner, name = (functions, "QueueSubmit") if kind == "vulkan" else (functions.queue, "submit")
    submit = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: submissions.append(submit(*arguments)))
    assert [fast(np.array([k, 7])).tolist() for k in range(3)] == [[0, 14], [2, 14], [4, 14]]
    assert len(submissions) == 3
    with pytest.raises(cb.BoundsError):
        fast(np.array([8, 0])).numpy()


def test_a_result_that_changes_before_it_is_read_is_read_afresh(gpu):
    fast = warmed(lambda x: x * 2, np.ones(4, np.float32))
    result = fast(np.full(4, 5, np.float32))
    bump.forall(4)(result)
    assert result.tolist() == [11] * 4
    fast(np.full(4, 7, np.float32))  # whose buffer the next upload takes
    assert cb.tensor(np.full(4, 3, np.float32)).tolist() == [3] * 4


def test_replays_and_eager_work_interleave_in_any_order(gpu, rng):
    state, expected = cb.tensor(np.zeros(4, np.float32)), np.zeros(4, np.float32)

    @cb.jit
    def step(x):
        state[...] = (state * 3 + x) % 1001
        return state + 1, x * 2

    unread = []
    for k, action in enumerate(rng.integers(0, 5, 80)):
        if action < 3:
            x = np.full(4, k, np.float32)
            expected = (expected * 3 + x) % 1001
            unread += zip(step(x), (expected + 1, x * 2), strict=True)
        elif action == 3:
            bump.forall(4)(state)
            expected = expected + 1
        while action in (0, 4) and unread:
            result, wanted = unread.pop()
            np.testing.assert_array_equal(result.numpy(), wanted)
    np.testing.assert_array_equal(state.numpy(), expected)


@pytest.mark.parametrize("kind", ["vulkan", "wgpu", "wgpu-opengl"])
def test_large_uploads_of_odd_sizes_do_not_overwrite_one_another(kind, rng, monkeypatch):
    monkeypatch.setattr(copying, "_THREADS", 3)
    data = rng.integers(0, 256, (9 << 20) + 3, np.uint8)
    arrays = [data[k : k + size] for k, size in enumerate([data.size, (1 << 20) + 1, 5, (3 << 20) + 2] * 2)]
    tensors = [cb.tensor(array, device=rigs.open_device(kind)) for array in arrays]
    assert all(np.array_equal(x.numpy(), array) for x, array in zip(tensors, arrays, strict=True))
