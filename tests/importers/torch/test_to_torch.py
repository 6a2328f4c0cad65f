"""`cb.to_torch`: a kernel in PyTorch's code, beside the same formula in PyTorch's own ops."""

import copy
import gc
import pickle

import numpy as np
import pytest

import cubepy as cb
from cubepy import Array, f32, nn
from cubepy.errors import ArgumentError, DTypeError, GradientError

torch = pytest.importorskip("torch")

from torch.utils.checkpoint import checkpoint  # noqa: E402

assert_close = torch.testing.assert_close


@cb.kernel
def neighbours(x: Array[f32], scale: f32, out: Array[f32]) -> None:
    i, j = cb.index()
    out[i, j] = scale * x[i, j] * x[i + 1, j]


@cb.custom_op
def products(x, scale=1.0):
    out = cb.empty((x.shape[0] - 1, x.shape[1]))
    neighbours.forall(*out.shape)(x, scale, out)
    return out


@products.backward
def _(grad, result, x, scale):
    return scale * (cb.pad(grad * x[1:], [(0, 1), (0, 0)]) + cb.pad(grad * x[:-1], [(1, 0), (0, 0)]))


class Net(torch.nn.Module):
    def __init__(self, middle):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.middle = torch.nn.Linear(3, 4), middle

    def forward(self, x):
        y = self.middle(self.first(x), scale=0.5)
        return y.tanh() / y.shape[0]


def nets():
    return Net(cb.to_torch(products)), Net(lambda x, scale: scale * x[:-1] * x[1:])


def called(model, how, **settings):
    torch.compiler.reset()
    options = {"device": cb.device()} if how == "cubepy" else None
    return model if how == "eager" else torch.compile(model, backend=how, fullgraph=True, options=options, **settings)


def gradients(model, y):
    return torch.autograd.grad(y.square().sum(), list(model.parameters()))


WAYS = [("vulkan", "eager"), ("cpu", "aot_eager"), ("cpu", "cubepy")]


@pytest.mark.parametrize(
    ("device", "how"), [*WAYS, pytest.param("vulkan", "cubepy", marks=pytest.mark.exhaustive)], indirect=["device"]
)
def test_a_kernel_has_its_gradient_at_any_size(device, how):
    model, twin = nets()
    call = called(model, how, dynamic=True)
    for number, rows in enumerate((5, 9, 12)):
        with torch.compiler.set_stance("fail_on_recompile" if number else "default"):
            assert_close(ours := call(x := torch.randn(rows, 3)), theirs := twin(x))
        assert_close(gradients(model, ours), gradients(twin, theirs))


def test_a_kernel_travels_into_a_bundle_of_variable_size(vulkan, tmp_path):
    (model, twin), x, rows = nets(), torch.randn(5, 3), cb.Dim("rows", min=3, max=40)
    program = torch.export.export(model, (x,), dynamic_shapes={"x": {0: torch.export.Dim("rows", min=3, max=40)}})
    assert_close(program.module()(longer := torch.randn(7, 3)), twin(longer))
    imported = [cb.deploy.load_torch(program), cb.deploy.load_torch(model, (x,), dynamic_shapes={"x": {0: rows}})]
    del model
    gc.collect()
    for net in imported:
        found = (net(longer) ** 2).sum().backward()[net.first.weight]
        assert_close(torch.tensor(found.numpy()), gradients(twin, twin(longer))[0])
    cb.deploy.export(imported[1], x.numpy(), path := tmp_path / "net.cube", dynamic_shapes={"x": {0: rows}})
    assert b"neighbours" in path.read_bytes()
    bundle = cb.deploy.load(path)
    for count in (3, 17, 40):
        assert_close(torch.tensor(bundle((x := torch.randn(count, 3)).numpy())), twin(x))
    del imported, net, found
    gc.collect()
    with pytest.raises(cb.deploy.TorchError, match="layer that is gone"):
        cb.deploy.load_torch(program)


@pytest.mark.parametrize("how", ["eager", "cubepy"])
def test_a_module_trains_with_pytorchs_optimizer(cpu, how):
    own = nn.Sequential(nn.Linear(3, 4, bias=False), nn.BatchNorm1d(4))
    before, layer = own.state_dict(), cb.to_torch(own)
    twin = torch.nn.Sequential(torch.nn.Linear(3, 4, bias=False), torch.nn.BatchNorm1d(4))
    twin.load_state_dict(layer.state_dict())
    x, target, results = torch.randn(6, 3), torch.randn(6, 4), []
    for model, call in ((layer, called(layer, how)), (twin, twin)):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(3):
            optimizer.zero_grad()
            (call(x) - target).square().mean().backward()
            optimizer.step()
        model.eval()
        results.append((call(x), copy.deepcopy(model)(x), model.get_buffer("1.running_var")))
    assert_close(*results)
    assert own.training and all(np.array_equal(x.numpy(), before[name].numpy()) for name, x in own.state_dict().items())


@pytest.mark.parametrize("how", ["eager", "cubepy"])
def test_nested_results_integers_and_random_numbers(cpu, how):
    @cb.to_torch
    def layer(x, picks):
        return {"kept": x * (cb.uniform(x.shape) < 0.5), "rest": (x[picks["at"]], x.argmax())}

    call = called(lambda x: [layer(x, {"at": torch.tensor([2, 0])}) for _ in range(2)], how)
    x = torch.arange(1.0, 201.0, requires_grad=True)
    torch.manual_seed(1)
    first, second = call(x)
    assert first["rest"][0].tolist() == [3, 1] and first["rest"][1].item() == 199
    assert first["rest"][1].dtype is torch.int64
    assert not torch.equal(first["kept"], second["kept"]) and 70 < first["kept"].count_nonzero() < 130
    assert torch.equal(torch.autograd.grad(first["kept"].sum(), x)[0], (first["kept"] != 0).float())
    torch.manual_seed(1)
    assert torch.equal(call(x)[0]["kept"], first["kept"])


def test_compiled_code_follows_what_the_function_reads(cpu):
    settings, offset = {"scale": 2.0}, cb.ones(3)
    call = called(cb.to_torch(lambda x: x * settings["scale"] + offset), "cubepy")
    assert [call(torch.ones(3))[0].item() for _ in range(3)] == [3, 3, 3]
    settings["scale"] = 5.0
    offset[...] = 2
    assert call(torch.ones(3))[0].item() == 7


@pytest.mark.parametrize("how", ["eager", "cubepy"])
def test_each_submodule_has_its_own_mode(cpu, how):
    own = nn.Sequential(nn.BatchNorm1d(2), nn.Dropout(1.0), nn.BatchNorm1d(2))
    twin = torch.nn.Sequential(torch.nn.BatchNorm1d(2), torch.nn.Dropout(1.0), torch.nn.BatchNorm1d(2))
    own[1].eval()
    twin[1].eval()
    call, x = called(layer := cb.to_torch(own), how), torch.randn(4, 2)
    for name, mode in (("0", False), ("", True)):
        for model in (layer, twin):
            model.get_submodule(name).train(mode)
        assert_close((call(x), layer.state_dict()), (twin(x), twin.state_dict()))


def test_a_modules_own_train_method_decides(cpu):
    class Frozen(nn.Sequential):
        def train(self, mode=True):
            super().train(mode)
            self[0].eval()
            return self

    layer, x = cb.to_torch(Frozen(nn.Dropout(1.0))), torch.ones(2)
    assert layer.train()(x).tolist() == [1, 1] and not layer.get_submodule("0").training
    layer.get_submodule("0").train()
    assert layer(x).tolist() == [0, 0]


@pytest.mark.parametrize(
    ("device", "how"), [*WAYS[1:], pytest.param("vulkan", "cubepy", marks=pytest.mark.exhaustive)], indirect=["device"]
)
def test_gradients_see_the_closure_of_their_forward_pass(device, how):
    settings, w, drop = {"scale": 2.0}, cb.ones(3), nn.Dropout(1.0).eval()
    call = called(cb.to_torch(lambda x: x * x * settings["scale"] * w + drop(x)), how)
    x, passes = torch.ones(3, requires_grad=True), []
    for scale in (2.0, 2.0, 3.0):
        settings["scale"] = scale
        w[...] += 1
        passes.append(call(x).sum())
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda x: x):
        passes.append(call(x).sum())
    settings["scale"], w[...] = 10.0, 7
    drop.train()
    assert [torch.autograd.grad(y, x)[0][0].item() for y in passes] == [9, 13, 25, 25]
    assert settings == {"scale": 10.0} and w.tolist() == [7, 7, 7] and drop.training
    with pytest.raises(cb.deploy.TorchError, match="drew none"):
        call(x)
    torch.compiler.reset()
    assert torch.autograd.grad(call(x).sum(), x)[0][0] == 140


@pytest.mark.parametrize("how", ["aot_eager", "cubepy"])
@pytest.mark.parametrize("within", ["checkpoint", "cond"])
def test_a_forward_pass_is_not_repeated_on_a_closure_that_has_changed(cpu, how, within):
    w = cb.full(3, 2.0)
    layer = cb.to_torch(lambda x: x * x * w)

    def model(x):
        if within == "cond":
            return torch.cond(x.sum() > 0, lambda x: layer(x) + 1, lambda x: x + 1, (x,)).sum()
        return checkpoint(lambda x: layer(x).square() / 4, x, use_reentrant=False).sum()

    call, x = called(model, how), torch.ones(3, requires_grad=True)
    early, first, second = call(x), call(x), call(x)
    assert torch.autograd.grad(early, x)[0][0] == 4
    w[...] = 4
    with pytest.raises(cb.CubeError, match="has changed since the forward pass"):
        first.backward()
    late = call(x)
    with pytest.raises(cb.CubeError, match="has changed since the forward pass"):
        second.backward()
    assert torch.autograd.grad(late, x)[0][0] == (8 if within == "cond" else 16)


def test_a_tied_weight_has_all_its_names_and_stays_one(cpu):
    own = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    twin = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4))
    own[1].weight, twin[1].weight = own[0].weight, twin[0].weight
    layer, x = cb.to_torch(own), torch.randn(3, 4)
    assert list(layer.state_dict()) == list(own.state_dict())
    layer.load_state_dict(twin.state_dict())
    assert_close(gradients(layer, layer(x)), gradients(twin, twin(x)))


def test_a_layer_can_be_pickled(cpu):
    layer = pickle.loads(pickle.dumps(cb.to_torch(nn.ReLU())))
    gc.collect()
    assert layer(torch.tensor([3.0, -1.0])).tolist() == [3, 0]


def test_a_kernel_that_is_first_compiled_during_an_export(cpu):
    @cb.kernel
    def clamp(x: Array[f32]) -> None:
        x[cb.index()] = max(min(x[cb.index()], 1.0), -1.0)

    def clamped(x):
        clamp.forall(x.size)(y := x.copy())
        return y

    layer, x = cb.to_torch(clamped), torch.tensor([-3, 0.5, 2])
    assert torch.export.export(layer, (x,)).module()(x).tolist() == [-1, 0.5, 1]


def test_refusals(cpu):
    x, total = torch.ones(3, requires_grad=True), cb.zeros(3)
    with pytest.raises(ArgumentError, match="writes its argument"):
        cb.to_torch(lambda x: x.__setitem__(0, 2))(x.detach())
    with pytest.raises(ArgumentError, match="writes a tensor from outside"):
        cb.to_torch(lambda x: total.__iadd__(x))(x)
    with pytest.raises(DTypeError, match="must return only tensors"):
        cb.to_torch(lambda x: x.sum().item())(x)
    with pytest.raises(DTypeError, match="takes PyTorch's tensors"):
        cb.to_torch(cb.exp)(total)
    with pytest.raises(DTypeError, match="takes a function or a module"):
        cb.to_torch(3)
    for function in (lambda x: x, nn.Linear(2, 2)):
        with pytest.raises(pickle.PicklingError, match="state_dict"):
            pickle.dumps(cb.to_torch(function))
    with pytest.raises(cb.deploy.UnsupportedTorchError, match="call it in a loop"):
        torch.vmap(cb.to_torch(cb.exp))(x)
    y = cb.to_torch(cb.exp)(x).sum()
    with pytest.raises(GradientError, match="have no gradients"):
        torch.autograd.grad(y, x, create_graph=True)
    torch.autograd.grad(y, x)
    with pytest.raises(RuntimeError, match="a second time"):
        torch.autograd.grad(y, x)
