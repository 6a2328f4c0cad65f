"""Packed weights: layers for a few tokens and for a prompt, beside the same layers in halves; and making them."""

import gguf
import numpy as np
import pytest

import cubepy as cb
from cubepy import nn

pytestmark = pytest.mark.parametrize("gpu", ["vulkan"], indirect=True)

# Of an 8B model's feed-forward layers, enough that their weights are more than a cache holds.
SHAPE, LAYERS = (14336, 4096), 8
LLAMA_1B = [(128256, 2048), *[(3072, 2048), (2048, 2048), (16384, 2048), (2048, 8192)] * 16]


def random_bytes(name, shape, rng):
    """They are small enough to be finite as halves."""
    block, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]]
    return rng.integers(0, 16, (shape[0], shape[1] // block * size), np.uint8)


def random_weight(name, shape, rng):
    if name in nn.PackedWeight.GGUF_FORMATS:
        return nn.PackedWeight.from_gguf(random_bytes(name, shape, rng), name, shape, dtype=cb.f16)
    return nn.PackedWeight.quantize(rng.standard_normal(shape, np.float32) / 64, name, dtype=cb.f16)


@pytest.mark.parametrize("rows", [1, 8, 512])
@pytest.mark.parametrize("name", ["int4", "int8", "Q4_0", "Q4_K", "Q6_K"])
def test_layer(compare, gpu, small, name, rows):
    shape, rng = (16, 256) if small else SHAPE, np.random.default_rng(0)
    layers = [nn.Linear.from_pretrained(random_weight(name, shape, rng)) for _ in range(2 if small else LAYERS)]
    weights, x = [each.weight.copy() for each in layers], cb.tensor(rng.standard_normal((rows, shape[1])), cb.f16)
    exact = x.numpy().astype(np.float64) @ weights[0].numpy().T
    cb.realize(*weights)
    packed, halves = cb.jit(lambda x: [each(x) for each in layers]), cb.jit(lambda x: [x @ each.T for each in weights])
    assert np.abs(packed(x)[0].numpy() - exact).max() < 2e-3 * np.abs(exact).max()
    halves(x)
    peer = "f16 weights", lambda: halves(x), gpu.sync
    compare(f"{len(layers)} layers of {shape}, {rows} rows, {name}", lambda: packed(x), peer, repeats=10)


def test_quantizing(compare, gpu, small):
    """From halves on the host, as a checkpoint has them. The target for a 1B model is 5 s."""
    shapes, rng = [(16, 256)] if small else LLAMA_1B, np.random.default_rng(0)
    values = {shape: (rng.standard_normal(shape, np.float32) / 64).astype(np.float16) for shape in set(shapes)}

    def ours():
        return [nn.PackedWeight.quantize(values[shape], "int4") for shape in shapes]

    compare(f"quantizing {len(shapes)} matrices to int4", ours, ("target", 5.0, None), repeats=1)
