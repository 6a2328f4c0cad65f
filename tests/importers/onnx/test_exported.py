"""Models as PyTorch's two exporters write them, and pretrained ones."""

import importlib
import warnings

import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from PIL import Image
from safetensors.numpy import load_file
from skimage import data
from tokenizers import Tokenizer

import cubepy as cb
from examples import resnet
from tests import rigs
from tests.importers.onnx.models import assert_matches_runtime, assert_plans, floats, planned

on_two_devices = pytest.mark.parametrize(
    "device", ["cpu", pytest.param("vulkan", marks=pytest.mark.all_onnx)], indirect=True
)


def downloaded(name, file):
    try:
        return hf_hub_download(name, file)
    except OSError:
        rigs.lacking(name, "let this machine reach Hugging Face")


def exported(torch, net, example, path, **options):
    with warnings.catch_warnings(action="ignore"):  # that the older exporter is deprecated
        torch.onnx.export(net.eval(), example, path, input_names=["x"], verbose=False, **options)
    return path


def assert_as_fused_in_halves(path, inputs, full):
    """`full` is the jitted model in f32, which has been called."""
    half = cb.jit(cb.deploy.load_onnx(path).to(cb.f16))
    halves = [x.astype(np.float16) if x.dtype.kind == "f" else x for x in inputs]  # or a kernel would convert them
    with cb.no_grad():
        found, expected = half(*halves).numpy(), full(*inputs).numpy()
    np.testing.assert_allclose(found, expected, atol=0.01 * np.ptp(expected))
    for part in ("_attention:", "fused_rows:", "elementwise:"):
        counts = [sum(part in name for name in each.plan.kernels) for each in (half, full)]
        assert counts[0] == counts[1], part


def speech_encoder(torch):
    nn = torch.nn

    class Encoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem, self.norm = nn.Conv1d(3, 16, 3, 2, 1), nn.LayerNorm(16)
            self.mix, self.head = nn.Conv1d(16, 48, 1), nn.Linear(16, 5)

        def forward(self, x):
            x = nn.functional.gelu(self.stem(x))
            parts = self.mix(x).view(x.shape[0], 3, 2, 8, -1).transpose(-1, -2).unbind(1)
            steps = torch.arange(x.shape[2])
            scores = parts[0] @ parts[1].transpose(-1, -2) / 3
            mixed = scores.masked_fill(steps > steps[:, None], -torch.inf).softmax(-1) @ parts[2]
            return self.head(self.norm(x.transpose(1, 2) + mixed.transpose(1, 2).flatten(2)).mean(1))

    torch.manual_seed(0)
    return Encoder()


@pytest.mark.parametrize(("dynamo", "opset"), [(False, 11), (False, 14), (False, 20), (True, 23)])
def test_an_export_runs_and_trains_at_other_sizes(dynamo, opset, cpu, torch, tmp_path):
    theirs, axes = speech_encoder(torch), {0: "batch", 2: "length"}
    sizes = {"dynamic_shapes": (axes,)} if dynamo else {"dynamic_axes": {"x": axes}}
    example = (torch.zeros(2, 3, 8),)
    net = cb.deploy.load_onnx(
        exported(torch, theirs, example, tmp_path / "net.onnx", dynamo=dynamo, opset_version=opset, **sizes)
    )
    fast = cb.jit(net)
    for x in (floats(1, 3, 1), floats(3, 3, 13)):
        expected = theirs(torch.tensor(x))
        np.testing.assert_allclose(fast(x).numpy(), expected.detach(), atol=1e-5)
    expected.square().sum().backward()
    grads, own = (net(x) ** 2).sum().backward(), dict(net.named_parameters())
    assert own.keys() == dict(theirs.named_parameters()).keys()
    for name, parameter in theirs.named_parameters():
        np.testing.assert_allclose(grads[own[name]].numpy(), parameter.grad, rtol=1e-4, atol=1e-5, err_msg=name)


def decoder(torch):
    nn = torch.nn

    class Decoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.words, self.places, self.norm = nn.Embedding(11, 16), nn.Embedding(64, 16), nn.LayerNorm(16)
            self.mix, self.head = nn.Linear(16, 48), nn.Linear(16, 11)

        def forward(self, x, past):
            (batch, length), seen = x.shape, past.shape[3]
            h = self.words(x) + self.places(torch.arange(seen, seen + length))
            parts = self.mix(self.norm(h)).view(batch, length, 3, 2, 8).permute(2, 0, 3, 1, 4)
            present = torch.cat([past, parts[1:]], 3)
            mask = torch.ones(length, seen + length).tril(seen).bool().expand(batch, 1, -1, -1)
            mixed = nn.functional.scaled_dot_product_attention(parts[0], present[0], present[1], mask)
            return self.head(h + mixed.transpose(1, 2).reshape(batch, length, -1))[:, -1], present

    torch.manual_seed(0)
    return Decoder()


def u_net(torch):
    nn, resize = torch.nn, torch.nn.functional.interpolate

    class UNet(nn.Module):
        def __init__(self):
            super().__init__()
            self.down, self.middle, self.up = nn.Conv2d(3, 4, 3, 1, 1), nn.Conv2d(4, 4, 3, 2, 1), nn.Conv2d(12, 2, 1)

        def forward(self, x):
            top = self.down(x).relu()
            middle = nn.functional.max_pool2d(top, 2)
            doubled = resize(middle, scale_factor=2)
            padded = nn.functional.pad(doubled, (0, x.shape[3] - doubled.shape[3], 0, x.shape[2] - doubled.shape[2]))
            return self.up(torch.cat([top, padded, resize(self.middle(middle), x.shape[2:], mode="bilinear")], 1))

    torch.manual_seed(0)
    return UNet()


def exported_with(axes, torch, net, example, path, dynamo):
    sizes = {"dynamic_shapes": axes} if dynamo else {"dynamic_axes": axes}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(net.eval(), example, path, input_names=list(axes), verbose=False, dynamo=dynamo, **sizes)
    return path


each_exporter = pytest.mark.parametrize("dynamo", [False, pytest.param(True, marks=pytest.mark.all_onnx)])


@on_two_devices
@each_exporter
def test_a_decoder_with_past_keys_takes_one_plan(dynamo, device, torch, tmp_path):
    axes = {"x": {0: "batch", 1: "length"}, "past": {1: "batch", 3: "seen"}}
    example = torch.zeros(3, 5, dtype=torch.int64), torch.zeros(2, 3, 2, 4, 8)
    path = exported_with(axes, torch, decoder(torch), example, tmp_path / "net.onnx", dynamo)
    fast = planned(path, batch=4, length=24, seen=(0, 40))
    for batch, length, seen in ((2, 3, 5), (1, 1, 1), (4, 24, 40), (3, 7, 0), (1, 1, 0)):
        tokens = np.random.default_rng(0).integers(0, 11, (batch, length))
        with cb.no_grad():
            assert_matches_runtime(path, tokens, floats(2, batch, 2, seen, 8), net=fast)
    assert_plans(fast)
    assert device.kind == "cpu" or any("_attention:" in name for name in fast.plan.kernels)


@on_two_devices
@each_exporter
def test_a_u_net_takes_one_plan(dynamo, device, torch, tmp_path):
    axes, example = {"x": {0: "batch", 2: "height", 3: "width"}}, (torch.zeros(2, 3, 16, 20),)
    path = exported_with(axes, torch, u_net(torch), example, tmp_path / "net.onnx", dynamo)
    fast = planned(path, batch=3, height=(2, 40), width=(2, 50))
    for batch, *size in ((2, 9, 14), (1, 2, 2), (3, 40, 50), (1, 3, 33)):
        with cb.no_grad():
            assert_matches_runtime(path, floats(batch, 3, *size), net=fast)
    assert_plans(fast)


@on_two_devices
def test_minilm_matches_onnx_runtime(device):
    name = "Xenova/all-MiniLM-L6-v2"
    path, tokenizer = downloaded(name, "onnx/model.onnx"), Tokenizer.from_file(downloaded(name, "tokenizer.json"))
    tokenizer.enable_padding()
    batch = tokenizer.encode_batch(["Hi!", "Où est le café le plus proche ?"])
    inputs = [np.array([getattr(each, field) for each in batch]) for field in ("ids", "attention_mask", "type_ids")]
    fast = cb.jit(cb.deploy.load_onnx(path))
    with cb.no_grad():
        assert_matches_runtime(path, *inputs, net=fast, tolerance=2e-5)
    assert device.kind == "cpu" or sum("_attention:" in name for name in fast.plan.kernels) == 6
    assert_as_fused_in_halves(path, inputs, fast)


@on_two_devices
def test_resnet_matches_onnx_runtime(device, torch, tmp_path):
    theirs = importlib.import_module("benchmarks.peers.twins").ResNet18()
    weights = load_file(downloaded(resnet.NAME, "model.safetensors"))
    theirs.load_state_dict({name: torch.tensor(each) for name, each in weights.items()})
    image = resnet.prepared(Image.fromarray(data.chelsea()))[None]
    path = exported(torch, theirs, (torch.tensor(image),), tmp_path / "resnet.onnx", dynamo=False)
    fast = cb.jit(cb.deploy.load_onnx(path))
    with cb.no_grad():
        assert_matches_runtime(path, image, net=fast, tolerance=5e-5)
    assert_as_fused_in_halves(path, [image], fast)
