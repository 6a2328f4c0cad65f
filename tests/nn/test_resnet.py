"""The ResNet-18 example, with its real checkpoint, agrees with PyTorch on photographs."""

import importlib

import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from PIL import Image
from safetensors.numpy import load_file
from skimage import data

import cubepy as cb
from tests import rigs
from tests.deploy import players


@pytest.fixture(scope="module")
def resnet():
    try:
        example = importlib.import_module("examples.resnet")
        hf_hub_download(example.NAME, "model.safetensors")
        hf_hub_download(example.CLASS_NAMES, "config.json")
    except (ImportError, OSError):
        rigs.lacking("ResNet-18", 'pip install ".[examples]", and let this machine reach Hugging Face')
    return example


def their_logits(torch, path, images):
    functional, weights = torch.nn.functional, {name: torch.tensor(each) for name, each in load_file(path).items()}

    def normed(x, conv, norm, stride=1):
        filters = weights[f"{conv}.weight"]
        state = (weights[f"{norm}.{name}"] for name in ("running_mean", "running_var", "weight", "bias"))
        return functional.batch_norm(functional.conv2d(x, filters, None, stride, filters.shape[-1] // 2), *state)

    x = functional.max_pool2d(normed(torch.tensor(images), "conv1", "bn1", 2).relu(), 3, 2, 1)
    for block in (f"layer{layer}.{number}" for layer in (1, 2, 3, 4) for number in (0, 1)):
        stride = 2 if f"{block}.downsample.0.weight" in weights else 1
        shortcut = normed(x, f"{block}.downsample.0", f"{block}.downsample.1", 2) if stride == 2 else x
        x = normed(x, f"{block}.conv1", f"{block}.bn1", stride).relu()
        x = (normed(x, f"{block}.conv2", f"{block}.bn2") + shortcut).relu()
    return functional.linear(x.mean((2, 3)), weights["fc.weight"], weights["fc.bias"]).numpy()


@pytest.mark.parametrize("kind", rigs.FOR_REAL_MODELS)
def test_logits(kind, resnet, torch):
    images = np.stack([resnet.prepared(Image.fromarray(each())) for each in (data.chelsea, data.coffee)])
    with rigs.open_device(kind), cb.no_grad():
        logits = resnet.pretrained()(cb.tensor(images)).numpy()
    expected = their_logits(torch, hf_hub_download(resnet.NAME, "model.safetensors"), images)
    print("largest difference:", np.abs(logits - expected).max())
    np.testing.assert_allclose(logits, expected, rtol=0, atol=1e-3)


@pytest.mark.exhaustive
def test_one_bundle_takes_every_size(vulkan, resnet, torch, tmp_path):
    picture = np.moveaxis(data.retina() / np.float32(128) - 1, -1, 0)[None, :, 380:, 380:]
    calls = [{"x": picture[..., :h, :w].copy()} for h, w in ((32, 32), (33, 1024), (224, 224), (1024, 32), (95, 130))]
    expected = [their_logits(torch, hf_hub_download(resnet.NAME, "model.safetensors"), each["x"]) for each in calls]
    axes = {2: cb.Dim("height", min=32, max=1024), 3: cb.Dim("width", min=32, max=1024)}
    players.require_all_sizes(resnet.pretrained(), calls, expected, {"x": axes}, tmp_path, atol=1e-3)


def test_the_script_names_its_photograph(cpu, resnet, monkeypatch, capfd):
    monkeypatch.setattr("sys.argv", ["resnet.py"])
    resnet.main()
    assert capfd.readouterr().out.splitlines()[0].endswith("% espresso")
