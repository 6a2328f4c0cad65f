"""What `load_torch` gives: its weights, inputs, modes, state and gradients."""

import copy
import dataclasses
import math

import numpy as np
import pytest

import cubepy as cb
from cubepy import nn
from cubepy.deploy import TorchError, UnsupportedTorchError, load_torch
from cubepy.errors import DTypeError, GradientError, ShapeError

torch = pytest.importorskip("torch")
F = torch.nn.functional

on_two_devices = pytest.mark.parametrize("device", ["cpu", "vulkan"], indirect=True)


class Of(torch.nn.Module):
    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            is_buffer = type(member) is torch.Tensor
            self.register_buffer(name, member) if is_buffer else setattr(self, name, member)

    def forward(self, x, *rest):
        return self.function(self, x, *rest)


def assert_close(ours, theirs, tolerance=1e-5):
    wanted = theirs.detach().float().numpy()
    assert ours.shape == wanted.shape
    np.testing.assert_allclose(np.asarray(ours), wanted, rtol=0, atol=tolerance * max(np.abs(wanted).max(), 1))


def assert_same_gradients(net, model, *inputs):
    gradients = (net(*inputs) ** 2).sum().backward()
    model.zero_grad()
    (model(*inputs) ** 2).sum().backward()
    for name, weight in net.named_parameters():
        assert_close(gradients[weight], model.get_parameter(name).grad)


def convnet():
    torch.manual_seed(0)
    layers = torch.nn.Conv2d(3, 4, 3), torch.nn.BatchNorm2d(4), torch.nn.ReLU(), torch.nn.AdaptiveAvgPool2d(1)
    return torch.nn.Sequential(*layers, torch.nn.Flatten(), torch.nn.Linear(4, 2))


@on_two_devices
def test_it_has_both_modes_and_its_buffers_are_state(device):
    model, x = convnet().eval(), torch.randn(5, 3, 8, 8)
    net = load_torch(model, (x,))
    assert not net.training and set(net.state_dict()) == set(model.state_dict())
    assert_close(net(x), model(x))
    fast = cb.jit(net.train())
    model.train()
    for _ in range(3):
        with cb.no_grad():
            assert_close(fast(x.numpy()), model(x))
    assert_close(net[1].running_var, model[1].running_var)
    assert net[1].num_batches_tracked.item() == 3
    assert_same_gradients(net, model, x)
    net[1].eval(), model[1].eval()
    assert_close(net(x), model(x))


def test_tied_weights_stay_tied_and_the_module_is_left_alone(cpu, tmp_path):
    model = Of(lambda m, x: m.head(m.table(x)), table=torch.nn.Embedding(7, 4), head=torch.nn.Linear(4, 7))
    model.head.weight, ids = model.table.weight, torch.tensor([[1, 6, 1]])
    torch.export.save(torch.export.export(model, (ids,)), tmp_path / "tied.pt2")
    for net in load_torch(model, (ids,)), load_torch(tmp_path / "tied.pt2"):
        assert net.head.weight is net.table.weight and len(list(net.parameters())) == 2
        assert_same_gradients(net, model, ids)
        with cb.no_grad():
            net.head.bias[...] = 5
    assert model.head.bias.max() < 5


def test_sizes_that_a_model_treats_differently_are_traced_again(cpu):
    model = Of(lambda m, x: (x[::2] if x.shape[0] % 2 else x.flip(0) + x.shape[0]).squeeze())
    net = load_torch(model, (torch.ones(4, 3),), dynamic_shapes={"x": {0: cb.Dim("rows", max=9)}})
    for rows in (4, 8, 3, 7, 1):
        assert_close(net(x := torch.randn(rows, 3)), model(x))
    with pytest.raises(ShapeError, match=r"`rows` is 10 in the input `x`, and must be from 1 to 9"):
        net(torch.ones(10, 3))
    with pytest.raises(ShapeError, match=r"has shape \(rows, 3\) in this model, not \(4, 2\)"):
        net(torch.ones(4, 2))
    with pytest.raises(DTypeError, match="holds f32 in this model, not int64"):
        net(np.ones((4, 3), np.int64))


def test_an_exported_program_refuses_what_it_was_not_exported_for(cpu):
    model = Of(lambda m, x, y: F.dropout(x + y[::2] if x.shape[0] % 3 else x, training=False))
    rows = torch.export.Dim.DYNAMIC(max=20)
    net = load_torch(torch.export.export(model, (torch.ones(4), torch.ones(8)), dynamic_shapes=([rows], ([rows],))))
    assert_close(net(x := torch.randn(5), y := torch.randn(10)), model(x, y))
    for sizes, condition in {(6, 12): r"x.shape\[0\] % 3", (5, 8): "==", (22, 44): "<= 20"}.items():
        with pytest.raises(ShapeError, match=f"exported for inputs with .*{condition}"):
            net(*map(torch.ones, sizes))
    with pytest.raises(TorchError, match="exported in eval mode, and cannot run in train mode"):
        net.train()(x, y)


@dataclasses.dataclass
class Pair:
    total: object
    parts: object


class Memory:
    def __init__(self, seen):
        self.seen, self.calls = seen, 0


def test_nested_inputs_and_results_and_objects_that_it_changes(cpu):
    def function(m, x, memory, scale):
        memory.seen, memory.calls = torch.cat([memory.seen, x["a"]]), memory.calls + 1
        return Pair(memory.seen.sum() * scale, {"each": [x["a"], x["b"][0] > 0, None]})

    x = {"a": torch.ones(2), "b": (torch.tensor([-1, 1]),)}
    net = load_torch(Of(function), (x, Memory(torch.ones(3)), 2))
    found = net(x, memory := Memory(np.full(3, 2.0)), 2)
    assert type(found) is Pair and found.total.item() == 16 and found.parts["each"][1].tolist() == [False, True]
    assert memory.seen.tolist() == [2, 2, 2, 1, 1] and memory.calls == 1
    with pytest.raises(DTypeError, match="imported with `rest_1` as 2, not 3"):
        net(x, Memory(torch.ones(3)), 3)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.save_for_backward(x)
        ctx.factor = factor
        return x.round()

    @staticmethod
    def backward(ctx, grad):
        return -ctx.factor * grad * ctx.saved_tensors[0].cos(), None


class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(x, factor=3.0):
        with torch.no_grad():
            return x.sin()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.factor = inputs[1]

    @staticmethod
    def backward(ctx, grad):
        return ctx.factor * grad, None


def test_gradients_stop_and_turn_where_they_do_in_pytorch(cpu):
    scaled, forward = Scaled.apply, vars(Scaled)["forward"]

    def function(m, x):
        y = m.layer(x)
        with torch.no_grad():
            frozen = y.exp()
        return y * frozen + y.detach() * y + Reversed.apply(y * 3, 0.5) + scaled(scaled(y)) * y

    model, x = Of(function, layer=torch.nn.Linear(3, 3)), torch.randn(2, 3)
    assert_same_gradients(load_torch(model, (x,)), model, x)
    assert "apply" not in vars(torch.autograd.function._SingleLevelFunction)
    assert vars(Scaled)["forward"] is forward


def test_a_tracked_tensor_that_is_written_unseen_gives_no_wrong_gradient(cpu):
    def function(m, x):
        y = m.layer(x)
        with torch.no_grad():
            y.clamp_(min=0)
        return y + m.layer.bias

    model, x = Of(function, layer=torch.nn.Linear(3, 3)), torch.randn(2, 3)
    assert_close(y := load_torch(model, (x,))(x), model(x))
    with pytest.raises(GradientError, match=r"aten.clamp .* writes a tracked tensor"):
        y.sum().backward()


@on_two_devices
def test_cond_replays_and_its_other_branch_sends_no_gradient(device):
    model = Of(lambda m, x: torch.cond(x.sum() > 0, lambda x: x.sqrt(), lambda x: x * 2, (x,)))
    net = load_torch(model, (torch.ones(3),))
    both = cb.jit(cb.value_and_grad(lambda x: net(x).sum()))
    for number, value, slope in ((4, 6, 0.25), (-4, -24, 2)):
        assert net(x := cb.full(3, float(number))).sum().item() == value
        assert [each.tolist() for each in both(x)] == [value, [slope] * 3]


def test_all_that_is_unsupported_is_listed_and_can_be_supplied(cpu):
    inner = Of(lambda m, x: torch.linalg.matrix_exp(x))
    model, x = Of(lambda m, x: torch.special.airy_ai(m.inner(x)), inner=inner), torch.zeros(2, 2)
    with pytest.raises(UnsupportedTorchError) as refusal:
        load_torch(model, (x,))
    assert "aten.linalg_matrix_exp, in `inner` (Of)" in str(refusal.value)
    assert "aten.special_airy_ai, in the model's own forward" in str(refusal.value)
    ops = {"aten.linalg_matrix_exp": lambda x: x + 2, torch.ops.aten.special_airy_ai.default: lambda x: x * 3}
    assert load_torch(model, (x,), ops=ops)(x).tolist() == [[6, 6], [6, 6]]


def test_int64_is_exact_or_raises(cpu, tmp_path):
    model, ids = Of(lambda m, x: (x * 100_003 + 7) % 1009), torch.tensor([5, 2**20])
    net = load_torch(model, (ids,))
    assert net(ids).dtype is cb.i64 and net(ids).tolist() == model(ids).tolist()
    cb.deploy.export(net, ids // 1000, tmp_path / "hash.cube")
    bundle = cb.deploy.load(tmp_path / "hash.cube")
    assert bundle(np.array([5, 999])).tolist() == model(torch.tensor([5, 999])).tolist()
    with pytest.raises(cb.RangeError, match="does not fit in i32"):
        bundle(ids.numpy())


@on_two_devices
def test_halves(device):
    def function(m, x):
        y = m.first(x) * 1000  # whose square f16 cannot hold
        return m.second(y * y.float().pow(2).mean(-1, keepdim=True).rsqrt())

    model, x = Of(function, first=torch.nn.Linear(8, 8), second=torch.nn.Linear(8, 8)), torch.randn(4, 8)
    found = load_torch(model, (x,)).to(cb.f16)(x)
    assert found.dtype is cb.f16
    assert_close(found, model(x), 5e-3)
    layer = copy.deepcopy(model.first).bfloat16()
    net = load_torch(layer, (x.bfloat16(),))
    assert net.weight.dtype is net(x).dtype is cb.bf16
    assert_close(net(x), layer(x.bfloat16()), 2e-2)
    assert_close(net.to(cb.f32)(x), layer.float()(x))


def test_it_trains_with_dropout(cpu):
    torch.manual_seed(0), cb.seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(2, 16), torch.nn.Dropout(0.2), torch.nn.Linear(16, 2)).eval()
    x = np.random.default_rng(0).standard_normal((70, 2), np.float32)
    net = load_torch(model, (x,), dynamic_shapes=({0: torch.export.Dim("batch")},))
    trained = nn.compile(net, loss="cross_entropy", optimizer="adam", learning_rate=0.05)
    trained.fit(x, labels := (x[:, 0] > x[:, 1]).astype(np.int32), epochs=5, batch_size=32, verbose=False)
    assert np.mean(trained.predict(x).argmax(1) == labels) > 0.9
    assert not np.array_equal(net.train()(x), net(x)) and np.array_equal(net.eval()(x), net(x))


def test_what_is_no_model_is_refused(cpu, tmp_path):
    torch.save(convnet().state_dict(), tmp_path / "weights.pt2")
    with pytest.raises(TorchError, match=r"A checkpoint that torch\.save wrote holds no program"):
        load_torch(tmp_path / "weights.pt2")
    with pytest.raises(FileNotFoundError, match="cannot read"):
        load_torch(tmp_path / "absent.pt2")
    with pytest.raises(DTypeError, match="not a function"):
        load_torch(lambda x: x, (torch.ones(1),))
    with pytest.raises(TorchError, match="branches on the values in a tensor"):
        load_torch(Of(lambda m, x: x if x.sum() > 0 else -x), (torch.ones(2),))


def test_state_in_plain_attributes_is_refused_and_a_value_kept_to_look_at_is_not(cpu):
    def remembers(m, x):
        m.last = x if m.last is None else m.last + x
        return m.last

    def counts(m, x):
        m.calls += 1
        return x * m.calls

    def shows(m, x):
        m.last = x * 2
        return m.last + 1

    for function, name in ((remembers, "last"), (counts, "calls")):
        with pytest.raises(UnsupportedTorchError, match=f"keeps state from call to call in `{name}`"):
            load_torch(Of(function, last=None, calls=0), (torch.ones(2),))
    assert load_torch(Of(shows), (torch.ones(2),))([1, 2]).tolist() == [3, 5]


def test_an_input_is_written_and_a_part_cannot_be_changed(cpu):
    model = torch.nn.Sequential(torch.nn.ReLU(inplace=True), torch.nn.Linear(2, 2))
    net = load_torch(model, (torch.ones(2),))
    for x in (torch.tensor([-1.0, 2]), np.array([-1.0, 2]), cb.tensor([-1.0, 2])):
        assert_close(net(x), model(torch.tensor([-1.0, 2])))
        assert x.tolist() == [0, 2]
    with pytest.raises(DTypeError, match="only holds weights"):
        net[1].register_forward_hook(print)
    net[1].weight = nn.Parameter(cb.ones((3, 2)))
    with pytest.raises(ShapeError, match=r"needs `1.weight` of shape \(2, 2\)"):
        net(x)
    setattr(net, "1", nn.Linear(2, 2))
    with pytest.raises(TorchError, match="`1` was replaced"):
        net(x)


def test_random_ops_draw_from_the_right_distributions(cpu):
    def function(m, x):
        rows = x.expand(4000, 3)
        return torch.multinomial(x, 4000, True), torch.multinomial(rows, 2), torch.bernoulli(rows), F.dropout(rows, 0.2)

    cb.seed(0)
    repeated, distinct, coins, dropped = map(np.asarray, load_torch(Of(function))(torch.tensor([0.25, 0, 0.75])))
    for shares in (np.bincount(repeated) / 4000, np.bincount(distinct[:, 0]) / 4000, coins.mean(0), dropped.mean(0)):
        np.testing.assert_allclose(shares, [0.25, 0, 0.75], atol=0.03)
    assert (distinct.sum(1) == 2).all() and abs(np.mean(dropped[:, 0] == 0) - 0.2) < 0.03


def test_a_rotary_embedding_in_complex_numbers(cpu):
    def function(m, x):
        angles = torch.arange(x.shape[1])[:, None] * m.layer.bias[:2]
        pairs = torch.view_as_complex(m.layer(x).unflatten(-1, (2, 2)))
        return torch.view_as_real(pairs * (torch.polar(torch.ones_like(angles), angles) * 2)[None]).flatten(2)

    model, x = Of(function, layer=torch.nn.Linear(4, 4)), torch.randn(2, 3, 4)
    assert_close((net := load_torch(model, (x,)))(x), model(x))
    assert_same_gradients(net, model, x)
    with pytest.raises(UnsupportedTorchError, match="a complex result"):
        load_torch(Of(lambda m, x: torch.complex(x, x)), (x,))


def test_state_and_losses_are_not_rounded_to_halves(cpu):
    torch.manual_seed(0)
    model = Of(lambda m, x: (m.norm(m.layer(x)) * 300).square().sum(), layer=torch.nn.Linear(2, 2))
    model.norm, x = torch.nn.BatchNorm1d(2), torch.randn(8, 2) * 5000
    net = load_torch(model, (x,)).to(cb.f16)
    assert_close(net(x), model(x), 1e-2)
    assert model.norm.running_var.max() > 65504
    assert_close(net.norm.running_var, model.norm.running_var, 1e-2)


def test_weights_that_are_reached_by_other_ways_are_still_the_weights(cpu):
    layer, recurrent = torch.nn.Linear(3, 3), torch.nn.LSTM(3, 2, bidirectional=True)
    model = Of(lambda m, x: m.recurrent(x @ m.listed[0] + layer.bias)[0], layer=layer, recurrent=recurrent)
    model.listed, x = [layer.weight], torch.randn(4, 2, 3)
    assert_close((net := load_torch(model, (x,)))(x), model(x))
    assert_same_gradients(net, model, x)


@pytest.mark.filterwarnings("error:the model uses axis")
@pytest.mark.parametrize(
    ("kind", "settings"),
    [("LSTM", {"proj_size": 2, "bidirectional": True, "batch_first": True}), ("GRU", {"num_layers": 2}), ("RNN", {})],
)
def test_one_trace_of_a_recurrent_layer_serves_every_length(cpu, kind, settings):
    def joined(m, x):
        y, state = m.layer(x)
        return torch.cat([each.flatten() for each in (y, *state)])

    model, axis = Of(joined, layer=getattr(torch.nn, kind)(3, 4, **settings)), int("batch_first" in settings)
    inputs = [torch.randn(length, 2, 3).movedim(0, axis) for length in (5, 3, 8)]
    net = load_torch(model, (inputs[0],), dynamic_shapes={"x": {axis: cb.Dim("length", min=2, max=8)}})
    for x in inputs:
        assert_close(net(x), model(x))
    assert_same_gradients(net, model, x)


def test_a_recurrent_layer_can_be_replaced_by_its_aten_name(cpu):
    model, x = Of(lambda m, x: m.layer(x)[0], layer=torch.nn.GRU(3, 3)), torch.randn(4, 2, 3)
    assert_close(load_torch(model, (x,), ops={"aten.gru": lambda x, state, *_: (2 * x, state)})(x), 2 * x)


def test_a_size_that_becomes_a_python_number_is_reported_with_its_line(cpu):
    model = Of(lambda m, x: x / math.sqrt(x.shape[0]))
    with pytest.warns(UserWarning, match=rf"axis 0 of `x` .* at .*module.py:{model.function.__code__.co_firstlineno},"):
        net = load_torch(model, (torch.ones(4),), dynamic_shapes={"x": {0: cb.Dim("n", max=9)}})
    assert_close(net(torch.ones(9)), torch.full((9,), 1 / 3))


def test_distributions(cpu, monkeypatch):
    monkeypatch.setattr(torch.distributions.Distribution, "_validate_args", True)  # which dynamo turns off for good
    model, x = Of(lambda m, x: torch.distributions.Normal(x, x.exp()).log_prob(2 * x)), torch.randn(2, 3)
    assert_close(load_torch(model, (x,))(x), model(x))
    with pytest.raises(ValueError, match="scale"):  # PyTorch's own checks are on again
        torch.distributions.Normal(0.0, -1.0)


def test_a_forward_that_takes_a_gradient_is_right_or_refused_by_name(cpu):
    def with_slope(function):
        def forward(m, x):
            return torch.autograd.grad(function(y := m.layer(x)).sum(), y, create_graph=True)[0]

        return Of(forward, layer=torch.nn.Linear(3, 3))

    model, x = with_slope(lambda y: y * y), torch.randn(2, 3)
    assert_close(load_torch(model, (x,))(x), model(x))
    with pytest.raises(TorchError, match=r"torch\.autograd\.grad.*cb\.grad"):
        load_torch(with_slope(torch.tanh), (x,))
