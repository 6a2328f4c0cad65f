"""`torch.compile(backend="cubepy")` gives what PyTorch gives."""

import copy
import ctypes
import gc
import logging
import warnings

import numpy as np
import pytest
from safetensors.numpy import save_file

import cubepy as cb
from cubepy.tensors.jit.jitted import Jitted
from tests import rigs

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional

on_two_devices = pytest.mark.parametrize("device", ["cpu", "vulkan"], indirect=True)
on_cpu_first = pytest.mark.parametrize(
    "device", ["cpu", pytest.param("vulkan", marks=pytest.mark.exhaustive)], indirect=True
)


@pytest.fixture(autouse=True)
def afresh(caplog):
    """No graph may quietly go without a plan, either."""
    torch.compiler.reset()
    torch.manual_seed(0)
    with caplog.at_level(logging.INFO, "cubepy"):
        yield
    assert not [each.getMessage() for each in caplog.get_records("call") if "no plan" in each.msg]


def compiled(model, **settings):
    return torch.compile(model, backend="cubepy", options={"device": cb.device()}, **{"fullgraph": True} | settings)


def assert_close(ours, theirs, tolerance=1e-5):
    torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance)


def calls_of(monkeypatch, owner, name):
    calls, function = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **kw: calls.append(1) or function(*args, **kw))
    return calls


@pytest.fixture
def uploads(monkeypatch):
    from cubepy.importers.torch.embedded import mirrors

    return calls_of(monkeypatch, mirrors, "uploaded")


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.norm, self.mix = nn.Embedding(9, 8), nn.LayerNorm(8), nn.Linear(8, 24)

    def forward(self, ids):
        q, k, v = self.mix(self.norm(self.words(ids))).unflatten(-1, (3, 2, 4)).permute(2, 0, 3, 1, 4)
        return F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)


@on_cpu_first
def test_training_follows_pytorch(device):
    model = nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(16, 3))
    twin, x, labels = copy.deepcopy(model), torch.randn(5, 2, 4, 4), torch.tensor([0, 1, 2, 0, 1])
    for each, call in ((model, compiled(model)), (twin, twin)):
        optimizer = torch.optim.SGD(each.parameters(), 0.1, momentum=0.9, fused=True)
        for _ in range(3):
            optimizer.zero_grad()
            (F.cross_entropy(call(x), labels) + call(x * 2).mean()).backward()  # two forward passes are pending
            optimizer.step()
    assert_close(model.state_dict(), twin.state_dict())


@on_cpu_first
def test_lengths_share_plans_forward_and_backward(device, monkeypatch):
    plans, model = calls_of(monkeypatch, Jitted, "_trace"), Block()
    twin, fast = copy.deepcopy(model), compiled(model, dynamic=True)
    for shape in ((3, 5), (2, 7), (4, 16), (5, 2), (3, 11)):
        ids = torch.randint(9, shape)
        assert_close(ours := fast(ids), theirs := twin(ids))
        ours.square().mean().backward()
        theirs.square().mean().backward()
    assert_close([p.grad for p in model.parameters()], [p.grad for p in twin.parameters()])
    assert len(plans) == 2


def test_plans_grow_with_the_logarithm_of_a_size(cpu, monkeypatch):
    def function(x, count):
        return x[1:].softmax(0) * count / x.shape[0]

    plans, fast = calls_of(monkeypatch, Jitted, "_trace"), compiled(function, dynamic=True)
    for length in range(3, 129):
        assert_close(fast(x := torch.randn(length), length + 1), function(x, length + 1))
    assert len(plans) == 8  # 4 buckets of the length, and the count is in the next at the end of each


def by_numpy(model):
    model.weight.detach().numpy()[0, 0] += 1


def by_swapping(model):
    model.weight.data = torch.randn(2, 3)


CHANGES = [
    lambda model: model.weight.data.mul_(2),
    lambda model: model.weight.data[1, 2:].add_(1),
    lambda model: model.state_dict()["weight"].neg_(),
    lambda model: model.load_state_dict({"weight": torch.randn(2, 3)}, strict=False),
    lambda model: setattr(model, "weight", nn.Parameter(torch.randn(2, 3))),
    lambda model: model.weight.untyped_storage().copy_(torch.randn(6).untyped_storage()),
    by_numpy,
    by_swapping,
]


@on_two_devices
def test_only_changed_weights_are_sent_again(device, uploads):
    model, x = nn.Linear(3, 2), torch.randn(4, 3)
    fast, other = compiled(model), compiled(lambda x: model(x) * 2)
    with torch.no_grad():
        for count, change in enumerate([lambda model: None, *CHANGES]):
            change(model)
            for _ in range(3):
                assert_close(other(x), model(x) * 2)  # which must not hide the change from `fast`
                assert_close(fast(x), model(x))
            assert len(uploads) == 2 + count


def test_statistics_that_eager_pytorch_updates_are_noticed(cpu):
    model, x = nn.BatchNorm1d(3), torch.randn(4, 3)
    fast = compiled(model)
    with torch.no_grad():
        for _ in range(3):
            model.train()(x)  # which leaves their versions as they were
            model.eval()
            assert_close(fast(x), model(x))


@pytest.mark.parametrize("kind", ["numpy", "dlpack", "from_numpy", "later"])
def test_a_write_through_an_earlier_view_is_noticed(cpu, uploads, kind):
    model, x = nn.Linear(3, 2, bias=False).requires_grad_(False), torch.randn(4, 3)
    fast = compiled(model)
    if kind == "later":
        fast(x)
        uploads.clear()
    if kind == "from_numpy":
        model.weight.data = torch.from_numpy(view := np.ones((2, 3), np.float32))
    else:
        view = np.from_dlpack(model.weight) if kind == "dlpack" else model.weight.numpy()
    for count in range(1, 4):
        view[1, 1] += 1
        for _ in range(3):
            assert_close(fast(x), model(x))
        assert len(uploads) == count
    view[0, 0] = 7
    del view
    assert_close(fast(x), model(x))


@pytest.mark.parametrize("needs_gradients", [False, True])
def test_a_write_through_a_capsule_of_a_trained_weight_is_noticed(cpu, needs_gradients):
    model, x = nn.Linear(5, 4), torch.randn(4, 5)
    fast, capsule = compiled(model), torch.utils.dlpack.to_dlpack(model.weight)
    elements = (ctypes.c_float * 20).from_address(model.weight.data_ptr())
    with torch.set_grad_enabled(needs_gradients):
        for k in (0, 1, 2):
            elements[k] += 1
            assert_close(fast(x), model(x))
    del capsule


@pytest.mark.parametrize("call", [compiled, lambda model: model], ids=["compiled", "layer"])
def test_a_weight_that_is_rewritten_through_an_old_address_is_compared_from_then_on(cpu, call):
    model, x = nn.Linear(5, 4) if call is compiled else cb.to_torch(cb.nn.Linear(5, 4)), torch.randn(4, 5)
    fast, elements = call(model), np.ctypeslib.as_array((ctypes.c_float * 20).from_address(model.weight.data_ptr()))
    with torch.no_grad():
        for part in (slice(0), slice(0), slice(None), 1, 2):
            elements[part] += 1
            assert_close(fast(x), x @ torch.tensor(elements.tolist()).view(4, 5).T + model.bias)


def test_costly_comparing_is_reported_with_advice_that_works(cpu, monkeypatch, tmp_path):
    from safetensors.torch import load_file

    model, x = nn.Linear(512, 512, bias=False).requires_grad_(False), torch.randn(1, 512)
    fast, kept = compiled(model), model.state_dict()
    with pytest.warns(UserWarning, match="reads 1 MiB of weights in every call") as caught:
        for _ in range(12):
            fast(x)
    assert len([each for each in caught if "MiB" in str(each.message)]) == 1
    comparisons = calls_of(monkeypatch, torch, "equal")
    model.weight.data = model.weight.data.clone()
    fast(x), fast(x)
    assert not comparisons
    save_file({"weight": kept["weight"].numpy() * 2}, tmp_path / "mapped.safetensors")
    model.load_state_dict(load_file(tmp_path / "mapped.safetensors"), assign=True)  # as `from_pretrained` leaves them
    fast(x), fast(x)
    assert bool(comparisons) != hasattr(torch.UntypedStorage, "_swap_data_ptr_")  # which PyTorch 2.11 lacks
    model.weight.data.add_(1)
    assert_close(fast(x), F.linear(x, kept["weight"] * 2 + 1), 1e-4)


def test_models_of_one_class_keep_their_own_weights(cpu, uploads):
    models, x = [nn.Linear(3, 2) for _ in range(2)], torch.randn(4, 3)
    call = compiled(lambda model, x: model(x))
    with torch.inference_mode():
        for k in (0, 0, 0, 1, 1, 1, 0, 1):
            assert_close(call(models[k], x), models[k](x))
    assert len(uploads) == 4


def test_the_devices_memory_goes_with_the_model_and_with_the_result(vulkan):
    def used():
        gc.collect()
        return vulkan.memory_usage().used

    before, model, x = used(), nn.Sequential(nn.Linear(512, 512), nn.Tanh()), torch.randn(2, 512)
    fast = compiled(model)
    for _ in range(4):
        fast(x)
    steady = used()
    for _ in range(20):
        fast(x)
    assert used() == steady > before + 2**20
    del model, fast
    assert used() < before + 2**16


@on_cpu_first
@pytest.mark.parametrize("dynamic", [False, True])
def test_written_inputs_and_views_of_results(device, dynamic):
    def function(x, total):
        total += x.sum(0)
        y = x * 2
        return y, y[1:, ::2], (x + 1).T, (x - 1)[1:, 1], x.sum(0).expand(2, -1), x[1], x.argmax(1), x > 0

    x, totals = torch.randn(3, 4), [torch.ones(4) for _ in range(2)]
    ours, theirs = compiled(function, dynamic=dynamic)(x, totals[0]), function(x, totals[1])
    for _ in range(2):
        torch.testing.assert_close((ours, totals[0]), (theirs, totals[1]), check_stride=True)
        for each in (ours[0], theirs[0], x):
            each.add_(1)


def test_random_numbers_follow_pytorchs_seed_and_their_gradients_match(cpu):
    x, drop = torch.ones(4000, requires_grad=True), compiled(lambda x: F.dropout(x, 0.25) * F.dropout(x * 0 + 1, 0.5))
    first, second = drop(x), drop(x)
    assert not torch.equal(first, second) and abs((first != 0).float().mean() - 0.375) < 0.03
    assert_close(torch.autograd.grad(first.sum(), x)[0], first)
    torch.manual_seed(0)
    again = torch.utils.checkpoint.checkpoint(drop, x, use_reentrant=False)
    assert torch.equal(again, first)
    assert_close(torch.autograd.grad(again.sum(), x)[0], first)


@on_cpu_first
def test_checkpointing_repeats_random_numbers(device):
    def block(x):
        return F.dropout(x * x, 0.25) * F.dropout(x, 0.5) * torch.rand(x.shape)

    def function(x):
        return [torch.utils.checkpoint.checkpoint(block, x, use_reentrant=False) for _ in range(2)]

    call = compiled(function, dynamic=True)
    for length in (3000, 4000):
        x = torch.ones(length, requires_grad=True)
        (first, second), (third, _) = call(x), call(x)
        assert not torch.equal(first, second) and not torch.equal(first, third)
        assert abs((first != 0).float().mean() - 0.375) < 0.04
        assert_close(torch.autograd.grad((first + 2 * second).sum(), x)[0], 3 * (first + 2 * second))


def test_checkpointing_around_attention(cpu):
    def function(x):
        return torch.utils.checkpoint.checkpoint(
            lambda x: F.scaled_dot_product_attention(x, x, x).sin(), x, use_reentrant=False
        )

    x = torch.randn(2, 2, 5, 4, requires_grad=True)
    assert_close(*(torch.autograd.grad(each(x).sum(), x) for each in (compiled(function), function)))


def test_autocast_and_hooks_on_saved_tensors(cpu):
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Tanh()), torch.randn(3, 4)
    with torch.autocast("cpu"), torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda x: x):
        ours, theirs = compiled(model)(x), model(x)
    assert ours.dtype is torch.bfloat16
    assert_close(ours, theirs, 2**-7)
    assert_close(*(torch.autograd.grad(y.sum(), model[0].weight) for y in (ours, theirs)), 2**-5)


def test_floats_that_vary_and_large_integers(cpu):
    with rigs.open_device("vulkan-portable"):  # which has no doubles
        scaled = compiled(lambda x, scale: x * scale + 1)
        for scale in (0.5, 1.5, -2.25):
            assert_close(scaled(x := torch.randn(3), scale), x * scale + 1)
    large = torch.tensor([2**40, -3])
    assert torch.equal(compiled(lambda x: x * 2 + 1)(large), large * 2 + 1)


@pytest.mark.parametrize("norm_first", [False, True])
def test_the_fast_paths_of_transformer_layers(cpu, norm_first):
    layer = nn.TransformerEncoderLayer(8, 2, 16, activation="gelu", batch_first=True, norm_first=norm_first).eval()
    padding, causal = torch.arange(5) >= torch.tensor([[5], [3]]), torch.ones(5, 5, dtype=torch.bool).triu(1)

    def function(x):
        return layer(x, src_key_padding_mask=padding), layer(x, causal), layer.self_attn(x, x, x, padding)

    with torch.no_grad():
        assert_close(compiled(function)(x := torch.randn(2, 5, 8)), function(x))


def test_one_error_lists_the_missing_ops_and_its_advice_works(cpu):
    def function(x):
        return torch.linalg.eigvalsh(x) + torch.linalg.matrix_exp(x)

    with pytest.raises(Exception, match=r'(?s)linalg_eigh.*matrix_exp.*options=\{"ops"'):
        compiled(function)(torch.eye(2))
    options = {"ops": {"aten.linalg_matrix_exp": cb.exp}, "device": "cpu"}
    fast = torch.compile(lambda x: torch.linalg.matrix_exp(x), backend="cubepy", options=options)
    assert_close(fast(torch.ones(1, 1)), torch.ones(1, 1).exp())
    with pytest.raises(Exception, match="has the options 'device' and 'ops'"):
        torch.compile(lambda x: -x, backend="cubepy", mode="max-autotune")(torch.ones(1))
    with pytest.raises(Exception, match="one is on meta"):
        compiled(lambda x: x + 1)(torch.ones(1, device="meta"))


def test_an_index_out_of_range_raises(vulkan):
    fast = compiled(nn.Embedding(3, 2).requires_grad_(False))
    with pytest.raises(cb.BoundsError):
        fast(torch.tensor([3]))
    assert fast(torch.tensor([2])).shape == (1, 2)


@pytest.mark.filterwarnings("ignore:torch.compile cannot trace")
def test_a_compiled_function_may_call_backward(cpu):
    layer, x = nn.Linear(4, 4), torch.randn(2, 4)

    def step(x):
        layer.zero_grad()
        layer(x).square().mean().backward()
        return layer.weight.grad

    assert_close(compiled(step, fullgraph=False)(x), step(x))


def test_gradients_that_need_sizes_and_strides(cpu):
    def loss(x, target):
        y = (x * 2).permute(2, 0, 1).clone()
        y[:, 0] *= 3
        weight = x[:, 0, :, None] * x[:, 1, None]
        others = torch.cdist(x[0], x[1], 3), F.pad(x, (2, 1), "replicate"), F.bilinear(x[0], x[1], weight / 9)
        return F.mse_loss(y, target) + F.huber_loss(y, target) + sum(each.sin().sum() for each in others)

    fast = compiled(loss, dynamic=True)
    for shape in [(3, 6, 4), (5, 2, 7)]:
        x, target = torch.randn(shape, requires_grad=True), torch.randn(shape).permute(2, 0, 1)
        assert_close(*(torch.autograd.grad(each(x, target), x) for each in (fast, loss)))


def test_graph_breaks_are_reported_once(cpu):
    def branching(x):
        x = x + 1 if x.sum() > 0 else x - 1
        return x * 2 if x.max() > 9 else x * 3

    def reports(model, *inputs, **settings):
        with warnings.catch_warnings(record=True, action="always") as caught:
            assert_close(torch.compile(model, **settings)(*inputs), model(*inputs))
        return sum("runs a part of it on the CPU" in str(each.message) for each in caught)

    ours, x = {"backend": "cubepy", "options": {"device": "cpu"}}, torch.ones(2, 3)
    assert reports(branching, x, **ours) == 1
    assert reports(branching, x, backend="eager") == 0
    assert reports(lambda x: x + 2, x, **ours) == 0
    assert reports(nn.GRU(3, 2), x, **ours) == 1  # of which the backend is given nothing
