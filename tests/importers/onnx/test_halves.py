"""Models in halves, from a file of them or after `to`, give what ONNX Runtime gives in f32."""

import warnings

import numpy as np
import onnx
import pytest

import cubepy as cb
from cubepy import nn
from cubepy.deploy import load_onnx
from tests import rigs
from tests.importers.onnx.models import floats, model, runtime_results

on_two_devices = pytest.mark.parametrize("device", ["cpu", "vulkan"], indirect=True)


def rounded(values):
    return np.asarray(values, np.float16).astype(np.float32)


LOWEST = np.finfo(np.float32).min
X = rounded(floats(2, 8, 16) * 20)
X[0, 5, 3] = 700  # an outlier, as trained transformers have
NUMBERS = {"two": 2, "eps": 1e-4, "count": 8, "half": 0.5}
WEIGHTS = {"w": floats(16) + 3, "up": floats(16, 16) * 100, "filters": floats(8, 8, 1) * 100}
CENTRED = "m = ReduceMean <axes=[{0}]> ({1}) c = Sub ({1}, m) p = Pow (c, two) v = ReduceMean <axes=[{0}]> (p)"
NORMED = "e = Add (v, eps) r = Sqrt (e) n = Div (c, r)"
# From `x` to `n`. In each, some step passes 65,504.
FORMULAS = {
    **{f"layer norm over {axes}": f"{CENTRED.format(axes, 'x')} {NORMED}" for axes in ("-1", "1", "0,2")},
    "by the mean square": "m = ReduceMean <axes=[1]> (x) c = Sub (x, m) p = Mul (x, x) q = ReduceMean <axes=[1]> (p)"
    f" s = Mul (m, m) v = Sub (q, s) {NORMED}",
    "rms by a sum": f"c = Identity (x) s = ReduceSumSquare <axes=[1]> (x) v = Div (s, count) {NORMED}",
    "rms through views": "c = Identity (x) p = Mul (x, x) t = Transpose <perm=[0,2,1]> (p) j = Concat <axis=2> (t, t)"
    f" a = GlobalAveragePool (j) v = Transpose <perm=[0,2,1]> (a) {NORMED}",
    "by einsum": f'c = Identity (x) p = Einsum <equation="abc,abc->ab"> (x, x) v = Unsqueeze (p, last) {NORMED}',
    "by a power": "p = Pow (x, two) v = ReduceMean <axes=[-1]> (p) r = Pow (v, half) i = Reciprocal (r) n = Mul (x, i)",
    "in a branch": """n = If (yes) <then_branch = t () => (a) { c = Identity (x) p = Mul (x, x) v = ReduceMean (p)
        r = Sqrt (v) a = Div (c, r) }, else_branch = o () => (b) { b = Neg (x) }>""",
    "mean and variance": "n = MeanVarianceNormalization <axes=[1]> (x)",
    "a residual stream": f"h = MatMul (x, up) s = Add (x, h) {CENTRED.format(-1, 's')} {NORMED}",
    "a whole norm of one": "h = MatMul (x, up) s = Add (x, h) n = LayerNormalization (s, w)",
    "a convolution": f"s = Conv (x, filters) {CENTRED.format(1, 's')} {NORMED}",
    "a transposed one": f"s = ConvTranspose (x, filters) {CENTRED.format(1, 's')} {NORMED}",
}


def formula(nodes, dtype):
    kind, arrays = "float16" if dtype is np.float16 else "float", NUMBERS | WEIGHTS
    stored = {name: rounded(value).astype(dtype) for name, value in arrays.items()}
    text = f"({kind}[2,8,16] x) => (y) {{ {nodes} y = Mul (n, w) }}"
    return model(text, 17, last=np.int64([-1]), yes=np.array(True), **stored)


def assert_near(found, expected, share=2e-3, dtype=cb.f16):
    assert found.dtype is dtype
    np.testing.assert_allclose(found.numpy(), expected, rtol=0, atol=share * np.abs(expected).max())


@on_two_devices
@pytest.mark.parametrize("nodes", FORMULAS.values(), ids=FORMULAS)
def test_what_lies_between_matmuls_is_f32(nodes, device):
    full = formula(nodes, np.float32)
    (expected,) = runtime_results(full, [X])
    assert_near(load_onnx(formula(nodes, np.float16))(X), expected)
    assert_near(load_onnx(full).to(cb.f16)(X), expected)


def test_bf16_keeps_the_digits_that_a_mean_cancels(cpu):
    full = formula(f"h = Add (x, w) {CENTRED.format(1, 'h')} {NORMED}", np.float32)
    x = cb.tensor(floats(2, 8, 16) / 100, cb.bf16).numpy()
    assert_near(load_onnx(full).to(cb.bf16)(x), runtime_results(full, [x])[0], 1e-2, cb.bf16)


def test_mixed_precision_gives_the_gradients_of_f32(cpu):
    net = load_onnx(formula(f"h = Conv (x, filters) s = MatMul (h, up) {CENTRED.format(-1, 's')} {NORMED}", np.float32))
    expected = (net(X / 20) * floats(2, 8, 16) * 1e3).sum().backward()
    with nn.mixed_precision(net):
        found = (net(X / 20).astype(cb.f32) * floats(2, 8, 16) * 1e3).sum().backward()
    for parameter in net.parameters():
        assert_near(found[parameter], expected[parameter].numpy(), 1e-2, cb.f32)


def test_the_spread_about_a_large_mean_is_kept(cpu):
    x = floats(3, 500) + 1000
    found = load_onnx(model("(float[3,500] x) => (y) { y = MeanVarianceNormalization <axes=[1]> (x) }"))(x)
    wide = x.astype(np.float64)
    assert_near(found, (wide - wide.mean(1, keepdims=True)) / wide.std(1, keepdims=True), 1e-4, cb.f32)


@pytest.mark.parametrize("op", ["SoftmaxCrossEntropyLoss", "NegativeLogLikelihoodLoss"])
def test_a_loss_counts_more_tokens_than_a_half_can(op, cpu):
    x, labels, weight = rounded(-abs(floats(70, 3, 1000))), np.arange(70_000).reshape(70, 1000) % 3, [1, 2, 3]
    text = f"(%s[70,3,1000] x, int64[70,1000] l) => (y) {{ y = {op} <ignore_index=-100> (x, l, w) }}"
    (expected,) = runtime_results(model(text % "float", w=np.float32(weight)), [x, labels])
    assert_near(load_onnx(model(text % "float16", w=np.float16(weight)))(x, labels), expected)


@pytest.mark.parametrize(
    ("declared", "nodes"),
    [
        ("int64", "f = Cast <to=1> (p) a = Mul (f, frequencies)"),
        ("int64", "f = Cast <to=1> (p) a = MatMul (f, frequencies)"),
        ("int64", "f = CastLike (p, w) a = Mul (f, frequencies)"),
        ("float", "a = MatMul (p, frequencies)"),
    ],
)
def test_positions_and_their_frequencies_are_not_rounded(declared, nodes, cpu, tmp_path):
    frequencies, positions = np.float32([[1 / 3, 0.7]]), np.array([[5], [2049], [4099]])
    text = f"({declared}[n,1] p) => (y) {{ {nodes} s = Sin (a) y = MatMul (s, w) }}"
    source = model(text, frequencies=frequencies, w=floats(2, 2))
    positions = positions.astype(np.float32 if declared == "float" else np.int64)
    (expected,), net = runtime_results(source, [positions]), load_onnx(source)
    net.save(tmp_path / "halves", dtype=cb.f16)
    with nn.mixed_precision(net):
        assert_near(net(positions), expected)
    mixed = nn.compile(net, "mse", learning_rate=0, mixed_precision=cb.f16)
    assert mixed.fit(positions, expected, verbose=False)["loss"][0] < 1e-5
    assert_near(net.to(cb.f16).load(tmp_path / "halves")(positions), expected)
    assert (net.frequencies.dtype, net.w.dtype) == (cb.f32, cb.f16)


def test_a_models_own_cast_to_float_stays(cpu):
    text = "(float[2,8,16] x, float[2,16] big) => (y, z) { h = Mul (x, w) f = Cast <to=1> (h) y = ReduceSumSquare (f)"
    source = model(
        text + " b = Cast <to=1> (big) z = MatMul (b, tiny) }", w=rounded(floats(16)), tiny=floats(16, 3) / 99
    )
    inputs = X, floats(2, 16) * 1e5
    (squares, products), expected = load_onnx(source).to(cb.f16)(*inputs), runtime_results(source, inputs)
    assert_near(squares, expected[0], 1e-5, cb.f32)
    assert_near(products, expected[1])


SEEN = np.tril(np.ones((8, 8), bool), -1)  # the first query sees no key
MASKINGS = {
    "stored": "a = Add (s, mask)",
    "given": "a = Add (s, given)",
    "filled": "a = Where (seen, s, low)",
    "computed": "b = Not (seen) f = Cast <to=1> (b) m = Mul (f, low) a = Add (s, m)",
    "not fused": "b = Add (s, mask) a = Max (b, low)",
}


@on_two_devices
@pytest.mark.parametrize("low", [-1e9, LOWEST])
@pytest.mark.parametrize("nodes", MASKINGS.values(), ids=MASKINGS)
def test_a_masks_huge_constant_works(nodes, low, device):
    mask, x = np.where(SEEN, 0, low).astype(np.float32), floats(2, 8, 16) / 2
    text = f"""(float[2,8,16] x, float[8,8] given) => (y) {{ q = Mul (x, w) k = Transpose <perm=[0,2,1]> (x)
        s = MatMul (q, k) {nodes} p = Softmax (a) y = MatMul (p, x) }}"""
    source = model(text, w=floats(16), mask=mask, seen=SEEN, low=np.float32(low))
    assert_near(load_onnx(source).to(cb.f16)(x, mask), runtime_results(source, [x, mask])[0])


@pytest.mark.parametrize("op", ["MatMul", "Mul"])
def test_a_weight_or_input_that_does_not_fit_is_named(op, cpu):
    text, large = f"(float[n,2] x) => (y) {{ y = {op} (x, w) }}", np.float32([[1, 2], [3, -1e6]])
    with pytest.raises(OverflowError, match=r"w holds -1e\+06, which is too large for f16"):
        load_onnx(model(text, w=large)).to(cb.f16)
    net = load_onnx(model(text, w=floats(2, 2))).to(cb.f16)
    with nn.Serving(net) as serving:
        for run in (net, serving.run, nn.compile(net).predict):
            with pytest.raises(OverflowError, match=r"`x` holds -1e\+06, which is too large for f16"):
                run(large)


def test_halves_take_no_more_kernels_than_f32_and_are_stored_as_halves(vulkan):
    nodes = f"""a = Conv (x, filters) b = Relu (a) d = MaxPool <kernel_shape=[1]> (b) f = Conv (d, filters)
        g = Add (f, d) {CENTRED.format(-1, "g")} {NORMED} h = Mul (n, w) k = Transpose <perm=[0,2,1]> (h)
        s = MatMul (h, k) t = Div (s, count) u = Softmax (t) o = MatMul (u, h) y = Add (o, h)"""
    weights = {"w": floats(16), "filters": floats(8, 8, 1), **{name: np.float32(n) for name, n in NUMBERS.items()}}
    source, x, costs = model(f"(float[64,8,16] x) => (y) {{ {nodes} }}", 17, **weights), floats(64, 8, 16), []
    for dtype in (cb.f32, cb.f16):
        fast, given = cb.jit(load_onnx(source).to(dtype)), cb.tensor(x, dtype)
        with cb.no_grad():
            assert_near(fast(given), runtime_results(source, [x])[0], 1e-2, dtype)
            with cb.profile() as profile:
                fast(given)
        costs.append((len(fast.plan.kernels), sum(each.bytes for each in profile.dispatches)))
    assert sum("_attention:" in name for name in fast.plan.kernels) == 1
    assert costs[1][0] == costs[0][0], fast.plan
    assert costs[1][1] < costs[0][1] * 2 / 3  # more than half, since what the norm reads is f32


PRETRAINED = {
    "gpt2": "distilbert/distilgpt2",
    "t5": "google-t5/t5-small",
    "whisper": "openai/whisper-tiny",
    "llama": "HuggingFaceTB/SmolLM2-135M",
}
TINY = {
    "gpt2": {"n_embd": 16, "n_layer": 1, "n_head": 2},
    "t5": {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2},
    "whisper": {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "max_source_positions": 8, "pad_token_id": 0}
    | {"encoder_attention_heads": 2, "decoder_attention_heads": 2, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32},
    "llama": {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2},
}
# A weight to enlarge, so that a tiny model has the outliers of a trained one.
OUTLIERS = {"gpt2": "mlp.c_proj.weight", "t5": "wo.weight", "whisper": "fc2.weight", "llama": "down_proj.weight"}
TEXTS = ["translate English to German: The garden behind the house is full of old apple trees.", "Once upon a time"]


def model_class(transformers, family):
    names = {"t5": "AutoModelForSeq2SeqLM", "whisper": "AutoModel"}
    return getattr(transformers, names.get(family, "AutoModelForCausalLM"))


def error_in_halves(torch, family, theirs, inputs, path):
    """The largest of any output, as a share of that output's range in PyTorch's f32."""

    class Exported(torch.nn.Module):
        def forward(self, x, mask=None):
            if family == "whisper":
                return (self.inner.encoder(x).last_hidden_state,)
            if family != "t5":
                return (self.inner(x, attention_mask=mask, use_cache=False).logits,)
            found = self.inner(x, attention_mask=mask, decoder_input_ids=x[:, :4], use_cache=False)
            return found.logits, found.encoder_last_hidden_state

    exported, tensors = Exported(), tuple(map(torch.tensor, inputs))
    exported.inner = theirs
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):  # of tracing, and of the older exporter
        expected = [each.numpy() for each in exported.eval()(*tensors)]
        torch.onnx.export(exported, tensors, path, opset_version=14, dynamo=False)
    net = load_onnx(onnx.load(path), device="cpu").to(cb.f16).to(cb.zeros(1).device)  # in f32 it may not fit there
    with cb.no_grad():
        found = net(*inputs)
    found = found if isinstance(found, tuple) else (found,)
    assert {each.dtype for each in (*found, *net.parameters())} == {cb.f16}
    return max(np.abs(a.numpy() - b).max() / np.ptp(b) for a, b in zip(found, expected, strict=True))


@pytest.fixture
def transformers(torch):
    import transformers

    return transformers


@pytest.mark.parametrize("device", ["cpu", pytest.param("vulkan", marks=pytest.mark.all_onnx)], indirect=True)
@pytest.mark.parametrize("family", TINY)
def test_a_tiny_transformer_with_outliers_is_within_2_percent(family, device, torch, transformers, tmp_path):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, vocab_size=50, **TINY[family])
    theirs = model_class(transformers, family).from_config(config)
    for name, parameter in theirs.named_parameters():
        if name.endswith(OUTLIERS[family]):
            parameter.data *= 6e4 / parameter.data.abs().max()
    tokens = np.arange(12).reshape(2, 6)
    inputs = [floats(1, 80, 16)] if family == "whisper" else [tokens, (tokens > 1).astype(np.int64)]
    assert error_in_halves(torch, family, theirs, inputs, tmp_path / "net.onnx") < 0.02


@pytest.mark.exhaustive
@on_two_devices
@pytest.mark.parametrize("family", PRETRAINED)
def test_a_pretrained_transformer_is_within_2_percent(family, device, torch, transformers, tmp_path):
    name = PRETRAINED[family]
    try:
        theirs = model_class(transformers, family).from_pretrained(name, dtype=torch.float32)
        prepare = (
            transformers.AutoFeatureExtractor if family == "whisper" else transformers.AutoTokenizer
        ).from_pretrained(name)
    except OSError:
        rigs.lacking(name, "let this machine reach Hugging Face")
    if family == "whisper":
        seconds = np.arange(80_000) / 16_000
        chirp = np.sin(2 * np.pi * (200 + 100 * seconds) * seconds) * np.sin(9 * seconds) ** 2 + floats(80_000) / 30
        inputs = [prepare(chirp / 3, sampling_rate=16_000, return_tensors="np").input_features]
    else:
        prepare.pad_token = prepare.pad_token or prepare.eos_token
        batch = prepare(TEXTS, padding=True, return_tensors="np")
        inputs = [batch.input_ids, batch.attention_mask]
    error = error_in_halves(torch, family, theirs, inputs, tmp_path / "net.onnx")
    print(f"{name} on {device.kind}: {error:.2%}")
    assert error < 0.02
