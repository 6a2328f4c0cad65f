"""`cb.jit(f)` gives `f`'s results and `f`'s writes."""

import ast
import copy
import dataclasses
import threading
from pathlib import Path

import numpy as np
import pytest

import cubepy as cb
from cubepy import Array, f32, nn
from cubepy.runtime.replay.replay import Replay
from cubepy.tensors import handle
from cubepy.tensors.jit.executable import Executable
from cubepy.tensors.jit.jitted import MAX_PLANS

RUNS = 5  # enough for each way of running: traced, queued one by one, recorded, and replayed


def counted(function):
    """`cb.jit(function)`, and the list that grows each time it is traced."""
    traces = []
    return cb.jit(lambda *args, **keywords: (traces.append(1), function(*args, **keywords))[1]), traces


@cb.kernel
def saxpy(a: f32, x: Array[f32], y: Array[f32]) -> None:
    y[cb.index()] += a * x[cb.index()]


def test_results_follow_the_arguments_and_survive_later_calls(library_device, rng):
    weights, inputs = rng.standard_normal((5, 3)), rng.standard_normal((RUNS, 4, 5))
    w = cb.tensor(weights)
    fast, traces = counted(lambda x: cb.tanh(x @ w).sum(axis=1))
    results = [fast(cb.tensor(x) if k % 2 else x) for k, x in enumerate(inputs)]
    np.testing.assert_allclose(results, np.tanh(inputs @ weights).sum(axis=2), atol=1e-5)
    assert len(traces) == 1


def test_large_arguments_and_results_are_used_in_place(device):
    fast, results = cb.jit(lambda x: x + 1), [cb.zeros(300_000)]
    for _ in range(RUNS):
        results.append(fast(results[-1]))
    assert [(x.min().item(), x.max().item()) for x in results] == [(k, k) for k in range(RUNS + 1)]


def test_launches_and_writes_to_reached_tensors_and_arguments(device):
    total, ones = cb.zeros(3), cb.ones(3)

    @cb.jit
    def step(x):
        for _ in range(3):
            saxpy.forall(3)(2.0, x, total)
        scratch = cb.tensor([1.0, 2.0, 3.0])
        saxpy.forall(3)(1.0, ones, scratch)
        x += 1
        return scratch

    x, history = cb.zeros(3), []
    for _ in range(RUNS):
        assert step(x).tolist() == [2, 3, 4]
        history.append(total.copy())
    assert [past[0].item() for past in history] == [0, 6, 18, 36, 60]
    assert x.tolist() == [RUNS] * 3
    ones *= 10
    assert step(x).tolist() == [11, 12, 13]


def test_two_tensors_that_shared_a_value_are_kept_apart(cpu):
    a = cb.tensor([1.0])
    b = a.copy()
    fast = cb.jit(lambda x, y: a + 10 * b + 100 * x + 1000 * y)
    assert fast(a.copy(), a.copy()).item() == 1111
    b += 1
    assert fast(cb.tensor([3.0]), cb.tensor([4.0])).item() == 4321


def test_an_argument_that_is_also_reached_or_repeated(cpu):
    state = cb.tensor([1.0])

    def bump(x, y):
        x += 1
        return state + 10 * y

    fast, other = cb.jit(bump), cb.tensor([5.0])
    calls = [(other, other.copy()), (state, other), (other, other), (other, state), (state, state), (state, other)]
    assert [fast(*call).item() for call in calls] == [51, 62, 72, 22, 33, 84]


@dataclasses.dataclass(frozen=True)
class Pair:
    first: object
    name: str


def test_nested_arguments_and_results(cpu):
    w = cb.ones(2)
    fast = cb.jit(
        lambda batch, *, scale: {"same": batch["x"][0], "w": w, "pair": Pair(batch["x"][1] * scale, "p"), "n": 3}
    )
    for value in (1.0, 2.0):
        x = cb.full(2, value)
        result = fast({"x": [x, x + 1]}, scale=2)
        assert (result["same"] is x, result["w"] is w, result["n"], result["pair"].name) == (True, True, 3, "p")
        assert result["pair"].first.tolist() == [2 * value + 2] * 2


def test_what_makes_it_plan_again(cpu):
    net = nn.Dropout(1.0)
    fast, traces = counted(lambda x, scale: net(x) + scale)
    x = cb.ones(2)

    def variants():
        yield fast(x, 1)
        yield fast(x, 1.5)
        yield fast(cb.ones(3), 1)
        yield fast(x.astype(cb.f16), 1)
        with cb.no_grad():
            yield fast(x, 1)
        net.eval()
        yield fast(x, 1)
        net.train()

    for _ in range(2):
        assert [result[0].item() for result in variants()] == [1, 1.5, 1, 1, 1, 2]
        assert len(traces) == 6
    assert [(1 / cb.jit(lambda x, zero: x * zero)(x, zero))[0].item() for zero in (0.0, -0.0)] == [np.inf, -np.inf]


def test_a_mode_that_the_function_sets_is_set_in_every_call(cpu):
    net = nn.Dropout(1.0)
    fast, traces = counted(lambda x: net.eval()(x))
    for _ in range(2):
        net.train()
        assert (fast(cb.ones(1)).item(), net.training, len(traces)) == (1, False, 1)


def test_a_module_that_is_converted_is_planned_again(cpu):
    net = nn.Linear(2, 2)
    fast, x = cb.jit(net), cb.ones((1, 2), cb.f16)
    assert fast(x).dtype is cb.f32
    net.to(dtype=cb.f16)
    np.testing.assert_array_equal(fast(x).numpy(), net(x).numpy(), strict=True)


def test_plans_and_their_memory_are_bounded(device):
    fast, traces = counted(lambda x: (x * 2).sum())
    used = []
    for length in range(3 * MAX_PLANS):
        assert fast(cb.ones(300 + length % 2 + 2 * length)).item() == 2 * (300 + length % 2 + 2 * length)
        used.append(device.memory_usage().used)
    assert len(fast._executables) == MAX_PLANS < len(traces)
    assert used[-1] - used[0] < 2 * (used[MAX_PLANS] - used[0])


@pytest.mark.parametrize("make", [nn.optim.Adam, lambda p, lr: nn.optim.SGD(p, lr, momentum=0.9, dampening=0.5)])
def test_a_training_step_matches_eager_with_dropout_and_a_changing_rate(library_device, rng, make):
    data = [(cb.tensor(rng.standard_normal((8, 6))), cb.tensor(rng.integers(0, 3, 8))) for _ in range(RUNS + 3)]
    original = nn.Sequential(nn.Linear(6, 8), nn.ReLU(), nn.Dropout(0.5), nn.Linear(8, 3))

    def train(wrap):
        net = copy.deepcopy(original)
        optimizer = make(net.parameters(), lr=0.1)

        def step(x, y):
            loss = nn.functional.cross_entropy(net(x), y)
            optimizer.step(loss.backward())
            return loss

        fast, traces = wrap(step)
        cb.seed(1)
        losses = []
        for k, batch in enumerate(data):
            optimizer.lr *= 0.8
            losses.append((step if k == 5 else fast)(*batch))
        return [*losses, *net.parameters()], len(traces)

    (replayed, traces), (eager, _) = train(counted), train(lambda step: (step, ()))
    for found, expected in zip(replayed, eager, strict=True):
        np.testing.assert_allclose(found.numpy(), expected.numpy(), rtol=1e-5, atol=1e-6)
    assert traces == 1  # though the first step makes the optimizer's state
    with pytest.raises(RuntimeError, match="updates parameters"):
        replayed[0].backward()


def test_gradients_flow_through_a_jitted_module_as_it_was(cpu):
    net = nn.Sequential(nn.Linear(3, 16), nn.Dropout(0.5), nn.Linear(16, 1))
    x, fast, found = cb.tensor([[1.0, 2.0, 3.0]], requires_grad=True), cb.jit(net), []
    for forward in (net, fast, fast):
        cb.seed(2)
        net.train()
        loss = (forward(x * 2) ** 2).sum()
        net.eval()
        grads = loss.backward()
        found.append(np.concatenate([grads[t].numpy().ravel() for t in (x, *net.parameters())]))
    np.testing.assert_allclose(found[1:], [found[0]] * 2, rtol=1e-6)


def test_gradients_go_out_of_one_plan_and_into_another(cpu):
    w = cb.tensor([1.0], requires_grad=True)
    optimizer = nn.optim.SGD([w], lr=0.5)
    gradients, update = cb.jit(lambda x: (w * x * x).sum().backward()), cb.jit(optimizer.step)
    for value, expected in ((2.0, (4, -1)), (3.0, (-6, -5.5))):
        x = cb.tensor([value], requires_grad=True)
        update(grads := gradients(x))
        assert (grads[x].item(), w.item()) == expected


def test_backward_inside_cannot_pass_a_tensor_computed_outside(cpu):
    doubled = cb.ones(1, requires_grad=True) * 2
    with pytest.raises(RuntimeError, match="computed outside the function"):
        cb.jit(lambda: doubled.sum().backward())()


def test_state_that_python_rebinds_is_right_and_warned_of(cpu):
    state = {"h": cb.zeros(1)}

    @cb.jit
    def step(x):
        state["h"] = state["h"] + x
        return state["h"]

    with pytest.warns(UserWarning, match="stores a new tensor in Python state"):
        results = [step(cb.ones(1)) for _ in range(RUNS)]
    assert [result.item() for result in results] == [1, 2, 3, 4, 5]
    assert results[-1] is state["h"]


@pytest.mark.parametrize(
    "read",
    [
        lambda x: x.item(),
        lambda x: bool(x > 0),
        lambda x: x.device.sync(),
        lambda x: saxpy.forall(1)(1.0, x, np.ones(1, "f")),
    ],
)
def test_a_read_back_raises_and_changes_nothing(device, read):
    w = cb.ones(1, requires_grad=True)
    optimizer = nn.optim.Adam([w], lr=0.25)

    def step(then):
        optimizer.step(w.sum().backward())
        then(w.detach())

    with pytest.raises(cb.CubeError, match="cannot read a tensor back"):
        cb.jit(step)(read)
    assert w.item() == 1
    step(id)
    assert w.item() == pytest.approx(0.75)


def test_arguments_that_it_cannot_follow(cpu):
    with pytest.raises(TypeError, match="unhashable type: 'set'"):
        cb.jit(len)({1})
    with pytest.raises(cb.CubeError, match="cannot write a NumPy argument"):
        cb.jit(lambda y: saxpy.forall(1)(1.0, cb.ones(1), y))(np.ones(1, np.float32))


@cb.kernel
def look_up(table: Array[f32], at: Array[cb.i32], out: Array[f32]) -> None:
    out[cb.index()] = table[at[0]]


@cb.kernel
def say(x: Array[f32]) -> None:
    print(x[cb.index()])


def test_faults_and_prints_are_reported_from_replays(device, capfd):
    table, out = cb.tensor([5.0, 6.0]), cb.zeros(1)
    fast = cb.jit(lambda at: look_up.forall(1)(table, at, out))
    for _ in range(RUNS):
        fast(cb.tensor([1]))
        assert out.item() == 6
    fast(cb.tensor([2]))
    with pytest.raises(cb.BoundsError, match="look_up"):
        device.sync()
    talk = cb.jit(lambda x: (say.forall(1)(x), say.forall(1)(x + 0.5)))
    for k in range(3):
        talk(cb.full(1, float(k)))
    device.sync()
    assert capfd.readouterr().out.split() == ["0.0", "0.5", "1.0", "1.5", "2.0", "2.5"]


def test_temporaries_share_memory_and_the_plan_says_so(vulkan):
    def chain(x):
        for _ in range(20):
            x = x @ w
        return x

    w, fast = cb.tensor(np.eye(32)[::-1]), cb.jit(chain)
    np.testing.assert_array_equal(fast(np.eye(32)).numpy(), np.eye(32))
    assert fast.plan.kernels == ("register_matmul: matmul",) * 20
    assert fast.plan.memory == 4 * 4096  # two temporaries, the argument and the result
    assert str(fast.plan).startswith("20 kernels, 16,384 bytes\n")


def test_a_replay_on_vulkan_records_no_dispatch(vulkan, monkeypatch):
    y, x = cb.zeros(4), cb.ones(4)
    fast = cb.jit(lambda: [saxpy.forall(4)(1.0, x, y) for _ in range(10)] and None)
    for _ in range(8):
        fast()
    monkeypatch.setattr(vulkan._queue.driver, "record", None)
    for _ in range(4):
        fast()
    assert y.tolist() == [120] * 4


def test_another_thread_sees_real_values_during_a_trace(cpu):
    state, seen = cb.ones(1), []

    @cb.jit
    def step():
        state[...] = state * 5
        other = threading.Thread(target=lambda: seen.append((state + 1).item()))
        other.start()
        other.join()

    step()
    assert (seen, state.item()) == ([2], 5)


def test_nesting_and_methods(cpu):
    class Doubler(nn.Module):
        @cb.jit
        def forward(self, x):
            return 2 * x

    net = Doubler()
    assert [cb.jit(lambda x: net(net(x)))(cb.ones(1)).item(), net(cb.ones(1)).item()] == [4, 2]


@pytest.mark.parametrize("make", [nn.optim.Adam, lambda params, lr: nn.optim.SGD(params, lr, momentum=0.9)])
def test_a_second_step_in_one_call_finds_the_state_of_the_first(device, make):
    def train(wrap):
        w = cb.tensor([1.0, 2.0], requires_grad=True)
        optimizer = make([w], lr=0.1)
        twice = wrap(lambda: [optimizer.step((w * w).sum().backward()) for _ in range(2)])
        return [(twice(), w.tolist())[1] for _ in range(RUNS)]

    np.testing.assert_allclose(train(cb.jit), train(lambda function: function), rtol=1e-6)


@pytest.mark.parametrize("wrap", [cb.jit, cb.custom_op])
def test_a_change_to_a_container_is_refused_and_not_lost(wrap):
    state = {"h": cb.zeros(2), "seen": []}
    for change in (lambda s: s.update(h=s["h"] + 1), lambda s: s["seen"].append(1), lambda s: s.pop("h")):
        with pytest.raises(cb.CubeError, match="cannot change a list, dict or dataclass"):
            wrap(change)(state)

    @wrap
    def in_place(s):
        s["h"] += 1

    in_place(state)
    assert state["h"].tolist() == [1, 1]


def test_arguments_can_be_looked_up_in_gradients_that_are_arguments():
    a, b, unused = (cb.tensor([value], requires_grad=True) for value in (2.0, 3.0, 5.0))
    grads = (a * b).sum().backward()
    fast = cb.jit(lambda w, grads: grads[w] if w in grads else -w)  # noqa: SIM401
    assert [fast(w, grads).item() for w in (unused, a, b, unused, a)] == [-5, 3, 2, -5, 3]


def test_the_function_can_set_and_read_the_learning_rate(device):
    w = cb.zeros(1, requires_grad=True)
    optimizer = nn.optim.SGD([w], lr=1)

    @cb.jit
    def step(rate):
        optimizer.lr = rate or optimizer.lr * 2
        optimizer.step(w.sum().backward())
        optimizer.lr += 1

    found = [(step(rate), w.item(), optimizer.lr)[1:] for rate in (1, 4, 1, None, None, 1, None)]
    assert found == [(-1, 2), (-5, 5), (-6, 2), (-10, 5), (-20, 11), (-21, 2), (-25, 5)]


@pytest.mark.parametrize("size", [0, 3, 3000, 300_000], ids=["empty", "inline", "staged", "in-place"])
def test_numpy_arguments_are_taken_as_they_were_at_the_call(gpu, size):
    scaled, passed = cb.jit(lambda x, unused, flags: cb.where(flags, x * 2, 0)), cb.jit(lambda x: (x, x + 1))
    array, flags, results = np.zeros(2 * size, np.float32)[::2], np.arange(size) % 3 > 0, []
    for turn in range(RUNS):
        array[:] = turn
        given = cb.tensor(array) if turn == 2 else array.astype(">f8") if turn == 3 else array
        results.append((scaled(given, array, flags), *passed(given)))
    for turn, found in enumerate(results):
        for tensor, expected in zip(found, (2 * turn * flags, turn, turn + 1), strict=True):
            np.testing.assert_array_equal(tensor.numpy(), expected)


def test_a_numpy_argument_is_checked_in_every_call(cpu):
    doubled = cb.jit(lambda x: x * 2)
    assert doubled(np.array([1])).tolist() == [2]
    with pytest.raises(cb.CubeError, match="does not fit in i32"):
        doubled(np.array([2**40]))


def test_a_plan_sees_a_parameter_frozen_between_calls(cpu):
    layer, x = nn.Linear(2, 2, bias=False), cb.ones((1, 2))
    forward = cb.jit(layer)
    for is_trained in (True, True, True, False, False, True):
        if layer.weight.requires_grad != is_trained:
            layer.weight.requires_grad = is_trained
        assert forward(x).requires_grad == is_trained


def racing(monkeypatch, owner, method, rival, patience):
    """Starts `rival` on another thread just before the method's next call, which waits `patience` seconds for it."""
    real, thread = getattr(owner, method), threading.Thread(target=rival)

    def late(*args):
        monkeypatch.setattr(owner, method, real)
        thread.start()
        thread.join(patience)
        return real(*args)

    monkeypatch.setattr(owner, method, late)
    return thread


def test_weights_that_another_thread_replaces_outlive_the_call(cpu, monkeypatch):
    layer, x, others = nn.Linear(77, 1, bias=False), cb.tensor(np.ones(77)), []
    layer.load_state_dict({"weight": np.ones((1, 77))})
    forward = cb.jit(cb.no_grad()(layer))
    forward(x), forward(x)

    def reload():
        layer.load_state_dict({"weight": np.full((1, 77), 2.0)})
        others.extend(cb.tensor(np.full(77, np.nan), device=cpu) for _ in range(8))  # in the old ones' memory

    thread = racing(monkeypatch, Replay, "run", reload, patience=0.1)
    assert forward(x).item() == 77
    thread.join()
    assert forward(x).item() == 154


def test_a_call_plans_again_if_another_thread_converts_a_weight_meanwhile(cpu, monkeypatch):
    layer = nn.Linear(2, 1, bias=False)
    layer.load_state_dict({"weight": np.array([[1.0, 2.0]])})
    total = cb.jit(lambda: layer.weight.sum())
    total(), total()
    racing(monkeypatch, Executable, "run", lambda: layer.to(cb.f16), patience=None)
    result = total()
    assert (result.item(), result.dtype) == (3, cb.f16)


def test_a_plan_agrees_with_a_write_that_ctrl_c_cuts_short(cpu, monkeypatch):
    state = cb.tensor([1.0])
    doubled = cb.jit(lambda: state * 2)
    doubled(), doubled()

    def interrupted():
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        value = cb.tensor([5.0])
        patch.setattr(handle, "object", interrupted, raising=False)  # the call that makes a mark
        state._bind(value._node)
    assert doubled().item() == 2 * state.item()


def test_only_a_handle_sets_its_value_and_vertex():
    """A plan would not notice a change that went unmarked."""
    package, setters = Path(cb.__file__).parent, set()
    for path in (path for folder in ("tensors", "nn", "deploy", "serve") for path in (package / folder).rglob("*.py")):
        stores = (
            n for n in ast.walk(ast.parse(path.read_text("utf-8"))) if isinstance(getattr(n, "ctx", None), ast.Store)
        )
        if any(getattr(store, "attr", None) in ("_own_node", "_own_vertex") for store in stores):
            setters.add(path.relative_to(package).as_posix())
    assert setters == {"tensors/handle.py"}
