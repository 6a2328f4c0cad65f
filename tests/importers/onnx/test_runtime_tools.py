"""Files that ONNX Runtime's own optimizer and quantizers write give what they give there."""

import copy
import logging

import numpy as np
import onnx
import pytest

import cubepy as cb
from tests.importers.onnx.models import assert_matches_runtime, floats, model, runtime_results
from tests.importers.onnx.test_exported import downloaded, exported, on_two_devices

QUANTIZING = {"DynamicQuantizeLinear", "DynamicQuantizeLSTM", "DynamicQuantizeMatMul", "QuantizeLinear"}


@pytest.fixture
def tools():
    """Its quantizers log each step."""
    logging.disable(logging.WARNING)
    yield pytest.importorskip("onnxruntime.quantization")
    logging.disable(logging.NOTSET)


def optimized(path):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath, options.log_severity_level = f"{path}.optimized", 3
    onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return options.optimized_model_filepath


def require_ops(path, names):
    """`A|B` is for a pattern that releases of ONNX Runtime fuse differently."""
    found = {node.op_type for node in onnx.load(path).graph.node}
    assert not [name for name in names.split() if found.isdisjoint(name.split("|"))]


def errors_between_quantizers(source, inputs):
    """By name, as a share of each value's range.

    Rounding to 8 bits makes a step of a float's last bit, and the layers after it spread that step. So each quantizer
    is fed ONNX Runtime's floats, and the floats that cubepy would have fed it are compared with those.
    """
    source = copy.deepcopy(source)
    nodes, outputs = [node for node in source.graph.node if node.op_type in QUANTIZING], source.graph.output
    made = {name for node in source.graph.node for name in node.output} - {each.name for each in outputs}
    cuts = [name for name in dict.fromkeys(node.input[0] for node in nodes) if name in made]
    outputs.extend(map(onnx.helper.make_empty_tensor_value_info, cuts))
    expected = dict(zip([each.name for each in outputs], runtime_results(source, inputs), strict=True))
    for node in nodes:
        node.input[0] += " given" * (node.input[0] in cuts)
    source.graph.input.extend(onnx.helper.make_tensor_value_info(f"{name} given", 1, None) for name in cuts)
    with cb.no_grad():
        found = cb.deploy.load_onnx(source)(*inputs, *map(expected.get, cuts))
    pairs = zip(expected.items(), found if isinstance(found, tuple) else [found], strict=True)
    return {name: abs(ours.numpy() - theirs).max() / (np.ptp(theirs) or 1) for (name, theirs), ours in pairs}


def assert_matches_between_quantizers(path, *inputs):
    errors = errors_between_quantizers(onnx.load(path), inputs)
    assert np.max([*errors.values()]) < 1e-5, errors


def convolutional(path):
    nodes = """a = Conv <pads=[1,1,1,1]> (x, f, fb) b = Relu (a) c = Conv (b, g) d = LeakyRelu (c) e = Add (d, b)
        s = Sigmoid (e) h = Mul (e, s) i = MaxPool <kernel_shape=[2,2]> (h) j = AveragePool <kernel_shape=[2,2]> (h)
        k = Concat <axis=1> (i, j) l = GlobalAveragePool (k) m = Flatten (l) n = Gemm <transB=1> (m, w, wb)
        o = Relu (n) p = MatMul (o, v) y = Softmax (p)"""
    shapes = {"f": (5, 3, 3, 3), "fb": (5,), "g": (5, 5, 1, 1), "w": (7, 10), "wb": (7,), "v": (7, 3)}
    weights = {name: floats(*shape) / 3 for name, shape in shapes.items()}
    onnx.save(model(f"(float[2,3,7,6] x) => (float[2,3] y) {{ {nodes} }}", 17, **weights), path)
    return floats(2, 3, 7, 6)


@on_two_devices
def test_an_optimized_convolutional_network(device, tools, tmp_path):
    x = convolutional(path := tmp_path / "net.onnx")
    require_ops(path := optimized(path), "FusedConv FusedGemm QuickGelu")
    assert_matches_runtime(path, x)


@on_two_devices
@pytest.mark.parametrize("form", ["QOperator", "QDQ"])
@pytest.mark.parametrize(("kind", "per_channel"), [("QUInt8", False), ("QInt8", True)])
def test_static_quantization(form, kind, per_channel, device, tools, tmp_path):
    x, path = convolutional(tmp_path / "net.onnx"), tmp_path / "small.onnx"

    class Calibration(tools.CalibrationDataReader):
        batches = iter([{"x": x}])

        def get_next(self):
            return next(self.batches, None)

    options = {"quant_format": tools.QuantFormat[form], "activation_type": tools.QuantType[kind], "reduce_range": True}
    options["extra_options"] = {"UseQDQContribOps": form == "QDQ" and per_channel}
    tools.quantize_static(tmp_path / "net.onnx", path, Calibration(), per_channel=per_channel, **options)
    if form == "QOperator":
        require_ops(path, "QLinearAdd QLinearMul QLinearSigmoid QLinearLeakyRelu QLinearConcat QGemm QLinearSoftmax")
    for each in (path, optimized(path)):
        (expected,) = runtime_results(each, [x])
        assert abs(cb.deploy.load_onnx(each)(x).numpy() - expected).max() < 1.5 / 255  # a step of the result


@on_two_devices
@pytest.mark.parametrize(("kind", "is_contrib"), [("QUInt16", False), ("QInt16", True)])
def test_static_quantization_to_16_bits(kind, is_contrib, device, tools, tmp_path):
    x, path = convolutional(tmp_path / "net.onnx"), tmp_path / "small.onnx"

    class Calibration(tools.CalibrationDataReader):
        batches = iter([{"x": x}])

        def get_next(self):
            return next(self.batches, None)

    options = {"activation_type": tools.QuantType[kind], "extra_options": {"UseQDQContribOps": is_contrib}}
    options["weight_type"] = tools.QuantType[kind if is_contrib else "QInt8"]
    tools.quantize_static(tmp_path / "net.onnx", path, Calibration(), **options)
    for each in (path, optimized(path)):
        net = cb.deploy.load_onnx(each)
        # The second saturates. ONNX Runtime's own optimized matmul rounds to 8 bits, so it is no reference.
        for given in (x, 3 * x):
            assert abs(net(given).numpy() - runtime_results(path, [given])[0]).max() < 4 / 65535


@pytest.mark.parametrize("dtype", [np.uint16, np.int16])
def test_codes_of_16_bits_saturate_and_are_only_moved(dtype, cpu):
    text = "(float[2,3] x) => (float[3,2] y) {{ q = QuantizeLinear (x, s, z) t = {} y = DequantizeLinear (t, s, z) }}"
    x, stored = np.float32([[-1e9, -2e4, -0.75], [1.25, 2e4, 1e9]]), {"s": np.float32(0.5), "z": dtype(7)}
    stored["table"] = np.array([[0, 1, 300], [9, 2, np.iinfo(dtype).max]], dtype)
    for name in ("q", "table"):
        source = model(text.format(f"Transpose ({name})"), 21, **stored)
        assert np.array_equal(cb.deploy.load_onnx(source)(x).numpy(), runtime_results(source, [x])[0])
        added = text.format(f"Transpose ({name}) u = Add (t, t)").replace("(t, s", "(u, s")
        with pytest.raises(cb.deploy.UnsupportedOnnxError, match=dtype.__name__):
            cb.deploy.load_onnx(model(added, 21, **stored))


@on_two_devices
@pytest.mark.parametrize("per_channel", [False, True])
def test_dynamic_quantization(per_channel, device, tools, tmp_path):
    nodes = """a = Conv (x, f, fb) b = Transpose <perm=[2,0,1]> (a) c = LSTM <hidden_size=3> (b, w, r)
        d = MatMul (c, u) e = Add (d, ub) g = Relu (e) h = MatMul (g, v) i = MatMul (g, t) y = Add (h, i)"""
    shapes = {"f": (5, 3, 2), "fb": (5,), "w": (1, 12, 5), "r": (1, 12, 3), "u": (3, 7), "ub": (7,), "v": (7, 4)}
    weights = {name: floats(*shape) / 2 for name, shape in shapes.items()} | {"t": floats(7, 4, seed=1)}
    onnx.save(model(f"(float[2,3,5] x) => (float[4,1,2,4] y) {{ {nodes} }}", 17, **weights), tmp_path / "net.onnx")
    tools.quantize_dynamic(
        tmp_path / "net.onnx", path := tmp_path / "q.onnx", per_channel=per_channel, reduce_range=True
    )
    require_ops(optimized(path), "DynamicQuantizeLSTM DynamicQuantizeMatMul MatMulIntegerToFloat ConvInteger")
    for each in (path, optimized(path)):
        assert_matches_between_quantizers(each, floats(2, 3, 5))


def in_few_bits(source, **options):
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    tool = MatMulNBitsQuantizer(source, op_types_to_quantize=("MatMul", "Gather"), **options)
    tool.process()
    return tool.model.model


@on_two_devices
@pytest.mark.parametrize(("is_symmetric", "depth"), [(True, 64), (False, 48), (False, 41)])
def test_four_bit_weights(is_symmetric, depth, device, tools):
    text = "(int64[2,3] x) => (float[2,3,5] y) { a = Gather (table, x) y = MatMul (a, w) }"
    source = model(text, 21, table=floats(9, depth), w=floats(depth, 5))
    source = in_few_bits(source, block_size=16, is_symmetric=is_symmetric)
    assert [node.op_type for node in source.graph.node] == ["GatherBlockQuantized", "MatMulNBits"]
    assert_matches_runtime(source, np.int64([[0, 8, 3], [1, 1, 7]]))
    sizes = {each.size for each in cb.deploy.load_onnx(source).buffers() if each.dtype == cb.u8}
    assert depth % 2 or 9 * depth // 2 in sizes


def tiny(torch, family, path):
    import transformers

    class Exported(torch.nn.Module):
        def forward(self, ids, mask):
            return self.inner(ids, attention_mask=mask, use_cache=False).last_hidden_state

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(family, vocab_size=50, initializer_range=0.2, **sizes)
    net, ids = Exported(), np.arange(10).reshape(2, 5)
    net.inner, inputs = transformers.AutoModel.from_config(config, attn_implementation="eager"), [ids, (ids < 8) * 1]
    for parameter in net.parameters():  # or the exporter merges the biases, which are all zeros
        parameter.data += torch.randn_like(parameter) / 20
    return exported(torch, net, tuple(map(torch.tensor, inputs)), path, dynamo=False, opset_version=14), inputs


@pytest.mark.exhaustive
@on_two_devices
@pytest.mark.parametrize(
    ("family", "fused"),
    [("bert", "LayerNormalization BiasGelu|Gelu FusedMatMul"), ("llama", "SimplifiedLayerNormalization")],
)
def test_an_optimized_transformer(family, fused, device, torch, tools, tmp_path):
    path, inputs = tiny(torch, family, tmp_path / "net.onnx")
    require_ops(path := optimized(path), fused)
    fast = cb.jit(net := cb.deploy.load_onnx(path))
    with cb.no_grad():
        assert_matches_runtime(path, *inputs, net=fast)
    assert device.kind == "cpu" or sum("_attention:" in name for name in fast.plan.kernels) == 2
    small = in_few_bits(onnx.load(path), block_size=16)
    assert_matches_runtime(small, *inputs)
    for source, half in [(path, net), (small, cb.deploy.load_onnx(small))]:
        (expected,), found = runtime_results(source, inputs), half.to(cb.f16)(*inputs)
        assert found.dtype == cb.f16
        np.testing.assert_allclose(found.numpy(), expected, atol=0.005 * np.ptp(expected))


MINILM = "Xenova/all-MiniLM-L6-v2"
TOKENS = np.int64([[101, 7632, 999, 102, 0, 0], [101, 2073, 2003, 1996, 7668, 102]])
SENTENCES = [TOKENS, (TOKENS > 0) * 1, TOKENS * 0]


@pytest.mark.exhaustive
@on_two_devices
def test_minilm_through_each_tool(device, tools, tmp_path):
    from onnxruntime.transformers.optimizer import optimize_model

    assert_matches_between_quantizers(downloaded(MINILM, "onnx/model_quantized.onnx"), *SENTENCES)
    fused, path = optimize_model(downloaded(MINILM, "onnx/model.onnx"), "bert", 12, 384), tmp_path / "fused.onnx"
    fused.save_model_to_file(str(path))
    require_ops(path, "EmbedLayerNormalization Attention SkipLayerNormalization BiasGelu")
    fast = cb.jit(cb.deploy.load_onnx(path))
    with cb.no_grad():
        assert_matches_runtime(path, *SENTENCES, net=fast, tolerance=2e-5)
        assert_matches_runtime(in_few_bits(onnx.load(path), block_size=32), *SENTENCES, tolerance=2e-5)
    assert device.kind == "cpu" or sum("_attention:" in name for name in fast.plan.kernels) == 6
    tools.quantize_dynamic(
        path, small := tmp_path / "q.onnx", extra_options={"DefaultTensorType": 1}, reduce_range=True
    )
    require_ops(small, "QAttention")
    assert_matches_between_quantizers(small, *SENTENCES)
    fused.convert_float_to_float16(keep_io_types=False)
    (expected,), found = runtime_results(path, SENTENCES), cb.deploy.load_onnx(fused.model)(*SENTENCES)
    assert found.dtype == cb.f16
    np.testing.assert_allclose(found.numpy(), expected, atol=0.005 * np.ptp(expected))


@pytest.mark.exhaustive
@on_two_devices
def test_quantized_kokoro(device):
    source = onnx.load(downloaded("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model_quantized.onnx"))
    errors = errors_between_quantizers(source, [np.int64([[0, 50, 83, 54, 0]]), floats(1, 256) / 10, np.float32([2])])
    # It holds the phases of frequencies whose amplitudes are mostly rounding errors.
    assert errors.pop("/decoder/decoder/generator/Concat_3_output_0") <= 1.0001
    print(f"{len(errors)} values, {np.max([*errors.values()]):.1e}")
    assert np.max([*errors.values()]) < 1e-5
