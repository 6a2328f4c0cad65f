"""A language model in the layout of published `q4` and `q4f16` files reads a prompt and decodes, as in ONNX Runtime."""

import numpy as np
import pytest

import cubepy as cb
from tests.importers.onnx.models import floats, model, runtime_results
from tests.importers.onnx.test_contrib_ops import codes
from tests.importers.onnx.test_exported import on_two_devices

DECODER = """(int64[b,n] ids, int64[b,t] mask, {0}[b,1,p,16] past_key, {0}[b,1,p,16] past_value)
    => (logits, key, value) {{
    counts = ReduceSum (mask, one) lasts = Sub (counts, one) seqlens = Cast <to=6> (lasts)
    shape = Shape (mask) length = Gather (shape, second) total = Cast <to=6> (length)
    rows = Reshape (head, flat)
    x = com.microsoft.GatherBlockQuantized <block_size=16> (rows, ids, head_scales)
    a = SimplifiedLayerNormalization (x, norm)
    qkv = com.microsoft.MatMulNBits <K=32, N=64, block_size=16> (a, mixing, mixing_scales)
    mixed, key, value = com.microsoft.GroupQueryAttention <num_heads=2, kv_num_heads=1, do_rotary=1>
        (qkv, , , past_key, past_value, seqlens, total, cosines, sines)
    c, , , residual = com.microsoft.SkipSimplifiedLayerNormalization (x, mixed, norm)
    d = com.microsoft.MatMulNBits <K=32, N=32, block_size=16> (c, up, up_scales)
    e = Sigmoid (d) f = Mul (d, e)
    g = com.microsoft.SkipSimplifiedLayerNormalization (residual, f, norm)
    logits = com.microsoft.MatMulNBits <K=32, N=50, block_size=16> (g, head, head_scales)
}}"""


def decoder(dtype):
    weights = {"one": np.int64([1]), "second": np.int64(1), "flat": np.int64([50, 16])}
    reals = {"norm": 1 + floats(32) / 9, "cosines": np.cos(floats(12, 8)), "sines": np.sin(floats(12, 8))}
    for name, rows in {"head": 50, "mixing": 64, "up": 32}.items():
        weights[name], reals[f"{name}_scales"] = codes(rows, 2, 8), floats(rows, 2) / 30
    weights |= {name: each.astype(np.float16).astype(dtype) for name, each in reals.items()}
    return model(DECODER.format("float" if dtype == np.float32 else "float16"), 21, **weights)


@on_two_devices
@pytest.mark.parametrize(
    ("stored", "dtype"),
    [(np.float32, cb.f32), (np.float16, cb.f16), (np.float32, cb.f16)],
    ids=["q4", "q4f16", "to(f16)"],
)
def test_decoding(stored, dtype, device):
    net, reference = cb.deploy.load_onnx(decoder(stored)).to(dtype), decoder(np.float32)
    assert [name for name, _ in net.named_parameters()] == ["norm"]
    fast, ids = cb.jit(net), np.int64([[3, 49, 0], [7, 7, 21]])
    ours = theirs = [np.zeros((2, 1, 0, 16), np.float32)] * 2
    for total in (3, 4, 5):
        mask = np.ones((2, total), np.int64)
        with cb.no_grad():
            found, *ours = fast(ids, mask, *ours)
        expected, *theirs = runtime_results(reference, [ids, mask, *theirs])
        assert {each.dtype for each in (found, *ours)} == {dtype}
        np.testing.assert_allclose(found.numpy(), expected, atol=(1e-5 if dtype == cb.f32 else 2e-3) * np.ptp(expected))
        ids = expected[:, -1:].argmax(-1)


def test_gradients_reach_the_norms_through_packed_weights(cpu):
    net = cb.deploy.load_onnx(decoder(np.float32))
    inputs = [np.int64([[3, 49, 0]]), np.ones((1, 3), np.int64), *[np.zeros((1, 1, 0, 16), np.float32)] * 2]
    slope, losses = (net(*inputs)[0] ** 2).sum().backward()[net.norm].numpy()[5], []
    for step in (0.01, -0.01):
        source = decoder(np.float32)
        (norm,) = (each for each in source.graph.initializer if each.name == "norm")
        norm.raw_data = (net.norm.numpy() + np.float32(step) * (np.arange(32) == 5)).tobytes()
        losses.append((runtime_results(source, inputs)[0].astype(np.float64) ** 2).sum())
    assert slope == pytest.approx((losses[0] - losses[1]) / 0.02, rel=0.01)
