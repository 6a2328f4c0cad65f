"""Attention and layer norm, as exporters decompose them, reach the kernels that `nn`'s layers do."""

import numpy as np
import pytest

import cubepy as cb
from tests.importers.onnx.models import assert_matches_runtime, floats, model

QUERY, KEYS, VALUE = floats(2, 3, 5, 8), floats(2, 3, 8, 7), floats(2, 3, 7, 4)
KEPT = floats(2, 1, 5, 7) > 0
KEPT[0, 0, 1] = False  # a query that sees no key
LOWEST = np.finfo(np.float32).min
CONSTANTS = {
    "kept": KEPT,
    "hidden": ~KEPT,
    "padding": np.where(KEPT, np.float32(0), LOWEST),
    "blind": np.where(KEPT, np.float32(0), np.float32(-np.inf)),
    "bias": floats(3, 5, 7),
    "each_head": floats(3, 1, 1),
    "wider": floats(4, 1, 1, 1, 7),
    **{name: np.float32(n) for name, n in {"three": 3, "zero": 0, "low": -2, "lowest": LOWEST}.items()},
}
# From the scores `s` to the weights `w`.
FUSED = {
    "plain": "w = Softmax (s)",
    "bert": "a = Div (s, three) b = Add (a, padding) w = Softmax <axis=3> (b)",
    "mpnet": "a = Mul (three, s) b = Add (bias, a) c = Add (b, padding) w = Softmax (c)",
    "scaled last": "a = Add (s, bias) b = Div (a, three) w = Softmax (b)",
    "gpt2": "a = Where (kept, s, lowest) b = Add (a, bias) c = Softmax (b) w = Cast <to=1> (c)",
    "distilbert": "a = Shape (s) b = Expand (hidden, a) c = Where (b, lowest, s) w = Softmax (c)",
    "guarded": "a = Add (s, blind) b = Softmax (a) c = IsNaN (b) w = Where (c, zero, b)",
}
LOOKALIKES = {
    "another axis": "w = Softmax <axis=2> (s)",
    "a mild fill": "a = Where (kept, s, low) w = Softmax (a)",
    "a factor for each head": "a = Mul (s, each_head) w = Softmax (a)",
    "a factor of zero": "a = Mul (s, zero) w = Softmax (a)",
    "divided into": "a = Div (three, s) w = Softmax (a)",
    "squared": "a = Mul (s, s) w = Softmax (a)",
    "a mask that widens": "a = Add (s, wider) w = Softmax (a)",
    "truncated": "a = Cast <to=6> (s) b = Cast <to=1> (a) w = Softmax (b)",
}


def attention(nodes, scores="s = MatMul (q, k)"):
    inputs = "float[2,3,5,8] q, float[2,3,8,7] k, float[2,3,7,4] v"
    return model(f"({inputs}) => (y) {{ {scores} {nodes} y = MatMul (w, v) }}", **CONSTANTS)


@pytest.mark.parametrize("nodes", (FUSED | LOOKALIKES).values(), ids=FUSED | LOOKALIKES)
def test_it_matches_onnx_runtime(nodes, cpu):
    with cb.no_grad():
        assert_matches_runtime(attention(nodes), QUERY, KEYS, VALUE)


@pytest.mark.parametrize("nodes", FUSED.values(), ids=FUSED)
def test_attention_is_one_kernel(nodes, vulkan):
    fast = cb.jit(cb.deploy.load_onnx(attention(nodes)))
    with cb.no_grad():
        assert_matches_runtime(attention(nodes), QUERY, KEYS, VALUE, net=fast)
    assert sum("_attention:" in name for name in fast.plan.kernels) == 1, fast.plan


@pytest.mark.parametrize(("factor", "multiplies"), [("three", 0), ("each_head", 1)])
def test_numbers_that_scale_the_query_and_keys_join_the_kernel(factor, multiplies, vulkan):
    source = attention(FUSED["plain"], f"p = Mul (q, {factor}) r = Mul (k, three) s = MatMul (p, r)")
    fast = cb.jit(cb.deploy.load_onnx(source))
    assert_matches_runtime(source, QUERY, KEYS, VALUE, net=fast)
    assert sum("multiply" in name for name in fast.plan.kernels) == multiplies


def test_filled_scores_get_no_gradient(cpu):
    query = cb.tensor(QUERY, requires_grad=True)
    grad = cb.deploy.load_onnx(attention(FUSED["gpt2"]))(query, KEYS, VALUE).sum().backward()[query].numpy()
    assert not grad[0, :, 1].any()
    assert grad.any()


@pytest.mark.parametrize(
    "nodes",
    [
        "y = LayerNormalization (x, w, b)",
        """m = ReduceMean <axes=[-1]> (x) c = Sub (x, m) p = Pow (c, two) v = ReduceMean <axes=[-1]> (p)
        e = Add (v, eps) r = Sqrt (e) n = Div (c, r) s = Mul (n, w) y = Add (s, b)""",
    ],
    ids=["whole", "decomposed"],
)
def test_layer_norm_is_one_kernel(nodes, vulkan):
    x, w, b = floats(6, 64), floats(64), floats(64, seed=1)
    source = model(f"(float[6,64] x) => (y) {{ {nodes} }}", 17, w=w, b=b, two=np.float32(2), eps=np.float32(1e-5))
    fast = cb.jit(cb.deploy.load_onnx(source))
    assert_matches_runtime(source, x, net=fast)
    assert [name.partition(":")[0] for name in fast.plan.kernels] == ["fused_rows"]


def test_attention_from_fused_matmuls(library_device):
    nodes = """s = com.microsoft.FusedMatMul <alpha=0.3, transB=1, transBatchA=1> (q, k) a = Add (s, padding)
        w = Softmax (a) y = com.microsoft.FusedMatMul <transB=1, transA=0, alpha=1.0> (w, v)"""
    source = model(f"(float[5,2,3,8] q, float[2,3,7,8] k, float[2,3,4,7] v) => (y) {{ {nodes} }}", **CONSTANTS)
    fast = cb.jit(cb.deploy.load_onnx(source))
    with cb.no_grad():
        assert_matches_runtime(source, floats(5, 2, 3, 8), KEYS.mT.copy(), VALUE.mT.copy(), net=fast)
    assert library_device.kind == "cpu" or any("_attention:" in name for name in fast.plan.kernels)


def test_the_phase_of_a_spectrum_is_right_where_it_is_real(cpu, torch):
    nodes = """s = STFT (x, step, , length) re = Gather <axis=-1> (s, first) im = Gather <axis=-1> (s, second)
        q = Div (im, re) a = Atan (q) up = Greater (im, zero) more = Add (a, pi) less = Sub (a, pi)
        turned = Where (up, more, less) left = Less (re, zero) y = Where (left, turned, a)"""
    numbers = {name: np.int64(n) for name, n in {"step": 6, "length": 6, "first": 0, "second": 1}.items()}
    source = model(f"(float[1,48] x) => (y) {{ {nodes} }}", zero=np.float32(0), pi=np.float32(np.pi), **numbers)
    x = floats(1, 48) * (np.arange(48) >= 6).astype(np.float32) + np.float32(0)  # which starts with silence
    expected = torch.fft.rfft(torch.tensor(x).reshape(1, 8, 6).double()).angle()
    np.testing.assert_allclose(cb.deploy.load_onnx(source)(x).numpy(), expected, atol=1e-5)
