"""ONNX Runtime's contrib ops, one node at a time, against ONNX Runtime."""

import itertools

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

import cubepy as cb
from cubepy.errors import BoundsError, OnnxError, UnsupportedOnnxError
from tests.importers.onnx.models import floats, runtime_results


class Stored:
    """An input that is an initializer."""

    def __init__(self, values):
        self.values = np.asarray(values)


def single(op, *inputs, outputs="y", version=21, **attributes):
    """A model of one node, and its inputs. An output that is named `_` is left out."""
    domain, names = (
        "" if op[0] == "." else "com.microsoft",
        ["" if x is None else f"x{k}" for k, x in enumerate(inputs)],
    )
    results = [name.strip("_") for name in outputs]
    stored = [numpy_helper.from_array(x.values, n) for n, x in zip(names, inputs, strict=True) if isinstance(x, Stored)]
    given = {n: np.asarray(x) for n, x in zip(names, inputs, strict=True) if n and not isinstance(x, Stored)}
    declared = [
        helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape) for n, x in given.items()
    ]
    node = helper.make_node(op.strip("."), names, results, domain=domain, **attributes)
    graph = helper.make_graph(
        [node], "g", declared, [helper.make_empty_tensor_value_info(n) for n in results if n], stored
    )
    opsets = [helper.make_opsetid("", version), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10), list(given.values())


def check(op, *inputs, tolerance=2e-5, **options):
    """Gives the plan. Quantized results may be a step apart, where a float that is rounded lies on a border."""
    source, given = single(op, *inputs, **options)
    net = cb.jit(cb.deploy.load_onnx(source))
    results, label = net(*given), f"{op} {options} {[np.shape(getattr(x, 'values', x)) for x in inputs]}"
    for found, wanted in zip(
        results if isinstance(results, tuple) else [results], runtime_results(source, given), strict=True
    ):
        found = found.numpy()
        assert (found.dtype, found.shape) == (wanted.dtype, wanted.shape), label
        if wanted.dtype.itemsize == 1:
            assert abs(found.astype(int) - wanted).max() <= 1, label
            assert (found != wanted).mean() < 0.03, label
        else:
            np.testing.assert_allclose(
                found, wanted, rtol=0, atol=tolerance * abs(wanted).max(initial=0), err_msg=label
            )
    return net.plan


def codes(*shape, dtype=np.uint8, low=0, high=256):
    return np.random.default_rng([*shape, high]).integers(low, high, shape).astype(dtype)


def scales(*shape):
    return np.asarray((abs(floats(*shape, seed=7)) + 0.5) / 50)


def ints(*values):
    return np.int32(values)


def test_activations_and_products(cpu):
    x, bias = floats(2, 3, 7) * 2, floats(7)
    for op, *inputs in [("Gelu", x), ("BiasGelu", x, bias), ("FastGelu", x), ("FastGelu", x, bias), ("QuickGelu", x)]:
        check(op, *inputs)
    check("QuickGelu", x, alpha=1.0)
    for flags in itertools.product((0, 1), repeat=4):
        a, b = floats(2, 3, 4, 5), floats(2, 3, 5, 6)
        a, b = (each.mT if flag else each for each, flag in zip((a, b), flags, strict=False))
        a, b = (np.moveaxis(each, -2, 0) if flag else each for each, flag in zip((a, b), flags[2:], strict=True))
        names = ("transA", "transB", "transBatchA", "transBatchB")
        check("FusedMatMul", a.copy(), b.copy(), alpha=0.3, **dict(zip(names, flags, strict=True)))
    check("FusedMatMul", floats(5), floats(3, 5), transA=1, transB=1)
    image, filters = floats(1, 4, 6, 5), floats(6, 2, 3, 2)
    fused = {"Relu": [], "Tanh": [], "Sigmoid": [], "LeakyRelu": [0.2], "HardSigmoid": [0.3, 0.4]}
    for name, numbers in fused.items():
        named = dict(zip(["activation_alpha", "activation_beta"], numbers, strict=False))
        check("FusedGemm", x[0], floats(4, 7), floats(4), transB=1, beta=0.5, activation=name, **named)
    for name in ("Softsign", "Softplus", "Elu", "ThresholdedRelu", "Selu", "ScaledTanh"):
        taken = {
            "Elu": ["alpha"],
            "ThresholdedRelu": ["alpha"],
            "Selu": ["gamma", "alpha"],
            "ScaledTanh": ["alpha", "beta"],
        }
        named = {f"activation_{key}": 0.7 + k for k, key in enumerate(taken.get(name, []))}
        check("FusedGemm", x[0], floats(7, 4), activation=name, **named)
    for name, numbers in {**fused, "Clip": [-0.5, 1.0]}.items():
        options = {"activation": name, "group": 2, "pads": [1, 0, 1, 1]} | (
            {"activation_params": numbers} if numbers else {}
        )
        check("FusedConv", image, filters, floats(6), floats(1, 6, 6, 5), **options)


def test_norms(cpu):
    x, w, b = floats(2, 3, 7) + 1, floats(7), floats(7, seed=1)
    check(".LayerNormalization", x, floats(3, 7), floats(3, 7, seed=1), axis=1, version=12, outputs="ymd")
    check(".SimplifiedLayerNormalization", x, w, epsilon=0.1, version=14, outputs="yd")
    for skip in (floats(2, 3, 7, seed=1), floats(1, 3, 7), floats(3, 7)):
        check("SkipLayerNormalization", x, skip, w, b, w, epsilon=0.1, outputs="y__s")
        check("SkipSimplifiedLayerNormalization", x, skip, w, b, epsilon=0.1, outputs="y__s")
    check("SkipLayerNormalization", x, x, w, outputs="ymd")
    check("SkipSimplifiedLayerNormalization", x, x, w, outputs="ymd")
    ids, kinds, mask = codes(2, 3, dtype=np.int32, high=9), ints([0, 1, 1], [1, 0, 0]), ints([1, 1, 0], [1, 0, 0])
    tables = floats(9, 7), floats(5, 7), floats(2, 7)
    check("EmbedLayerNormalization", ids, kinds, *tables, w, b, mask, outputs="yms")
    check("EmbedLayerNormalization", ids, None, *tables[:2], None, w, b, None, ints([4, 0, 2]), outputs="ym")
    small = codes(9, 7), codes(5, 7), codes(2, 7), codes(7), codes(7, high=200)
    factors = [*scales(5), *codes(5)]
    check("QEmbedLayerNormalization", ids, kinds, *small, mask, *factors, outputs="ym")


def packed_matmul(a, bits, block, zero_points, has_bias, columns=11, **options):
    depth, blocks = a.shape[-1], -(-a.shape[-1] // block)
    zeros = {"packed": codes(columns, -(-blocks * bits // 8)), "floats": floats(columns, blocks).astype(a.dtype) + 5}
    weights = (
        codes(columns, blocks, block * bits // 8),
        scales(columns * blocks).astype(a.dtype),
        zeros.get(zero_points),
    )
    rest = [
        None if each is None else Stored(each)
        for each in (*weights, None, floats(columns).astype(a.dtype) if has_bias else None)
    ]
    return ("MatMulNBits", a, *rest), {"K": depth, "N": columns, "bits": bits, "block_size": block, **options}


def test_packed_matmuls(cpu):
    for bits, (depth, block), zeros in itertools.product(
        (2, 4, 8), [(96, 32), (37, 16), (9, 64)], ["", "packed", "floats"]
    ):
        if zeros != "floats" or bits == 4:  # ONNX Runtime has no others
            inputs, options = packed_matmul(floats(2, 3, depth), bits, block, zeros, has_bias=bool(zeros))
            check(*inputs, **options)


@pytest.mark.parametrize(
    ("rows", "depth", "bits", "zeros", "dtype"),
    [(1, 96, 4, "packed", "f4")]
    + [
        pytest.param(*each, marks=pytest.mark.all_onnx)
        for each in [(9, 75, 4, "floats", "f4"), (9, 96, 8, "", "f2"), (1, 80, 2, "packed", "f4")]
    ],
)
def test_weights_stay_packed(rows, depth, bits, zeros, dtype, gpu, tmp_path):
    x = floats(rows, depth).astype(dtype)
    inputs, options = packed_matmul(x, bits, 16, zeros, has_bias=True, columns=800)
    plan = check(*inputs, **options, tolerance=2e-5 if dtype == "f4" else 2e-3)
    assert plan.memory < 800 * depth
    if zeros == "packed" and bits == 4:
        source, _ = single(*inputs, **options)
        cb.deploy.export(cb.deploy.load_onnx(source), x, tmp_path / "packed.cube")
        assert (tmp_path / "packed.cube").stat().st_size < source.ByteSize() + 40_000 < 2 * 800 * depth
        np.testing.assert_allclose(
            cb.deploy.load(tmp_path / "packed.cube")(x), *runtime_results(source, [x]), atol=1e-4
        )


def test_packed_look_ups(cpu):
    indices = np.int64([[4, 0, -1], [17, 17, 3]])
    for bits, has_zeros in itertools.product((2, 4, 8), (False, True)):
        zeros = [codes(19, -(-3 * bits // 8))] * has_zeros
        check(
            "GatherBlockQuantized", codes(19, 48 * bits // 8), indices, scales(19, 3), *zeros, bits=bits, block_size=16
        )
    kinds = map(helper.tensor_dtype_to_np_dtype, (TensorProto.INT4, TensorProto.UINT4))
    for kind, width, gather, along, has_zeros in itertools.product(kinds, (37, 38), (0, 1), (0, 1), (0, 1)):
        shape = [(2, width), (19, 3)][along]
        data, zeros = (Stored(codes(*each, high=16).astype(kind)) for each in ((19, width), shape))
        options = {"gather_axis": gather, "quantize_axis": along, "block_size": 16}
        check("GatherBlockQuantized", data, indices, scales(*shape), *[zeros] * has_zeros, **options)


MASKS = [
    None,
    ints(5, 2),
    ints([1, 1, 1, 0, 1], [1, 0, 1, 1, 0]),
    codes(2, 5, 5, dtype=np.int32, high=2) | np.eye(5, dtype=np.int32),
]


def test_attention(cpu):
    x, weights, bias = floats(2, 5, 7), floats(7, 36) / 2, floats(36)
    for mask, one_way in itertools.product([*MASKS, ints(5, 4, 0, 2)], (0, 1)):
        check("Attention", x, weights, bias, mask, num_heads=3, unidirectional=one_way, mask_filter_value=-3.0)
        check("Attention", x, weights, bias, mask, None, floats(1, 3, 5, 5), num_heads=3, unidirectional=one_way)
    check("Attention", x, weights, bias, num_heads=3, qkv_hidden_sizes=[9, 9, 18], scale=0.2)
    past, mask = floats(2, 2, 3, 2, 4), codes(2, 7, dtype=np.int32, high=2)
    check("Attention", x, weights, bias, mask | 1, past, num_heads=3, unidirectional=1, outputs="yp")
    for factor, zero in [(scales(), codes(high=9)), (scales(36), codes(36))]:
        inputs = codes(2, 5, 7), codes(7, 36), bias, scales() / 9, factor, mask, codes(), zero, past
        check("QAttention", *inputs, num_heads=3, outputs="yp")


def test_multi_head_attention(cpu):
    query, key, value, bias = floats(2, 5, 12), floats(2, 5, 12, seed=1), floats(2, 5, 18), floats(42)
    for mask, one_way in itertools.product(MASKS, (0, 1)):
        check(
            "MultiHeadAttention", query, key, value, bias, mask, floats(2, 1, 5, 5), num_heads=3, unidirectional=one_way
        )
    for count, one_way in itertools.product((1, 3), (0, 1)):
        options = {"num_heads": 3, "unidirectional": one_way, "scale": 0.4}
        if count == 1 or not one_way:
            check("MultiHeadAttention", query[:, :count], key, value, **options)
            check(
                "MultiHeadAttention",
                query[:, :count],
                floats(2, 3, 7, 4),
                floats(2, 3, 7, 4, seed=1),
                bias[:36],
                **options,
            )
        new, pasts = [floats(2, count, 12, seed=k) for k in range(3)], [floats(2, 3, 4, 4, seed=k) for k in range(2)]
        check("MultiHeadAttention", *new, bias[:36], None, None, *pasts, **options, outputs="ykv")


def test_packed_queries_keys_and_values(cpu):
    """ONNX Runtime takes them packed only on GPUs."""
    together = floats(2, 5, 3, 3, 4)
    apart = [together[:, :, :, k].reshape(2, 5, 12) for k in range(3)]
    (expected,) = runtime_results(*single("MultiHeadAttention", *apart, num_heads=3))
    for inputs in ([together], [apart[0], together[:, :, :, 1:]]):
        source, given = single("MultiHeadAttention", *inputs, num_heads=3)
        np.testing.assert_allclose(cb.deploy.load_onnx(source)(*given).numpy(), expected, atol=1e-5)


def turns(pairs):
    return Stored(np.cos(floats(20, pairs))), Stored(np.sin(floats(20, pairs)))


def test_rotary_embedding(cpu):
    for x, positions, interleaved in itertools.product(
        (floats(2, 3, 24), floats(2, 2, 3, 12)), (np.int64([4]), np.int64([[0, 5, 2], [19, 1, 1]])), (0, 1)
    ):
        check("RotaryEmbedding", x, positions, *turns(6), interleaved=interleaved)
        check("RotaryEmbedding", x, positions, *turns(2), interleaved=interleaved, rotary_embedding_dim=4, num_heads=2)


def grouped(count, room, lasts, total, *rest, is_packed=False, dtype=np.float32):
    batch = len(lasts)
    new = [floats(batch, count, 32 * heads, seed=k).astype(dtype) for k, heads in enumerate((6, 2, 2))]
    pasts = [None if room is None else floats(batch, 2, room, 32, seed=k).astype(dtype) for k in range(2)]
    new = [np.concatenate(new, 2), None, None] if is_packed else new
    return "GroupQueryAttention", *new, *pasts, ints(*lasts), Stored(np.int32(total)), *rest


HEADS = {"num_heads": 6, "kv_num_heads": 2, "outputs": "ykv"}
STEPS = {
    "prompt": (5, None, [4, 4], 5),
    "prompt with an empty past": (5, 0, [4], 5),
    "padded prompt": (5, 0, [4, 2], 5),
    "prompt in a buffer": (5, 9, [4], 5),
    "token": (1, 6, [6, 3], 7),
    "token in a buffer": (1, 9, [6, 3], 7),
    "second prompt": (3, 4, [6], 7),
}


@pytest.mark.parametrize("step", STEPS.values(), ids=list(STEPS))
def test_grouped_attention(step, cpu):
    count, _, lasts, total = step
    for options in [{}, {"scale": 0.3, "softcap": 2.0}, {"local_window_size": 3}, {"smooth_softmax": 1}, {"causal": 0}]:
        check(*grouped(*step), **HEADS, **options)
    check(*grouped(*step, *turns(16), is_packed=True), **HEADS, do_rotary=1)
    positions = codes(len(lasts), count, dtype=np.int64, high=15)
    check(*grouped(*step, *turns(8), positions), **HEADS, do_rotary=1, rotary_interleaved=1)
    check(*grouped(*step, None, None, None, floats(1, 6, count, total), floats(6)), **HEADS, softcap=2.0)


def test_a_decoding_step_is_fused(vulkan):
    assert any("attention" in kernel for kernel in check(*grouped(*STEPS["token"]), **HEADS).kernels)


@pytest.mark.all_onnx
def test_attention_is_fused(gpu):
    x, cosines, sines = floats(2, 5, 8), *(Stored(each.values.astype(np.float16)) for each in turns(16))
    plans = [
        check("Attention", x, floats(8, 48) / 2, floats(48), MASKS[1], num_heads=2),
        check("MultiHeadAttention", x, x, x, num_heads=2, unidirectional=1),
        check(*grouped(*STEPS["padded prompt"]), **HEADS),
        check(*grouped(*STEPS["token"], cosines, sines, dtype=np.float16), **HEADS, do_rotary=1, tolerance=2e-3),
    ]
    for plan in plans:
        assert any("attention" in kernel for kernel in plan.kernels)


def test_a_length_beyond_the_cache_raises(cpu):
    source, given = single(*grouped(1, 6, [7], 7), **HEADS)
    with pytest.raises(BoundsError, match="seqlens_k 7"):
        cb.deploy.load_onnx(source)(*given)[0].numpy()


def test_quantized_products(cpu):
    x, a, bias = floats(2, 3, 9), codes(2, 3, 9), floats(5)
    for shape, dtype in itertools.product([(), (5,)], (np.uint8, np.int8)):
        b, zero = codes(9, 5, dtype=dtype, high=60), codes(*shape, dtype=dtype, high=40)  # whose pairs fit in 16 bits
        check("DynamicQuantizeMatMul", x, b, scales(*shape), zero, bias)
        check("DynamicQuantizeMatMul", x * 0, b, scales(*shape), None, bias)
        check("MatMulIntegerToFloat", a, b, scales(), scales(*shape), codes(), zero, bias)
        operands = a[0].T.copy(), scales(), codes(), b.T.copy(), scales(*shape), zero, codes(5, dtype=np.int32)
        check("QGemm", *operands, transA=1, transB=1, alpha=0.5)
        check("QGemm", *operands, scales() * 9, codes(high=99), transA=1, transB=1)


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
def test_quantized_lstm(direction, cpu):
    ways = 1 + (direction == "bidirectional")
    weights, state = [codes(ways, n, 12, dtype=np.int8, low=-50, high=50) for n in (5, 3)], floats(ways, 2, 3)
    for shape, rest in [
        ((ways,), [None] * 5),
        ((ways, 12), [floats(ways, 24), ints(4, 4), state, -state, floats(ways, 9)]),
    ]:
        factors = scales(*shape), np.zeros(shape, np.int8), scales(*shape) / 2, np.zeros(shape, np.int8)
        check(
            "DynamicQuantizeLSTM",
            floats(4, 2, 5),
            *weights,
            *rest,
            *factors,
            hidden_size=3,
            direction=direction,
            outputs="yhc",
        )


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_quantized_layers(dtype, cpu):
    def quantized(*shape, scale=0.021, zero=37):
        return codes(*shape).astype(dtype), Stored(np.float32(scale)), Stored(dtype(zero))

    x, other, out = quantized(2, 4, 7, 6), quantized(4, 1, 6, scale=0.017, zero=90), quantized(scale=0.031, zero=11)[1:]
    for op in ("QLinearAdd", "QLinearMul"):
        check(op, *x, *other, *out)
    check("QLinearSigmoid", *x, *out)
    check("QLinearLeakyRelu", *x, out[0], None, alpha=0.3)
    for opset in (11, 13):
        check("QLinearSoftmax", *x, *quantized(scale=1 / 256, zero=np.iinfo(dtype).min)[1:], axis=2, opset=opset)
    for last in (0, 1):
        check("QLinearGlobalAveragePool", *x, *out, channels_last=last)
        check(
            "QLinearAveragePool", *x, *out, channels_last=last, kernel_shape=[3, 2], pads=[1, 0, 1, 1], strides=[2, 1]
        )
    check("QLinearConcat", *out, *x, *quantized(2, 4, 1, 6, scale=0.05), axis=-2)
    check("QLinearWhere", floats(7, 6) > 0, *x, *other, *out)
    check("NhwcMaxPool", x[0], kernel_shape=[2, 3], strides=[2, 2])
    filters = codes(5, 6, 2, 3, dtype=np.int8, low=-50, high=50), scales(5) / 9, np.int8(0)
    check("QLinearConv", *x, *filters, *out, codes(5, dtype=np.int32), channels_last=1)
    check("QuantizeLinear", floats(3, 4), scales(3), codes(3).astype(dtype), axis=0)
    check("DequantizeLinear", *x)


@pytest.mark.parametrize(
    ("node", "attributes", "named"),
    [
        (
            ("Attention", floats(1, 2, 4), floats(4, 12)),
            {"num_heads": 1, "do_rotary": 1},
            "Attention with `do_rotary=1`",
        ),
        (("Gelu", floats(2)), {"fast": 1}, "Gelu with the attribute `fast`"),
        (("QuickGelu", floats(2), floats(2)), {}, "QuickGelu with input 1"),
        (grouped(1, 6, [6], 7), {**HEADS, "outputs": "ykvs"}, "with output 3"),
        (grouped(1, 6, [6], 7, *[None] * 5, scales(1)), HEADS, "with the input `k_scale`"),
        (("MatMulNBits", *[floats(2)] * 3), {"K": 2, "N": 2, "block_size": 16, "bits": 3}, "`bits=3`"),
        (("MoE", floats(2)), {}, "com.microsoft.MoE"),
    ],
)
def test_what_is_not_built_is_refused_by_name(node, attributes, named):
    with pytest.raises(UnsupportedOnnxError, match=named):
        cb.deploy.load_onnx(single(*node, **attributes)[0])


def test_what_is_missing_is_named():
    with pytest.raises(OnnxError, match="lacks the attribute `num_heads`"):
        cb.deploy.load_onnx(single("MultiHeadAttention", floats(2))[0])
    with pytest.raises(OnnxError, match="lacks the input `b`"):
        cb.deploy.load_onnx(single("FusedMatMul", floats(2))[0])


def test_variable_lengths(cpu):
    length = cb.Dim("length", max=9)
    x, (inputs, options) = floats(2, 5, 32), packed_matmul(floats(2, 5, 32), 4, 16, "packed", has_bias=True)
    for node, attributes in [
        (inputs, options),
        (("Attention", x, Stored(floats(32, 24) / 6), Stored(floats(24))), {"num_heads": 2, "unidirectional": 1}),
        (("RotaryEmbedding", x, Stored(np.int64([3])), *turns(8)), {}),
        (("DynamicQuantizeMatMul", x, Stored(codes(32, 3)), Stored(scales())), {}),
    ]:
        source, _ = single(*node, **attributes)
        source.graph.input[0].type.tensor_type.shape.dim[1].dim_param = "length"
        fast = cb.jit(cb.deploy.load_onnx(source), dynamic_shapes=[{1: length}])
        for each in (x, floats(2, 1, 32), floats(2, 9, 32)):
            (expected,) = runtime_results(*single(node[0], each, *node[2:], **attributes))
            np.testing.assert_allclose(fast(each).numpy(), expected, atol=2e-5 * abs(expected).max())
        assert len(fast._executables) == 1, node[0]
