"""PyTorch models through `load_torch`, in f16 at batch 1, beside hand-written ones and ONNX Runtime."""

import numpy as np
import pytest

import cubepy as cb
from benchmarks import models
from benchmarks.peers import workers
from benchmarks.peers.workers import ORT
from benchmarks.results import OURS, Row, Target
from benchmarks.test_inference import PEER_TOLERANCES, TOLERANCES, inputs, replayed, require_close
from benchmarks.timing import alternating

BY_HAND = "hand-written"
TITLES = {**models.TITLES, "resnet50": "ResNet-50", "vit": "ViT-B/16", "bert": "BERT-base"}

on_vulkan = pytest.mark.parametrize("gpu", ["vulkan"], indirect=True)


@pytest.fixture
def published(any_torch):
    if any_torch is None:
        pytest.skip("there is no PyTorch to import from")
    pytest.importorskip("transformers")
    from benchmarks.peers import published

    return published


def imported(torch, model, arrays):
    """What runs it, and what PyTorch gives in f32."""
    example = tuple(torch.tensor(x).to({"f": torch.float32, "i": torch.int64}.get(x.dtype.kind)) for x in arrays)
    with torch.no_grad():
        wanted = model(*example).numpy()
    run = replayed(cb.deploy.load_torch(model, example).to(cb.f16), arrays)
    require_close(OURS, run(), wanted, TOLERANCES["f16"])
    return run, wanted


@on_vulkan
@pytest.mark.parametrize(
    ("name", "source"), [("resnet18", "torch.nn"), ("minilm", "torch.nn"), ("minilm", "transformers")]
)
def test_beside_the_hand_written(name, source, gpu, any_torch, published, timed, report, small):
    from benchmarks.peers import twins

    arrays = inputs(name, 1, "f16", small)
    run, wanted = imported(any_torch, (twins if source == "torch.nn" else published).build(name), arrays)
    by_hand = replayed(models.build(name, np.float16), arrays)
    require_close(BY_HAND, by_hand(), wanted, TOLERANCES["f16"])
    timed(run)
    costs = dict(zip((OURS, BY_HAND), alternating([run, by_hand], 1 if small else 1000), strict=True))
    report(Row(f"{TITLES[name]} from {source}, batch 1, f16", costs, [Target((BY_HAND,), 1 / 1.1)]))


@on_vulkan
@pytest.mark.parametrize("name", ["resnet50", "vit", "bert"])
def test_beside_onnx_runtime(name, gpu, peers, any_torch, published, timed, report, small):
    model, arrays = published.build(name, small), inputs("minilm" if name == "bert" else "resnet18", 1, "f16", small)
    arrays = (arrays[0], np.ones_like(arrays[0])) if name == "bert" else arrays  # the mask, as a tokenizer gives it
    run, wanted = imported(any_torch, model, arrays)
    costs, worker = {OURS: timed(run)}, workers.Worker(ORT)
    try:
        if "ort" in peers and workers.is_installed(ORT):
            worker.load(name, published.layers(model), arrays[0], np.float16)
            modes = worker.measure()
            for _, output in modes:
                require_close(ORT, output, wanted.reshape(1, -1), PEER_TOLERANCES["f16"])
            costs[ORT] = min(seconds for seconds, _ in modes)
    finally:
        worker.close()
        report(Row(f"{TITLES[name]} from transformers, batch 1, f16", costs, [Target((ORT,), 3)]))
