"""What a model does besides computing its result: assignments, hooks, flags and its own `train`."""

import copy
import functools
import itertools
import threading
import types
import warnings

import numpy as np
import pytest

import cubepy as cb
from cubepy.deploy import TorchError, UnsupportedTorchError, load_torch
from cubepy.errors import ExportError, GradientError

torch = pytest.importorskip("torch")

from torch.utils.checkpoint import checkpoint  # noqa: E402

from tests.importers.torch.test_module import Of, assert_close, assert_same_gradients  # noqa: E402


def model_of(function, **members):
    torch.manual_seed(0)
    return Of(function, layer=torch.nn.Linear(3, 3), a=torch.randn(3), b=torch.randn(3), **members)


def assigns_buffers(m, x):
    old, m.a, m.b = m.a, m.b, m.a + x[0]
    m.last = x  # only to look at
    return m.layer(x) * old + m.b


def assigns_data(m, x):
    old = m.a.data
    m.a.data = m.a + x[0]
    with torch.no_grad():
        m.layer.weight.data = m.layer.weight.clamp(-0.2, 0.2) * 0.9
    y = m.layer(x)
    y.data = y.round()
    return y * m.a + old


def writes_data(m, x):
    m.layer.weight.data[0].mul_(0.5)
    y = m.layer(x)
    m.a.data.mul_(0.5).add_(y[0])
    m.b.data.copy_(m.layer.bias)
    z = y * 2
    z.detach().clamp_(min=0)
    cut = (y * 3).detach()
    cut += m.layer.bias
    return y * y.data + m.a + m.b * m.layer.bias + z + cut


def checkpoints(m, x):
    y = m.layer(x)
    return m.layer(y + checkpoint(m.layer, y, use_reentrant=True))


def caches(m, x):
    if not hasattr(m, "table"):
        m.register_buffer("table", torch.arange(3.0) * torch.tensor([1, 2, 3]), persistent=False)
        m.is_ready = True
    return m.layer(x) * m.table


@pytest.mark.parametrize("function", [assigns_buffers, assigns_data, writes_data, checkpoints, caches])
def test_each_call_matches_in_gradients_and_state(function, cpu):
    model = model_of(function)
    net = load_torch(model, (torch.ones(2, 3),))
    for _ in range(3):
        assert_same_gradients(net, model, torch.randn(2, 3))
        for name, value in model.state_dict().items():
            assert_close(net.state_dict()[name], value)


def test_an_assigned_buffer_is_a_bundles_state(cpu, tmp_path):
    def function(m, x):
        old, m.total = m.total, m.total + x
        return old

    cb.deploy.export(Of(function, total=torch.zeros(1)), (x := torch.ones(1),), tmp_path / "sum.cube")
    bundle = cb.deploy.load(tmp_path / "sum.cube")
    assert [bundle(x.numpy()).item() for _ in range(3)] == [0, 1, 2]


def test_state_that_a_graph_cannot_follow_is_refused(cpu):
    def first(m, x):
        if not m.flags.done:
            m.a.add_(1)
            m.flags.done = True
        return x + m.a

    def grows(m, x):
        m.a = torch.cat([m.a, m.b])
        return x + m.a.sum()

    flagged, x = model_of(first, flags=types.SimpleNamespace(done=False)), torch.ones(3)
    for model, name in ((flagged, "flags"), (model_of(grows), "a")):
        with pytest.raises(UnsupportedTorchError, match=f"keeps state from call to call in `{name}`"):
            load_torch(model, (x,))
    flagged(x)
    assert_close(load_torch(flagged)(x), flagged(x))
    viewing = Of(lambda m, x: m.whole.add_(1)[0] + m.part, whole=(whole := torch.zeros(6)), part=whole[:3])
    with pytest.raises(UnsupportedTorchError, match="writes `whole`, which shares memory with `part`"):
        load_torch(viewing)(x)


class Schedule:
    step = 0


class Slotted:
    __slots__ = ("step",)

    def __init__(self):
        self.step = 0


STEPS, TOTAL = [0], np.zeros(1)


@pytest.mark.parametrize(
    ("count", "name"),
    [
        (lambda m: setattr(m.plain, "step", m.plain.step + 1) or m.plain.step, "plain"),
        (lambda m: setattr(m.slotted, "step", m.slotted.step + 1) or m.slotted.step, "step"),
        (lambda m: setattr(Schedule, "step", Schedule.step + 1) or Schedule.step, "step"),
        (lambda m: int(np.add(m.array, 1, out=m.array)[0]), "array"),
        (lambda m: torch.tensor(np.add(TOTAL, 1, out=TOTAL)), "TOTAL"),
        (lambda m: next(m.turns), "turns"),
        (lambda m: STEPS.append(1) or len(STEPS), "STEPS"),
    ],
)
def test_a_count_is_refused_wherever_it_is_kept(cpu, count, name):
    model = Of(lambda m, x: x * count(m), plain=Schedule(), slotted=Slotted(), array=np.zeros(1))
    model.turns = itertools.cycle([1, 2])
    with pytest.raises(UnsupportedTorchError, match=f"keeps state from call to call in `{name}`"):
        load_torch(model, (torch.ones(1),))
    assert (Schedule.step, STEPS, model.plain.step, model.slotted.step, model.array[0]) == (0, [0], 0, 0, 0)


def test_a_cache_outside_the_model_is_no_state_and_keeps_nothing_of_the_trace(cpu):
    tables = {}
    model = Of(lambda m, x: x + tables.setdefault(len(x), torch.arange(len(x))))
    assert load_torch(model, (x := torch.ones(3),))(x).tolist() == [1, 2, 3]
    assert not tables


def test_an_lru_cache_keeps_nothing_of_the_trace(cpu):
    table = functools.cache(lambda module, length: torch.arange(length))
    model = Of(lambda m, x: x + table(m, len(x)))
    net = load_torch(model, (x := torch.ones(3),))
    for mode in (True, False):
        assert net.train(mode)(x).tolist() == model(x).tolist() == [1, 2, 3]


class Settings(dict):
    __getattr__ = dict.__getitem__


def with_lambdas(model):
    model.norm, model.features = torch.nn.BatchNorm1d(3), {}
    model.block = lambda x: model.norm(x) * (1 + model.training)
    model.layer.register_forward_hook(lambda *call: model.features.update(layer=call[2]))


def with_a_shared_dict(model):
    model.block, model.features = torch.nn.BatchNorm1d(3), (features := {})
    model.layer.register_forward_hook(lambda *call: features.update(layer=call[2]))


def with_views_of_a_weight(model):
    model.block, model.features, model.settings = torch.nn.Identity(), {}, Settings(scale=2)
    model.turned, model.row = model.layer.weight.t(), model.layer.weight.detach()[1]
    model.function = lambda m, x: m.layer(x) @ m.turned * m.row * m.settings.scale


def with_freezing(model):
    def function(m, x):
        frozen = m.layer.requires_grad_(False)(x)
        m.layer.weight.requires_grad = m.layer.bias.requires_grad = True
        return frozen * m.layer(x)

    model.function = function


@pytest.mark.parametrize("equip", [with_lambdas, with_a_shared_dict, with_views_of_a_weight, with_freezing])
def test_research_code_trains_and_evaluates_as_in_pytorch(cpu, equip):
    def made():
        equip(model := model_of(lambda m, x: m.block(m.layer(x).sin()) + sum(m.features.values())))
        return model

    given, model, x = made(), made(), torch.randn(5, 3)
    net = load_torch(given, (x,))
    assert_close(cb.tensor(given(x).detach()), made()(x))  # importing leaves it working
    ours, theirs = cb.nn.optim.SGD(net.parameters(), lr=0.1), torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(2):
        ours.step((net(x) ** 2).mean().backward())
        theirs.zero_grad(), (model(x) ** 2).mean().backward(), theirs.step()
    assert_close(net.eval()(x), model.eval()(x))


@pytest.mark.parametrize(
    "noise",
    [lambda: torch.manual_seed(1) and torch.randn(3), lambda: torch.randn(3, generator=torch.Generator())],
)
def test_a_model_that_seeds_its_own_numbers_is_refused(cpu, noise):
    with pytest.raises(UnsupportedTorchError, match="seeds its own random numbers"):
        load_torch(Of(lambda m, x: x + noise()), (torch.ones(3),))


def test_a_gradient_through_a_hook_raises(cpu):
    def hooks(m, x):
        y = m.layer(x)
        before = y * 2
        if y.requires_grad:
            y.register_hook(torch.neg)
        return before

    on_weight, on_module, x = model_of(lambda m, x: m.layer(x)), model_of(lambda m, x: m.layer(x)), torch.ones(3)
    on_weight.layer.weight.register_hook(torch.neg)
    on_module.layer.register_full_backward_pre_hook(lambda module, grads: (-grads[0],))
    for model in (model_of(hooks), on_weight, on_module):
        assert_close(y := load_torch(model)(x), model(x))
        with pytest.raises(GradientError, match="hook"):
            y.sum().backward()


@pytest.mark.parametrize("wrap", [lambda function: function, cb.jit], ids=["eager", "replayed"])
def test_a_model_that_asks_what_needs_a_gradient_gets_the_answer_of_each_call(cpu, wrap):
    def hooks(m, x):
        for each in (x, m.layer.bias):
            if each.requires_grad:
                each.register_hook(torch.neg)
        return m.layer(x)

    model = model_of(hooks)
    model.layer.bias.requires_grad = False
    net = load_torch(model, (torch.ones(3),))

    @wrap
    def gradient(x, is_tracked):
        return net(x + cb.zeros(3, requires_grad=is_tracked)).sum().backward()[net.layer.weight]

    assert gradient(cb.ones(3), False).tolist() == [[1, 1, 1]] * 3
    with pytest.raises(GradientError, match="hook"):
        gradient(cb.ones(3), True)
    net.layer.bias.requires_grad = True
    with pytest.raises(GradientError, match="hook"):
        gradient(cb.ones(3), False)


def test_a_branch_on_requires_grad_follows_the_input_which_may_be_written(cpu):
    net = load_torch(model_of(lambda m, x: x.add_(1) * (2 if x.requires_grad else 3)))
    x = cb.ones(3, requires_grad=True)
    assert net(cb.ones(3)).tolist() == [6, 6, 6]
    assert (y := net(x * 1)).tolist() == [4, 4, 4] and y.sum().backward()[x].tolist() == [2, 2, 2]


def test_a_program_keeps_the_history_of_what_it_writes_through_detach(cpu):
    def function(m, x):
        y = m.layer(x)
        y.detach().mul_(3)
        return y.sin() + m.layer.bias

    program = torch.export.export(model_of(function), (x := torch.ones(2, 3),))
    before = str(program.graph)
    assert_same_gradients(load_torch(program), program.module(), x)
    assert str(program.graph) == before


def test_a_write_to_a_detached_view_gives_no_wrong_gradient(cpu):
    def function(m, x):
        cut = m.layer(x).view(3, 2).detach()
        cut += m.layer.bias[:2]
        return cut.T + m.layer(x)

    model, x = model_of(function), torch.ones(2, 3)
    assert_close(y := load_torch(model)(x), model(x))
    with pytest.raises(GradientError, match="Clone that first"):
        y.sum().backward()


class Merging(torch.nn.Linear):
    def train(self, mode=True):
        if mode != self.training:
            self.weight.data += -1 if mode else 1
        return super().train(mode)


class Folding(torch.nn.Linear):
    def train(self, mode=True):
        self.folded = None if mode else self.weight * 2
        return super().train(mode)

    def forward(self, x):
        return x @ (self.weight if self.training else self.folded)


def test_a_models_own_train_may_read_weights_and_not_write_them(cpu, tmp_path):
    model, x = Merging(3, 3), torch.ones(1, 3)
    with pytest.raises(UnsupportedTorchError, match=r"own train\(\) changes `weight`"):
        cb.deploy.export(model, (x,), tmp_path / "merged.cube")
    assert_close(load_torch(model.eval())(x), model(x))
    model = Folding(3, 3)
    assert_close(load_torch(model).eval()(x), copy.deepcopy(model).eval()(x))


class Caching(torch.nn.Linear):
    table = None

    def train(self, mode=True):
        self.table = None if mode else self.table
        return super().train(mode)

    def forward(self, x):
        if self.table is None and not self.training:
            self.table = self.weight.flip(0)
        return x @ (self.weight.flip(0) if self.training else self.table)


class PartlyFrozen(torch.nn.Sequential):
    def __init__(self, *sizes):
        super().__init__(torch.nn.Linear(*sizes), torch.nn.BatchNorm1d(sizes[1]))

    def train(self, mode=True):
        super().train(mode)[1].eval().weight.requires_grad = False
        return self


class Sharpening(torch.nn.Linear):
    sharpness = 1

    def eval(self):
        self.sharpness = 3
        return super().eval()

    def forward(self, x):
        return self.to(x.device).float().weight @ x.T * self.sharpness


@pytest.mark.parametrize(
    ("kind", "was_in_eval"), [(Caching, True), (Folding, True), (PartlyFrozen, False), (Sharpening, False)]
)
def test_a_models_own_train_and_eval_are_followed(cpu, kind, was_in_eval):
    model, x = kind(3, 3), torch.randn(5, 3)
    if was_in_eval:
        model.eval()(x)
    net = load_torch(model, (x,))
    ours, theirs = cb.nn.optim.SGD(net.parameters(), lr=0.1), torch.optim.SGD(model.parameters(), lr=0.1)
    ours.step((net.train()(x) ** 2).mean().backward())
    (model.train()(x) ** 2).mean().backward(), theirs.step()
    assert [each.training for each in net.modules()] == [each.training for each in model.modules()]
    assert_close(net.eval()(x), model.eval()(x))


def test_a_train_that_is_a_training_loop_is_never_called(cpu):
    calls = []

    class Agent(torch.nn.Sequential):
        def train(self, epochs=2):
            calls.append(epochs)

    net = load_torch(Agent(torch.nn.Dropout()), (x := torch.ones(50),))
    assert net.eval()(x).tolist() == [1] * 50 != net.train()(x).tolist()
    assert not calls


@pytest.mark.parametrize("wrap", [lambda net: net, cb.jit], ids=["eager", "replayed"])
def test_a_setting_outside_the_model_is_followed(cpu, wrap):
    args, config = types.SimpleNamespace(scale=2.0), {"shift": 1}
    net = wrap(load_torch(Of(lambda m, x: x * args.scale + config["shift"]), (x := torch.ones(1),)))
    for args.scale, config["shift"] in [(2.0, 1), (2.0, 1), (5.0, 1), (5.0, 4), (2.0, 1)]:
        assert net(x).item() == args.scale + config["shift"]


def test_a_hook_that_removes_itself_torchscript_and_lazy_layers_are_refused(cpu):
    model, x = torch.nn.Linear(3, 3), torch.ones(3)
    handle = model.register_forward_pre_hook(lambda module, given: handle.remove() or given[0] * 2)
    with pytest.raises(UnsupportedTorchError, match="call the model once before you import it"):
        load_torch(model, (x,))
    first, later = model(x), model(x)
    assert not torch.equal(first, later)
    assert_close(load_torch(model)(x), later)
    with warnings.catch_warnings(action="ignore"), pytest.raises(UnsupportedTorchError, match="`0` is TorchScript"):
        load_torch(torch.nn.Sequential(torch.jit.trace(model, x)))
    with pytest.raises(UnsupportedTorchError, match="the model is lazy"):
        load_torch(torch.nn.LazyLinear(3), (x,))


def test_settings_cannot_be_changed_and_examples_must_differ(cpu):
    net, x = load_torch(Of(lambda m, x: m.drop(x) * m.scale, drop=torch.nn.Dropout(), scale=2)), torch.ones(2)
    for owner, name in ((net.drop, "p"), (net, "scale")):
        with pytest.raises(TorchError, match=f"setting `{name}` would not change"):
            setattr(owner, name, 0.0)
    model = Of(lambda m, x, y: x - 2 * y)
    with pytest.raises(TorchError, match="exported with one tensor as both"):
        load_torch(torch.export.export(model, (x, x)))
    assert load_torch(torch.export.export(model, (x, x.clone())))(x, x * 5).tolist() == [-9, -9]


def test_errors_name_the_cause_and_a_way_out(cpu, tmp_path, capfd):
    with pytest.raises(TorchError, match=r"`0` \(BatchNorm1d\) branches .* Give it a momentum"):
        load_torch(torch.nn.Sequential(torch.nn.BatchNorm1d(3, momentum=None)), (x := torch.ones(4, 3),))
    assert "def forward" not in capfd.readouterr().err
    model, path = Of(lambda m, x: x.squeeze(0) * round(x.shape[0] / 2)), tmp_path / "rows.cube"
    with pytest.raises(ExportError, match=r"test_side_effects\.py:\d+: .* min=2"):
        cb.deploy.export(model, (x,), path, dynamic_shapes={"x": {0: cb.Dim("rows", max=9)}})
    cb.deploy.export(model, (x,), path, dynamic_shapes={"x": {0: cb.Dim("rows", min=2, max=9)}})
    bundle = cb.deploy.load(path)
    for rows in range(2, 10):
        assert_close(bundle((x := torch.ones(rows, 3)).numpy()), model(x))


@pytest.mark.parametrize(
    "add",
    [
        lambda weight, n: weight.data.add_(n),
        lambda weight, n: setattr(weight, "data", weight.data + n),
        torch.no_grad()(lambda weight, n: weight.add_(n)),
    ],
)
def test_a_merging_model_that_cannot_be_copied_is_left_as_it_was(cpu, add):
    class Merged(torch.nn.Linear):
        def train(self, mode=True):
            if mode != self.training:
                add(self.weight, -1 if mode else 1)
            return super().train(mode)

    model, x = Merged(3, 3).eval(), torch.ones(1, 3)
    model.scale, model.lock, expected = torch.ones(3), threading.Lock(), model(x)
    assert_close(load_torch(model, (x,)).train().eval()(x), expected)
    assert torch.equal(model(x), expected) and not model.training
