"""PyTorch models as they are, in plans, bundles and servers."""

import math

import numpy as np
import pytest

import cubepy as cb
from cubepy import nn
from cubepy.cli import main
from cubepy.deploy import load_torch
from cubepy.serve.loading import serve_file

torch = pytest.importorskip("torch")

from tests.importers.torch import architectures  # noqa: E402
from tests.importers.torch.test_module import Of, assert_close, assert_same_gradients, convnet  # noqa: E402

F = torch.nn.functional
BATCH, LENGTH = cb.Dim("batch", max=4), cb.Dim("length", max=20)
TEXT_SHAPES = {name: {0: BATCH, 1: LENGTH} for name in ("input_ids", "attention_mask")}


def sentences(batch, length):
    ids = torch.randint(3, 99, (batch, length))
    return {"input_ids": ids, "attention_mask": (torch.arange(length) <= torch.arange(batch)[:, None] + 2).long()}


def test_export_quantize_and_serving_take_a_module(cpu, tmp_path):
    model, x = convnet(), torch.randn(3, 3, 8, 8)
    cb.deploy.export(model, (x,), tmp_path / "net.cube", batch_sizes=[2])
    assert model.training and model[1].num_batches_tracked == 0
    assert_close(cb.deploy.load(tmp_path / "net.cube")(x[:2].numpy()), model.eval()(x[:2]))
    with nn.Serving(model, batch_size=4) as serving:
        assert_close(serving.run(x.numpy()), model(x))
    wide, x = torch.nn.Linear(256, 256), torch.randn(2, 256)
    smaller, report = cb.deploy.quantize(wide, (x,), "int8")
    assert report.widths == {"weight": "int8"}
    assert_close(smaller(x), wide(x), 2e-2)


@pytest.mark.parametrize(("shapes", "largest"), [(None, 3), ({"input": {0: cb.Dim("rows", min=2, max=6)}}, 6)])
def test_serving_keeps_to_the_batch_sizes_of_an_imported_model(cpu, shapes, largest):
    model, x = torch.nn.Linear(3, 2), torch.randn(11, 3)
    with nn.Serving(cb.deploy.load_torch(model, (x[:3],), dynamic_shapes=shapes)) as serving:
        assert serving.batch_size == largest
        for rows in (1, 3, 11):
            assert_close(serving.run(x[:rows].numpy()), model(x[:rows]))


def test_the_commands_take_a_pt2_file(cpu, tmp_path):
    model, x, path = convnet().eval(), torch.randn(2, 3, 8, 8), tmp_path / "net.pt2"
    torch.export.save(torch.export.export(model, (x,), dynamic_shapes=[{0: torch.export.Dim("batch")}]), path)
    assert not main(["export", str(path), "-o", str(tmp_path / "net.cube"), "--batch-sizes", "2", "--device", "cpu"])
    assert_close(cb.deploy.load(tmp_path / "net.cube")(x.numpy()), model(x))
    serving, signature = serve_file(path, [cpu], 2)
    with serving:
        assert [spec.name for spec in (*signature.inputs, *signature.outputs)] == ["input", "output"]
        assert_close(serving.run(x[:1].numpy()), model(x[:1]))


def test_one_bundle_serves_every_size_of_a_transformer(cpu, tmp_path):
    model, _ = architectures.build("DistilBertModel", architectures.text, {"n_layers": 1})
    cb.deploy.export(model, sentences(1, 7), tmp_path / "net.cube", dynamic_shapes=TEXT_SHAPES)
    bundle = cb.deploy.load(tmp_path / "net.cube")
    for shape in ((1, 1), (3, 20), (2, 1), (1, 5)):
        inputs = sentences(*shape)
        found = bundle(**{name: x.numpy() for name, x in inputs.items()})
        assert_close(found["last_hidden_state"], model(**inputs).last_hidden_state)


@pytest.mark.exhaustive
@pytest.mark.parametrize("shapes", [None, TEXT_SHAPES])
def test_t5s_encoder_exports(cpu, tmp_path, shapes):
    model, _ = architectures.build("T5EncoderModel", architectures.text, {})
    cb.deploy.export(model, sentences(2, 7), tmp_path / "net.cube", dynamic_shapes=shapes)
    bundle = cb.deploy.load(tmp_path / "net.cube")
    for shape in ((1, 1), (3, 20), (2, 9)) if shapes else [(2, 7)]:
        inputs = sentences(*shape)
        found = bundle(**{name: x.numpy() for name, x in inputs.items()})
        assert_close(found["last_hidden_state"], model(**inputs).last_hidden_state)


def test_only_a_finite_number_must_fit_a_bundles_integers(cpu, tmp_path):
    model, x = Of(lambda m, x: torch.where(x < 1, 0, 4 + torch.log2(x).long() + x.long())), torch.tensor([0.0, 9.0])
    cb.deploy.export(model, (x,), tmp_path / "net.cube")
    bundle = cb.deploy.load(tmp_path / "net.cube")
    assert_close(bundle(x.numpy()), model(x))
    with pytest.raises(cb.RangeError, match="Bundles, and devices without i64"):
        bundle(np.float32([1, 3e9]))


def of_length(x, n):
    return [
        F.max_pool1d(x[0], 2),
        *F.max_pool1d(x[0], 3, 2, 1, ceil_mode=True, return_indices=True),
        torch.max_pool1d(x[0], [2], dilation=2),
        F.avg_pool1d(x[0], 3, padding=1, count_include_pad=False),
        F.max_pool1d(x[0], n),
        F.avg_pool1d(input=x[0], kernel_size=n),
        F.avg_pool2d(x, x.shape[2:]),
        *F.max_pool2d(x, kernel_size=(1, n), return_indices=True),
        F.max_pool3d(x, x.shape[1:]),
        torch.linspace(-1, 1, n),
        torch.linspace(0.3, n - 1, steps=n, device=x.device),
        x[..., : math.floor(n * 0.25) + 1],
        x[..., : torch.sym_int(n * 0.25) + 1],
    ]


@pytest.mark.filterwarnings("error:the model uses axis")
def test_pools_linspace_and_quotients_leave_a_size_variable(cpu, tmp_path):
    model, shapes = Of(lambda m, x: of_length(x, x.shape[3])), {"x": {3: cb.Dim("length", min=4, max=100)}}
    cb.deploy.export(model, (torch.ones(1, 2, 3, 9),), tmp_path / "net.cube", dynamic_shapes=shapes)
    bundle = cb.deploy.load(tmp_path / "net.cube")
    for x in (torch.randn(1, 2, 3, length) for length in (4, 7, 12)):
        for ours, theirs in zip(bundle(x.numpy()), model(x), strict=True):
            assert_close(ours, theirs)


def test_the_greater_of_a_size_and_a_float_keeps_its_fraction(cpu):
    model = Of(lambda m, x: x * torch.sym_max(x.shape[0], 5.5) * max(x.shape[0] / 8, 1.0))
    fast = cb.jit(load_torch(model), dynamic_shapes=[{0: cb.Dim("length", min=2, max=20)}])
    for x in map(torch.ones, (3, 6, 11)):
        assert_close(fast(x.numpy()), model(x))


def test_a_gradient_within_the_model_does_not_skip_a_pool(cpu):
    def slope(m, x):
        y = F.max_pool1d(z := x.detach().requires_grad_(), 2) + z[..., :1]
        return torch.autograd.grad(y, z, torch.ones_like(y))[0]

    with pytest.raises(cb.CubeError, match=r"gradient through aten\.max_pool1d"):
        load_torch(Of(slope), (torch.ones(1, 1, 6),), dynamic_shapes={"x": {2: cb.Dim("length", min=4, max=9)}})


def test_pools_of_a_variable_size_have_gradients(cpu):
    def pooled(m, x):
        y = F.max_pool1d(m.layer(x), 2)
        return F.avg_pool1d(y, y.shape[2]) + F.max_pool1d(y, y.shape[2])

    model, shapes = Of(pooled, layer=torch.nn.Conv1d(2, 3, 1)), {"x": {2: cb.Dim("length", min=4, max=40)}}
    net = load_torch(model, (torch.ones(1, 2, 9),), dynamic_shapes=shapes)
    assert_same_gradients(net, model, torch.randn(1, 2, 14))


def test_a_plan_has_fused_attention_and_a_mask_of_keys_only(vulkan):
    model, _ = architectures.build("DistilBertModel")
    fast = cb.jit(load_torch(model, inputs := sentences(2, 9)))
    with cb.no_grad():
        assert_close(fast(**inputs).last_hidden_state, model(**inputs).last_hidden_state)
    kernels = fast.plan.kernels
    assert sum(name.endswith(": attention") for name in kernels) == 2
    assert [name for name in kernels if name.startswith(("elementwise", "copy"))] == ["elementwise: astype"]


@pytest.mark.exhaustive
def test_a_cache_of_transformers_passes_from_call_to_call(cpu):
    model, _ = architectures.build("LlamaForCausalLM", architectures.text, {"num_hidden_layers": 1})
    net, ids = load_torch(model), torch.randint(3, 99, (1, 7))
    cache = net(ids[:, :3]).past_key_values
    steps = [net(ids[:, k : k + 1], past_key_values=cache).logits for k in range(3, 7)]
    assert_close(cb.concat(steps, 1), model(ids).logits[:, 3:])
    assert cache.layers[0].keys.shape[2] == 7


def test_a_check_of_values_holds_in_a_plan(cpu):
    def function(m, x):
        torch._check_tensor_all(x > 0)
        return x * x.max().item()

    fast = cb.jit(load_torch(Of(function), (torch.ones(2),)))
    assert fast(np.array([1.0, 2.0])).tolist() == [2, 4] and fast(np.array([3.0, 1.0])).tolist() == [9, 3]
    with pytest.raises(cb.RangeError, match="the model cannot take these inputs"):
        fast(np.array([1.0, -2.0])).tolist()


def test_entries_share_a_buffer_that_their_modules_share(cpu, tmp_path):
    class Adding(torch.nn.Module):
        def __init__(self, total, factor):
            super().__init__()
            self.factor = factor
            self.register_buffer("total", total)

        def forward(self, x):
            return self.total.add_(self.factor * x).clone()

    total, x = torch.zeros(2), np.ones(2, np.float32)
    cb.deploy.export({"up": Adding(total, 5), "down": Adding(total, -1)}, {"up": x, "down": x}, tmp_path / "m.cube")
    bundle = cb.deploy.load(tmp_path / "m.cube")
    assert [bundle[name](x)[0] for name in ("up", "down", "up")] == [5, 4, 9]
