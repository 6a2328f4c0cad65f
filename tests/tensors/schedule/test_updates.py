"""Writes to a part of a tensor: they cost that part, and whoever holds the old value keeps it."""

import signal

import numpy as np
import pytest

import cubepy as cb
from cubepy.runtime.queue import Queue
from tests.tensors.schedule.traffic import traffic

SHAPE = (256, 8, 128)
WHOLE = 4 * np.prod(SHAPE)


def numbers(shape=SHAPE):
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape) % 1021


def swap(t, row):
    kept = t[1] * 1
    t[1] = t[2]
    t[2] = kept


def through_a_held_view(t, row):
    above = t[4]
    t[5] = above + row
    return above


def through_a_transpose(t, row):
    t.T[:, :, 7] = row.T


WRITES = {
    "row": "t[3] = row",
    "last row": "t[-1] = 2.5",
    "number": "t[3:9:2, ::-1, 5] = 7",
    "added": "t[3] += row",
    "overlapping": "t[1:4] = t[0:3]",
    "nested": "t[3][2] = row[0]",
    "indices": "t[[5, -1, 5]] = row",
    "added at indices": "t[[5, 9]] += row",
    "indices in a region": "t[[7, 2, 7], 1:, ::2] = row[:3, None, :64]",
    "indices apart": "t[[7, 2], :, [0, 100]] = row[:, 0]",
    "swap": swap,
    "held view": through_a_held_view,
    "transpose": through_a_transpose,
}


def as_function(write):
    return write if callable(write) else lambda t, row: exec(write, {"t": t, "row": row})


@pytest.mark.parametrize("replayed", [False, True], ids=["eager", "replayed"])
@pytest.mark.parametrize("name", WRITES)
def test_a_write_costs_its_part(library_device, name, replayed):
    expected, row, write = numbers(), -numbers(SHAPE[1:]), as_function(WRITES[name])
    t, given = cb.tensor(expected), cb.tensor(row)
    ours = cb.jit(write) if replayed else write
    ours(t, given)
    with traffic() as counted:
        held = ours(t, given)
    assert counted.bytes + (ours.plan.memory if replayed else 0) < WHOLE / 6
    assert counted.cubes < 150
    write(expected, row)
    returned = write(expected, row)
    np.testing.assert_array_equal(t.numpy(), expected)
    if held is not None:
        np.testing.assert_array_equal(held.numpy(), returned)


@pytest.mark.parametrize("index", [3, [3]], ids=str)
def test_a_write_computes_its_own_values(library_device, index):
    def write(t, row):
        t[index] = (row * 2 + row[::-1]).astype(cb.f16)

    t, row = cb.tensor(numbers(), cb.f16), numbers(SHAPE[1:]) % 256
    (replayed := cb.jit(write))(t, cb.tensor(row))
    np.testing.assert_array_equal(t.numpy()[3], row * 2 + row[::-1])
    assert library_device._queue.runs_numpy or len(replayed.plan.kernels) == 1, replayed.plan.kernels


@pytest.mark.parametrize("replayed", [False, True], ids=["eager", "replayed"])
@pytest.mark.parametrize(
    "write", ["t[1:] = t[:-1] * 2 + 1", "t[::-1] = -t", "t[::-1] = t.copy() * 2", "u = t * 2; t = u + 1; u[::-1] = t"]
)
def test_values_computed_from_the_base_see_it_unchanged(library_device, write, replayed):
    def written(t):
        exec(write, names := {"t": t})
        return names.get("u", t)

    found = (cb.jit(written) if replayed else written)(cb.tensor(numbers((64, 40))))
    np.testing.assert_array_equal(found.numpy(), written(numbers((64, 40))))


def test_scatter_and_scatter_add_cost_their_rows_when_the_old_value_is_dropped(library_device):
    expected, rows = numbers(), np.array([5, 9, 5])
    t = cb.tensor(expected)
    with traffic() as counted:
        t = cb.scatter(t, rows[:2, None, None] + 1, 3.0, axis=0)
        t = cb.scatter_add(t, rows[:, None, None], 2.0, axis=0)
    expected[rows + 1] = 3
    np.add.at(expected, rows, 2)
    assert counted.bytes < WHOLE / 6
    np.testing.assert_array_equal(t.numpy(), expected)


HOLDERS = {
    "copy": lambda t: t.copy(),
    "reshape": lambda t: t.reshape(-1),
    "row": lambda t: t[3],
    "pending": lambda t: t * 2,
    "pending row": lambda t: t[3] * 2,
    "rows": lambda t: t[[3, 4]],
    "transposed": lambda t: t.T.reshape(-1) + 1,
}


@pytest.mark.parametrize("replayed", [False, True], ids=["eager", "replayed"])
@pytest.mark.parametrize("order", ["stored first", "read first", "read last", "together"])
def test_whoever_holds_the_old_value_keeps_it(library_device, order, replayed):
    def write(t):
        t[3] = -1

    for name, hold in HOLDERS.items():
        old = numbers((16, 6))
        t, new = cb.tensor(old), old.copy()
        write(new)
        held = hold(t)
        if order == "stored first":
            cb.realize(held)
        (cb.jit(write) if replayed else write)(t)
        cb.realize(*{"together": (t, held), "read first": (held,)}.get(order, (t,)))
        np.testing.assert_array_equal(t.numpy(), new, name)
        np.testing.assert_array_equal(held.numpy(), hold(old), name)


def test_one_graph_that_reads_both_values(library_device):
    def both(t, concat):
        flipped, doubled = t.T.reshape(-1).copy(), t * 2
        t[3] = t[0] + 1
        return concat([(t + doubled).reshape(-1), flipped])

    old = numbers((16, 6))
    for function in (both, cb.jit(both)):
        found = function(cb.tensor(old), cb.concat).numpy()
        np.testing.assert_array_equal(found, both(old.copy(), np.concatenate))


@pytest.mark.parametrize("dtype", [cb.bool, cb.u8, cb.f16, cb.bf16], ids=str)
def test_narrow_elements_leave_their_neighbours_alone(library_device, dtype):
    t = cb.tensor(numbers((5, 7)) % 3).astype(dtype)
    expected = t.numpy()
    for each in (t, expected):
        each[1:4, 1::2] = 1
        each[3] = 1
        each[[0, 4], 2:5] = each[2, :3]
    np.testing.assert_array_equal(t.numpy(), expected)


def test_state_stays_in_its_buffer_and_results_stay_valid(library_device):
    state, other = cb.zeros(SHAPE), cb.zeros(SHAPE)

    @cb.jit
    def step(at):
        before = state[0, 0, :2] + 1
        state[at] += 1
        return before

    found = [step(np.array([0])) for _ in range(2)]
    assert step.plan.overwritten and set(step.plan.overwritten) <= set(step.plan.state)
    other[...] = state
    found.append(step(np.array([0])))
    with traffic() as counted:
        found.append(step(np.array([0])))
    assert counted.bytes < WHOLE / 6
    assert [each.tolist() for each in found] == [[k, k] for k in (1, 2, 3, 4)]
    assert (state.sum().item(), other.sum().item()) == (4 * 1024, 2 * 1024)


@cb.kernel
def bump(x: cb.Array[cb.f32]):
    x.flat[cb.index()] += 1


def test_a_replayed_launch_writes_state_in_place(library_device):
    state = cb.zeros(SHAPE)
    step = cb.jit(lambda: bump.forall(4)(state))
    step()
    with traffic() as counted:
        step()
    assert (counted.bytes, state.sum().item()) == (0, 8)


def test_a_plan_that_returns_both_values_of_its_state(library_device):
    state = cb.zeros((8, 2))

    @cb.jit
    def step():
        old = state.copy()
        state[1] += 1
        return old, state.copy()

    @cb.jit
    def newer():
        state[1] += 1
        return state.copy()

    found = [*step(), *step(), newer(), newer(), newer()]
    assert [each.sum().item() for each in found] == [0, 2, 2, 4, 6, 8, 10]


def test_a_gradient_through_a_replay_sees_the_state_as_it_was(library_device):
    state, x = cb.ones((8, 2)), cb.ones(2, requires_grad=True)

    @cb.jit
    def step(x):
        state[1] += 1
        return (state[1] * x).sum()

    losses = [step(x) for _ in range(3)]
    assert [loss.backward()[x].tolist() for loss in losses] == [[2, 2], [3, 3], [4, 4]]


def test_a_fault_reaches_state_that_is_updated_in_place(library_device):
    state = cb.zeros((8, 2))
    put = cb.jit(lambda at: state.__setitem__(at, 1))
    put(np.array([2]))
    assert state.sum().item() == 2
    put(np.array([8]))
    for _ in range(2):
        with pytest.raises(cb.BoundsError, match="index 8 is out of range"):
            state.numpy()


@pytest.mark.parametrize("replayed", [False, True], ids=["eager", "replayed"])
def test_running_out_of_memory_at_any_point_loses_nothing(library_device, monkeypatch, replayed):
    def step(t, count, concat=cb.concat):
        flipped = t.T.reshape(-1)[::2].copy()
        t[1:] = t[:-1]
        t[0] += 1
        count += 1
        return concat([flipped, t.reshape(-1)]) * 2

    allocate, left = Queue.allocate, -1

    def failing(queue, size):
        nonlocal left
        left -= 1
        if left == -1:
            raise cb.OutOfMemoryError("no room")
        return allocate(queue, size)

    monkeypatch.setattr(Queue, "allocate", failing)
    expected, failures = (numbers((8, 4)), np.zeros(1)), 0
    ours, function = tuple(map(cb.tensor, expected)), cb.jit(step) if replayed else step
    for turn in range(-1, 10):
        left, result = turn, None
        try:
            result = function(*ours)
            cb.realize(result, *ours)
        except cb.OutOfMemoryError:
            failures += 1
        left = -1
        result = function(*ours) if result is None else result
        np.testing.assert_array_equal(result.numpy(), step(*expected, np.concatenate))
        np.testing.assert_array_equal(ours[0].numpy(), expected[0])
        assert ours[1].item() == expected[1].item()
    assert failures


def test_ctrl_c_leaves_all_of_the_state_updated(library_device, ctrl_c, monkeypatch):
    rows, count, replay = cb.zeros((8, 2)), cb.zeros(()), Queue.replay

    @cb.jit
    def step():
        rows[0] += 1
        count[...] += 1

    step()
    monkeypatch.setattr(Queue, "replay", lambda *given: (replay(*given), signal.raise_signal(signal.SIGINT)))
    with pytest.raises(KeyboardInterrupt):
        step()
    assert (rows[0, 0].item(), count.item()) == (2, 2)


def test_writes_whose_sizes_vary(library_device):
    def write(table, x):
        count = x.shape[0]
        table[count : 2 * count] += x
        table[[0, 1], 1:] = x[-1, :3]
        x[count - 1] = 0
        return table[:count] * 2

    table, expected = cb.zeros((24, 4)), np.zeros((24, 4), np.float32)
    fast = cb.jit(lambda x: write(table, x), dynamic_shapes={"x": {0: cb.Dim("count", min=2, max=9)}})
    plans = set()
    for count in (3, 9, 2):
        given = numbers((count, 4))
        x = cb.tensor(given)
        np.testing.assert_array_equal(fast(x).numpy(), write(expected, given))
        np.testing.assert_array_equal(x.numpy(), given)
        plans.add(fast.plan)
    np.testing.assert_array_equal(table.numpy(), expected)
    assert len(plans) == len(fast.plan.overwritten) == 1


def random_writes(seed, tensors, realize):
    """Reads that outlive writes, in any order. NumPy's reads are copied, since a tensor's keep their values."""
    rng, kept = np.random.default_rng(seed), []
    reads = [
        lambda t: t[i],
        lambda t: t[:, j],
        lambda t: t[[i, j]].sum(0),
        lambda t: t.T[i] * 2 % 7,
        lambda t: t.reshape(-1)[i : i + 8],
        lambda t: (t + 1).max(0),
        lambda t: t.T.reshape(-1)[j::8],
    ]
    for _ in range(12):
        (a, b), (i, j) = rng.integers(2, size=2), rng.integers(8, size=2).tolist()
        kept.append(reads[rng.integers(len(reads))](tensors[b]).copy())
        value, t = kept[rng.integers(len(kept))], tensors[a]
        match rng.integers(8):
            case 0:
                t[i] = value
            case 1:
                t[:, i] += value
            case 2:
                t[[i, j]] = value
            case 3:
                t.T[j] = value
            case 4:
                t[1:] = tensors[b][:-1]
            case 5:
                t[[j], ::-1] = value
            case 6:
                t[...] = tensors[b].T
            case _:
                realize(*(x for x in (*tensors, *kept) if rng.random() < 0.3))
        if rng.random() < 0.5:
            del kept[rng.integers(len(kept))]
    return kept


def check_writes(seed):
    data = np.random.default_rng(seed).integers(9, size=(2, 8, 8)).astype(np.float32)
    for wrap in (cb.jit, lambda function: function):
        expected, ours = list(data.copy()), list(map(cb.tensor, data))
        function = wrap(lambda: random_writes(seed, ours, cb.realize))  # noqa: B023
        results = [(function(), random_writes(seed, expected, lambda *_: None)) for _ in range(2)]
        for found, wanted in [*results, (ours, expected)][:: 1 if seed % 2 else -1]:
            np.testing.assert_array_equal([x.numpy() for x in found], wanted, f"seed {seed}")


def test_random_writes_agree_with_numpy(library_device):
    for seed in range(20 if library_device.kind == "cpu" else 2):
        check_writes(seed)


@pytest.mark.exhaustive
def test_many_random_writes_agree_with_numpy(library_device):
    for seed in range(20, 400 if library_device.kind == "cpu" else 120):
        check_writes(seed)


def carried(xp, x, out):
    h = out[0] * 0
    for t in range(len(x)):
        h = xp.tanh(h + x[t])
        out[t] = h
    return out


def read_back(xp, x, out):
    for t in range(1, len(x)):
        out[t] = xp.tanh(out[t - 1] * x[t] + x[t - 1])
        out[t] += x[0]
    return out


def indexed(xp, x, out):
    h = out[0] * 0
    for t in range(len(x)):
        h = xp.tanh(h + x[t])
        out[[t]] = h
    return out


@pytest.mark.parametrize("loop", [carried, read_back, indexed])
@pytest.mark.parametrize("kind", ["cpu", "vulkan"])
def test_gradients_through_a_loop_are_linear(request, kind, loop, rng):
    request.getfixturevalue(kind)
    data, costs = rng.standard_normal((96, 512)).astype(np.float32) / 4, []
    for length in (24, 96):
        with traffic() as counted:
            x = cb.tensor(data[:length], requires_grad=True)
            grad = (loop(cb, x, cb.zeros(x.shape)) ** 2).sum().backward()[x].numpy()
        costs.append(counted.bytes)
    assert costs[1] < 5 * costs[0]
    direction, wide = rng.standard_normal(data.shape), data.astype(np.float64)
    above, below = ((loop(np, wide + step * direction, np.zeros(data.shape)) ** 2).sum() for step in (1e-6, -1e-6))
    np.testing.assert_allclose((grad * direction).sum(), (above - below) / 2e-6, rtol=1e-4)
