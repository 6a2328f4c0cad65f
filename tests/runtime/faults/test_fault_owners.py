"""A kernel's fault reaches whoever launched it and whoever reads what depends on it, and nobody else."""

import asyncio
import copy
import itertools
import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import cubepy as cb
from cubepy import Array, f32, nn
from cubepy.dsl.passes.reports import RECORDS
from cubepy.nn import functional as F

EAGER_AND_REPLAYED = pytest.mark.parametrize("wrap", [lambda f: f, cb.jit], ids=["eager", "replayed"])


@cb.kernel
def look_up(table: Array[f32], at: Array[cb.i32], out: Array[f32]) -> None:
    out[cb.index()] = table[at[cb.index()]]


@cb.kernel
def require_positive(x: Array[f32]) -> None:
    assert x.flat[cb.index()] > 0, "not positive"


def elsewhere(function):
    """What it gives or raises on a thread of its own."""
    device = cb.device()

    def run():
        with device:
            return function()

    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(run)
        return future.exception() or future.result()


def test_an_op_that_faulted_raises_for_its_owner_and_its_readers_alone(device):
    table = cb.tensor([1.0, 2.0, 3.0])
    bad, good = table[cb.tensor([7])], table[cb.tensor([1])]
    cb.realize(bad, good)
    assert elsewhere(lambda: (good.tolist(), device.sync())) == ([2], None)
    for _ in range(2):
        assert "index 7" in str(elsewhere(lambda: (bad * 2).sum().item()))
    with pytest.raises(cb.BoundsError, match="index 7"):
        good.tolist()
    assert good.tolist() == [2]
    with pytest.raises(cb.BoundsError, match="index 7"):
        bad.tolist()


def test_another_threads_sync_does_not_take_a_pending_fault(device):
    bad = cb.ones(3)[cb.tensor([7])]
    assert elsewhere(device.sync) is None
    with pytest.raises(cb.BoundsError):
        device.sync()
    del bad


def test_a_launchs_own_tensors_can_be_read_by_each_thread_once_it_is_told(device):
    out = cb.zeros(2)
    look_up.forall(2)(cb.tensor([5.0]), cb.tensor([0, 4]), out)
    doubled = out * 2
    cb.realize(doubled)
    assert isinstance(elsewhere(out.tolist), cb.BoundsError)
    with pytest.raises(cb.BoundsError, match="look_up"):
        out.tolist()
    assert (out.tolist(), (out + 1).tolist()) == ([5, 0], [6, 1])
    with pytest.raises(cb.BoundsError, match="look_up"):
        doubled.tolist()


def test_a_launch_passes_on_the_fault_of_its_argument(device):
    out, bad = cb.zeros(1), cb.ones(3)[cb.tensor([7])]
    look_up.forall(1)(bad, cb.tensor([0]), out)
    for _ in range(2):
        with pytest.raises(cb.BoundsError, match="index 7"):
            out.tolist()


@EAGER_AND_REPLAYED
def test_a_result_that_only_shares_a_kernel_is_sound(device, wrap):
    w = cb.tensor(np.eye(4))

    def both(x, at):
        product = x @ w
        return product, product + w[at]

    function = wrap(both)
    for _ in range(3):
        sound, spoilt = function(cb.ones((1, 4)), cb.tensor([9]))
        with pytest.raises(cb.BoundsError):
            spoilt.numpy()
        assert sound.tolist() == [[1] * 4]


def test_each_of_many_unread_replays_has_its_own_verdict(device):
    table, fast = cb.arange(5.0), cb.jit(lambda table, at: table[at] + table[at - 1])
    tokens = [100 + k if k % 401 == 7 else 1 + k % 4 for k in range(RECORDS // 2 + 50)]
    results = [
        fast(table, np.array([token])) if k % 97 else table[cb.tensor([token])] for k, token in enumerate(tokens)
    ]
    with pytest.raises(cb.BoundsError, match=r"index 10[67] "):
        device.sync()
    for k in (*range(12), *range(400, 412), *range(len(tokens) - 60, len(tokens))):
        if tokens[k] > 4:
            with pytest.raises(cb.BoundsError, match=f"index ({tokens[k]}|{tokens[k] - 1}) "):
                results[k].item()
        else:
            assert results[k].item() == (2 * tokens[k] - 1 if k % 97 else tokens[k])


def test_a_replay_passes_on_the_faults_of_its_arguments_and_its_state(device):
    state = cb.zeros(1)
    fast = cb.jit(lambda x, y: (x + 1, y + 1, state + 1))
    bad = cb.ones(3)[cb.tensor([7])]
    first, second, third = fast(bad, cb.ones(1))
    with pytest.raises(cb.BoundsError):
        first.item()
    assert (second.item(), third.item()) == (2, 1)
    look_up.forall(1)(bad, cb.tensor([0]), state)
    first, _, third = fast(cb.ones(1), cb.ones(1))
    assert first.item() == 2
    with pytest.raises(cb.BoundsError):
        third.item()


@pytest.mark.parametrize("is_known", [False, True], ids=["unread", "known"])
@pytest.mark.parametrize("seed", range(4))
def test_a_replay_spoils_just_the_results_that_depend_on_a_bad_argument(cpu, seed, is_known):
    chance = random.Random(seed)
    pairs = [chance.sample(range(count), 2) for count in range(8, 40)]

    def sums(values):
        values = list(values)
        for a, b in pairs:
            values.append(values[a] + values[b])
        return values[8:]

    replayed, table = cb.jit(sums), cb.ones(3)
    for bad in range(8):
        arguments = [table[cb.tensor([7 if n == bad else 1])] for n in range(8)]
        cb.realize(*arguments)
        if is_known:
            elsewhere(cpu.sync)
        results = replayed(arguments)
        found = [isinstance(elsewhere(each.tolist), cb.BoundsError) for each in results]
        assert found == [count > 0 for count in sums(n == bad for n in range(8))]
        with pytest.raises(cb.BoundsError):
            cpu.sync()


def test_following_faults_through_a_replay_is_linear_in_its_layers(cpu):
    def lines_run(layers):
        replayed, table = cb.jit(lambda values: [*itertools.accumulate(values)][1:]), cb.ones(3)
        arguments, events, before = [table[cb.tensor([1])] for _ in range(layers)], [], sys.gettrace()
        replayed(arguments)

        def note(frame, event, _):
            events.append(event)
            return note

        sys.settrace(lambda frame, *_: note if "faults" in frame.f_code.co_filename else None)
        try:
            replayed(arguments)
        finally:
            sys.settrace(before)
        return len(events)

    assert lines_run(100) < 12 * lines_run(10)


def test_asyncio_tasks_keep_their_faults_apart(device):
    async def request(token):
        found = cb.arange(3.0)[cb.tensor([token])]
        cb.realize(found)
        await asyncio.sleep(0)
        return found.item()

    async def both():
        return await asyncio.gather(request(1), request(7), request(2), return_exceptions=True)

    first, failed, last = asyncio.run(both())
    assert (first, type(failed), last) == (1, cb.BoundsError, 2)


def by_hand(parameters):
    class ByHand:
        def step(self, grads):
            with cb.no_grad():
                for parameter in parameters:
                    parameter -= 0.1 * grads[parameter]

        def state_dict(self):
            return {"state": {}}

    return ByHand()


OPTIMIZERS = {
    "adam": lambda parameters: nn.optim.Adam(parameters, 0.1),
    "sgd": lambda parameters: nn.optim.SGD(parameters, 0.1, momentum=0.9, dampening=0.5),
    "by hand": by_hand,
}


def everything(net, optimizer):
    state = optimizer.state_dict()["state"]
    return np.concatenate(
        [np.asarray(x).ravel() for part in (net.state_dict(), *state.values()) for x in part.values()]
    )


@EAGER_AND_REPLAYED
@pytest.mark.parametrize("kind", OPTIMIZERS)
@pytest.mark.parametrize("cause", ["token", "label", "assertion", "term", "argument"])
def test_a_step_that_faulted_is_left_out_and_later_ones_are_not(device, wrap, kind, cause):
    has_norm = cause in ("token", "argument")  # whose statistics follow any sound batch
    original = nn.Sequential(nn.Embedding(5, 4), nn.BatchNorm1d(4) if has_norm else nn.Identity(), nn.Linear(4, 3))
    table = cb.ones(3)

    def train(faulty):
        net = copy.deepcopy(original)
        optimizer = OPTIMIZERS[kind](list(net.parameters()))

        @wrap
        def step(tokens, labels, checked, at):
            require_positive.forall(1)(checked)
            optimizer.step((F.cross_entropy(net(tokens), labels) + table[at].sum()).backward())

        for is_bad in faulty:
            bad = {name: is_bad and cause == name for name in ("token", "label", "assertion", "term", "argument")}
            tokens = cb.tensor([0, 1, 9 if bad["token"] else 2])[cb.tensor([0, 1, 8 if bad["argument"] else 2])]
            checked, at = cb.tensor([-1.0 if bad["assertion"] else 1.0]), cb.tensor([3 * bad["term"]])
            step(tokens, cb.tensor([0, 1, 2 + bad["label"]]), checked, at)
        if any(faulty):
            assert not isinstance(elsewhere(lambda: everything(net, optimizer)), Exception)
            with pytest.raises((cb.BoundsError, cb.KernelAssertionError)):
                device.sync()
        return everything(net, optimizer)

    np.testing.assert_allclose(train([True, False, False, True, False]), train([False] * 3), atol=1e-6)


@EAGER_AND_REPLAYED
def test_a_step_on_a_known_fault_raises_at_once(device, wrap):
    w, bad = cb.ones(1, requires_grad=True), cb.ones(3)[cb.tensor([7])]
    optimizer = nn.optim.SGD([w], 1.0)
    step = wrap(lambda x: optimizer.step((w * x).sum().backward()))
    for attempt in (bad.item, lambda: step(bad)):
        with pytest.raises(cb.BoundsError):
            attempt()
    step(cb.ones(1))
    assert w.item() == 0


def test_a_step_that_another_threads_fault_undid_is_told_of(device):
    w = cb.ones(1, requires_grad=True)
    bad = elsewhere(lambda: (cb.realize(x := cb.ones(3)[cb.tensor([7])]), x)[1])
    nn.optim.SGD([w], 1.0).step((w * bad).sum().backward())
    with pytest.raises(cb.BoundsError):
        device.sync()
    assert w.item() == 1


@pytest.mark.parametrize("jit", [True, False])
@pytest.mark.parametrize("half", [None, cb.f16])
def test_fit_stops_at_a_bad_example_with_the_weights_from_before_it(cpu, jit, half):
    examples = [(np.array(9 if k == 13 else k % 5), k % 3) for k in range(24)]

    def fit(count):
        cb.seed(0)
        net = nn.Sequential(nn.Embedding(5, 4), nn.BatchNorm1d(4), nn.Linear(4, 3))
        return nn.compile(net, jit=jit, mixed_precision=half), nn.data.DataLoader(examples[:count], 4)

    (stopped, everything_given), (shorter, the_first) = fit(24), fit(12)
    with pytest.raises(cb.BoundsError, match="9 is out of range"):
        stopped.fit(everything_given, verbose=False)
    shorter.fit(the_first, verbose=False)
    np.testing.assert_array_equal(*(everything(model.module, model.optimizer) for model in (stopped, shorter)))
    assert not half or stopped.scaler.get_scale() == shorter.scaler.get_scale()


def test_a_served_function_is_told_of_a_launch_that_nothing_reads(device):
    def model(x):
        require_positive.forall(x.size)(cb.tensor(x))
        return x

    with nn.Serving(model) as serving:
        with pytest.raises(cb.KernelAssertionError):
            serving.run(-np.ones((1, 1), np.float32))
        assert serving.run(np.ones((1, 1), np.float32)).item() == 1


def test_sixteen_threads_each_get_their_own_answer_or_error(device, tmp_path):
    net = nn.Sequential(nn.Embedding(10, 4), nn.Linear(4, 2))
    model, expected = nn.compile(net, "mse"), net(cb.arange(10)).numpy()
    cb.deploy.export(net, np.zeros((1, 2), np.int32), tmp_path / "net.cube")
    bundle, start = cb.deploy.load(tmp_path / "net.cube"), threading.Barrier(16)

    with nn.Serving(net, 4) as one, nn.Serving(net, 4) as two:
        calls = [model.predict, lambda x: model.predict(x.repeat(4, 0), 1)[:1], one.run, two.run, bundle]

        def work(number):
            chance = random.Random(number)
            start.wait()
            for _ in range(12):
                call, token = chance.choice(calls), chance.choice([number % 10, 100 + number])
                if token < 10:
                    np.testing.assert_allclose(call(np.full((1, 2), token))[0, 1], expected[token], atol=1e-5)
                else:
                    with pytest.raises(cb.BoundsError, match=f" {token} "):
                        call(np.full((1, 2), token))

        with ThreadPoolExecutor(16) as pool:
            list(pool.map(work, range(16)))
