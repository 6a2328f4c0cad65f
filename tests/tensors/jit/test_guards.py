"""A replay gives what the plain call gives, whatever has changed in Python since it was planned."""

import argparse
import array
import contextvars
import dataclasses
import functools
import itertools
import logging
import operator
import random
import time
import types
import warnings
import weakref

import numpy as np
import pytest

import cubepy as cb
from cubepy import nn

GAIN, OFFSETS, TABLE = 1.0, {"shift": 0.0}, np.ones(3, np.float32)
step = 0  # a global with the name of a method
settings = types.ModuleType("settings")
settings.slope = 1.0


@pytest.fixture
def globals_restored(monkeypatch):
    for name, value in {"GAIN": 1.0, "OFFSETS": {"shift": 0.0}, "TABLE": np.ones(3, np.float32), "step": 0}.items():
        monkeypatch.setitem(globals(), name, value)
    monkeypatch.setattr(settings, "slope", 1.0)


@dataclasses.dataclass(slots=True)
class Options:
    power: int = 1


def helper(x, bias=0.0):
    return x * GAIN + bias


@cb.elementwise
def tilted(x):
    return x * settings.slope


def make_net():
    closed = 1.0

    class Block(nn.Module):
        scale = 1.0

        def __init__(self):
            self.linear, self.__hidden = nn.Linear(3, 3), 0.0

        @property
        def hidden(self):
            return self.__hidden

        def forward(self, x):
            return cb.tanh(self.linear(x)) * self.scale + self.hidden

    class Net(nn.Module):
        def __init__(self):
            self.row, self.listed = nn.Sequential(Block(), nn.Dropout(0.5)), [Block()]
            self.named, self.tree = nn.ModuleDict({"a": nn.LeakyReLU()}), {"deep": [[1.0]]}
            self.options, self.flags = Options(), argparse.Namespace(halves=False)
            self.mix, self.after = np.ones(3, np.float32), functools.partial(helper, bias=0.5)
            self.register_buffer("mask", None)

        def forward(self, x):
            for block in (self.row, *self.listed, *self.named.values()):
                x = block(x)
            x = x * self.tree["deep"][0][0] * self.mix * TABLE * closed + OFFSETS["shift"]
            x = tilted(self.after(x)) ** self.options.power + getattr(self, "extra", 0.0)
            x = x / 2 if self.flags.halves else x
            return x if self.mask is None else x * self.mask

    def close(value):
        nonlocal closed
        closed = value

    net, put = Net(), operator.setitem
    changes = [
        lambda v: put(net.row, 0, Block()),
        lambda v: net.row.append(nn.Softplus()),
        lambda v: setattr(net.row[1], "p", v % 1),
        lambda v: net.row[1].train(v > 1),
        lambda v: put(net.listed, 0, Block()),
        lambda v: net.listed.append(nn.Tanh()),
        lambda v: net.listed.reverse(),
        lambda v: put(net.named, f"k{v:.0f}", nn.ELU(v)),
        lambda v: [net.named.__delitem__(name) for name in list(net.named)[1:]],
        lambda v: setattr(net.named["a"], "negative_slope", v),
        lambda v: setattr(net, "mask", cb.full(3, v) if v > 0.8 else None),
        lambda v: setattr(net.row[0].linear, "weight", nn.Parameter(cb.eye(3) * v)),
        lambda v: setattr(net.row[0].linear, "bias", None),
        lambda v: setattr(net.row[0], "scale", v),
        lambda v: setattr(Block, "scale", v),
        lambda v: setattr(Block, "forward", lambda self, x: self.linear(x) * v),
        lambda v: setattr(net.row[0], "forward", lambda x: x + v),
        lambda v: setattr(net.row[0], "_Block__hidden", v),
        lambda v: vars(net).update(extra=v),
        lambda v: vars(net).pop("extra", None),
        lambda v: put(net.tree["deep"][0], 0, v),
        lambda v: setattr(net.options, "power", 1 + (v > 1)),
        lambda v: setattr(net.flags, "halves", v > 1),
        lambda v: put(net.mix, 1, v),
        lambda v: setattr(net, "after", functools.partial(helper, bias=v)),
        lambda v: put(globals(), "GAIN", v),
        lambda v: put(OFFSETS, "shift", v),
        lambda v: put(TABLE, 0, v),
        lambda v: setattr(settings, "slope", v),
        close,
    ]
    return net, changes


def seeded(function, x):
    cb.seed(1)
    return np.asarray(function(x))


@pytest.mark.parametrize("seed", range(6))
def test_replays_follow_random_changes(cpu, globals_restored, seed):
    chance, (net, changes), x = random.Random(seed), make_net(), np.linspace(-1, 1, 6, dtype=np.float32).reshape(2, 3)
    fast = cb.jit(net)
    with nn.Serving(net) as replayed, nn.Serving(net, jit=False) as plain:
        for change in chance.sample(changes, len(changes)):
            change(chance.uniform(0.5, 1.5))
            expected, served = seeded(net, cb.tensor(x)), plain.run(x)
            for _ in range(chance.choice([1, 2, 10])):
                np.testing.assert_allclose(seeded(fast, x), expected, rtol=1e-5, atol=1e-6)
                np.testing.assert_allclose(replayed.run(x), served, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("seed", range(3))
def test_fit_follows_a_callback_that_changes_anything(cpu, globals_restored, traces, seed):
    x = np.random.default_rng(0).normal(size=(24, 3))

    def fit(jit):
        globals().update(GAIN=1.0, OFFSETS={"shift": 0.0}, TABLE=np.ones(3, np.float32))
        settings.slope, chance = 1.0, random.Random(seed)
        cb.seed(0)
        net, changes = make_net()

        class Meddle(nn.Callback):
            def on_step_end(self, run):
                if chance.random() < 0.08:
                    chance.choice(changes)(chance.uniform(0.5, 1.5))

        model = nn.compile(net, "mse", "sgd", jit=jit)
        return model.fit(x, x, 10, 2, verbose=False, callbacks=[Meddle()], validation_data=(x, x))

    found, expected = fit(True), fit(False)
    for name in ("loss", "val_loss"):
        np.testing.assert_allclose(found[name], expected[name], rtol=1e-4)
    assert 2 < len(traces) < 30


class Counting(nn.Module):
    def __init__(self, source):
        self.linear, self.calls, self.source = nn.Linear(2, 2), 0, source

    def forward(self, x):
        self.calls += 1
        return self.linear(x) + self.source(self)


def reading_back(module):
    return module.calls + 0 * module.linear.bias.sum().item()


SOURCES = {
    "nothing": lambda: lambda module: 0,
    "its count": lambda: lambda module: module.calls % 5,
    "a count and a read-back": lambda: reading_back,
    "numpy's global": lambda: lambda module: np.random.rand(),
    "rarely numpy's": lambda: lambda module: float(np.random.rand() < 0.1),
    "python's": lambda: lambda module: random.gauss(0, 1),
    "a generator": lambda: functools.partial(lambda chance, module: chance.random(), np.random.default_rng(0)),
    "a random state": lambda: functools.partial(lambda chance, module: chance.rand(), np.random.RandomState(0)),
    "an iterator": lambda: functools.partial(lambda numbers, module: next(numbers) % 3, itertools.count()),
}


@pytest.mark.filterwarnings("ignore:the model runs without replay")
@pytest.mark.parametrize("source", SOURCES)
def test_a_forward_with_effects_runs_in_every_call(cpu, source):
    x = np.ones((64, 2), np.float32)

    def everything(jit):
        cb.seed(0), np.random.seed(0), random.seed(0)
        net = Counting(SOURCES[source]())
        model = nn.compile(net, "mse", "sgd", jit=jit)
        found = [*model.fit(x, x, 2, 4, verbose=False)["loss"], model.evaluate(x, x, 4)["loss"]]
        found += model.predict(x, 4).ravel().tolist()
        with nn.Serving(net, jit=jit) as serving:
            found += [serving.run(x[:1])[0, 0] for _ in range(12)]
        return [*found, net.calls]

    np.testing.assert_allclose(everything(True), everything(False), rtol=1e-5)


def fresh_noise(x):
    return x + np.random.default_rng().random()


def imported_noise(x):
    from random import random

    return x + random()


@pytest.mark.parametrize("function", [fresh_noise, imported_noise, lambda x: x + time.perf_counter_ns() % 100_003])
def test_what_cannot_be_seen_is_not_replayed(cpu, caplog, function):
    class Net(nn.Module):
        def forward(self, x):
            return function(x)

    with caplog.at_level(logging.INFO, "cubepy"), warnings.catch_warnings(action="error"):
        assert len(np.unique(nn.compile(Net(), "mse").predict(np.zeros((16, 1)), 1))) > 14
    assert "without replay, because it" in caplog.text


def test_an_ordinary_model_is_planned_once(cpu, globals_restored, traces):
    net, _ = make_net()

    class Log(nn.Callback):
        def on_step_end(self, run):
            globals()["step"] = net.last_step = run.step

    net.last_step, x = 0, np.ones((40, 3))
    type(net).forward = lambda self, x: self.row(x) * self.tree["deep"][0][0]
    nn.compile(net, "mse", metrics=[lambda y, t: abs(y - t).mean()]).fit(x, x, 3, 4, verbose=False, callbacks=[Log()])
    assert len(traces) == 1


def test_jit_ignores_what_the_function_does_not_read(cpu, globals_restored, traces):
    net, log, count = nn.Linear(2, 2), [], 0
    optimizer = nn.optim.Adam(net.parameters())

    @cb.jit
    def train(x):
        nonlocal count
        count += 1
        log.append(x.shape)
        optimizer.step(net(x).sum().backward())

    for k in range(5):
        globals()["step"], optimizer.lr = k, 0.1 / (k + 1)
        net.train(), log.clear(), nn.Linear(1, 1)
        train(cb.ones((1, 2)))
    assert (len(traces), count) == (1, 1)


def test_plans_for_a_flag_are_kept_and_others_freed(cpu, traces):
    net = nn.Sequential(nn.Linear(2, 2), nn.GELU())
    fast, old = cb.jit(net), weakref.ref(net[0].weight)
    for approximate in ("none", "tanh") * 3:
        net[1].approximate = approximate
        fast(cb.ones(2))
    assert len(traces) == 2
    net[0] = nn.Linear(2, 2)
    fast(cb.ones(2))
    assert old() is None


@pytest.mark.parametrize(
    ("is_counting", "cause"), [(False, "uses `numpy.random.default_rng`"), (True, "reads and changes `calls`")]
)
def test_jit_of_a_function_that_differs_each_time_is_right_and_warns(cpu, is_counting, cause):
    fast = cb.jit(Counting(lambda m: m.calls) if is_counting else fresh_noise)
    with pytest.warns(UserWarning, match=cause):
        assert len({fast(cb.zeros(2))[0].item() for _ in range(5)}) == 5


def test_pytorchs_random_numbers_are_drawn_in_every_call(cpu):
    torch = pytest.importorskip("torch")

    def noisy(x):
        return x + torch.randn(1)

    def drawn(function):
        torch.manual_seed(0)
        return [function(cb.zeros(1)).item() for _ in range(8)]

    with pytest.warns(UserWarning, match="reads and changes `randn`"):
        assert drawn(cb.jit(noisy)) == drawn(noisy)


def test_a_function_with_no_source_is_guarded(cpu):
    space = {}
    exec("gain = 2\ndef f(x):\n    return x * gain", space)
    fast = cb.jit(space["f"])
    assert fast(cb.ones(())).item() == 2
    space["gain"] = 3
    assert fast(cb.ones(())).item() == 3


def test_a_module_that_only_a_registry_reaches_is_guarded(cpu):
    layer = nn.LeakyReLU(0.5)
    registry = weakref.WeakValueDictionary({0: layer})
    fast = cb.jit(lambda x: registry[0](x))
    assert fast(cb.tensor(-1.0)).item() == -0.5
    layer.negative_slope = 0.25
    assert fast(cb.tensor(-1.0)).item() == -0.25


def test_each_call_gives_an_array_of_its_own(cpu):
    fast = cb.jit(lambda x: (x, np.zeros(2)))
    fast(cb.ones(1))[1][:] = 7
    assert fast(cb.ones(1))[1].tolist() == [0, 0]


@pytest.mark.parametrize("wrap", [cb.jit, cb.checkpoint])
def test_a_second_run_for_gradients_sees_the_python_of_the_first(cpu, wrap):
    chance, state = np.random.default_rng(0), {"gain": 2.0}
    x, function = cb.ones((), requires_grad=True), wrap(lambda x: x * state["gain"] * chance.random())
    loss = function(x)
    state["gain"] = 100.0
    assert loss.backward()[x].item() == pytest.approx(loss.item())
    assert (state["gain"], chance.random()) == (100, np.random.default_rng(0).random(2)[1])


def test_fresh_random_numbers_never_give_a_wrong_gradient(cpu):
    x = cb.ones((), requires_grad=True)

    def noisy(x):
        return x * np.random.default_rng().random()

    loss = cb.checkpoint(noisy)(x)
    assert loss.backward()[x].item() == loss.item()
    with pytest.raises(cb.CubeError, match="cannot be run again"):
        cb.jit(noisy)(x).backward()


@pytest.mark.parametrize("where", ["PyTorch", "context", "dispatch", "array", "objects"])
def test_a_plan_follows_a_number_wherever_it_is_kept(cpu, where):
    holder = types.SimpleNamespace(factor=1.0)
    change = functools.partial(setattr, holder, "factor", 5.0)
    if where == "PyTorch":
        factor = pytest.importorskip("torch").ones(1)
        planned, change = cb.jit(lambda x: x * factor), functools.partial(factor.fill_, 5)
    elif where == "context":
        variable = contextvars.ContextVar("factor", default=1.0)
        planned, change = cb.jit(lambda x: x * variable.get()), functools.partial(variable.set, 5.0)
    elif where == "dispatch":
        scaled = functools.singledispatch(lambda x: x)
        scaled.register(cb.Tensor, lambda x: x * holder.factor)
        planned = cb.jit(scaled)
    elif where == "array":
        numbers = array.array("f", [1])
        planned, change = cb.jit(lambda x: x * numbers[0]), functools.partial(numbers.insert, 0, 5)
    else:
        objects = np.array([holder])
        planned = cb.jit(lambda x: x * objects[0].factor)
    assert [planned(cb.ones(1)).item() for _ in range(2)] == [1, 1]
    change()
    assert planned(cb.ones(1)).item() == 5


def test_a_call_that_writes_its_state_in_place_still_sees_other_changes(gpu):
    total, step = cb.zeros((4, 8)), cb.ones(8)

    @cb.jit
    def add():
        total[1] += step
        return total.sum()

    assert [add().item() for _ in range(4)] == [8, 16, 24, 32]
    step[:] = 2
    assert [add().item() for _ in range(2)] == [48, 64]
    kept = total.copy()
    assert [add().item() for _ in range(2)] == [80, 96]
    total[...] = 0
    assert (add().item(), kept.sum().item()) == (16, 64)
